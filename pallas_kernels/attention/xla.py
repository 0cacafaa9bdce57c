"""Ragged paged attention in plain XLA, for the CPU and for cards that Triton does not serve.

The host lists query tiles and how many spans of context each has. A loop on the device walks
those (tile, span) items a few lanes at a time, and stops after the last real one, so the cost
follows the real contexts. Single tokens and longer runs are listed apart, each with its tile.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.attention.base import MASKED, Ints, PagedAttention, Queries

_FIELDS = 7  # Those of `Queries`, the first position to read, and the tile's range of items.
State = tuple[jax.Array, jax.Array, jax.Array, jax.Array]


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

    def _sweeps(self, tokens: int) -> tuple[Sweep, Sweep]:
        spec = self.spec
        seqs = min(tokens, spec.max_seqs)
        if self.on_gpu:
            tile, span, lanes, run_lanes = (
                64,
                128,
                min(256, 4 * seqs),
                max(4, min(32, tokens // 32)),
            )
        else:
            tile, span, lanes, run_lanes = 32, 64, min(16, 2 * seqs), 1 if tokens < 64 else 4
        tile, span = min(tile, tokens), -(-span // spec.page_size) * spec.page_size
        return Sweep(seqs, 1, span, lanes), Sweep(seqs + tokens // tile, tile, span, run_lanes)

    def work_size(self, tokens: int) -> int:
        return _FIELDS * sum(sweep.max_tiles for sweep in self._sweeps(tokens))

    def list_work(self, queries: Queries, tokens: int) -> Ints:
        single, page_size, lists = queries.length == 1, self.spec.page_size, []
        for sweep, chosen in zip(self._sweeps(tokens), (single, ~single), strict=True):
            tiles = Queries(*(field[chosen] for field in queries)).tiled(sweep.tile)
            low, high = tiles.context(self.spec.window)
            low = low // page_size * page_size
            spans = -(-(high - low) // sweep.span)
            ends = np.cumsum(spans)
            listed = np.zeros((_FIELDS, sweep.max_tiles), np.int32)
            listed[-1] = spans.sum()
            listed[:, : len(ends)] = *tiles, low, ends - spans, ends
            lists.append(listed)
        return np.concatenate(lists, axis=1).reshape(-1)

    def attend(
        self, q: jax.Array, pool: jax.Array, tables: jax.Array, work: jax.Array
    ) -> jax.Array:
        sweeps = self._sweeps(len(q))
        lists = jnp.split(work.reshape(_FIELDS, -1), [sweeps[0].max_tiles], axis=1)
        out = jnp.zeros(q.shape, jnp.float32)
        for sweep, tiles in zip(sweeps, lists, strict=True):
            rows = (self.spec.kv_heads, sweep.tile * self.spec.group)
            empty = (
                out,
                jnp.zeros((*rows, self.spec.head_dim), jnp.float32),
                jnp.full(rows, MASKED, jnp.float32),
                jnp.zeros(rows, jnp.float32),
            )
            body = functools.partial(self._iterate, sweep, tiles, q, pool, tables)
            out = lax.fori_loop(0, -(-tiles[-1, -1] // sweep.lanes), body, empty)[0]
        return out.astype(q.dtype)

    def _iterate(
        self,
        sweep: Sweep,
        tiles: jax.Array,
        q: jax.Array,
        pool: jax.Array,
        tables: jax.Array,
        iteration: jax.Array,
        state: State,
    ) -> State:
        """Attends `lanes` items. The state is the output, and the last lane's running softmax."""
        spec, lane = self.spec, jnp.arange(sweep.lanes)
        out, last_acc, last_peak, last_total = state
        item = iteration * sweep.lanes + lane
        tile = jnp.minimum((tiles[-1] <= item[:, None]).sum(axis=1), sweep.max_tiles - 1)
        start, length, position, row, low, first_item, end_item = tiles[:, tile]
        real = item < end_item

        offsets = jnp.arange(sweep.tile)
        tokens = jnp.where(
            (offsets < length[:, None]) & real[:, None], start[:, None] + offsets, len(q)
        )
        wanted = (low + (item - first_item) * sweep.span)[:, None] + jnp.arange(sweep.span)
        written = (wanted < (position + length)[:, None]) & real[:, None]
        pages = tables.at[row[:, None], wanted[:, :: spec.page_size] // spec.page_size].get(
            mode="clip"
        )
        k = self._gather(pool, pages, 0)
        v = jnp.where(written[:, None, :, None], self._gather(pool, pages, 1), 0)

        queries = q.at[tokens].get(mode="clip").swapaxes(1, 2)
        queries = queries.reshape(sweep.lanes, spec.kv_heads, -1, spec.head_dim)
        product = functools.partial(
            jnp.einsum, precision=spec.precision, preferred_element_type=jnp.float32
        )
        scores = product("lhrd,lhsd->lhrs", queries.astype(k.dtype), k) * spec.scale
        if spec.soft_cap:
            scores = jnp.tanh(scores / spec.soft_cap) * spec.soft_cap
        age = (position[:, None] + jnp.repeat(offsets, spec.group))[:, :, None] - wanted[:, None]
        seen = (age >= 0) & written[:, None]
        if spec.window:
            seen &= age < spec.window
        scores = jnp.where(seen[:, None], scores, -jnp.inf)

        # A tile's lanes gather in the first of them, which also takes over the last iteration's.
        leader = jnp.maximum(lane - (item - first_item), 0)
        leader = jnp.where(real, leader, lane)
        resumes = ((lane == 0) & (item > first_item))[:, None, None]
        peak = jnp.where(resumes, last_peak, MASKED).at[leader].max(scores.max(axis=-1))[leader]
        weights = jnp.exp(scores - peak[..., None])
        decay = jnp.exp(last_peak - peak)
        total = jnp.where(resumes, last_total * decay, 0).at[leader].add(weights.sum(axis=-1))
        acc = jnp.where(resumes[..., None], last_acc * decay[..., None], 0)
        acc = acc.at[leader].add(product("lhrs,lhsd->lhrd", weights.astype(v.dtype), v))

        # A tile that goes on in the next iteration is written again then.
        result = (acc / total[..., None]).reshape(
            sweep.lanes, spec.kv_heads, sweep.tile, *q.shape[2:]
        )
        tokens = jnp.where((leader == lane)[:, None], tokens, len(q))
        out = out.at[tokens].set(result.swapaxes(1, 2), mode="drop")
        return out, acc[leader[-1]], peak[-1], total[leader[-1]]

    def _gather(self, pool: jax.Array, pages: jax.Array, which: int) -> jax.Array:
        """Reads the keys (0) or values (1) of pages [lanes, n]: [lanes, kv_heads, span, d]."""
        heads, dim = self.spec.kv_heads, self.spec.head_dim
        planes = (pages[:, None, :] * 2 + which) * heads + jnp.arange(heads)[:, None]
        bits = pool.reshape(-1, self.spec.page_size, dim).at[planes].get(mode="clip")
        values = lax.bitcast_convert_type(bits, self.spec.dtype).reshape(len(pages), heads, -1, dim)
        return values if self.on_gpu else values.astype(jnp.float32)
