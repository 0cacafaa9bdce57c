"""Reading and steering inside layers, against hooks on transformers' model."""

import numpy as np
import pytest
from scipy.special import entr

from jaxllm import SamplingParams, SteeringVector
from jaxllm.runner.step import programs
from tests.speculation.support import speculating
from tests.steering.support import assert_readings_agree, direction, hooked, inner_batch
from tests.support import (
    NATIVE,
    TINY,
    assert_idle,
    compilations,
    greedy,
    random_prompts,
    reference_logprobs,
    run,
    slow_case,
    tiny_llm,
)

TIGHTLY = "qwen3_moe", "qwen3_5"  # These have too few pages, and so are preempted.
# In the first two, experts work beside an MLP, and transformers has no module for the two together.
# Nemotron's layers each lack some sites, so it has a test of its own.
WITHOUT_HOOKS = "gemma4-moe", "granitemoehybrid", "nemotron_h", "nemotron_h-moe"


def test_a_mixed_batch_with_chunks_preemption_and_a_shared_prefix(paired):
    llm, model = paired
    before = llm._core.scheduler.preemptions
    for _ in range(2):  # The second time, the prefix cache has pages and records.
        assert_readings_agree(llm, model, tokens=60)
    assert llm._core.scheduler.preemptions > before


@pytest.mark.parametrize(
    "name",
    [slow_case(n) for n in TINY if n not in ("qwen2", *WITHOUT_HOOKS)],
)
def test_every_family(checkpoint, name):
    folder, model = checkpoint(name)
    is_tight = name in TIGHTLY
    pages = {"num_gpu_blocks_override": 9} if is_tight else {}
    llm = tiny_llm(folder, max_num_batched_tokens=32 if is_tight else 64, **pages)
    assert_readings_agree(llm, model, tokens=50 if is_tight else 12)
    assert llm._core.scheduler.preemptions or not is_tight
    assert_idle(llm)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"attention_backend": "xla"},
        {"enable_prefix_caching": False, "async_scheduling": False},
        {"max_num_batched_tokens": 512, "max_num_seqs": 8},
        speculating(),
    ],
)
def test_other_settings(checkpoint, options):
    folder, model = checkpoint("qwen2")
    assert_readings_agree(tiny_llm(folder, **options), model)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["granitemoe", "qwen3_5"])
@pytest.mark.parametrize("backend", [NATIVE, "xla"])
def test_a_neighbours_sites_change_no_bit_under_batch_invariant(checkpoint, name, backend):
    folder, model = checkpoint(name)
    llm = tiny_llm(folder, batch_invariant=True, attention_backend=backend)
    prompts, settings = inner_batch(model)
    own = greedy(8, logprobs=5)
    [alone] = run(llm, prompts[:1], own)
    llm.reset_prefix_cache()
    others = [greedy(20, steering_vectors=v, hidden_states=[(1, "mlp")]) for v in settings[1:4]]
    beside = run(llm, [*prompts[1:4], prompts[0]], [*others, own])[-1]
    assert beside.outputs[0].logprobs == alone.outputs[0].logprobs


@pytest.mark.parametrize("positions", [[-1], [30, 2, 2, -20], "mean"])
@pytest.mark.parametrize("more", [{"max_tokens": 0}, {"max_tokens": 2, "prompt_logprobs": 0}])
def test_chosen_positions_and_the_mean(paired, positions, more):
    import torch

    llm, model = paired
    prompts = random_prompts([15, 3, 3], seed=3, shared=37)
    for patterns in None, [1]:
        sites = [1, -1, (0, "heads", 2)]
        options = {"prompt_hidden_states": sites, "prompt_attentions": patterns, **more}
        outputs = run(llm, prompts, SamplingParams(prompt_positions=positions, **options))
        for prompt, output in zip(prompts, outputs, strict=True):
            with hooked(model, [], 0, sites[2:]) as found, torch.no_grad():
                result = model(
                    torch.tensor([prompt]), output_hidden_states=True, output_attentions=True
                )
            found |= {n: result.hidden_states[n][0].numpy() for n in sites[:2]}
            for name, rows in found.items():
                expected = rows.mean(axis=0) if positions == "mean" else rows[positions]
                np.testing.assert_allclose(output.prompt_hidden_states[name], expected, atol=2e-4)
            if patterns:
                weights = result.attentions[1][0].numpy()
                expected = weights.mean(axis=1) if positions == "mean" else weights[:, positions]
                np.testing.assert_allclose(output.prompt_attentions[1], expected, atol=1e-4)


def test_reading_alone_stops_at_the_deepest_site_and_spoils_no_cached_page(paired, monkeypatch):
    llm, model = paired
    routes, forward = [], programs.Programs.forward

    def spy(self, packing, route, *args, **options):
        routes.append(route)
        return forward(self, packing, route, *args, **options)

    monkeypatch.setattr(programs.Programs, "forward", spy)
    prompts = random_prompts([128, 40], seed=11)  # With no token to sample, one fills the context.
    for site, depth in (0, 0), (1, 1), ((0, "mlp"), 1), ((1, "heads"), None), (-1, None):
        routes.clear()
        [output, _] = run(llm, prompts, SamplingParams(max_tokens=0, prompt_hidden_states=[site]))
        assert {route.depth for route in routes} == {depth}
        assert (output.outputs[0].text, output.outputs[0].finish_reason) == ("", "length")
    [prompt] = random_prompts([40], seed=12)
    run(llm, [prompt], SamplingParams(max_tokens=0, prompt_hidden_states=[1]))
    [output] = run(llm, [prompt], greedy(1, logprobs=0))
    assert output.num_cached_tokens == 0
    best = reference_logprobs(model, prompt)[-1].max()
    assert output.outputs[0].cumulative_logprob == pytest.approx(best, abs=1e-4)


