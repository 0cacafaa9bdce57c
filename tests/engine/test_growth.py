"""What many requests, samples or steps share is made once."""

import pickle
import tracemalloc

import numpy as np
import pytest

from jaxllm import SamplingParams
from jaxllm.sampling_params import RequestOutputKind
from tests.support import COUNT, run


def test_equal_lists_are_held_once_and_a_changed_one_is_seen(llm):
    lists = {
        "allowed_token_ids": list(range(2000)),
        "bad_words": ["four"],
        "logit_bias": {5: 1.0},
        "stop_token_ids": [9],
    }
    params = [SamplingParams(seed=seed, max_tokens=2, **lists) for seed in range(3)]
    params[2].allowed_token_ids[:] = [7]
    first, second, third = (
        llm._core.requests[name].options for name in llm.enqueue([COUNT] * 3, params)
    )
    assert first.rules.allowed is second.rules.allowed and first.rules.bans is third.rules.bans
    assert (
        first.logits_options.bias is third.logits_options.bias and first.stop_ids is third.stop_ids
    )
    assert llm.wait_for_completion(use_tqdm=False)[2].outputs[0].token_ids == [7, 7]
    params[2].allowed_token_ids = [1]
    run(llm, COUNT, params[2])
    params[2].allowed_token_ids = [True]
    with pytest.raises(ValueError, match="allowed_token_ids"):
        run(llm, COUNT, params[2])


@pytest.mark.parametrize("flat", [False, True])
def test_cumulative_outputs_are_beginnings_of_the_last_and_reuse_idle_samples(tiny, flat):
    options = {"logprobs": 2, "prompt_logprobs": 1, "hidden_states": [-1], "flat_logprobs": flat}
    params = SamplingParams(n=12, max_tokens=4, output_kind=RequestOutputKind.CUMULATIVE, **options)
    *earlier, last = tiny.stream([1, 2, 3], params)
    for output in earlier:
        assert output.prompt_logprobs == last.prompt_logprobs
        assert [s.index for s in output.outputs] == list(range(len(output.outputs)))
        for sample, whole in zip(output.outputs, last.outputs, strict=False):
            count = len(sample.token_ids)
            assert sample.token_ids == whole.token_ids[:count]
            assert list(sample.logprobs) == list(whole.logprobs)[:count]
            if flat:
                assert sample.logprobs.ranks == whole.logprobs[:count].ranks
                assert pickle.loads(pickle.dumps(sample.logprobs))[-1] == whole.logprobs[count - 1]
            np.testing.assert_array_equal(sample.hidden_states[-1], whole.hidden_states[-1][:count])
    assert earlier[-1].outputs[0] is earlier[-2].outputs[0]


def test_enqueue_copies_nothing_of_the_queue(tiny):
    params = SamplingParams(max_tokens=1)

    def least_peak():
        peaks = []
        for _ in range(5):  # A table may grow in one of the calls.
            tracemalloc.start()
            tiny.enqueue([[1]], params, use_tqdm=False)
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
        return min(peaks)

    alone = least_peak()
    tiny.enqueue([[1]] * 3000, params, use_tqdm=False)
    behind_others = least_peak()
    tiny.llm_engine.abort_request(tiny._core.active_ids())
    assert behind_others < alone + 8 * 1000
