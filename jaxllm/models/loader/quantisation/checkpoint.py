"""Finds the quantised matrices of a checkpoint, and checks that nothing about them is left over."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxllm.models.base import Model
from jaxllm.models.loader.checkpoints import Checkpoint
from jaxllm.models.loader.places import Place
from jaxllm.models.loader.quantisation.base import OTHER_CHECKPOINT, Method, PackedTensor, Request
from jaxllm.models.names import usual_name

# Tools write these for every module. They change nothing if they are zero.
_MAY_BE_BLANK = re.compile(r"[._](bias|zero_point)$")


class QuantisedCheckpoint(Checkpoint):
    """A checkpoint in which a matrix may be several tensors. It counts as having that matrix."""

    def __init__(self, files: list[Path], base_prefix: str, method: Method) -> None:
        super().__init__(files, base_prefix)
        self._method, self._modules = method, set[str]()

    def __contains__(self, name: str) -> bool:
        return self.has(name) or self._method.holds(self, name)

    def has_own_head(self, model: Model) -> bool:
        [(embedding, _)] = model.stem.embedding.weight.parts
        if self._method.holds(self, "lm_head.weight") or self._method.holds(self, embedding):
            return "lm_head.weight" in self
        return super().has_own_head(model)

    def open_packed(self, places: Mapping[str, Place], dtype: Any) -> dict[str, PackedTensor]:
        """Checks the tensors of each quantised matrix among these, and returns them by name."""
        packed = {}
        for name, place in places.items():
            request = Request(name, place.matrix_shape, dtype)
            if len(place.shape) > 1:
                self._modules.add(self._usual(request.module))
            if len(place.shape) > 1 and self._method.holds(self, name):
                if (scheme := self._method.scheme(request.module)) is None:
                    raise self.mismatch(name, "is quantised, and quantization_config skips it")
                packed[name] = self._method.open(self, request, scheme)
        return packed

    def unused(self, model: Model) -> list[str]:
        """Raises for a tensor that belongs to a matrix, since that would have changed it."""
        others = []
        for name in super().unused(model):
            usual = self._usual(name)
            # AutoAWQ may also divide an activation by `scales`, and multiply the next matrix.
            stems = {usual[: edge.start()] for edge in re.finditer(r"[._]", usual)}
            if not (name.endswith(".scales") or stems & self._modules):
                others.append(name)
            elif not _MAY_BE_BLANK.search(name) or self.typed(name, None, None)().any():
                raise ValueError(
                    f"Tensor {name} would change the weights in a way that jaxllm does not know, "
                    f"or that quantization_config does not describe. {OTHER_CHECKPOINT}"
                )
        return others

    def _usual(self, name: str) -> str:
        return usual_name(name).removeprefix(self._base_prefix)
