"""Folders as other programs leave them."""

import json
import shutil

import numpy as np
import pytest

from jaxllm import LLM, EngineArgs
from jaxllm.engine.startup.model_config import describe_model
from jaxllm.engine.text.tokenizer import load_tokenizer
from jaxllm.models.loader.source import Source
from tests.support import GPT2, assert_greedy, greedy, random_checkpoint, run, tiny_llm


def test_a_tied_checkpoint_that_kept_only_the_head(checkpoint, tmp_path):
    from safetensors.torch import save_file

    folder, model = checkpoint("qwen2")
    shutil.copy(f"{folder}/config.json", tmp_path)
    tensors = {k: v for k, v in model.state_dict().items() if "embed_tokens" not in k}
    save_file(tensors, tmp_path / "model.safetensors")
    assert_greedy(model, run(tiny_llm(tmp_path), [1, 2, 3], greedy(4)), 4, 1e-4)


def test_the_weights_that_were_saved_last_are_read(checkpoint, tmp_path, caplog):
    model = checkpoint("qwen2")[1]
    model.save_pretrained(tmp_path)
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    names = [path.name for path in Source(str(tmp_path)).weight_files()]
    assert names[1:] and "model.safetensors" not in names and "has both" in caplog.text
    for name in names:
        (tmp_path / name).unlink()
    assert Source(str(tmp_path)).weight_files() == [tmp_path / "model.safetensors"]


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["adapter_config.json"], "PEFT adapter.*LoRARequest"),
        (["params.json"], "Mistral's own format"),
        (["config.json", "consolidated.safetensors"], "Mistral's own format"),
    ],
)
def test_a_folder_of_another_kind_is_named(dummy_folder, tmp_path, names, cause):
    for name in names:
        shutil.copy(f"{dummy_folder}/config.json", tmp_path / name)
    with pytest.raises(OSError, match=cause):
        LLM(tmp_path, skip_tokenizer_init=True, max_model_len=32)


@pytest.mark.parametrize(
    ("name", "cure"), [("tekken.json", "tekken"), ("tokenizer.model", "sentencepiece")]
)
def test_a_tokenizer_that_cannot_be_read_names_the_cure(dummy_folder, tmp_path, name, cure):
    shutil.copy(f"{dummy_folder}/config.json", tmp_path)
    (tmp_path / name).write_text("{}")
    with pytest.raises(ValueError, match=f"(?i){cure}"):
        LLM(tmp_path, load_format="dummy")


def test_tokenizer_json_wins_over_a_tekken_json(gpt2, tmp_path):
    gpt2.get_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "tekken.json").write_text("{}")
    (tmp_path / "config.json").write_text('{"model_type": "mistral"}')
    tokenizer = load_tokenizer(EngineArgs(GPT2, tokenizer=str(tmp_path)), gpt2.model_config)
    assert tokenizer.encode("Hello") == [15496]


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen2", {"rope_theta": 77.0}),
        ("qwen2", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
        ("qwen2", {"architectures": ["Qwen2ForSequenceClassification"], "num_labels": 1}),
        ("qwen2-sliding", {"num_hidden_layers": 1}),
        ("gpt2", {"n_layer": 1}),
    ],
)
def test_overrides_as_a_function_do_what_a_dict_does(checkpoint, name, changes):
    def function(config):
        for key, value in changes.items():
            setattr(config, key, value)

    def described(overrides):
        config, model = describe_model(EngineArgs(checkpoint(name)[0], hf_overrides=overrides))
        return config.supported_tasks, len(model.layers), getattr(model.stem, "rope", None)

    assert described(function) == described(changes) != described(None)


def test_what_a_function_sets_is_not_derived_again(checkpoint):
    def function(config):
        config.sliding_window, config.layer_types = 8, ["sliding_attention"] * 2

    _, model = describe_model(EngineArgs(checkpoint("qwen2")[0], hf_overrides=function))
    assert [layer.window for layer in model.layers] == [8, 8]


def test_old_names_of_architectures(checkpoint, tmp_path):
    import torch

    model = random_checkpoint("bert", tmp_path, "ForPreTraining")
    llm = tiny_llm(tmp_path, max_num_batched_tokens=128)
    [output] = llm.encode([1, 2], pooling_task="token_embed", use_tqdm=False)
    states = model.bert(torch.tensor([[1, 2]])).last_hidden_state[0].detach().numpy()
    unit = states / np.linalg.norm(states, axis=1, keepdims=True)
    np.testing.assert_allclose(output.outputs.data, unit, atol=1e-5)
    old = {"architectures": ["LLaMAForCausalLM"]}
    assert describe_model(EngineArgs(checkpoint("llama3")[0], hf_overrides=old))[1].generates
    assert json.loads((tmp_path / "config.json").read_text())["architectures"] == [
        "BertForPreTraining"
    ]
