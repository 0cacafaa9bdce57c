"""Describes the public interface of whichever jaxllm is imported, the first release or today's."""

import argparse
import ast
import importlib
import inspect
import runpy
import sys
import textwrap
import types
from unittest import mock

import pytest

from jaxllm import cli

_PROTOCOLS = {"__call__", "__enter__", "__exit__", "__getitem__", "__iter__", "__len__"}


def load(module):
    """Imports a module. The one that needs Ray gets a stand-in, as `make test` has no Ray."""
    if module != "jaxllm.ray_data":
        return importlib.import_module(module)
    with pytest.MonkeyPatch.context() as patch:
        for name in "ray", "ray.data", "ray.data.expressions":
            patch.setitem(sys.modules, name, mock.MagicMock())
        return types.SimpleNamespace(**runpy.run_module(module))


def members(cls):
    """Returns the public attributes that jaxllm gives a class or its instances."""
    names = set(getattr(cls, "__dataclass_fields__", ()))
    for base in filter(is_ours, cls.__mro__):
        names |= {*vars(base), *inspect.get_annotations(base)}
        for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(base)))):
            match node:
                case ast.Attribute(ast.Name("self"), name, ast.Store()):
                    names.add(name)
    return {name for name in names if name[0] != "_" or name in _PROTOCOLS}


def is_ours(value):
    return str(getattr(value, "__module__", "")).startswith("jaxllm")


def signature(value):
    """Returns the signature that callers see, or None if jaxllm does not define one."""
    if inspect.isclass(value):  # Flax's metaclass hides the parameters of `__init__`.
        if inspect.isfunction(value.__init__) and is_ours(value.__init__):
            return inspect.signature(value.__init__.__get__(value))
        return inspect.signature(value) if hasattr(value, "_fields") else None
    return inspect.signature(value) if inspect.isroutine(value) and is_ours(value) else None


def flags():
    """Yields (command, usage) for each command's operands, and for each form of each flag."""
    parser = cli._parser()
    [commands] = (a for a in parser._actions if isinstance(a, argparse._SubParsersAction))
    for command, each in {"jaxllm": parser, **commands.choices}.items():
        if each is not parser:
            yield command, " ".join(a.metavar for a in each._actions if not a.option_strings)
        for action in each._actions:
            values = [""] if action.nargs == 0 else action.choices or ["VALUE"]
            for flag in action.option_strings:
                yield from ((command, f"{flag} {value}".strip()) for value in values)
