"""The bodies of the wgmma kernels.

One program stays on each multiprocessor and takes its share of the jobs, a job being one
work item for one key-value head. Its last warpgroup only starts TMA copies: a warp each for
keys, values and queries, running ahead into the next job. The other warpgroups, the
consumers, hold 64 rows each (tokens times the heads of the group) and multiply with wgmma.

Every role walks the same jobs and blocks, and every buffer has a pair of barriers, `full`
and `free`, that alternate strictly. No wait depends on the data.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.attention import worklist as wl
from pallas_kernels.attention.base import MASKED, sink_weight
from pallas_kernels.attention.wgmma.plan import ROWS, Plan, Shared, padded
from pallas_kernels.common import Ref, Softmax, div_rem

KEYS, VALUES = 0, 1
MERGE_BATCH = 8  # Parts whose loads are in flight together.


class _Global(NamedTuple):
    """Holds the attention kernel's arguments and results, which are in global memory."""

    work: Ref  # [work_size], whole: XLA would launch a copy for each slice of it.
    tables: Ref  # [rows, pages per row]
    q: Ref  # [tokens, kv_heads, group, head_dim]
    kv_cache: Ref  # [pages * 2 * kv_heads * page_size, head_dim]
    sinks: Ref | None  # [kv_heads, group]
    out: Ref  # Shaped like q.
    partial: Ref  # [max_parts * tile, kv_heads, group, head_dim]
    log_total: Ref  # [max_parts, lanes, consumers, ROWS]


class _Job(NamedTuple):
    """Holds one job's scalars: its work item's index and fields, and the query heads to compute."""

    item: jax.Array
    lane: jax.Array
    head: jax.Array
    member: jax.Array  # The job's first query head within the group.
    start: jax.Array
    length: jax.Array
    position: jax.Array
    row: jax.Array
    low: jax.Array
    high: jax.Array
    is_part: jax.Array
    steps: jax.Array


def attend_kernel(plan: Plan, *refs: Ref) -> None:
    """Runs one program, in which each warpgroup either computes or starts copies."""
    edge = len(_Global._fields)
    mem, shared = _Global(*refs[:edge]), Shared(*refs[edge:])
    warpgroup, consumers = lax.axis_index("warpgroup"), plan.tiling.consumers
    program = lax.axis_index("program")

    # Three warpgroups start with 168 registers a thread, and the consumers need more.
    @pl.when(warpgroup < consumers)
    def _() -> None:
        if consumers == 2:
            plgpu.set_max_registers(240, action="increase")
        _consume(plan, mem, shared, program, warpgroup)

    @pl.when(warpgroup == consumers)
    def _() -> None:
        if consumers == 2:
            plgpu.set_max_registers(24, action="decrease")

        @plgpu.warp_map
        def _(warp: jax.Array) -> None:
            pl.when(warp <= VALUES)(lambda: _fetch_context(plan, mem, shared, program, warp))
            pl.when(warp == VALUES + 1)(lambda: _fetch_queries(plan, mem, shared, program))


def _for_each_job(
    plan: Plan, mem: _Global, program: jax.Array, body: Callable[[_Job, jax.Array], None]
) -> None:
    """Calls body(job, blocks of earlier jobs) for this program's jobs.

    Jobs come longest first, so dealing them out back and forth evens the programs' loads.
    """

    def place(deal: jax.Array) -> jax.Array:
        return jnp.where((deal & 1) == 0, program, plan.programs - 1 - program)

    def visit(deal: jax.Array, blocks: jax.Array) -> jax.Array:
        item, lane = div_rem(deal * plan.programs + place(deal), plan.lanes)
        slab, head = div_rem(lane, plan.spec.kv_heads)
        fields = (wl.START, wl.LENGTH, wl.POSITION, wl.ROW, wl.LOW, wl.HIGH, wl.IS_PART)
        start, length, position, row, low, high, is_part = (
            mem.work[item * wl.ITEM_FIELDS + field] for field in fields
        )
        steps = div_rem(high - low + plan.tiling.block - 1, plan.tiling.block)[0]
        tile = (start, length, position, row, low, high, is_part)
        body(_Job(item, lane, head, slab * plan.members, *tile, steps), blocks)
        return blocks + steps

    deals, rest = div_rem(mem.work[plan.work_list.size] * plan.lanes, plan.programs)
    lax.fori_loop(0, jnp.where(place(deals) < rest, deals + 1, deals), visit, jnp.int32(0))


