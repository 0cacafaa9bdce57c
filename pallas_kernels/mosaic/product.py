"""Multiplies matrices on a card's tensor cores, inside a Mosaic GPU kernel."""

import dataclasses
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import llvm, vector

from pallas_kernels import mosaic
from pallas_kernels.common import Ref, Target
from pallas_kernels.mosaic import plgpu

_DEPTH = 16  # The columns of the left operand in one tile of Mosaic's layouts.
_TURING_MMA = (
    "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {$0,$1,$2,$3}, {$4,$5}, {$6}, {$7,$8,$9,$10};"
)


@dataclasses.dataclass(frozen=True)
class Product:
    """Multiplies matrices on the tensor cores, and names the register layouts of the operands."""

    dtype: Any
    row_warps: int  # How many of the four warps divide the rows. The others divide the columns.
    target: Target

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
            left = a[:, part] if isinstance(a, jax.Array) else mosaic.load(a.at[:, part], self.left)
            acc = self.add_values(
                acc, left, right[...] if self.target.interpret else mosaic.load(right, self.right)
            )
        return acc

    def add_values(self, acc: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
        """Returns acc [m, n] + a [m, k] @ b [k, n], for operands that are all in registers."""
        if self.target.interpret:
            return acc + jnp.dot(a, b, preferred_element_type=jnp.float32)
        if self.target.is_turing:
            layouts = self.result, self.left, self.right
            result = plgpu.ShapeDtypeStruct(acc.shape, jnp.float32, layout=self.result)
            multiply = plgpu.inline_mgpu(arg_types=layouts, return_type=result)(_add_on_turing)
            return multiply(*map(plgpu.layout_cast, (acc, a, b), layouts))  # type: ignore[no-any-return]
        return plgpu.mma(acc, a, b)  # type: ignore[no-any-return]

    def row_maxima(self, x: jax.Array) -> jax.Array:
        """Returns the largest number [m] in each row of a result [m, n]. It may overlook a NaN."""
        if self.target.is_turing:
            return mosaic.unordered(mosaic.ordered(x).max(axis=1))
        return x.max(axis=1)

    def full(self, shape: tuple[int, ...], value: float) -> jax.Array:
        """Returns a float32 result [m, n], or one number for each of its rows [m]."""
        layout = self.result if shape[1:] else self.result.reduce(1)
        array: jax.Array = plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)
        return array

    def spread(self, rows: jax.Array, like: jax.Array) -> jax.Array:
        """Broadcasts rows [m] to the shape of a result [m, n]."""
        return mosaic.spread(rows, like.shape, 0, self.result)

    def iota(self, shape: tuple[int, int], axis: int) -> jax.Array:
        array: jax.Array = plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=self.result)
        return array


def _add_on_turing(_: object, acc: Any, a: Any, b: Any) -> Any:
    """Returns acc + a @ b for Mosaic's arrays of registers, a tile at a time."""
    total, sizes = acc.copy(), (_DEPTH, *acc.layout.base_tile_shape)
    cuts = (
        [slice(start, start + size) for start in range(0, whole, size)]
        for whole, size in zip((a.shape[1], *acc.shape), sizes, strict=True)
    )
    for depth, rows, columns in itertools.product(*cuts):
        total[rows, columns] = _add_tile(total[rows, columns], a[rows, depth], b[depth, columns])
    return total


def _add_tile(acc: Any, a: Any, b: Any) -> Any:
    """Adds the product of one tile. A T4 takes each half of its depth in one instruction.

    The two halves lie in the same registers that a newer card's single instruction takes.
    """
    f32, word = ir.F32Type.get(), ir.IntegerType.get_signless(32)
    sums = [vector.extract(pair, [], [n]) for pair in acc.registers.flat for n in range(2)]
    left, right = ([llvm.bitcast(word, pair) for pair in each.registers.flat] for each in (a, b))
    for half in range(2):
        result: Any = llvm.inline_asm(
            llvm.StructType.get_literal([f32] * 4),
            [*left[2 * half : 2 * half + 2], right[half], *sums],
            _TURING_MMA,
            "=f,=f,=f,=f,r,r,r,f,f,f,f",
            has_side_effects=True,  # All of a warp's threads must reach it together.
        )
        sums = [llvm.extractvalue(f32, result, [n]) for n in range(4)]
    total = acc.copy()
    for n, pair in enumerate(acc.registers.flat):
        total.registers.flat[n] = vector.from_elements(pair.type, sums[2 * n : 2 * n + 2])
    return total
