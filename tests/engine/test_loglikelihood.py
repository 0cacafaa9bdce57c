import math

import numpy as np
import pytest

from tests.support import (
    COUNT,
    COUNT_IDS,
    COUNT_TEXT,
    greedy,
    random_prompts,
    reference_logprobs,
    run,
    token_ids,
)


def scored(llm, pairs, **options):
    return llm.loglikelihood(pairs, use_tqdm=False, **options)


def test_against_transformers(paired):
    llm, model = paired
    contexts, endings = random_prompts([1, 40, 17, 64, 1]), random_prompts([1, 30, 2, 65, 90], 1)
    endings[2] = token_ids(run(llm, contexts[2], greedy(3)))[0]
    outputs = scored(llm, zip(contexts, endings, strict=True))
    for context, ending, output in zip(contexts, endings, outputs, strict=True):
        rows = reference_logprobs(model, context + ending)[len(context) - 1 : -1]
        expected = rows[np.arange(len(ending)), ending]
        assert output.token_logprobs == pytest.approx(expected, abs=2e-4)
        assert output.logprob == pytest.approx(expected.sum(), abs=2e-3)
    assert [output.is_greedy for output in outputs] == [False, False, True, False, False]


def test_a_context_is_computed_once_and_never_projected(paired, monkeypatch):
    llm, [context], rows = paired[0], random_prompts([70], seed=77), []
    programs = llm._core.model_runner._programs
    project = programs.logits
    monkeypatch.setattr(programs, "logits", lambda n, *rest: rows.append(n) or project(n, *rest))
    outputs = scored(llm, [(context, [token]) for token in range(4)])
    assert [output.num_cached_tokens for output in outputs] == [0, 70, 70, 70]
    assert len(rows) == 1 and rows[0] <= 4


def test_texts(llm):
    whole, spaced, alone = scored(llm, [(COUNT, COUNT_TEXT), (COUNT + " ", "four"), ("", "Hi")])
    assert (whole.token_ids, whole.is_greedy) == (COUNT_IDS, True)
    assert spaced.token_ids == COUNT_IDS[:1]
    assert spaced.logprob == pytest.approx(whole.token_logprobs[0], abs=1e-4)
    assert alone.prompt_token_ids == [50256]


def test_truncation_cuts_the_context(tiny):
    cut = {"truncate_prompt_tokens": -1}
    [output] = scored(tiny, [(list(range(300)), [1, 2])], tokenization_kwargs=cut)
    assert (output.prompt_token_ids, output.token_ids) == (list(range(45, 300)), [1, 2])
    with pytest.raises(ValueError, match="no room for a context"):
        scored(tiny, [([1], [2] * 257)], tokenization_kwargs=cut)


@pytest.mark.parametrize(
    ("pair", "cause"),
    [
        *[(([1], []), "continuation needs"), (([], [1]), "context needs"), ("ab", "pairs")],
        *[(([1], [512]), "outside the vocabulary"), (([1] * 257, [1]), "258 tokens")],
        *[(("a", "b"), "needs a tokenizer"), ((1, 2), "not int")],
    ],
)
def test_a_bad_pair_is_named_or_skipped(tiny, pair, cause):
    with pytest.raises((ValueError, TypeError), match=f"index 1: .*{cause}"):
        scored(tiny, [([1], [2]), pair])
    good, bad = scored(tiny, [([1], [2]), pair], on_error="skip")
    assert good.logprob < 0 and math.isnan(bad.logprob) and cause in bad.error
