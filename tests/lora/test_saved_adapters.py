"""What PEFT saves beside an adapter's factors."""

import dataclasses
import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxllm.lora import adapter
from jaxllm.lora.request import LoRARequest
from tests.lora.support import assert_scores, random_adapter
from tests.support import greedy, random_checkpoint, run, slow_case, tiny_llm

IDS = [5, 6, 7]


def outputs_of(model):
    import torch

    with torch.no_grad():
        return model(torch.tensor([IDS]))


@pytest.mark.parametrize("quantization", [None, slow_case("int8")])
def test_copies_of_the_embeddings_pass_only_if_unchanged(adapted, tmp_path, quantization):
    llm, base = adapted
    model = random_adapter(base)
    model.save_pretrained(tmp_path, save_embedding_layers=True)
    request = LoRARequest("a", 1, tmp_path, load_inplace=True)
    if quantization:
        llm = tiny_llm(llm.model_config.model, enable_lora=True, quantization=quantization)
    [output] = run(llm, IDS, greedy(3, logprobs=1), lora_request=request)
    assert_scores(model, output, 0.5 if quantization else 3e-4)
    tensors = load_file(path := tmp_path / "adapter_model.safetensors")
    tensors["base_model.model.model.embed_tokens.weight"][9, 9] += 0.05
    save_file(tensors, path)
    with pytest.raises(ValueError, match="change an embedding"):
        llm.llm_engine.add_lora(request)


def test_all_linear_on_a_bare_bert_includes_its_pooler(tmp_path):
    model = random_adapter(random_checkpoint("bert", tmp_path / "base", ""), tmp_path / "lora")
    llm = tiny_llm(tmp_path / "base", enable_lora=True, max_num_batched_tokens=128)
    [output] = llm.embed(IDS, lora_request=LoRARequest("a", 1, tmp_path / "lora"), use_tqdm=False)
    state = outputs_of(model).last_hidden_state[0, 0].numpy()
    np.testing.assert_allclose(output.outputs.embedding, state / np.linalg.norm(state), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "head"),
    [("qwen2", "ForCausalLM"), ("bert", "ForSequenceClassification"), slow_case("bert", "")],
)
def test_an_adapters_own_head_serves_with_any_number_of_labels(tmp_path, name, head):
    from transformers import AutoModelForSequenceClassification

    random_checkpoint(name, base := tmp_path / "base", head)
    llm = tiny_llm(base, enable_lora=True, convert="classify", max_num_batched_tokens=128)
    for labels in 1, 3:
        fresh = AutoModelForSequenceClassification.from_pretrained(
            base, num_labels=labels, ignore_mismatched_sizes=True
        )
        model = random_adapter(fresh, tmp_path / str(labels), task_type="SEQ_CLS")
        request, logits = (
            LoRARequest("a", labels, tmp_path / str(labels)),
            outputs_of(model).logits[0],
        )
        [output] = llm.classify(IDS, lora_request=request, use_tqdm=False)
        expected = logits.sigmoid() if labels == 1 else logits.softmax(0)
        np.testing.assert_allclose(output.outputs.probs, expected, atol=1e-5)
    if "Classification" not in head:
        with pytest.raises(ValueError, match=r"no tensor \w+\.weight. Pass a lora_request"):
            llm.classify(IDS, use_tqdm=False)


def test_an_adapter_from_arrays_is_exported_with_its_model_and_task(adapted, tmp_path):
    import peft

    llm, base = adapted
    model = random_adapter(base)
    tensors, config = peft.get_peft_model_state_dict(model), {"r": 8, "lora_alpha": 12}
    llm.export_lora(LoRARequest("a", 1, lora_tensors=tensors, peft_config=config), tmp_path)
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path)
    np.testing.assert_allclose(outputs_of(loaded).logits, outputs_of(model).logits, atol=1e-4)


def test_every_key_of_peft_is_known_and_a_new_one_is_refused(adapted, tmp_path):
    import peft

    for field in dataclasses.fields(peft.LoraConfig):
        assert field.name in adapter._UNDERSTOOD or adapter._VARIANTS.fullmatch(field.name)
    random_adapter(adapted[1], tmp_path)
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"next_years_scale": 2}))
    with pytest.raises(ValueError, match="next_years_scale=2 is not supported"):
        adapted[0].llm_engine.add_lora(LoRARequest("a", 1, tmp_path))
    path.write_text(json.dumps(json.loads(path.read_text()) | {"next_years_scale": None}))
    assert adapted[0].llm_engine.add_lora(LoRARequest("a", 1, tmp_path))
