"""NVFP4 checkpoints in the forms in which they are published, against transformers."""

import dataclasses
import json
import logging
import re
from pathlib import Path

import numpy as np
import pytest

from benchmarks.shapes import write_config
from jaxllm import EngineArgs
from jaxllm.engine.startup.build import plan_memory
from pallas_kernels.quantised import Code
from tests.engine.test_kv_cache_dtype import assert_scaled
from tests.images.support import Family, picture, scoring, with_pictures
from tests.lora.experts import assert_a_mixed_batch
from tests.quantisation.support import (
    FORMATS,
    LINEAR,
    assert_scores,
    quantised_pair,
    quantised_tensors,
    unpacked_model,
    write_folder,
)
from tests.quantisation.test_features import formats_of
from tests.support import TIGHT, run, slow_case, tiny_llm
from tests.training.test_adapter_training import assert_gradients_are_pefts

PRODUCER = {"producer": {"name": "modelopt", "version": "0.44.0"}}
FP8, W4A16 = {"quant_algo": "FP8"}, {"quant_algo": "W4A16_NVFP4", "group_size": 16}


def in_two_formats(source, first, second):
    """Does what `quantised_tensors` does, for two pairs of a format and a pattern."""
    one, other = (quantised_tensors(source, *each) for each in (first, second))

    def joined(rest, own):
        def is_own(name):
            return re.search(second[1], re.sub(r"\.(weight|input)_\w+$", ".weight", name))

        return {k: v for k, v in rest.items() if not is_own(k)} | {
            k: v for k, v in own.items() if is_own(k)
        }

    return joined(one[0], other[0]), joined(one[1], other[1])


def with_own_file(folder, **settings):
    fields = PRODUCER | {"quantization": {"kv_cache_quant_algo": "FP8", **settings}}
    Path(folder, "hf_quant_config.json").write_text(json.dumps(fields))
    return str(folder)


def assert_planned(llm, folder):
    """Requires that the configuration alone gives the formats that the tensors then have."""
    planned = plan_memory(EngineArgs(str(folder), dtype="float32", **TIGHT), None)
    assert planned.weights == llm.memory_plan.weights


def test_every_weight_has_the_bits_of_modelopts_own_decoding(checkpoint, tmp_path, caplog):
    """Q, K, V and each expert's three matrices all have global scales of their own."""
    source, _ = checkpoint("qwen3_moe")
    tensors, plain = quantised_tensors(
        source, "nvfp4", rf"{LINEAR}(?<!0\.self_attn\.k_proj\.weight)"
    )
    kept = ["lm_head", "*.mlp.gate", "model.layers.0.self_attn.k*"]
    folder = write_folder(source, tmp_path, tensors)
    with_own_file(folder, quant_algo="NVFP4", group_size=16, exclude_modules=kept)
    with tiny_llm(folder, quantization="modelopt_fp4") as llm:
        store = llm._core.model_runner.store
        for name, tensor in store.tensors():
            np.testing.assert_array_equal(tensor, plain[name], name)
        assert len(store.quantised_formats()) == sum(n.endswith("_scale_2") for n in tensors) > 30
        assert_planned(llm, folder)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_exclusions_are_wildcards_and_not_regexes(tmp_path):
    kept = ["model.layers.1.*", "model.language_model.layers.2*", "*.o_proj", "lm_head"]
    config = {"quant_algo": "NVFP4", "ignore": kept, "quant_library": "modelopt"}
    codes = formats_of(tmp_path, "tiny", config, num_hidden_layers=11)
    quantised = [name.split(".") for name, code in codes.items() if code is Code.E2M1]
    assert {int(name[2]) for name in quantised} == {0, *range(3, 11)}
    assert len(quantised) == 9 * 6


def test_the_plan_is_as_large_as_the_files(tmp_path):
    folder = write_config("qwen3-30b-a3b", tmp_path, quantization_config=FORMATS["nvfp4"][1])
    layers, tables = 48 * (128 * 3 * 768 * 2048 + 2 * 2048 * (4096 + 512)), 2 * 151936 * 2048
    files = layers * (4 + 8 / 16) / 8 + 2 * (tables + 48 * 128 * 2048)
    assert (
        files < plan_memory(EngineArgs(folder, max_model_len=4096), "h100").weights < 1.01 * files
    )


@pytest.mark.slow
def test_the_kv_caches_scales(checkpoint, tmp_path):
    source, _ = checkpoint("qwen3")
    (tensors, plain), scales = quantised_tensors(source, "nvfp4"), (0.011, 0.0063)
    for layer in {name.split("k_proj")[0] for name in plain if "k_proj" in name}:
        for part, scale in zip("kv", scales, strict=True):
            tensors[f"{layer}{part}_proj.{part}_scale"] = np.float32(scale)
    folder = with_own_file(write_folder(source, tmp_path / "a", tensors), quant_algo="NVFP4")
    model = unpacked_model(write_folder(source, tmp_path / "b", plain))
    assert_scaled(folder, model, scales, attention_backend="xla")


