"""What sentence-transformers saves beside the weights is applied, or refused."""

import json
import shutil

import numpy as np
import pytest

from jaxllm import LLM
from jaxllm.models.loader.pooling import Pipeline
from jaxllm.models.loader.source import Source
from tests.support import GPT2, random_checkpoint

TEXTS = ["Berlin has 3.7 million people.", "Mars", "so very long, " * 40]
PAIRS = [("How big?", text) for text in TEXTS]
CUT = {"tokenization_kwargs": {"truncate_prompt_tokens": -1}, "use_tqdm": False}
SIZES = {"dtype": "float32", "max_num_seqs": 8, "max_num_batched_tokens": 64}
TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}\n{% endfor %}<|endoftext|>"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def backbone(folder, name="qwen2", head="", labels=1, **tokenizer_options):
    from transformers import AutoTokenizer

    options = {"model_max_length": 48, **tokenizer_options}
    if name == "bert":
        tokenizer = AutoTokenizer.from_pretrained(MINILM, **options)
    else:
        tokenizer = AutoTokenizer.from_pretrained(GPT2, pad_token="!", **options)
    sizes = {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id}
    random_checkpoint(name, folder / "base", head, num_labels=labels, **sizes)
    tokenizer.save_pretrained(folder / "base")
    return str(folder / "base")


def embedder(folder, base, mode="lasttoken", **options):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer

    first = Transformer(base)
    modules = [first, Pooling(first.get_embedding_dimension(), mode), Normalize()]
    SentenceTransformer(modules=modules, device="cpu", **options).save(str(folder / "saved"))
    return folder / "saved"


def change(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def assert_embeds_alike(folder):
    from sentence_transformers import SentenceTransformer

    found = [output.outputs.embedding for output in LLM(folder, **SIZES).embed(TEXTS, **CUT)]
    expected = SentenceTransformer(str(folder), device="cpu").encode(TEXTS)
    np.testing.assert_allclose(found, expected, atol=2e-5)


def assert_scores_alike(folder):
    from sentence_transformers import CrossEncoder

    found = [o.outputs.score for o in LLM(folder, **SIZES).score("How big?", TEXTS, **CUT)]
    expected = CrossEncoder(str(folder), device="cpu").predict(PAIRS)
    np.testing.assert_allclose(found, expected, atol=2e-5)


def test_the_chat_template_the_default_prompt_and_truncate_dim(tmp_path, caplog):
    options = {"prompts": {"q": "Find it."}, "default_prompt_name": "q", "truncate_dim": 8}
    assert_embeds_alike(embedder(tmp_path, backbone(tmp_path, chat_template=TEMPLATE), **options))
    assert not [record for record in caplog.records if record.name.startswith("jaxllm")]


def test_arguments_of_the_tokenizer(tmp_path):
    folder = embedder(tmp_path, backbone(tmp_path))
    change(folder / "sentence_bert_config.json", tokenizer_args={"add_eos_token": True})
    assert_embeds_alike(folder)
    change(
        folder / "sentence_bert_config.json",
        processing_kwargs={"text": {"add_special_tokens": False, "max_length": 9}},
    )
    assert_embeds_alike(folder)


def test_a_reranker_with_a_chat_template(tmp_path):
    from sentence_transformers import CrossEncoder

    base = backbone(tmp_path, head="ForSequenceClassification", chat_template=TEMPLATE)
    CrossEncoder(base, device="cpu").save(str(tmp_path / "saved"))
    assert_scores_alike(tmp_path / "saved")
    only_users = TEMPLATE.replace("in messages", "in messages if m.role == 'user'")
    (tmp_path / "saved/chat_template.jinja").write_text(only_users)
    with pytest.raises(ValueError, match="drops the messages of query and document"):
        LLM(tmp_path / "saved", **SIZES).score("Why is Mars red?", "It has rust.")


def test_a_cross_encoder_of_pooling_and_dense_whose_tokenizer_has_no_token_types(tmp_path):
    from sentence_transformers import CrossEncoder
    from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Transformer

    base = backbone(tmp_path, "bert", model_input_names=["input_ids", "attention_mask"])
    modules = [Transformer(base), Pooling(64, "mean"), Dense(64, 1, module_output_name="scores")]
    CrossEncoder(modules=modules, device="cpu").save(str(tmp_path / "saved"))
    assert_scores_alike(tmp_path / "saved")


@pytest.fixture(scope="module")
def _plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    return embedder(folder, backbone(folder, "bert"), "mean")


@pytest.mark.parametrize(
    ("mode", "include_prompt", "similarity"),
    [("mean", True, "dot"), ("mean", False, "euclidean"), ("cls", False, "manhattan")],
)
def test_prompts_their_pooling_and_the_similarity(
    _plain, tmp_path, mode, include_prompt, similarity
):
    from sentence_transformers import SentenceTransformer

    folder = shutil.copytree(_plain, tmp_path / "copy")
    modules = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps(modules[:2]))  # Vectors keep their length.
    change(folder / "1_Pooling/config.json", pooling_mode=mode, include_prompt=include_prompt)
    prompts = {"query": "search for this: ", "document": "passage: "}
    general = {"default_prompt_name": "query", "similarity_fn_name": similarity}
    change(folder / "config_sentence_transformers.json", prompts=prompts, **general)
    llm, model = LLM(folder, **SIZES), SentenceTransformer(str(folder), device="cpu")
    queries, documents = model.encode(TEXTS), model.encode(TEXTS, prompt_name="document")
    marked = [f"passage: {text}" for text in TEXTS]  # A saved prompt replaces the default one.
    found = [output.outputs.embedding for output in llm.embed(TEXTS + marked, **CUT)]
    np.testing.assert_allclose(found, [*queries, *documents], atol=2e-5)
    scores = [output.outputs.score for output in llm.score(TEXTS[0], marked, **CUT)]
    np.testing.assert_allclose(scores, model.similarity(queries[:1], documents)[0], rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("1_Pooling/config.json", {"next_years_key": False}),
        ("config_sentence_transformers.json", {"next_years_key": 1}),
        ("sentence_bert_config.json", {"query_length": 4}),
        ("sentence_bert_config.json", {"config_args": {"layer_norm_eps": 1}}),
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {"stride": 1}}}),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}),
    ],
)
def test_a_setting_that_is_not_applied_is_refused(_plain, tmp_path, name, fields):
    shutil.copytree(
        _plain, folder := tmp_path / "copy", ignore=shutil.ignore_patterns("*.safetensors")
    )
    change(folder / name, **fields)
    with pytest.raises(ValueError, match=next(iter(fields))):
        Pipeline.read(Source(str(folder)))
