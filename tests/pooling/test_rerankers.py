"""Decoders that rerank by the logits of a few tokens, against transformers."""

import numpy as np
import pytest
from scipy.special import expit, softmax

from jaxllm import LLM
from jaxllm.lora.request import LoRARequest
from tests.lora.support import random_adapter
from tests.support import GPT2, greedy, perturb, random_checkpoint, reference_logits, run

QUERY, DOCUMENTS = "How big is {{ Berlin }}?", ["It has 3.7 million people.", "", "long, " * 30]
TEMPLATE = (
    "{% for m in messages if m.role == 'query' %}Q: {{ m.content }}{% endfor %}"
    "{% for m in messages if m.role == 'document' %} D: {{ m.content }}{% endfor %} Relevant?"
)
QWEN = {
    "architectures": ["Qwen3ForSequenceClassification"],
    "classifier_from_token": ["no", "yes"],
    "is_original_qwen3_reranker": True,
}
SIZES = {"dtype": "float32", "max_num_seqs": 4, "max_num_batched_tokens": 16, "max_model_len": 128}


def decoder(folder, name="qwen3", **changes):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(GPT2, pad_token="!")
    tokenizer.save_pretrained(folder)
    return str(folder), random_checkpoint(name, folder, vocab_size=50257, **changes), tokenizer


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder, model, tokenizer = decoder(tmp_path_factory.mktemp("qwen"), tie_word_embeddings=True)
    with LLM(folder, runner="pooling", hf_overrides=QWEN, **SIZES) as llm:
        yield llm, folder, model, tokenizer


def logits(model, tokenizer, form="Q: {} D: {} Relevant?"):
    """Returns the logits [documents, 2] of "no" and "yes"."""
    prompts = (tokenizer.encode(form.format(QUERY, each)) for each in DOCUMENTS)
    last = np.array([reference_logits(model, prompt)[-1] for prompt in prompts])
    return last[:, tokenizer.convert_tokens_to_ids(["no", "yes"])]


def assert_scores(llm, expected, **options):
    outputs = llm.score(QUERY, DOCUMENTS, use_tqdm=False, **options)
    np.testing.assert_allclose([each.outputs.score for each in outputs], expected, atol=2e-5)


def test_the_share_of_yes_with_and_without_a_template(qwen, tmp_path):
    llm, _, model, tokenizer = qwen
    expected = softmax(logits(model, tokenizer), axis=1)[:, 1]
    assert_scores(llm, expected, chat_template=TEMPLATE)
    (path := tmp_path / "template.jinja").write_text(TEMPLATE, encoding="utf-8-sig")
    assert_scores(llm, expected, chat_template=path)
    assert_scores(llm, softmax(logits(model, tokenizer, "{}{}"), axis=1)[:, 1])


def test_a_cut_pair_keeps_the_templates_ending(qwen):
    llm, *_, tokenizer = qwen
    cut = {"tokenization_kwargs": {"truncate_prompt_tokens": 20}, "chat_template": TEMPLATE}
    [output] = llm.score(QUERY, DOCUMENTS[2], use_tqdm=False, **cut)
    assert len(output.prompt_token_ids) == 20
    assert tokenizer.decode(output.prompt_token_ids).endswith(" Relevant?")


@pytest.mark.parametrize(
    ("template", "problem"),
    [
        ("{{ messages[0].content }}", "drops"),
        ("{% if %}", "failed"),
        ("a.jinja", "file"),
        (3, "be"),
    ],
)
def test_a_bad_template_is_named(qwen, template, problem):
    with pytest.raises(ValueError, match=f"chat.template.*{problem}"):
        qwen[0].score(QUERY, DOCUMENTS, chat_template=template, on_error="skip")


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"classifier_from_token": ["no", "yes indeed"]}, "yes indeed"),
        ({"classifier_from_token": ["yes"]}, "no and yes"),
        ({"classifier_from_token": "yes"}, "list of tokens"),
        ({"classifier_from_token": None}, "list of tokens"),
        ({"is_original_qwen3_reranker": False}, "method"),
        ({"architectures": ["Qwen3ForTokenClassification"]}, "whole sequences"),
    ],
)
def test_a_bad_recipe_is_named(qwen, changes, named):
    with pytest.raises(ValueError, match=named):
        LLM(qwen[1], hf_overrides=QWEN | changes, **SIZES)


