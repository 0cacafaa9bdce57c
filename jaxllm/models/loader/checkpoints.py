"""Reads the tensors of safetensors files."""

import functools
import json
import logging
import math
import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from jaxllm.models.base import Model
from jaxllm.models.names import usual_name

_FLOATS = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16}
_TYPES = _FLOATS | {
    "F8_E4M3": jnp.float8_e4m3fn, "F8_E5M2": jnp.float8_e5m2, "F8_E8M0": np.uint8, "U8": np.uint8,
    "I8": np.int8, "I16": np.int16, "I32": np.int32, "I64": np.int64,
}  # fmt: skip
_PACKED = ".qweight", ".weight_packed", "_blocks"
_TOKEN_IDS = ".d2t"  # A head that drafts maps its vocabulary with these integers.
logger = logging.getLogger(__name__)

_SCALES = re.compile(r"\.(weight[._](scale|scale_inv|global_scale|absmax)|SCB)$")
_IN_A_LAYER = re.compile(r"\b(layers?|h)\.\d+\.")
_WRONG_CONFIG = "Check that config.json belongs to these weights"
_HEADS = "lm_head.weight", "cls.predictions.decoder.weight", "lm_head.decoder.weight"

# Reads a tensor, given a slice per axis. A stack of matrices counts as one, of all their rows.
Reader = Callable[[tuple[slice, ...]], NDArray[Any]]


