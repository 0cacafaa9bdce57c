"""Ragged paged attention in plain XLA: the fallback that every CPU and card can run.

The host lists query tiles and how many spans of context each has. A loop on the device walks
those (tile, span) items a few lanes at a time, and stops after the last real one, so the cost
follows the real contexts. Single tokens and longer runs are listed apart, each with its tile.

Neighbouring sequences that share their first pages attend to those together, as one long run,
and each token's two results are merged at the end.

A page holds its keys transposed, [head_dim, page_size]. The CPU's products read them twice as
fast that way. Latents are values too, and are held as those are.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import NDArray

from pallas_kernels.attention import float8
from pallas_kernels.attention.base import MASKED, Ints, PagedAttention, Queries, bias_row, bias_rows
from pallas_kernels.attention.prefixes import shared_prefixes

# A tile's fields: those of `Queries`, the positions [low, high) to read, where its results go
# and its range of items.
FIELDS = 9
_FEW_TOKENS = 8  # So many are enough to read a prefix together.
_CPU_KEYS_AN_ITERATION = 200_000  # Elements. They should stay in the CPU's cache until used.


class _State(NamedTuple):
    """Holds what the loop carries from one iteration to the next."""

    # Each token's result over its own context, then each token's result over a shared prefix.
    out: jax.Array  # [2 * tokens, kv_heads, group, value_dim]
    log_total: jax.Array  # [2 * tokens, kv_heads, group]
    # The running softmax of the last lane, whose tile may go on: [kv_heads, rows, ...].
    acc: jax.Array
    peak: jax.Array
    total: jax.Array


@dataclasses.dataclass(frozen=True)
class Sweep:
    """Holds the static sizes of one loop over (tile, span) items."""

    max_tiles: int
    tile: int  # Query tokens per item.
    span: int  # Positions per item, in whole pages.
    lanes: int  # Items per iteration.


@dataclasses.dataclass(frozen=True)
class XlaAttention(PagedAttention):
    """Runs attention as XLA loops over tiles of queries and spans of context."""

    on_gpu: bool = False  # A card waits for the host at each iteration, so it takes large ones.

    def kv_cache_type(self, pages: int) -> jax.ShapeDtypeStruct:
        """Returns a layer's KV cache's type: [pages * planes * kv_heads, page_size * head_dim].

        The axes are merged, because XLA would copy a KV cache that has an axis of length 1.
        """
        spec = self.spec
        # XLA widens a 16-bit float array around a scatter where the processor lacks the type,
        # which would copy the KV cache. It leaves integers alone.
        bits = f"uint{8 * spec.value_bytes}"
        return jax.ShapeDtypeStruct(
            (pages * spec.planes * spec.kv_heads, spec.page_size * spec.head_dim), bits
        )

    def as_kv_cache(self, pages: NDArray[Any]) -> NDArray[Any]:
        planes, kv_cache = pages.copy(), self.kv_cache_type(len(pages))
        if not self.spec.latent_dim:
            planes[:, 0] = pages[:, 0].swapaxes(-1, -2).reshape(pages[:, 0].shape)
        return np.reshape(planes.view(kv_cache.dtype), kv_cache.shape)

    def scatter(self, kv_cache: jax.Array, kv: jax.Array, slots: jax.Array) -> jax.Array:
        """Stores kv [tokens, planes, kv_heads, head_dim] at slots [tokens], in that layout."""
        heads, page_size, dim = self.spec.kv_heads, self.spec.page_size, self.spec.head_dim
        page, offset = (part[:, None] for part in divmod(slots, page_size))
        first = page * self.spec.planes * heads
        plane = jnp.where(page < 0, len(kv_cache), first) + jnp.arange(heads)
        k, v = (
            lax.bitcast_convert_type(self.spec.stored(kv[:, i]), kv_cache.dtype) for i in (0, -1)
        )
        # Indexing only leading axes keeps XLA from transposing the KV cache.
        written = kv_cache
        if not self.spec.latent_dim:
            keys = kv_cache.reshape(-1, dim, page_size).at[
                plane[..., None], jnp.arange(dim), offset[..., None]
            ]
            written, plane = keys.set(k, mode="drop"), plane + heads
        values = written.reshape(-1, page_size, dim).at[plane, offset]
        return values.set(v, mode="drop").reshape(kv_cache.shape)

    def _sweeps(self, tokens: int) -> list[Sweep]:
        """Returns the loop for single tokens, then, if `tokens` exceeds 1, the loop for runs."""
        seqs, page_size = self.spec.most_runs(tokens), self.spec.page_size
        if self.on_gpu:
            singles, runs = (128, min(256, 4 * seqs)), (128, max(4, min(32, tokens // 32)))
        else:
            lanes = max(_CPU_KEYS_AN_ITERATION // (32 * self.spec.kv_heads * self.spec.head_dim), 4)
            singles, runs = (32, min(lanes, 8 * seqs)), (64, min(lanes // 4, -(-tokens // 8)))
        tile = min(tokens, 64 if self.on_gpu else 16)
        # A token is in at most two tiles, and a shared prefix needs two sequences.
        shapes = (seqs, 1, *singles), (seqs + seqs // 2 + 2 * (tokens // tile), tile, *runs)
        sweeps = [Sweep(n, t, span + -span % page_size, lanes) for n, t, span, lanes in shapes]
        return sweeps[:tokens]

    def temporary_bytes(self, tokens: int) -> int:
        """Bounds the memory that `attend` uses, beyond a few arrays shaped like q."""
        spec = self.spec

        def of(sweep: Sweep) -> int:
            rows = sweep.tile * spec.group
            gathered = (2 if self.on_gpu and spec.dtype != "float32" else 4) * sweep.span
            floats = (gathered + 5 * rows) * spec.head_dim + 4 * rows * sweep.span
            return 4 * sweep.lanes * spec.kv_heads * floats

        return sum(map(of, self._sweeps(tokens)))

    def work_size(self, tokens: int) -> int:
        return FIELDS * sum(sweep.max_tiles for sweep in self._sweeps(tokens))

    def list_work(self, queries: Queries, tokens: int, tables: Ints | None = None) -> Ints:
        sweeps, size = self._sweeps(tokens), self.spec.page_size
        shared = np.zeros(self.spec.max_seqs, np.int32)  # Each row's shared prefix length.

        def over_own_context(runs: Queries) -> Ints:
            tiles, low, high = runs.with_context(sweeps[-1].tile, self.spec)
            return np.array([*tiles, low // size * size + shared[tiles.row], high, tiles.start])

        runs, tile, single = [np.zeros((7, 0), np.int32)], sweeps[-1].tile, queries.length == 1
        if found := shared_prefixes(self.spec, queries, tables):
            # A tile that is mostly padding would cost more than its tokens do alone.
            found = found.only(found.groups.length >= min(tile // 2, _FEW_TOKENS), queries)
            shared[queries.row], tiles = found.lengths, found.groups.tiled(tile)
            low, high = np.zeros_like(tiles.row), shared[tiles.row]
            runs.append(np.array([*tiles, low, high, tokens + tiles.start]))
        if not single.all():
            runs.append(over_own_context(Queries(*np.array(queries)[:, ~single])))
            queries = Queries(*np.array(queries)[:, single])
        lists = over_own_context(queries), np.concatenate(runs, axis=1)
        return np.concatenate(list(map(with_items, lists, sweeps)), axis=1).reshape(-1)

    def attend(
        self,
        q: jax.Array,
        kv_cache: jax.Array,
        tables: jax.Array,
        work: jax.Array,
        sinks: jax.Array | None = None,
        bias: jax.Array | None = None,
    ) -> jax.Array:
        sweeps = self._sweeps(len(q))
        lists = jnp.split(work.reshape(FIELDS, -1), [sweeps[0].max_tiles], axis=1)
        out = jnp.zeros((2 * len(q), *q.shape[1:3], self.spec.value_dim), jnp.float32)
        log_total = jnp.full(out.shape[:-1], MASKED, jnp.float32)
        for sweep, tiles in zip(sweeps, lists, strict=False):
            rows = (self.spec.kv_heads, sweep.tile * self.spec.group)
            acc = jnp.zeros((*rows, self.spec.value_dim), jnp.float32)
            empty = _State(out, log_total, acc, acc[..., 0] + MASKED, acc[..., 0])
            body = functools.partial(self._iterate, sweep, tiles, q, kv_cache, tables, bias)
            out, log_total, *_ = lax.fori_loop(0, -(-tiles[-1, -1] // sweep.lanes), body, empty)
        own, common = jnp.split(out, 2)
        share = jax.nn.sigmoid(log_total[len(q) :] - log_total[: len(q)])[..., None]
        out = own + (common - own) * share
        if sinks is not None:
            out *= jax.nn.sigmoid(jnp.logaddexp(*jnp.split(log_total, 2)) - sinks)[..., None]
        return out.astype(q.dtype)

    def _iterate(
        self,
        sweep: Sweep,
        tiles: jax.Array,
        q: jax.Array,
        kv_cache: jax.Array,
        tables: jax.Array,
        bias: jax.Array | None,
        iteration: jax.Array,
        last: _State,
    ) -> _State:
        """Runs one iteration of a loop, which attends `sweep.lanes` items."""
        spec, lane, offsets = self.spec, jnp.arange(sweep.lanes), jnp.arange(sweep.tile)
        item = iteration * sweep.lanes + lane
        tile = jnp.minimum((tiles[-1] <= item[:, None]).sum(axis=1), sweep.max_tiles - 1)
        start, length, position, row, low, high, target, first_item, end_item = tiles[:, tile]
        real = item < end_item

        wanted = (low + (item - first_item) * sweep.span)[:, None] + jnp.arange(sweep.span)
        scores, v = self._scores(
            sweep.tile, q, kv_cache, tables, bias, start, position, row, wanted, high * real
        )

        # A tile's lanes gather in the first of them, which also takes over the last iteration's.
        leader = jnp.where(real, jnp.maximum(lane - (item - first_item), 0), lane)
        resumes = ((lane == 0) & (item > first_item))[:, None, None]
        peak = jnp.where(resumes, last.peak, MASKED).at[leader].max(scores.max(axis=-1))[leader]
        weights = jnp.exp(scores - peak[..., None])
        decay = jnp.exp(last.peak - peak)
        total = self._add(jnp.where(resumes, last.total * decay, 0), leader, weights.sum(axis=-1))
        acc = jnp.where(resumes[..., None], last.acc * decay[..., None], 0)
        acc = self._add(acc, leader, self._weighted(weights, v))

        # A tile that goes on in the next iteration is written again then.
        live = (offsets < length[:, None]) & (real & (leader == lane))[:, None]
        places = jnp.where(live, target[:, None] + offsets, len(last.out))

        def store(results: jax.Array, rows: jax.Array) -> jax.Array:
            by_token = rows.reshape(sweep.lanes, spec.kv_heads, sweep.tile, *results.shape[2:])
            return results.at[places].set(by_token.swapaxes(1, 2), mode="drop")

        out = store(last.out, acc / total[..., None])
        log_total = store(last.log_total, peak + jnp.log(total))
        return _State(out, log_total, acc[leader[-1]], peak[-1], total[leader[-1]])

    def _scores(
        self,
        tile: int,
        q: jax.Array,
        kv_cache: jax.Array,
        tables: jax.Array,
        bias: jax.Array | None,
        start: jax.Array,
        position: jax.Array,
        row: jax.Array,
        wanted: jax.Array,
        high: jax.Array,
    ) -> tuple[jax.Array, jax.Array]:
        """Returns each lane's masked scores [lanes, kv_heads, rows, span] and its values.

        The values are [lanes, kv_heads, span, d]. `wanted` [lanes, span] holds the positions to
        read, and `start`, `position`, `row` and `high` are [lanes].
        """
        spec, offsets, written = self.spec, jnp.arange(tile), wanted < high[:, None]
        columns = wanted[:, :: spec.page_size] // spec.page_size
        k, v = self._gather(kv_cache, tables.at[row[:, None], columns].get(mode="clip"))
        queries = q.at[start[:, None] + offsets].get(mode="clip").swapaxes(1, 2)
        queries = queries.reshape(len(wanted), spec.kv_heads, -1, spec.head_dim)
        scores = self._product("lhrd,lhds->lhrs", queries, k) * spec.scale
        if spec.soft_cap:
            scores = jnp.tanh(scores / spec.soft_cap) * spec.soft_cap
        if bias is not None:
            span = wanted.shape[1]
            rows = bias_row(spec, wanted[:, :1] - position[:, None] - offsets, span)
            added = bias_rows(bias, span).at[:, :, rows].get(mode="promise_in_bounds")
            scores += added.transpose(2, 0, 3, 1, 4).reshape(scores.shape)
        age = (position[:, None] + jnp.repeat(offsets, spec.group))[:, :, None] - wanted[:, None]
        seen = (age >= 0) & written[:, None]
        if spec.window:
            seen &= age < spec.window_at(position[:, None, None])
        return jnp.where(seen[:, None], scores, -jnp.inf), jnp.where(
            written[:, None, :, None], v, 0
        )

    def _weighted(self, weights: jax.Array, v: jax.Array) -> jax.Array:
        return self._product("lhrs,lhsd->lhrd", weights, v)

    def _product(self, axes: str, x: jax.Array, stored: jax.Array) -> jax.Array:
        return jnp.einsum(
            axes,
            x.astype(stored.dtype),
            stored,
            precision=self.spec.precision,
            preferred_element_type=jnp.float32,
        )

    def _add(self, sums: jax.Array, leader: jax.Array, terms: jax.Array) -> jax.Array:
        """Adds terms [lanes, ...] to the sums [lanes, ...] of their leaders [lanes]."""
        if not self.on_gpu:
            return sums.at[leader].add(terms)
        # A card would scatter with atomics, whose order, and so rounding, varies between runs.
        follows = leader[:, None] == jnp.arange(len(leader))
        chosen = jnp.where(follows[..., None], terms.reshape(len(leader), 1, -1), 0)
        return sums + chosen.sum(axis=0).reshape(sums.shape)

    def _gather(self, kv_cache: jax.Array, pages: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Reads pages [lanes, n]: keys [lanes, kv_heads, d, span] and values [..., span, d]."""
        heads, page_size, dim = self.spec.kv_heads, self.spec.page_size, self.spec.head_dim

        def read(which: int) -> jax.Array:
            planes = pages[:, None, :] * self.spec.planes + which
            planes = planes * heads + jnp.arange(heads)[:, None]
            bits = kv_cache.at[planes].get(mode="promise_in_bounds")
            if self.spec.cache_dtype:
                wide = self.spec.dtype if self.on_gpu else "float32"
                return float8.widen(bits, self.spec.cache_dtype, wide)
            if self.spec.dtype == "bfloat16" and not self.on_gpu:
                # The same as converting, in code that the CPU vectorises.
                return lax.bitcast_convert_type(bits.astype(jnp.uint32) << 16, jnp.float32)
            values = lax.bitcast_convert_type(bits, self.spec.dtype)
            return values if self.on_gpu else values.astype(jnp.float32)

        if self.spec.latent_dim:
            latents = read(0).reshape(len(pages), heads, -1, dim)
            return latents.swapaxes(2, 3), latents[..., : self.spec.latent_dim]
        keys = read(0).reshape(len(pages), heads, -1, dim, page_size).swapaxes(2, 3)
        return keys.reshape(len(pages), heads, dim, -1), read(1).reshape(len(pages), heads, -1, dim)


def with_items(tiles: Ints, sweep: Sweep) -> Ints:
    """Adds each tile's range of items to tiles [7, n], and pads: [FIELDS, max_tiles]."""
    listed = np.zeros((FIELDS, sweep.max_tiles), np.int32)
    if tiles.size:
        listed[:-2, : tiles.shape[1]] = tiles
        spans = (listed[5] - listed[4] + (sweep.span - 1)) // sweep.span
        listed[-1] = spans.cumsum()
        listed[-2] = listed[-1] - spans
    return listed
