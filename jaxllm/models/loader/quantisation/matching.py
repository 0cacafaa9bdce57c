"""Gives each matrix of an empty model the format that its tensors have in a checkpoint."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from jaxllm._utils.flax import nnx
from jaxllm.models.base import Model
from jaxllm.models.formats import Dense, Int8, Joined, WeightFormat
from jaxllm.models.layers.common import Matrix
from jaxllm.models.layers.experts import ExpertMatrix
from jaxllm.models.loader.places import Place, by_leaf, numbered
from jaxllm.models.loader.quantisation.base import PackedTensor

logger = logging.getLogger(__name__)


def match_formats(
    model: Model, places: Mapping[str, Place], packed: Mapping[str, PackedTensor]
) -> bool:
    """Sets the formats that the checkpoint's tensors have. Returns whether that changed any."""
    parts, changed, widened = by_leaf(places), False, list[str]()
    for matrix, leaf in _matrices(model):
        dense = Dense(matrix.format.dtype)
        tensors = [(packed.get(name), place.rows) for name, place in parts[leaf].items()]
        if isinstance(matrix, ExpertMatrix):
            if (format := _of_experts(dense, tensors, matrix.weight.stacked[1])) is None:
                format, widened = dense, [*widened, next(iter(parts[leaf]))]
        else:
            runs = [(_format(dense, its, 1), rows.stop - rows.start) for its, rows in tensors]
            keys = [(run[0], _order_key(its)) for run, (its, _) in zip(runs, tensors, strict=True)]
            format = Joined.of(runs, keys)
        if format != matrix.format and not (format == dense and isinstance(matrix.format, Int8)):
            matrix.set_format(format)
            changed = True
    if widened:
        message = "These experts are not all quantised alike, so they are held unquantised: %s"
        logger.warning(message, ", ".join(widened[:8]))
    return changed


def _matrices(model: Model) -> Iterator[tuple[Matrix, int]]:
    """Yields each matrix that may be quantised, with the index of its weight."""
    leaves = dict(nnx.iter_graph(numbered(model)[1]))
    for path, node in list(nnx.iter_graph(model)):
        if isinstance(node, Matrix) and node.is_quantisable:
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
