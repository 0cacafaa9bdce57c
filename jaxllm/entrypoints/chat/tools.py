"""Checks a conversation's `tools` and `tool_choice`."""

import json
import re
from collections.abc import Mapping
from typing import Any

from jaxllm._utils.checks import check_switch
from jaxllm.entrypoints.chat.messages import tools_of
from jaxllm.errors import invalid
from jaxllm.structured.replies.reply_formats import NAME_PATTERN, Calls

_MODES = "auto", "none", "required"


def functions_of(tools: Any) -> list[Any]:
    """Returns each tool's name, description and parameters, whichever way it was given."""
    from transformers.utils import get_json_schema

    listed = tools_of(tools) or []
    if not isinstance(listed, list):
        raise invalid("tools", tools, "be a list")
    described = (get_json_schema(tool) if callable(tool) else tool for tool in listed)
    return [each.get("function", each) if isinstance(each, Mapping) else each for each in described]


def schemas_of(functions: list[Any]) -> dict[str, Any]:
    """Maps the name of each tool that has one to the schema of its arguments."""
    named = (f for f in functions if isinstance(f, Mapping) and isinstance(f.get("name"), str))
    return {f["name"]: f.get("parameters") or {"properties": {}} for f in named}


def allowed_calls(functions: list[Any], choice: Any, parallel: Any, format: str) -> Calls | None:
    """Returns what `tool_choice` and `parallel_tool_calls` hold a reply to, if anything."""
    check_switch("parallel_tool_calls", parallel)
    choice = "auto" if choice is None and not parallel else choice
    if choice is None or (choice in ("auto", "none") and not functions):
        return None
    schemas = _checked(functions)
    match choice:
        case str() if choice in _MODES:
            mode, names = choice, [] if choice == "none" else list(schemas)
        case str(name) | {"type": "function", "function": {"name": str(name)}} if name in schemas:
            mode, names, parallel = "required", [name], False
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(some)},
        } if schemas_of(functions_of(some)).keys() <= schemas.keys():
            names = list(schemas_of(functions_of(some)))
        case _:
            raise invalid("tool_choice", choice, f"be one of {_MODES}, or name one of {[*schemas]}")
    if mode == "required" and not names:
        raise invalid("tools", functions, "hold a tool for tool_choice='required'")
    try:
        tools = json.dumps({name: schemas[name] for name in names}, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise invalid("tools", functions, f"have parameters that are JSON ({error})") from None
    lenient = frozenset(f["name"] for f in functions if mode == "auto" and not f.get("strict"))
    return Calls(format, tools, mode == "required", bool(parallel), lenient)


def _checked(functions: list[Any]) -> dict[str, Any]:
    """Returns `schemas_of`, once each tool is known to take an object under a name of its own."""
    if len(schemas := schemas_of(functions)) < len(functions):
        raise invalid("tools", functions, "hold functions, each with a name of its own")
    for name, schema in schemas.items():
        if not re.fullmatch(NAME_PATTERN, name):
            raise invalid("tools", name, "have names of letters, digits, '_', '.' and '-'")
        if not isinstance(schema, Mapping) or schema.get("type", "object") != "object":
            raise invalid("tools", schema, f"give {name!r} parameters of the type 'object'")
        # A tool that lists no parameters has none. Further in, such an object may hold anything.
        closed = {"additionalProperties": False} if schema.get("properties") == {} else {}
        schemas[name] = {"type": "object", **closed, **schema}
    return schemas
