"""A variant that is not supported, or a tensor that does not fit, is named in the error."""

import copy
import re

import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.shapes import write_config
from jaxllm import LLM, EngineArgs
from tests.quantisation.support import FORMATS, compressed, quantised_tensors, write_folder
from tests.support import tiny_llm

_MODULE = "model.layers.1.mlp.down_proj"


def changed(format, /, **fields):
    return FORMATS[format][1] | fields


def mixed(**head):
    return changed("nvfp4", quant_algo="MIXED_PRECISION", quantized_layers={"lm_head": head})


def fp4(**weights):
    return compressed("nvfp4-pack-quantized", type="float", num_bits=4, **weights)


@pytest.mark.parametrize(
    ("field", "config"),
    [
        ("quant_method", {"quant_method": "hqq"}),
        ("quant_method", {"group_size": 64, "bits": 4}),
        ("version", changed("awq", version="gemv")),
        ("twist", changed("awq", twist=3)),
        ("packing_format", {"quant_method": "auto-round", "packing_format": "auto_round"}),
        ("backend", {"quant_method": "auto-round", "backend": "auto_round:exllamav2"}),
        ("data_type", {"quant_method": "auto-round", "data_type": "mx_fp"}),
        ("quant_algo", changed("nvfp4", quant_algo="NVFP4_AWQ")),
        ("group_size", changed("nvfp4", group_size=32)),
        ("pre_quant_scale", changed("nvfp4", pre_quant_scale=True)),
        ("quantized_layers", changed("nvfp4", quant_algo="MIXED_PRECISION")),
        ("quantized_layers.lm_head.quant_algo", mixed(quant_algo="MXFP8")),
        ("quantized_layers.lm_head.twist", mixed(quant_algo="NVFP4", twist=3)),
        ("config_groups.group_0.weights.strategy", fp4(strategy="group", group_size=32)),
        ("config_groups.group_0.weights.group_size", fp4(strategy="tensor_group", group_size=32)),
        ("bits", changed("awq", bits=8)),
        ("backend", changed("awq", backend="llm-awq")),
        ("bits", changed("gptq", bits=3)),
        ("group_size", changed("gptq", group_size=0)),
        ("group_size", changed("gptq", group_size="128")),
        ("checkpoint_format", changed("gptq", checkpoint_format="marlin")),
        ("format", changed("gptq", checkpoint_format="gptq_v2", format="gptq")),
        ("rotation", changed("gptq", rotation="hadamard")),
        ("pack_dtype", changed("gptq", pack_dtype="int16")),
        ("dynamic.+:.*mlp.*.bits", changed("gptq", dynamic={"+:.*mlp.*": {"bits": 2}})),
        ("dynamic.(", changed("gptq", dynamic={"(": {}})),
        ("format", changed("packed", format="mxfp4-pack-quantized")),
        ("format", changed("packed", format="dense")),
        ("transform_config", changed("packed", transform_config={"config_groups": {"u": {}}})),
        ("sparsity_config.format", changed("packed", sparsity_config={"format": "sparse-bitmask"})),
        ("ignore", changed("packed", ignore="lm_head")),
        ("config_groups.group_0.weights.num_bits", compressed("pack-quantized", num_bits=3)),
        ("config_groups.group_0.weights.strategy", compressed("int-quantized", strategy="token")),
        ("fmt", changed("fp8-tensor", fmt="e5m2")),
        ("weight_block_size", changed("fp8-block", weight_block_size=[128])),
        ("bnb_4bit_quant_type", changed("nf4", bnb_4bit_quant_type="fp4")),
        ("load_in_8bit", changed("nf4", load_in_8bit=True)),
    ],
)
def test_a_variant_is_refused_by_its_field_with_no_weights_at_hand(field, config, tmp_path):
    with pytest.raises(ValueError, match=re.escape(f"quantization_config.{field}=")):
        LLM(write_config("tiny", tmp_path, quantization_config=config), skip_tokenizer_init=True)


def test_an_unknown_field_that_is_not_set_is_accepted(tmp_path):
    config = changed("awq", twist=None, turn=False, sym=True)
    EngineArgs(write_config("tiny", tmp_path, quantization_config=config)).create_model_config()


def test_gpt_oss_with_tensors_for_each_expert_is_refused_as_such(checkpoint, tmp_path):
    source, _ = checkpoint("gpt_oss")
    tensors, rng = quantised_tensors(source, "packed", "self_attn")[0], np.random.default_rng(0)
    for name in [name for name in tensors if name.endswith("experts.down_proj")]:
        for n, matrix in enumerate(tensors.pop(name)):
            own = name.replace("down_proj", f"{n}.down_proj.weight")
            tensors |= FORMATS["packed"][0](rng, own, matrix.T.shape)[0]
    folder = write_folder(source, tmp_path, tensors, quantization_config=FORMATS["packed"][1])
    with pytest.raises(ValueError, match=r"tensors for each expert in place of .*down_proj"):
        tiny_llm(folder)


@pytest.mark.parametrize(
    ("format", "name", "problem"),
    [("awq", "gptq", "already quantised"), ("awq", "int4", "already"), (None, "awq", "has no")],
)
def test_the_setting_must_agree_with_the_checkpoint(format, name, problem, tmp_path):
    folder = write_config("tiny", tmp_path, quantization_config=format and FORMATS[format][1])
    with pytest.raises(ValueError, match=f"quantization.*{problem}"):
        EngineArgs(folder, quantization=name).create_model_config()


