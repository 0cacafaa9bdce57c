"""Compares the arguments of a tool call with the tool's schema."""

import contextlib
import json
from typing import Any

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


def _errors(value: Any, schema: Any) -> Any:
    import jsonschema
    import referencing

    kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    return kind(schema, registry=referencing.Registry()).iter_errors(value)


def are_valid(arguments: dict[str, Any], schema: Any) -> bool:
    # A schema that nothing has checked may make the validator raise anything.
    with contextlib.suppress(Exception):
        return not any(_errors(arguments, schema))
    return False


def typed(key: str, text: str, schema: Any) -> Any:
    """Reads an argument as JSON if the tool's schema allows that value, and else as a string."""
    with contextlib.suppress(Exception):
        if not isinstance(value := json.loads(_PYTHON_WORDS.get(text, text)), str):
            json.dumps(value, allow_nan=False)
            if not any(map(_is_about_a_value, _errors({key: value}, schema))):
                return value
    return text


def _is_about_a_value(error: Any) -> bool:
    """Tells a fault in an argument from one in the object around it, such as a missing key."""
    return bool(error.absolute_path) or (
        bool(error.context) and all(map(_is_about_a_value, _worst_of_each_branch(error)))
    )


def _worst_of_each_branch(error: Any) -> list[Any]:
    branches: dict[Any, Any] = {}
    for each in error.context:
        if each.schema_path[0] not in branches or _is_about_a_value(each):
            branches[each.schema_path[0]] = each
    return list(branches.values())
