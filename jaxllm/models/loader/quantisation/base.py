"""The interface of a reader for one kind of quantised checkpoint, and what the readers share."""

import abc
import contextlib
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxllm._utils.checks import is_one_of
from jaxllm.errors import VLLMValidationError, invalid, unsupported
from jaxllm.models.formats import Quantised
from jaxllm.models.loader.checkpoints import Checkpoint
from jaxllm.models.names import usual_name
from pallas_kernels.quantised import Code, QuantisedMatrix

FLOATS = "F32", "F16", "BF16"
INTEGERS = {4: Code.UINT4, 8: Code.UINT8}
OTHER_CHECKPOINT = (
    "Use another checkpoint of this model. docs/quantisation.md lists those that load."
)


class Fields:
    """Reads `quantization_config`, or an object within it, and names a bad field by its path."""

    def __init__(self, fields: Any, path: str = "quantization_config") -> None:
        if not isinstance(fields, Mapping):
            raise invalid(path, fields, "be a JSON object")
        self._fields, self._path, self._unread = fields, path, dict(fields)

    def get(self, name: str, default: Any = None) -> Any:
        self._unread.pop(name, None)
        return default if self._fields.get(name) is None else self._fields[name]

    def refusal(self, name: str, supported: str) -> VLLMValidationError:
        way_out = f"It can be {supported}. {OTHER_CHECKPOINT}"
        return unsupported(f"{self._path}.{name}", self._fields.get(name), way_out)

    def choice(self, name: str, *allowed: Any) -> Any:
        """Returns a field that must have one of these values. The first is the default."""
        value = self.get(name, allowed[0])
        value = value.lower() if isinstance(value, str) else value
        if not is_one_of(value, allowed):
            raise self.refusal(name, " or ".join(map(repr, allowed)))
        return value

    def empty(self, *names: str) -> None:
        """Refuses these fields, unless they are absent, false or empty."""
        for name in names:
            if self.get(name):
                raise self.refusal(name, "only empty")

    def size(self, name: str, default: int | None = None) -> int | None:
        """Returns the size of a group, or None for -1, which means a whole row."""
        value = self.get(name, default)
        if value is not None and (type(value) is not int or value == 0 or value < -1):
            raise self.refusal(name, "a positive integer or -1")
        return None if value == -1 else value

    def block(self, name: str) -> tuple[int, int] | None:
        """Returns the rows and columns of a block, if the field is set."""
        if (value := self.get(name)) is None:
            return None
        is_pair = isinstance(value, list | tuple) and len(value) == 2
        if not (is_pair and all(type(side) is int and side > 0 for side in value)):
            raise self.refusal(name, "two positive integers")
        return value[0], value[1]

    def texts(self, *names: str) -> list[str]:
        """Joins the lists of text in these fields."""
        for name in names:
            if not isinstance(self.get(name, []), list | tuple):
                raise self.refusal(name, "a list of names")
        return [str(text) for name in names for text in self.get(name, [])]

    def within(self, name: str) -> "Fields":
        return Fields(self.get(name, {}), f"{self._path}.{name}")

    def names(self) -> list[str]:
        return list(self._fields)

    def finish(self, harmless: str = "") -> None:
        """Refuses fields that are set and were not read, apart from the words of `harmless`."""
        for name in sorted(self._unread.keys() - set(harmless.split())):
            if value := self._unread[name]:
                way_out = "If it changes no weight, remove it from config.json or in hf_overrides."
                raise unsupported(f"{self._path}.{name}", value, way_out)


class Scheme(NamedTuple):
    """Says how a configuration quantises one matrix."""

    code: Code
    group: int | None = None  # The columns that share a scale, or None for all.
    block_rows: int = 1  # The rows that share one.
    scale_dtype: str = "float32"  # A guess for planning. The checkpoint's tensor decides.
    shuffled: bool = False  # Whether columns are out of order, so that a tensor must give theirs.
    float8_inputs: bool = False  # Whether it asks for the inputs to be rounded to e4m3 too.

    def format(self, dtype: Any, inputs: int, scale_dtype: str | None = None) -> Quantised:
        group = min(self.group or inputs, inputs)
        scale_dtype = scale_dtype or self.scale_dtype
        return Quantised(jnp.dtype(dtype), self.code, group, scale_dtype, self.float8_inputs)


