"""PEFT's files."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from jaxllm.lora.adapter import Adapter
from jaxllm.models.source import Source

_CONFIG, _TENSORS = "adapter_config.json", "adapter_model.safetensors"


def read(source: Source) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
    """Returns the configuration and the tensors."""
    config = source.read_json(_CONFIG, required=True)
    if not (path := source.find(_TENSORS)):
        raise FileNotFoundError(
            f"{source.name!r} has no {_TENSORS}. Pickled files, such as adapter_model.bin, are "
            "never loaded: save it again with PEFT's save_pretrained()."
        )
    try:
        return config, load_file(path)
    except (SafetensorError, TypeError, AttributeError) as error:  # The last two: an unknown dtype.
        raise ValueError(f"{path} cannot be read ({error}). Save it again.") from error


def write(adapter: Adapter, folder: Path) -> None:
    def listed(value: Any) -> Any:
        return sorted(value) if isinstance(value, set | frozenset) else value.item()

    (folder / _CONFIG).write_text(json.dumps(adapter.config, indent=2, default=listed))
    tensors = {name: np.ascontiguousarray(array) for name, array in adapter.tensors.items()}
    save_file(tensors, folder / _TENSORS, metadata={"format": "pt"})
