"""Each error names its cause. The `tiny` and `llm` fixtures check that nothing is left behind."""

import math

import numpy as np
import pytest

from jaxllm import SamplingParams
from jaxllm.exceptions import VLLMValidationError
from jaxllm.lora.request import LoRARequest
from jaxllm.sampling_params import BeamSearchParams
from tests.support import greedy, run


@pytest.mark.parametrize(
    ("prompt", "error", "cause"),
    [
        ([], VLLMValidationError, "empty"),
        ({"prompt_token_ids": []}, VLLMValidationError, "empty"),
        ([1] * 256, VLLMValidationError, "length is 256 tokens. The prompt has 256 tokens"),
        ([1, 512], VLLMValidationError, "512 is outside the vocabulary"),
        ([-1], VLLMValidationError, "-1 is outside the vocabulary"),
        ([2**32 + 1], VLLMValidationError, "4294967297 is outside the vocabulary"),
        ([10**30], VLLMValidationError, "outside the vocabulary"),
        ("text", VLLMValidationError, "needs a tokenizer"),
        ({"prompt_token_ids": [1], "multi_modal_data": {"image": 0}}, ValueError, "no vision"),
        ({"prompt_embeds": np.zeros((2, 64))}, VLLMValidationError, "prompt_embeds"),
        ([1.0], TypeError, "list of integers"),
        ([2, True], TypeError, "without booleans"),
        ((np.False_, 2), TypeError, "without booleans"),
        ([[1], [2, 3]], TypeError, "flat list"),
        ([{"role": "user", "content": "a"}], VLLMValidationError, "Pass it to chat"),
        (["a"], TypeError, "list of integers"),
        (None, TypeError, "not NoneType"),
        (b"text", TypeError, "not bytes"),
        ({}, TypeError, "needs 'prompt', 'prompt_token_ids' or"),
        ({"prompt_token_ids": [1], "cache_salt": 3}, TypeError, "cache_salt"),
    ],
)
def test_one_bad_prompt_fails_the_call_by_index_and_the_next_call_is_clean(
    tiny, prompt, error, cause
):
    with pytest.raises(error, match=f"index 1: .*{cause}"):
        run(tiny, [[1, 2, 3], prompt, [4, 5, 6]], greedy(2))
    assert not tiny.llm_engine.has_unfinished_requests()
    assert [output.prompt_token_ids for output in run(tiny, [[7]], greedy(1))] == [[7]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [("", "empty"), ("a\ud800", "surrogate"), (" a" * 1024, "1024 tokens")],
    ids=["empty", "surrogate", "long"],
)
def test_bad_text_is_named_by_index(llm, text, cause):
    with pytest.raises(VLLMValidationError, match=f"index 2: .*{cause}"):
        run(llm, ["a", [1], text], greedy(1))


def test_a_conversation_in_place_of_a_prompt_gets_advice_that_works(smol):
    messages = [{"role": "user", "content": "Hello"}]
    for call in (
        lambda: list(smol.stream(messages, greedy(1))),
        lambda: list(smol.stream([messages], greedy(1))),
        lambda: smol.loglikelihood([(messages, "Hi")], use_tqdm=False),
    ):
        with pytest.raises(VLLMValidationError, match="render it with") as caught:
            call()
    advice = str(caught.value).partition("render it with ")[2].rstrip(".")
    [output] = smol.stream([eval(advice, {"llm": smol, "messages": messages})], greedy(1))
    assert output.prompt_token_ids == smol.chat(messages, greedy(1), False)[0].prompt_token_ids


def test_the_advice_for_a_long_prompt_leaves_room_for_max_tokens(tiny):
    params = greedy(40, ignore_eos=True)
    with pytest.raises(VLLMValidationError, match=r"\{'truncate_prompt_tokens': 216\}") as caught:
        run(tiny, [1] * 300, params)
    assert caught.value.code == "context_length_exceeded"
    [output] = run(tiny, [1] * 300, params, tokenization_kwargs={"truncate_prompt_tokens": 216})
    assert len(output.outputs[0].token_ids) == 40


