"""Quantised weights together with adapters, sleep, updates, saving and the memory plan."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.shapes import write_config
from jaxllm import EngineArgs
from jaxllm.engine.startup.build import plan_memory
from jaxllm.engine.startup.model_config import describe_model
from jaxllm.lora.request import LoRARequest
from jaxllm.models.formats import Quantised
from jaxllm.models.loader import places
from jaxllm.models.parallel.splits import INPUTS, OUTPUTS, Split
from jaxllm.runner.devices.hardware import SHARE_VARIABLE, allocator_share
from pallas_kernels.quantised import Code
from tests.lora.support import random_adapter
from tests.quantisation.support import (
    FORMATS,
    assert_scores,
    quantised_pair,
    read_tensors,
    scores,
    unpacked_model,
)
from tests.support import slow_case, tiny_llm


@pytest.mark.parametrize("format", ["nf4", slow_case("gptq-own-orders"), slow_case("nvfp4")])
def test_an_adapter_on_a_quantised_base_matches_peft(checkpoint, format, tmp_path):
    folder, model = quantised_pair(checkpoint("qwen2")[0], tmp_path, format)
    tuned, llm = random_adapter(model, tmp_path / "adapter"), tiny_llm(folder, enable_lora=True)
    assert_scores(llm, tuned, lora_request=LoRARequest("a", 1, str(tmp_path / "adapter")))
    assert_scores(llm, model)


@pytest.mark.parametrize(
    ("family", "format"),
    [
        ("qwen2", "gptq-own-orders"),
        slow_case("qwen3_moe", "gptq-desc-act"),
        slow_case("qwen2", "nf4"),
        slow_case("qwen3_moe", "nvfp4"),
    ],
)
def test_sleep_saving_and_export(checkpoint, family, format, tmp_path):
    folder, model = quantised_pair(checkpoint(family)[0], tmp_path, format)
    expected = scores(llm := tiny_llm(folder))
    llm.sleep()
    llm.save(tmp_path / "saved")
    llm.wake_up()
    again = tiny_llm(tmp_path / "saved", quantization=FORMATS[format][1]["quant_method"])
    assert scores(llm) == expected == scores(again)
    assert again.memory_plan.weights == llm.memory_plan.weights
    assert json.loads((tmp_path / "saved/jaxllm.json").read_text())["format"] == 2
    again.export(tmp_path / "exported")
    exported = unpacked_model(tmp_path / "exported").state_dict()
    for name, tensor in model.state_dict().items():
        np.testing.assert_allclose(exported[name], tensor, rtol=2e-7)


@pytest.mark.parametrize(
    ("format", "asks"),
    [("fp8-dynamic", True), slow_case("fp8-block", True), ("fp8-channel", False)],
)
def test_a_request_for_fp8_activations_is_read_and_saved(checkpoint, format, asks, tmp_path):
    llm = tiny_llm(quantised_pair(checkpoint("qwen2")[0], tmp_path, format)[0])
    llm.save(tmp_path / "saved")
    for each in llm, tiny_llm(tmp_path / "saved"):
        formats = each._core.model_runner.store.quantised_formats().values()
        assert {its.float8_inputs for its in formats} == {asks}


def test_a_save_of_weights_that_were_rounded_on_loading(checkpoint, tmp_path):
    (llm := tiny_llm(checkpoint("qwen2")[0], quantization="int4")).save(tmp_path)
    assert (
        scores(tiny_llm(tmp_path)) == scores(llm) == scores(tiny_llm(tmp_path, quantization="int4"))
    )


@pytest.mark.parametrize(
    "format", ["gptq-desc-act", *map(slow_case, ("gptq-own-orders", "awq", "nvfp4"))]
)
def test_an_update_rounds_only_the_tensors_that_it_gives(checkpoint, format, tmp_path):
    source, original = checkpoint("qwen2")
    folder, _ = quantised_pair(source, tmp_path, format)
    llm, new = tiny_llm(folder, attention_backend="xla"), read_tensors(source)
    store, name = llm._core.model_runner.store, "model.layers.0.self_attn.k_proj.weight"
    before = dict(store.tensors())

    def changes():
        pairs = ((key, tensor - new[key]) for key, tensor in store.tensors())
        return {key: np.linalg.norm(each) / np.linalg.norm(new[key]) for key, each in pairs}

    llm.update_weights({name: new[name]})
    assert [k for k, v in store.tensors() if not np.array_equal(v, before[k])] == [name]
    assert changes()[name] < 0.12
    llm.sleep(2)
    llm.update_weights(original.state_dict())
    assert max(changes().values()) < 0.12


@settings(max_examples=40)
@given(
    code=st.sampled_from([Code.UINT4, Code.UINT8, Code.NF4, Code.E2M1]),
    inputs=st.integers(1, 100) | st.sampled_from([64, 96, 256]),
    group=st.sampled_from([5, 8, 16, 32, 1000]),
    shards=st.sampled_from([2, 3, 8]),
    axis=st.sampled_from([OUTPUTS, INPUTS]),
    ordered=st.booleans(),
)
def test_shards_hold_the_same_values_as_the_whole(code, inputs, group, shards, axis, ordered):
    rng, group = np.random.default_rng(0), min(group, inputs)
    is_nvfp4 = code is Code.E2M1
    scale_dtype = "uint8" if is_nvfp4 else "float16"
    format = Quantised(jnp.dtype("float32"), code, group, scale_dtype, orders=int(ordered))
    empty = format.empty((10, inputs))
    zeros = rng.integers(16, size=empty.scales.shape, dtype=np.uint8) if code.is_integer else None
    weight = format.from_bytes(
        rng.integers(256, size=(10, -(-inputs * code.bits // 8)), dtype=np.uint8),
        *(rng.uniform(0, 126, empty.scales.shape), zeros, inputs),
        rng.permutation(inputs)[None].astype(np.int32) if ordered else None,
        rng.random((10, 1), np.float32) if is_nvfp4 else None,
    )
    split, matrix = Split(axis, (inputs,) if axis == INPUTS else (3, 7)), format.dequantize(weight)
    parts = [format.part(weight, split, shard, shards) for shard in range(shards)]
    np.testing.assert_array_equal(format.dequantize(format.whole(parts, split)), matrix)
    own = format.for_shard(split, shards)
    for shard, part in enumerate(parts):
        types = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), part)
        assert vars(types) == vars(own.empty(split.part_shape(matrix.shape, shards)))
        if not (ordered and axis == INPUTS):  # Then a shard has other columns.
            np.testing.assert_array_equal(own.dequantize(part), split.part(matrix, shard, shards))


def test_a_14b_model_in_4_bits_plans_onto_a_t4(tmp_path, monkeypatch):
    if allocator_share() < 1:  # Older versions of JAX take three quarters of a card.
        monkeypatch.setenv(SHARE_VARIABLE, "0.9")
    config = FORMATS["awq"][1] | {"group_size": 128}
    folder = write_config("qwen2.5-14b", tmp_path, quantization_config=config)
    plan = plan_memory(EngineArgs(folder, max_model_len=4096), "t4")
    # The published files of this shape hold 13.2e9 weights in 4 bits, and 1.56e9 in 16.
    assert plan.weights == pytest.approx(13.21e9 * (4 + 24 / 128) / 8 + 2 * 1.557e9, rel=0.002)
    assert plan.total <= plan.limit and plan.cached_tokens >= 4096


def test_a_refusal_offers_4_bits_and_an_8_bit_cache(tmp_path):
    folder = write_config("qwen2.5-14b", tmp_path)
    with pytest.raises(ValueError, match=r"would fit: quantization='int4' \(") as error:
        plan_memory(EngineArgs(folder), "t4")
    assert "'int8' (" not in str(error.value).split("tensor_parallel_size")[0]
    settings = {"quantization": "int4"}
    fits = plan_memory(EngineArgs(folder, max_num_seqs=16, **settings), "t4").max_model_len
    with pytest.raises(ValueError, match=r"would fit:.* kv_cache_dtype='fp8' \("):
        plan_memory(EngineArgs(folder, max_model_len=fits * 3 // 2, **settings), "t4")


def formats_of(folder, shape, config, **changes):
    """Returns the code that the configuration alone gives each tensor, or None."""
    args = EngineArgs(write_config(shape, folder, quantization_config=config, **changes))
    model = describe_model(args)[1]
    found, where = places.formats(model), places.places(model).items()
    return {name: getattr(found[p.leaf].format_of(p.rows), "code", None) for name, p in where}


def test_the_plan_reads_lists_of_modules_as_their_tools_do(tmp_path):
    skipping = FORMATS["awq"][1] | {"modules_to_not_convert": ["model.layers.0.", "k_proj"]}
    codes = formats_of(tmp_path, "tiny", skipping, num_hidden_layers=2)
    assert {name.split(".")[2] for name, code in codes.items() if code} == {"1"}
    assert sum(map(bool, codes.values())) == 6
    groups = {
        "a": {"targets": [r"re:.*experts\.\d+\.\w+_proj$"], "weights": {"num_bits": 4}},
        "b": {"targets": [r"re:.*\.down_proj$"], "weights": {"num_bits": 8}},
    }
    config = FORMATS["packed"][1] | {"config_groups": groups}
    codes = formats_of(tmp_path, "gemma-4-26b-a4b", config, num_hidden_layers=6)
    assert codes["model.layers.0.experts.gate_up_proj"] is Code.UINT4
    assert codes["model.layers.0.experts.down_proj"] is Code.UINT8
