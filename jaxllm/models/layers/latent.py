"""The matrix of latent attention that makes each head's key and value from a token's latent."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxllm.models.layers.common import Linear

# Up to this many tokens, computing rows in vain costs less than copying out the wanted ones.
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
        keys, plain = slice(self.key_dim), q[..., : self.key_dim]
        if len(q) > _FEW_TOKENS:
            folded = self._by_head("thn,hnc->thc", plain, keys)
        else:
            padded = jnp.pad(plain, ((0, 0), (0, 0), (0, self.value_dim)))
            folded = self._by_head("thn,hnc->thc", padded)
        if (update := self._update) is not None:
            folded = update(folded, plain, keys, transposed=True)
        return jnp.concatenate([folded, q[..., self.key_dim :].astype(folded.dtype)], axis=2)

    def values_of(self, latents: jax.Array) -> jax.Array:
        """Maps each head's sum of latents [tokens, heads, rank] to [tokens, heads, value_dim]."""
        values = slice(self.key_dim, None)
        if len(latents) > _FEW_TOKENS:
            found = self._by_head("thc,hnc->thn", latents, values)
        else:
            found = self._by_head("thc,hnc->thn", latents)[..., values]
        return found if self._update is None else self._update(found, latents, values)  # type: ignore[no-any-return]

    @property
    def _update(self) -> Any:
        """The `HeadwiseUpdate` that a step with adapters has for this matrix."""
        return self.ops.edits.get(self)

    def _by_head(self, axes: str, x: jax.Array, rows: slice = slice(None)) -> jax.Array:
        """Multiplies x [tokens, heads, any] and these rows of each head."""
        matrix = self.weight.get_value().reshape(x.shape[1], -1, self.rank)[:, rows]
        dtype, result = self.format.dtype, self.ops.dtype_of(self.stored)
        precision = lax.Precision.HIGHEST if dtype == jnp.float32 else None

        def product(sums: DTypeLike) -> jax.Array:
            operands = x.astype(dtype), matrix.astype(dtype)
            y = jnp.einsum(axes, *operands, precision=precision, preferred_element_type=sums)
            return y.astype(result)

        # The CPU's 16-bit products only give float32, and a card's round their own results.
        y: jax.Array = lax.platform_dependent(
            cpu=lambda: product(jnp.float32), default=lambda: product(result)
        )
        return y
