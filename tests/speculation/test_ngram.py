"""The look-up of n-grams, and how draft lengths follow what it is worth."""

import types

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxllm.engine.speculation.ngram import NgramProposer
from jaxllm.engine.speculation.proposer import Evidence, Guess, Proposer, Track
from jaxllm.scheduler.sequence import Sequence
from tests import support
from tests.speculation.support import assert_same, counters, plainly, proposing, speculating
from tests.support import assert_idle, greedy, random_prompts, run, tiny_llm


def sequence(prompt, output=(), **fields):
    ids = np.array(prompt, np.int32)
    return Sequence(prompt=ids, limit=99, queue_order=(0, 0, 0), output=[*output], **fields)


@given(
    st.lists(st.sampled_from([0, 1, 0xD800, 200_000]), min_size=2, max_size=14),
    st.integers(1, 3),
    st.integers(0, 14),
)
def test_it_continues_the_latest_of_the_longest_matches(tokens, shortest, more):
    matches = [
        (n, end)
        for n in range(shortest, shortest + more + 1)
        for end in range(n, len(tokens))
        if tokens[end - n : end] == tokens[-n:]
    ]
    expected = (tokens[max(matches)[1] :] * 4)[:4] if matches else []
    proposer, track = NgramProposer(range(shortest, shortest + more + 1)), Track()
    proposer.guess(sequence(tokens[:1]), track, 4)
    assert proposer.guess(sequence(tokens[:1], tokens[1:]), track, 4).tokens == expected


def test_it_draws_on_finished_samples_of_the_same_prompt_and_salt():
    proposer = NgramProposer(range(2, 5))
    proposer.finish([sequence([1, 2, 3], [4, 5, 6, 7])])
    assert proposer.guess(sequence([1, 2, 3], [4]), Track(), 9).tokens == [5, 6, 7]
    assert proposer.guess(sequence([0, 2, 3], [4]), Track(), 9).tokens == []
    assert proposer.guess(sequence([1, 2, 3], [4], cache_salt="s"), Track(), 9).tokens == []


@pytest.fixture(scope="module")
def llm(checkpoint):
    return tiny_llm(checkpoint("qwen2")[0], **speculating())


def test_a_repeated_request_is_drafted_from_its_first_answer(llm):
    prompts = random_prompts([20])
    expected = plainly(llm, prompts, greedy(60, logprobs=1))
    assert_same(run(llm, prompts, greedy(60, logprobs=1)), expected)
    before = counters(llm)
    assert_same(run(llm, prompts, greedy(60, logprobs=1)), expected)
    assert (counters(llm) - before)[2] > 40
    assert_idle(llm)


class Stubborn(Proposer):
    """Always guesses one token, with the same evidence."""

    def guess(self, seq, track, most):
        return Guess([Evidence("stubborn", 0.9)] * most, [299] * most)


@pytest.fixture
def large(llm, monkeypatch):
    """Gives the steps the costs of a model whose weights take as long to read as 8 tokens."""
    cost = types.SimpleNamespace(overhead=0.5, of=lambda tokens: 8 + tokens)
    monkeypatch.setattr(llm._core.loop.speculator, "_cost", cost)
    return llm


def drafted(llm, count, params):
    before = counters(llm)
    with proposing(llm, Stubborn()):
        run(llm, random_prompts([5] * count), params)
    return (counters(llm) - before)[1]


def test_drafts_shrink_to_nothing_while_they_are_wrong_and_return_once_they_are_right(large):
    wrong, right = greedy(100, logit_bias={299: -100}), greedy(100, logit_bias={299: 100})
    assert drafted(large, 1, wrong) > 0
    assert drafted(large, 1, wrong) == 0
    assert drafted(large, 1, right) > 50


def test_a_step_without_spare_capacity_has_no_drafts(large, monkeypatch):
    right = greedy(100, logit_bias={299: 100})
    assert drafted(large, 4, right) > 0
    monkeypatch.setattr(large._core.loop.speculator._cost, "of", lambda tokens: 0.1 + tokens)
    assert drafted(large, 4, right) == 0


def test_pairs_behind_one_context_are_scored_as_without_speculation(checkpoint):
    (folder, model), [context] = checkpoint("qwen2"), support.random_prompts([150])
    limits = {"max_model_len": 256, "max_num_seqs": 16, "max_num_batched_tokens": 384}
    llm = support.tiny_llm(folder, speculative_config={"method": "ngram"}, **limits)
    found = llm.loglikelihood([(context, [n]) for n in range(16)], use_tqdm=False)
    expected = support.reference_logprobs(model, context)[-1, :16]
    assert [each.logprob for each in found] == pytest.approx(expected, abs=3e-4)
