"""Describes the experts' ids that each step returns under `enable_return_routed_experts`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import NDArray

from jaxllm.errors import unsupported
from jaxllm.models.base import Model
from jaxllm.models.layers.common import modules
from jaxllm.models.layers.experts import Experts


class RoutedShape(NamedTuple):
    """The type of one token's ids. Layers without experts have none."""

    layers: int
    top_k: int
    dtype: str

    @classmethod
    def of(cls, model: Model) -> "RoutedShape":
        sizes = [each.sizes for each in modules(model.layers, Experts)]
        if not (sizes and model.generates):
            why = "generates no text" if sizes else "has no experts"
            raise unsupported("enable_return_routed_experts", True, f"This model {why}.")
        return cls(len(sizes), sizes[0].top_k, "uint8" if sizes[0].experts <= 256 else "uint16")

    @property
    def words(self) -> int:
        """Counts the int32 words that hold a token's ids."""
        return -(-self.layers * self.top_k * np.dtype(self.dtype).itemsize // 4)

    def to_words(self, ids: jax.Array) -> jax.Array:
        """Packs ids [rows, layers, top_k] as int32 [rows, words]."""
        flat, per_word = ids.reshape(len(ids), -1), 4 // ids.dtype.itemsize
        padded = jnp.pad(flat, ((0, 0), (0, self.words * per_word - flat.shape[1])))
        return lax.bitcast_convert_type(padded.reshape(len(ids), -1, per_word), jnp.int32)

    def from_words(self, words: NDArray[np.int32]) -> NDArray[Any]:
        """Undoes `to_words` on the host."""
        flat = words.view(self.dtype)[:, : self.layers * self.top_k]
        return flat.reshape(-1, self.layers, self.top_k)
