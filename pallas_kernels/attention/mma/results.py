"""How a program of the `mma` kernel stores its result, and merges it with those of others.

A token has several parts if its context was split, or began with a prefix that it read together
with others. A program stores each such part in a slot of its own, and counts it. The one that
counts a token's last part merges them all, so no program ever waits for another. It reads its own
part back as it does the rest, in the order of the slots. So the bits of the result do not depend
on which program came last.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.attention import worklist as wl
from pallas_kernels.attention.base import MASKED, sink_weight
from pallas_kernels.attention.mma.plan import SLOTS, Plan
from pallas_kernels.common import Ref, Softmax, div_rem, maximum
from pallas_kernels.mosaic import plgpu
from pallas_kernels.mosaic.product import Product
from pallas_kernels.mosaic.rows import THREADS, Rows, arrive, by_thread, synchronise


class Results(NamedTuple):
    """Holds the arrays that a program needs once it has read its context."""

    sinks: Ref | None  # [heads]
    out: Ref  # [tokens * heads, value_dim]
    partial: Ref  # [slots * heads, value_dim]: each part's average of the values.
    log_total: Ref  # [slots * heads]: the logarithm of each part's total weight, to base 2.
    arrivals: Ref  # [tokens * heads]: a lane counts a token's stored parts at its first head.


@dataclasses.dataclass(frozen=True)
class Tile:
    """Describes a program's rows, which are its work item's tokens times its lane's heads."""

    plan: Plan
    work: Ref
    item: jax.Array
    lane: jax.Array

    def field(self, index: int) -> jax.Array:
        value: jax.Array = self.work[self.item * wl.ITEM_FIELDS + index]
        return value

    def places(self, rows: Rows) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns each row's token within the tile, its head, and whether it is in use.

        The rows that are not in use repeat the last token, so they stay within every array.
        """
        token, member = div_rem(rows.iota(), self.plan.members)
        length, head = self.field(wl.LENGTH), self.lane * self.plan.members + member
        return jnp.minimum(token, length - 1), head, token < length

    def row_of(self, token: jax.Array, head: jax.Array) -> jax.Array:
        """Returns where a head of one of the tile's tokens is, among [tokens * heads]."""
        return (self.field(wl.START) + token) * self.plan.spec.heads + head

    def listed(self, rows: Rows, first: int, token: jax.Array) -> jax.Array:
        """Looks the tile's tokens up in the part of the work list that starts at `first`."""
        return rows.gather(self.work, first + self.field(wl.START) + token)


def store(tile: Tile, product: Product, results: Results, state: Softmax) -> None:
    """Stores a tile's softmax, whose parts are [rows, value_dim], [rows] and [rows]."""
    plan, rows = tile.plan, Rows(tile.plan.rows, product.result, tile.plan.target)
    token, head, in_use = tile.places(rows)

    def store_rows(target: Ref, index: jax.Array, acc: jax.Array, total: jax.Array) -> None:
        rows.scatter(target, index, (acc * product.spread(1 / total, acc)).astype(target.dtype))

    def store_whole(state: Softmax, wanted: jax.Array) -> None:
        acc, peak, total = state
        if results.sinks is not None:
            total += sink_weight(rows.gather(results.sinks, head), peak)
        store_rows(results.out, jnp.where(wanted, tile.row_of(token, head), -1), acc, total)

    def store_part() -> None:
        acc, peak, total = state
        total = maximum(total, 1e-30)  # A token may see nothing of a part.
        slot = rows.gather(tile.work, plan.slot_list + tile.field(SLOTS) + token)
        first = tile.listed(rows, plan.first_list, token) * plan.spec.heads + head
        own = jnp.where(in_use, slot * plan.spec.heads + head, -1)
        store_rows(results.partial, own, acc, total)
        rows.scatter(results.log_total, own, peak + jnp.log(total) * (1 / math.log(2)))
        count = functools.partial(_count_parts, tile, results.arrivals, rows, token)
        parts = pl.run_scoped(count, plgpu.SMEM((THREADS,), jnp.int32))

        @pl.when(rows.any_in_warp(parts > 0))
        def _() -> None:
            store_whole(_merged(plan, product, results, first, parts), in_use & (parts > 0))

    lax.cond(tile.field(wl.IS_PART) != 0, store_part, lambda: store_whole(state, in_use))


def _count_parts(tile: Tile, arrivals: Ref, rows: Rows, owners: jax.Array, due: Ref) -> jax.Array:
    """Counts the program's part of each token, with a thread for each.

    Returns the parts to merge for the tokens owners [rows], which are none unless this was the
    last. The threads exchange those numbers through due [THREADS].
    """
    plan, threads = tile.plan, by_thread(tile.plan.target)
    token, length = threads.iota(), tile.field(wl.LENGTH)
    parts = tile.listed(threads, plan.count_list, jnp.minimum(token, length - 1))
    counter = jnp.where(token < length, tile.row_of(token, tile.lane * plan.members), -1)
    earlier = arrive(arrivals, counter, plan.target)
    threads.scatter(due, token, jnp.where(earlier == parts - 1, parts, 0))
    synchronise(plan.target)
    return rows.gather(due, owners)


def _merged(
    plan: Plan, product: Product, results: Results, first: jax.Array, parts: jax.Array
) -> Softmax:
    """Adds up each row's parts [rows] by their total weights. The first is at row first [rows].

    A row without parts gets a meaningless result.
    """
    rows, at_once = Rows(plan.rows, product.result, plan.target), plan.parts_at_once

    def add_parts(carry: tuple[jax.Array, Softmax]) -> tuple[jax.Array, Softmax]:
        done, (acc, peak, total) = carry
        wanted = [done + n for n in range(at_once)]
        places = [first + jnp.where(n < parts, n, 0) * plan.spec.heads for n in wanted]
        logs = [rows.gather(results.log_total, place) for place in places]
        averages = [rows.gather(results.partial, place) for place in places]
        new_peak = functools.reduce(maximum, logs, peak)
        decay = jnp.exp2(peak - new_peak)
        acc, total = acc * product.spread(decay, acc), total * decay
        for n, log, average in zip(wanted, logs, averages, strict=True):
            weight = jnp.where(n < parts, jnp.exp2(log - new_peak), 0.0)
            acc += average.astype(jnp.float32) * product.spread(weight, acc)
            total += weight
        return done + at_once, (acc, new_peak, total)

    empty = (
        product.full((plan.rows, plan.spec.value_dim), 0),
        product.full((plan.rows,), MASKED),
        product.full((plan.rows,), 0),
    )
    start = jnp.int32(0), empty
    return lax.while_loop(lambda carry: rows.any_in_warp(carry[0] < parts), add_parts, start)[1]
