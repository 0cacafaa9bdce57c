"""Gives the layers a step's paged attention and adapters."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxllm.models.layers.context import ForwardContext, share_of
from jaxllm.models.layers.experts import ExpertMatrix, adaptable
from jaxllm.models.layers.latent import LatentExpansion
from jaxllm.models.layers.ops import Edit, current_ops
from jaxllm.models.parallel.placement import OWN, SAME
from jaxllm.runner.step.adapters import Slots
from jaxllm.sites import KEYS, QUERIES
from pallas_kernels.attention import PagedAttention, Projection, float8
from pallas_kernels.attention.native import NativeAttention
from pallas_kernels.delta_net import DeltaNet, DeltaNetInputs
from pallas_kernels.lora import GroupedProduct
from pallas_kernels.lora.experts import ExpertUpdate
from pallas_kernels.lora.headwise import HeadwiseUpdate


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class PagedContext(ForwardContext):
    """The engine's context for one layer of one step. It attends through the paged KV cache."""

    num_tokens: jax.Array  # [1]: how many of the tokens are not padding.
    slot_mapping: jax.Array  # [tokens]
    block_table: jax.Array  # [max_seqs, pages_per_seq]
    work: jax.Array  # The backend's work list.
    lora_tiles: Any  # The adapters' work list, or None without adapters.
    lora_weights: Slots
    # `run_layer` fills these in. The KV cache is an argument of its own there, to be donated.
    kv_cache: Any = None  # For a recurrent layer, this is its `State`.
    backend: Any = dataclasses.field(default=None, metadata={"static": True})
    kv_scales: jax.Array | None = None  # [2]: the layer's, if it has any.
    # The sites among `QUERIES` and `KEYS` that are read.
    shows: tuple[str, ...] | None = dataclasses.field(default=None, metadata={"static": True})

    @classmethod
    def partition_specs(cls) -> Any:
        """Says how the fields are sharded: only the adapters' weights are divided."""
        given = (each.name for each in dataclasses.fields(cls) if each.default is not None)
        specs: Any = dict.fromkeys(given, SAME) | {"lora_weights": OWN}
        return cls(**specs)

    def attention(
        self,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        sinks: jax.Array | None = None,
        bias: jax.Array | None = None,
    ) -> jax.Array:
        """Writes the step's keys and values to the KV cache, and then attends to the cache."""
        self._show(KEYS, k)
        if (scales := self._scales) is not None:
            k = float8.within(jnp.float32, k / scales[0], k)
            v = float8.within(jnp.float32, v / scales[1], v)
        self.kv_cache = self.backend.write_kv_cache(self.kv_cache, k, v, self.slot_mapping)
        return self.shared_attention(q, sinks, bias)

    def latent_attention(self, q: jax.Array, latents: jax.Array, expansion: Any) -> jax.Array:
        """Writes only the latents, and attends to those as one head's keys and values."""
        self._show(KEYS, k := latents[:, None])
        if (scales := self._scales) is not None:
            k = float8.within(jnp.float32, k / scales[0], k)
        self.kv_cache = self.backend.write_latents(self.kv_cache, k, self.slot_mapping)
        return expansion.values_of(self.shared_attention(expansion.fold_queries(q)))  # type: ignore[no-any-return]

    def fused_attention(
        self, projection: Projection, sinks: jax.Array | None = None
    ) -> jax.Array | None:
        backend: PagedAttention = self.backend
        projection = projection._replace(scales=self._scales)
        if not (written := backend.write_projection(self.kv_cache, projection, self.slot_mapping)):
            return None
        self.kv_cache = written.kv_cache
        return self._attend(backend.attend_written, [written], sinks)

    def shared_attention(
        self, q: jax.Array, sinks: jax.Array | None = None, bias: jax.Array | None = None
    ) -> jax.Array:
        self._show(QUERIES, q, sinks)
        backend: PagedAttention = self.backend
        grouped = q.reshape(len(q), backend.spec.kv_heads, -1, q.shape[2])
        native = isinstance(backend, NativeAttention)  # That one takes float32 in every dtype.
        if (scales := self._scales) is not None:
            # The keys' scale goes into the queries and the values' into the result, not the kernel.
            dtype = "float32" if native else backend.spec.dtype
            grouped = float8.within(dtype, grouped * scales[0], grouped)
        if not native:
            grouped = grouped.astype(backend.spec.dtype)
        bias = None if bias is None else bias.reshape(*grouped.shape[1:3], -1)
        attend = functools.partial(backend.attend, bias=bias)
        return self._attend(attend, [grouped, self.kv_cache], sinks)

    def show(self, prepare: Callable[[], list[jax.Array]], sinks: jax.Array | None = None) -> None:
        if self.shows:
            q, k, _ = prepare()
            self._show(QUERIES, q, sinks)
            self._show(KEYS, k)

    def _show(self, part: str, heads: jax.Array, sinks: jax.Array | None = None) -> None:
        """Gives the probe heads [tokens, heads, head_dim]. Each ends in its sink, if it has one."""
        if part in (self.shows or ()) and (probe := current_ops().probe):
            if sinks is not None:
                column = jnp.broadcast_to(sinks[:, None], (*heads.shape[:2], 1))
                heads = jnp.concatenate([heads, column], axis=2)
            probe(part, heads.reshape(len(heads), -1))

    def _attend(
        self, attend: Callable[..., jax.Array], arrays: list[Any], sinks: jax.Array | None
    ) -> jax.Array:
        """Calls a backend's `attend` or `attend_written`. Returns [tokens, heads, head_dim]."""
        spec, scales = self.backend.spec, self._scales
        sinks = None if sinks is None else sinks.reshape(spec.kv_heads, spec.group)
        attended = attend(*arrays, self.block_table, self.work, sinks)
        attended = attended if scales is None else attended * scales[spec.planes - 1]
        return attended.reshape(len(attended), spec.heads, spec.value_dim)

    @property
    def _scales(self) -> jax.Array | None:
        """The numbers [2] by which the stored keys and values are divided, if they are."""
        return self.kv_scales if self.backend.spec.cache_dtype else None

    def delta_net(self, taps: jax.Array, inputs: DeltaNetInputs) -> jax.Array:
        backend: DeltaNet = self.backend
        outputs, self.kv_cache = backend.run(self.kv_cache, taps, inputs, self.work)
        return outputs

    def use_part(self, part: int, parts: int) -> None:
        """Views the KV cache as pages of this layer's own size, of which it has one in `parts`."""
        size, slots = self.backend.spec.page_size, self.slot_mapping
        self.kv_cache = self.kv_cache.reshape(-1, *self.backend.kv_cache_type(1).shape[1:])
        if parts > 1:  # A negative slot stays negative.
            self.slot_mapping = (slots // size * parts + part) * size + slots % size
            self.block_table = self.block_table * parts + part

    def adapters(self, layer: Any, product: GroupedProduct) -> dict[Any, Edit]:
        """Returns how each token's adapter edits the results of the layer's matrices."""
        edits: dict[Any, Edit] = {}
        # Experts come last, and have no slots unless the engine has made room for them.
        for matrix, (a, b) in zip(adaptable(layer), self.lora_weights, strict=False):
            if isinstance(matrix, ExpertMatrix):
                edits[matrix] = ExpertUpdate(product, self.lora_tiles, a, b)
            elif isinstance(matrix, LatentExpansion):
                edits[matrix] = HeadwiseUpdate(product, self.lora_tiles, a, b)
            else:
                own = {"widths": getattr(matrix, "widths", b.shape[1:2]), "work": self.lora_tiles}
                edits[matrix] = functools.partial(product.add, a=a, b=b, **own)
        return edits


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class StepContext:
    """Holds what all the layers of one step read."""

    positions: jax.Array  # [tokens]
    shared: Any
    num_tokens: jax.Array  # [1]
    slot_mappings: list[jax.Array]  # One for each KV cache group.
    block_tables: list[jax.Array]  # One for each KV cache group.
    work_lists: list[jax.Array]  # One for each backend.
    lora_tiles: jax.Array | None

    def for_layer(self, layer: int, group: int, backend: int, lora_weights: Slots) -> PagedContext:
        """Picks out a layer's share. Layers of one kind get the same shapes, and share a trace."""
        return PagedContext(
            self.positions,
            share_of(self.shared, layer),
            self.num_tokens,
            self.slot_mappings[group],
            self.block_tables[group],
            self.work_lists[backend],
            self.lora_tiles,
            lora_weights,
        )
