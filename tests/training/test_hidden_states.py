import numpy as np
import pytest

from jaxllm import SamplingParams
from jaxllm.sampling_params import RequestOutputKind
from tests.support import greedy, random_prompts, reference_logprobs, run


def reference_states(model, ids):
    import torch

    with torch.no_grad():
        return [
            x[0].numpy()
            for x in model(torch.tensor([ids]), output_hidden_states=True).hidden_states
        ]


def test_against_transformers_when_chunked_preempted_and_cached(paired):
    (llm, model), prompts = paired, random_prompts([1, 30, 7, 16, 45, 2], shared=35)
    choices = [
        ([1, -1], [0, 2]),
        (None, [1]),
        ([0], None),
        (None, None),
        ([2, 1], [-2]),
        ([1], [1]),
    ]
    params = [
        SamplingParams(
            n=2,
            max_tokens=25,
            hidden_states=own,
            prompt_hidden_states=prompt,
            prompt_logprobs=0 if n > 3 else None,
            prompt_logprob_start=9 if n > 4 else None,
        )
        for n, (own, prompt) in enumerate(choices)
    ]
    before = llm._core.scheduler.preemptions
    for prompt, each, output in zip(prompts, params, run(llm, prompts, params), strict=True):
        assert list(output.prompt_hidden_states or ()) == (each.prompt_hidden_states or [])
        for sample in output.outputs:
            assert list(sample.hidden_states or ()) == (each.hidden_states or [])
            expected = reference_states(model, prompt + sample.token_ids)
            for layer, states in (sample.hidden_states or {}).items():
                np.testing.assert_allclose(states, expected[layer][len(prompt) - 1 : -1], atol=5e-4)
        for layer, states in (output.prompt_hidden_states or {}).items():
            np.testing.assert_allclose(states, expected[layer][: len(prompt)], atol=5e-4)
        if each.prompt_logprobs is not None:
            start, rows = each.prompt_logprob_start or 0, reference_logprobs(model, prompt)
            found = [p and next(iter(p.values())).logprob for p in output.prompt_logprobs]
            scores = rows[np.arange(start, len(prompt) - 1), prompt[start + 1 :]]
            assert found == pytest.approx([None] * (start + 1) + scores.tolist(), abs=2e-4)
    assert llm._core.scheduler.preemptions > before


@pytest.mark.usefixtures("no_drafts")
def test_deltas_hold_what_is_new(paired):
    options = {"hidden_states": [1], "prompt_hidden_states": [1]}
    [whole] = run(paired[0], [4, 5], greedy(3, **options))
    deltas = list(
        paired[0].stream([4, 5], greedy(3, output_kind=RequestOutputKind.DELTA, **options))
    )
    joined = np.concatenate([delta.outputs[0].hidden_states[1] for delta in deltas])
    np.testing.assert_array_equal(joined, whole.outputs[0].hidden_states[1])
    assert [delta.prompt_hidden_states is None for delta in deltas] == [False, True, True]


@pytest.mark.parametrize("layers", [[3], [-4], [0.5], 1])
def test_a_layer_that_does_not_exist(paired, layers):
    with pytest.raises(ValueError, match="hidden_states must"):
        run(paired[0], [1], greedy(1, hidden_states=layers))
