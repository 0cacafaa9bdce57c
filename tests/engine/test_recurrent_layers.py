"""Every feature that moves a sequence's position, on a model whose layers keep a state."""

import itertools

import numpy as np
import pytest

from jaxllm import SamplingParams
from jaxllm.engine.metrics.statistics import Statistics
from jaxllm.engine.requests.sequence import GenerationSequence
from jaxllm.runner.model_runner import ModelRunner
from jaxllm.sampling_params import BeamSearchParams
from tests import support
from tests.entrypoints.test_beam_search import assert_same, searched
from tests.support import assert_greedy, drain, greedy, random_prompts, run, slow_case, tiny_llm


@pytest.fixture(scope="module", params=[support.NATIVE, slow_case("xla")])
def _hybrid(request, checkpoint):
    folder, model = checkpoint("qwen3_5")
    with tiny_llm(folder, attention_backend=request.param, block_size=4) as llm:
        yield llm, model


@pytest.fixture
def hybrid(_hybrid):
    _hybrid[0].reset_prefix_cache()
    yield _hybrid
    support.assert_idle(_hybrid[0])


@pytest.fixture
def computed(monkeypatch):
    """Collects each step's number of tokens."""
    counts = []
    monkeypatch.setattr(Statistics, "record_step", lambda _, step: counts.append(len(step.rows)))
    return counts


@pytest.mark.usefixtures("no_drafts")
def test_prompts_and_samples_compute_what_they_share_once(hybrid, computed):
    llm, model = hybrid
    assert_greedy(model, run(llm, random_prompts([5] * 12, shared=60), greedy(3)), 3, 1e-4)
    assert sum(computed) == 60 + 12 * (5 + 2)
    computed.clear()
    [prompt] = random_prompts([41], seed=1)
    [output] = run(llm, [prompt], SamplingParams(n=6, max_tokens=4, seed=0, logprobs=0))
    assert sum(computed) == 40 + 6 * 4
    for sample in output.outputs:
        expected = support.reference_logprobs(model, prompt + sample.token_ids)[40:-1]
        total = expected[np.arange(4), sample.token_ids].sum()
        assert sample.cumulative_logprob == pytest.approx(total, abs=1e-3)


def test_a_step_of_a_beam_computes_one_token(hybrid, computed):
    (llm, model), [prompt] = hybrid, random_prompts([27])
    [output] = llm.beam_search([prompt], BeamSearchParams(4, 10))
    assert_same(output, searched(model, prompt, 4, 10))
    assert sum(computed) == 27 + 4 * 9


def test_a_rejected_token_leaves_no_trace_in_the_state(hybrid, monkeypatch):
    (llm, model), verdicts = hybrid, itertools.cycle([False, True, False, True, False, False, True])
    monkeypatch.setattr(GenerationSequence, "accepts", lambda *_: next(verdicts))
    outputs = run(llm, random_prompts([30, 1, 64, 17]), greedy(20, logprobs=0))
    assert_greedy(model, outputs, 20, 1e-4)


def test_prompt_logprobs_behind_a_cached_prefix(hybrid):
    (llm, model), prompts = hybrid, random_prompts([9, 9], shared=30)
    run(llm, prompts, greedy(1))
    [output] = run(llm, prompts[:1], greedy(1, prompt_logprobs=0))
    found = [
        each[token].logprob
        for each, token in zip(output.prompt_logprobs[1:], prompts[0][1:], strict=True)
    ]
    expected = support.reference_logprobs(model, prompts[0])[np.arange(38), prompts[0][1:]]
    np.testing.assert_allclose(found, expected, atol=3e-4)


@pytest.mark.parametrize("event", ["sleep", "interrupt"])
def test_requests_go_on_after_their_states_are_lost(hybrid, monkeypatch, event):
    (llm, model), engine = hybrid, hybrid[0].llm_engine
    for n, prompt in enumerate(random_prompts([3, 40, 9], shared=10)):
        engine.add_request(str(n), prompt, greedy(12))
    outputs = [output for _ in range(3) for output in engine.step()]
    if event == "sleep":
        llm.sleep(mode="keep")
        llm.wake_up()
    else:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(ModelRunner, "sample_tokens", _interrupt)
            engine.step()
    finished = [output for output in outputs + drain(engine) if output.finished]
    assert len(finished) == 3
    assert_greedy(model, finished, 12, 1e-4)


def _interrupt(*_):
    raise KeyboardInterrupt


def test_the_models_own_pass_skips_padding_wherever_it_is(hybrid):
    (llm, model), [prompt] = hybrid, random_prompts([70])
    mask = np.ones((3, 75), bool)
    mask[0, :5] = mask[1, -5:] = mask[2, 20:25] = False
    tokens = np.full(mask.shape, 7)
    tokens[mask] = prompt * 3
    found = np.asarray(llm.model(tokens, mask))[mask].reshape(3, 70, -1)
    np.testing.assert_allclose(found, [support.reference_logits(model, prompt)] * 3, atol=1e-3)
