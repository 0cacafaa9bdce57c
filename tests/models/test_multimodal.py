"""Multimodal checkpoints against transformers on text alone. `tests/images` has the pictures."""

import copy
import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxllm import LLM, EngineArgs
from jaxllm.lora.request import LoRARequest
from jaxllm.models import registry
from jaxllm.models.loader.checkpoints import Checkpoint
from tests import support
from tests.lora.support import assert_scores, random_adapter
from tests.models.test_loading import edit_config
from tests.support import TINY, greedy, random_prompts, run, tiny_llm

_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_VISION |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 16}
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
_MROPE = {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [2, 3, 3]}
_QWEN = {**TINY["qwen2"][1], "rope_parameters": _MROPE}
_QUARTER = {"partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
_QWEN3_5 = {**TINY["qwen3_5"][1], "rope_parameters": {**_MROPE, **_QUARTER}}
WRAPPED = {
    "gemma3": (TINY["gemma3"][1], _VISION),
    "idefics3": (TINY["llama3"][1], _VISION),
    "smolvlm": (TINY["llama3"][1], _VISION),
    "mistral3": ({**TINY["ministral3"][1], "model_type": "ministral3"}, _VISION),
    "qwen2_vl": (_QWEN, {"depth": 1, "embed_dim": 16, "hidden_size": 16, "num_heads": 2}),
    "qwen2_5_vl": (_QWEN, {**_QWEN_VISION, "out_hidden_size": 16}),
    "qwen3_5": (_QWEN3_5, {**_QWEN_VISION, "out_hidden_size": 16}),
    "qwen3_5_moe": (TINY["qwen3_5_moe"][1], {**_QWEN_VISION, "out_hidden_size": 16}),
    "gemma4": (
        {**TINY["gemma4"][1], "use_bidirectional_attention": "vision", "pad_token_id": 0},
        {**_VISION, "num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 8},
    ),
    "gemma4_unified": (
        {**TINY["gemma4_unified"][1], "pad_token_id": 0},
        {"mm_embed_dim": 16, "output_proj_dims": 16, "patch_size": 2, "mm_posemb_size": 8},
    ),
    "qwen3_vl": (
        {**_QWEN, "head_dim": 16, "rope_parameters": {**_MROPE, "mrope_interleaved": True}},
        {**_QWEN_VISION, "out_hidden_size": 16, "deepstack_visual_indexes": [0]},
    ),
}
_RARER = "idefics3", "qwen2_5_vl", "qwen3_5_moe", "gemma4_unified"
[PROMPT] = random_prompts([40])


def wrapped(model_type, folder, **saving):
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    torch.manual_seed(0)
    text, vision = copy.deepcopy(WRAPPED[model_type])
    text = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None} | text
    config = AutoConfig.for_model(model_type, text_config=text, vision_config=vision)
    plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = AutoModelForImageTextToText.from_config(config, **plain).eval()
    support.perturb(model).save_pretrained(folder, **saving)
    return model


def scored(llm, **options):
    return run(llm, PROMPT, greedy(3, logprobs=5), **options)[0]


@pytest.mark.parametrize(
    ("model_type", "as_published"),
    [
        *((name, True) for name in WRAPPED if name not in _RARER),
        *(support.slow_case(name, True) for name in _RARER),
        *((name, False) for name in ("gemma3", "qwen2_vl")),
        support.slow_case("qwen3_5_moe", False),
    ],
)
def test_the_text_model_matches_and_no_vision_weight_is_read(
    tmp_path, monkeypatch, caplog, model_type, as_published
):
    model, names = wrapped(model_type, tmp_path, save_original_format=as_published), []
    read = Checkpoint.read
    monkeypatch.setattr(Checkpoint, "read", lambda self, n: names.append(n) or read(self, n))
    assert_scores(model, scored(tiny_llm(tmp_path)))
    assert names and not [name for name in names if "vis" in name]
    assert "no use for" not in caplog.text


def test_qwens_first_configuration_has_no_text_config(tmp_path):
    model = wrapped("qwen2_vl", tmp_path)
    fields = json.loads((tmp_path / "config.json").read_text())
    text = fields.pop("text_config")
    del text["rope_parameters"], text["model_type"], text["layer_types"]
    rope = {"rope_theta": 500.0, "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}
    (tmp_path / "config.json").write_text(json.dumps(text | fields | rope))
    assert_scores(model, scored(tiny_llm(tmp_path)))


@pytest.mark.parametrize("model_type", ["gemma3", support.slow_case("idefics3")])
def test_adapters_updates_and_exports_take_the_wrappers_names(tmp_path, model_type):
    import peft
    from transformers import AutoModelForCausalLM

    base = wrapped(model_type, tmp_path / "base")
    llm = tiny_llm(tmp_path / "base", enable_lora=True, load_format="dummy")
    llm.update_weights(base.state_dict())
    adapted = random_adapter(base, tmp_path / "adapter", target_modules=["q_proj", "down_proj"])
    request = LoRARequest("a", 1, tmp_path / "adapter")
    assert_scores(adapted, output := scored(llm, lora_request=request))
    llm.export_lora(request, tmp_path / "again")
    assert_scores(peft.PeftModel.from_pretrained(base, tmp_path / "again"), output)
    llm.export(tmp_path / "text")
    assert_scores(AutoModelForCausalLM.from_pretrained(tmp_path / "text"), scored(llm))


def test_the_outer_configuration_and_overrides_reach_the_text_model(tmp_path):
    def config(**options):
        return EngineArgs(tmp_path, **options).create_model_config().hf_config

    wrapped("gemma3", tmp_path)
    edit_config(tmp_path, eos_token_id=[1, 106], dtype="float16")
    assert config().eos_token_id == [1, 106] and "float16" in str(config().dtype)
    for overrides in {"sliding_window": 5}, {"text_config": {"sliding_window": 5}}:
        assert config(hf_overrides=overrides).sliding_window == 5
    text = json.loads((tmp_path / "config.json").read_text())["text_config"]
    del text["layer_types"]  # As it is published.
    edit_config(tmp_path, text_config=text, id2label={"0": "a", "1": "b", "2": "c"})
    assert config().num_labels == 3 and config().layer_types[1] == "full_attention"
    assert config(hf_overrides={"sliding_window_pattern": 3}).layer_types[1] == "sliding_attention"
    edit_config(tmp_path, quantization_config={"quant_method": "hqq"})
    with pytest.raises(ValueError, match="quantization_config"):
        config()


def test_a_registered_family_comes_before_the_built_in_wrapper(tmp_path, monkeypatch):
    wrapped("qwen2_vl", tmp_path)
    monkeypatch.setitem(registry._FAMILIES, "Qwen2VLForConditionalGeneration", registry.Mistral)
    args = EngineArgs(tmp_path, hf_overrides={"vision_config": None})
    assert args.create_model_config().hf_config.model_type == "mistral"


@pytest.mark.slow
def test_the_tokenizer_is_the_wrappers_also_in_an_export(tmp_path):
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    wrapped("smolvlm", folder := tmp_path / "model")
    for name in "tokenizer.json", "tokenizer_config.json":
        shutil.copy(hf_hub_download("HuggingFaceTB/SmolVLM-256M-Instruct", name), folder)
    text = "a\n\n1. b =   42"
    expected = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    llm = LLM(folder, **support.TIGHT)
    llm.export(tmp_path / "text")
    for each in llm, LLM(tmp_path / "text", **support.TIGHT):
        assert each.get_tokenizer().encode(text) == expected


def test_the_processors_template_serves_and_a_picture_needs_its_other_file(tmp_path):
    from transformers import AutoTokenizer

    wrapped("idefics3", tmp_path)
    AutoTokenizer.from_pretrained(support.GPT2).save_pretrained(tmp_path)
    template = {"chat_template": "{{ messages[0].content }}!"}
    (tmp_path / "chat_template.json").write_text(json.dumps(template))
    llm = LLM(tmp_path, dtype="float32", **support.TIGHT)
    [output] = llm.chat([{"role": "user", "content": "a"}], greedy(1), use_tqdm=False)
    assert output.prompt == "a!"
    with pytest.raises(ValueError, match=r"no pictures.*preprocessor_config"):
        llm.chat([{"role": "user", "content": [{"type": "image_url", "image_url": "a.png"}]}])
    with pytest.raises(ValueError, match=r"no pictures.*preprocessor_config"):
        llm.generate({"prompt": "a", "multi_modal_data": {"image": object()}})


@pytest.mark.slow
def test_a_wrappers_classifier_loads_and_is_exported(tmp_path):
    import torch
    from transformers import AutoConfig, AutoModelForSequenceClassification

    text, vision = copy.deepcopy(WRAPPED["qwen3_5"])
    config = AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision, num_labels=3)
    model = support.perturb(AutoModelForSequenceClassification.from_config(config).eval())
    model.save_pretrained(tmp_path / "base")
    expected = model(torch.tensor([PROMPT])).logits[0].softmax(0).detach()
    tiny_llm(tmp_path / "base").export(tmp_path / "text")
    for folder in "base", "text":
        [output] = tiny_llm(tmp_path / folder).classify([PROMPT], use_tqdm=False)
        assert output.outputs.probs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("model_type", ["qwen3_5", "gemma3"])
def test_pefts_class_for_the_stated_task_loads_an_exported_adapter(tmp_path, model_type):
    import peft

    base = wrapped(model_type, tmp_path / "base")
    model = random_adapter(base, tmp_path / "adapter", target_modules=["gate_proj", "down_proj"])
    with tiny_llm(tmp_path / "base", enable_lora=True) as llm:
        llm.export_lora(LoRARequest("a", 1, tmp_path / "adapter"), tmp_path / "again")
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "again")
    found, expected = (support.reference_logits(each, PROMPT) for each in (loaded, model))
    np.testing.assert_allclose(found, expected, atol=1e-3)