def _fetch_context(
    plan: Plan, mem: _Global, shared: Shared, program: jax.Array, which: jax.Array
) -> None:
    """Streams the keys or the values of every job into shared memory."""
    spec, block, chunk = plan.spec, plan.tiling.block, plan.chunk

    def fetch(job: _Job, blocks: jax.Array) -> None:
        def first_row(position: jax.Array) -> jax.Array:
            index, offset = div_rem(jnp.minimum(position, job.high - 1), spec.page_size)
            plane = (mem.tables[job.row, index] * 2 + which) * spec.kv_heads + job.head
            # Rows past the KV cache's end arrive as zeros, and cost no memory traffic.
            return jnp.where(
                position < job.high, plane * spec.page_size + offset, len(mem.kv_cache)
            )

        @pl.loop(0, job.steps)
        def _(step: jax.Array) -> None:
            slot = plan.slot(which, blocks + step)
            # Looked up before the wait, which then hides the table's latency.
            rows = {at: first_row(job.low + step * block + at) for at in range(0, block, chunk)}
            plgpu.barrier_wait(shared.kv_free.at[slot])
            for at, row in rows.items():
                plgpu.copy_gmem_to_smem(
                    mem.kv_cache.at[pl.ds(row, chunk)],
                    shared.kv.at[slot, pl.ds(at, chunk)],
                    shared.kv_full.at[slot],
                )

    _for_each_job(plan, mem, program, fetch)
    for stage in range(plan.tiling.stages):  # Every phase of a barrier must be awaited.
        plgpu.barrier_wait(shared.kv_free.at[which * plan.tiling.stages + stage])


def _fetch_queries(plan: Plan, mem: _Global, shared: Shared, program: jax.Array) -> None:
    """Copies every job's queries into the consumers' inboxes.

    Rows past a tile's length get its neighbour's queries or zeros, and are never stored.
    """

    def fetch_share(job: _Job, consumer: int) -> None:
        box, full = shared.inbox.at[consumer], shared.inbox_full.at[consumer]
        start, heads = job.start + consumer * plan.share, _heads(plan, job, box.shape[1])
        plgpu.barrier_wait(shared.inbox_free.at[consumer])
        if plan.whole_tiles:
            source = mem.q.at[pl.ds(start, plan.share), *heads]
            plgpu.copy_gmem_to_smem(source, plan.by_token(box), full)
            return

        @pl.loop(0, plan.share)
        def _(token: jax.Array) -> None:
            source = mem.q.at[jnp.minimum(start + token, plan.tokens - 1), *heads]
            plgpu.copy_gmem_to_smem(source, plan.one_token(box, token), full)

    def fetch(job: _Job, _: jax.Array) -> None:
        for consumer in range(plan.tiling.consumers):
            fetch_share(job, consumer)

    _for_each_job(plan, mem, program, fetch)
    for consumer in range(plan.tiling.consumers):
        plgpu.barrier_wait(shared.inbox_free.at[consumer])


