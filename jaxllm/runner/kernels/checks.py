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


class Comparison(Check):
    """Checks a kernel with one of the functions below, which takes it and the other arguments."""

    def __init__(self, compare: Callable[..., None], *arguments: object) -> None:
        self.compare, self.arguments = compare, arguments

    def __repr__(self) -> str:
        return f"{self.compare.__name__}{self.arguments!r}"

    def run(self) -> Timings:
        self.compare(*self.arguments)
        return []


def cutoff(kernel: Callable[..., jax.Array]) -> None:
    """Checks a top-k and top-p kernel against a sort."""
    require(cutoff_reference.CutoffCase.random(12, 20000).error(kernel), cutoff_reference.TOLERANCE)


def adapters(product: GroupedProduct, rank: int, dtype: str) -> None:
    """Checks a LoRA kernel on a small bucket and a large one, whose tiles differ."""
    for tokens in 16, 1024:
        used = [-1, *[0] * (tokens // 2), *[product.slots - 1] * 3]
        error = lora_reference.error(product, used, tokens, dtype, rank, *lora_reference.EVEN_SIZES)
        require(error, lora_reference.TOLERANCE[dtype])


def gated(kernel: GroupedMatmul, dtype: str) -> None:
    """Checks the product with one plain matrix, which ends with a gating."""
    for _, error in experts_reference.gated_errors(kernel, dtype):
        require(error, experts_reference.TOLERANCE)


def experts(kernel: GroupedMatmul, dtype: str) -> None:
    """Checks the kernels for experts: the router's, the routing, and each form of the product."""
    for _, error in experts_reference.errors(kernel, dtype):
        require(error, experts_reference.TOLERANCE)


def quantised(kernel: GroupedMatmul, layouts: Sequence[Layout], dtype: str, experts: bool) -> None:
    """Checks the product with quantised matrices of some layouts, alone or as experts too."""
    for layout in layouts:
        for _, error in experts_reference.quantised_errors(kernel, layout, dtype, experts=experts):
            require(error, experts_reference.TOLERANCE)


def delta_net(net: DeltaNet, dtype: str) -> None:
    """Checks a kernel for recurrent layers, beside prompts and in a step that only decodes."""
    few = dataclasses.replace(net, max_seqs=8)
    error = delta_net_reference.error(few, 200, dtype)  # Prompts span several chunks.
    require(error, delta_net_reference.tolerance(few, dtype))


def require(error: float, tolerance: float) -> None:
    """Raises unless an error is within its tolerance. NaN is not."""
    if not error < tolerance:
        raise ArithmeticError(f"it is off by {error:.2g}")
