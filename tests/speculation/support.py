"""Proposers of a chosen quality, and comparisons of an engine with and without drafts."""

import contextlib
import random
from unittest import mock

import numpy as np
import pytest

from jaxllm.engine.speculation.proposer import Evidence, Guess, Proposer
from tests.support import assert_idle, run

NGRAM = {"method": "ngram", "num_speculative_tokens": 5}


def speculating(config=NGRAM, **options):
    return {"speculative_config": config, "disable_log_stats": False, **options}


def counters(llm):
    """Returns the drafts, their tokens, the accepted ones, and those by position."""
    found = {m.name: m for m in llm.get_metrics()}
    names = "drafts", "draft_tokens", "accepted_tokens"
    per_position = found["vllm:spec_decode_num_accepted_tokens_per_pos"].values
    return np.array([*(found[f"vllm:spec_decode_num_{n}"].value for n in names), *per_position])


class Oracle(Proposer):
    """Knows the outputs, drafts each token rightly with some chance, and always seems sure."""

    def __init__(self, outputs, chance, seed=0):
        self._known = {
            (tuple(output.prompt_token_ids), sample.index): list(sample.token_ids)
            for output in outputs
            for sample in output.outputs
        }
        self._chance, self._rng = chance, random.Random(seed)

    def guess(self, seq, track, most):
        rng, known = self._rng, self._known[tuple(seq.prompt.tolist()), seq.index]
        right = [*known[len(seq.output) :], *[7] * most][: rng.randint(1, most)]
        tokens = [t if rng.random() < self._chance else rng.randrange(300) for t in right]
        return Guess([Evidence(str(rng.random()), 1.0) for _ in tokens], tokens)


@contextlib.contextmanager
def proposing(llm, proposer):
    """Gives an engine another proposer, or with None turns its speculation off."""
    speculator = llm._core.loop.speculator
    llm.reset_prefix_cache()
    off = mock.patch.object(speculator, "_could_pay", lambda *_: False)
    with off if proposer is None else mock.patch.object(speculator, "proposer", proposer):
        yield


def plainly(llm, prompts, params, **options):
    with proposing(llm, None):
        outputs = run(llm, prompts, params, **options)
    llm.reset_prefix_cache()
    return outputs


def assert_same(found, expected, tolerance=2e-4):
    for output, its in zip(found, expected, strict=True):
        for own, other in zip(output.outputs, its.outputs, strict=True):
            for name in "token_ids", "text", "finish_reason", "stop_reason", "force_closed":
                assert getattr(own, name) == getattr(other, name)
            for position, theirs in zip(own.logprobs or (), other.logprobs or (), strict=True):
                scores = ({t: s.logprob for t, s in each.items()} for each in (position, theirs))
                assert next(scores) == pytest.approx(next(scores), abs=tolerance, rel=0)
            for layer, states in (other.hidden_states or {}).items():
                np.testing.assert_allclose(own.hidden_states[layer], states, atol=10 * tolerance)


def assert_any_draft_gives_plain_outputs(llm, prompts, params, tolerance=2e-4, **options):
    expected = plainly(llm, prompts, params, **options)
    for chance in 1, 0.6, 0:
        before = counters(llm)
        with proposing(llm, Oracle(expected, chance)):
            assert_same(run(llm, prompts, params, **options), expected, tolerance)
            assert_idle(llm)
        drafts, tokens, accepted, *by_position = counters(llm) - before
        assert tokens >= drafts > 0 and sum(by_position) == accepted <= tokens
        assert accepted or chance == 0
    return expected
