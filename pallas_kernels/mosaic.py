"""Helpers for Mosaic GPU kernels, which hide how cards differ in multiplying and copying.

A kernel's body multiplies through `Product` and copies through a `Copies`, so that the same body
runs on an A100, on an H100 and under the interpreter.

| Where       | Product   | Copies     |
|-------------|-----------|------------|
| A100 and L4 | `mma`     | `cp.async` |
| H100        | `mma`     | TMA        |
| Interpreter | `jnp.dot` | TMA        |
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu

from pallas_kernels.common import Ref

plgpu: Any = mosaic_gpu  # Older versions of JAX lack many of the names that are used here.


def kernel(*, interpret: bool, reduction_bytes: int = 0, **options: Any) -> Callable[..., Any]:
    """Returns `plgpu.kernel` with the compiler's options. The interpreter looks for races."""
    params = plgpu.CompilerParams(
        approx_math=True,
        reduction_scratch_bytes=reduction_bytes,
        lowering_semantics=plgpu.LoweringSemantics.Lane,
        **options,
    )
    mode = plgpu.InterpretGPUParams(detect_races=True) if interpret else None

    def build(body: Callable[..., None], **launch: Any) -> Callable[..., Any]:
        call = plgpu.kernel(body, compiler_params=params, interpret=mode, **launch)
        # Mosaic needs each operand to start on a multiple of 256 bytes. Without the barrier, XLA
        # may pass a slice, such as a step's work list, as a pointer into the array that holds it.
        return lambda *operands: call(*jax.tree.map(lax.optimization_barrier, operands))

    return build


def swizzled(shape: tuple[int, ...], dtype: Any, strip: int | None) -> Any:
    """Returns the type of a shared-memory buffer that is swizzled in strips of `strip` columns."""
    if strip is None:  # Such shapes are rare, and their plain rows meet few bank conflicts.
        return plgpu.SMEM(shape, dtype)
    row_bytes = strip * jnp.dtype(dtype).itemsize
    transforms = plgpu.TilingTransform((8, strip)), plgpu.SwizzleTransform(row_bytes)
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def load(source: Ref, layout: Any) -> jax.Array:
    """Reads global memory, or shared memory where bank conflicts matter little."""
    value: jax.Array = plgpu.load(source, layout=layout, optimized=False)
    return value


def store(target: Ref, value: jax.Array) -> None:
    """Writes to global or shared memory, even where that may cause bank conflicts.

    From JAX 0.12, a plain assignment is refused unless it is provably free of them.
    """
    if hasattr(plgpu, "store"):
        plgpu.store(target, value, optimized=False)
    else:
        target[...] = value


def spread(vector: jax.Array, shape: tuple[int, ...], axis: int, layout: Any) -> jax.Array:
    """Broadcasts a vector to a matrix of this shape and layout, in which it lies along `axis`."""
    matrix: jax.Array = plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, [axis]), layout)
    return matrix