@pytest.mark.slow
def test_mixed_precision_as_in_qwen3_6(tmp_path):
    """Attention is in FP8, and the head and all experts in NVFP4. The names are the wrapper's."""
    from tests.images.test_features import reloaded

    own = Family.save("qwen3_5_moe", tmp_path / "base")
    in_fp8 = r"language_model.*attn\.([qkvo]_proj|out_proj|in_proj_(qkv|z))\.weight"
    in_fp4 = r"(lm_head|experts?\.(\d+\.)?\w+_proj)\.weight"
    tensors, plain = in_two_formats(own.folder, ("nvfp4", in_fp4), ("fp8-tensor", in_fp8))
    layers = {
        re.sub(r"(?<=experts)\..*|\.weight$", "", name): FP8 if re.search(in_fp8, name) else W4A16
        for name in plain
        if f"{name}_scale" in tensors
    }
    assert layers["model.language_model.layers.0.mlp.experts"] == layers["lm_head"] == W4A16
    config = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "ignore": ["mtp*"]}
    config |= PRODUCER | {"quantized_layers": layers}
    write_folder(own.folder, tmp_path / "packed", tensors, quantization_config=config)
    own = reloaded(own, write_folder(own.folder, tmp_path / "plain", plain))
    prompt = with_pictures(f"Look: {own.mark} What is it?", picture(40, 30))
    with dataclasses.replace(own, folder=tmp_path / "packed").llm(
        quantization="modelopt_mixed"
    ) as llm:
        own.check([prompt], run(llm, prompt, scoring()), 2e-3)
        llm.save(tmp_path / "saved")
    saved = dataclasses.replace(own, folder=tmp_path / "saved").llm(quantization="modelopt_mixed")
    own.check([prompt], run(saved, prompt, scoring()), 2e-3)
    assert_planned(tiny_llm(tmp_path / "packed"), tmp_path / "packed")


@pytest.mark.slow
def test_as_in_nemotron_3_nano(checkpoint, tmp_path):
    """Its settings are in a file of their own, and attention is unquantised but has KV scales."""
    source, _ = checkpoint("nemotron_h-moe")
    tensors, plain = quantised_tensors(source, "nvfp4", r"\.(in|out|up|down)_proj\.weight")
    tensors = {re.sub(r"^model\.", "backbone.", name): its for name, its in tensors.items()}
    attention, scales = "backbone.layers.2.mixer", (0.011, 0.0063)
    for part, scale in zip("kv", scales, strict=True):
        tensors[f"{attention}.{part}_proj.{part}_scale"] = np.float32(scale)
    kept = ["lm_head", "*_latent_proj", *(f"{attention}.{part}_proj" for part in "qkvo")]
    folder = write_folder(source, tmp_path / "a", tensors)
    with_own_file(folder, quant_algo="NVFP4", group_size=16, exclude_modules=kept)
    model = unpacked_model(write_folder(source, tmp_path / "b", plain))
    assert_scores(llm := tiny_llm(folder), model, tolerance=1e-3)
    llm.save(tmp_path / "saved")
    assert_scaled(str(tmp_path / "saved"), model, scales, attention_backend="xla")


@pytest.mark.slow
def test_mixed_precision_in_compressed_tensors(checkpoint, tmp_path):
    source, _ = checkpoint("qwen3")
    wide, narrow = ("fp8-channel", r"attn\.[qko]_proj"), ("nvfp4-packed", r"mlp|v_proj")
    tensors, plain = in_two_formats(source, wide, narrow)
    groups = {
        format: config["config_groups"]["group_0"]
        | {"format": config["format"], "targets": [f"re:.*({pattern})"]}
        for format, pattern in (wide, narrow)
        for config in [FORMATS[format][1]]
    }
    config = FORMATS["nvfp4-packed"][1] | {"format": "mixed-precision", "config_groups": groups}
    folder = write_folder(source, tmp_path / "a", tensors, quantization_config=config)
    model = unpacked_model(write_folder(source, tmp_path / "b", plain))
    assert_scores(tiny_llm(folder), model, tolerance=1e-3)


@pytest.mark.slow
def test_adapters_on_its_experts(checkpoint, tmp_path):
    folder, model = quantised_pair(checkpoint("qwen3_moe")[0], tmp_path, "nvfp4")
    llm = tiny_llm(folder, enable_lora=True, max_loras=2, max_expert_lora_rank=8)
    assert_a_mixed_batch(llm, model, tmp_path, tolerance=1e-3)


@pytest.mark.parametrize("family", [slow_case("qwen2"), slow_case("qwen3_moe")])
def test_an_adapter_trains_on_it(checkpoint, family, tmp_path):
    folder, model = quantised_pair(checkpoint(family)[0], tmp_path, "nvfp4")
    llm, targets = tiny_llm(folder, enable_lora=True), ["q_proj", "v_proj", "o_proj"]
    assert_gradients_are_pefts(llm, model, tmp_path / "adapter", target_modules=targets)
