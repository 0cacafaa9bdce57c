"""The interface of a weight format."""

import abc
import dataclasses
from typing import Any, ClassVar

import jax
from jax.typing import DTypeLike
from numpy.typing import NDArray

from pallas_kernels.native.calls import Rows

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
    """Stores a matrix [out, in] and computes with it. Each `nnx.Param` names its `format`."""

    dtype: Any  # The NumPy dtype of the matrix that a weight stands for.

    trainable: ClassVar[bool]  # Whether its weights are plain arrays, which have gradients.
    product_copies: ClassVar[int]  # Float32 arrays of the result's shape that XLA's product holds.

    @abc.abstractmethod
    def empty(self, shape: tuple[int, ...]) -> Weight:
        """Returns a weight whose arrays are only shapes."""

    @abc.abstractmethod
    def encode(self, matrix: jax.Array) -> Weight:
        """Makes a weight from a matrix of any floating type, on the matrix's device."""

    def dtype_of(self, weight: Weight) -> Any:
        """Returns the NumPy dtype that products with this weight are computed in."""
        return self.dtype

    def can_keep(self, dtype: DTypeLike, *, native: bool = False) -> bool:
        """Returns whether an array of this type can be a weight as it is.

        With `native`, only the native kernels will multiply it.
        """
        return False

    def widened(self, weight: Weight) -> Weight:
        """Returns a weight that was kept for the native kernels in the form that XLA needs."""
        return weight

    @abc.abstractmethod
    def dequantize(self, weight: Weight) -> NDArray[Any]:
        """Returns the matrix that a weight on the host stands for. Encoding it loses nothing."""

    @abc.abstractmethod
    def rows(self, weight: Weight, ids: jax.Array) -> jax.Array:
        """Looks up ids [tokens], and returns float32 [tokens, in]."""

    @abc.abstractmethod
    def matmul(
        self, x: jax.Array, weight: Weight, dtype: DTypeLike, native: Rows | None = None
    ) -> jax.Array:
        """Multiplies x [tokens, in], summing in float32, and returns [tokens, out] of `dtype`.

        It runs on XLA unless it is given the native kernels.
        """

    @abc.abstractmethod
    def temporary_bytes(self, shape: tuple[int, ...], *, on_gpu: bool) -> int:
        """Returns the size of any copy of a weight that XLA's product makes."""


def padded_on_a_card(shape: tuple[int, ...]) -> int:
    """Counts the values that a card copies to pad a matrix whose sides do not suit its cores."""
    rows, columns = shape
    return (rows + 16) * (columns + 16) if rows % 16 or columns % 16 else 0
