"""Divides a model among shards: its heads, its MLPs' widths and its vocabulary."""

import dataclasses
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxllm._utils.flax import nnx
from jaxllm.errors import invalid
from jaxllm.models.base import Model, ModelDims
from jaxllm.models.formats import is_packed
from jaxllm.models.layers import Linear, RMSNorm
from jaxllm.models.layers.context import KVSpec
from jaxllm.models.layers.experts import ExpertMatrix
from jaxllm.models.parallel.placement import AXIS
from jaxllm.models.parallel.splits import INPUTS, OUTPUTS, Split
from pallas_kernels.delta_net import DeltaNetSpec


@dataclasses.dataclass(frozen=True)
class Sharded:
    """A model beside one shard of it. Both are empty, and list their weights in the same order."""

    whole: Model
    part: Model  # What one shard computes with.
    splits: list[Split | None]  # For each weight; None where every shard has all of it.
    shards: int


def sizes_that_divide(model: Model) -> list[int]:
    """Lists the values of `tensor_parallel_size` that the model allows."""
    # A subclass may mix heads in ways that its parent's splits would silently break.
    if not all("splits" in vars(type(layer)) for layer in model.layers):
        return [1]
    counts = {_head_counts(spec) for spec in model.cache_specs() if spec}
    return [
        n
        for n in range(1, model.dimensions.heads + 1)
        if not any(heads % n or (kv_heads % n and n % kv_heads) for heads, kv_heads in counts)
    ]


def _head_counts(spec: KVSpec | DeltaNetSpec) -> tuple[int, int]:
    """Returns a layer's heads that shards must divide, and those that they may repeat."""
    if isinstance(spec, KVSpec):
        return spec.heads, spec.kv_heads
    return spec.key_heads if spec.corrects else spec.value_heads, spec.key_heads


def check_size(model: Model, shards: int, devices: int | None = None) -> None:
    sizes, dims = sizes_that_divide(model), model.dimensions
    if shards in sizes and shards <= (devices or shards):
        return
    reason = f"the model has {dims.heads} heads and {dims.kv_heads} key-value heads"
    if recurrent := [spec for spec in model.cache_specs() if isinstance(spec, DeltaNetSpec)]:
        heads, keys = _head_counts(recurrent[0])
        own = f"{keys} key heads" if recurrent[0].corrects else f"{heads} heads in {keys} groups"
        reason += f", and its recurrent layers {own}"
    elif len(sizes) == 1 and dims.heads > 1:
        reason = f"{type(model.layers[0]).__name__} defines no splits() of its own"
    if devices:
        sizes, reason = [n for n in sizes if n <= devices], f"{reason}; JAX has {devices} device(s)"
    raise invalid("tensor_parallel_size", shards, f"be one of {sizes} ({reason})")


def shard(model: Model, shards: int, *, fixed_order: bool = False) -> Sharded:
    """Derives the model that each of so many devices runs."""
    leaves, structure = jax.tree.flatten(model, is_leaf=is_packed)
    if shards == 1:
        return Sharded(model, model, [None] * len(leaves), 1)
    check_size(model, shards)
    part: Model = jax.tree.unflatten(structure, leaves)
    dims, splits = model.dimensions, {}
    part.dimensions = _shard_dims(dims, shards)

    def divide(param: Any, split: Split) -> None:
        splits[id(param)] = split
        param.set_metadata("format", param.format.for_shard(split, shards))
        param.set_value(param.format.empty(split.part_shape(param.get_value().shape, shards)))

    for table in part.vocab_tables():
        table.all_ids = ids = table.weight.get_value().shape[0]
        divide(table.weight, Split(OUTPUTS, (ids,)))
    for layer in part.layers:
        for module, split in layer.splits():
            divide(module.weight, split)
            if split.axis == INPUTS or isinstance(module, RMSNorm):
                module.total = _total_in_order if fixed_order else _total
            elif isinstance(module, Linear):
                module.widths = _shard_widths(module.widths, split, shards)
                if module.bias is not None:
                    divide(module.bias, split)
            elif isinstance(module, ExpertMatrix) and module.bias is not None:
                sections = split.sections[: len(split.sections) // module.bias.get_value().shape[0]]
                divide(module.bias, dataclasses.replace(split, axis=1, sections=sections))
        for name, value in list(vars(layer).items()):
            if isinstance(value, ModelDims):
                setattr(layer, name, _shard_dims(value, shards))
    params = jax.tree.leaves(part, is_leaf=lambda node: isinstance(node, nnx.Param))
    return Sharded(model, part, [splits.get(id(param)) for param in params], shards)


def _shard_widths(widths: tuple[int, ...], split: Split, shards: int) -> tuple[int, ...]:
    """Returns a shard's width of each fused part. A part may span several sections."""
    sums = itertools.accumulate
    edges = dict(zip(sums(split.sections), sums(split.lengths(shards)), strict=True))
    ends = [edges[end] for end in sums(widths)] if widths[1:] else [max(edges.values())]
    return tuple(end - start for start, end in itertools.pairwise([0, *ends]))


def _shard_dims(dims: ModelDims, shards: int) -> ModelDims:
    return dataclasses.replace(
        dims,
        heads=dims.heads // shards,
        kv_heads=max(dims.kv_heads // shards, 1),
        mlp_width=-(-dims.mlp_width // shards),
    )


def _total(y: jax.Array, dtype: Any) -> jax.Array:
    """Sums y over the shards: in bfloat16 if that is the dtype, since float16 could overflow."""
    total: jax.Array = lax.psum(y.astype(dtype) if dtype == jnp.bfloat16 else y, AXIS)
    return total.astype(y.dtype)


def _total_in_order(y: jax.Array, dtype: Any) -> jax.Array:
    """Sums y in the shards' order. An all-reduce's order depends on where a token lies."""
    first, *rest = lax.all_gather(y, AXIS)
    return sum(rest, first)  # type: ignore[no-any-return]
