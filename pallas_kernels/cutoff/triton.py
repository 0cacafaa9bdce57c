"""The exact cut-off of top-k and top-p, on Pallas's Triton backend, for sm_80 and newer.

A program takes one row of logits. It weighs them against a few pivots, copies out those
between the two pivots that enclose the answer, and goes on with the copy until one value is
left. So a filter reads its row twice, and a row that does not ask for it is not read.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from pallas_kernels.common import Ref

Read = Callable[[jax.Array], jax.Array]  # A line's index to its values [lanes]; gaps are -inf.
Weigh = Callable[[jax.Array], jax.Array]
Lists = tuple[jax.Array, jax.Array, jax.Array]  # Each lane's count, minimum and maximum.
T = TypeVar("T")

_PIVOTS = 8
_FIRST_SPAN = 16.0  # The first pivots lie this far below the peak, in nats. Any value is exact.


class _Search(NamedTuple):
    """Describes the values that may still be the answer, which lanes list in the scratch row."""

    counts: jax.Array  # [lanes]
    low: jax.Array
    high: jax.Array
    target: jax.Array  # The weight that the answer and the values above it must reach.


@dataclasses.dataclass(frozen=True)
class TritonCutoff:
    """Finds the lowest logit that top-k and top-p keep in each row, with a Triton kernel."""

    lanes: int = 1024  # One per thread. With more, values would cross threads to be stored.
    lines: int = 8  # Loads in flight together.
    interpret: bool = False

    def __call__(
        self,
        logits: jax.Array,
        floor: jax.Array,
        peak: jax.Array,
        sharpness: jax.Array,
        top_k: jax.Array,
        top_p: jax.Array,
    ) -> jax.Array:
        """Raises floor [rows] to the lowest logit that top-k, then top-p keeps.

        logits is float32 [rows, vocabulary], and the rest [rows]. A token weighs
        exp((logit - peak) * sharpness). top_k=0 keeps everything, as does a top_p of 0 or 1.
        """
        rows, vocab = logits.shape
        raised: jax.Array = pl.pallas_call(
            self._kernel,
            out_shape=(
                jax.ShapeDtypeStruct((rows,), jnp.float32),
                jax.ShapeDtypeStruct((rows, vocab + -vocab % self.lanes), jnp.float32),
            ),
            grid=(rows,),
            compiler_params=plt.CompilerParams(num_warps=max(self.lanes // 32, 1), num_stages=1),
            interpret=self.interpret,
            name="cutoff",
        )(logits, floor, peak, sharpness, top_k, top_p)[0]
        return raised

    def _kernel(self, logits_ref: Ref, *refs: Ref) -> None:
        row, (*setting_refs, out_ref, scratch_ref) = pl.program_id(0), refs
        floor, peak, sharpness, top_k, top_p = (ref[row] for ref in setting_refs)

        # One loop over both filters makes half the code to compile.
        def apply_filter(index: jax.Array, floor: jax.Array) -> jax.Array:
            by_count, one = index == 0, jnp.float32(1)

            def weigh(x: jax.Array) -> jax.Array:
                return jnp.where(by_count, one, jnp.exp((x - peak) * sharpness))

            def target_of(total: jax.Array) -> jax.Array:
                return jnp.where(by_count, top_k.astype(jnp.float32), top_p * total)

            span = peak - _FIRST_SPAN / jnp.where(by_count, one, sharpness), peak
            return self._select(logits_ref, scratch_ref, row, floor, span, weigh, target_of)

        first, last = (
            (top_k <= 0).astype(jnp.int32),
            1 + ((top_p > 0) & (top_p < 1)).astype(jnp.int32),
        )
        out_ref[row] = lax.fori_loop(first, last, apply_filter, floor)

    def _select(
        self,
        logits_ref: Ref,
        scratch_ref: Ref,
        row: jax.Array,
        floor: jax.Array,
        span: tuple[jax.Array, jax.Array],
        weigh: Weigh,
        target_of: Weigh,
    ) -> jax.Array:
        """Returns the largest t >= floor whose logits >= t weigh at least target_of(the total)."""
        vocab, lane = logits_ref.shape[1], jnp.arange(self.lanes)

        def read_logits(line: jax.Array) -> jax.Array:
            token = line * self.lanes + lane
            x = plt.load(logits_ref.at[row, token], mask=token < vocab, other=-jnp.inf)
            return jnp.where((x >= floor) & (x < jnp.inf), x, -jnp.inf)

        def keep(x: jax.Array, line: jax.Array, mask: jax.Array) -> None:
            plt.store(scratch_ref.at[row, line * self.lanes + lane], x, mask=mask)

        def narrow_again(search: _Search) -> _Search:
            def read(line: jax.Array) -> jax.Array:
                listed = scratch_ref.at[row, line * self.lanes + lane]
                return plt.load(listed, mask=line < search.counts, other=-jnp.inf)

            depth, span = search.counts.max(), (search.low, search.high)
            return self._narrow(read, keep, depth, span, weigh, lambda _: search.target)

        depth = jnp.int32(pl.cdiv(vocab, self.lanes))
        search = self._narrow(read_logits, keep, depth, span, weigh, target_of)
        search = lax.while_loop(lambda search: search.low < search.high, narrow_again, search)
        return jnp.maximum(floor, search.high)

    def _narrow(
        self,
        read: Read,
        keep: Callable[[jax.Array, jax.Array, jax.Array], None],
        depth: jax.Array,
        span: tuple[jax.Array, jax.Array],
        weigh: Weigh,
        target_of: Weigh,
    ) -> _Search:
        """Runs one round of the search, which keeps only the values between two pivots.

        After the first round the lowest value is a pivot, so each round drops at least that one.
        """
        low, high = span
        stride = high * (1 / _PIVOTS) - low * (1 / _PIVOTS)
        edges = [jnp.float32(-jnp.inf), low, *(low + stride * i for i in range(1, _PIVOTS))]

        def add(x: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
            weight = weigh(x)
            return [jnp.where(x > e, s + weight, s) for e, s in zip(edges, sums, strict=True)]

        zeros = jnp.zeros(self.lanes, jnp.float32)
        total, *masses = (s.sum() for s in self._scan(read, depth, add, [zeros] * len(edges)))
        target = target_of(total)
        below, above, spent = edges[0], jnp.float32(jnp.inf), jnp.float32(0)
        for pivot, mass in zip(edges[1:], masses, strict=True):
            reached = mass >= target
            below = jnp.where(reached, pivot, below)
            above = jnp.where(reached, above, jnp.minimum(above, pivot))
            spent = jnp.where(reached, spent, jnp.maximum(spent, mass))

        def copy(x: jax.Array, state: Lists) -> Lists:
            counts, lows, highs = state
            inside = (x > below) & (x <= above)
            keep(x, counts, inside)
            return (
                counts + inside.astype(jnp.int32),
                jnp.where(inside, jnp.minimum(lows, x), lows),
                jnp.where(inside, jnp.maximum(highs, x), highs),
            )

        empty = jnp.zeros(self.lanes, jnp.int32), zeros + jnp.inf, zeros - jnp.inf
        counts, lows, highs = self._scan(read, depth, copy, empty)
        if not self.interpret:
            plt.debug_barrier()  # Another thread may read a lane's list next.
        return _Search(counts, lows.min(), highs.max(), jnp.maximum(target - spent, 1e-37))

    def _scan(self, read: Read, depth: jax.Array, fold: Callable[[jax.Array, T], T], state: T) -> T:
        """Folds the first `depth` lines into `state`, loading `lines` of them at a time."""

        def step(index: jax.Array, state: T) -> T:
            for x in [read(index * self.lines + line) for line in range(self.lines)]:
                state = fold(x, state)
            return state

        steps = lax.div(depth + self.lines - 1, jnp.int32(self.lines))
        folded: T = lax.fori_loop(0, steps, step, state)
        return folded
