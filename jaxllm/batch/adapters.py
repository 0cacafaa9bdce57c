"""Finds the LoRA adapters that a job's lines name."""

import contextlib
import dataclasses
import hashlib
import json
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


def declared(modules: Iterable[str]) -> dict[str, LoRARequest]:
    """Reads the values of `--lora-modules`, each NAME=PATH or an object in JSON, as in vLLM."""
    found: dict[str, LoRARequest] = {}
    for module in modules:
        fields = dict(zip(("name", "path"), module.split("=", 1), strict=False))
        with contextlib.suppress(ValueError):
            fields = json.loads(module) if module.startswith("{") else fields
        if not ((name := fields.get("name")) and fields.get("path")) or name in found:
            raise invalid("--lora-modules", module, "be NAME=PATH, with a name of its own")
        base = fields.get("base_model_name")
        found[name] = LoRARequest(name, len(found) + 1, fields["path"], base)
    return found


class Adapters:
    """Holds a `LoRARequest` for each adapter that is declared, or that a line names."""

    def __init__(self, modules: Iterable[str], lines: Iterable[Line]) -> None:
        """Collects the adapters from `modules`, given as NAME=PATH, and from the lines.

        A line's `adapter` is one of those names, or else a path.
        """
        self.requests = declared(modules)
        self.declared = list(self.requests)
        for line in lines:
            with contextlib.suppress(ValueError):  # A bad line gets an error as its result later.
                fields = line.fields() if '"adapter"' in (line.text or "") else {}
                if (named := _body(fields).get("adapter")) and isinstance(named, str):
                    number = len(self.requests) + 1
                    self.requests.setdefault(named, LoRARequest(named, number, named))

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
