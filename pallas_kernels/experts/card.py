"""What the product kernel shares with `GroupedMatmul`, which imports it only when it is traced."""

from typing import Protocol

from pallas_kernels.common import Target
from pallas_kernels.quantised import QuantisedMatrix

BLOCK = 64  # A program takes so many inputs at a time, and has so many outputs, or twice that.


class Card(Protocol):
    """Holds the part of `GroupedMatmul` that decides how a product is divided."""

    @property
    def cores(self) -> int: ...

    @property
    def target(self) -> Target: ...

    def in_float8(self, weights: QuantisedMatrix) -> bool: ...
