"""Writes and reads quantised matrices in `LLM.save`'s format 2, which `docs/training.md` gives."""

import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxllm.models.formats import Quantised
from jaxllm.models.loader.checkpoints import Checkpoint
from jaxllm.models.loader.quantisation.base import (
    FLOATS,
    Fields,
    Method,
    PackedTensor,
    Request,
    Scheme,
)
from pallas_kernels.quantised import Code, QuantisedMatrix
from pallas_kernels.quantised.matrix import BYTE_SCALES

METHOD = "jaxllm"
_ARRAYS = "codes", "scales", "zeros", "global_scales", "order"


def _key(module: str) -> str:
    """Returns one name for the modules of all a layer's experts, which share a format."""
    return re.sub(r"\.experts\.\d+\.", ".experts.*.", module)


def tensors_of(weights: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, NDArray[Any]]]:
    """Passes arrays on by name, and turns each `QuantisedMatrix` into its own."""
    for name, weight in weights:
        arrays = {name: weight}
        if isinstance(weight, QuantisedMatrix):
            arrays = {f"{name}.{field}": getattr(weight, field) for field in _ARRAYS}
        yield from ((n, np.ascontiguousarray(a)) for n, a in arrays.items() if a is not None)


def config_of(
    formats: Mapping[str, Quantised], names: Iterable[str], *, int8_tables: bool
) -> dict[str, Any]:
    """Returns the `quantization_config` for tensors of these formats."""
    modules = {
        _key(name.removesuffix(".weight")): {"code": str(its.code), "group_size": its.group}
        | ({"activations": "e4m3"} if its.float8_inputs else {})
        | ({"scales": "e4m3"} if its.scale_dtype == BYTE_SCALES else {})
        for name, its in formats.items()
    }
    own = {"quantization": list(names), "int8_tables": int8_tables, "modules": modules}
    return {"quant_method": METHOD, **own}


def _scheme(fields: Fields) -> Scheme:
    code = Code(fields.choice("code", *map(str, Code)))
    activations = fields.choice("activations", None, *["e4m3"] * (code is Code.E4M3))
    in_bytes = fields.choice("scales", None, *["e4m3"] * (code is Code.E2M1))
    scheme = Scheme(code, fields.size("group_size"), float8_inputs=bool(activations))
    return scheme._replace(scale_dtype=BYTE_SCALES if in_bytes else "bfloat16")


class Saved(Method):
    """Each array of a `QuantisedMatrix` is a tensor, under the matrix's name and its own."""

    def __init__(self, fields: Fields) -> None:
        self.names = fields.texts("quantization")  # type: ignore[misc]
        self.has_int8_tables, self.quantises_head = bool(fields.get("int8_tables")), True
        modules = fields.within("modules")
        self._schemes = {name: _scheme(modules.within(name)) for name in modules.names()}
        fields.finish()

    def scheme(self, module: str) -> Scheme | None:
        return self._schemes.get(_key(module))

    def holds(self, checkpoint: Checkpoint, name: str) -> bool:
        return checkpoint.has(f"{name}.codes")

    def open(self, checkpoint: Checkpoint, request: Request, scheme: Scheme) -> PackedTensor:
        name, inputs, rows = request.name, request.inputs, int(np.prod(request.shape[:-1]))
        empty = scheme.format(request.dtype, inputs).empty((rows, inputs))
        of_scales = ("U8",) if scheme.scale_dtype == BYTE_SCALES else FLOATS
        kinds = {"codes": ("U8",), "scales": of_scales, "zeros": ("U8",), "global_scales": ("F32",)}
        readers = {
            field: checkpoint.typed(f"{name}.{field}", [array.shape], types)
            for field, types in kinds.items()
            if (array := getattr(empty, field)) is not None
        }
        order = None
        if checkpoint.has(f"{name}.order"):
            shape = rows // request.shape[-2], inputs
            order = checkpoint.typed(f"{name}.order", [shape], ("I32",))()
            if not (np.sort(order) == np.arange(inputs)).all():
                raise checkpoint.mismatch(f"{name}.order", "does not name each input once")

        def read() -> QuantisedMatrix:
            arrays: dict[str, Any] = {field: reader() for field, reader in readers.items()}
            return dataclasses.replace(empty, **arrays, order=order)

        format = scheme.format(request.dtype, inputs, checkpoint.dtype(f"{name}.scales").name)
        return PackedTensor(format, read, order)
