"""Defines a quantised matrix. Its functions take NumPy's arrays as well as JAX's."""

import dataclasses
import enum
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

Array = Any  # NumPy's or JAX's.

# NVFP4 has scales of this type, which hold the bits of e4m3 floats, for groups of so many weights.
BYTE_SCALES, NVFP4_GROUP = "uint8", 16

_E2M1 = 0, 0.5, 1, 1.5, 2, 3, 4, 6
# The quantiles of a normal distribution that Dettmers et al. (2023) chose for QLoRA.
_NF4 = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
    -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
    0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941,
    0.7229568362236023, 1.0,
)  # fmt: skip


class Code(enum.StrEnum):
    """Says which number each pattern of bits stands for."""

    UINT4 = "uint4"
    UINT8 = "uint8"
    E2M1 = "e2m1"  # The 4-bit float of MXFP4 and NVFP4.
    E4M3 = "e4m3"  # The usual 8-bit float. Its NaN is not allowed.
    NF4 = "nf4"

    @property
    def bits(self) -> int:
        return 8 if self in (Code.UINT8, Code.E4M3) else 4

    @property
    def is_integer(self) -> bool:
        return self in (Code.UINT4, Code.UINT8)

    @property
    def values(self) -> NDArray[np.float32]:
        """The number that each code stands for: [2 ** bits]."""
        tables = {Code.E2M1: (*_E2M1, *(-value for value in _E2M1)), Code.NF4: _NF4}
        if self in tables:
            return np.array(tables[self], np.float32)
        return self.decode(np.arange(2**self.bits, dtype=np.uint8))  # type: ignore[no-any-return]

    def decode(self, codes: Array) -> Array:
        """Maps uint8 codes, one in each byte, to float32."""
        if self.is_integer:
            return codes.astype(np.float32)
        if self is Code.E4M3:
            return codes.view(jnp.float8_e4m3fn).astype(np.float32)
        return codes.__array_namespace__().take(self.values, codes, mode="clip")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class QuantisedMatrix:
    """Holds a matrix [rows, inputs], each of whose weights is (code's value - zero) * scale.

    A row is cut into groups of `group` weights, which share a scale and a zero. Each group is
    padded to a multiple of 8, and the last one to the size of the others. A byte holds one code, or
    two with the first in its lower half. Several matrices of one shape may lie end to end.

    Scales of a single byte span too small a range, so they come with a global scale that multiplies
    them. Each row has its own copy of that, since the rows may come from several tensors.
    """

    codes: Array  # uint8 [rows, groups * padded group * bits / 8]
    scales: Array  # float32, float16, bfloat16 or `BYTE_SCALES` [rows, groups]
    zeros: Array | None  # uint8 [rows, groups], which only integer codes have.
    # int32 [matrices, inputs]: the input that each column multiplies, if they are out of order.
    order: Array | None
    code: Code = dataclasses.field(metadata={"static": True})
    group: int = dataclasses.field(metadata={"static": True})
    inputs: int = dataclasses.field(metadata={"static": True})
    # Whether a card that multiplies 8-bit floats is to round the inputs to them.
    float8_inputs: bool = dataclasses.field(default=False, metadata={"static": True})
    global_scales: Array | None = None  # float32 [rows, 1], which only `BYTE_SCALES` have.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape[0], self.inputs

    def rows(self, index: Any) -> "QuantisedMatrix":
        """Returns the rows that a slice or an array of indices picks, with the same `order`."""
        own = jax.tree.map(lambda part: part[index], dataclasses.replace(self, order=None))
        return dataclasses.replace(own, order=self.order)  # type: ignore[no-any-return]

    def arranged(self, x: jax.Array, matrices: jax.Array | None = None) -> jax.Array:
        """Orders and pads the columns of x [tokens, inputs] as those of `decoded` are.

        Where there are several matrices, `matrices` [tokens] names the one of each token.
        """
        if self.order is not None:
            order = self.order if matrices is None else self.order.at[matrices].get(mode="clip")
            x = jnp.take_along_axis(x, order, axis=1, mode="fill", fill_value=0)
        return padded(x, self.group)  # type: ignore[no-any-return]

    def decoded(self) -> Array:
        """Returns the float32 weights [rows, groups * padded group], in their stored order."""
        values = self.code.decode(unpack(self.codes, self.code.bits))
        values = values.reshape(*self.scales.shape, -1)
        if self.zeros is not None:
            values = values - self.zeros.astype(np.float32)[..., None]
        if self.global_scales is None:
            scales = self.scales.astype(np.float32)
        else:
            scales = Code.E4M3.decode(self.scales) * self.global_scales
        return (values * scales[..., None]).reshape(len(values), -1)


def padded_group(group: int) -> int:
    return -(-group // 8) * 8


def in_groups(array: Array, group: int) -> Array:
    """Maps [rows, inputs] to [rows, groups, group], filling the last group with zeros."""
    if rest := -array.shape[1] % group:
        array = array.__array_namespace__().pad(array, ((0, 0), (0, rest)))
    return array.reshape(len(array), -1, group)


def padded(array: Array, group: int) -> Array:
    """Maps [rows, inputs] to [rows, groups * padded group]."""
    groups = in_groups(array, group).reshape(-1, group)
    return in_groups(groups, padded_group(group)).reshape(len(array), -1)


def unpadded(array: Array, group: int, inputs: int) -> Array:
    """Undoes `padded`."""
    groups = array.reshape(len(array), -1, padded_group(group))[..., :group]
    return groups.reshape(len(array), -1)[:, :inputs]


def pack(codes: Array, bits: int) -> Array:
    """Maps uint8 codes [rows, n] to bytes [rows, n * bits / 8]."""
    return codes if bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4


def unpack(packed: Array, bits: int) -> Array:
    """Undoes `pack`."""
    if bits == 8:
        return packed
    if isinstance(packed, np.ndarray):  # NumPy is slow along a short last axis.
        wide = packed.astype("<u2", order="C")
        return ((wide | wide << 4) & 0x0F0F).view(np.uint8)
    return (packed[..., None] >> np.array([0, 4], np.uint8) & 15).reshape(len(packed), -1)
