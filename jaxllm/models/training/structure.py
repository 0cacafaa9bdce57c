"""Compares two models in everything but their weights."""

from collections.abc import Iterator
from typing import Any

from jaxllm._utils.flax import nnx
from jaxllm.models.layers.common import Constant


def first_difference(model: nnx.Module, expected: nnx.Module) -> str | None:
    """Returns the path of the first module, weight or setting in which two models differ.

    The weights' values are not compared. None means that there is no difference.
    """
    ours, theirs = dict(_entries("", expected)), dict(_entries("", model))
    for path in (*ours, *theirs):
        if path not in ours or path not in theirs or not _same(ours[path], theirs[path]):
            return path.lstrip(".") or "its class"
    return None


def _entries(path: str, node: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(node, nnx.Variable):
        yield path, nnx.Variable
    elif isinstance(node, nnx.Module):
        yield path, type(node)
        for name, value in () if isinstance(node, Constant) else vars(node).items():
            # A trainer's model need not have the scales of the engine's KV cache.
            is_compared = not name.startswith("_") and name != "kv_scales"
            if is_compared and value is not getattr(type(node), name, node):
                yield from _entries(f"{path}.{name}", value)
    else:
        yield path, node


def _same(first: Any, second: Any) -> bool:
    """Returns whether two settings are equal. Functions are compared by their code.

    Each engine of a registered family may have made its own copy of a function.
    """
    if code := getattr(first, "__code__", None):
        return code is getattr(second, "__code__", None)
    return first is second or (first == second) is True