@pytest.mark.parametrize(
    "model_type",
    [n if n in ("qwen3_5", "gemma3") else support.slow_case(n) for n in WRAPPED],
)
def test_saves_and_exports_keep_the_towers_and_the_head_for_drafts(tmp_path, model_type):
    import torch
    from transformers import AutoModelForImageTextToText

    model = wrapped(model_type, tmp_path / "base")
    (tmp_path / "base/preprocessor_config.json").write_text('{"size": 9}')
    head = {"mtp.fc.weight": np.eye(3, dtype="f4")} if model_type.startswith("qwen3_5") else {}
    weights = tmp_path / "base/model.safetensors"
    save_file(load_file(weights) | head, weights, {"format": "pt"})
    tiny_llm(tmp_path / "base").save(tmp_path / "saved")
    shutil.rmtree(tmp_path / "base")
    llm = tiny_llm(tmp_path / "saved")
    (embedding := model.get_input_embeddings().weight).data *= 0.5
    llm.update_weights({"model.embed_tokens.weight": embedding.detach().numpy()})
    llm.save(tmp_path / "saved")  # This deletes the snapshot that the towers came from.
    llm.export(tmp_path / "exported")
    loaded = AutoModelForImageTextToText.from_pretrained(tmp_path / "exported")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    for part in "text_config", "vision_config":
        ours, theirs = (getattr(each.config, part) for each in (loaded, model))
        assert getattr(ours, "rope_parameters", None) == getattr(theirs, "rope_parameters", None)
    assert head.keys() <= load_file(tmp_path / "exported/model.safetensors").keys()
    assert (tmp_path / "exported/preprocessor_config.json").read_text() == '{"size": 9}'
