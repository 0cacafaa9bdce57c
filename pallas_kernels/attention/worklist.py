"""The list of (query tile, context span) items that a GPU kernel's grid follows.

Long contexts are cut into parts until the card is full and no program outlasts the rest by
much. A part leaves a partial result in the scratch row of its own index, so parts come first
in the list. Whole tiles follow, longest first, then padding items, whose length is zero.

A tile may also hold the tokens of several sequences, over a prefix that they share. Their own tiles
then start where that ends. The merges know nothing of that, so only a kernel that merges by token
may ask for it.
"""

import dataclasses
from typing import TypeVar

import jax
import numpy as np

from pallas_kernels.attention.base import AttentionSpec, Ints, Queries, expand
from pallas_kernels.attention.prefixes import SharedPrefixes, shared_prefixes

# An item's fields: the tile, the positions [LOW, HIGH) to read, and whether it is a part.
START, LENGTH, POSITION, ROW, LOW, HIGH, IS_PART = range(7)
ITEM_FIELDS = 8
# A merge has the tile's START and LENGTH, then the range of items that are its parts.
FIRST_PART, PARTS = 2, 3
MERGE_FIELDS = 4
MAX_PARTS = 32

A = TypeVar("A", Ints, jax.Array)


@dataclasses.dataclass(frozen=True)
class WorkList:
    """Lays out one token bucket's work list, and fills it for each step."""

    spec: AttentionSpec
    tokens: int
    tile: int  # Query tokens per item.
    block: int  # Parts start at multiples of this many positions.
    programs: int  # Programs that fill the card. An item has one for each key-value head.
    min_span: int = 128  # A shorter part costs more to merge than it saves.
    shares: bool = False  # Whether it has room for tiles over shared prefixes.

    @property
    def _wanted_items(self) -> int:
        return -(-self.programs // self.spec.kv_heads)

    @property
    def max_parts(self) -> int:
        # Rounding to the nearest count makes at most 2 parts of 1.5 spans.
        return min(self._wanted_items * 4 // 3 + 2, self._max_tiles * MAX_PARTS)

    @property
    def max_merges(self) -> int:
        return min(self.max_parts // 2, self._max_tiles)

    @property
    def _max_tiles(self) -> int:
        seqs = self.spec.most_runs(self.tokens)
        return seqs + (self.tokens - seqs) // self.tile + self.max_shared_tiles

    @property
    def max_shared_tiles(self) -> int:
        return min(self.tokens, self.spec.max_seqs) // 2 + 2 if self.shares else 0

    def shared_prefixes(self, queries: Queries, tables: Ints | None) -> SharedPrefixes | None:
        """Returns the prefixes that the list would read together. Longer runs fill their tiles."""
        found = self.shares and shared_prefixes(self.spec, queries, tables, self.tile // 2)
        if not found:
            return None
        tiles = np.cumsum(-(-found.groups.length // self.tile))
        return found.only(tiles <= self.max_shared_tiles, queries)

    @property
    def max_items(self) -> int:
        return self._max_tiles + self.max_parts

    @property
    def size(self) -> int:
        return self.max_items * ITEM_FIELDS + self.max_merges * MERGE_FIELDS

    def fill(self, queries: Queries, tables: Ints | None = None) -> Ints:
        """Returns the work list [size] for a step."""
        work = np.zeros(self.size, np.int32)
        items, merges = self.split(work)
        tiles, low, high = queries.with_context(self.tile, self.spec)
        # A block that a token cannot see changes no bit of its result, so a fixed order needs only
        # fixed block edges.
        edge = self.block if self.spec.fixed_order else self.spec.page_size
        low = low // edge * edge
        if shared := self.shared_prefixes(queries, tables):
            lengths = np.zeros(self.spec.max_seqs, np.int32)
            lengths[queries.row], together = shared.lengths, shared.groups.tiled(self.tile)
            low = np.concatenate([lengths[tiles.row], np.zeros_like(together.row)])
            high = np.concatenate([high, lengths[together.row]])
            tiles = Queries(*np.concatenate([tiles, together], axis=1))
        extent = high - low
        order = np.argsort(-extent)
        listed = np.stack([*tiles, low, high], axis=1)[order]

        span = max(self.min_span, int(extent.sum(dtype=np.int64)) / self._wanted_items)
        cut = 0 if self.spec.fixed_order else int(np.count_nonzero(extent >= 1.5 * span))
        used = 0
        if cut:
            extent = extent[order[:cut]]
            wanted = np.minimum(extent / span + 0.5, MAX_PARTS).astype(np.int32)
            stride = -(-extent // (wanted * self.block)) * self.block
            parts = -(-extent // stride)
            tile, index = expand(parts)
            used = len(tile)
            items[:used, :IS_PART] = listed[tile]
            items[:used, LOW] += index * stride[tile]
            items[:used, HIGH] = np.minimum(items[:used, LOW] + stride[tile], items[:used, HIGH])
            items[:used, IS_PART] = 1
            merges[:cut, :FIRST_PART] = listed[:cut, :FIRST_PART]
            merges[:cut, FIRST_PART] = np.cumsum(parts) - parts
            merges[:cut, PARTS] = parts
        items[used : used + len(listed) - cut, :IS_PART] = listed[cut:]
        return work

    def split(self, work: A) -> tuple[A, A]:
        """Views work [size] as items [max_items, 8] and merges [max_merges, 4]."""
        edge = self.max_items * ITEM_FIELDS
        return work[:edge].reshape(-1, ITEM_FIELDS), work[edge:].reshape(-1, MERGE_FIELDS)
