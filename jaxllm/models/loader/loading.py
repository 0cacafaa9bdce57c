"""Puts a model's weights on its devices: from a checkpoint, from the host, or at random."""

import collections
import functools
import math
from collections.abc import Container, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxllm.models.base import Model
from jaxllm.models.formats import Weight, WeightFormat, is_packed
from jaxllm.models.formats.base import BYTES_AHEAD
from jaxllm.models.layers.common import Matrix, modules
from jaxllm.models.loader.checkpoints import Checkpoint
from jaxllm.models.loader.places import Place, borrowed_leaves, by_leaf, numbered, params, places_in
from jaxllm.models.loader.quantisation.base import PackedTensor
from jaxllm.models.loader.sharding import Sharded
from jaxllm.models.loader.stored import Stored, StoredPacked, read_ahead
from jaxllm.models.parallel.placement import Placement, host_copy
from jaxllm.models.parallel.splits import Split
from pallas_kernels.compiling import jit


def stacked(
    whole: Any,
    format: WeightFormat,
    split: Split | None,
    placement: Placement,
    *,
    narrow: bool = False,
) -> Weight:
    """Puts each device's part of `whole` on that device, and returns the weight in this format.

    `whole` is an array, any object that can be sliced like one, or a packed weight on the host.
    """
    if format.is_shard_independent and not (is_packed(whole) or placement.is_single):
        whole = host_copy(whole) if isinstance(whole, jax.Array) else whole[(slice(None),)]
        whole = format.encode_on_host(whole, placement.devices[0])
    if is_packed(whole):
        shards = placement.shards
        parts = [format.part(whole, split, n, shards) if split else whole for n in range(shards)]
        return placement.stacked(lambda shard, device: jax.device_put(parts[shard], device))
    if placement.is_single and isinstance(whole, jax.Array):
        adopted = whole.committed and whole.sharding == placement.everywhere
        return format.encode(whole if adopted else jax.device_put(whole, placement.everywhere))
    whole = host_copy(whole) if isinstance(whole, jax.Array) else whole

    def part(shard: int, device: jax.Device) -> Weight:
        array = split.part(whole, shard, placement.shards) if split else whole[(slice(None),)]
        if format.can_keep(array.dtype, narrow=narrow):
            return jax.device_put(array, device)
        if array.ndim == 1:  # The device converts much sooner, but a vector is not worth a program.
            array = array.astype(format.dtype)
        if array.nbytes <= BYTES_AHEAD:
            return format.encode(jax.device_put(array, device))
        return jax.device_put(format.encode_on_host(array, device), device)

    return placement.stacked(part)


def expected_types(model: Model, stored: str | None = None) -> list[Any]:
    """Returns the types that loading will give. `stored` is a dtype that matrices may keep."""
    weights, indices = numbered(model)
    if stored in ("bfloat16", "float16"):
        for matrix in modules(indices, Matrix):
            if matrix.weight.format.can_keep(jnp.dtype(stored), narrow=True):
                leaf = matrix.weight.get_value()
                weights[leaf] = jax.ShapeDtypeStruct(weights[leaf].shape, stored)
    return weights


def _own_params(indices: Model, weights: list[Any]) -> list[Any]:
    """Lists the parameters to load, and puts None in place of the weights that are borrowed."""
    borrowed = borrowed_leaves(indices)
    for leaf in borrowed:
        weights[leaf] = None
    return [param for _, param in params(indices) if param.get_value() not in borrowed]


def check_tensors(
    model: Model, checkpoint: Checkpoint, found: Mapping[str, Place], packed: Container[str]
) -> None:
    """Raises unless the checkpoint has these tensors, and none that the model would overlook."""
    for name, place in found.items():
        if name not in packed:
            checkpoint.check(name, place.shape)
    checkpoint.check_unused(model)


def load_weights(
    model: Sharded,
    checkpoint: Checkpoint,
    placement: Placement,
    packed: Mapping[str, PackedTensor] | None = None,
    *,
    narrow: bool = False,
) -> list[Weight]:
    """Loads a checkpoint onto the devices, and returns the weights in the order of `numbered`.

    `packed` has the quantised matrices, and every other tensor is checked first. Reading then runs
    ahead of the device by a bounded amount. With `narrow`, matrices may keep the 16 bits that they
    have in the checkpoint, for kernels that widen what they read.
    """
    weights, indices = numbered(model.whole)
    for_kernels = {matrix.weight.get_value() for matrix in modules(indices, Matrix) if narrow}
    found, packed = places_in(model.whole, checkpoint), packed or {}
    parts = by_leaf(found)

    def is_small(leaf: int) -> bool:
        """Huge weights load first, while there is room for the host's copy beside the device's."""
        return 4 * math.prod(weights[leaf].shape) <= BYTES_AHEAD

    def stored_as(param: Any) -> Stored | StoredPacked:
        own = checkpoint, parts[param.get_value()], weights[param.get_value()].shape
        is_plain = packed.keys().isdisjoint(own[1])
        return Stored(*own) if is_plain else StoredPacked(*own, param.format, packed)

    borrowed = borrowed_leaves(indices)
    in_order = sorted(found.items(), key=lambda item: is_small(item[1].leaf))
    own = {name: place for name, place in in_order if place.leaf not in borrowed}
    check_tensors(model.whole, checkpoint, own, packed)
    pending: collections.deque[tuple[Any, int]] = collections.deque()
    ordered = sorted(_own_params(indices, weights), key=lambda p: is_small(p.get_value()))
    arrays: Iterable[Any] = map(stored_as, ordered)
    if placement.devices[0].platform != "cpu":  # The CPU's plan has no room for more.
        arrays = read_ahead(arrays)
    for param, stored in zip(ordered, arrays, strict=True):
        stored = stored.read() if isinstance(stored, StoredPacked) else stored
        like = weights[leaf := param.get_value()]
        size = 4 * math.prod(like.shape)
        while pending and size + sum(its for _, its in pending) > BYTES_AHEAD:
            jax.block_until_ready(pending.popleft())
        weights[leaf] = stacked(
            stored, param.format, model.splits[leaf], placement, narrow=leaf in for_kernels
        )
        pending.append((weights[leaf], size))
    return weights


def random_weights(model: Sharded, seed: int, placement: Placement) -> list[Any]:
    """Returns random weights on the devices. Their values do not depend on the sharding."""
    rng, (weights, indices) = np.random.default_rng(seed % 2**64), numbered(model.whole)
    for param in _own_params(indices, weights):
        like = weights[leaf := param.get_value()]
        if len(like.shape) > 1:
            key = jax.device_put(rng.integers(2**32, size=2, dtype=np.uint32), placement.devices[0])
            whole = _random_matrix(key, like.shape, param.format.dtype)
        else:
            whole = rng.normal(0 if param.parts[0][0].endswith("bias") else 1, 0.02, like.shape)
        weights[leaf] = stacked(whole, param.format, model.splits[leaf], placement)
    return weights


@functools.partial(jit, static_argnums=(1, 2))
def _random_matrix(key: jax.Array, shape: tuple[int, int], dtype: DTypeLike) -> jax.Array:
    bound = (3 / shape[1]) ** 0.5  # Keeps the variance of what it multiplies.
    key = jax.random.wrap_key_data(key, impl="threefry2x32")
    return jax.random.uniform(key, shape, jnp.float32, -bound, bound).astype(dtype)
