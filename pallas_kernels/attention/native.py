"""Ragged paged attention on the CPU, through the C++ kernels in `pallas_kernels/native`.

The host only says which positions each token sees. The kernel cuts the tokens into tiles, and finds
from the block tables which of them can read pages together.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from pallas_kernels.attention import float8
from pallas_kernels.attention.base import Ints, PagedAttention, Queries
from pallas_kernels.native.calls import call, floats

_BLOCK = 64  # The kernel reads so many positions at a time.


@dataclasses.dataclass(frozen=True)
class NativeAttention(PagedAttention):
    """Runs attention and the KV cache's writes in the C++ kernels. This is the "native" backend."""

    apart: bool = False  # Each sequence reads shared pages for itself, for a benchmark to compare.

    def kv_cache_type(self, pages: int) -> jax.ShapeDtypeStruct:
        """Returns the type of one layer's KV cache: [pages, elements of a page], as integers.

        Each row is a page of the default layout, flattened. It holds the floats' bits, because XLA
        would widen 16-bit floats to copy a page.
        """
        size = self.spec.value_bytes
        return jax.ShapeDtypeStruct((pages, self.spec.page_bytes // size), f"uint{8 * size}")

    def as_kv_cache(self, pages: NDArray[Any]) -> NDArray[Any]:
        return np.reshape(pages.view(self.kv_cache_type(0).dtype), (len(pages), -1))

    def scatter(self, kv_cache: jax.Array, kv: jax.Array, slots: jax.Array) -> jax.Array:
        """Stores kv [tokens, planes, kv_heads, head_dim] with the kernel, its only way."""
        return self._write(kv_cache, kv[:, 0], kv[:, -1], slots)

    def write_kv_cache(
        self, kv_cache: jax.Array, k: jax.Array, v: jax.Array, slots: jax.Array
    ) -> jax.Array:
        """Writes k and v [tokens, kv_heads, head_dim] to the KV cache at slots [tokens], in place.

        The kernel drops tokens with a negative slot, and treats elements that are not finite as
        the base class does. It only copies 8-bit floats, so the base class prepares those.
        """
        write = super().write_kv_cache if self.spec.cache_dtype else self._write
        return write(kv_cache, k, v, slots)

    def _write(
        self, kv_cache: jax.Array, k: jax.Array, v: jax.Array, slots: jax.Array
    ) -> jax.Array:
        """Calls the kernel. It rounds float32 to bfloat16 itself, so only other types are cast."""
        spec = self.spec
        if not ((spec.cache_dtype or spec.dtype) == "bfloat16" and k.dtype == v.dtype == "float32"):
            k, v = spec.stored(k), spec.stored(v)
        result = jax.ShapeDtypeStruct(kv_cache.shape, kv_cache.dtype)
        updated: jax.Array = call(
            "write_cache", result, kv_cache, k, v, slots, updates=True, **self._layout
        )
        return updated

    @property
    def _layout(self) -> dict[str, Any]:
        """The attributes that tell a kernel what a page holds."""
        return {"latent_dim": self.spec.latent_dim} if self.spec.latent_dim else {}

    def work_size(self, tokens: int) -> int:
        return (4 if self.spec.bias_reach else 3) * tokens

    def list_work(self, queries: Queries, tokens: int, tables: Ints | None = None) -> Ints:
        """Lists each token's row of the block tables, and the positions [low, high) it sees.

        For a bias, each token's own position follows.
        """
        each, low, high = queries.with_context(1, self.spec)
        work = np.zeros((4, tokens), np.int32)
        work[:, : len(low)] = each.row, low, high, each.position - self.spec.lead
        return work.reshape(-1)[: self.work_size(tokens)]

    def attend(
        self,
        q: jax.Array,
        kv_cache: jax.Array,
        tables: jax.Array,
        work: jax.Array,
        sinks: jax.Array | None = None,
        bias: jax.Array | None = None,
    ) -> jax.Array:
        spec = self.spec
        out: jax.Array = call(
            "attend",
            floats(*q.shape[:3], spec.value_dim),
            q.astype(jnp.float32),
            kv_cache,
            tables,
            work,
            *([] if sinks is None else [sinks]),
            *([] if bias is None else [jnp.pad(bias, ((0, 0), (0, 0), (_BLOCK, _BLOCK)), "edge")]),
            scale=spec.scale,
            soft_cap=spec.soft_cap or 0,
            float16=spec.dtype == "float16",
            fixed_order=spec.fixed_order,
            **self._layout,
            **({"e5m2": True} if spec.cache_dtype == float8.E5M2 else {}),
            **({"bias_reach": spec.bias_reach} if spec.bias_reach else {}),  # type: ignore[arg-type]
            **({"apart": True} if self.apart else {}),
        )
        return out.astype(q.dtype)
