"""Quantised checkpoints, against transformers on the same values unpacked."""

import json
import logging
import re

import numpy as np
import pytest

from jaxllm import EngineArgs
from jaxllm.engine.startup.build import plan_memory
from tests.quantisation.support import (
    FORMATS,
    LINEAR,
    assert_scores,
    quantised_pair,
    quantised_tensors,
    unpacked_model,
    write_folder,
)
from tests.support import TIGHT, random_checkpoint, slow_case, tiny_llm

_QUICK = "awq", "gptq-desc-act", "fp8-block", "nf4", "nvfp4"
_DENSE = [name for name in FORMATS if name != "mxfp4"]


@pytest.mark.parametrize("format", _DENSE)
def test_loading_changes_no_value(checkpoint, format, tmp_path, caplog):
    """The MLP's width of 80 leaves a short last group, and blocks that run over a row's end."""
    source, _ = checkpoint("llama3")
    packed, plain = quantised_tensors(source, format, f"{LINEAR}|lm_head")
    folder = write_folder(source, tmp_path, packed, quantization_config=FORMATS[format][1])
    store = (llm := tiny_llm(folder, attention_backend="xla"))._core.model_runner.store
    for name, tensor in store.tensors():
        np.testing.assert_allclose(tensor, plain[name], rtol=3e-7, atol=0, err_msg=name)
    assert len(store.quantised_formats()) == 15
    llm.close()
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize("format", [n if n in _QUICK else slow_case(n) for n in _DENSE])
def test_logprobs(checkpoint, format, tmp_path):
    folder, model = quantised_pair(checkpoint("qwen2")[0], tmp_path, format)
    assert_scores(tiny_llm(folder), model)


@pytest.mark.parametrize("format", ["gptq-own-orders", slow_case("nf4"), slow_case("fp8-tensor")])
def test_logprobs_on_xla(checkpoint, format, tmp_path):
    folder, model = quantised_pair(checkpoint("qwen2")[0], tmp_path, format)
    assert_scores(tiny_llm(folder, attention_backend="xla"), model)


@pytest.mark.parametrize("backend", ["auto", slow_case("xla")])
@pytest.mark.parametrize(
    ("family", "format", "pattern"),
    [
        ("qwen3_moe", "gptq-desc-act", rf"{LINEAR}|mlp\.gate\.weight"),  # The router too.
        slow_case("mixtral", "awq", LINEAR),
        slow_case("mixtral", "nf4", LINEAR),
        slow_case("mixtral", "nvfp4", LINEAR),
        slow_case("glm4_moe_lite", "nvfp4", LINEAR),
        slow_case("qwen3_moe", "nvfp4-packed", f"{LINEAR}|embed_tokens"),
        slow_case("gemma4-moe", "fp8-block", LINEAR),  # One tensor holds all the experts.
        # As published, the two small gates of a fused projection are not quantised.
        slow_case("qwen3_5_moe", "fp8-block", r"_proj(prepare_qkv|_z)?\.weight"),
        slow_case("phi3", "packed-asymmetric", f"{LINEAR}|embed_tokens"),
        slow_case("opt-narrow", "gptq", r"_proj\.weight|fc\d\.weight|project_in"),
    ],
)
def test_experts_and_other_layouts(checkpoint, family, format, pattern, backend, tmp_path):
    folder, model = quantised_pair(checkpoint(family)[0], tmp_path, format, pattern)
    # The native kernels round a few rows of input to 16-bit integers.
    tolerance = 1e-3 if backend == "auto" else 3e-4
    assert_scores(tiny_llm(folder, attention_backend=backend), model, tolerance=tolerance)


def test_gptqmodels_fp8_is_divided_by_its_scales(checkpoint, tmp_path):
    source, _ = checkpoint("qwen2")
    tensors, plain = quantised_tensors(source, "fp8-block")
    tensors |= {name: 1 / each for name, each in tensors.items() if name.endswith("_scale_inv")}
    config = FORMATS["fp8-block"][1] | {"weight_scale_semantics": "inverse"}
    folder = write_folder(source, tmp_path / "a", tensors, quantization_config=config)
    assert_scores(tiny_llm(folder), unpacked_model(write_folder(source, tmp_path / "b", plain)))


@pytest.mark.parametrize("backend", ["auto", slow_case("xla")])
def test_gpt_oss_in_mxfp4(backend, tmp_path):
    random_checkpoint("gpt_oss", tmp_path / "source", intermediate_size=64)
    folder, model = quantised_pair(tmp_path / "source", tmp_path, "mxfp4", r"experts\.\w+_proj$")
    assert_scores(llm := tiny_llm(folder, attention_backend=backend), model)
    planned = plan_memory(EngineArgs(folder, dtype="float32", **TIGHT), None)
    assert planned.weights == llm.memory_plan.weights


@pytest.mark.slow
@pytest.mark.parametrize("format", ["packed", "nvfp4"])
def test_experts_that_a_tool_has_given_tensors_of_their_own(checkpoint, format, tmp_path):
    source, _ = checkpoint("gemma4-moe")
    (tensors, plain), rng = (
        quantised_tensors(source, format, "self_attn"),
        np.random.default_rng(1),
    )
    for name in [name for name in plain if ".experts." in name]:
        prefix, parts = name.rsplit(".", 1)[0], name.rsplit(".", 1)[1].split("_")[:-1]
        for n, matrix in enumerate(plain[name]):
            for part, rows in zip(parts, np.split(matrix, len(parts)), strict=True):
                own = f"{prefix}.{n}.{part}_proj.weight"
                packed, rows[...] = FORMATS[format][0](rng, own, rows.shape)
                tensors |= packed
        del tensors[name]
    folder = write_folder(source, tmp_path / "a", tensors, quantization_config=FORMATS[format][1])
    assert_scores(tiny_llm(folder), unpacked_model(write_folder(source, tmp_path / "b", plain)))