@pytest.mark.parametrize(
    ("name", "value"),
    [("sampling_params", [greedy(1)] * 3), ("priority", [0]), ("lora_request", [])],
)
def test_lists_of_unequal_length(tiny, name, value):
    with pytest.raises(ValueError, match=f"{name} has {len(value)} entries for 2 prompts"):
        tiny.generate([[1], [2]], **{name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("n", 0), ("n", 1.5), ("n", True), ("seed", 0.5), ("stream_interval", 0)],
        *[("temperature", value) for value in (-0.1, math.nan, math.inf, "1", None, 10**400)],
        *[("top_p", 0), ("top_p", 1.1), ("top_k", -2), ("top_k", 0.5), ("min_p", 2)],
        *[("max_tokens", 0), ("max_tokens", 2.0), ("min_tokens", -1), ("output_kind", "delta")],
        *[("stop", ""), ("stop", [1]), ("stop", 1), ("stop_token_ids", [-1])],
        *[("stop_token_ids", 5), ("presence_penalty", 3), ("repetition_penalty", 0)],
        *[("logprobs", -2), ("prompt_logprobs", 1.5), ("prompt_logprob_start", -1)],
        *[("logprob_token_ids", [-1]), ("bad_words", [""]), ("bad_words", [3])],
        *[("repetition_detection", {"min_count": 2}), ("logits_processors", print)],
        *[("truncate_prompt_tokens", 0), ("truncate_prompt_tokens", -1.0)],
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_parameter_out_of_range_is_refused_when_built_and_when_assigned(tiny, name, value):
    with pytest.raises(VLLMValidationError, match=f"{name} must") as caught:
        SamplingParams(**{name: value})
    assert caught.value.parameter == name
    params = SamplingParams()
    setattr(params, name, value)
    with pytest.raises(VLLMValidationError, match=f"index 1: {name} must"):
        run(tiny, [[1], [2]], [greedy(1), params])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"n": 2, "temperature": 0}, "n must be 1 at temperature 0"),
        ({"stop": "a", "detokenize": False}, "detokenize must"),
        ({"stop": "a"}, "stop needs a tokenizer"),
        ({"stop_token_ids": [512]}, "stop_token_ids must be below 512"),
        ({"logprob_token_ids": [512]}, "logprob_token_ids must be below 512"),
        ({"logprob_token_ids": [5], "logprobs": 3}, "logprobs must be unset"),
        ({"logprobs": 21}, "max_logprobs=20"),
        ({"prompt_logprobs": -1}, "max_logprobs=20"),
        ({"prompt_logprob_start": 1}, "prompt_logprobs must be set"),
        ({"bad_words": ["a"]}, "bad_words needs a tokenizer"),
    ],
)
def test_parameters_that_do_not_go_together(tiny, options, cause):
    with pytest.raises(VLLMValidationError, match=cause):
        run(tiny, [1], SamplingParams(**options))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("best_of", 2), ("prompt_logprob_token_ids", [[1]])],
    ],
)
def test_a_sampling_option_that_is_not_implemented_is_refused_by_name(tiny, name, value):
    with pytest.raises(VLLMValidationError, match=f"{name}=.* is not supported"):
        run(tiny, [1], SamplingParams(**{name: value}))


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ({"lora_request": LoRARequest("a", 1, "folder")}, ValueError, "enable_lora must be True"),
        ({"params": BeamSearchParams(2, 2)}, ValueError, "beam_search"),
        ({"trace_headers": "00-ab"}, ValueError, "trace_headers must"),
        ({"params": {"max_tokens": 1}}, TypeError, "SamplingParams"),
        ({"priority": 0.5}, ValueError, "priority must"),
        ({"arrival_time": math.nan}, ValueError, "arrival_time must"),
        ({"tokenization_kwargs": "left"}, ValueError, "tokenization_kwargs must"),
        ({"tokenization_kwargs": {"padding": True}}, ValueError, "padding"),
        ({"tokenization_kwargs": {"max_length": 4}}, ValueError, "truncation must"),
        ({"tokenization_kwargs": {"truncation": True, "max_length": 0}}, ValueError, "max_length"),
        ({"tokenization_kwargs": {"truncation_side": "up"}}, ValueError, "truncation_side must"),
        ({"tokenization_kwargs": {"truncate_prompt_tokens": 0}}, ValueError, "truncate_prompt"),
    ],
)
def test_the_other_arguments_of_a_request(tiny, arguments, error, cause):
    with pytest.raises(error, match=cause):
        tiny.llm_engine.add_request("a", [1], **{"params": greedy(1)} | arguments)
