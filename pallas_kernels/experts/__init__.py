"""The routing and the grouped product of a mixture of experts."""

from pallas_kernels.experts.gating import ClampedGating, Gating, GeluGating
from pallas_kernels.experts.mma import GroupedMatmul
from pallas_kernels.experts.routing import Routes, padded_rows, route

__all__ = [
    "ClampedGating",
    "Gating",
    "GeluGating",
    "GroupedMatmul",
    "Routes",
    "padded_rows",
    "route",
]
