"""The grouped product in plain XLA, for any weight format. Gradients go through this form.

`ragged_dot` would multiply every row by every expert on a card. Here each tile takes a copy of its
own expert's matrix into one batched product, so the work stays within three times the real rows'.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from pallas_kernels.experts.routing import Routes

# Tiles take turns if their copies would be larger. That needs a loop, which a CUDA graph cannot
# hold, so the limit is above what small models need.
COPIED_BYTES = 2**28


def tile(choices: int, experts: int) -> int:
    """Returns the rows of a tile: an expert's mean number, rounded up to a power of two."""
    return 1 << (-(-choices // experts) - 1).bit_length()


def tiles_at_once(tiles: int, expert_bytes: int) -> int:
    """Returns how many tiles one product takes. It divides `tiles`, so that all turns are alike."""
    most = min(max(COPIED_BYTES // expert_bytes, 1), tiles)
    return max(count for count in range(1, most + 1) if tiles % count == 0)


def multiply(
    matmul: Callable[[jax.Array, Any], jax.Array],
    x: jax.Array,
    weights: Any,
    routes: Routes,
    expert_bytes: int,
) -> jax.Array:
    """Maps x [rows, in] to [rows, out], by calling `matmul` with each tile and its expert's weight.

    `weights` is a pytree of arrays whose first axis is [experts * out]. A tile copies
    `expert_bytes`.
    """
    experts = routes.experts
    stacked = jax.tree.map(lambda part: part.reshape(experts, -1, *part.shape[1:]), weights)

    @jax.vmap
    def of_tiles(rows: jax.Array, expert: jax.Array) -> jax.Array:
        return matmul(rows, jax.tree.map(lambda part: part.at[expert].get(mode="clip"), stacked))

    tiles = x.reshape(-1, routes.tile, x.shape[1]), routes.tile_experts
    if (count := tiles_at_once(len(tiles[1]), expert_bytes)) == len(tiles[1]):
        return of_tiles(*tiles).reshape(len(x), -1)
    turns = [part.reshape(-1, count, *part.shape[1:]) for part in tiles]
    # The backward pass copies the matrices again, in place of keeping those of every turn.
    y: jax.Array = lax.map(jax.checkpoint(lambda turn: of_tiles(*turn)), turns)
    return y.reshape(len(x), -1)
