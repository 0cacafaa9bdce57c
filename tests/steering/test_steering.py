"""Each request's steering vectors, against forward hooks on transformers' model."""

import pickle

import numpy as np
import pytest

from jaxllm import SamplingParams, SteeringVector
from tests.speculation.support import (
    assert_any_draft_gives_plain_outputs,
    plainly,
    speculating,
)
from tests.steering.support import assert_hooks_agree, direction, hooked, mixed_batch
from tests.support import (
    compilations,
    greedy,
    random_prompts,
    reference_logits,
    run,
    slow_case,
    tiny_llm,
    token_ids,
)


def test_a_mixed_batch_with_chunks_preemption_and_a_shared_prefix(paired):
    llm, model = paired
    before = llm._core.scheduler.preemptions
    for _ in range(2):  # The second time, the prefix cache has the steered pages.
        outputs = assert_hooks_agree(llm, model, *mixed_batch(), tokens=30)
    assert llm._core.scheduler.preemptions > before
    assert len({tuple(tokens) for tokens in token_ids(outputs)}) == len(outputs)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3_5", {"max_num_batched_tokens": 128}),
        slow_case("gemma3", {"attention_backend": "xla"}),
        slow_case("gemma4", {}),
        slow_case("qwen3_moe", {"batch_invariant": True}),
    ],
)
def test_other_families_and_backends(checkpoint, name, options):
    folder, model = checkpoint(name)
    batch = mixed_batch(depth=model.config.num_hidden_layers)
    assert_hooks_agree(tiny_llm(folder, **options), model, *batch)


def test_with_speculation(checkpoint):
    folder, model = checkpoint("qwen2")
    llm, (prompts, settings) = tiny_llm(folder, **speculating()), mixed_batch()
    prompts = [[*prompt, n] for n, prompt in enumerate(prompts)]
    params = [greedy(20, logprobs=1, steering_vectors=each) for each in settings]
    expected = assert_any_draft_gives_plain_outputs(llm, prompts, params)
    assert token_ids(assert_hooks_agree(llm, model, prompts, settings, 20)) == token_ids(expected)
    assert token_ids(plainly(llm, prompts, greedy(20)))[1:-1] != token_ids(expected)[1:-1]


def test_the_prefix_cache_serves_only_pages_that_were_steered_alike(paired):
    llm, prompt = paired[0], random_prompts([50], seed=5)[0]

    def cached(length=50, **options):
        vectors = [SteeringVector(**{"layer": 1, "vector": direction(0)} | options)]
        [output] = run(
            llm, [prompt[:length]], greedy(1, steering_vectors=vectors if options else [])
        )
        return output.num_cached_tokens

    llm.reset_prefix_cache()
    assert [cached(), cached(positions="generated"), cached(positions=[20])] == [0, 48, 20]
    assert [cached(scale=2), cached(scale=2.0), cached(scale=2, positions="prompt")] == [0, 48, 48]
    assert [cached(scale=2.001), cached(scale=2, layer=0), cached(scale=2, mode="replace")] == [
        0
    ] * 3
    assert [cached(35, positions=[-1]), cached(positions=[-1]), cached(positions=[34])] == [
        0,
        32,
        32,
    ]


def test_hidden_states_show_the_steering_and_patching_them_in_copies_a_prompt(paired):
    llm, model = paired
    source, target = random_prompts([9, 9])
    vectors = [SteeringVector(1, direction(1), 3.0)]
    params = greedy(1, prompt_hidden_states=[1], logprobs=0)
    [plain] = run(llm, [source], params)
    [steered] = run(llm, [source], greedy(1, prompt_hidden_states=[1], steering_vectors=vectors))
    shift = steered.prompt_hidden_states[1] - plain.prompt_hidden_states[1]
    np.testing.assert_allclose(shift, np.tile(3 * direction(1), (9, 1)), atol=1e-4)
    patch = SteeringVector(1, plain.prompt_hidden_states[1], positions=range(9), mode="replace")
    [patched] = run(llm, [target], greedy(1, steering_vectors=patch, logprobs=0))
    assert token_ids([patched]) == [[reference_logits(model, source)[-1].argmax()]]
    assert patched.outputs[0].cumulative_logprob == pytest.approx(
        plain.outputs[0].cumulative_logprob, abs=1e-4
    )


