"""The interface of a weight format."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import numpy as np
from jax.typing import DTypeLike
from numpy.typing import NDArray

from jaxllm.models.parallel.splits import Split

BYTES_AHEAD = 2**28  # While loading, a device holds at most this much that is not yet encoded.

Weight = Any  # An array, or a `PackedWeight`. Before loading, its arrays are only shapes.


class PackedWeight(abc.ABC):
    """A pytree of arrays that together stand for one matrix, and have its rows as first axis."""

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The shape of the matrix that it stands for."""


def is_packed(node: object) -> bool:
    """Returns whether a node is a packed weight. As `is_leaf`, it keeps `jax.tree` outside them."""
    return isinstance(node, PackedWeight)


@dataclasses.dataclass(frozen=True)
class WeightFormat(abc.ABC):
    """Stores, encodes and shards a matrix [out, in]. Each `nnx.Param` names its `format`."""

    dtype: Any  # The NumPy dtype of the matrix that a weight stands for.

    trainable: ClassVar[bool]  # Whether its weights are plain arrays, which have gradients.
    product_copies: ClassVar[int]  # Float32 arrays of the result's shape that XLA's product holds.
    # Whether a matrix is encoded whole and then divided, so that its values are the same for any
    # number of shards. Otherwise each shard encodes its own part.
    is_shard_independent: ClassVar[bool] = False

    @abc.abstractmethod
    def empty(self, shape: tuple[int, ...]) -> Weight:
        """Returns a weight whose arrays are only shapes."""

    @abc.abstractmethod
    def encode(self, matrix: jax.Array) -> Weight:
        """Makes a weight from a matrix of any floating type, on the matrix's device."""

    def encode_on_host(self, matrix: NDArray[Any], device: Any = None) -> Weight:
        """Makes a weight on the host. The device encodes it in blocks, which spares its memory."""
        blocks = np.array_split(matrix, -(-2 * matrix.nbytes // BYTES_AHEAD))
        return self.join([jax.device_get(self.encode(jax.device_put(b, device))) for b in blocks])

    def dtype_of(self, weight: Weight) -> Any:
        """Returns the NumPy dtype that products with this weight are computed in."""
        return self.dtype

    def can_keep(self, dtype: DTypeLike, *, narrow: bool = False) -> bool:
        """Returns whether an array of this type can be a weight as it is.

        With `narrow`, it may have fewer bits than `dtype`, as its kernels widen what they read.
        """
        return False

    def widened(self, weight: Weight) -> Weight:
        """Returns a weight that was kept narrow in the form that XLA needs."""
        return weight

    @abc.abstractmethod
    def dequantize(self, weight: Weight) -> NDArray[Any]:
        """Returns the matrix that a weight on the host stands for."""

    @abc.abstractmethod
    def rows(self, weight: Weight, ids: jax.Array) -> jax.Array:
        """Looks up ids [tokens], and returns float32 [tokens, in]."""

    def arranged(
        self, x: jax.Array, weight: Weight, matrices: jax.Array | None = None
    ) -> tuple[jax.Array, Weight]:
        """Returns x [tokens, in] and the weight with their columns lined up, as kernels need.

        If the weight holds several matrices, `matrices` [tokens] names the one of each token.
        """
        return x, weight

    @abc.abstractmethod
    def temporary_bytes(self, shape: tuple[int, ...], *, on_gpu: bool) -> int:
        """Returns the size of any copy of a weight that XLA's product makes."""

    def expert_bytes(self, shape: tuple[int, ...]) -> int:
        """Returns what XLA's grouped product copies on a card for each tile, given one matrix."""
        stored: int = sum(a.size * a.dtype.itemsize for a in jax.tree.leaves(self.empty(shape)))
        return stored + self.temporary_bytes(shape, on_gpu=True)

    def for_shard(self, split: Split, shards: int) -> "WeightFormat":
        """Returns the format of one shard's part."""
        return self

    def format_of(self, rows: slice) -> "WeightFormat":
        """Returns the format of a `piece`."""
        return self

    # The remaining methods cut and join weights on the host, and change no value.

    def piece(self, weight: Weight, rows: slice) -> Weight:
        """Returns the rows that one of a checkpoint's tensors fills."""
        return jax.tree.map(lambda array: array[rows], weight)

    def join(self, pieces: Sequence[Weight]) -> Weight:
        """Joins pieces by rows."""
        if len(pieces) == 1:
            return pieces[0]
        return jax.tree.map(lambda *arrays: np.concatenate(arrays), *pieces)

    def replaced(self, old: Weight, rows: slice, matrix: NDArray[Any]) -> Weight:
        """Returns a weight in which a piece is encoded from a new matrix, and the rest is kept."""
        before, after = slice(0, rows.start), slice(rows.stop, old.shape[0])
        new = self.encode_on_host(matrix)
        return self.join([self.piece(old, before), new, self.piece(old, after)])

    def part(self, weight: Weight, split: Split, shard: int, shards: int) -> Weight:
        """Returns one shard's part of a whole weight."""
        return jax.tree.map(lambda array: split.part(array, shard, shards), weight)

    def whole(self, parts: Sequence[Weight], split: Split) -> Weight:
        """Undoes `part`."""
        return jax.tree.map(lambda *arrays: split.whole(arrays), *parts)


def padded_on_a_card(shape: tuple[int, ...]) -> int:
    """Counts the values that a card copies to pad a matrix whose sides do not suit its cores."""
    rows, columns = shape
    return (rows + 16) * (columns + 16) if rows % 16 or columns % 16 else 0
