"""Helpers for Mosaic GPU kernels, which hide how cards differ.

A kernel's body multiplies through a `Product` and copies through a `Copies`, so that the same body
runs on every card and under the interpreter.

| Where       | Product          | Copies            |
|-------------|------------------|-------------------|
| T4          | `mma`, in halves | Through registers |
| A100 and L4 | `mma`            | `cp.async`        |
| H100        | `mma`            | TMA               |
| Interpreter | `jnp.dot`        | TMA, or as a T4   |

Mosaic's own maximum and minimum of floats are instructions that a T4 lacks. Kernels use
`common.maximum`, `common.minimum` and `ordered` instead.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu

from pallas_kernels.common import Ref, Target

plgpu: Any = mosaic_gpu  # Older versions of JAX lack many of the names that are used here.


def kernel(target: Target, *, reduction_bytes: int = 0, **options: Any) -> Callable[..., Any]:
    """Returns `plgpu.kernel` with the compiler's options. The interpreter looks for races."""
    params = plgpu.CompilerParams(
        approx_math=True,
        reduction_scratch_bytes=reduction_bytes,
        lowering_semantics=plgpu.LoweringSemantics.Lane,
        **options,
    )
    mode = plgpu.InterpretGPUParams(detect_races=True) if target.interpret else None

    def build(body: Callable[..., None], **launch: Any) -> Callable[..., Any]:
        if target.capability >= 90 and not target.interpret:
            body = functools.partial(_overlapping, body)
        call = plgpu.kernel(body, compiler_params=params, interpret=mode, **launch)
        # Mosaic needs each operand to start on a multiple of 256 bytes. Without the barrier, XLA
        # may pass a slice, such as a step's work list, as a pointer into the array that holds it.
        return lambda *operands: call(*jax.tree.map(lax.optimization_barrier, operands))

    return build


def _overlapping(body: Callable[..., None], *refs: Ref) -> None:
    """Lets a kernel be launched while the one before it runs, which cards allow from Hopper on.

    Every program waits for that kernel to end before it touches memory. So the next one, which
    waits in the same way, also sees all that was written earlier.
    """
    plgpu.griddepcontrol_wait()
    plgpu.griddepcontrol_launch_dependents()
    body(*refs)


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


def ordered(x: jax.Array) -> jax.Array:
    """Maps float32 to int32 in the same order, apart from NaN. `unordered` undoes it."""
    return _flip_negatives(lax.bitcast_convert_type(x, jnp.int32))


def unordered(keys: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(_flip_negatives(keys), jnp.float32)


def _flip_negatives(bits: jax.Array) -> jax.Array:
    return bits ^ (bits >> 31 & 0x7FFFFFFF)
