"""Puts a model's weights on its devices: from a checkpoint, from the host, or at random."""

import collections
import functools
import logging
import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from numpy.typing import NDArray

from jaxllm._flax import nnx
from jaxllm.models.base import Model
from jaxllm.models.formats import Weight, WeightFormat, is_packed
from jaxllm.models.layers import Matrix, modules
from jaxllm.models.loader.checkpoints import Checkpoint, Reader
from jaxllm.models.placement import Placement, host_copy
from jaxllm.models.sharding import Sharded
from jaxllm.models.splits import Split

logger = logging.getLogger(__name__)

BYTES_AHEAD = 2**28
_HOST_BYTES_AHEAD, _READERS = 2**30, 4


def numbered(model: Model) -> tuple[list[Any], Model]:
    """Returns a model's weights, and a copy of the model with each one's index in its place."""
    weights, structure = jax.tree.flatten(model, is_leaf=is_packed)
    return weights, jax.tree.unflatten(structure, range(len(weights)))


def _params(model: Model) -> Iterator[tuple[str, Any]]:
    """Yields each weight, after the prefix that its tensors' names have in a checkpoint."""
    for path, node in nnx.iter_graph(model):
        if isinstance(node, nnx.Param):
            yield model.layer_prefix.format(path[1]) if path[0] == "layers" else "", node


def formats(model: Model) -> list[WeightFormat]:
    """Returns the format of each weight, in the order of `numbered`."""
    params = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, nnx.Param))
    return [param.format for param in params]


class Place(NamedTuple):
    """Locates one of a checkpoint's tensors within the model's weights."""

    leaf: int  # The weight's index in `numbered`.
    rows: slice
    shape: tuple[int, ...]  # The tensor's shape in the checkpoint.
    transposed: bool  # Whether the tensor has its last two axes the other way round.


