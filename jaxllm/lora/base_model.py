"""Tells whether an adapter was trained for another model than the engine's."""

import contextlib
import re
from pathlib import Path
from typing import Any

from jaxllm.models.loader.checkpoints import Checkpoint
from jaxllm.models.loader.source import Source

_HUB_NAME = re.compile(r"[\w-]+/[\w.-]+")
# What publishers add to a model's name for a copy or a quantised form of it.
_VARIANT = re.compile(
    r"^meta-|[-_.](awq|gptq|fp8|bnb|unsloth|quantized|int[48]|[48]bit|w\da\d+|(mx|nv)?fp4|bf16|hf)\b.*"
)


class BaseModel:
    """Stands for the engine's model. `store` is its `WeightStore`."""

    def __init__(self, name: str, store: Any) -> None:
        self.name, self._store = name, store

    def differs_from(self, other: Any, modules: list[str]) -> bool:
        """Compares with the model that an adapter names. Where it cannot tell, it returns False.

        Names on the Hub are compared as names, and a folder by the weight of an adapted module.
        """
        if not (isinstance(other, str) and other):
            return False
        if Path(other).is_dir():
            is_same = Path(self.name).is_dir() and Path(self.name).samefile(other)
            return not is_same and self._has_other_weights(other, f"{modules[0]}.weight")
        names = self.name, other
        if Path(self.name).is_dir() or not all(map(_HUB_NAME.fullmatch, names)):
            return False
        return len({_VARIANT.sub("", name.split("/")[1].lower()) for name in names}) > 1

    def _has_other_weights(self, folder: str, name: str) -> bool:
        store = self._store
        if not store.quantised_formats():
            with contextlib.suppress(OSError, ValueError, KeyError, RuntimeError):
                tensors = Checkpoint(Source(folder).weight_files(), store.skeleton.base_prefix)
                if name in tensors and (tensor := tensors.read(name)).dtype.itemsize > 1:
                    return not store.holds(name, tensor)
        return False
