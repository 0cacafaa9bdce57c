"""Reads and writes adapters in PEFT's file format."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from jaxllm.lora.adapter import PREFIX, Adapter
from jaxllm.lora.factors import peft_form
from jaxllm.models.loader.source import Source

NAMES = _CONFIG, _TENSORS = "adapter_config.json", "adapter_model.safetensors"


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
    # An unknown dtype raises TypeError or AttributeError.
    except (SafetensorError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} cannot be read ({error}). Save it again.") from error


def stamp(folder: str) -> object:
    """Returns the times and sizes of an adapter's files, or None unless they are in this folder."""
    with contextlib.suppress(OSError):
        found = [Path(folder, name).expanduser().stat() for name in NAMES if folder]
        return [(each.st_mtime_ns, each.st_ctime_ns, each.st_size) for each in found] or None
    return None


def write(
    adapter: Adapter, folder: Path, prefixes: tuple[str, str], origin: Mapping[str, Any]
) -> None:
    """Saves an adapter in PEFT's format, recording each module's name, rank and scale.

    The modules' names start with the first of `prefixes`, and are saved with the second, which the
    base model has in transformers. `origin` gives the base model and the task type where the
    adapter's own configuration has none.
    """
    own, saved = prefixes

    def renamed(name: str) -> str:
        return saved + name.removeprefix(own) if name.startswith(own) else name

    factors = {renamed(name): each for name, each in adapter.factors.items()}
    tensors, settings = peft_form(factors, frozenset(map(renamed, adapter.routers)))
    tensors |= adapter.heads
    config = {
        "peft_type": "LORA",
        **{name: adapter.origin.get(name) or value for name, value in origin.items()},
        "modules_to_save": sorted({name.rpartition(".")[0] for name in adapter.heads}) or None,
        **settings,
    }
    (folder / _CONFIG).write_text(json.dumps(config, indent=2))
    stored = {PREFIX + name: np.ascontiguousarray(array) for name, array in tensors.items()}
    save_file(stored, folder / _TENSORS, metadata={"format": "pt"})