def places(model: Model, is_stacked: Callable[[str], bool] = lambda _: False) -> dict[str, Place]:
    """Maps each tensor's name to its place. The parts of a fused weight come in order.

    Experts are named as in published checkpoints, unless `is_stacked` accepts the name of the one
    tensor [experts, out, in] in which transformers holds them.
    """
    (weights, indices), found = numbered(model), {}
    for prefix, param in _params(indices):
        leaf, start = param.get_value(), 0
        (stacked, experts), parts = getattr(param, "stacked", ("", 0)), param.parts
        if parts[1:] and experts and is_stacked(prefix + stacked):
            parts = [(stacked, weights[leaf].shape[0])]
        for name, rows in parts:
            lead = (experts, rows // experts) if experts and not parts[1:] else (rows,)
            shape = (*lead, *weights[leaf].shape[1:])
            shape = (*shape[:-2], shape[-1], shape[-2]) if param.transposed else shape
            found[prefix + name] = Place(leaf, slice(start, start + rows), shape, param.transposed)
            start += rows
    return found


def stacked(
    whole: Any,
    format: WeightFormat,
    split: Split | None,
    placement: Placement,
    *,
    native: bool = False,
) -> Weight:
    """Puts each device's part of `whole` on that device, and returns the weight in this format.

    `whole` is an array, or any object that can be sliced like one.
    """
    if placement.is_single and isinstance(whole, jax.Array):
        adopted = whole.committed and whole.sharding == placement.everywhere
        return format.encode(whole if adopted else jax.device_put(whole, placement.everywhere))
    whole = host_copy(whole) if isinstance(whole, jax.Array) else whole

    def part(shard: int, device: jax.Device) -> Weight:
        array = split.part(whole, shard, placement.shards) if split else whole[(slice(None),)]
        if format.can_keep(array.dtype, native=native):
            return jax.device_put(array, device)
        return _encoded(array, format, device)

    return placement.stacked(part)


def _encoded(array: NDArray[Any], format: WeightFormat, device: jax.Device) -> Weight:
    """Encodes an array on a device. A large one goes in blocks, to spare the device's memory."""
    if array.ndim == 1:  # The device converts much sooner, but a vector is not worth a program.
        array = array.astype(format.dtype)
    if array.nbytes <= BYTES_AHEAD:
        return format.encode(jax.device_put(array, device))
    blocks = np.array_split(array, -(-2 * array.nbytes // BYTES_AHEAD))
    done = [jax.device_get(format.encode(jax.device_put(block, device))) for block in blocks]
    return jax.device_put(jax.tree.map(lambda *parts: np.concatenate(parts), *done), device)


class _Stored:
    """Presents a weight's tensors in a checkpoint as one array, whose slices are read on demand."""

    def __init__(
        self, checkpoint: Checkpoint, parts: dict[str, Place], shape: tuple[int, ...]
    ) -> None:
        self.shape = shape
        self._parts = [(checkpoint.reader(name), place) for name, place in parts.items()]

    def __getitem__(self, index: tuple[slice, ...]) -> NDArray[Any]:
        index += (slice(None),) * (len(self.shape) - len(index))
        rows, *rest = (
            slice(*each.indices(n)[:2]) for each, n in zip(index, self.shape, strict=True)
        )
        pieces: list[NDArray[Any]] = []
        for read, place in self._parts:
            first, last = place.rows.start, place.rows.stop
            own = slice(max(rows.start, first) - first, min(rows.stop, last) - first)
            if own.start < own.stop and place.transposed:
                pieces += _read_transposed(read, place.shape, own, rest[0])
            elif own.start < own.stop:
                pieces.append(read((own, *rest)))
        return np.concatenate(pieces) if pieces[1:] else pieces[0]


def _read_transposed(
    read: Reader, shape: tuple[int, ...], rows: slice, columns: slice
) -> Iterator[NDArray[Any]]:
    """Reads a slice of a weight [n * outputs, inputs] from a tensor [n, inputs, outputs]."""
    inputs, outputs = shape[-2:]
    for n in range(rows.start // outputs, -(-rows.stop // outputs)):
        own = slice(max(rows.start - n * outputs, 0), min(rows.stop - n * outputs, outputs))
        yield read((slice(n * inputs + columns.start, n * inputs + columns.stop), own)).T


def read_ahead(stored: Iterable[Any]) -> Iterator[NDArray[Any]]:
    """Yields each stored weight in order. Threads read ahead while the caller uploads one."""
    pending: collections.deque[tuple[Future[NDArray[Any]], int]] = collections.deque()
    with ThreadPoolExecutor(_READERS, "jaxllm-read") as threads:
        for each in stored:
            size = 2 * math.prod(each.shape)  # Most checkpoints have 16 bits.
            while pending and size + sum(its for _, its in pending) > _HOST_BYTES_AHEAD:
                yield pending.popleft()[0].result()
            pending.append((threads.submit(each.__getitem__, (slice(None),)), size))
        while pending:
            yield pending.popleft()[0].result()


def expected_types(model: Model, stored: str | None) -> list[Any]:
    """Returns the types that loading will give. `stored` is a dtype that matrices may keep."""
    weights, indices = numbered(model)
    if stored in ("bfloat16", "float16"):
        for matrix in modules(indices, Matrix):
            if matrix.weight.format.can_keep(jnp.dtype(stored), native=True):
                leaf = matrix.weight.get_value()
                weights[leaf] = jax.ShapeDtypeStruct(weights[leaf].shape, stored)
    return weights


def load_weights(
    model: Sharded, checkpoint: Checkpoint, placement: Placement, *, native: bool = False
) -> list[Weight]:
    """Loads a checkpoint onto the devices, and returns the weights in the order of `numbered`.

    Every tensor is checked first. Reading then runs ahead of the device by a bounded amount. With
    `native`, matrices may stay in a form that only the native kernels read.
    """
    weights, indices = numbered(model.whole)
    for_kernels = {matrix.weight.get_value() for matrix in modules(indices, Matrix) if native}
    parts: dict[int, dict[str, Place]] = collections.defaultdict(dict)

    def is_small(leaf: int) -> bool:
        """Huge weights load first, while there is room for the host's copy beside the device's."""
        return 4 * math.prod(weights[leaf].shape) <= BYTES_AHEAD

    found = places(model.whole, checkpoint.__contains__)
    for name, place in sorted(found.items(), key=lambda item: is_small(item[1].leaf)):
        checkpoint.check(name, place.shape)
        parts[place.leaf][name] = place
    if unused := checkpoint.unused(model.whole):
        logger.warning("The configuration has no use for these tensors: %s", ", ".join(unused[:8]))
    pending: collections.deque[tuple[Any, int]] = collections.deque()
    params = sorted(_params(indices), key=lambda pair: is_small(pair[1].get_value()))
    arrays: Iterable[Any] = (
        _Stored(checkpoint, parts[leaf], weights[leaf].shape)
        for leaf in (param.get_value() for _, param in params)
    )
    if placement.devices[0].platform != "cpu":  # The CPU's plan has no room for more.
        arrays = read_ahead(arrays)
    for (_, param), stored in zip(params, arrays, strict=True):
        like = weights[leaf := param.get_value()]
        size = 4 * math.prod(like.shape)
        while pending and size + sum(its for _, its in pending) > BYTES_AHEAD:
            jax.block_until_ready(pending.popleft())
        weights[leaf] = stacked(
            stored, param.format, model.splits[leaf], placement, native=leaf in for_kernels
        )
        pending.append((weights[leaf], size))
    return weights


def random_weights(model: Sharded, seed: int, placement: Placement) -> list[Any]:
    """Returns random weights on the devices. Their values do not depend on the sharding."""
    rng, (weights, indices) = np.random.default_rng(seed % 2**64), numbered(model.whole)
    for _, param in _params(indices):
        like = weights[leaf := param.get_value()]
        if len(like.shape) > 1:
            key = jax.device_put(rng.integers(2**32, size=2, dtype=np.uint32), placement.devices[0])
            whole = _random_matrix(key, like.shape, param.format.dtype)
        else:
            whole = rng.normal(0 if param.parts[0][0].endswith("bias") else 1, 0.02, like.shape)
        weights[leaf] = stacked(whole, param.format, model.splits[leaf], placement)
    return weights


@functools.partial(jax.jit, static_argnums=(1, 2))
def _random_matrix(key: jax.Array, shape: tuple[int, int], dtype: DTypeLike) -> jax.Array:
    bound = (3 / shape[1]) ** 0.5  # Keeps the variance of what it multiplies.
    key = jax.random.wrap_key_data(key, impl="threefry2x32")
    return jax.random.uniform(key, shape, jnp.float32, -bound, bound).astype(dtype)
