"""The interface of the grouped product.

Tokens are ordered by their adapter's slot. The host cuts each slot's tokens into tiles, and a
tile reads only its own slot's matrices, so the cost follows the tokens.
"""

import abc
import dataclasses

import jax
import numpy as np

from pallas_kernels.attention.base import Ints, expand

LENGTH = 1  # A tile is (start, length, slot). Padding tiles come last, with no length.


@dataclasses.dataclass(frozen=True)
class GroupedProduct(abc.ABC):
    slots: int

    @abc.abstractmethod
    def tile(self, tokens: int) -> int:
        """The most tokens in a tile, for a step padded to `tokens`."""

    def work_size(self, tokens: int) -> int:
        groups = min(self.slots, tokens)
        return 3 * (groups + (tokens - groups) // self.tile(tokens))

    def list_work(self, slots: Ints, tokens: int) -> Ints:
        """Maps the real tokens' ascending slots [any], -1 for none, to [work_size(tokens)]."""
        edges, size = np.searchsorted(slots, np.arange(self.slots + 1)), self.tile(tokens)
        slot, index = expand((-(-np.diff(edges) // size)).astype(np.int32))
        starts = edges[slot] + index * size
        work = np.zeros((3, self.work_size(tokens) // 3), np.int32)
        work[:, : len(slot)] = starts, np.minimum(edges[slot + 1] - starts, size), slot
        return work.reshape(-1)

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
        """Adds to y [tokens, out] what each token's slot makes of x [tokens, in].

        The layer fuses parts of these `widths`. Part p gets x times a[slot, p], from a
        [slots, parts, rank, in], times its own rows of b[slot], from b [slots, out, rank].
        Other tokens' rows of x may hold anything.
        """