@pytest.mark.slow
def test_it_is_saved_and_exported_as_a_classifier(qwen, tmp_path):
    import torch
    from transformers import AutoModelForSequenceClassification

    llm, _, model, tokenizer = qwen
    expected = softmax(logits(model, tokenizer, "{}{}"), axis=1)[:, 1]
    llm.save(tmp_path / "saved")
    assert_scores(LLM(tmp_path / "saved", **SIZES), expected)
    llm.export(tmp_path / "exported")
    exported = AutoModelForSequenceClassification.from_pretrained(tmp_path / "exported")
    found = exported(torch.tensor([tokenizer.encode(QUERY + DOCUMENTS[0])])).logits.item()
    assert expit(found) == pytest.approx(expected[0], abs=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("tied", [False, True])
def test_updates_reach_the_classifier_and_a_save_keeps_it(tmp_path, tied):
    folder, model, tokenizer = decoder(tmp_path / "base", tie_word_embeddings=tied)
    llm = LLM(folder, hf_overrides=QWEN, **SIZES)
    llm.update_weights(dict(perturb(model).named_parameters()))
    expected = softmax(logits(model, tokenizer), axis=1)[:, 1]
    assert_scores(llm, expected, chat_template=TEMPLATE)
    no, yes = model.lm_head.weight[tokenizer.convert_tokens_to_ids(["no", "yes"])]
    llm.update_weights({"score.weight": (no - yes)[None]})
    llm.save(tmp_path / "saved")
    again = LLM(tmp_path / "saved", hf_overrides=QWEN, **SIZES)
    assert_scores(again, 1 - expected, chat_template=TEMPLATE)


@pytest.mark.slow
def test_each_tokens_logit_from_a_saved_model_with_its_own_scaled_head_and_an_adapter(tmp_path):
    folder, base, tokenizer = decoder(tmp_path / "base", "granite")
    with LLM(folder, **SIZES) as plain:
        with pytest.raises(ValueError, match="classifier_from_token"):
            plain.score(QUERY, DOCUMENTS, chat_template=TEMPLATE)
        plain.save(tmp_path / "saved")
    model = random_adapter(base, tmp_path / "adapter")
    recipe = {"classifier_from_token": ["yes"], "method": "no_post_processing"}
    llm = LLM(tmp_path / "saved", hf_overrides=recipe, enable_lora=True, **SIZES)
    options = {"chat_template": TEMPLATE, "lora_request": LoRARequest("a", 1, tmp_path / "adapter")}
    assert_scores(llm, expit(logits(model, tokenizer)[:, 1]), **options)


@pytest.mark.slow
def test_a_reranker_that_sentence_transformers_saved(tmp_path):
    from sentence_transformers import CrossEncoder

    folder, _, tokenizer = decoder(tmp_path / "base")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    CrossEncoder(folder, device="cpu").save(saved := str(tmp_path / "saved"))
    pairs = [(QUERY, each) for each in DOCUMENTS]
    expected = CrossEncoder(saved, device="cpu").predict(pairs)
    llm = LLM(saved, runner="pooling", **SIZES)
    assert_scores(llm, expected)
    assert_scores(LLM(saved, hf_overrides=QWEN, **SIZES), expected)
    llm.export(again := str(tmp_path / "again"))
    assert_scores(LLM(again, runner="pooling", **SIZES), expected)
    found = CrossEncoder(again, device="cpu").predict(pairs, batch_size=1)
    np.testing.assert_allclose(found, expected, atol=2e-5)
    llm = LLM(saved, **SIZES)
    assert run(llm, QUERY, greedy(1))[0].outputs[0].token_ids
    with pytest.raises(ValueError, match="runner must be 'pooling'"):
        llm.score(QUERY, DOCUMENTS)
