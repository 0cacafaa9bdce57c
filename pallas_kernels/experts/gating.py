"""The ways in which an expert joins its gate with its up projection, in forms that a kernel has."""

import dataclasses
import math
from typing import ClassVar

import jax
from jax import lax

from pallas_kernels.common import maximum, minimum


@dataclasses.dataclass(frozen=True)
class Gating:
    """Multiplies the up projection by the gate's SiLU. Subclasses join them in other ways."""

    # Whether an expert's matrix has the rows of the two in turn. Otherwise the gate's come first.
    interleaved: ClassVar[bool] = False

    def __call__(self, gate: jax.Array, up: jax.Array) -> jax.Array:
        """Joins two float32 arrays of one shape, element by element."""
        return gate * lax.logistic(gate) * up


@dataclasses.dataclass(frozen=True)
class GeluGating(Gating):
    """Uses the tanh form of GELU. It is written as a sigmoid, since a card's fast tanh is rough."""

    def __call__(self, gate: jax.Array, up: jax.Array) -> jax.Array:
        cubic = gate + 0.044715 * gate * gate * gate
        return gate * lax.logistic(math.sqrt(8 / math.pi) * cubic) * up


@dataclasses.dataclass(frozen=True)
class ClampedGating(Gating):
    """The gating of gpt-oss, which limits both parts and adds 1 to the up projection."""

    alpha: float
    limit: float
    interleaved = True

    def __call__(self, gate: jax.Array, up: jax.Array) -> jax.Array:
        gate, up = minimum(gate, self.limit), minimum(maximum(up, -self.limit), self.limit)
        return gate * lax.logistic(self.alpha * gate) * (up + 1)
