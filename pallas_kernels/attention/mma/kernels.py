"""The two kernels of `MmaAttention`.

In the first, a program takes one work item for one key-value head. The rows of its products are
the tile's tokens times the heads of the group, so keys and values are read once for all of them.
It copies later blocks of the context while it computes one. The blocks of an 8-bit KV cache arrive
in shared memory as bytes, and each is widened there just before it is multiplied.

Mosaic has no masked store, so a program writes all its rows to a place of its own. The second
kernel takes each token's rows from there, and merges them if its context was split, or began with
a prefix that it read together with others. It also adds the sinks, which so count once.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import mosaic
from pallas_kernels.attention import float8
from pallas_kernels.attention import worklist as wl
from pallas_kernels.attention.base import MASKED, sink_weight
from pallas_kernels.attention.mma.plan import Plan
from pallas_kernels.common import Ref, Softmax, div_rem, maximum
from pallas_kernels.mosaic import plgpu
from pallas_kernels.mosaic.copies import Block, Copies, copies_for
from pallas_kernels.mosaic.product import Product

_Sources = list[tuple[jax.Array, jax.Array]]  # The page and the offset of each chunk of a block.
_KEYS, _VALUES = 0, 1
_PARTS_AT_ONCE = 4  # The merge has the loads of so many parts in flight together.


def attend(
    plan: Plan,
    q: jax.Array,
    kv_cache: jax.Array,
    tables: jax.Array,
    work: jax.Array,
    sinks: jax.Array | None,
) -> jax.Array:
    """Launches the attention and merge kernels, which implement `PagedAttention.attend`."""
    dim, block, interpret = plan.spec.head_dim, plan.tiling.block, plan.target.interpret
    product = Product(q.dtype, plan.rows // 16, plan.target)
    copies = copies_for(plan.target, plan.tiling.stages, 2 * block // plan.chunk)
    # A tile's rows become neighbours, and the last tile's may overhang the tokens.
    by_lane = q.reshape(len(q), plan.lanes, plan.members, dim).swapaxes(0, 1)
    by_lane = jnp.pad(by_lane.reshape(plan.lanes, -1, dim), ((0, 0), (0, plan.rows), (0, 0)))
    items = plan.work_list.max_items
    # With the queries in it, 99 KiB of shared memory would otherwise have no room for barriers.
    reduction_bytes = 1024 if plan.queries_in_shared_memory else 2048
    partial, log_total = mosaic.kernel(interpret=interpret, reduction_bytes=reduction_bytes)(
        functools.partial(_attend_kernel, plan, product, copies),
        out_type=(
            jax.ShapeDtypeStruct((plan.lanes, items * plan.rows, dim), q.dtype),
            jax.ShapeDtypeStruct((plan.lanes, items * plan.rows), jnp.float32),
        ),
        scratch_types=[
            mosaic.swizzled((2 * copies.buffers, block, dim), kv_cache.dtype, plan.copied_strip),
            plan.spec.cache_dtype and mosaic.swizzled((2, block, dim), q.dtype, plan.strip),
            mosaic.swizzled((plan.rows, block), q.dtype, min(block, 64)),
            mosaic.swizzled((plan.rows, dim), q.dtype, 64)
            if plan.queries_in_shared_memory
            else None,
            *copies.scratch_types(),
        ],
        grid=(items * plan.lanes,),
        grid_names=("program",),
        kernel_name="paged_attention",
        # A copy addresses by row and column, so only the count of rows must fit 32 bits.
    )(work, tables, by_lane, kv_cache.reshape(-1, dim))
    heads = plan.lanes * plan.members
    # No thread of the merge reads what it writes, so it needs no barriers.
    merged: jax.Array = mosaic.kernel(interpret=interpret, unsafe_no_auto_barriers=True)(
        functools.partial(_merge_kernel, plan),
        out_type=jax.ShapeDtypeStruct((len(q), heads, dim), q.dtype),
        grid=(len(q) * heads // plan.merged_heads,),
        grid_names=("program",),
        kernel_name="merge_attention",
    )(work, partial, log_total, None if sinks is None else sinks.reshape(heads))
    return merged.reshape(q.shape)


def _attend_kernel(
    plan: Plan,
    product: Product,
    copies: Copies,
    work: Ref,
    tables: Ref,
    q: Ref,
    kv_cache: Ref,
    partial: Ref,
    log_total: Ref,
    kv: Ref,
    widened: Ref | None,
    weights: Ref,
    shared_q: Ref | None,
    *scratch: Ref,
) -> None:
    """Attends one work item for one lane, which is `plan.members` query heads.

    It reads q [lanes, tokens * members + rows, head_dim] and kv_cache [any, head_dim]. It writes
    partial [lanes, items * rows, head_dim] and log_total [lanes, items * rows].
    """
    item, lane = div_rem(lax.axis_index("program"), plan.lanes)

    def field(index: int) -> jax.Array:
        value: jax.Array = work[item * wl.ITEM_FIELDS + index]
        return value

    start, position, row, low, high = map(field, (wl.START, wl.POSITION, wl.ROW, wl.LOW, wl.HIGH))

    @pl.when(high > low)
    def _() -> None:
        head = div_rem(lane, plan.lanes // plan.spec.kv_heads)[0]
        context = _Context(
            plan, copies, scratch, tables, kv_cache, kv, widened, head, row, low, high
        )
        for block in range(copies.stages - 1):
            context.fetch(jnp.int32(block))
        own_q = q.at[lane, pl.ds(start * plan.members, plan.rows)]
        queries = _queries(plan, product, own_q, shared_q)
        add_block = functools.partial(_add_block, product, context, queries, weights, position)

        def step(block: jax.Array, carry: Any) -> Any:
            """Adds one block. Pages are looked up a turn early, which hides the table's latency."""
            state, sources = carry
            ahead = block + copies.stages - 1
            with context.fetching(ahead, sources):
                sources = context.locate(ahead + 1)
                return add_block(block, state), sources

        empty = (
            product.full((plan.rows, plan.spec.head_dim), 0),
            product.full((plan.rows,), MASKED),
            product.full(plan.total_shape, 0),
        )
        first = empty, context.locate(jnp.int32(copies.stages - 1))
        (acc, peak, total), _ = lax.fori_loop(0, context.blocks, step, first)
        # A token may see nothing of a part.
        total = maximum(total.sum(axis=1) if total.ndim == 2 else total, 1e-30)
        own = lane, pl.ds(item * plan.rows, plan.rows)
        mosaic.store(partial.at[own], (acc * product.spread(1 / total, acc)).astype(partial.dtype))
        mosaic.store(log_total.at[own], peak + jnp.log(total) * (1 / math.log(2)))


