"""The format of weights in 4 or 8 bits with a scale for each group, which stay packed."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import NDArray

from jaxllm.models.formats import rounding
from jaxllm.models.formats.base import PackedWeight, WeightFormat
from jaxllm.models.formats.dense import Dense
from jaxllm.models.parallel.placement import AXIS
from jaxllm.models.parallel.splits import INPUTS, OUTPUTS, Split
from pallas_kernels.quantised import Code, QuantisedMatrix, xla
from pallas_kernels.quantised.matrix import (
    BYTE_SCALES,
    pack,
    padded,
    padded_group,
    unpack,
    unpadded,
)

PackedWeight.register(QuantisedMatrix)

_NO_INPUT = 2**30  # In `order`, this marks a column of padding.


@dataclasses.dataclass(frozen=True)
class Quantised(WeightFormat):
    """Stores a matrix as a `QuantisedMatrix`. Every quantised checkpoint is repacked into these."""

    code: Code
    group: int
    scale_dtype: str
    float8_inputs: bool = False  # As in `QuantisedMatrix`.
    # If the columns are out of order, this is the number of matrices that the weight holds.
    orders: int = 0
    # Each shard has some of those columns, whose inputs may be with any shard.
    gathers_inputs: bool = False

    trainable = False
    product_copies = 3  # The blocks' results are joined.
    is_shard_independent = True

    def empty(self, shape: tuple[int, ...]) -> QuantisedMatrix:
        (rows, inputs), of = shape, jax.ShapeDtypeStruct
        groups = -(-inputs // self.group)
        return self._matrix(
            of((rows, groups * padded_group(self.group) * self.code.bits // 8), jnp.uint8),
            of((rows, groups), jnp.dtype(self.scale_dtype)),
            of((rows, groups), jnp.uint8) if self.code.is_integer else None,
            of((rows, 1), jnp.float32) if self.scale_dtype == BYTE_SCALES else None,
            of((self.orders, inputs), jnp.int32) if self.orders else None,
            inputs,
        )

    def _matrix(
        self, codes: Any, scales: Any, zeros: Any, global_scales: Any, order: Any, inputs: int
    ) -> QuantisedMatrix:
        return QuantisedMatrix(
            codes, scales, zeros, order, self.code, self.group, inputs, global_scales=global_scales
        )

    def from_bytes(
        self,
        packed: NDArray[np.uint8],
        scales: NDArray[Any],
        zeros: NDArray[np.uint8] | None,
        inputs: int,
        order: NDArray[np.int32] | None = None,
        global_scales: NDArray[np.float32] | None = None,
    ) -> QuantisedMatrix:
        """Makes a host weight from codes that `pack` joined, which are not yet ordered or padded.

        The scales and zeros are [rows, groups], the order [1, inputs], and global scales [rows, 1].
        """
        if order is not None or inputs % self.group or self.group % 8:
            codes = unpack(packed, self.code.bits)[:, :inputs]
            codes = codes if order is None else codes.take(order[0], axis=1)
            packed = pack(padded(codes, self.group), self.code.bits)
        scales = scales.astype(self.scale_dtype)
        matrix = self._matrix(packed, scales, zeros, global_scales, order, inputs)
        return jax.tree.map(np.ascontiguousarray, matrix)  # type: ignore[no-any-return]

    def encode(self, matrix: jax.Array) -> QuantisedMatrix:
        arrays: rounding.Rounded = rounding.rounded(matrix, self.code, self.group, self.scale_dtype)
        order = jax.device_put(self._usual_order(matrix.shape[1]), matrix.sharding)
        return self._matrix(*arrays, order, matrix.shape[1])

    def _usual_order(self, inputs: int) -> NDArray[np.int32] | None:
        return np.tile(np.arange(inputs, dtype=np.int32), (self.orders, 1)) if self.orders else None

    def dequantize(self, weight: QuantisedMatrix) -> NDArray[Any]:
        matrix = np.empty(weight.shape, self.dtype)
        orders = [slice(None)] if weight.order is None else weight.order
        height = len(matrix) // len(orders)
        size = xla.block_rows(height, weight.inputs)
        for n, order in enumerate(orders):
            for start in range(n * height, (n + 1) * height, size):
                rows = slice(start, min(start + size, (n + 1) * height))
                block = weight.rows(rows).decoded()
                matrix[rows, order] = unpadded(block, weight.group, weight.inputs)
        return matrix

    def rows(self, weight: QuantisedMatrix, ids: jax.Array) -> jax.Array:
        ids = jnp.clip(ids, 0, weight.shape[0] - 1)
        rows: jax.Array = unpadded(weight.rows(ids).decoded(), weight.group, weight.inputs)
        return (
            rows if weight.order is None else jnp.zeros_like(rows).at[:, weight.order[0]].set(rows)
        )

    def arranged(
        self, x: jax.Array, weight: QuantisedMatrix, matrices: jax.Array | None = None
    ) -> tuple[jax.Array, QuantisedMatrix]:
        if self.gathers_inputs and weight.order is not None:
            x = lax.all_gather(x, AXIS, axis=1, tiled=True)
        x, group = weight.arranged(x, matrices), padded_group(weight.group)
        own: Any = {"group": group, "inputs": x.shape[1], "float8_inputs": self.float8_inputs}
        return x, dataclasses.replace(weight, order=None, **own)

    def temporary_bytes(self, shape: tuple[int, ...], *, on_gpu: bool) -> int:
        """Counts a decoded block, with what a product or, on the CPU, the decoding copies."""
        columns = -(-shape[1] // self.group) * padded_group(self.group)
        block = xla.block_rows(shape[0], columns), columns
        copied = Dense(self.dtype).temporary_bytes(block, on_gpu=on_gpu)
        return copied + math.prod(block) * (self.dtype.itemsize + (0 if on_gpu else 8))  # type: ignore[no-any-return]

    def piece(self, weight: QuantisedMatrix, rows: slice) -> QuantisedMatrix:
        piece = weight.rows(rows)
        if weight.order is None:
            return piece
        height = weight.shape[0] // len(weight.order)
        own = slice(rows.start // height, -(-rows.stop // height))
        return dataclasses.replace(piece, order=weight.order[own])

    def join(self, pieces: Sequence[QuantisedMatrix]) -> QuantisedMatrix:
        """Joins pieces by rows. A matrix takes the order of the piece that it starts in."""
        whole = super().join([dataclasses.replace(piece, order=None) for piece in pieces])
        if (order := self._usual_order(whole.inputs)) is not None:
            start, height = 0, whole.shape[0] // self.orders
            for piece in pieces:
                first, last = -(-start // height), -(-(start := start + piece.shape[0]) // height)
                if piece.order is not None:
                    order[first:last] = piece.order[: last - first]
        return dataclasses.replace(whole, order=order)  # type: ignore[no-any-return]

    def replaced(self, old: QuantisedMatrix, rows: slice, matrix: NDArray[Any]) -> QuantisedMatrix:
        """Encodes new rows with their columns in the order that the old ones had."""
        order = self.piece(old, rows).order
        new = super().replaced(old, rows, matrix if order is None else matrix[:, order[0]])
        return dataclasses.replace(new, order=old.order)  # type: ignore[no-any-return]

    def for_shard(self, split: Split, shards: int) -> "Quantised":
        """Returns a format whose groups are small enough that no shard's edge cuts one."""
        if split.axis == OUTPUTS:
            return self
        [length], [inputs] = split.lengths(shards), split.sections
        group = length if self.group >= inputs else math.gcd(self.group, length)
        if length * shards > inputs:  # Padding gets groups of its own, whose scales are zero.
            group = math.gcd(group, inputs)
        return dataclasses.replace(self, group=group, gathers_inputs=bool(self.orders))

    def part(self, weight: QuantisedMatrix, split: Split, shard: int, shards: int) -> Any:
        if split.axis == OUTPUTS:
            part = super().part(dataclasses.replace(weight, order=None), split, shard, shards)
            return dataclasses.replace(part, order=weight.order)
        [length], own = split.lengths(shards), self.for_shard(split, shards)
        starts = np.arange(shard * length, (shard + 1) * length, own.group)
        scales, zeros = _of_groups(weight, starts // self.group)
        codes, scales = _codes(weight, starts[0], length), scales * (starts < weight.inputs)
        part = own.from_bytes(codes, scales, zeros, length, global_scales=weight.global_scales)
        if weight.order is None:
            return part
        # The inputs are gathered with any padding after them, so their numbers stay as they are.
        order = split.part(weight.order - _NO_INPUT, shard, shards) + _NO_INPUT
        return dataclasses.replace(part, order=order)

    def whole(self, parts: Sequence[QuantisedMatrix], split: Split) -> QuantisedMatrix:
        if split.axis == OUTPUTS:
            whole = super().whole([dataclasses.replace(part, order=None) for part in parts], split)
            return dataclasses.replace(whole, order=parts[0].order)  # type: ignore[no-any-return]
        wide = jax.tree.map(lambda *arrays: np.concatenate(arrays, axis=INPUTS), *parts)
        [inputs] = split.sections
        scales, zeros = _of_groups(wide, np.arange(0, inputs, self.group) // wide.group)
        codes = _codes(dataclasses.replace(wide, inputs=inputs), 0, inputs)
        order = None if wide.order is None else wide.order[:, :inputs]
        whole = self.from_bytes(codes, scales, zeros, inputs, global_scales=parts[0].global_scales)
        return dataclasses.replace(whole, order=order)


def _of_groups(weight: QuantisedMatrix, groups: NDArray[Any]) -> Any:
    """Returns the scales and zeros of these groups. The last stands for any beyond it."""
    arrays = weight.scales, weight.zeros
    return jax.tree.map(lambda array: array.take(groups, axis=1, mode="clip"), arrays)


def _codes(weight: QuantisedMatrix, start: int, count: int) -> NDArray[np.uint8]:
    """Returns the packed codes of columns [start, start + count), with zeros beyond the last."""
    bits, stop = weight.code.bits, start + count
    if not (weight.group % 8 or start % 8 or count % 8 or stop > weight.inputs):
        return weight.codes[:, start * bits // 8 : stop * bits // 8]  # type: ignore[no-any-return]
    codes = unpadded(unpack(weight.codes, bits), weight.group, weight.inputs)[:, start:stop]
    width = padded_group(count) if count % 2 else count
    return pack(np.pad(codes, ((0, 0), (0, width - codes.shape[1]))), bits)  # type: ignore[no-any-return]