def _consume(plan: Plan, mem: _Global, shared: Shared, program: jax.Array, me: jax.Array) -> None:
    """Runs consumer `me`, which computes and stores its share of the tokens of every job."""
    dim, layout = plan.spec.head_dim, plgpu.Layout.WGMMA

    def compute(job: _Job, blocks: jax.Array) -> None:
        plgpu.barrier_wait(shared.inbox_full.at[me])
        _move(plan, shared.inbox.at[me, :, :dim], shared.q.at[me])
        plgpu.commit_smem()
        plgpu.barrier_arrive(shared.inbox_free.at[me])
        empty = (
            plgpu.layout_cast(jnp.zeros((ROWS, dim), jnp.float32), layout),
            plgpu.layout_cast(jnp.full(ROWS, MASKED, jnp.float32), layout.reduce(1)),
            plgpu.layout_cast(jnp.zeros(ROWS, jnp.float32), layout.reduce(1)),
        )
        accumulate = functools.partial(_accumulate, plan, shared, me, job, blocks)
        _store(plan, mem, shared, me, job, lax.fori_loop(0, job.steps, accumulate, empty))

    plgpu.barrier_arrive(shared.inbox_free.at[me])
    for slot in range(2 * plan.tiling.stages):
        plgpu.barrier_arrive(shared.kv_free.at[slot])
    # The second consumer runs one turn behind: its softmax overlaps the first's products.
    pl.when(me == 1)(lambda: _swap_turns(plan, shared))
    _for_each_job(plan, mem, program, compute)
    pl.when(me == 0)(lambda: _swap_turns(plan, shared))
    plgpu.wait_smem_to_gmem(0)


def _swap_turns(plan: Plan, shared: Shared) -> None:
    """Lets two consumers meet, so that they use the tensor cores in turn."""
    if plan.tiling.consumers == 2:
        plgpu.barrier_arrive(shared.turn)
        plgpu.barrier_wait(shared.turn)


def _accumulate(
    plan: Plan,
    shared: Shared,
    me: jax.Array,
    job: _Job,
    blocks: jax.Array,
    step: jax.Array,
    state: Softmax,
) -> Softmax:
    """Adds a block to the running softmax, whose parts are [ROWS, head_dim], [ROWS] and [ROWS]."""
    spec, block = plan.spec, plan.tiling.block
    acc, peak, total = state
    keys, values = (plan.slot(which, blocks + step) for which in (KEYS, VALUES))
    base = job.low + step * block

    def multiply_keys(scores: Ref) -> Any:
        plgpu.wgmma(scores, shared.q.at[me], shared.kv.at[keys].transpose((1, 0)))
        _swap_turns(plan, shared)
        return scores[...]

    plgpu.barrier_wait(shared.kv_full.at[keys])
    scores = pl.run_scoped(multiply_keys, plgpu.WGMMAAccumulatorRef((ROWS, block), jnp.float32))
    plgpu.barrier_arrive(shared.kv_free.at[keys])

    if spec.soft_cap:
        scores = jnp.tanh(scores * (spec.scale / spec.soft_cap))
    first, window = job.position + me * plan.share - base, spec.window_at(job.position)
    scores = _mask(plan, scores, first, job.high - base, window)
    # Scaling late, and into the units of exp2, leaves one multiply-add for each score.
    unit = (spec.soft_cap or spec.scale) / math.log(2)
    new_peak = jnp.maximum(peak, scores.max(axis=1) * unit)
    weights, decay = jnp.exp2(scores * unit - _spread(new_peak, block)), jnp.exp2(peak - new_peak)
    total = total * decay + weights.sum(axis=1)
    acc, weights = acc * _spread(decay, spec.head_dim), weights.astype(spec.dtype)
    if plan.tiling.consumers == 2:  # Keeps the softmax from sinking into the next turn.
        acc, weights, total = lax.optimization_barrier((acc, weights, total))

    plgpu.barrier_wait(shared.kv_full.at[values])
    # The first consumer is a turn ahead, so it cleans for both.
    ragged = (job.high - base < block) & (div_rem(job.high, plan.chunk)[1] != 0)
    pl.when(ragged & (me == 0))(lambda: _clean(plan, shared.kv.at[values], job.high - base))
    _swap_turns(plan, shared)

    def multiply_values(acc: Ref) -> None:
        plgpu.wgmma(acc, weights, shared.kv.at[values])

    acc = pl.run_state(multiply_values)(plgpu.WGMMAAccumulatorRef.init(acc))
    plgpu.barrier_arrive(shared.kv_free.at[values])
    return acc, new_peak, total


