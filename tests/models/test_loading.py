"""From a folder to a model, and what is said when that fails."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxllm import LLM, EngineArgs
from jaxllm.models.loader import stored
from jaxllm.runner.devices import hardware
from tests.support import assert_greedy, greedy, random_prompts, run, token_ids

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
KEYS = "model.layers.1.self_attn.k_proj.weight"


def load(folder, **options):
    sizes = {"max_num_seqs": 2, "max_num_batched_tokens": 2, "max_model_len": 32}
    return LLM(folder, **{"dtype": "float32", "skip_tokenizer_init": True} | sizes | options)


def assert_like(model, llm):
    assert_greedy(model, run(llm, random_prompts([5]), greedy(6)), 6)


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def merge(folder, change=lambda tensors: tensors):
    """Replaces the shards with one file."""
    tensors = {}
    for shard in list(folder.glob("*.safetensors")):
        tensors |= {name: tensor.copy() for name, tensor in load_file(shard).items()}
        shard.unlink()
    (folder / INDEX).unlink()
    save_file(change(tensors), folder / SINGLE)


@pytest.fixture
def folder(checkpoint, tmp_path):
    """A sharded Qwen2 checkpoint with a tied head, which the test may change."""
    return Path(shutil.copytree(checkpoint("qwen2")[0], tmp_path / "model"))


def test_shards_and_one_file_give_the_same_model(checkpoint, folder):
    assert len(list(folder.glob("*.safetensors"))) > 1
    assert_like(checkpoint("qwen2")[1], load(folder))
    merge(folder)
    assert_like(checkpoint("qwen2")[1], load(folder))


def test_a_checkpoint_of_the_bare_model_needs_no_prefix_or_architectures(checkpoint, folder):
    merge(folder, lambda tensors: {k.removeprefix("model."): v for k, v in tensors.items()})
    edit_config(folder, architectures=None)
    assert_like(checkpoint("qwen2")[1], load(folder))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda t: {k: v for k, v in t.items() if k != KEYS}, f"no tensor {KEYS}"),
        (lambda t: t | {KEYS: t[KEYS][:8]}, rf"{KEYS} has shape \(8, 96\).*needs \(32, 96\)"),
        (lambda t: t | {KEYS: t[KEYS].astype(np.int8)}, f"{KEYS} is quantised in a way"),
    ],
    ids=["missing", "misshapen", "quantised"],
)
def test_a_bad_tensor_is_named(folder, change, cause):
    merge(folder, change)
    with pytest.raises(ValueError, match=cause):
        load(folder)


def test_tensors_that_go_unused_are_reported(folder, caplog):
    load(folder, hf_overrides={"num_hidden_layers": 1})
    assert "model.layers.1." in caplog.text
    merge(folder, lambda tensors: tensors | {"v_head.weight": tensors[KEYS]})
    load(folder)
    assert "v_head.weight" in caplog.text


def test_a_layers_tensor_that_the_configuration_lacks_is_refused(folder):
    merge(folder, lambda tensors: tensors | {"model.layers.0.mlp.up_proj.bias": np.ones(80, "f4")})
    with pytest.raises(ValueError, match=r"layers\.0\.mlp\.up_proj\.bias has no place"):
        load(folder)


@pytest.mark.parametrize("pattern", ["config.json", INDEX, "model-00002-*"])
def test_a_file_that_is_cut_short_or_missing_is_named(folder, pattern):
    [file] = folder.glob(pattern)
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(ValueError, match=file.name):
        load(folder)
    file.unlink()
    with pytest.raises(FileNotFoundError, match=file.name):
        load(folder)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("config.json", "[]"),
        (INDEX, '{"metadata": {}}'),
        (INDEX, '{"weight_map": ["a"]}'),
        (INDEX, '{"weight_map": {"a": null}}'),
    ],
)
def test_json_of_the_wrong_form_is_named(folder, name, text):
    (folder / name).write_text(text)
    with pytest.raises(ValueError, match=name):
        load(folder)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architectures": ["MambaForCausalLM"]}, "MambaForCausalLM.*LlamaForCausalLM"),
        ({"architectures": None, "model_type": "mamba"}, "mamba.*LlamaForCausalLM"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantization_config"),
        ({"num_local_experts": 8}, "num_local_experts.*Qwen2 has no experts"),
        ({"architectures": ["Dots1ForCausalLM"], "n_routed_experts": 8}, "Adding a family"),
        ({"vision_config": {"patch_size": 14}}, "vision_config.*Multimodal"),
        ({"is_causal": False}, "is_causal"),
        ({"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention_config"),
        ({"rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.5}}, "partial_rotary"),
        ({"hidden_size": "wide"}, "config.json.*hidden_size"),
        ({"hidden_act": "mystery"}, "mystery"),
        ({"rope_parameters": {"rope_type": "mystery", "rope_theta": 1e4}}, "mystery"),
    ],
)
def test_a_configuration_that_cannot_be_served_is_named(folder, changes, cause):
    edit_config(folder, **changes)
    with pytest.raises(ValueError, match=cause):
        load(folder)


def test_a_folder_that_does_not_exist_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent' is no folder"):
        load(tmp_path / "absent")


def test_a_missing_tokenizer_is_named(folder):
    with pytest.raises(ValueError, match="no usable tokenizer"):
        load(folder, skip_tokenizer_init=False)


def test_the_context_cannot_exceed_the_models(folder):
    assert EngineArgs(folder).create_model_config().max_model_len == 256
    with pytest.raises(ValueError, match=r"max_model_len must .* 256"):
        load(folder, max_model_len=257)


def test_dummy_weights_need_no_files_and_follow_the_seed(dummy):
    first, again, other = (
        token_ids(run(dummy(seed=seed), [1, 2], greedy(8, ignore_eos=True))) for seed in (1, 1, 2)
    )
    assert first == again != other


def test_overrides_change_the_model(checkpoint, folder):
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    overrides = {"rope_scaling": scaling, "rope_theta": 500.0, "tie_word_embeddings": False}
    source, model = checkpoint("qwen2-yarn")
    shutil.copytree(source, folder := folder.with_name("yarn"))
    shutil.copy(Path(checkpoint("qwen2")[0], "config.json"), folder)
    assert_like(model, load(folder, hf_overrides=overrides))


@pytest.mark.parametrize(
    "stored",
    [
        {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 50.0}},
        {
            "rope_parameters": None,
            "rope_scaling": {"type": "linear", "factor": 2.0},
            "rope_theta": 50.0,
        },
    ],
    ids=["new", "old"],
)
@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"rope_theta": 70.0}, ("linear", 2.0, 70.0)),
        ({"rope_scaling": {"factor": 3.0}}, ("linear", 3.0, 50.0)),
        ({"rope_parameters": {"factor": 3.0}}, ("linear", 3.0, 50.0)),
        ({"rope_scaling": None}, ("default", None, 50.0)),
    ],
)
def test_a_rotary_override_wins_in_either_spelling(folder, stored, overrides, expected):
    edit_config(folder, **stored)
    config = EngineArgs(folder, hf_overrides=overrides).create_model_config().hf_config
    assert tuple(map(config.rope_parameters.get, ["rope_type", "factor", "rope_theta"])) == expected


@pytest.mark.parametrize(
    ("name", "overrides", "expected"),
    [
        ("gpt_neox-sequential", {"rope_scaling": None}, {"partial_rotary_factor": 0.5}),
        ("gpt_neox", {"rotary_pct": 1.0}, {"partial_rotary_factor": 1.0}),
        ("gpt_neox", {"rotary_emb_base": 70.0}, {"rope_theta": 70.0}),
        ("ministral3", {"rope_scaling": None}, {"llama_4_scaling_beta": 0.3, "factor": None}),
        ("qwen3_moe", {"num_experts": 4}, {"num_local_experts": 4}),
        ("qwen3_moe", {"num_local_experts": 4}, {"num_local_experts": 4}),
    ],
)
def test_an_override_changes_what_it_names_and_no_more(checkpoint, name, overrides, expected):
    config = EngineArgs(checkpoint(name)[0], hf_overrides=overrides).create_model_config().hf_config
    found = {key: config.rope_parameters.get(key, getattr(config, key, None)) for key in expected}
    assert found == expected


def test_a_bias_of_the_head_is_not_dropped_in_silence(folder, caplog):
    merge(folder, lambda tensors: tensors | {"lm_head.bias": np.ones(301, np.float32)})
    load(folder)
    assert "lm_head.bias" in caplog.text


@pytest.mark.parametrize("depth", [1, 3])
def test_the_depth_can_be_overridden_when_the_file_lists_its_layers(folder, depth):
    args = EngineArgs(folder, hf_overrides={"num_hidden_layers": depth})
    assert args.create_model_config().hf_config.layer_types == ["full_attention"] * depth


def test_overrides_may_be_a_function(folder):
    def shorten(config):
        config.max_position_embeddings = 48

    assert EngineArgs(folder, hf_overrides=shorten).create_model_config().max_model_len == 48


@pytest.mark.parametrize(
    ("capability", "cpu_has_bfloat16", "stored", "expected"),
    [
        (None, False, "bfloat16", "float32"),
        (None, True, "float32", "bfloat16"),
        (75, False, "bfloat16", "float16"),
        (80, False, "float32", "bfloat16"),
        (90, False, "float16", "float16"),
    ],
)
def test_dtype_auto_is_what_the_device_is_fast_at(
    folder, monkeypatch, capability, cpu_has_bfloat16, stored, expected
):
    monkeypatch.setattr(hardware.Hardware, "of", lambda device: hardware.Hardware(capability))
    monkeypatch.setattr(hardware, "_cpu_has_bfloat16", lambda: cpu_has_bfloat16)
    edit_config(folder, dtype=stored)
    assert EngineArgs(folder).create_model_config().dtype == expected


def test_reading_ahead_keeps_the_order_and_its_bound(monkeypatch):
    monkeypatch.setattr(stored, "_HOST_BYTES_AHEAD", 2 * 30)
    begun = []

    class Stored:
        def __init__(self, size):
            self.shape = (size,)

        def read(self):
            begun.append(self.shape[0])
            return np.zeros(self.shape)

    sizes, taken = [10, 10, 10, 50, 5, 20, 10], []
    for array in stored.read_ahead(map(Stored, sizes)):
        assert sum(begun) - sum(taken) <= max(30, len(array))
        taken.append(len(array))
    assert taken == sizes
