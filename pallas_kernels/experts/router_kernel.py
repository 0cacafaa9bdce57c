"""The kernel that normalises the tokens of a small bucket and multiplies them by the router.

A program takes four tokens, one for each warp, and a few experts. It normalises its tokens in
registers while those experts' rows are on their way. The product is too small for the tensor
cores, whose tiles would leave most of the card idle.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import mosaic
from pallas_kernels.common import Ref, Target, div_rem
from pallas_kernels.mosaic import plgpu
from pallas_kernels.mosaic.copies import Copies, copies_for

_TOKENS, _EXPERTS, _STRIP = 4, 8, 256
# A strip of a token lies in one warp, and each thread has eight neighbouring numbers.
_LAYOUT = plgpu.Layout.TILED(
    plgpu.Tiling(((_TOKENS, _STRIP), (8,))), warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1
)


def score(
    x: jax.Array, gain: jax.Array, eps: float, router: jax.Array, target: Target
) -> tuple[jax.Array, jax.Array]:
    """Launches the kernel, which implements `GroupedMatmul.score`."""
    tokens, experts = len(x), len(router)
    copies, strips = copies_for(target, 1, 1), router.reshape(-1, _STRIP)
    normed, logits = mosaic.kernel(target)(
        functools.partial(_kernel, copies, eps),
        out_type=(
            jax.ShapeDtypeStruct(x.shape, router.dtype),
            jax.ShapeDtypeStruct((tokens, experts), jnp.float32),
        ),
        scratch_types=[
            plgpu.SMEM((_EXPERTS * len(strips) // experts, _STRIP), router.dtype),
            *copies.scratch_types(),
        ],
        grid=(tokens // _TOKENS * (experts // _EXPERTS),),
        grid_names=("program",),
        kernel_name="expert_scores",
    )(x, gain, strips)
    return normed, logits


def _kernel(
    copies: Copies,
    eps: float,
    x: Ref,
    gain: Ref,
    router: Ref,
    normed: Ref,
    logits: Ref,
    own_router: Ref,
    *scratch: Ref,
) -> None:
    """Writes its part of the logits. The first experts' programs also write the normalised x.

    The router is [experts * strips, _STRIP], and `own_router` takes the program's experts of it.
    """
    index, group = div_rem(lax.axis_index("program"), logits.shape[1] // _EXPERTS)
    tokens, first, buffer = pl.ds(index * _TOKENS, _TOKENS), group * _EXPERTS, jnp.int32(0)
    rows = own_router.shape[0]
    copies.start(scratch, buffer, [(router.at[pl.ds(group * rows, rows)], own_router)])

    strips = [pl.ds(start, _STRIP) for start in range(0, x.shape[1], _STRIP)]
    values = [mosaic.load(x.at[tokens, strip], _LAYOUT) for strip in strips]
    scale = _spread(lax.rsqrt(_dot(values, values) / x.shape[1] + eps), 0)
    values = [
        (value * scale * _row(gain.at[strip])).astype(normed.dtype)
        for value, strip in zip(values, strips, strict=True)
    ]

    @pl.when(group == 0)
    def _() -> None:
        for value, strip in zip(values, strips, strict=True):
            mosaic.store(normed.at[tokens, strip], value)

    wide = [value.astype(jnp.float32) for value in values]
    copies.wait(scratch, buffer, jnp.int32(0))
    sums = [
        _dot(wide, [_row(own_router.at[expert * len(strips) + n]) for n in range(len(strips))])
        for expert in range(_EXPERTS)
    ]
    for expert, each in enumerate(sums):
        mosaic.store(logits.at[tokens, first + expert], each)


def _row(source: Ref) -> jax.Array:
    """Reads a strip [_STRIP], and gives it to each token in float32."""
    return _spread(mosaic.load(source, _LAYOUT.reduce(0)).astype(jnp.float32), 1)


def _spread(vector: jax.Array, axis: int) -> jax.Array:
    return mosaic.spread(vector, (_TOKENS, _STRIP), axis, _LAYOUT)


def _dot(left: list[jax.Array], right: list[jax.Array]) -> jax.Array:
    """Returns each token's inner product [_TOKENS] of two lists of strips [_TOKENS, _STRIP]."""
    terms = (a * b for a, b in zip(left, right, strict=True))
    return functools.reduce(jnp.add, terms).sum(axis=1)