def as_matrix(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (math.prod(shape[:-1]), shape[-1]) if len(shape) > 2 else shape or (1,)


class Checkpoint:
    """Reads tensors by name from some safetensors files. Only the headers are read at first."""

    is_overridden = False  # The user has changed the configuration, perhaps to leave layers out.

    def __init__(self, files: list[Path], base_prefix: str) -> None:
        self._base_prefix = base_prefix
        self._entries: dict[str, tuple[Path, tuple[int, ...], str]] = {}
        self._offsets: dict[str, int] = {}  # Each tensor's byte offset in its file.
        for path in files:
            try:
                with safe_open(path, "numpy") as checked, path.open("rb") as file:
                    header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                    for name in checked.keys():  # noqa: SIM118 - it is not iterable
                        entry = header[name]
                        self._entries[name] = path, tuple(entry["shape"]), entry["dtype"]
                        self._offsets[name] = file.tell() + entry["data_offsets"][0]
            except SafetensorError as error:
                raise ValueError(f"{path} is damaged ({error}). Download it again.") from error
        self._unused = set(self._entries)
        self._checked: list[str] = []
        self._offered: dict[str, NDArray[Any]] = {}

    @functools.cached_property
    def _by_usual_name(self) -> dict[str, str]:
        return {usual_name(name): name for name in self._entries}

    def _stored_name(self, name: str) -> str:
        """Returns the checkpoint's spelling of a name, which may be old or have another prefix."""
        old = name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
        spellings = name, old, *(n.removeprefix(self._base_prefix) for n in (name, old))
        found = next((spelling for spelling in spellings if spelling in self._entries), None)
        return found or self._by_usual_name.get(usual_name(name), name)

    def tie(self, embedding: str) -> None:
        """Lets the head stand for a tied embedding, if the checkpoint has kept only the head."""
        for head in map(self._stored_name, _HEADS):
            if embedding not in self and head in self._entries:
                self.alias(embedding, head, self._entries[head][1])

    def alias(self, name: str, existing: str, shape: tuple[int, ...]) -> None:
        """Offers a tensor under another name too, in a shape of the same size."""
        path, _, dtype = self._entries[stored := self._stored_name(existing)]
        self._entries[name], self._offsets[name] = (path, shape, dtype), self._offsets[stored]

    def offer(self, name: str, tensor: NDArray[np.float32]) -> None:
        """Holds a small tensor that no file has, as if one had it."""
        self._entries[name], self._offered[name] = (Path(), tensor.shape, "F32"), tensor

    def names(self) -> list[str]:
        return list(self._entries)

    def is_plain(self, name: str) -> bool:
        """Returns whether a tensor is no part of a quantised matrix."""
        return self._entries[name][2] not in ("U8", "I8", "I32") and self.dtype(name).itemsize > 1

    def has(self, name: str) -> bool:
        return self._stored_name(name) in self._entries

    def __contains__(self, name: str) -> bool:
        return self.has(name)

    def dtype(self, name: str) -> np.dtype[Any]:
        """Returns the type of a tensor that is there."""
        _, _, dtype = self._entries[self._stored_name(name)]
        if dtype not in _TYPES:
            raise self.mismatch(name, f"is of type {dtype}")
        return np.dtype(_TYPES[dtype])

    def shape(self, name: str) -> tuple[int, ...] | None:
        """Returns a tensor's shape, or None if it is not there."""
        return self._entries[self._stored_name(name)][1] if self.has(name) else None

    def mismatch(self, name: str, problem: str) -> ValueError:
        return ValueError(f"Tensor {self._stored_name(name)} {problem}. {_WRONG_CONFIG}.")

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        """Raises unless the tensor is there, with this shape and a float type. Marks it as used."""
        packed = (name.removesuffix(".weight") + ending for ending in _PACKED)
        if self.dtype(name).itemsize == 1 if self.has(name) else any(map(self.has, packed)):
            raise ValueError(
                f"Tensor {name} is quantised in a way that config.json does not describe. Add its "
                "quantization_config there or through hf_overrides. Older checkpoints keep that in "
                "quantize_config.json or quant_config.json, without the quant_method."
            )
        self.typed(name, [shape], ("I64", "I32") if name.endswith(_TOKEN_IDS) else _FLOATS)

    def typed(
        self, name: str, shapes: Sequence[tuple[int, ...]] | None, types: Collection[str] | None
    ) -> Callable[[], NDArray[Any]]:
        """Raises unless the tensor has one of these shapes and types, where None allows any.

        It marks the tensor as used, and returns a function that reads it.
        """
        if (stored := self._stored_name(name)) not in self._entries:
            raise ValueError(
                f"The checkpoint has no tensor {name}. {_WRONG_CONFIG} and that no file is missing."
            )
        _, shape, dtype = self._entries[stored]
        if shapes and shape not in shapes:
            raise self.mismatch(name, f"has shape {shape}, but the configuration needs {shapes[0]}")
        if types and dtype not in types:
            raise self.mismatch(name, f"is of type {dtype}, and not {' or '.join(types)}")
        self._unused.discard(stored)
        self._checked += [] if stored in self._offered else [stored]
        return functools.partial(self.read, name)

    def scales(
        self, name: str, shapes: Sequence[tuple[int, ...]], types: Collection[str]
    ) -> Callable[[], NDArray[Any]]:
        """Does what `typed` does, with a function that raises if a scale is not finite."""
        read = self.typed(name, shapes, types)

        def checked() -> NDArray[Any]:
            found = read()
            # A byte is an exponent, of which the largest means NaN.
            if (found == 255).any() if found.itemsize == 1 else not np.isfinite(found).all():
                raise ValueError(
                    f"Tensor {self._stored_name(name)} holds NaN or infinity. Download the "
                    "checkpoint again, or quantise the model again."
                )
            return found

        return checked

    def check_unused(self, model: Model) -> None:
        """Raises for a layer's tensor that was never checked. Others, such as heads, only warn."""
        unused = self.unused(model)
        for name in () if self.is_overridden else filter(_IN_A_LAYER.search, unused):
            raise ValueError(
                f"Tensor {name} has no place in the model that config.json describes. "
                f"{_WRONG_CONFIG}, or delete the tensor if it changes no result."
            )
        if unused:
            names = ", ".join(unused[:8])
            logger.warning("The configuration has no use for these tensors: %s", names)

    def unused(self, model: Model) -> list[str]:
        """Lists the tensors that were never checked, except those known to be redundant.

        It raises for the scales of a matrix that was read without them.
        """
        names = sorted(name for name in self._unused if not model.is_needless(name))
        for name in names:
            if (module := _SCALES.sub("", name)) != name and f"{module}.weight" in self._checked:
                raise ValueError(
                    f"Tensor {name} would change {module}.weight in a way that config.json does "
                    "not describe. Use the quantised checkpoint that this was saved from, or "
                    "delete the tensor if the weights already include it."
                )
        return names

    def read(self, name: str) -> NDArray[Any]:
        stored = self._stored_name(name)
        path, shape, _ = self._entries[stored]
        # Unlike safetensors, NumPy lets other threads run while it reads.
        dtype, offset = self.dtype(stored), self._offsets[stored]
        return np.fromfile(path, dtype, math.prod(shape), offset=offset).reshape(shape)

    def reader(self, name: str) -> Reader:
        """Returns a function that reads a slice of the tensor, without reading the rest."""
        return self._offered[name].__getitem__ if name in self._offered else self._file_reader(name)

    def _file_reader(self, name: str) -> Reader:
        stored = self._stored_name(name)
        path, shape = self._entries[stored][0], as_matrix(self._entries[stored][1])

        def read(index: tuple[slice, ...]) -> NDArray[Any]:
            if all(each == slice(0, size) for each, size in zip(index, shape, strict=True)):
                return self.read(name).reshape(shape)
            dtype, offset = self.dtype(stored), self._offsets[stored]
            return np.array(np.memmap(path, dtype, "r", offset, shape)[index])

        return read

    def has_own_head(self, model: Model) -> bool:
        """Returns whether the checkpoint has an output projection that is not the embedding."""
        [(embedding, _)] = model.stem.embedding.weight.parts
        names = "lm_head.weight", embedding
        if not all(name in self for name in names):
            return False
        head, table = map(self.read, names)
        return head.shape != table.shape or head.tobytes() != table.tobytes()
