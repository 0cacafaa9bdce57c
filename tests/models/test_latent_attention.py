"""The families with latent attention, with each feature that meets the code of that layer."""

import contextlib
import json
from pathlib import Path
from unittest import mock

import jax
import ml_dtypes
import numpy as np
import pytest

from benchmarks.shapes import write_config
from jaxllm import EngineArgs
from jaxllm.engine.startup.build import plan_memory
from jaxllm.lora.request import LoRARequest
from tests.card.support import assert_logprobs, card_checkpoint
from tests.engine.test_batch_invariance import assert_invariant
from tests.engine.test_kv_cache_dtype import assert_rounded_alike, generated, logprobs_of
from tests.lora.support import assert_scores, random_adapter
from tests.quantisation import support as quantised
from tests.speculation.support import assert_any_draft_gives_plain_outputs, speculating
from tests.steering.support import assert_readings_agree
from tests.support import (
    NATIVE,
    greedy,
    random_checkpoint,
    random_prompts,
    reference_logprobs,
    run,
    slow_case,
    tiny_llm,
)
from tests.training.test_adapter_training import assert_gradients_are_pefts

slow = pytest.mark.slow
PROMPTS = random_prompts([1, 30, 7, 45], shared=35)
PROJECTIONS = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]


@pytest.mark.parametrize("backend", ["auto", slow_case("xla")])
def test_each_request_has_its_own_adapter_on_kv_b_proj(checkpoint, tmp_path, backend):
    folder, base = checkpoint("deepseek_v3")
    models, requests = [base], [None]
    for n, modules in enumerate([["kv_b_proj"], PROJECTIONS], 1):
        options = {"seed": n, "r": 3 * n, "target_modules": modules}
        models.append(random_adapter(base, tmp_path / str(n), **options))
        requests.append(LoRARequest(str(n), n, tmp_path / str(n)))
    llm = tiny_llm(folder, enable_lora=True, max_loras=3, attention_backend=backend)
    prompts, chosen = random_prompts([20, 7, 1, 13]), [1, 0, 2, 1]
    outputs = run(llm, prompts, greedy(3, logprobs=5), lora_request=[requests[n] for n in chosen])
    for n, output in zip(chosen, outputs, strict=True):
        assert_scores(models[n], output)
    with pytest.raises(AssertionError):
        assert_scores(base, outputs[0])


@slow
@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.15), ("float16", 0.02)])
@pytest.mark.parametrize("backend", [NATIVE, "xla"])
def test_16_bits_at_the_published_size_of_a_latent(tmp_path, backend, dtype, tolerance):
    base = card_checkpoint("deepseek_v3", tmp_path / "base")
    model = random_adapter(base, tmp_path / "adapter", target_modules=PROJECTIONS)
    llm = tiny_llm(tmp_path / "base", dtype=dtype, attention_backend=backend, enable_lora=True)
    request = LoRARequest("a", 1, tmp_path / "adapter")
    assert_logprobs(
        model, run(llm, PROMPTS, greedy(4, logprobs=5), lora_request=request), tolerance
    )
    found = jax.nn.log_softmax(llm.model(np.array(PROMPTS[0])))
    assert abs(found - reference_logprobs(base, PROMPTS[0])).mean() < tolerance


@slow
def test_an_adapters_gradient_is_pefts(checkpoint, tmp_path):
    folder, base = checkpoint("glm4_moe_lite")
    llm = tiny_llm(folder, enable_lora=True)
    assert_gradients_are_pefts(llm, base, tmp_path, target_modules=PROJECTIONS)


@slow
@pytest.mark.parametrize("name", ["glm4_moe_lite", "deepseek_v2"])
def test_sites_steering_and_attention_patterns(tmp_path, name):
    import torch

    model = random_checkpoint(name, tmp_path, hidden_size=240)  # Its steps hold more patterns.
    llm = tiny_llm(tmp_path)
    assert_readings_agree(llm, model)
    with torch.no_grad():
        expected = model(torch.tensor(PROMPTS[:1]), output_attentions=True).attentions[1]
    _, patterns = llm.model(np.array(PROMPTS[:1]), output_attentions=[1])
    np.testing.assert_allclose(patterns[1], expected, atol=1e-4)


