"""The top-k and top-p kernel against a sort in NumPy: interpreted here, and compiled on a card."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pallas_kernels.cutoff.reference import TOLERANCE, CutoffCase
from pallas_kernels.cutoff.triton import TritonCutoff

SMALL = jax.jit(TritonCutoff(lanes=8, lines=2, interpret=True))


@pytest.mark.parametrize("vocab", [5, 1000, 9001])
def test_matches_a_sort(vocab):
    kernel = TritonCutoff(lanes=128, lines=2, interpret=True)
    assert CutoffCase.random(24, vocab).error(kernel) < TOLERANCE


@pytest.mark.gpu
@pytest.mark.triton
@pytest.mark.parametrize("vocab", [5, 50257, 151936])
def test_matches_a_sort_on_a_card(vocab):
    assert CutoffCase.random(300, vocab).error(TritonCutoff()) < TOLERANCE


def test_the_reference_notices_one_token_too_many():
    def generous(logits, floor, peak, sharpness, top_k, top_p):
        return SMALL(logits, floor, peak, sharpness, top_k + (top_k > 0), top_p)

    assert CutoffCase.random(24, 100).error(generous) > TOLERANCE


def kth_largest(logits, k):
    one = np.ones(1, np.float32)
    return SMALL(logits[None], -np.inf * one, logits.max() * one, one, np.array([k]), one)[0]


finite = st.floats(width=32, allow_nan=False, allow_infinity=False, allow_subnormal=False)


@settings(max_examples=200)
@given(st.lists(finite, min_size=40, max_size=40), st.integers(1, 40))
def test_finds_the_kth_largest_to_the_bit(values, k):
    logits = np.array(values, np.float32)
    assert kth_largest(logits, k) == np.sort(logits)[-k]


@pytest.mark.parametrize("allowed", [1, 2, 9])
def test_a_top_k_above_what_a_mask_allows_drops_nothing_more(allowed):
    logits = np.full(40, -np.inf, np.float32)
    logits[3 : 3 + allowed] = -30 * np.arange(allowed)
    assert kth_largest(logits, 10) <= logits[2 + allowed]


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_ends_on_logits_that_are_not_finite(value):
    logits = np.arange(40, dtype=np.float32)
    logits[:20] = value
    assert kth_largest(logits, 3) in (37, -np.inf)
    assert kth_largest(np.full(40, value, np.float32), 3) == -np.inf