def open_with(checkpoint, folder, format, edit, **fields):
    source, _ = checkpoint("qwen2")
    tensors, _ = quantised_tensors(source, format)
    edit(tensors)
    fields = {"quantization_config": FORMATS[format][1], **fields}
    return tiny_llm(write_folder(source, folder, tensors, **fields), attention_backend="xla")


@pytest.mark.parametrize("format", ["awq", "gptq", "packed-asymmetric", "int8", "fp8-block", "nf4"])
def test_each_tensor_is_named_if_it_is_cut_short(checkpoint, format, tmp_path):
    tensors, _ = quantised_tensors(checkpoint("qwen2")[0], format)
    names = [n for n in tensors if n.startswith(_MODULE) and "input_scale" not in n]
    assert len(names) >= 2
    for name in names:
        with pytest.raises(ValueError, match=re.escape(f"Tensor {name} ")):
            open_with(checkpoint, tmp_path, format, lambda t, n=name: t.update({n: t[n][:-1]}))


@pytest.mark.parametrize(
    ("format", "ending", "change"),
    [
        ("awq", "qzeros", None),
        ("awq", "qweight", lambda old: old.astype(np.float32)),
        ("awq", "act.scales", lambda _: np.full(80, 3, np.float16)),
        ("gptq", "g_idx", np.zeros_like),
        ("gptq-desc-act", "g_idx", None),
        ("gptq-desc-act", "g_idx", lambda old: np.full_like(old, -1)),
        ("gptq", "bias", lambda _: np.ones(96, np.float16)),
        ("packed-asymmetric", "weight_zero_point", None),
        ("packed", "weight_global_scale", lambda _: np.float32([2])),
        ("fp8-tensor", "weight_scale", None),
        ("fp8-tensor", "weight", lambda old: np.full_like(old, np.nan)),
        ("fp8-tensor", "weight", lambda old: old.astype(jnp.float8_e5m2)),
        ("nvfp4", "weight", lambda old: old[:, 1:]),
        ("nvfp4", "weight_scale", lambda old: np.full_like(old, np.nan)),
        ("nvfp4", "weight_scale_2", None),
        ("nvfp4", "weight_scale_2", lambda _: np.float32(np.inf)),
        ("nvfp4", "pre_quant_scale", lambda _: np.full(80, 2, np.float32)),
        ("nvfp4-packed", "weight_global_scale", np.zeros_like),
        ("nf4", "weight.quant_map", lambda old: old[::-1]),
    ],
)
def test_a_tensor_that_is_missing_wrong_or_left_over(checkpoint, format, ending, change, tmp_path):
    name = f"{_MODULE}.{ending}".replace("down_proj.act", "act")

    def edit(tensors):
        old = tensors.pop(name, None)
        tensors |= {name: change(old)} if change else {}

    with pytest.raises(ValueError, match=re.escape(f"ensor {name}")):
        open_with(checkpoint, tmp_path, format, edit)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize(
    ("format", "ending"),
    [
        ("awq", "scales"),
        ("gptq", "scales"),
        ("packed", "weight_scale"),
        ("fp8-block", "weight_scale_inv"),
        ("fp8-exponents", "weight_scale_inv"),
        ("nf4", "weight.nested_absmax"),
        ("nf4-single", "weight.absmax"),
    ],
)
def test_a_damaged_scale_is_named(checkpoint, format, ending, value, tmp_path):
    name = f"{_MODULE}.{ending}"

    def edit(tensors):
        tensors[name].flat[-1] = 255 if tensors[name].itemsize == 1 else value

    with pytest.raises(ValueError, match=re.escape(f"Tensor {name} holds NaN or infinity")):
        open_with(checkpoint, tmp_path, format, edit)


def test_columns_that_compressed_tensors_reordered_need_their_order(checkpoint, tmp_path):
    config = copy.deepcopy(FORMATS["packed"][1])
    config["config_groups"]["group_0"]["weights"]["actorder"] = "group"
    with pytest.raises(ValueError, match=r"no tensor \S+weight_g_idx"):
        open_with(checkpoint, tmp_path, "packed", len, quantization_config=config)


def test_codes_that_were_saved_as_floats_beside_their_scales(checkpoint, tmp_path):
    def widen(tensors):
        tensors |= {k: v.astype(jnp.bfloat16) for k, v in tensors.items() if v.itemsize == 1}

    with pytest.raises(ValueError, match=r"Tensor \S+weight_scale_inv would change"):
        open_with(checkpoint, tmp_path, "fp8-block", widen, quantization_config=None)


def test_a_wrong_or_absent_configuration_and_blank_biases(checkpoint, tmp_path):
    blank = {f"{_MODULE}.bias": np.zeros(96, np.float16)}  # AutoGPTQ writes one for each module.
    folder = open_with(checkpoint, tmp_path, "gptq", lambda t: t.update(blank)).model_config.model
    with pytest.raises(ValueError, match=r"qzeros has shape \(3, \d+\), but .* needs \(2, "):
        tiny_llm(folder, hf_overrides={"quantization_config": changed("gptq", group_size=64)})
    with pytest.raises(ValueError, match=r"is quantised in a way.*quantize_config\.json"):
        tiny_llm(folder, hf_overrides={"quantization_config": None})
