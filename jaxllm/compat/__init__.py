"""Lets programs that import `vllm` run on jaxllm. Nothing happens until `install` is called."""

import functools
import importlib
import importlib.abc
import importlib.machinery
import importlib.metadata
import importlib.util
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxllm.compat.trainers import add_model_executor

__all__ = ["install"]

_VERSION = "0.35.0"  # The version of vLLM whose behaviour jaxllm follows.
_HELPERS, _TRAINERS = "jaxllm.compat.helpers", "jaxllm.compat.trainers"
# These modules of vLLM have another path in jaxllm. All others map to the same path.
_MOVED = {
    "vllm.entrypoints": _HELPERS,
    "vllm.entrypoints.llm": "jaxllm.llm",
    "vllm.beam_search": "jaxllm.outputs",
    "vllm.tokenizers": _HELPERS,
    "vllm.transformers_utils": _HELPERS,
    "vllm.transformers_utils.chat_templates": _HELPERS,
    "vllm.transformers_utils.tokenizer": _HELPERS,
    "vllm.platforms": _HELPERS,
    "vllm.utils": _HELPERS,
    "vllm.utils.argparse_utils": _HELPERS,
    "vllm.utils.print_utils": _HELPERS,
    "vllm.distributed": _HELPERS,
    "vllm.distributed.parallel_state": _HELPERS,
    "vllm.utils.network_utils": _TRAINERS,
    "vllm.distributed.weight_transfer": _TRAINERS,
    "vllm.distributed.weight_transfer.nccl_common": _TRAINERS,
    "vllm.distributed.weight_transfer.packed_tensor": _TRAINERS,
    "vllm.renderers": _HELPERS,
    "vllm.renderers.hf": _HELPERS,
}


def install() -> None:
    """Makes `import vllm` give jaxllm's classes in this process, even if vLLM is installed."""
    if any(isinstance(finder, _Finder) for finder in sys.meta_path):
        return
    if "vllm" in sys.modules:
        raise RuntimeError("vllm is already imported. Call jaxllm.compat.install() before that.")
    sys.meta_path.insert(0, _Finder())


def _attribute(module: types.ModuleType, name: str) -> Any:
    """Looks a name up. The engine's class is imported on first use, and gains its shims then."""
    value = getattr(module, name)
    if engine := getattr(sys.modules.get("jaxllm.engine.llm_engine"), "LLMEngine", None):
        add_model_executor(engine)
    return value


class _Distribution(importlib.metadata.Distribution):
    """Answers clients that ask `importlib.metadata` for vLLM's version."""

    def read_text(self, filename: str) -> str | None:
        metadata = f"Metadata-Version: 2.1\nName: vllm\nVersion: {_VERSION}\n"
        return metadata if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Path:
        return Path(__file__).parent.joinpath(path)


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Resolves each `vllm` import to a new module that looks its names up in a jaxllm module."""

    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        if name.partition(".")[0] != "vllm":
            return None
        target = _MOVED.get(name, "jaxllm" + name.removeprefix("vllm"))
        try:
            if importlib.util.find_spec(target) is None:
                return None
        except ModuleNotFoundError:  # The target's parent is not a package.
            return None
        return importlib.machinery.ModuleSpec(name, self, loader_state=target, is_package=True)

    def exec_module(self, module: types.ModuleType) -> None:
        assert module.__spec__ is not None
        target = importlib.import_module(module.__spec__.loader_state)
        vars(module).update(
            __getattr__=functools.partial(_attribute, target),
            __dir__=functools.partial(dir, target),
            __version__=_VERSION,
        )

    def find_distributions(self, context: Any = None) -> Iterator[_Distribution]:
        if getattr(context, "name", None) in (None, "vllm"):
            yield _Distribution()
