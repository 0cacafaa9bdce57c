"""The grouped product against NumPy: interpreted here, and compiled on a card."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.cross_compile import TARGETS, compile_for
from pallas_kernels.experts import GroupedMatmul
from pallas_kernels.lora.mosaic import MosaicProduct
from pallas_kernels.lora.reference import EVEN_SIZES, TOLERANCE, error
from pallas_kernels.lora.xla import XlaProduct
from tests.support import needs_cuda_plugin, needs_mosaic, this_card

PRODUCTS = [
    pytest.param(XlaProduct(6), id="xla"),
    pytest.param(XlaProduct(6, on_gpu=True), id="xla-as-on-a-card"),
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


MIXED = [-1, -1, 0, 2, 2, 2, 2, 2, 3, *[4] * 30, 5]
LONG = [-1] * 100 + [1] * 333 + [2] + [5] * 70
# Each has the tokens' slots, the bucket, the rank, the inputs and the parts' widths.
MOSAIC_STEPS = {
    "one-token": ([4], 1, 1, 64, (64,)),
    "decode": (MIXED, 64, 16, *EVEN_SIZES),
    "odd-bucket-and-rank": (MIXED, 41, 40, 192, (96, 32)),
    "many-shares": (MIXED[:16], 16, 32, 2176, (256,)),
    "high-rank": (MIXED, 48, 128, 256, (128, 128)),
    "prefill": (LONG, 640, 16, *EVEN_SIZES),
    "prefill-of-one-part": (LONG, 1000, 8, 512, (256,)),
    "prefill-of-high-rank": (LONG, 576, 64, 128, (64, 32, 32)),
    "no-adapter": ([-1] * 5, 16, 16, 128, (64,)),
    "odd-sizes": (MIXED, 64, 16, 300, (200, 40, 72)),
}


def on_this_card():
    card = this_card()
    return MosaicProduct(6, card=GroupedMatmul(card.capability, cores=card.cores))


@needs_mosaic
@pytest.mark.parametrize("name", ["one-token", "decode", "odd-sizes"])
def test_the_mosaic_kernels_match_numpy(name, races):
    slots, tokens, *sizes = MOSAIC_STEPS[name]
    product = MosaicProduct(6, card=GroupedMatmul(interpret=True, cores=4))
    assert error(product, slots, tokens, "float16", *sizes) < TOLERANCE["float16"]
    assert races == [False] * (0 if name == "odd-sizes" else 2)


@needs_mosaic
@pytest.mark.gpu
@pytest.mark.parametrize("name", MOSAIC_STEPS)
def test_the_mosaic_kernels_match_numpy_on_a_card(name):
    (slots, tokens, *sizes), dtype = MOSAIC_STEPS[name], this_card().fast_dtype(None)
    assert error(on_this_card(), slots, tokens, dtype, *sizes) < TOLERANCE[dtype]


@needs_mosaic
@pytest.mark.gpu
def test_a_token_gets_the_same_bits_in_any_place_and_company():
    rng, product = np.random.default_rng(0), on_this_card()
    shapes = (32, 64), (32, 512), (6, 1, 16, 512), (6, 64, 16)
    y, x, a, b = (rng.normal(size=shape).astype(np.float16) for shape in shapes)
    y, add, found = y.astype(np.float32), jax.jit(product.add, static_argnums=4), []
    for slots in [3], [-1, 0, 1, 1, 3, 4], [0] * 17 + [3] * 9:
        place, work = slots.index(3), product.list_work(np.array(slots, np.int32), 32)
        out = add(np.roll(y, place, 0), np.roll(x, place, 0), a, b, (64,), work)
        found.append(np.asarray(out)[place].tolist())
    assert found[0] == found[1] == found[2] != y[0].tolist()


@needs_mosaic
@needs_cuda_plugin
@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("tokens", "rank"), [(16, 16), (64, 64), (2048, 16), (2048, 256)])
def test_a_layer_takes_two_launches_and_spills_nothing(target, tokens, rank):
    card, widths = TARGETS[target], (4096, 1024, 1024)
    product = MosaicProduct(8, card=GroupedMatmul(card.sm, cores=card.cores))
    shapes = (tokens, 6144), (tokens, 4096), (8, 3, rank, 4096), (8, 6144, rank)
    build = compile_for(
        target,
        lambda y, x, a, b, work: product.add(y, x, a, b, widths, work),
        *(jax.ShapeDtypeStruct(shape, "float16") for shape in shapes),
        jax.ShapeDtypeStruct((product.work_size(tokens),), "int32"),
        donate_argnums=(0,),
    )
    kernels = [build.usage(name) for name in build.ptx if "lora" in name]
    assert [kernel.spill_bytes for kernel in kernels] == [0, 0]
    assert build.launches <= 4  # The other two take the work list apart, once in a whole step.


@pytest.mark.parametrize("product", [XlaProduct(40), MosaicProduct(40)], ids=["xla", "mosaic"])
@given(slots=st.lists(st.integers(-1, 39), max_size=200).map(sorted), padding=st.integers(1, 50))
def test_tiles_cover_each_adapted_token_once_and_no_idle_slot(product, slots, padding):
    tokens, found = len(slots) + padding, np.full(len(slots), -1)
    work = product.list_work(np.array(slots, np.int32), tokens)
    start, length, slot = work.reshape(5 if isinstance(product, MosaicProduct) else 3, -1)[:3]
    assert length.max() <= product.tile(tokens)
    for first, count, owner in zip(start, length, slot, strict=True):
        found[first : first + count] += owner + 1
    assert found.tolist() == slots
    assert not length[np.count_nonzero(length) :].any()
