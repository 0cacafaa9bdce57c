"""The grouped product on Pallas's Mosaic GPU backend, for every card from the T4 on.

Each slot is an expert. The experts' kernel shrinks the tokens to their ranks, and a second kernel
expands those and adds them in place. Tokens stay where they are: a step is cut into blocks of equal
size, and a block has a tile for each slot among its tokens.

Pallas takes a second to import, so that waits until a kernel is traced.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.attention.base import Ints
from pallas_kernels.experts.card import BLOCK
from pallas_kernels.experts.mma import GroupedMatmul
from pallas_kernels.lora.base import RANK_MULTIPLE
from pallas_kernels.lora.xla import XlaProduct

_FIELDS = 5  # Each tile's start, length and slot, then each block's first tile and its count.


@dataclasses.dataclass(frozen=True)
class MosaicProduct(XlaProduct):
    """Applies 16-bit adapters with two launches. A layer of odd sizes stays with XLA."""

    on_gpu: bool = True
    card: GroupedMatmul = dataclasses.field(default_factory=GroupedMatmul)

    def tile(self, tokens: int) -> int:
        return 16 if tokens <= 512 else min(self.tallest, 64)

    def work_size(self, tokens: int) -> int:
        return _FIELDS * (-(-tokens // self.tile(tokens)) + min(self.slots, tokens) - 1)

    def list_work(self, slots: Ints, tokens: int) -> Ints:
        size, places = self.tile(tokens), np.arange(len(slots))
        begins = (np.diff(slots, prepend=-1) != 0) | (places % size == 0)
        starts = np.flatnonzero(begins & (slots >= 0))
        work = np.zeros((_FIELDS, self.work_size(tokens) // _FIELDS), np.int32)
        work[2] = self.slots  # That is how the experts' kernel knows an unused tile.
        work[:3, : len(starts)] = starts, np.diff(starts, append=len(slots)), slots[starts]
        work[4] = np.bincount(starts // size, minlength=work.shape[1])
        work[3] = work[4].cumsum() - work[4]
        return work.reshape(-1)

    def find_work(self, slots: jax.Array, used: int) -> jax.Array:
        tiles = super().find_work(slots, used).reshape(3, -1)
        blocks = tiles[0] // self.tile(len(slots))
        counts = jnp.zeros_like(blocks).at[blocks].add(jnp.sign(tiles[1]))
        return jnp.concatenate([tiles.reshape(-1), counts.cumsum() - counts, counts])

    def tiles(self, work: jax.Array) -> jax.Array:
        return work.reshape(_FIELDS, -1)[:3]

    def add(
        self,
        y: jax.Array,
        x: jax.Array,
        a: jax.Array,
        b: jax.Array,
        widths: tuple[int, ...],
        work: jax.Array,
    ) -> jax.Array:
        (tokens, inputs), work = x.shape, work.reshape(_FIELDS, -1)
        if inputs % BLOCK or math.gcd(*widths) % (BLOCK // 2):
            return super().add(y, x, a, b, widths, work[:3])
        from pallas_kernels.lora.mosaic_kernels import expand, shrink

        size = self.tile(tokens)
        x, y = _padded(x.astype(a.dtype), 0, size), _padded(y, 0, size)
        a, b = _padded(a, 2, RANK_MULTIPLE), _padded(b, 2, RANK_MULTIPLE)
        return expand(self.card, y, shrink(self.card, x, a, work, size), b, widths, work)[:tokens]


def _padded(array: jax.Array, axis: int, multiple: int) -> jax.Array:
    return jnp.pad(array, [(0, -n % multiple * (i == axis)) for i, n in enumerate(array.shape)])