def _queries(plan: Plan, product: Product, source: Ref, shared: Ref | None) -> jax.Array | Ref:
    """Reads queries [rows, head_dim] into registers, or into `shared`, if they fit either."""
    if shared is None:
        return mosaic.load(source, product.left) if plan.queries_in_registers else source
    for strip in _strips(source.shape[1]):
        mosaic.store(shared.at[:, strip], mosaic.load(source.at[:, strip], product.left))
    return shared


@dataclasses.dataclass(frozen=True)
class _Context:
    """Streams positions [low, high) of one sequence and head from the KV cache to shared memory."""

    plan: Plan
    copies: Copies
    scratch: Sequence[Ref]
    tables: Ref  # [rows, pages per row]
    kv_cache: Ref  # [pages * 2 * kv_heads * page_size, head_dim]
    kv: Ref  # [2 * buffers, block, head_dim]: for each buffer, its keys and then its values.
    widened: Ref | None  # [2, block, head_dim]: the current block of an 8-bit KV cache.
    head: jax.Array
    row: jax.Array
    low: jax.Array
    high: jax.Array

    @property
    def blocks(self) -> jax.Array:
        size = self.plan.tiling.block
        return div_rem(self.high - self.low + size - 1, size)[0]

    def locate(self, block: jax.Array) -> _Sources:
        """Returns the page and offset of each chunk of a block. Past the end, the last repeats."""
        plan, size = self.plan, self.plan.tiling.block
        last = div_rem(self.high - 1, plan.chunk)[0] * plan.chunk
        positions = (self.low + block * size + at for at in range(0, size, plan.chunk))
        places = (div_rem(jnp.minimum(each, last), plan.spec.page_size) for each in positions)
        return [(self.tables[self.row, column], offset) for column, offset in places]

    def fetch(self, block: jax.Array) -> None:
        """Starts to copy a block, if the context has it."""
        buffer = self.copies.buffer_of(block)
        its_copies = self._copies(buffer, self.locate(block))
        pl.when(block < self.blocks)(lambda: self.copies.start(self.scratch, buffer, its_copies))

    def fetching(self, block: jax.Array, sources: _Sources) -> AbstractContextManager[None]:
        """Returns a context during which a later block is on its way, if there is one."""
        buffer = self.copies.buffer_of(block)
        its_copies = self._copies(buffer, sources)
        return self.copies.meanwhile(self.scratch, buffer, its_copies, block < self.blocks)

    def wait(self, block: jax.Array) -> tuple[Ref, Ref]:
        """Waits for a block, and returns its keys and values, each [block, head_dim]."""
        buffer = self.copies.buffer_of(block)
        self.copies.wait(self.scratch, buffer, self.blocks - 1 - block)
        keys, values = self.kv.at[2 * buffer + _KEYS], self.kv.at[2 * buffer + _VALUES]
        if self.widened is None:
            return keys, values
        for which, source in (_KEYS, keys), (_VALUES, values):
            _widen(self.plan, source, self.widened.at[which])
        return self.widened.at[_KEYS], self.widened.at[_VALUES]

    def _copies(self, buffer: jax.Array, sources: _Sources) -> Block:
        spec, chunk, found = self.plan.spec, self.plan.chunk, []
        for n, (page, offset) in enumerate(sources):
            for which in _KEYS, _VALUES:
                first = ((page * 2 + which) * spec.kv_heads + self.head) * spec.page_size
                source = self.kv_cache.at[pl.ds(first + offset, chunk)]
                found.append((source, self.kv.at[2 * buffer + which, pl.ds(n * chunk, chunk)]))
        return found


