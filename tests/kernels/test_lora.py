"""The grouped product against NumPy: interpreted here, and compiled on a card."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pallas_kernels.lora.reference import TOLERANCE, error
from pallas_kernels.lora.triton import TritonProduct
from pallas_kernels.lora.xla import XlaProduct

PRODUCTS = [
    pytest.param(XlaProduct(6), id="xla"),
    pytest.param(XlaProduct(6, on_gpu=True), id="xla-as-on-a-card"),
    pytest.param(TritonProduct(6, cores=8, interpret=True), id="interpret"),
    pytest.param(TritonProduct(6), id="triton", marks=[pytest.mark.gpu, pytest.mark.triton]),
]
STEPS = {
    "one-token": ([4], 1, "float32", 16),
    "decode": ([-1, -1, 0, 2, 2, 2, 2, 2, 5], 16, "bfloat16", 8),
    "full": ([0] * 3 + [1] * 41 + [3] * 20, 64, "float32", 40),
    "prefill": ([-1] * 100 + [1] * 333 + [5] * 70, 640, "float16", 16),
    "no-adapter": ([-1] * 5, 8, "float32", 1),
}


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
@pytest.mark.parametrize("product", PRODUCTS)
def test_matches_numpy(product, step):
    assert error(product, *step) < TOLERANCE[step[2]]


@given(slots=st.lists(st.integers(-1, 39), max_size=200).map(sorted), padding=st.integers(1, 50))
def test_tiles_cover_each_adapted_token_once_and_no_idle_slot(slots, padding):
    tokens, found = len(slots) + padding, np.full(len(slots), -1)
    start, length, slot = XlaProduct(40).list_work(np.array(slots, np.int32), tokens).reshape(3, -1)
    for first, count, owner in zip(start, length, slot, strict=True):
        found[first : first + count] += owner + 1
    assert found.tolist() == slots
    assert not length[np.count_nonzero(length) :].any()