def _mask(
    plan: Plan, scores: jax.Array, first: jax.Array, end: jax.Array, window: Any
) -> jax.Array:
    """Masks scores [ROWS, block], given the columns of the first token and the context's end."""

    def masked() -> jax.Array:
        own = first + div_rem(_iota(scores.shape, 0), plan.members)[0]
        # Only a column's low bits vary between threads. Split off, the rest folds into
        # constants; whole columns would be hoisted out of the loop, into 32 registers.
        column = _iota(scores.shape, 1)
        fixed, varying = column & ~7, column & 7
        seen = fixed <= jnp.minimum(own, end - 1) - varying
        if window is not None:
            seen &= fixed > own - window - varying
        return jnp.where(seen, scores, -jnp.inf)

    on_edge = jnp.minimum(first + 1, end) < plan.tiling.block
    if window is not None:
        on_edge |= first + plan.share > window
    result: jax.Array = lax.cond(on_edge, masked, lambda: scores)
    return result


def _clean(plan: Plan, values: Ref, end: jax.Array) -> None:
    """Zeroes a last page's unused slots in values [block, head_dim], since 0 * NaN is NaN."""
    slab, kept = div_rem(end, ROWS)
    for column in range(0, plan.spec.head_dim, plan.strip):  # In strips, to spare registers.
        strip = values.at[pl.ds(slab * ROWS, ROWS), pl.ds(column, plan.strip)]
        strip[...] = jnp.where(_iota(strip.shape, 0) < kept, strip[...], 0)
    plgpu.commit_smem()


def _store(
    plan: Plan, mem: _Global, shared: Shared, me: jax.Array, job: _Job, state: Softmax
) -> None:
    """Writes a consumer's live tokens to the result, or to the scratch rows of their part."""
    dim, skipped = plan.spec.head_dim, me * plan.share
    acc, peak, total = state
    total = jnp.maximum(total, 1e-30)  # A token may see nothing of a part.
    if mem.sinks is not None:
        total += sink_weight(_sinks_by_row(plan, mem.sinks, job), peak)
    shared.q[me] = (acc * _spread(1 / total, dim)).astype(plan.spec.dtype)
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
    _move(plan, shared.q.at[me], shared.outbox.at[me, :, :dim])
    plgpu.commit_smem()
    box = shared.outbox.at[me]
    # Mosaic clips the padding off a strided store, but not off a single row.
    width = dim if plan.members == 1 else padded(dim)

    def send(target: Ref, start: jax.Array) -> None:
        singles = jnp.minimum(job.length - skipped, plan.share)
        if plan.whole_tiles and plan.share > 1:
            whole = target.at[pl.ds(start, plan.share), *_heads(plan, job, padded(dim))]
            is_full = singles == plan.share
            pl.when(is_full)(lambda: plgpu.copy_smem_to_gmem(plan.by_token(box), whole))
            singles = jnp.where(is_full, 0, singles)

        # The rows after a short tile belong to its neighbour.
        @pl.loop(0, singles)
        def _(token: jax.Array) -> None:
            single = target.at[start + token, *_heads(plan, job, width)]
            plgpu.copy_smem_to_gmem(plan.one_token(box, token).at[:, :width], single)

    pl.when(job.is_part == 0)(lambda: send(mem.out, job.start + skipped))

    @pl.when(job.is_part != 0)
    def _() -> None:
        send(mem.partial, job.item * plan.work_list.tile + skipped)
        mosaic.store(
            mem.log_total.at[job.item, job.lane, me], peak + jnp.log(total) * (1 / math.log(2))
        )


