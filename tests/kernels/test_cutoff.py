"""The top-k and top-p kernel against a sort in NumPy: interpreted here, and compiled on a card."""

import dataclasses
import functools
import os
import re
import subprocess
import sys

import jax
import numpy as np
import pytest

from pallas_kernels.cutoff.mosaic import MosaicCutoff
from pallas_kernels.cutoff.reference import TOLERANCE, CutoffCase
from tests.simulator.counters import counts
from tests.support import SIMULATED, needs_mosaic, this_card

pytestmark = needs_mosaic


@functools.cache
def kernel_for(where, depth=6):
    if where == "card":
        return MosaicCutoff(this_card().capability, depth=depth)
    return MosaicCutoff(interpret=True, depth=depth)


@pytest.fixture(params=["interpreter", pytest.param("card", marks=pytest.mark.gpu)])
def short_lists(request):
    """With such lists, even a short row needs every path of the kernel."""
    return kernel_for(request.param, depth=1)


def case_of(logits, top_k=0, top_p=1, floor=-np.inf):
    def each(value, dtype=np.float32):
        return np.full(len(logits), value, dtype)

    logits = np.array(logits, np.float32)
    return CutoffCase(logits, each(floor), each(1), each(top_k, np.int32), each(top_p))


def cutoffs(kernel, case):
    peak = np.where(np.isnan(case.logits), np.inf, case.logits).max(axis=1)  # As the sampler's.
    settings = case.floor, peak, case.sharpness, case.top_k, case.top_p
    return np.asarray(jax.jit(kernel)(case.logits, *settings))


@pytest.mark.parametrize(("vocab", "depth"), [(5, 6), (9001, 2)])
def test_matches_a_sort(vocab, depth, races):
    assert CutoffCase.random(10, vocab).error(kernel_for("interpreter", depth)) < TOLERANCE
    assert races == [False]


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "vocab"), [(30, 5), (64, 1001), (61, 50257), (30, 151936)])
def test_matches_a_sort_on_a_card(rows, vocab):
    assert CutoffCase.random(rows, vocab).error(kernel_for("card")) < TOLERANCE


def test_the_reference_notices_one_token_too_many():
    def kth(extra, logits, *_):
        return jax.numpy.sort(logits)[:, -3 - extra]

    case = case_of(np.arange(20).reshape(2, 10), top_k=3)
    assert case.error(functools.partial(kth, 0)) == 0 < case.error(functools.partial(kth, 1))


def test_finds_the_kth_largest_of_any_floats_to_the_bit(short_lists):
    rng, rows = np.random.default_rng(0), 6 if short_lists.interpret else 200
    logits = rng.integers(2**32, size=(rows, 40), dtype=np.uint32).view(np.float32)
    logits[~np.isfinite(logits) | (np.abs(logits) < 1e-37)] = 0
    logits[::2, 20:] = np.nextafter(logits[::2, :20], -np.inf * np.sign(logits[::2, :20] + 1e-40))
    k = rng.integers(1, 41, rows)
    assert (cutoffs(short_lists, case_of(logits, k)) == np.sort(logits)[range(rows), -k]).all()


def test_masks_and_ties(short_lists):
    logits = np.zeros((6, 3000))
    logits[0], logits[0, 3:8] = -np.inf, -30 * np.arange(5)  # Top-k exceeds what a mask allows.
    logits[1], logits[1, 3:8] = np.finfo(np.float32).min, np.arange(5)
    logits[3, ::2] = -0.0
    logits[4, :1500], logits[4, 7] = -0.0, 7  # Most of the weight lies in the ties.
    logits[5, 1::1024] = 1, 2, 3  # These meet in one list.
    assert (
        case_of(logits, [10, 10, 10, 1, 2, 2], [1, 1, 0.5, 0.9, 0.7, 1]).error(short_lists) < 1e-5
    )


def test_a_top_p_that_rounding_cannot_reach_ends_on_a_logit(short_lists):
    logits = np.random.default_rng(0).normal(size=(2 if short_lists.interpret else 50, 3000))
    assert case_of(logits, top_p=1 - 2**-24).error(short_lists) < TOLERANCE


def test_rows_that_are_not_finite_keep_their_floor_and_spoil_no_other(short_lists):
    logits = np.tile(np.arange(41.0), (7, 1))
    logits[1], logits[3, ::40], logits[5] = np.nan, np.inf, -np.inf
    found = cutoffs(short_lists, case_of(logits, 3, 0.99, floor=-5))
    assert found.tolist() == [38, -5, 38, -5, 38, -5, 38]


@pytest.mark.gpu
def test_a_row_gets_the_same_bits_beside_any_others():
    case = CutoffCase.random(32, 5001)
    backwards = CutoffCase(*(field[::-1] for field in dataclasses.astuple(case)))
    found = [cutoffs(kernel_for("card"), each) for each in (case, backwards)]
    assert (found[0] == found[1][::-1]).all()


def print_reads():
    """Prints how often the kernel reads a row, for several kinds of row and filter."""
    rng, vocab = np.random.default_rng(0), 151936
    peaked, flat = rng.permutation(-1.5 * np.log(np.arange(1, vocab + 1))), rng.normal(size=vocab)
    for row, top_k, top_p in (flat, 0, 1), (flat, 50, 0.9), (peaked, 0, 0.95), (flat, 0, 0.9):
        counts()
        cutoffs(kernel_for("card"), case_of([row], top_k, top_p))
        wide = r"cutoff.*: ld(\.global)?\.(v4\.\w32|v2\.b64)"  # A warp's load takes 128 logits.
        loads = sum(n for name, n in counts().items() if re.match(wide, name))
        print(loads * 128 / vocab)


@pytest.mark.gpu
@pytest.mark.any_card
@pytest.mark.skipif(not SIMULATED, reason="only the simulator counts loads")
def test_a_row_is_read_once_unless_a_filter_keeps_thousands():
    command = [sys.executable, "-c", f"import {__name__} as this; this.print_reads()"]
    path = f"{os.environ['PYTHONPATH']}:{os.path.dirname(__file__)}"
    variables = os.environ | {"SIMULATOR_PROFILE": "1", "PYTHONPATH": path}
    printed = subprocess.run(command, env=variables, capture_output=True, text=True, check=True)
    unfiltered, both, peaked, flat = map(float, printed.stdout.split())
    assert unfiltered == 0 and 1 <= both == peaked < 1.1 and flat < 5.5
