"""Ragged paged attention in plain XLA, for the CPU and for cards that Triton does not serve.

The host lists query tiles and how many spans of context each has. A loop on the device walks
those (tile, span) items a few lanes at a time, and stops after the last real one, so the cost
follows the real contexts. Single tokens and longer runs are listed apart, each with its tile.

Neighbouring sequences that share their first pages attend to those together, as one long run,
and each token's two results are merged at the end.

A page holds its keys transposed, [head_dim, page_size]. The CPU's products read them twice as
fast that way.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import NDArray

from pallas_kernels.attention.base import MASKED, Ints, PagedAttention, Queries

# A tile's fields: those of `Queries`, the positions [low, high) to read, where its results go
# and its range of items.
_FIELDS = 9
_MIN_SHARED_POSITIONS = 64


class _State(NamedTuple):
    # For each token over its own context, then for each over a shared prefix.
    out: jax.Array  # [2 * tokens, kv_heads, group, head_dim]
    log_total: jax.Array  # [2 * tokens, kv_heads, group]
    # The running softmax of the last lane, whose tile may go on: [kv_heads, rows, ...].
    acc: jax.Array
    peak: jax.Array
    total: jax.Array


@dataclasses.dataclass(frozen=True)
class Sweep:
    """The shape of one loop."""

    max_tiles: int
    tile: int  # Query tokens an item.
    span: int  # Positions an item; whole pages.
    lanes: int  # Items an iteration.


@dataclasses.dataclass(frozen=True)
class XlaAttention(PagedAttention):
    on_gpu: bool = False  # A card pays a round trip to the host an iteration, so takes large ones.

    def pool_type(self, pages: int) -> jax.ShapeDtypeStruct:
        pool = super().pool_type(pages)
        # XLA widens a 16-bit float array around a scatter where the processor lacks the type,
        # which would copy the pool. It leaves integers alone.
        return jax.ShapeDtypeStruct(pool.shape, f"uint{8 * pool.dtype.itemsize}")

    def as_pool(self, pages: NDArray[Any]) -> NDArray[Any]:
        keys, values = pages[:, 0], pages[:, 1]
        pool = np.stack([keys.swapaxes(-1, -2).reshape(values.shape), values], axis=1)
        return pool.view(self.pool_type(1).dtype)

    def write(self, pool: jax.Array, kv: jax.Array, slots: jax.Array) -> jax.Array:
        _, _, heads, page_size, dim = pool.shape
        flat, (page, offset) = pool.reshape(-1, page_size * dim), divmod(slots, page_size)
        plane = jnp.where(slots < 0, len(pool), page)[:, None] * 2 * heads + jnp.arange(2 * heads)
        offset, column = offset[:, None, None], jnp.arange(dim)
        is_key = (jnp.arange(2 * heads) < heads)[:, None]
        place = jnp.where(is_key, column * page_size + offset, offset * dim + column)
        new = lax.bitcast_convert_type(kv.astype(self.spec.dtype), pool.dtype).reshape(place.shape)
        return flat.at[plane[..., None], place].set(new, mode="drop").reshape(pool.shape)

    def _sweeps(self, tokens: int) -> list[Sweep]:
        """That of single tokens, then that of runs, which one token cannot have."""
        seqs, page_size = min(tokens, self.spec.max_seqs), self.spec.page_size
        if self.on_gpu:
            singles, runs = (128, min(256, 4 * seqs)), (128, max(4, min(32, tokens // 32)))
        else:
            singles, runs = (32, min(32, 4 * seqs)), (64, 2 if tokens < 32 else 8)
        tile = min(tokens, 64 if self.on_gpu else 16)
        # A token is in at most two tiles, and a shared prefix needs two sequences.
        shapes = (seqs, 1, *singles), (seqs + seqs // 2 + 2 * (tokens // tile), tile, *runs)
        sweeps = [Sweep(n, t, span + -span % page_size, lanes) for n, t, span, lanes in shapes]
        return sweeps[:tokens]

    def work_size(self, tokens: int) -> int:
        return _FIELDS * sum(sweep.max_tiles for sweep in self._sweeps(tokens))

    def list_work(self, queries: Queries, tokens: int, tables: Ints | None = None) -> Ints:
        sweeps, single, size = self._sweeps(tokens), queries.length == 1, self.spec.page_size
        shared = np.zeros(self.spec.max_seqs, np.int32)  # By row: positions attended together.
        prefixes = Queries(*np.zeros((4, 0), np.int32))
        if tables is not None and not self.spec.window:
            prefixes, by_run = _shared_prefixes(queries, tables, size, sweeps[-1].tile // 2)
            shared[queries.row] = by_run
        lists = []
        for sweep, chosen in zip(sweeps, (single, ~single), strict=False):
            tiles = Queries(*(field[chosen] for field in queries)).tiled(sweep.tile)
            low, high = tiles.context(self.spec.window)
            listed = np.array([*tiles, low // size * size + shared[tiles.row], high, tiles.start])
            if sweep.tile > 1:
                tiles = prefixes.tiled(sweep.tile)
                common = [*tiles, 0 * tiles.row, shared[tiles.row], tokens + tiles.start]
                listed = np.concatenate([listed, common], axis=1)
            lists.append(_with_items(listed, sweep))
        return np.concatenate(lists, axis=1).reshape(-1)

    def attend(
        self, q: jax.Array, pool: jax.Array, tables: jax.Array, work: jax.Array
    ) -> jax.Array:
        sweeps = self._sweeps(len(q))
        lists = jnp.split(work.reshape(_FIELDS, -1), [sweeps[0].max_tiles], axis=1)
        out = jnp.zeros((2 * len(q), *q.shape[1:]), jnp.float32)
        log_total = jnp.full(out.shape[:-1], MASKED, jnp.float32)
        for sweep, tiles in zip(sweeps, lists, strict=False):
            rows = (self.spec.kv_heads, sweep.tile * self.spec.group)
            acc = jnp.zeros((*rows, self.spec.head_dim), jnp.float32)
            empty = _State(out, log_total, acc, acc[..., 0] + MASKED, acc[..., 0])
            body = functools.partial(self._iterate, sweep, tiles, q, pool, tables)
            out, log_total, *_ = lax.fori_loop(0, -(-tiles[-1, -1] // sweep.lanes), body, empty)
        own, common = jnp.split(out, 2)
        share = jax.nn.sigmoid(log_total[len(q) :] - log_total[: len(q)])[..., None]
        return (own + (common - own) * share).astype(q.dtype)

    def _iterate(
        self,
        sweep: Sweep,
        tiles: jax.Array,
        q: jax.Array,
        pool: jax.Array,
        tables: jax.Array,
        iteration: jax.Array,
        last: _State,
    ) -> _State:
        """Attends `lanes` items."""
        spec, lane, offsets = self.spec, jnp.arange(sweep.lanes), jnp.arange(sweep.tile)
        item = iteration * sweep.lanes + lane
        tile = jnp.minimum((tiles[-1] <= item[:, None]).sum(axis=1), sweep.max_tiles - 1)
        start, length, position, row, low, high, target, first_item, end_item = tiles[:, tile]
        real = item < end_item

        wanted = (low + (item - first_item) * sweep.span)[:, None] + jnp.arange(sweep.span)
        written = (wanted < high[:, None]) & real[:, None]
        columns = wanted[:, :: spec.page_size] // spec.page_size
        k, v = self._gather(pool, tables.at[row[:, None], columns].get(mode="clip"))
        v = jnp.where(written[:, None, :, None], v, 0)

        queries = q.at[start[:, None] + offsets].get(mode="clip").swapaxes(1, 2)
        queries = queries.reshape(sweep.lanes, spec.kv_heads, -1, spec.head_dim)
        product = functools.partial(
            jnp.einsum, precision=spec.precision, preferred_element_type=jnp.float32
        )
        scores = product("lhrd,lhds->lhrs", queries.astype(k.dtype), k) * spec.scale
        if spec.soft_cap:
            scores = jnp.tanh(scores / spec.soft_cap) * spec.soft_cap
        age = (position[:, None] + jnp.repeat(offsets, spec.group))[:, :, None] - wanted[:, None]
        seen = (age >= 0) & written[:, None]
        if spec.window:
            seen &= age < spec.window
        scores = jnp.where(seen[:, None], scores, -jnp.inf)

        # A tile's lanes gather in the first of them, which also takes over the last iteration's.
        leader = jnp.where(real, jnp.maximum(lane - (item - first_item), 0), lane)
        resumes = ((lane == 0) & (item > first_item))[:, None, None]
        peak = jnp.where(resumes, last.peak, MASKED).at[leader].max(scores.max(axis=-1))[leader]
        weights = jnp.exp(scores - peak[..., None])
        decay = jnp.exp(last.peak - peak)
        total = jnp.where(resumes, last.total * decay, 0).at[leader].add(weights.sum(axis=-1))
        acc = jnp.where(resumes[..., None], last.acc * decay[..., None], 0)
        acc = acc.at[leader].add(product("lhrs,lhsd->lhrd", weights.astype(v.dtype), v))

        # A tile that goes on in the next iteration is written again then.
        live = (offsets < length[:, None]) & (real & (leader == lane))[:, None]
        places = jnp.where(live, target[:, None] + offsets, len(last.out))

        def store(results: jax.Array, rows: jax.Array) -> jax.Array:
            by_token = rows.reshape(sweep.lanes, spec.kv_heads, sweep.tile, *results.shape[2:])
            return results.at[places].set(by_token.swapaxes(1, 2), mode="drop")

        out = store(last.out, acc / total[..., None])
        log_total = store(last.log_total, peak + jnp.log(total))
        return _State(out, log_total, acc[leader[-1]], peak[-1], total[leader[-1]])

    def _gather(self, pool: jax.Array, pages: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Reads pages [lanes, n]: keys [lanes, kv_heads, d, span] and values [..., span, d]."""
        _, _, heads, page_size, dim = pool.shape

        def read(which: int) -> jax.Array:
            planes = (pages[:, None, :] * 2 + which) * heads + jnp.arange(heads)[:, None]
            bits = pool.reshape(-1, page_size * dim).at[planes].get(mode="promise_in_bounds")
            if self.spec.dtype == "bfloat16" and not self.on_gpu:
                # The same as converting, in code that the CPU vectorises.
                return lax.bitcast_convert_type(bits.astype(jnp.uint32) << 16, jnp.float32)
            values = lax.bitcast_convert_type(bits, self.spec.dtype)
            return values if self.on_gpu else values.astype(jnp.float32)

        keys = read(0).reshape(len(pages), heads, -1, dim, page_size).swapaxes(2, 3)
        return keys.reshape(len(pages), heads, dim, -1), read(1).reshape(len(pages), heads, -1, dim)


