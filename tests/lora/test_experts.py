"""Adapters on experts and their routers, against PEFT."""

import copy
import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxllm.lora.request import LoRARequest
from tests.lora.experts import (
    PROMPTS,
    SCORED,
    assert_a_mixed_batch,
    paired_adapter,
    stacked_adapter,
)
from tests.lora.support import assert_scores, random_adapter
from tests.models.routers import assert_routed
from tests.quantisation.support import unpacked_model
from tests.support import reference_logits, run, slow_case, tiny_llm

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning:peft")
ROOM = {"enable_lora": True, "max_expert_lora_rank": 3, "max_loras": 2}


@pytest.fixture(scope="module")
def engine(checkpoint):
    folder, base = checkpoint("mixtral")
    with tiny_llm(folder, **ROOM, enable_return_routed_experts=True) as llm:
        yield llm, base


def loaded(base, folder):
    import peft

    return peft.PeftModel.from_pretrained(copy.deepcopy(base), folder).eval()


def test_both_layouts_in_a_mixed_batch(engine, tmp_path):
    llm, base = engine
    pairs = paired_adapter(base, 9, "block_sparse_moe.experts.{}.{}", ("w1", "w3", "w2"))
    outputs, models = assert_a_mixed_batch(llm, base, tmp_path, pairs)
    assert_routed(models[2], outputs[2])  # Its adapter changes the routers.


def test_all_linear_as_peft_reads_it(engine, tmp_path):
    """PEFT takes that for the routers and the stacks too, and doubles the first stack's rank."""
    llm, base = engine
    model = random_adapter(base, tmp_path, r=3, use_rslora=True)
    shapes = {k: v.shape for k, v in load_file(tmp_path / "adapter_model.safetensors").items()}
    assert shapes["base_model.model.model.layers.0.mlp.experts.base_layer.lora_A.weight"][0] == 42
    request = LoRARequest("all", 20, str(tmp_path))
    assert_scores(model, run(llm, PROMPTS[1], SCORED, lora_request=request)[0])


@pytest.mark.parametrize("version", ["0.18.1", "0.19.0"])
def test_a_stack_from_a_peft_that_exchanged_its_sides_is_refused(engine, tmp_path, version):
    stacked_adapter(engine[1], tmp_path)
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"peft_version": version}))
    with pytest.raises(ValueError, match=f"PEFT {version} saved .* exchanged"):
        engine[0].llm_engine.add_lora(LoRARequest("old", 24, str(tmp_path)))


def test_peft_loads_an_export_of_pairs(engine, tmp_path):
    (llm, base), tokens = engine, PROMPTS[1]
    request, merged = paired_adapter(base, 21)
    llm.export_lora(request, tmp_path)
    found = reference_logits(loaded(base, tmp_path), tokens)
    np.testing.assert_allclose(found, reference_logits(merged, tokens), atol=1e-4)


def test_a_new_adapter_takes_experts_at_their_own_rank(engine):
    adapter = engine[0].create_adapter(rank=6, alpha=12)
    assert adapter.factors["model.layers.1.mlp.experts.gate_up_proj"]["lora_B"].shape == (7, 54, 3)
    assert dict(adapter.alphas)["model.layers.1.mlp.experts.down_proj"] == 6
    assert len(adapter.factors) == 2 * 6
    assert len(engine[0].create_adapter(target_modules=["gate", "down_proj"]).factors) == 4


def test_the_one_setting_is_named_and_nothing_is_paid_without_it(engine, checkpoint):
    llm, base = engine
    request, _ = paired_adapter(base, 22, rank=5)
    with pytest.raises(ValueError, match="with max_expert_lora_rank=5"):
        llm.llm_engine.add_lora(request)
    with tiny_llm(checkpoint("mixtral")[0], enable_lora=True, max_loras=2) as plain:
        with pytest.raises(ValueError, match="with max_expert_lora_rank=5"):
            plain.llm_engine.add_lora(request)
        with pytest.raises(ValueError, match="need an engine with max_expert_lora_rank"):
            plain.create_adapter(target_modules=["gate_up_proj"])
        # Three slots of float32 have rank 16 for Q, K, V and the output, in two layers.
        attention = 3 * 4 * 2 * 16 * (4 * 96 + 2 * 96 + 2 * 32)
        assert plain.memory_plan.adapters == attention
    experts = 3 * 4 * 2 * (7 * (6 * (96 + 54) + 3 * (27 + 96)) + 16 * (96 + 7))
    assert llm.memory_plan.adapters == attention + experts


