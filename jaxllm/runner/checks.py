"""Compares kernels with NumPy, and times those that compete. `autotune` runs them in a child."""

import abc
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.attention import AttentionSpec, PagedAttention, Queries
from pallas_kernels.attention import reference as attention_reference
from pallas_kernels.cutoff import reference as cutoff_reference
from pallas_kernels.delta_net import DeltaNet
from pallas_kernels.delta_net import reference as delta_net_reference
from pallas_kernels.experts import ExpertProduct
from pallas_kernels.experts import reference as experts_reference
from pallas_kernels.lora import GroupedProduct
from pallas_kernels.lora import reference as lora_reference
from pallas_kernels.quantised.reference import Layout

# For each bucket that was tried, the seconds of each variant. One that does not compile has None.
Timings = list[list[float | None]]

# The checked step has a sequence for each (query tokens, context length including them).
_CHECKED = (1, 700), (2, 530), (1, 1), (11, 300), (3, 3), (70, 200), (1, 17)
_SHARED_POSITIONS = 512  # The second starts with so many of the first's.
_TIMED_PROMPT = 512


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
        _require(error, cutoff_reference.TOLERANCE)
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
            _require(error, lora_reference.TOLERANCE[self.dtype])
        return []


@dataclasses.dataclass(frozen=True)
class ExpertCheck(Check):
    """Checks the kernels for experts: the router's, the routing, and each form of the product."""

    product: ExpertProduct
    dtype: str

    def run(self) -> Timings:
        for _, error in experts_reference.errors(self.product, self.dtype):
            _require(error, experts_reference.TOLERANCE)
        return []


@dataclasses.dataclass(frozen=True)
class QuantisedCheck(Check):
    """Checks the product with quantised matrices of some layouts, alone or as experts too."""

    product: ExpertProduct
    layouts: tuple[Layout, ...]
    dtype: str
    experts: bool

    def run(self) -> Timings:
        for layout in self.layouts:
            arguments = self.product, layout, self.dtype
            for _, error in experts_reference.quantised_errors(*arguments, experts=self.experts):
                _require(error, experts_reference.TOLERANCE)
        return []


@dataclasses.dataclass(frozen=True)
class DeltaNetCheck(Check):
    """Checks a kernel for recurrent layers, beside prompts and in a step that only decodes."""

    net: DeltaNet
    dtype: str

    def run(self) -> Timings:
        few = dataclasses.replace(self.net, max_seqs=8)
        error = delta_net_reference.error(few, 200, self.dtype)  # Prompts span several chunks.
        _require(error, delta_net_reference.tolerance(few, self.dtype))
        return []


@dataclasses.dataclass(frozen=True)
class AttentionCheck(Check):
    """Checks and times each variant of an attention backend, on a decode and a prefill bucket.

    In each bucket, one compiled program serves both the check and the timing.
    """

    attention: PagedAttention
    budget: int  # The engine's largest bucket.
    kv_cache_bytes: int = 2**28  # A card's L2 cache holds only a fraction of this.

    @functools.cached_property
    def _steps(self) -> list["_Step"]:
        spec = self.attention.spec
        buckets = [min(spec.decode_tokens, 128)]
        if not spec.may_be_decode(self.budget):
            buckets.append(min(self.budget, max(2048, 2 * spec.decode_tokens)))
        if spec.fixed_order:  # Such an engine has one bucket.
            buckets = [self.budget]
        return [_Step(spec, tokens, self.kv_cache_bytes) for tokens in buckets]

    def compilations(self) -> Sequence[Callable[[], object]]:
        variants = self.attention.variants()
        return [functools.partial(s.program, each) for s in self._steps for each in variants]

    def run(self) -> Timings:
        return [step.seconds(self.attention.variants()) for step in self._steps]


