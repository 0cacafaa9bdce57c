"""Adapters as pytrees: their gradients against PEFT's, and handing them to the engine."""

import copy

import jax
import numpy as np
import pytest

from jaxllm.lora.request import LoRARequest
from tests.lora.support import assert_scores, random_adapter
from tests.quantisation.support import LINEAR, quantised_pair
from tests.support import (
    compilations,
    greedy,
    random_prompts,
    reference_logprobs,
    run,
    slow_case,
    tiny_llm,
)

TOKENS = np.array(random_prompts([11, 11, 11]))
MASK = np.array([[1] * 11, [1] * 7 + [0] * 4, [1] * 11])


@pytest.fixture(scope="module")
def engine(checkpoint):
    folder, model = checkpoint("qwen2")
    return tiny_llm(folder, enable_lora=True), model


def assert_gradients_are_pefts(llm, base, folder, tolerance=2e-3, remat=False, **options):
    import torch

    peft = random_adapter(base, folder, **options)
    adapter = llm.load_adapter(LoRARequest("a", 9, str(folder), load_inplace=True))

    def loss(adapter, model):
        return -model.token_logprobs(
            TOKENS, MASK, adapter=adapter, temperature=0.7, remat=remat
        ).sum()

    value, gradient = jax.jit(jax.value_and_grad(loss))(adapter, llm.model)
    tokens = torch.tensor(TOKENS)
    logits = peft(tokens, attention_mask=torch.tensor(MASK)).logits[:, :-1] / 0.7
    scores = logits.log_softmax(-1).gather(2, tokens[:, 1:, None])[..., 0]
    (expected := -(scores * torch.tensor(MASK[:, 1:])).sum()).backward()
    assert value == pytest.approx(expected.item(), rel=tolerance)
    wanted = {
        name: each.grad.numpy() for name, each in peft.named_parameters() if each.requires_grad
    }
    assert len(wanted) == len(jax.tree.leaves(gradient))
    for name, pair in gradient.factors.items():
        for side, found in pair.items():
            its = wanted[f"base_model.model.{name}.{side}.default.weight"]
            assert np.linalg.norm(found - its) < tolerance * np.linalg.norm(its)


def test_gradients_equal_pefts_with_ranks_and_scales_that_vary(engine, tmp_path):
    patterns = {"rank_pattern": {"k_proj": 3}, "alpha_pattern": {"up_proj": 5}, "use_rslora": True}
    targets = ["k_proj", "o_proj", "up_proj"]
    assert_gradients_are_pefts(*engine, tmp_path, target_modules=targets, **patterns)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "phi3", "qwen3_5", "gemma3"])
def test_gradients_in_other_families(checkpoint, tmp_path, name):
    folder, model = checkpoint(name)
    assert_gradients_are_pefts(tiny_llm(folder, enable_lora=True), model, tmp_path, remat=True)


@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("qwen2", "gptq-desc-act"),
        slow_case("qwen2", "fp8-channel"),
        slow_case("qwen3_moe", "gptq-desc-act"),
    ],
)
def test_gradients_on_a_quantised_checkpoint(checkpoint, tmp_path, name, format):
    folder, model = quantised_pair(checkpoint(name)[0], tmp_path, format, LINEAR)
    llm, targets = tiny_llm(folder, enable_lora=True), ["q_proj", "v_proj", "o_proj"]
    assert_gradients_are_pefts(llm, model, tmp_path / "adapter", target_modules=targets)


