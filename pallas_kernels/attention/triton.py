"""Ragged paged attention on Pallas's Triton backend, for sm_80 and newer.

One program handles one work item for one key-value head. The rows of its products are the
tile's tokens times the heads of the group, so keys and values are read once for all of them.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from pallas_kernels.attention import float8
from pallas_kernels.attention import worklist as wl
from pallas_kernels.attention.base import (
    MASKED,
    AttentionSpec,
    Ints,
    PagedAttention,
    Queries,
    sink_weight,
)
from pallas_kernels.common import Ref, Softmax, div_rem


@dataclasses.dataclass(frozen=True)
class Tiling:
    """Holds the tunable sizes of the Triton kernel."""

    rows: int  # Query tokens times group, padded.
    block: int  # Positions read at a time.
    warps: int
    stages: int
    waves: int = 4  # Programs for each multiprocessor before contexts stop being split.


@dataclasses.dataclass(frozen=True)
class TritonAttention(PagedAttention):
    """Runs attention as two Triton kernels: one attends, and one merges split contexts."""

    cores: int = 132  # The card's multiprocessors.
    tiling: Tiling | None = None  # Overrides the choice by bucket.
    interpret: bool = False
    short_tiling: Tiling | None = None  # Overrides the choice for short tiles alone.

    def tiling_for(self, tokens: int) -> Tiling:
        """Picks short tiles for a bucket that a decode step can fill, and tall tiles otherwise."""
        if self.tiling:
            return self.tiling
        spec = self.spec
        row_bytes = pl.next_power_of_2(spec.head_dim) * jnp.dtype(spec.dtype).itemsize
        tall = tokens > max(pl.next_power_of_2(spec.max_seqs), 64) and spec.dtype != "float32"
        tall &= spec.head_dim <= 256  # A wider head's tall tiles would spill registers.
        if self.short_tiling and not tall:
            return self.short_tiling
        rows = max(64 if tall else 16, pl.next_power_of_2(spec.group))
        # The staged blocks must fit an L4's 99 KiB of shared memory, and tall tiles the registers.
        block = (8192 if tall else 16384) // row_bytes
        return Tiling(rows, block=min(64, max(16, block)), warps=4, stages=3)

    def variants(self) -> list[PagedAttention]:
        if self.tiling or self.short_tiling or self.spec.fixed_order:
            return [self]
        usual = self.tiling_for(1)
        others = (
            dataclasses.replace(usual, stages=2),
            dataclasses.replace(usual, block=max(usual.block // 2, 16), warps=2),
        )
        return [self, *(dataclasses.replace(self, short_tiling=other) for other in others)]

    def _work_list(self, tokens: int) -> wl.WorkList:
        tiling = self.tiling_for(tokens)
        tile = tiling.rows // self.spec.group
        return wl.WorkList(self.spec, tokens, tile, tiling.block, tiling.waves * self.cores)

    def work_size(self, tokens: int) -> int:
        return self._work_list(tokens).size

    def list_work(self, queries: Queries, tokens: int, tables: Ints | None = None) -> Ints:
        return self._work_list(tokens).fill(queries)

    def attend(
        self,
        q: jax.Array,
        kv_cache: jax.Array,
        tables: jax.Array,
        work: jax.Array,
        sinks: jax.Array | None = None,
        bias: jax.Array | None = None,
    ) -> jax.Array:
        spec, tiling, layout = self.spec, self.tiling_for(len(q)), self._work_list(len(q))
        items, merges = layout.split(work)
        scratch = (layout.max_parts, spec.kv_heads, tiling.rows)
        out_type = jax.ShapeDtypeStruct(q.shape, q.dtype)
        out, partial, log_total = pl.pallas_call(
            functools.partial(_attend_kernel, spec=spec, tiling=tiling),
            out_shape=(
                out_type,
                jax.ShapeDtypeStruct((*scratch, pl.next_power_of_2(spec.head_dim)), jnp.float32),
                jax.ShapeDtypeStruct(scratch, jnp.float32),
            ),
            grid=(layout.max_items * spec.kv_heads,),
            compiler_params=plt.CompilerParams(num_warps=tiling.warps, num_stages=tiling.stages),
            interpret=self.interpret,
            name="paged_attention",
        )(items, tables, q, kv_cache, sinks)
        merged: jax.Array = pl.pallas_call(
            functools.partial(_merge_kernel, spec=spec),
            out_shape=out_type,
            grid=(layout.max_merges, spec.kv_heads, spec.group),
            input_output_aliases={3: 0},
            compiler_params=plt.CompilerParams(num_warps=4, num_stages=1),
            interpret=self.interpret,
            name="merge_attention",
        )(merges, partial, log_total, out, sinks)
        return merged


def _attend_kernel(
    items_ref: Ref,
    tables_ref: Ref,
    q_ref: Ref,
    kv_cache_ref: Ref,
    sinks_ref: Ref | None,
    out_ref: Ref,
    partial_ref: Ref,
    log_total_ref: Ref,
    *,
    spec: AttentionSpec,
    tiling: Tiling,
) -> None:
    """Attends one work item for one key-value head, and writes a final or a partial result."""
    item, head = div_rem(pl.program_id(0), spec.kv_heads)
    start, length, position, row, low, high, is_part = (items_ref[item, f] for f in range(7))

    @pl.when(length > 0)
    def _() -> None:
        width = pl.next_power_of_2(spec.head_dim)
        columns = jnp.arange(width)[None, :]
        in_head = columns < spec.head_dim if width != spec.head_dim else None
        token, member = div_rem(jnp.arange(tiling.rows), spec.group)
        live = token < length
        q_mask = live[:, None] if in_head is None else live[:, None] & in_head
        q_index = ((start + token)[:, None], head, member[:, None], columns)
        q = plt.load(q_ref.at[q_index], mask=q_mask, other=0.0)
        last_seen = jnp.minimum(position + token, high - 1)[:, None]
        dot = functools.partial(
            lax.dot_general, precision=spec.precision, preferred_element_type=jnp.float32
        )

        def accumulate(step: jax.Array, state: Softmax) -> Softmax:
            acc, peak, total = state
            wanted = low + step * tiling.block + jnp.arange(tiling.block)
            # Past the end the last position is read again: it is valid, and gets no weight.
            page, offset = div_rem(jnp.minimum(wanted, high - 1), spec.page_size)
            page = tables_ref[row, page]
            k, v = (
                plt.load(
                    kv_cache_ref.at[page[:, None], which, head, offset[:, None], columns],
                    mask=in_head,
                    other=None if in_head is None else 0.0,
                )
                for which in (0, 1)
            )
            if spec.cache_dtype:
                k, v = (float8.widen(bits, spec.cache_dtype, spec.dtype) for bits in (k, v))
            scores = _base_two(spec, dot(q, k, (((1,), (1,)), ((), ()))))
            seen = wanted[None, :] <= last_seen
            if spec.window:
                seen &= wanted[None, :] > (position + token - spec.window_at(position))[:, None]
            scores = jnp.where(seen, scores, -jnp.inf)
            new_peak = jnp.maximum(peak, scores.max(axis=1))
            weights, decay = jnp.exp2(scores - new_peak[:, None]), jnp.exp2(peak - new_peak)
            acc = acc * decay[:, None] + dot(weights.astype(v.dtype), v, (((1,), (0,)), ((), ())))
            return acc, new_peak, total * decay + weights.sum(axis=1)

        empty = (
            jnp.zeros((tiling.rows, width), jnp.float32),
            jnp.full(tiling.rows, MASKED, jnp.float32),
            jnp.zeros(tiling.rows, jnp.float32),
        )
        steps = lax.div(high - low + tiling.block - 1, tiling.block)
        acc, peak, total = lax.fori_loop(0, steps, accumulate, empty)
        total = jnp.maximum(total, 1e-30)  # A token may see nothing of a part.
        if sinks_ref is not None:  # The merge adds the sink of a split context.
            total += jnp.where(is_part == 0, sink_weight(sinks_ref[head, member], peak), 0.0)
        result = acc * (1 / total)[:, None]

        @pl.when(is_part == 0)
        def _() -> None:
            plt.store(out_ref.at[q_index], result.astype(out_ref.dtype), mask=q_mask)

        @pl.when(is_part != 0)
        def _() -> None:
            plt.store(partial_ref.at[item, head], result, mask=live[:, None])
            plt.store(log_total_ref.at[item, head], peak + jnp.log2(total), mask=live)


def _merge_kernel(
    merges_ref: Ref,
    partial_ref: Ref,
    log_total_ref: Ref,
    _: Ref,
    sinks_ref: Ref | None,
    out_ref: Ref,
    *,
    spec: AttentionSpec,
) -> None:
    """Averages a tile's partial results for one query head, each by its total weight."""
    merge, head, member = (pl.program_id(axis) for axis in range(3))
    start, length, first, count = (merges_ref[merge, f] for f in range(wl.MERGE_FIELDS))
    parts, used = first + jnp.arange(wl.MAX_PARTS), jnp.arange(wl.MAX_PARTS) < count
    columns = jnp.arange(partial_ref.shape[-1])

    def merge_token(token: jax.Array, _: None) -> None:
        row = token * spec.group + member
        log_total = plt.load(log_total_ref.at[parts, head, row], mask=used, other=MASKED)
        where = (parts[:, None], head, row, columns[None, :])
        partial = plt.load(partial_ref.at[where], mask=used[:, None], other=0.0)
        weights = jnp.exp2(log_total - log_total.max())
        result, total = (partial * weights[:, None]).sum(axis=0), weights.sum()
        if sinks_ref is not None:
            total += sink_weight(sinks_ref[head, member], log_total.max())
        result /= total
        plt.store(
            out_ref.at[start + token, head, member, columns],
            result.astype(out_ref.dtype),
            mask=columns < spec.head_dim,
        )

    lax.fori_loop(0, length, merge_token, None)


def _base_two(spec: AttentionSpec, products: jax.Array) -> jax.Array:
    """Scales and caps q.k, in the units of exp2, which a card computes in one instruction."""
    if spec.soft_cap:
        return jnp.tanh(products * (spec.scale / spec.soft_cap)) * (spec.soft_cap / math.log(2))
    return products * (spec.scale / math.log(2))
