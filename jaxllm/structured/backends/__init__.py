"""Selects the library that computes which tokens a grammar allows, and imports it on first use."""

import importlib
import importlib.util

from jaxllm.structured.backends.base import Backend
from jaxllm.structured.refusal import Refusal
from jaxllm.structured.vocabulary import Vocabulary

_MODULES = {"llguidance": "llguidance", "xgrammar": "xgrammar", "outlines": "outlines_core"}


def choose(name: str, kind: str, *, recursive: bool) -> str:
    """Resolves "auto" to a backend's name, or refuses a backend that cannot take the constraint.

    `kind` is a field of `StructuredOutputsParams`, or "Lark grammar".
    """
    if kind in ("Lark grammar", "structural_tag"):
        able, what = ["llguidance"], f"no {kind}"
    else:
        able = [backend for backend in _MODULES if not (recursive and backend == "outlines")]
        what = "nothing recursive, such as free additional properties or a value of any type"
    if name == "auto":
        return next((b for b in able if importlib.util.find_spec(_MODULES[b])), able[0])
    if name not in able:
        raise Refusal(f"The {name} backend takes {what}. Use backend 'auto'.")
    return name


def load(name: str, vocabulary: Vocabulary) -> Backend:
    try:
        module = importlib.import_module(f"{__name__}.{name}")
    except ModuleNotFoundError as error:
        package = _MODULES[name].replace("_", "-")
        raise Refusal(f"The {name} backend needs `pip install {package}` ({error}).") from None
    backend: Backend = module.BACKEND(vocabulary)
    return backend
