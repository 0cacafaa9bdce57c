"""Converts conversations, from lists or from columns of tables, into one checked form."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxllm._columns import check_not_table, is_from_arrow, is_many, is_null, plain, rows_of, scalar
from jaxllm.errors import unsupported

Turn = dict[str, Any]  # A message whose content is a list of texts, with no null among its values.


def conversations_of(messages: Any) -> list[Any]:
    """Returns a list of conversations, whether `messages` is one conversation or many."""
    check_not_table("messages", messages)
    if not is_many(scalar(messages)):
        raise TypeError("messages must be a list of messages, or a list of such lists.")
    rows = rows_of("messages", scalar(messages))
    if is_from_arrow(messages):
        rows = plain(rows, drop_nulls=True)
    if rows and isinstance(scalar(rows[0]), Mapping):
        return [messages if isinstance(messages, np.ndarray) else rows]
    return rows


def turns_of(conversation: Any) -> list[Turn]:
    """Checks a conversation, and returns its messages as turns."""
    if not (isinstance(messages := _unpadded(conversation), list) and messages):
        raise TypeError("A conversation is a non-empty list of messages.")
    return list(map(_turn, messages))


def tools_of(tools: Any) -> Any:
    """Returns the tools as plain lists and dicts, or None if there are none.

    An empty list becomes None, because some templates would announce it.
    """
    return _unpadded(tools) or None


def openai_call(call: dict[str, Any]) -> dict[str, Any]:
    """Returns a tool call with its arguments as JSON text."""
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


def _unpadded(value: Any) -> Any:
    """Copies a container as lists and dicts, without the nulls that Arrow pads dicts with."""
    # pandas holds each of Arrow's lists as an array.
    return plain(value, drop_nulls=isinstance(value, np.ndarray) or is_from_arrow(value))


def _turn(message: Any) -> Turn:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise TypeError(f"A message is a dict with a 'role' and a 'content', not {message!r}.")
    turn = _without_nulls(message)
    if calls := turn.pop("tool_calls", None):
        turn["tool_calls"] = list(map(_tool_call, calls))
    elif "content" not in turn and not (turn["role"] == "assistant" and "content" in message):
        # A reply's content is null if its thinking took all the tokens.
        raise TypeError(f"The {turn['role']} message has no 'content'.")
    content = turn.get("content", "")
    return turn | {"content": list(map(_text, content if isinstance(content, list) else [content]))}


def _without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if not is_null(value)}


def _text(part: Any) -> str:
    """Returns the text of one part of a message's content, and refuses other kinds of part."""
    if isinstance(part, Mapping):
        if part.get("type") != "text":
            raise unsupported("content type", part.get("type"), "Only text is.")
        part = part.get("text")
    if not isinstance(part, str):
        raise TypeError(f"A message's content is a string or a list of text parts, not {part!r}.")
    return part


def _tool_call(call: Any) -> dict[str, Any]:
    """Checks a tool call, and returns it with its arguments parsed.

    OpenAI's format holds the arguments as JSON text, but templates expect them parsed.
    """
    if not isinstance(call, Mapping) or not isinstance(call.get("function", {}), Mapping):
        raise TypeError(f"A tool call is a dict whose 'function' is a dict, not {call!r}.")
    if "function" not in (call := _without_nulls(call)):
        return call
    function = {"arguments": {}, **_without_nulls(call["function"])}
    if isinstance(text := function["arguments"], str):
        try:
            parsed = json.loads(text.strip() or "null")
            function["arguments"] = {} if parsed is None else parsed
        except ValueError as error:
            raise ValueError(
                f"The arguments of the tool call {function.get('name')!r} are not JSON ({error}): "
                f"{text!r:.100}. Mend them, or leave the call out."
            ) from None
    return call | {"function": dict.fromkeys(_without_nulls(call["function"])) | function}
