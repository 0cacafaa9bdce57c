"""The interface of the grouped product, which applies a different LoRA adapter to each token.

Tokens are ordered by their adapter's slot. The host cuts each slot's tokens into tiles, and a
tile reads only its own slot's matrices, so the cost follows the tokens.
"""

import abc
import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.attention.base import Ints, expand

LENGTH = 1  # A tile is (start, length, slot). Padding tiles come last, with no length.
RANK_MULTIPLE = 16  # A card's kernels take so many ranks at a time. Others cost a padded copy.


@dataclasses.dataclass(frozen=True)
class GroupedProduct(abc.ABC):
    """The base class of LoRA kernels. The device holds one adapter in each of `slots` slots."""

    slots: int

    @abc.abstractmethod
    def tile(self, tokens: int) -> int:
        """Returns the most tokens in a tile, for a step padded to `tokens`."""

    def work_size(self, tokens: int) -> int:
        """Returns the length of the work list for a step padded to `tokens`."""
        groups = min(self.slots, tokens)
        return 3 * (groups + (tokens - groups) // self.tile(tokens))

    def list_work(self, slots: Ints, tokens: int) -> Ints:
        """Builds the work list [work_size(tokens)] of a step's tiles, on the host.

        `slots` [real tokens] holds each token's slot in ascending order, with -1 for no adapter.
        """
        edges, size = np.searchsorted(slots, np.arange(self.slots + 1)), self.tile(tokens)
        slot, index = expand((-(-np.diff(edges) // size)).astype(np.int32))
        starts = edges[slot] + index * size
        work = np.zeros((3, self.work_size(tokens) // 3), np.int32)
        work[:, : len(slot)] = starts, np.minimum(edges[slot + 1] - starts, size), slot
        return work.reshape(-1)

    def for_experts(self, experts: int, choices: int) -> Self:
        """Returns the product with a slot for each expert of each adapter, for so many choices."""
        return dataclasses.replace(self, slots=self.slots * experts)

    def most_tiles(self, rows: int, used: int) -> int:
        """Counts the tiles that `find_work` lists."""
        return -(-rows // self.tile(rows)) + min(self.slots, used)

    def find_work(self, slots: jax.Array, used: int) -> jax.Array:
        """Builds a work list on the device, from each row's slot [rows] or -1.

        A slot's rows must lie together, and at most `used` rows may have one. No tile crosses a
        multiple of the tiles' size. A padding tile has a slot that is out of range.
        """
        places, count = jnp.arange(len(slots)), self.most_tiles(len(slots), used)
        begins = (slots != jnp.roll(slots, 1)) | (places % self.tile(len(slots)) == 0)
        begins &= slots >= 0
        tile = jnp.where(slots >= 0, begins.cumsum() - 1, count)
        # Each row adds 1 to its tile's length, and the first also supplies its start and its slot.
        terms = jnp.stack([begins * places, jnp.ones_like(places), begins * (slots - self.slots)])
        blank = jnp.zeros((3, count), jnp.int32).at[2].set(self.slots)
        return blank.at[:, tile].add(terms, mode="drop").reshape(-1)

    def tiles(self, work: jax.Array) -> jax.Array:
        """Returns each tile's start, length and slot [3, tiles] from a work list."""
        return work.reshape(3, -1)

    @abc.abstractmethod
    def add(
        self,
        y: jax.Array,
        x: jax.Array,
        a: jax.Array,
        b: jax.Array,
        widths: tuple[int, ...],
        work: jax.Array,
    ) -> jax.Array:
        """Returns y [tokens, out] plus each token's low-rank update of x [tokens, in].

        a is [slots, parts, rank, in] and b is [slots, out, rank], for a layer that fuses parts of
        these `widths`. Part p gets x times a[slot, p], times its own rows of b[slot]. The rows of x
        that are in no tile may hold anything.
        """