def test_more_sites_than_a_step_has_room_for_take_turns_or_are_refused(checkpoint):
    folder, model = checkpoint("qwen2")
    llm = tiny_llm(folder, max_num_seqs=16, max_num_batched_tokens=16)
    sites = [(n, part) for n in (0, 1) for part in ("heads", "attention", "mlp")]
    prompts = random_prompts([3] * 18)
    params = [greedy(3, hidden_states=[sites[n % 6]]) for n in range(18)]
    for n, (prompt, output) in enumerate(zip(prompts, run(llm, prompts, params), strict=True)):
        with hooked(model, [], 0, sites) as found:
            reference_logprobs(model, prompt + output.outputs[0].token_ids)
        [rows] = output.outputs[0].hidden_states.values()
        np.testing.assert_allclose(rows, found[sites[n % 6]][2:-1], atol=2e-4)
    llm = tiny_llm(folder, batch_invariant=True)
    with pytest.raises(ValueError, match="as large as 6 residuals, and a step has room for 2"):
        run(llm, prompts, greedy(1, prompt_hidden_states=sites))


def test_other_layers_heads_and_values_compile_nothing(paired):
    llm, prompt = paired[0], random_prompts([9])

    def ablate(layer, head):
        vector = SteeringVector((layer, "heads", head), direction(head, 16), mode="ablate")
        return run(llm, prompt, greedy(3, steering_vectors=vector, hidden_states=[(layer, "mlp")]))

    ablate(0, 0)
    with compilations() as compiled:
        ablate(1, 4)
    assert not compiled


def test_states_that_overflow_are_an_error(paired):
    huge = [SteeringVector(0, np.full(96, 1e38), 1e38)]
    params = SamplingParams(max_tokens=0, prompt_hidden_states=[1], steering_vectors=huge)
    assert "not finite" in run(paired[0], [[1, 2]], params)[0].error


def test_each_tokens_entropy(paired):
    llm, model = paired
    prompts = random_prompts([20, 5, 1], seed=4)
    params = [greedy(9, entropy=True, prompt_logprobs=0), greedy(9), greedy(9, entropy=True)]
    first, plain, last = run(llm, prompts, params)
    assert (plain.outputs[0].entropy, plain.prompt_entropy, last.prompt_entropy) == (None,) * 3
    for output in last, first:
        ids = output.prompt_token_ids + output.outputs[0].token_ids
        expected = entr(np.exp(reference_logprobs(model, ids))).sum(axis=1)[:-1]
        np.testing.assert_allclose(output.outputs[0].entropy, expected[-9:], atol=2e-4)
    np.testing.assert_allclose(first.prompt_entropy, [np.nan, *expected[:-9]], atol=2e-4)
    [only] = run(llm, prompts[:1], greedy(0, entropy=True, prompt_logprobs=0))
    np.testing.assert_allclose(only.prompt_entropy, first.prompt_entropy, atol=2e-4)
    assert run(llm, prompts[2:], greedy(0, prompt_logprobs=0))[0].prompt_logprobs == [None]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt_hidden_states": [(0, "ffn")]}, "'attention', 'mlp'"),
        ({"prompt_hidden_states": (0, "mlp")}, r"\(layer, part\).*got 'mlp'"),
        ({"hidden_states": [(2, "mlp")]}, "from -2 to 1, got 2"),
        ({"hidden_states": [(0, "heads", 6)]}, "head from 0 to 5"),
        ({"hidden_states": [(0, "mlp", 1)]}, "'heads', head"),
        ({"prompt_attentions": [2]}, "from -2 to 1, got 2"),
        ({"prompt_positions": [0]}, "unset without"),
        ({"prompt_attentions": [0], "prompt_positions": "last"}, "'mean', or a list"),
        ({"prompt_attentions": [0], "prompt_positions": [3]}, "from -3 to 2, got 3"),
        ({"max_tokens": 0}, "at least 1"),
        ({"max_tokens": 0, "hidden_states": [0]}, "at least 1"),
        ({"steering_vectors": {"layer": [0, "heads", 1], "vector": [1] * 96}}, "16, as its size"),
    ],
)
def test_a_bad_site_is_refused(paired, options, message):
    with pytest.raises(ValueError, match=message):
        run(paired[0], [[1, 2, 3]], SamplingParams(**options))


def test_patterns_too_large_for_the_host_are_refused_before_anything_runs(dummy):
    llm = dummy(max_model_len=32768, hf_overrides={"max_position_embeddings": 32768})
    with pytest.raises(ValueError, match=r"GiB.*prompt_positions"):
        run(llm, [[1] * 30000], SamplingParams(prompt_attentions=[0]))
