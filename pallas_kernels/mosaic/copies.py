"""Streams blocks from global to shared memory, in the way that each card has."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import mosaic
from pallas_kernels.common import Ref, Target, div_rem
from pallas_kernels.mosaic import plgpu

Block = Sequence[tuple[Ref, Ref]]  # The source and the target of each of a block's 2-D copies.


def copies_for(target: Target, stages: int, a_block: int) -> "Copies":
    """Returns the card's kind of `Copies`."""
    if target.is_turing:
        return RegisterCopies(min(stages, 2), a_block)
    return (TmaCopies if target.interpret or target.capability >= 90 else Copies)(stages, a_block)


@dataclasses.dataclass(frozen=True)
class Copies:
    """Fills a ring of shared-memory buffers with `cp.async`, on an A100 or an L4.

    Blocks are started in order, at most `stages - 1` ahead of the one that is awaited. Nothing
    checks that a source is in bounds.
    """

    stages: int  # The blocks that are in use or on their way at once.
    a_block: int  # The number of copies per block.

    @property
    def buffers(self) -> int:
        """Counts the blocks that shared memory must have room for."""
        return self.stages

    def buffer_of(self, number: jax.Array) -> jax.Array:
        """Returns the buffer that takes this block of a stream."""
        return div_rem(number, self.buffers)[1]

    def scratch_types(self) -> list[Any]:
        """Lists the types of the buffers that the other methods get as `scratch`."""
        return []

    def reuse(self) -> None:
        """Orders the reads of a buffer before the copies that overwrite it. Call it in between."""

    def start(self, scratch: Sequence[Ref], buffer: jax.Array, block: Block) -> None:
        """Starts to copy a block into a buffer."""
        for source, target in block:
            plgpu.copy_gmem_to_smem(source, target, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)

    @contextlib.contextmanager
    def meanwhile(
        self, scratch: Sequence[Ref], buffer: jax.Array, block: Block, wanted: jax.Array
    ) -> Iterator[None]:
        """Has a later block on its way while the body uses an earlier one.

        A block that is not wanted may still be read, so its sources too must be in bounds.
        """
        self.reuse()
        pl.when(wanted)(lambda: self.start(scratch, buffer, block))
        yield

    def wait(self, scratch: Sequence[Ref], buffer: jax.Array, later: jax.Array) -> None:
        """Waits for a buffer's block, which `later` more blocks of the stream follow."""
        # The instruction takes a constant: the number of the latest copies that may stay in flight.
        ahead = self.stages - 1
        lax.cond(
            later >= ahead,
            lambda: plgpu.wait_gmem_to_smem(ahead * self.a_block),
            lambda: plgpu.wait_gmem_to_smem(0),
        )


class TmaCopies(Copies):
    """Fills the ring with TMA and a barrier for each buffer, on Hopper and in the interpreter."""

    def scratch_types(self) -> list[Any]:
        return [plgpu.Barrier(num_arrivals=self.a_block, num_barriers=self.stages)]

    def reuse(self) -> None:
        plgpu.commit_smem()

    def start(self, scratch: Sequence[Ref], buffer: jax.Array, block: Block) -> None:
        for source, target in block:
            plgpu.copy_gmem_to_smem(source, target, scratch[0].at[buffer])

    def wait(self, scratch: Sequence[Ref], buffer: jax.Array, later: jax.Array) -> None:
        plgpu.barrier_wait(scratch[0].at[buffer])


class RegisterCopies(Copies):
    """Loads and stores, since a T4 has no asynchronous copy.

    With two stages, the next block waits in registers, which hides the latency of its loads. So one
    buffer is enough, and several programs fit the card's 64 KiB. Mosaic puts a barrier on each side
    of a store, so nothing else need be awaited.
    """

    @property
    def buffers(self) -> int:
        return 1

    def start(self, scratch: Sequence[Ref], buffer: jax.Array, block: Block) -> None:
        with self._in_registers(block):
            pass

    def meanwhile(
        self, scratch: Sequence[Ref], buffer: jax.Array, block: Block, wanted: jax.Array
    ) -> Any:
        if self.stages > 1:
            return self._in_registers(block)
        for copy in block:  # The body uses this very block, and has few registers to spare.
            self.start(scratch, buffer, [copy])
        return contextlib.nullcontext()

    def wait(self, scratch: Sequence[Ref], buffer: jax.Array, later: jax.Array) -> None:
        pass

    @contextlib.contextmanager
    def _in_registers(self, block: Block) -> Iterator[None]:
        values = [mosaic.load(source, _layout_for(source, target)) for source, target in block]
        yield
        for (_, target), value in zip(block, values, strict=True):
            mosaic.store(target, value)


def _layout_for(source: Ref, target: Ref) -> Any:
    """Returns the layout with the longest runs of bytes that gives each warp a tile of 8 rows.

    A run is no longer than the buffer's swizzle pattern, or its store would conflict in banks.
    """
    size = source.dtype.itemsize
    rows, row_bytes = source.shape[0], source.shape[1] * size
    transforms = getattr(target, "transforms", ())  # A whole buffer without a swizzle has none.
    most = next((each.swizzle for each in transforms if hasattr(each, "swizzle")), 64 * size)
    runs = (n for n in (128, 64, 32, 16) if row_bytes % n == 0 and n <= most)
    run = next(n for n in runs if rows // 8 * (row_bytes // n) % 4 == 0)
    return plgpu.Layout.SMEM_GMEM_COPY(source.shape, source.dtype, swizzle=run)
