"""The kernel of `MmaAttention`.

A program takes one work item for one key-value head. The rows of its products are the tile's
tokens times the heads of the group, so keys and values are read once for all of them. It copies
later blocks of the context while it computes one. The blocks of an 8-bit KV cache arrive in shared
memory as bytes, and each is widened there just before it is multiplied. A block of latents is
copied once, and serves as both keys and values. `results.py` has the end of a program's work.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu

from pallas_kernels import mosaic
from pallas_kernels.attention import float8
from pallas_kernels.attention import worklist as wl
from pallas_kernels.attention.base import MASKED, Written, bias_row, bias_rows
from pallas_kernels.attention.mma.plan import TALLEST, Plan
from pallas_kernels.attention.mma.results import Results, Tile, store
from pallas_kernels.common import Ref, Softmax, div_rem
from pallas_kernels.mosaic import plgpu
from pallas_kernels.mosaic.copies import Block, Copies, copies_for
from pallas_kernels.mosaic.product import Product
from pallas_kernels.mosaic.rows import Rows, iota, kernel

# The page of each chunk of a block, and the offset within it, unless chunks are whole pages.
_Sources = list[tuple[jax.Array, jax.Array | None]]
_Queries = Callable[[slice], jax.Array]  # Returns a strip of the columns of [rows, head_dim].
_SLACK = 8  # In the tallest tiles, a peak follows a score only once that is this far above it.
_STRIP = 64  # A strip of the keys' columns must hold whole swizzle patterns.


class _Buffers(NamedTuple):
    """Holds what a program keeps in shared memory while it reads its context."""

    kv: Ref  # [planes * buffers, block, head_dim]: for each buffer, its keys and then any values.
    widened: Ref | None  # [planes, block, head_dim]: the current block of an 8-bit KV cache.
    q: Ref | None  # [rows, shared_columns]
    copying: Sequence[Ref]  # What `Copies` needs.


def attend(
    plan: Plan,
    written: Written,
    tables: jax.Array,
    work: jax.Array,
    sinks: jax.Array | None,
    bias: jax.Array | None = None,
) -> jax.Array:
    """Launches the kernel that implements `PagedAttention.attend_written`."""
    (q, kv_cache, zeros), heads = written, plan.spec.heads
    dim, block = plan.spec.head_dim, plan.tiling.block
    spare, planes, value_dim = plan.shared_columns, plan.spec.planes, plan.spec.value_dim
    copies = copies_for(plan.target, plan.tiling.stages, planes * block // plan.chunk)
    buffers = _Buffers(
        mosaic.swizzled((planes * copies.buffers, block, dim), kv_cache.dtype, plan.copied_strip),
        plan.spec.cache_dtype and mosaic.swizzled((planes, block, dim), q.dtype, plan.strip),
        mosaic.swizzled((plan.rows, spare), q.dtype, math.gcd(spare, 32)) if spare else None,
        copies.scratch_types(),
    )
    out, _, _ = kernel(
        plan.target,
        functools.partial(_attend_kernel, plan, copies, jax.new_ref(zeros)),
        programs=plan.work_list.max_items * plan.lanes,
        out_type=(
            jax.ShapeDtypeStruct((len(q) * heads, value_dim), q.dtype),
            jax.ShapeDtypeStruct((plan.slots * heads, value_dim), q.dtype),
            jax.ShapeDtypeStruct((plan.slots * heads,), jnp.float32),
        ),
        scratch_types=[buffers],
        # With the queries in it, 99 KiB of shared memory would otherwise have no room for barriers.
        reduction_bytes=1024 if spare else 2048,
        kernel_name="paged_attention",
        # A copy addresses by row and column, so only the count of rows must fit 32 bits.
    )(
        work,
        tables,
        q.reshape(-1, dim),
        kv_cache.reshape(-1, dim),
        None if sinks is None else sinks.reshape(heads),
        None if bias is None else bias_rows(bias / math.log(2), block).reshape(-1, block),
    )
    return jnp.reshape(out, (*q.shape[:3], value_dim))


def _attend_kernel(
    plan: Plan,
    copies: Copies,
    arrivals: Ref,
    program: jax.Array,
    work: Ref,
    tables: Ref,
    q: Ref,
    kv_cache: Ref,
    sinks: Ref | None,
    bias: Ref | None,
    out: Ref,
    partial: Ref,
    log_total: Ref,
    buffers: _Buffers,
) -> None:
    """Attends one work item for one lane, which is `plan.members` query heads.

    It reads q [tokens * heads, head_dim] and kv_cache [any, head_dim].
    """
    tile = Tile(plan, work, *div_rem(program, plan.lanes))
    results = Results(sinks, out, partial, log_total, arrivals)
    length, row, low, high = map(tile.field, (wl.LENGTH, wl.ROW, wl.LOW, wl.HIGH))
    head = div_rem(tile.lane, plan.lanes // plan.spec.kv_heads)[0]

    def attend_tile(tile: Tile) -> None:
        product = Product(q.dtype, tile.plan.row_warps, plan.target)
        context = _Context(tile.plan, copies, buffers, tables, kv_cache, head, row, low, high)
        softmax = functools.partial(_softmax, tile, product, context, q, bias)
        if product.row_warps == 4:
            return store(tile, product, results, softmax(None))
        # Its scope lets `store` use the same memory, of which the widest heads leave none.
        shape = tile.plan.rows, plan.tiling.block
        weights = mosaic.swizzled(shape, q.dtype, min(plan.tiling.block, 64))
        store(tile, product, results, pl.run_scoped(softmax, weights))

    short, *tall = (
        functools.partial(attend_tile, dataclasses.replace(tile, plan=each))
        for each in plan.heights
    )
    is_short = length <= plan.heights[0].tile
    pl.when(length > 0)(lambda: lax.cond(is_short, short, *tall) if tall else short())


def _softmax(
    tile: Tile, product: Product, context: "_Context", q: Ref, bias: Ref | None, weights: Ref
) -> Softmax:
    """Attends a tile's queries to a context, block by block.

    If the warps share out the columns, they exchange them through `weights` [rows, block].
    """
    plan, stages = tile.plan, context.copies.stages
    for block in range(stages - 1):
        context.fetch(jnp.int32(block))
    queries = _queries(tile, product, q, context.buffers.q)
    position = tile.field(wl.POSITION)
    biases = None if bias is None else functools.partial(_biases, tile, product, bias)
    add_block = functools.partial(_add_block, product, context, queries, biases, weights, position)

    def step(block: jax.Array, carry: Any) -> Any:
        """Adds one block. Pages are looked up a turn early, which hides the table's latency."""
        state, sources = carry
        ahead = block + stages - 1
        with context.fetching(ahead, sources):
            sources = context.locate(ahead + 1)
            return add_block(block, state), sources

    empty = (
        product.full((plan.rows, plan.spec.value_dim), 0),
        product.full((plan.rows,), MASKED),
        product.full(plan.total_shape, 0),
    )
    first = empty, context.locate(jnp.int32(stages - 1))
    (acc, peak, total), _ = lax.fori_loop(0, context.blocks, step, first)
    return acc, peak, total.sum(axis=1) if total.ndim == 2 else total