@slow
def test_drafts_change_no_output(checkpoint):
    folder, model = checkpoint("deepseek_v2")
    llm = tiny_llm(folder, **speculating())
    for output in assert_any_draft_gives_plain_outputs(llm, PROMPTS, greedy(12, logprobs=3)):
        assert_scores(model, output)


@slow
def test_it_drafts_for_a_model_with_plain_attention(checkpoint):
    (folder, model), (drafter, _) = checkpoint("qwen2"), checkpoint("glm4_moe_lite")
    llm = tiny_llm(folder, **speculating({"model": drafter, "num_speculative_tokens": 3}))
    for output in run(llm, PROMPTS, greedy(12, logprobs=3)):
        assert_scores(model, output)


@slow
@pytest.mark.optimised
@pytest.mark.parametrize("backend", [NATIVE, "xla"])
def test_batch_invariance(checkpoint, tmp_path, backend):
    folder, base = checkpoint("deepseek_v3")
    random_adapter(base, tmp_path, target_modules=PROJECTIONS)
    options = {"attention_backend": backend, "num_gpu_blocks_override": 12, "enable_lora": True}
    llm = tiny_llm(folder, batch_invariant=True, **options)
    assert_invariant(llm, [None, LoRARequest("a", 1, tmp_path)])


@contextlib.contextmanager
def rounding(model, scale):
    """Has a model of transformers expand latents that were stored in 8 bits."""
    import torch

    def stored(x):
        within = (x.numpy() / np.float32(scale)).clip(-448, 448)
        return torch.from_numpy(within.astype(ml_dtypes.float8_e4m3fn).astype(np.float32)) * scale

    attention = type(model.model.layers[0].self_attn)
    expand = attention.expand_kv
    with mock.patch.object(
        attention, "expand_kv", lambda it, *parts: expand(it, *map(stored, parts))
    ):
        yield


@slow
@pytest.mark.parametrize("backend", [NATIVE, "xla"])
def test_an_8_bit_kv_cache_takes_the_scale_of_the_keys(checkpoint, tmp_path, backend):
    source, model = checkpoint("glm4_moe_lite")
    scales = {
        f"model.layers.{n}.self_attn.{part}_scale": np.float32(scale)
        for n in range(2)
        for part, scale in (("k", 0.013), ("v", 0.7))
    }
    folder = quantised.write_folder(source, tmp_path, quantised.read_tensors(source) | scales)
    options = {"kv_cache_dtype": "fp8", "max_logprobs": -1, "attention_backend": backend}
    texts, found = generated(tiny_llm(folder, **options))
    with rounding(model, 0.013):
        expected = logprobs_of(model, texts)
    with rounding(model, 1):
        assert_rounded_alike(found, expected, logprobs_of(model, texts))


@slow
@pytest.mark.parametrize("format", ["fp8-block", "gptq-desc-act"])
def test_a_quantised_checkpoint_its_save_and_its_export(tmp_path, format):
    """In the published FP8 too, the last block of `kv_a_proj_with_mqa` is not whole."""
    sizes = {"kv_lora_rank": 32, "q_lora_rank": 64, "v_head_dim": 16, "qk_nope_head_dim": 24}
    sizes |= {"moe_intermediate_size": 32, "intermediate_size": 64}
    random_checkpoint("deepseek_v3", tmp_path / "source", **sizes)
    folder, model = quantised.quantised_pair(tmp_path / "source", tmp_path, format)
    with tiny_llm(folder) as llm:
        quantised.assert_scores(llm, model)
        llm.save(tmp_path / "saved")
        llm.export(tmp_path / "exported")
    quantised.assert_scores(saved := tiny_llm(tmp_path / "saved"), model)
    quantised.assert_scores(saved, quantised.unpacked_model(tmp_path / "exported"))