def _widen(plan: Plan, source: Ref, target: Ref) -> None:
    """Converts the bytes in source [block, head_dim] to the 16-bit floats of target.

    The threads share the block out, so each number is converted once however many warps read it.
    """
    assert plan.spec.cache_dtype and plan.strip
    for strip in _strips(plan.spec.head_dim):
        part = source.at[:, strip]
        layout = plgpu.Layout.SMEM_GMEM_COPY(part.shape, target.dtype, swizzle=2 * plan.strip)
        bits = mosaic.load(part, layout)
        numbers = float8.widen(
            bits, plan.spec.cache_dtype, target.dtype, has_float8=plan.target.has_float8
        )
        mosaic.store(target.at[:, strip], numbers)


def _add_block(
    product: Product,
    context: _Context,
    queries: jax.Array | Ref,
    weights_ref: Ref,
    position: jax.Array,
    block: jax.Array,
    state: Softmax,
) -> Softmax:
    """Adds a block to the running softmax of queries [rows, head_dim]."""
    plan, spec = context.plan, context.plan.spec
    (acc, peak, total), (keys, values) = state, context.wait(block)
    base = context.low + block * plan.tiling.block
    end = context.high - base
    pl.when(end < plan.tiling.block)(lambda: _clean(plan, values, end))

    scores = product.add(product.full(weights_ref.shape, 0), queries, keys, transposed=True)
    # They are scaled into the units of exp2, which a card computes in one instruction.
    if spec.soft_cap:
        scores = jnp.tanh(scores * (spec.scale / spec.soft_cap))
    scores *= (spec.soft_cap or spec.scale) / math.log(2)
    scores = _mask(plan, product, scores, position - base, end)
    new_peak = maximum(peak, product.row_maxima(scores))
    weights, decay = jnp.exp2(scores - product.spread(new_peak, scores)), jnp.exp2(peak - new_peak)
    if total.ndim == 2:
        total = total * product.spread(decay, total) + weights
    else:
        total = total * decay + weights.sum(axis=1)
    # A result's layout is not an operand's, so the weights pass through shared memory.
    mosaic.store(weights_ref, weights.astype(weights_ref.dtype))
    acc = product.add(
        acc * product.spread(decay, acc), mosaic.load(weights_ref, product.left), values
    )
    return acc, new_peak, total


def _mask(
    plan: Plan, product: Product, scores: jax.Array, first: jax.Array, end: jax.Array
) -> jax.Array:
    """Masks scores [rows, block], given the columns of the first token and the context's end."""
    window, shape = plan.spec.window, (plan.rows, plan.tiling.block)

    def masked() -> jax.Array:
        own = first + div_rem(product.iota(shape, 0), plan.members)[0]
        # Only a column's low bits vary between threads. Split off, the rest folds into
        # constants. Whole columns would be hoisted out of the loop, into a register each.
        column, low_bits = product.iota(shape, 1), 32 // product.row_warps - 1
        fixed, varying = column & ~low_bits, column & low_bits
        seen = fixed <= jnp.minimum(own, end - 1) - varying
        if window:
            seen &= fixed > own - window - varying
        return jnp.where(seen, scores, -jnp.inf)

    on_edge = jnp.minimum(first + 1, end) < plan.tiling.block
    if window:
        on_edge |= first + plan.work_list.tile > window
    result: jax.Array = lax.cond(on_edge, masked, lambda: scores)
    return result