def _queries(tile: Tile, product: Product, q: Ref, shared: Ref) -> _Queries:
    """Reads a tile's queries into registers, or into `shared`, if they fit either."""
    plan, rows = tile.plan, Rows(tile.plan.rows, product.left, tile.plan.target)
    own = tile.row_of(*tile.places(rows)[:2])
    edge = plan.held_columns
    held: Any = rows.gather(q.at[:, :edge], own) if edge else None
    if plan.shared_columns:
        for strip in _strips(plan.shared_columns):
            mosaic.store(shared.at[:, strip], rows.gather(q.at[:, edge:].at[:, strip], own))

    def read(strip: slice) -> jax.Array:
        if strip.stop <= edge:
            return held[:, strip]  # type: ignore[no-any-return]
        if not plan.shared_columns:
            return rows.gather(q.at[:, strip], own)
        rest = shared.at[:, max(strip.start - edge, 0) : strip.stop - edge]
        loaded = mosaic.load(rest, product.left)
        return (
            jnp.concatenate([held[:, strip.start :], loaded], 1) if strip.start < edge else loaded
        )

    return read


def _biases(tile: Tile, product: Product, bias: Ref, distance: jax.Array) -> jax.Array:
    """Reads the biases [rows, block] of a block that starts so far past the tile's position."""
    plan, rows = tile.plan, Rows(tile.plan.rows, product.result, tile.plan.target)
    token, head, _ = tile.places(rows)
    row = bias_row(plan.spec, distance - token, plan.tiling.block)
    return rows.gather(bias, head * (bias.shape[0] // plan.spec.heads) + row)


@dataclasses.dataclass(frozen=True)
class _Context:
    """Streams positions [low, high) of one sequence and head from the KV cache to shared memory."""

    plan: Plan
    copies: Copies
    buffers: _Buffers
    tables: Ref  # [rows, pages per row]
    kv_cache: Ref  # [pages * planes * kv_heads * page_size, head_dim]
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
        is_whole = plan.chunk == plan.spec.page_size
        return [(self.tables[self.row, n], None if is_whole else offset) for n, offset in places]

    def fetch(self, block: jax.Array) -> None:
        """Starts to copy a block, if the context has it."""
        buffer = self.copies.buffer_of(block)
        its_copies = self._copies(buffer, self.locate(block))
        pl.when(block < self.blocks)(
            lambda: self.copies.start(self.buffers.copying, buffer, its_copies)
        )

    def fetching(self, block: jax.Array, sources: _Sources) -> AbstractContextManager[None]:
        """Returns a context during which a later block is on its way, if there is one."""
        buffer = self.copies.buffer_of(block)
        its_copies = self._copies(buffer, sources)
        return self.copies.meanwhile(self.buffers.copying, buffer, its_copies, block < self.blocks)

    def wait(self, block: jax.Array) -> tuple[Ref, Ref]:
        """Waits for a block, and returns its keys [block, head_dim] and values [block, any]."""
        buffer = self.copies.buffer_of(block)
        self.copies.wait(self.buffers.copying, buffer, self.blocks - 1 - block)
        spec, kv, widened = self.plan.spec, self.buffers.kv, self.buffers.widened
        planes = [kv.at[spec.planes * buffer + which] for which in range(spec.planes)]
        if widened is not None:
            for which, source in enumerate(planes):
                _widen(self.plan, source, widened.at[which])
            planes = [widened.at[which] for which in range(spec.planes)]
        return planes[0], planes[0].at[:, : spec.latent_dim] if spec.latent_dim else planes[1]

    def _copies(self, buffer: jax.Array, sources: _Sources) -> Block:
        spec, chunk, found = self.plan.spec, self.plan.chunk, []
        for n, (page, offset) in enumerate(sources):
            for which in range(spec.planes):
                first = ((page * spec.planes + which) * spec.kv_heads + self.head) * spec.page_size
                source = self.kv_cache.at[pl.ds(first if offset is None else first + offset, chunk)]
                target = self.buffers.kv.at[spec.planes * buffer + which, pl.ds(n * chunk, chunk)]
                found.append((source, target))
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
    queries: _Queries,
    biases: Callable[[jax.Array], jax.Array] | None,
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

    scores = product.full((plan.rows, plan.tiling.block), 0)
    for start in range(0, spec.head_dim, _STRIP):
        strip = slice(start, min(start + _STRIP, spec.head_dim))
        scores = product.add(scores, queries(strip), keys.at[:, strip], transposed=True)
    # They are scaled into the units of exp2, which a card computes in one instruction.
    if spec.soft_cap:
        scores = jnp.tanh(scores * (spec.scale / spec.soft_cap))
    scores *= (spec.soft_cap or spec.scale) / math.log(2)
    if biases:
        scores += biases(base - position)
    scores = _mask(plan, product, scores, position - base, end, spec.window_at(position))
    highest, slack = product.row_maxima(scores), _SLACK * (plan.rows == TALLEST)
    new_peak = jnp.where(highest > peak + slack, highest, peak)
    weights, decay = jnp.exp2(scores - product.spread(new_peak, scores)), jnp.exp2(peak - new_peak)
    if total.ndim == 2:
        total = total * product.spread(decay, total) + weights
    else:
        total = total * decay + weights.sum(axis=1)
    left = _as_left(product, weights.astype(values.dtype), weights_ref)

    def decayed(acc: jax.Array) -> jax.Array:
        return acc * product.spread(decay, acc)

    if slack:  # Peaks rarely rise, so most blocks skip this. The barrier keeps the branch.
        rises = Rows(plan.rows, product.result, plan.target).any_in_warp(new_peak > peak)
        acc = lax.cond(rises, lambda acc: lax.optimization_barrier(decayed(acc)), lambda a: a, acc)
    else:
        acc = decayed(acc)
    return product.add(acc, left, values), new_peak, total


def _as_left(product: Product, result: jax.Array, shared: Ref | None) -> jax.Array:
    """Lays a product's 16-bit result [rows, block] out as the left operand of another."""
    if product.row_warps < 4:  # Each warp needs the columns of the others.
        mosaic.store(shared, result)
        return mosaic.load(shared, product.left)
    if product.target.interpret:
        return result

    def rename(_: object, array: Any) -> Any:
        """Two neighbouring tiles of a result are one tile of an operand, register for register."""
        zero = mgpu.c(0, array.mlir_dtype)
        left = mgpu.FragmentedArray.splat(zero, array.shape, product.left.to_mgpu())
        left.registers[...] = array.registers.reshape(left.registers.shape)
        return left

    left = plgpu.ShapeDtypeStruct(result.shape, result.dtype, layout=product.left)
    return plgpu.inline_mgpu(arg_types=(product.result,), return_type=left)(rename)(result)  # type: ignore[no-any-return]


def _mask(
    plan: Plan, product: Product, scores: jax.Array, first: jax.Array, end: jax.Array, window: Any
) -> jax.Array:
    """Masks scores [rows, block], given the columns of the first token and the context's end."""
    shape = plan.rows, plan.tiling.block
    rows = Rows(plan.rows, product.result, plan.target)

    def masked() -> jax.Array:
        own = first + div_rem(rows.iota(), plan.members)[0]
        column = iota(shape[1], product.result.reduce(0), plan.target)
        column = mosaic.spread(column, shape, 1, product.result)
        seen = column <= product.spread(jnp.minimum(own, end - 1), scores)
        if window is not None:
            seen &= column > product.spread(own - window, scores)
        return jnp.where(seen, scores, -jnp.inf)

    on_edge = jnp.minimum(first + 1, end) < plan.tiling.block
    if window is not None:
        on_edge |= first + plan.tile > window
    result: jax.Array = lax.cond(on_edge, masked, lambda: scores)
    return result


def _clean(plan: Plan, values: Ref, end: jax.Array) -> None:
    """Zeroes values [block, value_dim] past the context's end, since 0 * NaN is NaN."""
    strips = _strips(plan.spec.value_dim)
    width = strips[0].stop
    # A copy's layout has the longest runs, and so the fewest addresses to keep in registers.
    heights = [n for n in (8, 16) if plan.strip and n // 8 * (width // plan.strip) % 4 == 0]
    if plan.strip and heights:
        height, swizzle = heights[0], 2 * plan.strip
        layout = plgpu.Layout.SMEM_GMEM_COPY((height, width), values.dtype, swizzle=swizzle)
    else:
        height, layout = 16, Product(values.dtype, 1, plan.target).left
    rows = Rows(height, layout, plan.target)

    @pl.loop(div_rem(end, height)[0], plan.tiling.block // height)
    def _(slab: jax.Array) -> None:
        kept = rows.spread(rows.iota(), width) < end - slab * height
        for strip in strips:
            part = values.at[pl.ds(slab * height, height), strip]
            mosaic.store(part, jnp.where(kept, mosaic.load(part, layout), 0))


def _strips(head_dim: int) -> list[slice]:
    """Cuts a head into strips of columns, of which the registers can hold one at a time."""
    width = head_dim if head_dim <= 256 else math.gcd(head_dim, 128)
    return [slice(start, start + width) for start in range(0, head_dim, width)]