@slow
@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_rounding_on_loading_leaves_kv_b_proj_as_it_is(checkpoint, tmp_path, quantization):
    folder, model = checkpoint("glm4_moe_lite")
    (llm := tiny_llm(folder, quantization=quantization)).export(tmp_path)
    quantised.assert_scores(llm, rounded := quantised.unpacked_model(tmp_path), tolerance=0.01)
    before, after = (each.model.layers[0].self_attn for each in (model, rounded))
    assert before.kv_b_proj.weight.equal(after.kv_b_proj.weight)
    assert not before.q_b_proj.weight.equal(after.q_b_proj.weight)


@slow
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("deepseek_v3", {"rope_interleave": False}),
        ("deepseek_v2", {"q_lora_rank": 18, "attention_bias": True, "tie_word_embeddings": True}),
        ("glm4_moe_lite", {"mlp_layer_types": ["sparse", "dense"], "q_lora_rank": None}),
    ],
)
def test_other_configurations(tmp_path, name, changes):
    model = random_checkpoint(name, tmp_path, **changes)
    assert_scores(model, run(tiny_llm(tmp_path), PROMPTS[1], greedy(3, logprobs=5))[0])


@slow
def test_a_checkpoint_as_deepseek_publishes_it(checkpoint, tmp_path, caplog):
    """It has the older spelling of YaRN, and a layer for drafting after the last."""
    source, model = checkpoint("deepseek_v3")
    tensors = quantised.read_tensors(source)
    assert "model.layers.1.mlp.experts.7.up_proj.weight" in tensors
    tensors |= {n.replace(".1.", ".2.", 1): its for n, its in tensors.items() if "layers.1." in n}
    for name in "eh_proj", "enorm", "shared_head.head", "embed_tokens":
        tensors[f"model.layers.2.{name}.weight"] = np.ones(3, np.float32)
    path = Path(folder := quantised.write_folder(source, tmp_path, tensors), "config.json")
    fields = json.loads(path.read_text())
    rope = fields.pop("rope_parameters")
    rope["type"] = rope.pop("rope_type")
    for name in "head_dim", "qk_head_dim", "rope_interleave", "num_mtp_layers":
        fields.pop(name, None)
    fields |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope, "ep_size": 1}
    fields |= {"num_nextn_predict_layers": 1, "moe_layer_freq": 1, "model_type": "kimi_k2"}
    path.write_text(json.dumps(fields | {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}))
    assert_scores(model, run(tiny_llm(folder), PROMPTS[1], greedy(3, logprobs=5))[0])
    assert not [each for each in caplog.records if each.name.startswith("jaxllm")]


@pytest.mark.parametrize(
    "changes",
    [
        {"mlp_layer_types": ["dense", "shared"]},
        {"first_k_dense_replace": 2},
        {"partial_rotary_factor": 0.5},
    ],
)
def test_a_field_that_cannot_be_followed_is_named(tmp_path, changes):
    folder = write_config("glm-4.7-flash", tmp_path, num_hidden_layers=2, **changes)
    with pytest.raises(ValueError, match=next(iter(changes))):
        plan_memory(EngineArgs(folder), "h100")


@pytest.mark.parametrize(("kv_cache_dtype", "size"), [("auto", 2), ("fp8", 1)])
def test_the_plan_gives_glm_the_cache_of_its_latents(tmp_path, kv_cache_dtype, size):
    args = EngineArgs(write_config("glm-4.7-flash", tmp_path), kv_cache_dtype=kv_cache_dtype)
    plan = plan_memory(args, "b200")
    assert plan.cache / plan.cached_tokens == pytest.approx(47 * (512 + 64) * size, rel=0.01)
    assert plan.weights == pytest.approx(2 * 29.94e9, rel=0.002)