@pytest.mark.parametrize("quantization", ["int8", slow_case("int4")])
def test_gradients_pass_through_weights_that_were_rounded_on_loading(
    checkpoint, tmp_path, quantization
):
    import torch

    folder, model = checkpoint("qwen2")
    llm, rounded = (
        tiny_llm(folder, enable_lora=True, quantization=quantization),
        copy.deepcopy(model),
    )
    tensors = {name: torch.tensor(array) for name, array in llm._core.model_runner.store.tensors()}
    rounded.load_state_dict(tensors, strict=False)
    assert_gradients_are_pefts(llm, rounded, tmp_path, tolerance=5e-3)


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_a_quantised_engine_takes_its_model_back_after_sleep(dummy, quantization):
    llm, params = dummy(quantization=quantization), greedy(5, logprobs=0)
    before, model = run(llm, [[3, 4]], params)[0].outputs, llm.model
    llm.sleep(level=2)
    llm.update_weights(model)
    llm.wake_up()
    assert run(llm, [[3, 4]], params)[0].outputs == before
    with pytest.raises(ValueError, match="quantised otherwise"):
        dummy().update_weights(model)


@pytest.mark.usefixtures("no_drafts")
def test_a_trained_adapter_generates_without_compiling_and_exports_to_peft(engine, tmp_path):
    import peft

    llm, base = engine
    adapter, model = (
        llm.create_adapter(4, alpha=8, target_modules=["q_proj", "down_proj"]),
        llm.model,
    )
    np.testing.assert_allclose(model(TOKENS, adapter=adapter), model(TOKENS), atol=1e-5)

    @jax.jit
    def improved(adapter, model):
        gradient = jax.grad(lambda a: model.token_logprobs(TOKENS, adapter=a).mean())(adapter)
        return jax.tree.map(lambda w, g: w + 0.5 * g, adapter, gradient)

    def iteration(adapter):
        adapter = improved(adapter, model)
        params = greedy(3, logprobs=2)
        return adapter, run(llm, [TOKENS[0, :8].tolist()], params, lora_request=adapter.request())[
            0
        ]

    adapter, first = iteration(adapter)
    with compilations() as compiled:
        for _ in range(3):
            adapter, last = iteration(adapter)
    assert not compiled and first.outputs[0].logprobs != last.outputs[0].logprobs
    llm.export_lora(adapter.request(), tmp_path / "out")
    exported = peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path / "out")
    assert_scores(exported, last)
    expected = reference_logprobs(exported, TOKENS[0].tolist())[np.arange(10), TOKENS[0, 1:]]
    np.testing.assert_allclose(
        model.token_logprobs(TOKENS[0], adapter=adapter), expected, atol=3e-4
    )


def test_token_logprobs_never_hold_all_the_logits(dummy_folder, dummy):
    model = dummy(hf_overrides={"vocab_size": 20000}).model
    tokens = np.random.default_rng(0).integers(20000, size=(61, 64))

    def loss(model):
        return model.token_logprobs(tokens).sum()

    program = jax.jit(jax.grad(loss)).lower(model).compile()
    assert program.memory_analysis().temp_size_in_bytes < tokens.size * 20000 * 4 / 2
    few = tokens[:5]  # They make two chunks, with padding.
    expected = np.take_along_axis(jax.nn.log_softmax(model(few))[:, :-1], few[:, 1:, None], 2)
    np.testing.assert_allclose(model.token_logprobs(few), expected[..., 0], atol=1e-4)


def test_bad_settings_and_foreign_adapters_are_refused(engine, dummy):
    llm = engine[0]
    for options, message in (
        ({"rank": 17}, "max_lora_rank=16"),
        ({"target_modules": ["q_proj", "c_attn"]}, r"down_proj.*got \['c_attn'\]"),
        ({"target_modules": "q_proj"}, "whole regex"),
        ({"target_modules": []}, "target_modules"),
    ):
        with pytest.raises(ValueError, match=message):
            llm.create_adapter(**options)
    assert len(llm.create_adapter(target_modules=r".*\.1\.mlp\..*").factors) == 3
    with pytest.raises(ValueError, match="enable_lora"):
        (other := dummy()).create_adapter()
    with pytest.raises(ValueError, match="made for this model"):
        other.model(TOKENS, adapter=llm.create_adapter())
    with pytest.raises(TypeError, match="create_adapter"):
        llm.model(TOKENS, adapter=llm.create_adapter().request())