def test_what_a_checkpoint_leaves_unquantised_stays_so(checkpoint, tmp_path):
    pattern = r"0\.self_attn\.[qv]_proj|1\.mlp\.down_proj"  # K is fused between Q and V.
    folder, model = quantised_pair(checkpoint("qwen2")[0], tmp_path, "packed", pattern)
    assert_scores(llm := tiny_llm(folder), model)
    assert len(llm._core.model_runner.store.quantised_formats()) == 3


@pytest.mark.slow
def test_experts_that_differ_in_format_are_widened_with_a_warning(checkpoint, tmp_path, caplog):
    folder, model = quantised_pair(checkpoint("mixtral")[0], tmp_path, "awq", r"experts\.[0-3]\.")
    assert_scores(tiny_llm(folder), model)
    assert "not all quantised alike" in caplog.text


def test_modules_with_settings_of_their_own(checkpoint, tmp_path):
    source, _ = checkpoint("qwen2")
    narrow, first = quantised_tensors(source, "gptq", "mlp")
    wide, second = quantised_tensors(source, "gptq-v2-8-bits", r"\.o_proj")
    for name in [name for name in wide if name.endswith("qzeros")]:  # Back to the first version.
        wide[name] = (wide[name].view(np.uint8) - np.uint8(1)).view(np.int32)
    tensors, plain = (
        {k: v for k, v in a.items() if "mlp" in k} | {k: v for k, v in b.items() if "mlp" not in k}
        for a, b in ((narrow, wide), (first, second))
    )
    dynamic = {r"-:.*\.[qkv]_proj": {}, r"+:.*\.o_proj": {"bits": 8, "group_size": -1}}
    config = FORMATS["gptq"][1] | {"dynamic": dynamic}
    folder = write_folder(source, tmp_path, tensors, quantization_config=config)
    llm = tiny_llm(folder, attention_backend="xla", quantization="gptq_marlin")
    for name, tensor in llm._core.model_runner.store.tensors():
        np.testing.assert_array_equal(tensor, plain[name])
    planned = plan_memory(EngineArgs(folder, dtype="float32", **TIGHT), None)
    assert planned.weights == llm.memory_plan.weights


def assert_loads(folder, plain):
    with tiny_llm(folder, attention_backend="xla") as llm:
        store = llm._core.model_runner.store
        for name, tensor in store.tensors():
            np.testing.assert_allclose(tensor, plain[name], rtol=2e-7, atol=0, err_msg=name)
        assert store.quantised_formats()


def test_mixtral_as_llm_compressor_names_its_experts(checkpoint, tmp_path):
    source, _ = checkpoint("mixtral")
    tensors, plain = quantised_tensors(source, "packed")
    names = {".w1.": ".gate_proj.", ".w2.": ".down_proj.", ".w3.": ".up_proj."}
    renamed = {re.sub(r"\.w\d\.", lambda m: names[m[0]], k): v for k, v in tensors.items()}
    assert "model.layers.0.block_sparse_moe.experts.0.gate_proj.weight_packed" in renamed
    config = FORMATS["packed"][1]
    assert_loads(write_folder(source, tmp_path, renamed, quantization_config=config), plain)


@pytest.mark.parametrize(
    ("format", "packing"),
    [
        ("gptq", {"packing_format": "auto_round:auto_gptq"}),
        ("awq", {"packing_format": "auto_round:auto_awq", "sym": False}),
        ("gptq", {"backend": "auto_round:gptq:exllamav2"}),
    ],
)
def test_auto_round(checkpoint, tmp_path, format, packing):
    source, _ = checkpoint("qwen2")
    tensors, plain = quantised_tensors(source, format, r"self_attn|1\.mlp")
    tensors = {name: tensor for name, tensor in tensors.items() if not name.endswith("g_idx")}
    kept = {"bits": 16, "data_type": "float"}
    config = {
        **{"quant_method": "auto-round", "autoround_version": "0.16.1", "data_type": "int"},
        **{"bits": 4, "group_size": 32, "sym": True, "iters": 200, **packing},
        "extra_config": {r".*layers\.0\.mlp.*": kept},
    }
    assert_loads(write_folder(source, tmp_path, tensors, quantization_config=config), plain)


@pytest.mark.parametrize("in_config", [True, False])
def test_modelopts_fp8(checkpoint, tmp_path, in_config):
    source, _ = checkpoint("qwen2")
    tensors, plain = quantised_tensors(source, "fp8-tensor")
    for name in [name for name in tensors if name.endswith("weight_scale")]:
        tensors[name.replace("weight_scale", "input_scale")] = np.float32(0.1)
    producer = {"producer": {"name": "modelopt", "version": "0.33.0"}}
    fields = {"quant_algo": "FP8", "ignore": ["lm_head"], "config_groups": {"group_0": {}}}
    config = {"quant_method": "modelopt", **fields, **producer} if in_config else None
    folder = write_folder(source, tmp_path, tensors, quantization_config=config)
    older = {"quant_algo": "FP8", "kv_cache_quant_algo": None, "exclude_modules": ["lm_head"]}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(producer | {"quantization": older}))
    assert_loads(folder, plain)