def _sinks_by_row(plan: Plan, sinks: Ref, job: _Job) -> jax.Array:
    """Returns each row's sink [ROWS]. A part gets minus infinity, since the merge adds its sink."""
    members = div_rem(_iota((ROWS, 8), 0), plan.members)[1]
    by_row = plgpu.layout_cast(jnp.full((ROWS, 8), -jnp.inf, jnp.float32), plgpu.Layout.WGMMA)
    for member in range(plan.members):  # Mosaic cannot gather.
        sink = jnp.where(job.is_part == 0, sinks[job.head, job.member + member], -jnp.inf)
        by_row = jnp.where(members == member, sink, by_row)
    return jnp.max(by_row, axis=1)


def merge_kernel(
    plan: Plan,
    work_ref: Ref,
    partial_ref: Ref,
    log_total_ref: Ref,
    sinks_ref: Ref | None,
    out_ref: Ref,
) -> None:
    """Averages a tile's partial results for one query head, each by its total weight."""
    merge, head, member = (lax.axis_index(axis) for axis in ("merge", "head", "member"))
    entry = plan.work_list.max_items * wl.ITEM_FIELDS + merge * wl.MERGE_FIELDS
    start, length, first, count = (work_ref[entry + field] for field in range(wl.MERGE_FIELDS))
    slab, offset = div_rem(member, plan.members)
    dim, lane = plan.spec.head_dim, slab * plan.spec.kv_heads + head
    layout = mosaic.vector_layout(dim)

    @pl.loop(0, length)
    def _(token: jax.Array) -> None:
        consumer, index = div_rem(token, plan.share)
        row = index * plan.members + offset

        def accumulate(batch: jax.Array, state: Softmax) -> Softmax:
            acc, peak, total = state
            wanted = [batch * MERGE_BATCH + n for n in range(MERGE_BATCH)]
            parts = [first + jnp.minimum(n, count - 1) for n in wanted]
            logs = [log_total_ref[part, lane, consumer, row] for part in parts]
            new_peak = functools.reduce(jnp.maximum, logs, peak)
            decay = jnp.exp2(peak - new_peak)
            acc, total = acc * decay, total * decay
            for n, part, log in zip(wanted, parts, logs, strict=True):
                source = partial_ref.at[part * plan.work_list.tile + token, head, member]
                partial = mosaic.load(source, layout).astype(jnp.float32)
                weight = jnp.where(n < count, jnp.exp2(log - new_peak), 0.0)
                acc, total = acc + partial * weight, total + weight
            return acc, new_peak, total

        zeros = plgpu.layout_cast(jnp.zeros(dim, jnp.float32), layout)
        batches = div_rem(count + MERGE_BATCH - 1, MERGE_BATCH)[0]
        empty = (zeros, jnp.float32(MASKED), jnp.float32(0))
        acc, peak, total = lax.fori_loop(0, batches, accumulate, empty)
        if sinks_ref is not None:
            total += sink_weight(sinks_ref[head, member], peak)
        mosaic.store(
            out_ref.at[start + token, head, member], (acc * (1 / total)).astype(out_ref.dtype)
        )


def _heads(plan: Plan, job: _Job, width: int) -> tuple[Any, ...]:
    """Indexes [kv_heads, group, head_dim] for a copy, whose `width` may overhang the head."""
    # Pallas checks the bounds of a slice only if its start is static.
    return job.head, pl.ds(job.member, plan.members), pl.ds(job.member * 0, width)


def _move(plan: Plan, source: Ref, target: Ref) -> None:
    """Copies [ROWS, head_dim] along its rows, which avoids bank conflicts in unswizzled buffers."""
    layout = plgpu.Layout.SMEM_GMEM_COPY(source.shape, source.dtype, swizzle=2 * plan.strip)
    mosaic.store(target, mosaic.load(source, layout))


def _iota(shape: tuple[int, ...], axis: int) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=plgpu.Layout.WGMMA)


def _spread(rows: jax.Array, columns: int) -> jax.Array:
    """Broadcasts [ROWS] to [ROWS, columns]."""
    return lax.broadcast_in_dim(rows, (ROWS, columns), [0])
