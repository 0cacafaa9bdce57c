"""Steering, embeddings and inner states in `llm.model`, and their gradients, against torch."""

import dataclasses
import types

import jax
import numpy as np
import pytest

from jaxllm import SteeringVector
from tests.steering.support import direction, hooked, inner_batch
from tests.support import greedy, random_prompts, run, slow_case, tiny_llm

READS = [1, (0, "heads", 1), (1, "attention"), (-1, "mlp")]


def assert_gradients_agree(llm, reference, remat=False, atol=2e-3):
    """Differentiates a padded batch in every kind of steering vector, and in its embeddings."""
    import torch

    vectors = [each for some in inner_batch(reference)[1] for each in some or ()]
    rows, prompt_lengths = random_prompts([11, 7]), np.array([6, 5])
    tokens, mask = np.array([rows[0], [0] * 4 + rows[1]]), np.array([[1] * 11, [0] * 4 + [1] * 7])

    def loss(vectors, embeds, model, mask):
        logprobs, states, patterns = model.token_logprobs(
            tokens,
            mask,
            inputs_embeds=embeds,
            steering_vectors=vectors,
            prompt_lengths=prompt_lengths,
            output_hidden_states=READS,
            output_attentions=[-1],
            remat=remat,
        )
        return logprobs.sum(), (states, patterns)

    model = llm.model
    gradient = jax.jit(jax.value_and_grad(loss, (0, 1), has_aux=True))
    (total, (states, patterns)), (found, of_embeds) = gradient(
        vectors, model.embeddings(tokens), model, mask
    )
    twins = [types.SimpleNamespace(**vars(each)) for each in vectors]
    for twin in twins:
        twin.vector = torch.tensor(twin.vector.copy(), requires_grad=True)
        twin.scale = torch.tensor(twin.scale, requires_grad=True)
    expected = 0
    for n, row in enumerate(rows):
        embeds = reference.get_input_embeddings()(torch.tensor([row])).detach().requires_grad_()
        with hooked(reference, twins, prompt_lengths[n], READS) as seen:
            result = reference(inputs_embeds=embeds, output_attentions=True)
        own = result.logits[0, :-1].log_softmax(-1)[range(len(row) - 1), row[1:]].sum()
        own.backward()
        expected, real = expected + own.item(), slice(-len(row), None)
        _assert_close(of_embeds[n, real], embeds.grad[0], atol)
        _assert_close(patterns[-1][n, :, real, real], result.attentions[-1][0].detach(), atol)
        for name in READS:
            _assert_close(states[name][n, real], seen[name], atol)
    reference.zero_grad()
    assert total == pytest.approx(expected, abs=atol)
    for own, twin in zip(found, twins, strict=True):
        _assert_close(own.vector, twin.vector.grad, atol)
        _assert_close(own.scale, twin.scale.grad, atol)


def _assert_close(found, expected, atol):
    np.testing.assert_allclose(found, expected, atol=atol * max(float(abs(expected).max()), 1))


@pytest.mark.parametrize(
    ("name", "remat"),
    [
        ("qwen2", True),
        *(slow_case(name, False) for name in ("qwen3_moe", "qwen3_5", "gemma3", "gpt_oss", "gpt2")),
    ],
)
def test_gradients_equal_torchs(checkpoint, paired, name, remat):
    folder, reference = checkpoint(name)
    assert_gradients_agree(paired[0] if name == "qwen2" else tiny_llm(folder), reference, remat)


def test_a_learned_vector_steers_the_engine(paired):
    llm, [prompt] = paired[0], random_prompts([6])

    @jax.jit
    def improve(steering, model):
        def loss(steering):
            return -model.token_logprobs([*prompt, 42], steering_vectors=[steering])[-1]

        return jax.tree.map(lambda x, g: x - 0.5 * g, steering, jax.grad(loss)(steering))

    steering, model = SteeringVector((1, "mlp"), np.zeros(96)), llm.model
    for _ in range(60):
        steering = improve(steering, model)
    outputs = run(llm, [prompt] * 2, [greedy(1), greedy(1, steering_vectors=[steering])])
    assert [each.outputs[0].token_ids == [42] for each in outputs] == [False, True]


def test_a_vector_may_be_made_inside_a_gradient(paired):
    import torch

    (llm, reference), [prompt] = paired, random_prompts([6])
    model = llm.model

    def metric(shift):
        steering = SteeringVector(1, shift, positions=range(6))
        return model(prompt, steering_vectors=steering)[-1, 42]

    twin = types.SimpleNamespace(**vars(SteeringVector(1, direction(0))))
    twin.vector, twin.positions = torch.zeros(6, 96, requires_grad=True), tuple(range(6))
    with hooked(reference, [twin], 6):
        reference(torch.tensor([prompt])).logits[0, -1, 42].backward()
    reference.zero_grad()
    _assert_close(jax.jit(jax.grad(metric))(np.zeros((6, 96), "f4")), twin.vector.grad, 1e-3)


def test_bad_arguments_are_refused(paired):
    model, vector = paired[0].model, SteeringVector(1, direction(0))
    for options, message in [
        (
            {"steering_vectors": dataclasses.replace(vector, positions="generated")},
            "prompt_lengths",
        ),
        ({"steering_vectors": dataclasses.replace(vector, positions=[3])}, "from -3 to 2"),
        ({"steering_vectors": SteeringVector((0, "heads", 0), direction(0))}, "16, as its size"),
        ({"inputs_embeds": np.zeros((3, 95))}, r"shape \[3, 96\]"),
        ({"output_hidden_states": [(5, "mlp")]}, "from -2 to 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            model([1, 2, 3], **options)
