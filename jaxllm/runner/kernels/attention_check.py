"""Compares an attention backend with NumPy, and times its variants, which compete."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.runner.kernels.checks import Check, Timings, require
from pallas_kernels.attention import AttentionSpec, PagedAttention, Queries
from pallas_kernels.attention import reference as attention_reference
from pallas_kernels.attention.write_reference import WriteCase
from pallas_kernels.compiling import jit

# The checked step has a sequence for each (query tokens, context length including them).
_CHECKED = (1, 700), (2, 530), (1, 1), (11, 300), (3, 3), (70, 200), (1, 17), (17, 1540)
_SHARED_POSITIONS = 512  # The second starts with so many of the first's.
_WRITTEN_TOKENS = 37  # They fill several programs, and the last only in part.
_TIMED_PROMPT = 512
# The timed step grows through these fractions of its size, for as long as the device keeps up. A T4
# should need a few milliseconds for the whole, and a simulated card would need minutes.
_FRACTIONS = 256, 16, 1
_SLOW_SECONDS = 0.02


@dataclasses.dataclass(frozen=True)
class AttentionCheck(Check):
    """Checks and times each variant of an attention backend, on a decode and a prefill bucket.

    In each bucket, one compiled program serves both the check and the timing. A backend's
    `write_projection` is checked too.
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
        spec = self.attention.spec
        case = WriteCase.random(spec, _WRITTEN_TOKENS)
        if written := case.run(self.attention):
            require(case.error_of(written), attention_reference.TOLERANCE[spec.dtype])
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
            distances = spec.kv_heads, spec.group, 2 * spec.bias_reach + 1
            bias = of(distances, "float32") if spec.bias_reach else None
            try:
                lowered = jit(variant.attend).lower(
                    q, variant.kv_cache_type(self._pages), *ints, sinks, bias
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
        first = variants[0]
        kv_cache = _padded(first.as_kv_cache(case.kv_cache), first.kv_cache_type(self._pages).shape)
        return [
            None
            if isinstance(program, Exception)
            else self._checked_and_timed(each, case, kv_cache)
            for each, program in zip(variants, programs, strict=True)
        ]

    def _checked_and_timed(
        self, variant: PagedAttention, case: attention_reference.Case, kv_cache: jax.Array
    ) -> float:
        attend, q = self.program(variant), jnp.asarray(case.q)
        tables = _padded(case.tables, self._table_shape)
        learnt = jax.device_put((case.sinks, case.bias))
        listed = variant.list_work(case.queries, self._tokens, case.tables)
        out = attend(q, kv_cache, tables, listed, *learnt)
        require(case.error_of(out), attention_reference.TOLERANCE[self._spec.dtype])

        pages = np.random.default_rng(0).permutation(self._pages).astype(np.int32)
        tables = jnp.asarray(np.resize(pages, self._table_shape))

        def seconds(fraction: int, calls: int, rounds: int) -> float:
            start, count, before, row = self._timed
            part = Queries(start, -(-count // fraction), before // fraction, row)
            work, best = jnp.asarray(variant.list_work(part, self._tokens)), math.inf
            for _ in range(rounds):
                begun = time.perf_counter()
                results = [attend(q, kv_cache, tables, work, *learnt) for _ in range(calls)]
                jax.block_until_ready(results)
                best = min(best, time.perf_counter() - begun)
            return best / calls

        if any(seconds(fraction, 1, 2) > _SLOW_SECONDS for fraction in _FRACTIONS):
            return math.inf
        return seconds(1, 4, 4)


def _padded(array: Any, shape: tuple[int, ...]) -> jax.Array:
    whole = np.zeros(shape, array.dtype)
    whole[tuple(map(slice, array.shape))] = array
    return jnp.asarray(whole)