def _clean(plan: Plan, values: Ref, end: jax.Array) -> None:
    """Zeroes values [block, head_dim] past the context's end, since 0 * NaN is NaN."""
    layout = Product(values.dtype, 1, plan.target).left

    @pl.loop(div_rem(end, 16)[0], plan.tiling.block // 16)
    def _(slab: jax.Array) -> None:
        for strip in _strips(plan.spec.head_dim):
            part = values.at[pl.ds(slab * 16, 16), strip]
            kept = plgpu.broadcasted_iota(jnp.int32, part.shape, 0, layout=layout) < end - slab * 16
            mosaic.store(part, jnp.where(kept, mosaic.load(part, layout), 0))


def _strips(head_dim: int) -> list[slice]:
    """Cuts a head into strips of columns, of which the registers can hold one at a time."""
    width = head_dim if head_dim <= 256 else 128
    return [slice(start, start + width) for start in range(0, head_dim, width)]


def _merge_kernel(
    plan: Plan, work: Ref, partial: Ref, log_total: Ref, sinks: Ref | None, out: Ref
) -> None:
    """Merges one token's partial results for a few heads into out [tokens, heads, head_dim].

    The sinks are [heads].
    """
    token, group = div_rem(lax.axis_index("program"), out.shape[1] // plan.merged_heads)
    head = group * plan.merged_heads
    lane, member = div_rem(head, plan.members)
    first, parts = (work[plan.token_list + at + token] for at in (0, plan.tokens))
    layout = mosaic.vector_layout(plan.spec.head_dim)

    @pl.when(parts == 1)
    def _() -> None:
        rows = range(plan.merged_heads)
        results = [mosaic.load(partial.at[lane, first + member + n], layout) for n in rows]
        if sinks is not None:
            for n in rows:
                total = 1 + sink_weight(sinks[head + n], log_total[lane, first + member + n])
                results[n] = (results[n].astype(jnp.float32) * (1 / total)).astype(out.dtype)
        for n, result in enumerate(results):
            mosaic.store(out.at[token, head + n], result)

    def add_parts(batch: jax.Array, states: list[Softmax]) -> list[Softmax]:
        wanted = [batch * _PARTS_AT_ONCE + n for n in range(_PARTS_AT_ONCE)]
        rows = [work[plan.part_list + first + jnp.minimum(n, parts - 1)] + member for n in wanted]
        return [
            add_to_head(state, [row + n for row in rows], [each < parts for each in wanted])
            for n, state in enumerate(states)
        ]

    def add_to_head(state: Softmax, rows: list[jax.Array], real: list[jax.Array]) -> Softmax:
        """Adds partial results to an average, each by its total weight."""
        acc, peak, total = state
        logs = [log_total[lane, row] for row in rows]
        new_peak = functools.reduce(maximum, logs, peak)
        decay = jnp.exp2(peak - new_peak)
        acc, total = acc * decay, total * decay
        for row, log, counts in zip(rows, logs, real, strict=True):
            weight = jnp.where(counts, jnp.exp2(log - new_peak), 0.0)
            acc += mosaic.load(partial.at[lane, row], layout).astype(jnp.float32) * weight
            total += weight
        return acc, new_peak, total

    @pl.when(parts > 1)
    def _() -> None:
        zeros = plgpu.layout_cast(jnp.zeros(plan.spec.head_dim, jnp.float32), layout)
        empty = [(zeros, jnp.float32(MASKED), jnp.float32(0))] * plan.merged_heads
        batches = div_rem(parts + _PARTS_AT_ONCE - 1, _PARTS_AT_ONCE)[0]
        for n, (acc, peak, total) in enumerate(lax.fori_loop(0, batches, add_parts, empty)):
            if sinks is not None:
                total += sink_weight(sinks[head + n], peak)
            mosaic.store(out.at[token, head + n], (acc * (1 / total)).astype(out.dtype))
