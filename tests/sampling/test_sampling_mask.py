"""`return_sampling_mask`: the tokens that each token was sampled from."""

import numpy as np
import pytest
from scipy.special import logsumexp, softmax

from jaxllm import SamplingParams
from jaxllm.sampling_params import RequestOutputKind
from tests.speculation.support import Oracle, plainly, proposing, speculating
from tests.support import drain, greedy, random_prompts, reference_logits, run, slow_case, tiny_llm


def kept(logits, top_k=0, top_p=1.0, min_p=0.0, allowed_token_ids=range(301)):
    ids = np.array(allowed_token_ids)
    ids = ids[np.argsort(-logits[ids])]
    ids = ids[logits[ids] >= logits[ids[0]] + np.log(max(min_p, 1e-300))][: top_k or None]
    shares = softmax(logits[ids].astype(np.float64))
    return sorted(ids[np.cumsum(shares) - shares < top_p + (top_p == 1)].tolist())


FILTERS = [
    {"top_k": 3},
    {"top_p": 0.7},
    {"min_p": 0.2, "top_k": 9},
    {"allowed_token_ids": [9, 4]},
    {},
]


@pytest.mark.parametrize("backend", ["auto", slow_case("xla")])
def test_it_lists_what_the_filters_keep_and_normalises_the_logprobs(checkpoint, backend):
    folder, model = checkpoint("qwen2")
    options = {"logprobs_mode": "processed_logprobs", "attention_backend": backend}
    llm = tiny_llm(folder, return_sampling_mask=True, **speculating(**options))
    prompts = random_prompts([5] * len(FILTERS))
    params = [
        SamplingParams(temperature=0.8, seed=0, max_tokens=6, logprobs=0, **f) for f in FILTERS
    ]
    outputs = plainly(llm, prompts, params)
    for prompt, filters, output in zip(prompts, FILTERS, outputs, strict=True):
        [sample] = output.outputs
        rows = reference_logits(model, prompt + sample.token_ids)[4:-1] / 0.8
        assert sample.sampling_mask.token_ids == [kept(row, **filters) for row in rows]
        for n, (token, ids) in enumerate(
            zip(sample.token_ids, sample.sampling_mask.token_ids, strict=True)
        ):
            expected = rows[n, token] - logsumexp(rows[n, ids])
            assert sample.logprobs[n][token].logprob == pytest.approx(expected, abs=3e-4)
    with proposing(llm, Oracle(outputs, 0.8)):
        delta = SamplingParams(
            temperature=0.8, seed=0, max_tokens=6, top_k=3, output_kind=RequestOutputKind.DELTA
        )
        llm.llm_engine.add_request("a", prompts[0], delta)
        parts = [ids for o in drain(llm.llm_engine) for ids in o.outputs[0].sampling_mask.token_ids]
    assert parts == outputs[0].outputs[0].sampling_mask.token_ids


def test_it_is_absent_unless_asked_for(paired):
    assert run(paired[0], [[1, 2]], greedy(2))[0].outputs[0].sampling_mask is None
