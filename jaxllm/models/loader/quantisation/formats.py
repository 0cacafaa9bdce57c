"""Gives each matrix of an empty model the format that it will be loaded in."""

import itertools
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxllm._flax import nnx
from jaxllm.models.base import Model
from jaxllm.models.experts import ExpertMatrix
from jaxllm.models.formats import Dense, Int8, Joined, WeightFormat
from jaxllm.models.layers import Linear, Matrix, modules
from jaxllm.models.loader.places import Place, by_leaf, numbered
from jaxllm.models.loader.quantisation.base import Method, PackedTensor, Scheme
from jaxllm.models.loader.quantisation.bitsandbytes import NF4
from pallas_kernels.quantised import Code

logger = logging.getLogger(__name__)

# The values of `quantization` that round an unquantised checkpoint. int8 has a format of its own.
ON_LOADING: Mapping[str, Scheme | None] = {
    "int8": None,
    "int4": Scheme(Code.UINT4, 64, scale_dtype="bfloat16"),
    "fp8": Scheme(Code.E4M3),
    "bitsandbytes": NF4,
}
# These gates are tiny, and an error in one affects a whole head or expert.
_GATES = re.compile(r"\.(in_proj_(a|b|ba)|shared_expert_gate)$")

Run = tuple[WeightFormat, int]  # Some rows of a matrix: their format and their number.


def plan_formats(model: Model, method: Method | None, quantization: str | None) -> None:
    """Sets the formats that the configuration or the setting asks for. It reads no weights."""
    if method:
        _set_by_module(model, method.expects)
    elif quantization == "int8":
        model.quantise()
    elif quantization:
        scheme = ON_LOADING[quantization]
        _set_by_module(model, lambda module: None if _GATES.search(module) else scheme)
    int8_tables = method.has_int8_tables if method else quantization in ("int4", "fp8")
    for table in model.vocab_tables() if int8_tables else ():
        table.set_format(Int8(table.format.dtype))
    if model.lm_head and not int8_tables and method and (scheme := method.expects("lm_head")):
        inputs = model.lm_head.weight.get_value().shape[1]
        model.lm_head.set_format(scheme.format(model.lm_head.format.dtype, inputs))


def _set_by_module(model: Model, scheme_of: Callable[[str], Scheme | None]) -> None:
    """Sets the formats of the layers' linear modules and experts."""
    for n, layer in enumerate(model.layers):
        for matrix in modules(layer, Matrix):
            (height, inputs), dtype = matrix.weight.get_value().shape, matrix.format.dtype
            parts = matrix.weight.parts if isinstance(matrix, Linear) else ()
            if isinstance(matrix, ExpertMatrix):  # The first expert speaks for all.
                parts = [(matrix.weight.parts[0][0], height)]
            runs = []
            for name, rows in parts:
                scheme = scheme_of(model.layer_prefix.format(n) + name.removesuffix(".weight"))
                runs.append((scheme.format(dtype, inputs) if scheme else Dense(dtype), rows))
            if runs:
                matrix.set_format(_joined(runs, [format for format, _ in runs]))


def _joined(runs: Sequence[Run], keys: Sequence[Any]) -> WeightFormat:
    """Returns the format of a fused matrix. Neighbouring runs with equal keys share a product."""
    pairs = itertools.groupby(zip(keys, runs, strict=True), key=lambda pair: pair[0])
    groups = [[run for _, run in group] for _, group in pairs]
    formats = tuple(group[0][0] for group in groups)
    heights = tuple(sum(rows for _, rows in group) for group in groups)
    return Joined(formats[0].dtype, formats, heights) if groups[1:] else formats[0]


def match_formats(
    model: Model, places: Mapping[str, Place], packed: Mapping[str, PackedTensor]
) -> bool:
    """Sets the formats that the checkpoint's tensors have. Returns whether that changed any."""
    parts, changed, widened = by_leaf(places), False, []
    for matrix, leaf in _matrices(model):
        dense = Dense(matrix.format.dtype)
        tensors = [(packed.get(name), place.rows) for name, place in parts[leaf].items()]
        if isinstance(matrix, ExpertMatrix):
            if (format := _of_experts(dense, tensors, matrix.weight.stacked[1])) is None:
                format, widened = dense, [*widened, next(iter(parts[leaf]))]
        else:
            runs = [(_format(dense, its, 1), rows.stop - rows.start) for its, rows in tensors]
            keys = [(run[0], _order_key(its)) for run, (its, _) in zip(runs, tensors, strict=True)]
            format = _joined(runs, keys)
        if format != matrix.format and not (format == dense and isinstance(matrix.format, Int8)):
            matrix.set_format(format)
            changed = True
    if widened:
        message = "These experts are not all quantised alike, so they are held unquantised: %s"
        logger.warning(message, ", ".join(widened[:8]))
    return changed


def _matrices(model: Model) -> Iterator[tuple[Matrix, int]]:
    """Yields each matrix with the index of its weight."""
    leaves = dict(nnx.iter_graph(numbered(model)[1]))
    for path, node in list(nnx.iter_graph(model)):
        if isinstance(node, Matrix):
            yield node, leaves[path].weight.get_value()


def _format(dense: Dense, tensor: PackedTensor | None, orders: int) -> WeightFormat:
    if tensor is None:
        return dense
    return replace(tensor.format, dtype=dense.dtype, orders=0 if tensor.order is None else orders)


def _order_key(tensor: PackedTensor | None) -> bytes | None:
    return None if tensor is None or tensor.order is None else np.asarray(tensor.order).tobytes()


def _of_experts(
    dense: Dense, tensors: Sequence[tuple[PackedTensor | None, slice]], experts: int
) -> WeightFormat | None:
    """Returns the one format that holds all the experts' tensors, if there is any."""
    height = tensors[-1][1].stop // experts
    orders = {(rows.start // height, _order_key(tensor)) for tensor, rows in tensors}
    formats = {tensor and tensor.format for tensor, _ in tensors}
    if len(formats) > 1 or len(orders) > len(dict(orders)):
        return None
    ordered = (tensor for tensor, _ in tensors if _order_key(tensor))
    return _format(dense, next(ordered, tensors[0][0]), experts)
