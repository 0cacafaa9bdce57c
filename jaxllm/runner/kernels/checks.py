"""Compares kernels with NumPy. `autotune` runs these checks in a child process."""

import abc
import dataclasses
from collections.abc import Callable, Sequence

import jax

from pallas_kernels.cutoff import reference as cutoff_reference
from pallas_kernels.delta_net import DeltaNet
from pallas_kernels.delta_net import reference as delta_net_reference
from pallas_kernels.experts import GroupedMatmul
from pallas_kernels.experts import reference as experts_reference
from pallas_kernels.lora import GroupedProduct
from pallas_kernels.lora import reference as lora_reference
from pallas_kernels.quantised.reference import Layout

# For each bucket that was tried, the seconds of each variant. One that does not compile has None,
# and one that was too slow to be timed in full has infinity.
Timings = list[list[float | None]]


class Check(abc.ABC):
    """The base class of kernel checks. A check is pickled, and its `repr` is its identity."""

    def compilations(self) -> Sequence[Callable[[], object]]:
        """Lists work that `run` would do and that threads may do before. It runs no kernel."""
        return ()

    @abc.abstractmethod
    def run(self) -> Timings:
        """Runs the kernel, and returns any timings. Raises if the kernel's result is wrong."""


@dataclasses.dataclass(frozen=True)
class CutoffCheck(Check):
    """Checks a top-k and top-p kernel against a sort."""

    cutoff: Callable[..., jax.Array]

    def run(self) -> Timings:
        error = cutoff_reference.CutoffCase.random(12, 20000).error(self.cutoff)
        require(error, cutoff_reference.TOLERANCE)
        return []


@dataclasses.dataclass(frozen=True)
class ProductCheck(Check):
    """Checks a LoRA kernel on a small bucket and a large one."""

    product: GroupedProduct
    rank: int
    dtype: str

    def run(self) -> Timings:
        for tokens in 16, 1024:  # Their tiles differ.
            used = [-1, *[0] * (tokens // 2), *[self.product.slots - 1] * 3]
            error = lora_reference.error(self.product, used, tokens, self.dtype, self.rank)
            require(error, lora_reference.TOLERANCE[self.dtype])
        return []


@dataclasses.dataclass(frozen=True)
class ExpertCheck(Check):
    """Checks the kernels for experts: the router's, the routing, and each form of the product."""

    product: GroupedMatmul
    dtype: str

    def run(self) -> Timings:
        for _, error in experts_reference.errors(self.product, self.dtype):
            require(error, experts_reference.TOLERANCE)
        return []


@dataclasses.dataclass(frozen=True)
class QuantisedCheck(Check):
    """Checks the product with quantised matrices of some layouts, alone or as experts too."""

    product: GroupedMatmul
    layouts: tuple[Layout, ...]
    dtype: str
    experts: bool

    def run(self) -> Timings:
        for layout in self.layouts:
            arguments = self.product, layout, self.dtype
            for _, error in experts_reference.quantised_errors(*arguments, experts=self.experts):
                require(error, experts_reference.TOLERANCE)
        return []


@dataclasses.dataclass(frozen=True)
class DeltaNetCheck(Check):
    """Checks a kernel for recurrent layers, beside prompts and in a step that only decodes."""

    net: DeltaNet
    dtype: str

    def run(self) -> Timings:
        few = dataclasses.replace(self.net, max_seqs=8)
        error = delta_net_reference.error(few, 200, self.dtype)  # Prompts span several chunks.
        require(error, delta_net_reference.tolerance(few, self.dtype))
        return []


def require(error: float, tolerance: float) -> None:
    """Raises unless an error is within its tolerance. NaN is not."""
    if not error < tolerance:
        raise ArithmeticError(f"it is off by {error:.2g}")
