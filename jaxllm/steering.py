"""Defines `SteeringVector`, with which a request changes its own residual stream."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxllm._utils.arrays import finite_floats
from jaxllm._utils.checks import as_list, check_integer, check_number, is_one_of
from jaxllm.errors import invalid

__all__ = ["SteeringVector"]

_MODES = "add", "ablate", "replace"
_PHASES = "all", "prompt", "generated"
_LARGEST = float(np.finfo(np.float32).max)


@dataclasses.dataclass(frozen=True, eq=False)
class SteeringVector:
    """Changes the residual after `layer` layers, at some positions. `docs/steering.md` has more.

    `vector` is [hidden], or [indices, hidden] with a row for each index in `positions`. It is
    copied. Negative indices count from the end of the prompt.
    """

    layer: int
    vector: Any
    scale: float = 1.0
    positions: Any = "all"  # Or "prompt", "generated", or a list of indices.
    mode: str = "add"  # Or "ablate", which removes that direction, or "replace".

    def __post_init__(self) -> None:
        check_integer("layer", self.layer)
        is_scalar = getattr(self.scale, "ndim", None) == 0
        scale = self.scale.item() if is_scalar else self.scale  # type: ignore[attr-defined]
        check_number("scale", scale, -_LARGEST, _LARGEST)
        if not is_one_of(self.mode, _MODES):
            raise invalid("mode", self.mode, f"be one of {_MODES}")
        vector, positions = finite_floats("vector", self.vector), _positions(self.positions)
        rows = None if isinstance(positions, str) else len(positions)
        if not (vector.ndim == 1 or (vector.ndim == 2 and len(vector) == rows)):
            shapes = "[hidden]" + (f" or [{rows}, hidden]" if rows else "")
            raise invalid("vector", list(vector.shape), f"have the shape {shapes}")
        if self.mode == "ablate" and not vector.any(axis=-1).all():
            raise invalid("vector", 0, "have a direction to ablate, and so not be all zeros")
        vector.flags.writeable = False
        vars(self).update(
            layer=int(self.layer), vector=vector, scale=float(scale), positions=positions
        )

    def _fields(self) -> tuple[Any, ...]:
        return self.layer, self.vector.tobytes(), self.scale, self.positions, self.mode

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SteeringVector) and self._fields() == other._fields()

    def __hash__(self) -> int:
        return hash(self._fields())

    def __repr__(self) -> str:
        return (
            f"SteeringVector(layer={self.layer}, vector=<{list(self.vector.shape)}>, "
            f"scale={self.scale}, positions={self.positions!r}, mode={self.mode!r})"
        )


def _positions(given: Any) -> str | tuple[int, ...]:
    rule = f"be one of {_PHASES}, or a list of indices"
    if isinstance(given, str):
        if given not in _PHASES:
            raise invalid("positions", given, rule)
        return given
    indices = as_list("positions", given.tolist() if hasattr(given, "tolist") else given)
    if not indices:
        raise invalid("positions", given, rule)
    for index in indices:
        check_integer("positions", index)
    return tuple(map(int, indices))


def as_steering_vectors(given: Any) -> list[SteeringVector]:
    """Returns a list, given one or many. A dict of the fields, as JSON has it, stands for one."""
    one = isinstance(given, SteeringVector | Mapping)
    listed = as_list("steering_vectors", [given] if one else given)
    if not all(isinstance(each, SteeringVector | Mapping) for each in listed):
        raise invalid("steering_vectors", given, "hold SteeringVector(layer, vector) objects")
    names = [field.name for field in dataclasses.fields(SteeringVector)]
    for keys in (each.keys() for each in listed if isinstance(each, Mapping)):
        if not {"layer", "vector"} <= keys <= {*names}:
            rule = f"have the keys layer and vector, and none but {names}"
            raise invalid("steering_vectors", [*keys], rule)
    return [SteeringVector(**each) if isinstance(each, Mapping) else each for each in listed]