@pytest.mark.parametrize(
    ("name", "shapes", "problem"),
    [
        ("experts.7.up_proj", [(2, 96), (27, 2)], "match no linear layer"),
        ("experts.1.w1", [(2, 96), (27, 2)], "are the same tensor"),
        ("experts", [(14, 27), (96, 14)], "Give one kind"),
        ("experts.base_layer", [(14, 54), (96, 14)], "has shape"),
        ("experts.0.up_proj", [(2, 96)], "only lora_A"),
    ],
)
def test_tensors_that_cannot_be_applied_are_named(engine, name, shapes, problem):
    request, _ = paired_adapter(engine[1], 23)
    keys = (f"model.layers.0.mlp.{name}.lora_{side}.weight" for side in "AB")
    tensors = request.lora_tensors | dict(zip(keys, map(np.ones, shapes), strict=False))
    with pytest.raises(ValueError, match=problem):
        engine[0].llm_engine.add_lora(dataclasses.replace(request, lora_tensors=tensors))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *(slow_case(name, {}) for name in ("glm4_moe", "gpt_oss", "gemma4-moe", "qwen3_5_moe")),
        *(slow_case(name, {}) for name in ("nemotron_h-moe", "deepseek_v3")),
        slow_case("granitemoe", {"batch_invariant": True}),
        slow_case("olmoe", {"attention_backend": "xla"}),
    ],
)
def test_running_training_exporting_and_merging(checkpoint, tmp_path, name, options):
    import torch

    (folder, base), tokens = checkpoint(name), PROMPTS[2]
    with tiny_llm(folder, **ROOM, **options) as llm:
        assert_a_mixed_batch(llm, base, tmp_path)
        expected = stacked_adapter(base, tmp_path / "start")
        expected(torch.tensor([tokens])).logits.sin().mean().backward()
        torch.optim.SGD([p for p in expected.parameters() if p.requires_grad], lr=3).step()
        adapter = llm.load_adapter(LoRARequest("start", 9, str(tmp_path / "start")))
        slope = jax.jit(jax.grad(lambda a, model: jnp.sin(model(tokens, adapter=a)).mean()))
        adapter = jax.tree.map(lambda w, g: w - 3 * g, adapter, slope(adapter, llm.model))
        llm.export_lora(adapter, tmp_path / "trained")
        found = loaded(base, tmp_path / "trained").state_dict()
        torch.testing.assert_close(found, expected.state_dict(), atol=2e-5, rtol=1e-4)
        assert_scores(expected, run(llm, tokens, SCORED, lora_request=adapter)[0], 1e-3)
        llm.merge_adapter(adapter)
        assert_scores(expected, run(llm, tokens, SCORED)[0], 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["auto", "xla"])
@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_quantised_experts(checkpoint, tmp_path, quantization, backend):
    options = {"quantization": quantization, "attention_backend": backend}
    with tiny_llm(checkpoint("olmoe")[0], **ROOM, **options) as llm:
        llm.export(tmp_path / "rounded")
        base = unpacked_model(tmp_path / "rounded")
        request, merged = paired_adapter(base, 9)
        assert_a_mixed_batch(llm, base, tmp_path, (request, merged), tolerance=5e-3)
        found = llm.model(PROMPTS[1], adapter=llm.load_adapter(request))
        np.testing.assert_allclose(found, reference_logits(merged, PROMPTS[1]), atol=5e-3)
        with pytest.raises(ValueError, match="Quantising would undo it"):
            llm.merge_adapter(request)
