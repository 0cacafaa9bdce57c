"""Numbers a model's weights, and says where each of a checkpoint's tensors goes in them."""

import collections
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax

from jaxllm._utils.flax import nnx
from jaxllm.models.base import Model
from jaxllm.models.formats import WeightFormat, is_packed
from jaxllm.models.loader.checkpoints import Checkpoint
from jaxllm.models.names import usual_name

_STACK = re.compile(r"(.+\.experts)\.(gate_up|down)_proj")


def numbered(model: Model) -> tuple[list[Any], Model]:
    """Returns a model's weights, and a copy of the model with each one's index in its place."""
    weights, structure = jax.tree.flatten(model, is_leaf=is_packed)
    return weights, jax.tree.unflatten(structure, range(len(weights)))


def borrowed_leaves(indices: Model) -> list[int]:
    """Lists the weights that a head takes from its target, given its copy from `numbered`."""
    return [table.weight.get_value() for table in indices.borrowed_tables()]


def params(model: Model) -> Iterator[tuple[str, Any]]:
    """Yields each weight, after the prefix that its tensors' names have in a checkpoint."""
    for path, node in nnx.iter_graph(model):
        if isinstance(node, nnx.Param):
            yield model.layer_prefix.format(path[1]) if path[0] == "layers" else "", node


def formats(model: Model) -> list[WeightFormat]:
    """Returns the format of each weight, in the order of `numbered`."""
    found = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, nnx.Param))
    return [param.format for param in found]


class Place(NamedTuple):
    """Locates one of a checkpoint's tensors within the model's weights."""

    leaf: int  # The weight's index in `numbered`.
    rows: slice
    shape: tuple[int, ...]  # The tensor's shape in the checkpoint.
    transposed: bool  # Whether the tensor has its last two axes the other way round.

    @property
    def matrix_shape(self) -> tuple[int, ...]:
        """The shape with the inputs last."""
        return (*self.shape[:-2], *self.shape[:-3:-1]) if self.transposed else self.shape


def places(model: Model, is_stacked: Callable[[str], bool] = lambda _: False) -> dict[str, Place]:
    """Maps each tensor's name to its place. The parts of a fused weight come in order.

    Experts are named as in published checkpoints, unless `is_stacked` accepts the name of the one
    tensor [experts, out, in] in which transformers holds them.
    """
    (weights, indices), found = numbered(model), {}
    for prefix, param in params(indices):
        leaf, start = param.get_value(), 0
        (stacked, experts), parts = getattr(param, "stacked", ("", 0)), param.parts
        if parts[1:] and experts and is_stacked(prefix + stacked):
            parts = [(stacked, weights[leaf].shape[0])]
        for name, rows in parts:
            lead = (experts, rows // experts) if experts and not parts[1:] else (rows,)
            shape = (*lead, *weights[leaf].shape[1:])
            shape = (*shape[:-2], shape[-1], shape[-2]) if param.transposed else shape
            shape = getattr(param, "stored_shape", shape)
            found[prefix + name] = Place(leaf, slice(start, start + rows), shape, param.transposed)
            start += rows
    return found


def places_in(model: Model, checkpoint: Checkpoint) -> dict[str, Place]:
    """Returns `places` under the names that a checkpoint has for the experts.

    Tools that quantise a model give each expert tensors of its own, even if it had one for all.
    """
    found = {}
    for name, place in places(model, checkpoint.__contains__).items():
        if _STACK.fullmatch(usual_name(name)) and checkpoint.shape(name) != place.shape:
            turned = place._replace(transposed=not place.transposed)  # As Qwen3-VL's may be.
            turned = turned._replace(shape=(*place.shape[:-2], *place.shape[:-3:-1]))
            place = turned if checkpoint.shape(name) == turned.shape else place
        stack = None if name in checkpoint else _STACK.fullmatch(usual_name(name))
        if not (stack and f"{stack[1]}.0.down_proj.weight" in checkpoint):
            found[name] = place
            continue
        if place.transposed:
            raise ValueError(
                f"The checkpoint has tensors for each expert in place of {name}, which jaxllm does "
                "not read for this family. Use the published checkpoint, which is already in MXFP4."
            )
        (experts, rows, inputs), parts = place.shape, stack[2].split("_")
        own = (f"{stack[1]}.{n}.{part}_proj.weight" for n in range(experts) for part in parts)
        rows //= len(parts)
        for n, each in enumerate(own):
            found[each] = Place(place.leaf, slice(n * rows, (n + 1) * rows), (rows, inputs), False)
    return found


def by_leaf(found: Mapping[str, Place]) -> dict[int, dict[str, Place]]:
    """Groups places by the weight that they are in."""
    parts: dict[int, dict[str, Place]] = collections.defaultdict(dict)
    for name, place in found.items():
        parts[place.leaf][name] = place
    return parts