def vector_layout(length: int) -> Any:
    """Returns a layout for a vector whose length 8 divides, over as many threads as it allows."""
    if length % 128 == 0:
        return plgpu.Layout.WG_STRIDED((length,), vec_size=length // 128)
    return plgpu.Layout.WGMMA.reduce(0 if length % 64 else 1)


@dataclasses.dataclass(frozen=True)
class Product:
    """Multiplies matrices on the tensor cores, and names the register layouts of the operands."""

    dtype: Any
    row_warps: int  # How many of the four warps divide the rows. The others divide the columns.
    interpret: bool

    @property
    def result(self) -> Any:
        return plgpu.Layout.MMA_ACC(self.dtype, m_warps=self.row_warps)

    @property
    def left(self) -> Any:
        return plgpu.Layout.MMA_LHS(self.dtype, m_warps=self.row_warps)

    @property
    def right(self) -> Any:
        return plgpu.Layout.MMA_RHS(self.dtype, m_warps=self.row_warps)

    def add(
        self, acc: jax.Array, a: jax.Array | Ref, b: Ref, *, transposed: bool = False
    ) -> jax.Array:
        """Returns acc [m, n] + a [m, k] @ b [k, n]. If `transposed`, b is stored as [n, k].

        b is in shared memory, and is read a strip at a time, which spares registers. So is a, if
        it is not in registers already.
        """
        strip = 64 if transposed else 16  # A strip of columns must hold whole swizzle patterns.
        for start in range(0, a.shape[1], strip):
            part = slice(start, min(start + strip, a.shape[1]))
            right = b.at[:, part].transpose((1, 0)) if transposed else b.at[part]
            left = a[:, part] if isinstance(a, jax.Array) else load(a.at[:, part], self.left)
            acc = self.add_values(
                acc, left, right[...] if self.interpret else load(right, self.right)
            )
        return acc

    def add_values(self, acc: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
        """Returns acc [m, n] + a [m, k] @ b [k, n], for operands that are all in registers."""
        if self.interpret:
            return acc + jnp.dot(a, b, preferred_element_type=jnp.float32)
        return plgpu.mma(acc, a, b)  # type: ignore[no-any-return]

    def full(self, shape: tuple[int, ...], value: float) -> jax.Array:
        """Returns a float32 result [m, n], or one number for each of its rows [m]."""
        layout = self.result if shape[1:] else self.result.reduce(1)
        array: jax.Array = plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)
        return array

    def spread(self, rows: jax.Array, like: jax.Array) -> jax.Array:
        """Broadcasts rows [m] to the shape of a result [m, n]."""
        return spread(rows, like.shape, 0, self.result)

    def iota(self, shape: tuple[int, int], axis: int) -> jax.Array:
        array: jax.Array = plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=self.result)
        return array


@dataclasses.dataclass(frozen=True)
class Copies:
    """Fills a ring of shared-memory buffers with `cp.async`, on cards before Hopper.

    Block `n` of a stream goes to stage `n % stages`. Blocks are started in order, at most
    `stages - 1` ahead of the one that is awaited.
    """

    stages: int
    a_block: int  # The number of copies per block.

    def scratch_types(self) -> list[Any]:
        """Lists the types of the buffers that the other methods get as `scratch`."""
        return []

    def reuse(self) -> None:
        """Orders the reads of a stage before the copies that overwrite it. Call it between them."""

    def start(self, scratch: list[Ref], stage: jax.Array, source: Ref, target: Ref) -> None:
        """Starts one copy into a stage. Nothing checks that the source is in bounds."""
        plgpu.copy_gmem_to_smem(source, target, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)

    def wait(self, scratch: list[Ref], stage: jax.Array, later: jax.Array) -> None:
        """Waits for a stage's block, which `later` more blocks of the stream follow."""
        # The instruction takes a constant: the number of the latest copies that may stay in flight.
        ahead = self.stages - 1
        lax.cond(
            later >= ahead,
            lambda: self._wait_until(scratch, ahead * self.a_block),
            lambda: self._wait_until(scratch, 0),
        )

    def _wait_until(self, scratch: list[Ref], in_flight: int) -> None:
        plgpu.wait_gmem_to_smem(in_flight)


class TmaCopies(Copies):
    """Fills the ring with TMA and a barrier for each stage, on Hopper and in the interpreter."""

    def scratch_types(self) -> list[Any]:
        return [plgpu.Barrier(num_arrivals=self.a_block, num_barriers=self.stages)]

    def reuse(self) -> None:
        plgpu.commit_smem()

    def start(self, scratch: list[Ref], stage: jax.Array, source: Ref, target: Ref) -> None:
        plgpu.copy_gmem_to_smem(source, target, scratch[0].at[stage])

    def wait(self, scratch: list[Ref], stage: jax.Array, later: jax.Array) -> None:
        plgpu.barrier_wait(scratch[0].at[stage])
