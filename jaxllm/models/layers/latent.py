"""The matrix of latent attention that makes each head's key and value from a token's latent."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxllm.models.layers.common import Linear

# Up to this many tokens, a card multiplies by unwanted rows, which saves copying out the others.
_FEW_TOKENS = 256


class LatentExpansion(Linear):
    """Holds `kv_b_proj`, in which each head has rows for its key and then for its value.

    A trainer's pass multiplies the latents by it, as transformers does. The engine's context has
    only latents, so it moves the products to the other side of attention: a query is multiplied by
    the keys' rows, and the weighted sum of the latents by the values' rows.
    """

    is_quantisable = False  # No kernel multiplies by a quantised matrix's transpose.

    def __init__(
        self, name: str, heads: int, rank: int, key_dim: int, value_dim: int, dtype: DTypeLike
    ) -> None:
        """Declares the weight. `key_dim` counts a key's dimensions that are not rotated."""
        super().__init__(rank, {name: heads * (key_dim + value_dim)}, dtype)
        self.rank, self.key_dim, self.value_dim = rank, key_dim, value_dim

    def keys_and_values(self, latents: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Expands latents [tokens, rank + rotated] to keys and values [tokens, heads, any]."""
        heads = self(latents[:, : self.rank])
        heads = heads.reshape(len(latents), -1, self.key_dim + self.value_dim)
        rotated = jnp.repeat(latents[:, None, self.rank :], heads.shape[1], axis=1)
        keys = jnp.concatenate([heads[..., : self.key_dim], rotated.astype(heads.dtype)], axis=2)
        return keys, heads[..., self.key_dim :]

    def fold_queries(self, q: jax.Array) -> jax.Array:
        """Maps q [tokens, heads, key_dim + rotated] to [tokens, heads, rank + rotated]."""
        plain, rotated = jnp.split(q, [self.key_dim], axis=2)
        folded = self._by_head(plain, slice(0, self.key_dim), transposed=True)
        return jnp.concatenate([folded, rotated.astype(folded.dtype)], axis=2)

    def values_of(self, latents: jax.Array) -> jax.Array:
        """Maps each head's sum of latents [tokens, heads, rank] to [tokens, heads, value_dim]."""
        rows = slice(self.key_dim, self.key_dim + self.value_dim)
        return self._by_head(latents, rows, transposed=False)

    def _by_head(self, x: jax.Array, rows: slice, *, transposed: bool) -> jax.Array:
        """Multiplies x [tokens, heads, any] by these rows of each head, or by their transpose."""
        matrices = self.weight.get_value().reshape(x.shape[1], -1, self.rank)
        dtype, options = self.ops.dtype_of(self.stored), (matrices, rows, transposed)
        y: jax.Array = lax.platform_dependent(
            cpu=lambda: _on_cpu(x, *options).astype(dtype),
            default=lambda: _on_a_card(x, *options).astype(dtype),
        )
        update: Any = self.ops.edits.get(self)  # In a step with adapters, a `HeadwiseUpdate`.
        return update(y, x, rows, transposed=transposed) if update else y


def _on_a_card(x: jax.Array, matrices: jax.Array, rows: slice, transposed: bool) -> jax.Array:
    axes, x = "thn,hnc->thc" if transposed else "thc,hnc->thn", x.astype(matrices.dtype)
    precision = lax.Precision.HIGHEST if x.dtype == jnp.float32 else None
    if len(x) > _FEW_TOKENS:
        return jnp.einsum(axes, x, matrices[:, rows], precision=precision)
    if transposed:
        x = jnp.pad(x, ((0, 0), (0, 0), (rows.start, matrices.shape[1] - rows.stop)))
    y = jnp.einsum(axes, x, matrices, precision=precision)
    return y if transposed else y[..., rows]


def _on_cpu(x: jax.Array, matrices: jax.Array, rows: slice, transposed: bool) -> jax.Array:
    """Takes the heads in turn, so that each one's float32 copy is used while it is in the cache.

    The loop gets the floats' bits, or else XLA would widen them all before it starts.
    """

    def of_head(pair: tuple[jax.Array, jax.Array]) -> jax.Array:
        own, bits = pair[0], pair[1][rows]
        if matrices.dtype == jnp.bfloat16:  # The same as converting, in code that is vectorised.
            matrix = (bits.astype(jnp.uint32) << 16).view(jnp.float32)
        else:
            matrix = bits.view(matrices.dtype).astype(jnp.float32)
        return own @ (matrix if transposed else matrix.T)

    bits = matrices.view(f"uint{8 * matrices.dtype.itemsize}")
    y: jax.Array = lax.map(of_head, (x.astype(jnp.float32).swapaxes(0, 1), bits))
    return y.swapaxes(0, 1)
