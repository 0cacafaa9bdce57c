"""Runs a tower on the device, a chunk of patches at a time.

A layer first stores the keys and values of every chunk, and then attends each chunk to those. So
the programs' shapes and their temporaries do not depend on the size of any picture.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp

from jaxllm.models.layers.ops import Ops
from jaxllm.models.loader.places import numbered
from jaxllm.models.parallel.placement import OWN, SAME, Placement
from jaxllm.models.vision.base import Coordinates, Tower
from jaxllm.runner.kv_cache.arrays import allocate_kv_cache
from jaxllm.runner.vision.patches import Patches, Segments, chunks_of
from jaxllm.runner.vision.sizes import EncoderSizes
from jaxllm.scheduler.sequence import Ints
from pallas_kernels import compiling
from pallas_kernels.attention import PagedAttention

Arrays = list[jax.Array]


@dataclasses.dataclass(frozen=True)
class _Functions:
    """Holds the tower's pure functions. Each takes a module as its structure and its arrays."""

    sizes: EncoderSizes
    attention: PagedAttention
    ops: Ops

    def _ops(self, rows: int, count: jax.Array) -> Ops:
        return dataclasses.replace(self.ops, rows=rows, num_tokens=count)

    def embed(
        self, tree: Any, arrays: Arrays, pixels: jax.Array, at: jax.Array, count: jax.Array
    ) -> tuple[jax.Array, Any]:
        """Maps bytes [patches, side, side, 3] to the residual, and any cosines and sines."""
        factors, offsets = self.sizes.vision.processor.normalisation
        stem, ops = jax.tree.unflatten(tree, arrays), self._ops(len(pixels), count)
        return ops.run(stem, pixels * factors + offsets, Coordinates(*at.T))  # type: ignore[no-any-return]

    def project(
        self,
        tree: Any,
        arrays: Arrays,
        kv_cache: jax.Array,
        x: jax.Array,
        turns: Any,
        slots: jax.Array,
        count: jax.Array,
    ) -> tuple[jax.Array, jax.Array]:
        """Stores a chunk's keys and values. Returns its queries, and the KV cache."""
        layer, spec = jax.tree.unflatten(tree, arrays), self.attention.spec
        q, k, v = (
            jnp.pad(each, ((0, 0), (0, 0), (0, spec.head_dim - each.shape[2])))
            for each in self._ops(len(x), count).run(layer.project, x, turns)
        )
        q = q.reshape(len(x), spec.kv_heads, spec.group, -1)
        kv_cache = self.attention.write_kv_cache(kv_cache, k, v, slots)
        return q if self.sizes.hardware.native else q.astype(spec.dtype), kv_cache

    def finish(
        self,
        tree: Any,
        arrays: Arrays,
        kv_cache: jax.Array,
        x: jax.Array,
        q: jax.Array,
        segments: Segments,
        count: jax.Array,
    ) -> jax.Array:
        """Attends a chunk's queries, and returns its residual [patches, hidden] after the layer."""
        layer, pages = jax.tree.unflatten(tree, arrays), self.sizes.pages
        tables = jnp.minimum(segments.first_pages[:, None] + jnp.arange(pages), pages - 1)
        attended = self.attention.attend(q, kv_cache, tables, segments.work)
        attended = attended[..., : layer.dims.head_dim].reshape(len(x), -1)
        return self._ops(len(x), count).run(layer.finish, x, attended)  # type: ignore[no-any-return]

    def merge(
        self,
        tree: Any,
        arrays: Arrays,
        results: jax.Array,
        x: jax.Array,
        targets: jax.Array,
        count: jax.Array,
    ) -> jax.Array:
        """Merges a chunk's patches, and puts the tokens at targets [tokens] of [rows, width]."""
        ops = self._ops(len(targets), count // self.sizes.patches_a_token)
        rows = ops.run(jax.tree.unflatten(tree, arrays), x).astype(results.dtype)
        return results.at[targets].set(rows, mode="drop", wrap_negative_indices=False)


class TowerRunner:
    """Encodes batches of views. With tensor parallelism, each device does all of that work."""

    def __init__(
        self, sizes: EncoderSizes, attention: PagedAttention, ops: Ops, where: Placement
    ) -> None:
        self._sizes, self._attention, self._placement = sizes, attention, where
        self._tower = tower = cast(Tower, numbered(sizes.vision.tower)[1])
        functions = _Functions(sizes, attention, ops)

        def program(
            function: Callable[..., Any], module: Any, arguments: int, donated: Any = ()
        ) -> Any:
            own = functools.partial(function, jax.tree.structure(module))
            takes = OWN, *[SAME] * arguments
            return compiling.jit(where.per_shard(own, takes), donate_argnums=donated)

        self.embed = program(functions.embed, tower.stem, 3)
        for layer in tower.layers[:1]:  # They all have one structure.
            self.project = program(functions.project, layer, 5, 1)
            self.finish = program(functions.finish, layer, 5, 2)
        self.merges = [program(functions.merge, merger, 4, 1) for merger in tower.mergers]
        self._leaves = [
            [jax.tree.leaves(module) for module in modules]
            for modules in ([tower.stem], tower.layers, tower.mergers)
        ]
        self._kv_cache: jax.Array | None = None

    def on(self, where: Placement) -> "TowerRunner":
        """Returns a runner for a replica. It shares the programs, so each is traced once."""
        replica = copy.copy(self)
        replica._placement, replica._kv_cache = where, None
        return replica

    def release(self) -> None:
        self._kv_cache = None

    def encode(
        self, weights: list[Any], views: list[Patches], rows: list[Ints], results: Arrays
    ) -> None:
        """Writes each view's tokens to its rows of each of `results`, which it replaces."""
        tower, sizes = self._tower, self._sizes
        [stem], layers, mergers = jax.tree.map(weights.__getitem__, self._leaves)
        chunks = chunks_of(
            views, rows, sizes.buckets, self._attention, windowed=bool(tower.windowed)
        )
        uploaded = [jax.device_put(chunk, self._placement.everywhere) for chunk in chunks]
        embedded = (self.embed(stem, c.pixels, c.coordinates, c.real) for c in uploaded)
        residuals, turns = map(list, zip(*embedded, strict=True))

        def merge(number: int) -> None:
            for x, chunk in zip(residuals, uploaded, strict=True):
                arguments = results[number], x, chunk.targets, chunk.real
                results[number] = self.merges[number](mergers[number], *arguments)

        kv_cache, self._kv_cache = self._kv_cache, None  # An interruption may consume it.
        if kv_cache is None and layers:
            kv_cache = self._new_kv_cache()
        for depth, layer in enumerate(layers):
            queries, own = [], [chunk.segments[depth in tower.windowed] for chunk in uploaded]
            for n, chunk in enumerate(uploaded):
                arguments = residuals[n], turns[n], own[n].slots, chunk.real
                q, kv_cache = self.project(layer, kv_cache, *arguments)
                queries.append(q)
            for n, chunk in enumerate(uploaded):
                arguments = residuals[n], queries.pop(0), own[n], chunk.real
                residuals[n] = self.finish(layer, kv_cache, *arguments)
            if depth + 1 in tower.taps:
                merge(tower.taps.index(depth + 1) + 1)
            if not sizes.hardware.is_gpu:  # A CPU would allocate for all the layers that it queues.
                jax.block_until_ready(residuals)
        merge(0)
        self._kv_cache = kv_cache

    def _new_kv_cache(self) -> jax.Array:
        like, placement = self._attention.kv_cache_type(self._sizes.pages), self._placement
        if placement.is_single:
            return allocate_kv_cache(like, placement.devices[0], native=self._sizes.hardware.native)
        return jnp.zeros(like.shape, like.dtype, device=placement.everywhere)