def _with_items(tiles: Ints, sweep: Sweep) -> Ints:
    """Adds each tile's range of items to tiles [7, n], and pads: [_FIELDS, max_tiles]."""
    low, high = tiles[4:6]
    spans = -(-(high - low) // sweep.span)
    ends = np.cumsum(spans)
    listed = np.zeros((_FIELDS, sweep.max_tiles), np.int32)
    listed[-1] = spans.sum()
    listed[:, : len(ends)] = *tiles, ends - spans, ends
    return listed


def _shared_prefixes(
    queries: Queries, tables: Ints, page_size: int, min_tokens: int
) -> tuple[Queries, Ints]:
    """Finds groups of neighbouring runs that start with the same pages.

    Returns each group as one run that sits just past its prefix, and the prefix's length for
    each of the given runs, [runs], which is zero outside a group.
    """
    before, least = queries.position // page_size, -(-_MIN_SHARED_POSITIONS // page_size)
    links = np.minimum(before[1:], before[:-1])  # Pages that a run has in common with the next.
    links[tables[queries.row[1:], 0] != tables[queries.row[:-1], 0]] = 0
    groups, lengths = [], np.zeros_like(before)
    if links.max(initial=0) >= least:
        pages = tables[queries.row, : links.max()]
        same = np.logical_and.accumulate(pages[1:] == pages[:-1], axis=1)
        links = np.minimum(links, same.sum(axis=1))
        edges = np.flatnonzero(np.diff(links >= least, prepend=False, append=False))
        for first, last in edges.reshape(-1, 2).tolist():
            if (count := queries.length[first : last + 1].sum()) >= min_tokens:
                lengths[first : last + 1] = links[first:last].min() * page_size
                groups.append((queries.start[first], count, lengths[first], queries.row[first]))
    return Queries(*np.array(groups, np.int32).reshape(-1, 4).T), lengths