class Request(NamedTuple):
    """Names a matrix that the model needs."""

    name: str  # Of its tensor, if it were not quantised.
    shape: tuple[int, ...]  # [out, in], or [experts, out, in].
    dtype: Any  # The engine's.

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")

    @property
    def inputs(self) -> int:
        return self.shape[-1]


class PackedTensor(NamedTuple):
    """A quantised matrix in a checkpoint, whose tensors have been checked."""

    format: Quantised
    read: Callable[[], QuantisedMatrix]  # Threads may call this.
    order: NDArray[np.int32] | None = None  # As in `QuantisedMatrix`.


class Method(abc.ABC):
    """Reads the checkpoints of one `quant_method`. Building it checks their configuration.

    The tensors say which matrices are quantised. The configuration's lists of modules serve only
    to plan memory before the weights are downloaded, since tools disagree on how those are matched.
    """

    names: Collection[str]  # The values of `quantization` that mean such a checkpoint.
    skipped: Collection[str] = ()  # Patterns for the modules that are not quantised.
    quantises_head = False
    has_int8_tables = False  # Whether the embedding and the head are rounded as they load.

    @abc.abstractmethod
    def __init__(self, fields: Fields) -> None: ...

    @abc.abstractmethod
    def scheme(self, module: str) -> Scheme | None:
        """Returns how a module is quantised if it is, or None if the configuration cannot say."""

    def expects(self, module: str) -> Scheme | None:
        """Guesses from the configuration alone whether and how a module is quantised."""
        if module == "lm_head" and not self.quantises_head:
            return None
        return None if matches_any(self.skipped, module) else self.scheme(module)

    @abc.abstractmethod
    def holds(self, checkpoint: Checkpoint, name: str) -> bool:
        """Returns whether the checkpoint has the tensor of this name in quantised form."""

    @abc.abstractmethod
    def open(self, checkpoint: Checkpoint, request: Request, scheme: Scheme) -> PackedTensor:
        """Checks the tensors of a matrix that the checkpoint `holds`. It reads only small ones."""


def spellings(module: str) -> set[str]:
    """Returns the names by which a configuration may know a module of the text model."""
    usual = usual_name(module)
    inner = usual.removeprefix("model.")
    wrapped = (f"model.{name}.{inner}" for name in ("language_model", "text_model"))
    return {module, usual, f"language_model.{usual}", f"backbone.{inner}", *wrapped}


def matches_any(patterns: Iterable[str], module: str) -> bool:
    """Returns whether a pattern names the module or one around it, as text or as a regex."""
    for pattern, name in ((p, name) for name in spellings(module) for p in patterns):
        if f".{pattern.strip('.')}." in f".{name}.":
            return True
        if "*" in pattern or pattern.startswith("re:"):
            with contextlib.suppress(re.error):
                if re.match(pattern.removeprefix("re:"), name):
                    return True
    return False


def column_order(checkpoint: Checkpoint, name: str, inputs: int, scheme: Scheme) -> Any:
    """Reads each input's group from a tensor, and returns `order`, or None for the usual one."""
    group = min(scheme.group or inputs, inputs)
    is_needed = scheme.shuffled and group < inputs
    if not (is_needed or checkpoint.has(name)):
        return None
    groups = checkpoint.typed(name, [(inputs,)], ("I32", "I64"))()
    expected = np.arange(inputs) // group
    is_blank = (groups == -1).all() and not is_needed
    if np.array_equal(groups, expected) or is_blank:
        return None
    order = np.argsort(groups, kind="stable").astype(np.int32)
    if not np.array_equal(groups[order], expected):
        raise checkpoint.mismatch(name, f"does not put the inputs in groups of {group}")
    return order[None]


def as_bytes(array: NDArray[Any]) -> NDArray[np.uint8]:
    """Views [..., n] as the bytes of a matrix, whose rows are those of all the leading axes."""
    return np.ascontiguousarray(array).view(np.uint8).reshape(-1, array.shape[-1] * array.itemsize)
