"""`llm.model`, its gradients, and `update_weights`."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxllm import PoolingParams, SamplingParams
from tests import support
from tests.lora.support import assert_scores
from tests.support import (
    compilations,
    drain,
    greedy,
    random_prompts,
    run,
    tiny_llm,
    token_ids,
)

PROMPT = random_prompts([40])[0]
SCORED = SamplingParams(max_tokens=6, logprobs=0, seed=1)


@pytest.fixture(scope="module")
def _llm(checkpoint):
    return tiny_llm(checkpoint("qwen2")[0])


@pytest.fixture
def llm(_llm, checkpoint):
    yield _llm
    _llm.update_weights(checkpoint("qwen2")[1].state_dict())


@jax.jit
def logprobs(model, tokens):
    rows = jax.nn.log_softmax(model(tokens[:-1]))
    return jnp.take_along_axis(rows, tokens[1:, None], axis=1)[:, 0]


def assert_consistent(llm, model):
    [sample] = run(llm, PROMPT, SCORED)[0].outputs
    found = [p[t].logprob for p, t in zip(sample.logprobs, sample.token_ids, strict=True)]
    assert found == pytest.approx(
        logprobs(model, np.array(PROMPT + sample.token_ids))[-6:].tolist(), abs=2e-4
    )
    return found


def descend(model):
    gradient = jax.grad(lambda m: logprobs(m, np.array(PROMPT)).mean())(model)
    return jax.tree.map(lambda w, g: w + 0.1 * g, model, gradient)


@pytest.mark.parametrize("name", ["gemma2", "phi3", "gpt2", "bert"])
def test_padded_batches_and_gradients_match_transformers(tmp_path, name):
    import torch

    reference = support.random_checkpoint(
        name, tmp_path, "" if name == "bert" else "ForCausalLM", pad_token_id=None
    )
    llm, tokens, mask = (
        tiny_llm(tmp_path),
        np.array(random_prompts([40] * 3)),
        np.ones((3, 40), int),
    )
    mask[0, :7] = mask[1, 30:] = 0

    def loss(model):
        outputs = (model if model.generates else model.hidden_states)(
            tokens, mask, remat=name == "phi3"
        )
        return (jnp.sin(outputs) * mask[..., None]).sum() / 100

    expected = sum(
        reference(torch.tensor(t[m == 1][None]))[0].sin().sum() / 100
        for t, m in zip(tokens, mask, strict=True)
    )
    expected.backward()
    value, gradient = jax.jit(jax.value_and_grad(loss))(llm.model)
    assert value == pytest.approx(expected.item(), abs=1e-3)
    llm.update_weights(gradient)  # To read it by name.
    theirs = {k: p.grad for k, p in reference.named_parameters()}
    for key, ours in llm._core.model_runner.store.tensors():
        np.testing.assert_allclose(ours, theirs[key.removeprefix("bert.")], atol=2e-3, rtol=2e-3)


def test_generation_agrees_with_it_before_and_after_an_update_that_copies_and_compiles_nothing(llm):
    def addresses(tree):
        return {array.unsafe_buffer_pointer() for array in jax.tree.leaves(tree)}

    before, model = assert_consistent(llm, llm.model), jax.jit(descend)(llm.model)
    assert addresses(llm.model) == addresses(llm._core.model_runner._weights)
    with compilations() as compiled:
        llm.update_weights(model)
        assert run(llm, PROMPT, SCORED)[0].num_cached_tokens == 0
    assert not compiled
    assert addresses(model) == addresses(llm._core.model_runner._weights)
    assert assert_consistent(llm, model) != pytest.approx(before, abs=0.01)


@pytest.mark.parametrize(
    "form", [nnx.state, lambda m: nnx.to_pure_dict(nnx.state(m)), jax.device_get]
)
def test_other_forms_of_the_pytree(llm, form):
    model = jax.tree.map(lambda w: w * 0.9, llm.model)
    llm.update_weights(form(model))
    assert_consistent(llm, model)


@pytest.mark.parametrize("tokens", [[1, 301], [-100], [0.5], [1] * 257])
def test_tokens_that_the_module_cannot_take(llm, tokens):
    with pytest.raises(ValueError, match="tokens must"):
        llm.model(tokens)


def test_changing_the_module_alone_changes_nothing(llm):
    original, model = llm.model, llm.model
    model.norm.weight[...] *= 2
    assert_consistent(llm, original)


@pytest.mark.parametrize("name", ["qwen2", "gpt2"])
def test_tensors_by_name_whole_or_one_at_a_time(checkpoint, name):
    folder, base = checkpoint(name)
    llm, model = tiny_llm(folder), copy.deepcopy(base)
    run(llm, PROMPT, SCORED)
    for one_at_a_time in (False, True):
        for tensor in model.parameters():
            tensor.data.mul_(0.9).add_(0.01)
        with compilations() as compiled:
            if one_at_a_time:
                for key, tensor in model.named_parameters():
                    llm.update_weights([(key, tensor)])
            else:
                llm.update_weights(model.state_dict())
            [output] = run(llm, PROMPT, SCORED)
        assert_scores(model, output)
        assert not compiled
    for tensor in model.parameters():
        tensor.data.zero_()  # The engine has its own copy.
    llm.reset_prefix_cache()
    assert run(llm, PROMPT, SCORED)[0].outputs == output.outputs


NORM = {"model.norm.weight": np.zeros(96)}


@pytest.mark.parametrize(
    ("weights", "cause"),
    [
        (NORM | {"model.layers.2.mlp.up_proj.weight": np.zeros((80, 96))}, "layers.2.* no tensor"),
        (NORM | {"model.layers.1.mlp.up_proj.weight": np.zeros((96, 80))}, r"needs \(80, 96\)"),
        (NORM | {"model.layers.0.self_attn.q_proj.bias": np.zeros(96, int)}, "int64"),
        (NORM | {"model.layers.0.self_attn.q_proj.bias": None}, "NoneType"),
        (
            {
                "model.embed_tokens.weight": np.zeros((301, 96)),
                "lm_head.weight": np.ones((301, 96)),
            },
            "differs",
        ),
        ({"norm": {"weight": np.zeros(96)}, "stem": {"table": np.zeros(3)}}, "stem.table"),
        ({"norm": {"weight": np.zeros(95)}}, r"norm.weight.*\(95,\)"),
        ([np.zeros(96)], "takes a model"),
        (None, "takes a model"),
    ],
)
def test_a_bad_update_changes_nothing(llm, checkpoint, weights, cause):
    llm.llm_engine.add_request("running", PROMPT[:5], SCORED)
    llm.llm_engine.step()
    with pytest.raises((ValueError, TypeError), match=cause):
        llm.update_weights(weights)
    assert_scores(checkpoint("qwen2")[1], drain(llm.llm_engine)[-1])


def test_after_donation_the_engine_waits_for_new_weights_and_loses_no_request(llm):
    engine = llm.llm_engine
    engine.add_request("running", PROMPT[:5], greedy(9))
    [begun] = [output for _ in range(2) for output in engine.step()]
    donated = llm.model
    model = jax.jit(descend, donate_argnums=0)(donated)
    for call in (engine.step, lambda: run(llm, PROMPT, SCORED), lambda: llm.model):
        with pytest.raises(RuntimeError, match=r"donated.*update_weights"):
            call()
    with pytest.raises(ValueError, match="donated"):
        llm.update_weights(donated)
    llm.update_weights(model)
    [first] = begun.outputs[0].token_ids
    [tokens] = token_ids(drain(engine)[-1:])
    assert tokens == [first, *token_ids(run(llm, [*PROMPT[:5], first], greedy(8)))[0]]


def test_a_prompt_that_is_half_read_is_read_again(llm):
    llm.llm_engine.add_request("a", PROMPT, PoolingParams(task="token_embed", use_activation=False))
    assert not llm.llm_engine.step() + llm.llm_engine.step()
    model = jax.tree.map(lambda w: w * 0.9, llm.model)
    llm.update_weights(model)
    [output] = drain(llm.llm_engine)
    np.testing.assert_allclose(output.outputs.data, model.hidden_states(PROMPT), atol=1e-4)
