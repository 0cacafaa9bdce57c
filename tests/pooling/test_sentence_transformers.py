import json

import numpy as np
import pytest

from jaxllm import LLM

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = ["Berlin has 3.7 million people.", "", "Ein Vogel flog über 東京.", "so very long, " * 200]
CUT = {"tokenization_kwargs": {"truncate_prompt_tokens": -1}, "use_tqdm": False}
SIZES = {"dtype": "float32", "max_num_seqs": 8}


def embeddings(llm):
    return np.array([output.outputs.embedding for output in llm.embed(TEXTS, **CUT)])


@pytest.fixture(scope="module")
def minilm():
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(MINILM, device="cpu")


def test_embeddings_and_their_cosines(minilm):
    llm, expected = LLM(MINILM, **SIZES), minilm.encode(TEXTS)
    np.testing.assert_allclose(embeddings(llm), expected, atol=1e-5)
    scores = [output.outputs.score for output in llm.score(TEXTS[0], TEXTS, **CUT)]
    np.testing.assert_allclose(scores, expected @ expected[0], atol=1e-5)
    outputs = llm.embed([None, *TEXTS], on_error="skip", use_tqdm=False)
    assert "maximum context length is 256" in outputs[-1].error
    gap = np.full((1, 384), np.nan)
    rows = [output.outputs.embedding for output in outputs]
    np.testing.assert_allclose(rows, np.concatenate([gap, expected[:-1], gap]), atol=1e-5)


def test_a_cross_encoders_scores():
    from sentence_transformers import CrossEncoder

    llm, model, query = (
        LLM(RERANKER, **SIZES),
        CrossEncoder(RERANKER, device="cpu"),
        "How big is Berlin?",
    )
    for first, second in ([query] * 4, TEXTS), (TEXTS, [query] * 4):
        scores = [output.outputs.score for output in llm.score(first, second, **CUT)]
        np.testing.assert_allclose(
            scores, model.predict(list(zip(first, second, strict=True))), atol=1e-4
        )
    left = {"truncate_prompt_tokens": 16, "truncation_side": "left"}
    [cut] = llm.score(query, TEXTS[3], tokenization_kwargs=left, use_tqdm=False)
    assert llm.get_tokenizer().decode(cut.prompt_token_ids).startswith("[CLS] how big is berlin")
    good, bad = llm.score(query, [TEXTS[0], 7], on_error="skip", use_tqdm=False)
    assert good.outputs.score > 0 and "Pair at index 1" in bad.error


@pytest.fixture
def saved(minilm, tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Pooling

    model = SentenceTransformer(
        modules=[minilm[0], Pooling(384, "cls"), Dense(384, 20)], device="cpu"
    )
    model.save(str(tmp_path))
    return model


def test_a_saved_pipeline_with_a_dense_layer_and_no_normalisation(saved, tmp_path):
    np.testing.assert_allclose(embeddings(LLM(tmp_path, **SIZES)), saved.encode(TEXTS), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("1_Pooling/config.json", lambda c: c | {"pooling_mode": "max"}, "pooling_mode=.*max"),
        ("2_Dense/config.json", lambda c: c | {"activation_function": "a.ReLU"}, "ReLU"),
        ("modules.json", lambda c: [*c, {"type": "a.LSTM", "path": "3"}], "LSTM"),
        ("modules.json", lambda c: [c[0], c[1] | {"path": "../x"}], "outside the model"),
    ],
)
def test_a_pipeline_that_cannot_be_followed_is_refused(saved, tmp_path, name, change, cause):
    (tmp_path / name).write_text(json.dumps(change(json.loads((tmp_path / name).read_text()))))
    with pytest.raises(ValueError, match=cause):
        LLM(tmp_path, **SIZES)