class _Step:
    """Holds the shapes of one bucket, with a step to check and a step to time."""

    def __init__(self, spec: AttentionSpec, tokens: int, kv_cache_bytes: int) -> None:
        self._spec, self._tokens = spec, tokens
        decodes = spec.may_be_decode(tokens)
        seqs = min(tokens if decodes else max(tokens // _TIMED_PROMPT, 1), spec.max_seqs)
        count = 1 if decodes else tokens // seqs
        rows, counts = np.arange(seqs, dtype=np.int32), np.full(seqs, count, np.int32)
        # Decoding sequences have uneven contexts, and a prompt's chunk has one before it.
        longest = kv_cache_bytes // spec.page_bytes // seqs * spec.page_size if decodes else 0
        longest = max(longest, 2 * count)
        lengths = np.linspace(longest, longest // 2 if decodes else longest, seqs).astype(np.int32)
        self._timed = Queries(rows * counts, counts, lengths - counts, rows)
        self._checked: list[tuple[int, int]] = []
        for count, length in _CHECKED:
            room = tokens - sum(each for each, _ in self._checked)
            if count <= room and len(self._checked) < spec.max_seqs:
                self._checked.append((count, length))
        columns = -(-longest // spec.page_size)
        needed = [-(-length // spec.page_size) for _, length in self._checked]
        self._pages = max(seqs * columns, sum(needed) + 1)
        self._table_shape = spec.max_seqs, max(columns, *needed)
        self._programs: dict[PagedAttention, Any] = {}

    def program(self, variant: PagedAttention) -> Any:
        """Returns the compiled variant, or the exception that compiling it raised."""
        if variant not in self._programs:
            spec, of = self._spec, jax.ShapeDtypeStruct
            q = of((self._tokens, spec.kv_heads, spec.group, spec.head_dim), spec.dtype)
            ints = of(self._table_shape, "int32"), of((variant.work_size(self._tokens),), "int32")
            sinks = of((spec.kv_heads, spec.group), "float32") if spec.sinks else None
            try:
                lowered = jax.jit(variant.attend).lower(
                    q, variant.kv_cache_type(self._pages), *ints, sinks
                )
                self._programs[variant] = lowered.compile()
            except Exception as error:  # Whatever a compiler raises.
                self._programs[variant] = error
        return self._programs[variant]

    def seconds(self, variants: Sequence[PagedAttention]) -> list[float | None]:
        """Checks each variant, and returns its seconds per call, or None if it does not compile."""
        programs = [self.program(variant) for variant in variants]
        if all(isinstance(program, Exception) for program in programs):
            raise programs[0]
        shared = [
            _SHARED_POSITIONS // self._spec.page_size * (each == _CHECKED[1])
            for each in self._checked
        ]
        case = attention_reference.Case.random(self._spec, self._checked, self._tokens, shared)
        return [
            None if isinstance(program, Exception) else self._checked_and_timed(each, case)
            for each, program in zip(variants, programs, strict=True)
        ]

    def _checked_and_timed(self, variant: PagedAttention, case: attention_reference.Case) -> float:
        attend, q = self.program(variant), jnp.asarray(case.q)
        kv_cache = _padded(
            variant.as_kv_cache(case.kv_cache), variant.kv_cache_type(self._pages).shape
        )
        tables = _padded(case.tables, self._table_shape)
        sinks = jax.device_put(case.sinks)
        listed = variant.list_work(case.queries, self._tokens, case.tables)
        out = attend(q, kv_cache, tables, listed, sinks)
        _require(case.error_of(out), attention_reference.TOLERANCE[self._spec.dtype])

        pages = np.random.default_rng(0).permutation(self._pages).astype(np.int32)
        tables = jnp.asarray(np.resize(pages, self._table_shape))
        work, best = jnp.asarray(variant.list_work(self._timed, self._tokens)), math.inf
        for _ in range(4):
            begun = time.perf_counter()
            jax.block_until_ready([attend(q, kv_cache, tables, work, sinks) for _ in range(4)])
            best = min(best, time.perf_counter() - begun)
        return best / 4


def _padded(array: Any, shape: tuple[int, ...]) -> jax.Array:
    return jnp.pad(array, [(0, full - has) for full, has in zip(shape, array.shape, strict=True)])


def _require(error: float, tolerance: float) -> None:
    if not error < tolerance:
        raise ArithmeticError(f"it is off by {error:.2g}")
