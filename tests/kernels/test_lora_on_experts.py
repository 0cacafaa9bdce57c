"""Adapters on the experts' rows against NumPy, with the work list that the device makes."""

import pytest

from pallas_kernels.experts import GroupedMatmul
from pallas_kernels.lora.mosaic import MosaicProduct
from pallas_kernels.lora.reference import TOLERANCE, expert_error
from pallas_kernels.lora.xla import XlaProduct
from tests.support import needs_mosaic, slow_case, this_card

# Each has the tokens' slots and the bucket. In the last, the rows are enough for tall tiles.
STEPS = {
    "decode": ([-1, -1, 0, 2, 2, 2, 2, 2, 2], 16),
    "no-adapter": ([-1] * 5, 8),
    "every-token-its-own": ([0, 1, 2], 3),
    "prefill": ([-1] * 30 + [1] * 133 + [2] * 21, 192),
}


@pytest.mark.parametrize("step", ["decode", *map(slow_case, [*STEPS][1:])])
@pytest.mark.parametrize(("on_gpu", "tile"), [(False, 1), (True, 8)])
def test_xla(step, on_gpu, tile):
    error = expert_error(XlaProduct(3, on_gpu), *STEPS[step], "float32", tile)
    assert error < TOLERANCE["float32"]


@needs_mosaic
@pytest.mark.slow
def test_the_mosaic_kernels_have_no_race(races):
    product = MosaicProduct(3, card=GroupedMatmul(interpret=True, cores=4))
    assert expert_error(product, *STEPS["decode"], "float16", 16) < TOLERANCE["float16"]
    assert races == [False, False]


@needs_mosaic
@pytest.mark.gpu
@pytest.mark.parametrize("step", STEPS)
def test_the_mosaic_kernels_on_a_card(step):
    card, (slots, tokens) = this_card(), STEPS[step]
    kernel, dtype = GroupedMatmul(card.capability, cores=card.cores), card.fast_dtype(None)
    tile = kernel.tile(3 * tokens, 5)
    assert (
        expert_error(MosaicProduct(3, card=kernel), slots, tokens, dtype, tile) < TOLERANCE[dtype]
    )
