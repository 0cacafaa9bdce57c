"""Finds the LoRA adapters that a job's lines name."""

import contextlib
import dataclasses
import hashlib
import os
from collections.abc import Iterable, Mapping
from typing import Any

from jaxllm.batch.lines import Line
from jaxllm.errors import invalid
from jaxllm.lora import files
from jaxllm.lora.request import LoRARequest
from jaxllm.models.loader.source import Source


def _body(fields: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the part of a line that holds its options: an OpenAI line's body, or the whole."""
    return body if isinstance(body := fields.get("body"), dict) else fields


def name_in(fields: Mapping[str, Any]) -> Any:
    """Returns a line's `adapter`, or else its `model`, which may be an adapter's name."""
    body = _body(fields)
    return body.get("adapter") or body.get("model")


def declared_paths(modules: Iterable[str]) -> dict[str, str]:
    """Reads the values of `--lora-modules`."""
    paths: dict[str, str] = {}
    for module in modules:
        name, _, path = module.partition("=")
        if not (name and path) or name in paths:
            raise invalid("--lora-modules", module, "be NAME=PATH, with a name of its own")
        paths[name] = path
    return paths


class Adapters:
    """Holds a `LoRARequest` for each adapter that is declared, or that a line names."""

    def __init__(self, modules: Iterable[str], lines: Iterable[Line]) -> None:
        """Collects the adapters from `modules`, given as NAME=PATH, and from the lines.

        A line's `adapter` is one of those names, or else a path.
        """
        paths = declared_paths(modules)
        self.declared = list(paths)
        for line in lines:
            with contextlib.suppress(ValueError):  # A bad line gets an error as its result later.
                fields = line.fields() if '"adapter"' in (line.text or "") else {}
                if (named := _body(fields).get("adapter")) and isinstance(named, str):
                    paths.setdefault(named, named)
        self.requests = {
            name: LoRARequest(name, number, path)
            for number, (name, path) in enumerate(paths.items(), 1)
        }

    def identities(self, hub: Source) -> dict[str, str]:
        """Returns a digest of each adapter's files. Lines that name a missing one fail."""
        found = {}
        for name, request in self.requests.items():
            source = dataclasses.replace(hub, name=os.path.expanduser(request.path), revision=None)
            with contextlib.suppress(OSError):
                digest = hashlib.sha256()
                for filename in files.NAMES:
                    digest.update(source.require(filename).read_bytes())
                found[name] = digest.hexdigest()
        return found
