"""The sampler against a NumPy version that sorts."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from jaxllm import SamplingParams
from jaxllm.sampling import sampler
from jaxllm.sampling.sampler import sample
from jaxllm.sampling.settings import Mode, SamplingMetadata, modes_of, to_words
from jaxllm.sampling.threshold import by_histogram, by_integer_histogram
from pallas_kernels.cutoff.reference import TOLERANCE, CutoffCase
from tests.support import on_any_card

pytestmark = pytest.mark.optimised  # The draws take far longer than compiling.

HERE_AND_ON_A_CARD = pytest.mark.parametrize("device", ["cpu", on_any_card("gpu")])


def exact_distribution(logits, params):
    p = np.exp((logits.astype(np.float64) - logits.max()) / params.temperature)
    p[p < params.min_p] = 0
    if 0 < params.top_k < len(p):
        p[logits < np.sort(logits)[-params.top_k]] = 0
    if params.top_p < 1:
        order = np.argsort(-logits)
        crossing = np.searchsorted(np.cumsum(p[order]), params.top_p * p.sum())
        p[logits < logits[order[crossing]]] = 0
    return p / p.sum()


@functools.partial(jax.jit, static_argnums=3)
def _draw(logits, words, positions, mode):
    logits = jnp.broadcast_to(logits, (len(words), logits.shape[-1]))
    return sample(logits, SamplingMetadata.from_words(words), positions, mode)[0]


def draw(logits, words, positions, mode=None):
    words = np.array(words, np.int32)
    return np.asarray(
        _draw(logits, words, positions, modes_of(words)[-1] if mode is None else mode)
    )


def assert_frequencies(tokens, p):
    counts, expected = np.bincount(tokens, minlength=len(p)), p * len(tokens)
    assert not counts[p == 0].any()
    assert counts[expected > 20].all()
    groups = np.where(expected > 5, np.arange(len(p)), np.argmax(p))
    counts, expected = (np.bincount(groups, x)[np.unique(groups)] for x in (counts, expected))
    assert len(counts) == 1 or stats.chisquare(counts, expected).pvalue > 1e-4


@HERE_AND_ON_A_CARD
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.5},
        {"temperature": 3.0},
        {"top_k": 7},
        {"top_k": 1},
        {"top_k": 10**12},
        {"top_p": 0.8, "temperature": 1.3},
        {"top_p": 1e-60},
        {"min_p": 0.1, "temperature": 1.5},
        {"min_p": 1.0},
        {"temperature": 2.0, "top_k": 30, "top_p": 0.7, "min_p": 0.15},
    ],
    ids=str,
)
def test_frequencies_match_the_exact_filtered_distribution(options, device):
    logits = np.random.default_rng(0).normal(-3, 2, 203).astype(np.float32)
    logits[[5, 150]] = np.sort(logits)[-7]  # A tie on the edge of top_k=7.
    logits[17:40] = -np.inf
    params, n = SamplingParams(**options), 20000
    words = [to_words(params, seed, 0, 203) for seed in range(100)] * 10
    with jax.default_device(jax.devices(device)[0]):  # A card's histograms take 640 KiB a row.
        tokens = [draw(logits, words, part) for part in np.split(np.arange(n) // 100, n // 1000)]
    assert_frequencies(np.concatenate(tokens), exact_distribution(logits, params))


@HERE_AND_ON_A_CARD
def test_a_real_vocabulary_with_settings_that_differ_by_row(device):
    logits = np.random.default_rng(1).normal(0, 3, (16, 50257)).astype(np.float32)
    logits[0, -1] = 40
    options = [{"temperature": 0}, {"top_k": 3}, {"top_p": 0.3}, {"top_k": 900, "top_p": 0.2}] * 4
    words = [to_words(SamplingParams(**o), 1, i, 50257) for i, o in enumerate(options)]
    with jax.default_device(jax.devices(device)[0]):
        tokens = np.array([draw(logits, words, np.full(16, i)) for i in range(30)])
    for row, option in enumerate(options):
        if "temperature" in option:
            assert (tokens[:, row] == logits[row].argmax()).all()
        else:
            assert exact_distribution(logits[row], SamplingParams(**option))[tokens[:, row]].all()


def test_greedy_takes_the_first_of_equal_logits():
    logits = np.zeros((2, 203), np.float32)
    logits[0, [77, 78, 200]] = logits[1, [202]] = 1
    words = [to_words(SamplingParams(temperature=0), 0, 0, 203)] * 2
    for mode in Mode:
        assert draw(logits, words, np.zeros(2, int), mode).tolist() == [77, 202]


def test_a_row_draws_the_same_token_in_every_program_that_serves_it():
    logits = np.random.default_rng(2).normal(size=203).astype(np.float32)
    words = [to_words(SamplingParams(min_p=0.05), seed, 0, 203) for seed in range(200)]
    first, *others = (draw(logits, words, np.arange(200), mode).tolist() for mode in list(Mode)[1:])
    assert others == [first, first]


def test_every_seed_and_index_has_its_own_key():
    seeds = [-2, 0, 1, 2, 2**32, 2**64, 2**80]
    assert len({to_words(SamplingParams(), s, i, 9)[:2] for s in seeds for i in range(4)}) == 28


@pytest.mark.parametrize("threshold", [by_histogram, by_integer_histogram])
@settings(max_examples=200)
@given(
    st.lists(st.floats(width=32, allow_nan=False, allow_subnormal=False), min_size=12, max_size=12),
    st.integers(1, 12),
)
def test_the_threshold_is_the_kth_largest_to_the_bit(threshold, values, k):
    logits = np.array([values], np.float32)
    found = jax.jit(threshold)(logits, np.ones_like(logits), np.array([k], np.float32))
    assert np.asarray(logits >= found).tolist() == (logits >= np.sort(logits[0])[-k]).tolist()


@pytest.mark.parametrize("vocab", [5, 1000, 151936])
def test_a_cards_search_for_top_k_and_top_p_matches_a_sort(vocab, monkeypatch):
    monkeypatch.setattr(sampler, "threshold", by_integer_histogram)

    def lowest_kept(logits, floor, peak, sharpness, top_k, top_p):
        filters = types.SimpleNamespace(min_p=0, top_k=top_k, top_p=top_p)
        logits = jax.numpy.where(logits >= floor[:, None], logits, -np.inf)
        found = sampler._lowest_kept(logits, peak, sharpness, filters, max(Mode), None)
        return jax.numpy.maximum(found, floor)

    assert CutoffCase.random(30, vocab).error(lowest_kept) < TOLERANCE
