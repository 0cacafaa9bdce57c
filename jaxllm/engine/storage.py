"""Writes an engine's model: as an Orbax snapshot, or for transformers, and adapters for PEFT."""

import contextlib
import copy
import dataclasses
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors.numpy import save_file

from jaxllm.engine.core import EngineCore
from jaxllm.lora import files
from jaxllm.lora.request import LoRARequest
from jaxllm.models import pooling, snapshots
from jaxllm.models.registry import architecture_of

Folder = str | os.PathLike[str]

_BYTES_A_SHARD = 2**31


def save(core: EngineCore, folder: Folder) -> None:
    folder = Path(folder).expanduser().resolve()
    with snapshots.replacing(folder) as snapshot:
        snapshots.write_weights(snapshot, dict(core.runner.store.tensors()))
        _write_description(core, snapshot)
    if Path(core.intake.source.name).parent == folder:  # The snapshot that it came from is gone.
        core.intake.source = dataclasses.replace(core.intake.source, name=str(snapshot))


def export(core: EngineCore, folder: Folder) -> None:
    with _creating(folder) as draft:
        names: dict[str, str] = {}
        for number, shard in enumerate(_shards(core), 1):
            name = f"model-{number:05}.safetensors"
            save_file(shard, draft / name, metadata={"format": "pt"})
            names |= dict.fromkeys(shard, name)
        if number == 1:
            (draft / name).rename(draft / "model.safetensors")
        else:
            index = {"metadata": {}, "weight_map": names}
            (draft / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
        _write_description(core, draft)


def export_lora(core: EngineCore, lora_request: LoRARequest, folder: Folder) -> None:
    adapter = core.intake.library().get(lora_request)
    with _creating(folder) as draft:
        files.write(adapter, draft)


def _shards(core: EngineCore) -> Iterator[dict[str, Any]]:
    shard: dict[str, Any] = {}
    size = 0
    for name, tensor in core.runner.store.tensors():
        if size and size + tensor.nbytes > _BYTES_A_SHARD:
            yield shard
            shard, size = {}, 0
        shard[name], size = tensor, size + tensor.nbytes
    yield shard


@contextlib.contextmanager
def _creating(given: Folder) -> Iterator[Path]:
    """Yields a draft that becomes the folder once it is whole."""
    folder = Path(given).expanduser().resolve()
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} is not empty. Export to a new or an empty folder.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{folder.name}-", dir=folder.parent) as beside:
        (draft := Path(beside, "draft")).mkdir()
        yield draft
        snapshots.flush(*draft.rglob("*"))
        draft.replace(folder)


def _write_description(core: EngineCore, folder: Path) -> None:
    """Everything but the weights, as the engine has it: overrides included."""
    model, config = core.runner.store.skeleton, copy.deepcopy(core.config.hf_config)
    config.dtype = core.config.dtype
    config.architectures = [architecture_of(model, config.architectures)]
    if model.generates:
        config.tie_word_embeddings = model.lm_head is None
    config.to_json_file(folder / "config.json")
    if core.generation.fields:
        (folder / "generation_config.json").write_text(json.dumps(core.generation.fields, indent=2))
    if core.tokenizer is not None:
        core.tokenizer.save_pretrained(folder)
    for name in pooling.filenames(core.intake.source):
        if path := core.intake.source.find(name):
            (folder / name).parent.mkdir(exist_ok=True, parents=True)
            shutil.copyfile(path, folder / name)
