"""Identifies the model and the settings that must stay the same for a job to resume."""

import dataclasses
import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxllm.engine.arg_utils import EngineArgs
from jaxllm.engine.startup.model_config import pinned
from jaxllm.models.loader import snapshots
from jaxllm.models.loader.source import Source

_SETTINGS = [f.name for f in dataclasses.fields(EngineArgs) if f.metadata.get("shapes_results")]
_SMALL_FILES = (
    *("*config*.json", "*.jinja", "modules.json", "[0-9]_*/*"),
    *("tokenizer*", "vocab.*", "merges.txt", "added_tokens.json", "special_tokens_map.json"),
)
_OTHER_TEMPLATES = "chat_template.json", "additional_chat_templates/*"


def model_identity(args: EngineArgs) -> str:
    """Returns a Hub model's name and revision, a saved snapshot's name, or a folder's digest.

    A folder is identified by its content, so that a job survives a move to another machine.
    """
    args = pinned(args)
    folder = Path(args.model)
    if not folder.is_dir():
        return f"{args.model}@{args.revision}"
    if snapshots.is_snapshot(folder):
        return folder.name
    return _folder_digest(folder, ("*.safetensors", *_SMALL_FILES))


def files_of(args: EngineArgs) -> dict[str, str]:
    """Identifies the files that shape results, and that `model_identity` does not cover."""
    found = {}
    if args.tokenizer not in (None, args.model) or args.tokenizer_revision:
        source = _source(args, args.tokenizer or args.model, args.tokenizer_revision)
        found["tokenizer"] = _files_identity(source, "tokenizer_config.json")
    if args.generation_config not in ("auto", "vllm", args.model):
        source = _source(args, args.generation_config, None)
        found["generation config"] = _files_identity(source, "generation_config.json")
    if (folder := Path(args.tokenizer or args.model).expanduser()).is_dir():
        found["chat template"] = _folder_digest(folder, _OTHER_TEMPLATES)
    return found


def _source(args: EngineArgs, name: str, revision: str | None) -> Source:
    return Source(os.path.expanduser(name), revision, args.download_dir, args.hf_token)


def _files_identity(source: Source, filename: str) -> str:
    """Returns the digest of a folder's small files, or the commit that has this file on the Hub."""
    if (folder := Path(source.name)).is_dir():
        return _folder_digest(folder, _SMALL_FILES)
    return source.require(filename).parent.name


def _folder_digest(folder: Path, patterns: tuple[str, ...]) -> str:
    paths = sorted({path for pattern in patterns for path in folder.glob(pattern)})
    digests = [
        f"{path.relative_to(folder).as_posix()} {file_digest(path)}"
        for path in paths
        if path.is_file()
    ]
    return hashlib.sha256("\n".join(digests).encode()).hexdigest()


def settings_of(args: EngineArgs, sampling: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the sampling options, and the engine settings that shape results, as JSON values.

    Settings at their defaults are left out, so that adding a setting leaves old jobs resumable.
    """
    usual = EngineArgs(args.model)
    changed = {n: getattr(args, n) for n in _SETTINGS if getattr(args, n) != getattr(usual, n)}
    if os.path.isfile(args.chat_template or ""):
        changed["chat_template"] = file_digest(Path(str(args.chat_template)))
    # A schema is compared as text, because the order of its keys shapes the results.
    if constraint := sampling.get("structured_outputs"):
        sampling = {**sampling, "structured_outputs": json.dumps(constraint)}
    return dict(json.loads(json.dumps(changed | dict(sampling), default=_changed_fields)))


def _changed_fields(config: Any) -> dict[str, Any]:
    fields = dataclasses.fields(config)
    return {f.name: getattr(config, f.name) for f in fields if getattr(config, f.name) != f.default}


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
