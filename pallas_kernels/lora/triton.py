"""The grouped product on Pallas's Triton backend: one kernel shrinks, and one expands.

A decode step has few tiles, so shrinking splits the inputs among programs, and expanding adds
up their partial sums. Nothing is atomic, so the rounding is the same in every run.
"""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from pallas_kernels.common import Ref, div_rem
from pallas_kernels.lora.base import GroupedProduct

_MAX_SPLITS = 16
_RANKS = 16  # Ranks computed at a time, which is the fewest that a Triton product takes.


@dataclasses.dataclass(frozen=True)
class TritonProduct(GroupedProduct):
    """Applies LoRA adapters with a shrink kernel and an expand kernel."""

    cores: int = 132
    interpret: bool = False

    def tile(self, tokens: int) -> int:
        return 16 if tokens <= 512 else 32

    def add(
        self,
        y: jax.Array,
        x: jax.Array,
        a: jax.Array,
        b: jax.Array,
        widths: tuple[int, ...],
        work: jax.Array,
    ) -> jax.Array:
        tiles, size, (_, parts, rank, inputs) = work.reshape(3, -1), self.tile(len(x)), a.shape
        block = 64 if a.dtype == jnp.float32 else 128
        chunks, blocks = pl.cdiv(rank, _RANKS), pl.cdiv(inputs, block)
        programs = pl.cdiv(len(x), size) * parts * chunks
        steps = pl.cdiv(blocks, min(pl.cdiv(2 * self.cores, programs), _MAX_SPLITS))
        splits = pl.cdiv(blocks, steps)
        call = functools.partial(
            pl.pallas_call,
            compiler_params=plt.CompilerParams(num_warps=4, num_stages=2),
            interpret=self.interpret,
        )
        low = call(
            functools.partial(_shrink_kernel, size=size, block=block, steps=steps),
            out_shape=jax.ShapeDtypeStruct((splits, parts, len(x), chunks * _RANKS), jnp.float32),
            grid=(tiles.shape[1], parts * chunks, splits),
            name="lora_shrink",
        )(tiles, x.astype(a.dtype), a)
        edges = tuple(itertools.accumulate(widths, initial=0))
        out: jax.Array = call(
            functools.partial(_expand_kernel, size=size, block=block, edges=edges),
            out_shape=jax.ShapeDtypeStruct(y.shape, y.dtype),
            grid=(tiles.shape[1], sum(pl.cdiv(width, block) for width in widths)),
            input_output_aliases={3: 0},
            name="lora_expand",
        )(tiles, low, b, y)
        return out


def _dot(left: jax.Array, right: jax.Array) -> jax.Array:
    """Multiplies left [m, k] by right [n, k], and returns float32 [m, n]."""
    precision = lax.Precision.HIGHEST if right.dtype == jnp.float32 else None
    contract = (((1,), (1,)), ((), ()))
    return lax.dot_general(left.astype(right.dtype), right, contract, precision, jnp.float32)


def _shrink_kernel(
    tiles_ref: Ref, x_ref: Ref, a_ref: Ref, low_ref: Ref, *, size: int, block: int, steps: int
) -> None:
    """Multiplies one tile's x by 16 ranks of one part's a, over one split of the inputs."""
    tile, group, split = (pl.program_id(axis) for axis in range(3))
    start, length, slot = (tiles_ref[field, tile] for field in range(3))
    rank, inputs = a_ref.shape[2:]

    @pl.when(length > 0)
    def _() -> None:
        part, chunk = div_rem(group, pl.cdiv(rank, _RANKS))
        tokens, live = start + jnp.arange(size)[:, None], jnp.arange(size)[:, None] < length
        ranks = chunk * _RANKS + jnp.arange(_RANKS)

        def accumulate(step: jax.Array, total: jax.Array) -> jax.Array:
            columns = (split * steps + step) * block + jnp.arange(block)[None, :]
            x = plt.load(x_ref.at[tokens, columns], mask=live & (columns < inputs), other=0.0)
            real = (ranks[:, None] < rank) & (columns < inputs)
            a = plt.load(a_ref.at[slot, part, ranks[:, None], columns], mask=real, other=0.0)
            return total + _dot(x, a)

        total = lax.fori_loop(0, steps, accumulate, jnp.zeros((size, _RANKS), jnp.float32))
        plt.store(low_ref.at[split, part, tokens, ranks[None, :]], total, mask=live)


def _expand_kernel(
    tiles_ref: Ref,
    low_ref: Ref,
    b_ref: Ref,
    _aliased_y_ref: Ref,
    y_ref: Ref,
    *,
    size: int,
    block: int,
    edges: tuple[int, ...],
) -> None:
    """Sums a tile's splits, multiplies them by one block of b, and adds the result to y."""
    tile, index = pl.program_id(0), pl.program_id(1)
    start, length, slot = (tiles_ref[field, tile] for field in range(3))
    splits, rank = low_ref.shape[0], b_ref.shape[2]

    @pl.when(length > 0)
    def _() -> None:
        # Each part has blocks of its own.
        part, first, end, before = 0 * index, index * block, edges[1] + 0 * index, 0
        for number in range(1, len(edges) - 1):
            before += pl.cdiv(edges[number] - edges[number - 1], block)
            later = index >= before
            part, end = jnp.where(later, number, part), jnp.where(later, edges[number + 1], end)
            first = jnp.where(later, edges[number] + (index - before) * block, first)
        tokens, live = start + jnp.arange(size)[:, None], jnp.arange(size)[:, None] < length
        outputs = first + jnp.arange(block)

        def accumulate(chunk: jax.Array, total: jax.Array) -> jax.Array:
            ranks = chunk * _RANKS + jnp.arange(_RANKS)[None, :]
            low = sum(
                plt.load(low_ref.at[split, part, tokens, ranks], mask=live, other=0.0)
                for split in range(splits)
            )
            real = (outputs[:, None] < end) & (ranks < rank)
            b = plt.load(b_ref.at[slot, outputs[:, None], ranks], mask=real, other=0.0)
            return total + _dot(jnp.asarray(low), b)

        where, mask = y_ref.at[tokens, outputs[None, :]], live & (outputs[None, :] < end)
        y = plt.load(where, mask=mask, other=0.0).astype(jnp.float32)
        y = lax.fori_loop(0, pl.cdiv(rank, _RANKS), accumulate, y)
        plt.store(where, y.astype(y_ref.dtype), mask=mask)
