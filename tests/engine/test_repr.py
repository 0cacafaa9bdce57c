"""Outputs, engines and models show what they hold, briefly."""

import numpy as np

from jaxllm import CompletionOutput, PoolingOutput, PoolingRequestOutput, RequestOutput
from jaxllm.logprobs import Logprob


def test_an_output_leaves_out_what_is_unset_and_shortens_what_is_long():
    sample = CompletionOutput(
        0, " four", [7, 8], -0.25, [{7: Logprob(-0.1, 1, None)}] * 2, "length"
    )
    output = RequestOutput("3", "x" * 500, list(range(1000)), None, [sample], True)
    assert repr(output) == (
        f"RequestOutput(request_id='3', prompt='{'x' * 100} ... {'x' * 100}', "
        "prompt_token_ids=[0, 1, 2, 3, 4, 5, ... 1000 in all], outputs=[CompletionOutput(index=0, "
        "text=' four', token_ids=[7, 8], cumulative_logprob=-0.25, logprobs=<2 positions>, "
        "finish_reason='length')], finished=True)"
    )


def test_an_error_comes_last_and_an_array_shows_its_shape():
    output = PoolingRequestOutput("0", PoolingOutput(np.zeros((9, 384))), [], error="Why.")
    assert repr(output) == (
        "PoolingRequestOutput(request_id='0', outputs=PoolingOutput(data=<array of shape (9, 384)>)"
        ", prompt_token_ids=[], error='Why.')"
    )


def test_an_engine_and_its_model_take_a_line_each(tiny, dummy_folder):
    assert repr(tiny) == f"LLM({dummy_folder!r}, dtype='float32', max_model_len=256)"
    assert repr(tiny.model).startswith("Llama(2 layers") and len(str(tiny.model)) < 100
