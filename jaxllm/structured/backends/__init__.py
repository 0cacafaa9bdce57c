"""The libraries that work out which tokens a grammar allows. Each is imported on first use."""

import importlib
import importlib.util

from jaxllm.structured.backends.base import Backend
from jaxllm.structured.refusal import Refusal
from jaxllm.structured.vocabulary import Vocabulary


def choose(name: str, kind: str, nested_grammar: bool) -> str:
    if name == "auto":
        # llguidance is quick on lexemes, and a recursive GBNF grammar has none.
        suits_xgrammar = nested_grammar and importlib.util.find_spec("xgrammar")
        return "xgrammar" if suits_xgrammar else "llguidance"
    if kind == "structural_tag" and name != "llguidance":
        raise Refusal(f"The {name} backend takes no structural tag. Use backend 'auto'.")
    return name


def load(name: str, vocabulary: Vocabulary) -> Backend:
    try:
        module = importlib.import_module(f"{__name__}.{name}")
    except ModuleNotFoundError as error:
        package = "outlines-core" if name == "outlines" else name
        raise Refusal(f"The {name} backend needs `pip install {package}` ({error}).") from None
    backend: Backend = module.BACKEND(vocabulary)
    return backend