def test_new_values_compile_nothing_and_more_vectors_than_slots_take_turns(paired):
    llm, model = paired
    prompt = random_prompts([100])[0]

    def sweep(seed, rows):
        at = {"positions": range(rows), "mode": ("add", "ablate", "replace")[seed % 3]}
        layers = 2 if at["mode"] == "replace" else 3
        settings = [
            [SteeringVector(n % layers, direction(seed + n, rows, 96), 0.1 * n, **at)]
            for n in range(1, 5)
        ]
        return [prompt[:rows]] * 4, settings

    for rows in 100, 3:
        assert_hooks_agree(llm, model, *sweep(0, rows), tokens=3)
    with compilations() as compiled:
        for seed, rows in (1, 100), (5, 3):
            assert_hooks_agree(llm, model, *sweep(seed, rows), tokens=3)
    assert not compiled


@pytest.mark.parametrize("layer", [2, -1])
def test_the_last_layers_states_cannot_be_put_back(paired, layer):
    patch = SteeringVector(layer, direction(0, 96), mode="replace")
    with pytest.raises(ValueError, match=r"below 2 for mode='replace'.*logit_lens"):
        run(paired[0], [1, 2], greedy(1, steering_vectors=patch))


def test_the_scheduler_admits_no_more_vectors_than_there_are_slots(dummy):
    llm, most = dummy(), 0
    for n in range(5):
        vectors = SteeringVector(1, direction(n, 100, 64), positions=range(100))
        llm.llm_engine.add_request(str(n), [5] * 4, greedy(110, steering_vectors=vectors))
    while llm.llm_engine.has_unfinished_requests():
        llm.llm_engine.step()
        most = max(most, len(llm._core.scheduler.batch.running))
    assert most == 2


def test_any_librarys_array_or_json_serves_and_is_copied(paired):
    import jax.numpy as jnp
    import torch

    llm, model = paired
    values, prompt = np.round(direction(2) * 8) / 8, [3, 4, 5]
    forms = values.astype(np.float64), jnp.asarray(values, "bfloat16"), values.tolist()
    forms += (torch.tensor(values, requires_grad=True).bfloat16(),)
    vectors = [SteeringVector(np.int64(1), each, torch.tensor(2.0)) for each in forms]
    forms[0][:] = 0
    vectors += [{"layer": 1, "vector": forms[2], "scale": 2}]
    params = [greedy(1, steering_vectors=[each]) for each in vectors]
    assert all(each == params[0] == pickle.loads(pickle.dumps(each.clone())) for each in params)
    with hooked(model, vectors[:1], 3):
        expected = reference_logits(model, prompt)[-1].argmax()
    assert token_ids(run(llm, [prompt] * 5, params)) == [[expected]] * 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vector": np.ones(95)}, "hidden size, 96.*got 95"),
        ({"vector": np.ones((2, 96))}, r"shape \[hidden\], got \[2, 96\]"),
        ({"vector": np.ones((2, 96)), "positions": [0, 1, 2]}, r"\[3, hidden\]"),
        ({"vector": [np.nan] * 96}, r"nan at \[0\].*finite"),
        ({"vector": [1e39] * 96}, "finite float32"),
        ({"vector": "up"}, "array of floats"),
        ({"vector": np.zeros(96), "mode": "ablate"}, "direction"),
        ({"layer": 3}, "from -3 to 2, got 3"),
        ({"layer": 1.0}, "layer must be an integer"),
        ({"scale": np.nan}, "scale must be a number"),
        ({"mode": "subtract"}, "'ablate'"),
        ({"positions": "last"}, "'generated'"),
        ({"positions": []}, "list of indices"),
        ({"positions": [-4]}, "from -3 to 5, got -4"),
        ({"positions": [6]}, "from -3 to 5, got 6"),
        ({"positions": [2, -1]}, "each position once"),
    ],
)
def test_a_bad_vector_is_refused_with_the_expected_value(paired, options, message):
    with pytest.raises(ValueError, match=message):
        vector = SteeringVector(**{"layer": 1, "vector": np.ones(96)} | options)
        run(paired[0], [[1, 2, 3]], SamplingParams(max_tokens=4, steering_vectors=[vector]))
