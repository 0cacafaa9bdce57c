"""Fills an empty model from safetensors files, or at random."""

import collections
import functools
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from jaxllm.models.base import Model
from jaxllm.models.int8 import Quantised, is_quantised, quantise

logger = logging.getLogger(__name__)

BYTES_AHEAD = 2**28
_FLOATS = ("F64", "F32", "F16", "BF16")
# Constants that older checkpoints store, a tied head's second copy, and BERT's pretraining heads.
REDUNDANT = re.compile(
    r"\.attn\.(masked_)?bias$|\.inv_freq$|\.position_ids$|^lm_head\.weight$|^cls\.|\bpooler\."
)


class Checkpoint:
    """The tensors of some safetensors files. Only their headers are read at first."""

    def __init__(self, files: list[Path], base_prefix: str) -> None:
        self._base_prefix = base_prefix
        self._entries: dict[str, tuple[Path, tuple[int, ...], str]] = {}
        for path in files:
            try:
                with safe_open(path, "numpy") as file:
                    for name in file.keys():  # noqa: SIM118 - it is not iterable
                        header = file.get_slice(name)
                        self._entries[name] = path, tuple(header.get_shape()), header.get_dtype()
            except SafetensorError as error:
                raise ValueError(f"{path} is damaged ({error}). Download it again.") from error
        self._unused = set(self._entries)
        self._checked: list[str] = []

    def _stored_name(self, name: str) -> str:
        old = name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
        spellings = name, old, *(n.removeprefix(self._base_prefix) for n in (name, old))
        return next((spelling for spelling in spellings if spelling in self._entries), name)

    def __contains__(self, name: str) -> bool:
        return self._stored_name(name) in self._entries

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        stored = self._stored_name(name)
        if stored not in self._entries:
            raise ValueError(
                f"The checkpoint has no tensor {name}. Check that config.json belongs to these "
                "weights and that no file is missing."
            )
        _, found, dtype = self._entries[stored]
        if found != shape:
            raise ValueError(
                f"Tensor {stored} has shape {found}, but the configuration needs {shape}. Check "
                "that config.json belongs to these weights."
            )
        if dtype not in _FLOATS:
            raise ValueError(f"Tensor {stored} is of type {dtype}. Use an unquantised checkpoint.")
        self._unused.discard(stored)
        self._checked.append(stored)

    def unused(self) -> list[str]:
        return sorted(name for name in self._unused if not REDUNDANT.search(name))

    def read(self, name: str) -> NDArray[Any]:
        stored = self._stored_name(name)
        # Opened for each tensor, so that the pages already read are unmapped.
        with safe_open(self._entries[stored][0], "numpy") as file:
            return np.asarray(file.get_tensor(stored))

    def has_own_head(self, model: Model) -> bool:
        """Whether it stores an output projection that differs from the embedding."""
        [(embedding, _)] = model.stem.embedding.weight.parts
        names = "lm_head.weight", embedding
        if not all(name in self for name in names):
            return False
        head, table = map(self.read, names)
        return head.shape != table.shape or head.tobytes() != table.tobytes()


def converted(array: jax.Array, like: Any) -> Any:
    """To the type of the weight `like`, on the array's own device."""
    if isinstance(like, Quantised):
        return quantise(array, like.dtype)
    return array if array.dtype == like.dtype else array.astype(like.dtype)


def placed(array: NDArray[Any], like: Any, device: jax.Device) -> Any:
    """From the host, with the type of the weight `like`. The device holds little beside it."""
    if array.ndim == 1:  # The device converts much sooner, but a vector is not worth a program.
        array = array.astype(like.dtype)
    if array.nbytes <= BYTES_AHEAD or (array.dtype == like.dtype and not is_quantised(like)):
        return converted(jax.device_put(array, device), like)
    blocks = np.array_split(array, -(-2 * array.nbytes // BYTES_AHEAD))
    done = [jax.device_get(converted(jax.device_put(block, device), like)) for block in blocks]
    return jax.device_put(jax.tree.map(lambda *parts: np.concatenate(parts), *done), device)


def load_weights(model: Model, checkpoint: Checkpoint, device: jax.Device) -> None:
    """Checks every tensor first. Reading then runs ahead of the device by a bounded amount."""
    for prefix, param in params(model):
        for name, rows in param.parts:
            shape = (rows, *param.get_value().shape[1:])
            checkpoint.check(prefix + name, shape[::-1] if param.transposed else shape)
    if unused := checkpoint.unused():
        logger.warning("The configuration has no use for these tensors: %s", ", ".join(unused[:8]))
    pending: collections.deque[tuple[Any, int]] = collections.deque()
    for prefix, param in params(model):
        parts = [checkpoint.read(prefix + name) for name, _ in param.parts]
        parts = [part.T if param.transposed else part for part in parts]
        joined, empty = np.concatenate(parts) if parts[1:] else parts[0], param.get_value()
        while pending and sum(size for _, size in pending) + joined.nbytes > BYTES_AHEAD:
            jax.block_until_ready(pending.popleft())
        param.set_value(placed(joined, empty, device))
        pending.append((param.get_value(), joined.nbytes))


def randomise_weights(model: Model, seed: int, device: jax.Device) -> None:
    rng = np.random.default_rng(seed % 2**64)
    for _, param in params(model):
        empty = param.get_value()
        if len(empty.shape) > 1:
            key = jax.device_put(rng.integers(2**32, size=2, dtype=np.uint32), device)
            param.set_value(converted(_random_matrix(key, empty.shape, empty.dtype), empty))
        else:
            mean = 0 if param.parts[0][0].endswith("bias") else 1
            vector = rng.normal(mean, 0.02, empty.shape).astype(empty.dtype)
            param.set_value(jax.device_put(vector, device))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _random_matrix(key: jax.Array, shape: tuple[int, int], dtype: DTypeLike) -> jax.Array:
    bound = (3 / shape[1]) ** 0.5  # Keeps the variance of what it multiplies.
    key = jax.random.wrap_key_data(key, impl="threefry2x32")
    return jax.random.uniform(key, shape, jnp.float32, -bound, bound).astype(dtype)


def params(model: Model) -> Iterator[tuple[str, Any]]:
    """Each weight, with the prefix that its tensors' names have in a checkpoint."""
    for path, node in nnx.iter_graph(model):
        if isinstance(node, nnx.Param):
            yield model.layer_prefix.format(path[1]) if path[0] == "layers" else "", node
