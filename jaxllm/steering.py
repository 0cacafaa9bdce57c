"""Defines `SteeringVector`, with which a request changes its own activations."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxllm._utils.arrays import finite_floats, is_traced
from jaxllm._utils.checks import as_list, check_number, indices, is_one_of
from jaxllm.errors import invalid
from jaxllm.sites import HEADS, Located, Site, SiteName, Sites, site_name

__all__ = ["SteeringVector"]

_MODES = "add", "ablate", "replace"
_PHASES = "all", "prompt", "generated"
_LARGEST = float(np.finfo(np.float32).max)


@dataclasses.dataclass(frozen=True, eq=False)
class SteeringVector:
    """Changes the activations at the site `layer`, at some positions. `docs/steering.md` has more.

    `vector` is [width], or [indices, width] with a row for each index in `positions`. It is
    copied. Negative indices count from the end of the prompt. Inside `jax.grad`, the vector and
    the scale may be the variables.
    """

    layer: SiteName
    vector: Any
    scale: float = 1.0
    positions: Any = "all"  # Or "prompt", "generated", or a list of indices.
    mode: str = "add"  # Or "ablate", which removes that direction, or "replace".

    def __post_init__(self) -> None:
        layer, vector, positions = site_name("layer", self.layer), self.vector, self.positions
        scale: Any = self.scale
        if not (is_traced(scale) and scale.ndim == 0):
            scale = scale.item() if getattr(scale, "ndim", None) == 0 else scale
            check_number("scale", scale, -_LARGEST, _LARGEST)
            scale = float(scale)
        if not is_one_of(self.mode, _MODES):
            raise invalid("mode", self.mode, f"be one of {_MODES}")
        if not is_traced(vector):
            vector = finite_floats("vector", vector)
            vector.flags.writeable = False
        if not is_one_of(positions, _PHASES):
            positions = indices("positions", positions, f"one of {_PHASES}")
        rows = None if isinstance(positions, str) else len(positions)
        if not (vector.ndim == 1 or (vector.ndim == 2 and len(vector) == rows)):
            shapes = "[hidden]" + (f" or [{rows}, hidden]" if rows else "")
            raise invalid("vector", list(vector.shape), f"have the shape {shapes}")
        if self.mode == "ablate" and not (is_traced(vector) or vector.any(axis=-1).all()):
            raise invalid("vector", 0, "have a direction to ablate, and so not be all zeros")
        vars(self).update(layer=layer, vector=vector, scale=scale, positions=positions)

    def locate(self, sites: Sites) -> Located:
        """Checks it against a model, and returns the activations that it changes."""
        located, size = sites.locate("layer", self.layer), self.vector.shape[-1]
        if size != located.width:
            is_heads = located.site.part == HEADS
            what = f"the width of {self.layer}" if is_heads else "the model's hidden size"
            raise invalid("vector", size, f"have {what}, {located.width}, as its size")
        if located.site == Site(sites.depth) and self.mode == "replace":
            rule = (
                f"be below {sites.depth} for mode='replace', as the last layer's states are read "
                "after the final norm and steered before it. Pass them to logit_lens()"
            )
            raise invalid("layer", self.layer, rule)
        return located

    def _fields(self) -> tuple[Any, ...]:
        return self.layer, self.vector.tobytes(), self.scale, self.positions, self.mode

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SteeringVector) and self._fields() == other._fields()

    def __hash__(self) -> int:
        return hash(self._fields())

    def __repr__(self) -> str:
        return (
            f"SteeringVector(layer={self.layer}, vector=<{list(np.shape(self.vector))}>, "
            f"scale={self.scale}, positions={self.positions!r}, mode={self.mode!r})"
        )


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
    return [_checked(each) for each in listed]


def _checked(given: SteeringVector | Mapping[str, Any]) -> SteeringVector:
    """Returns the object for a dict, and checks again one whose leaves JAX has replaced."""
    if isinstance(given, Mapping):
        return SteeringVector(**given)
    is_as_built = isinstance(given.vector, np.ndarray) and not given.vector.flags.writeable
    return given if is_as_built and type(given.scale) is float else dataclasses.replace(given)
