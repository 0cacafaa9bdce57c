"""Converts conversations, from lists or from columns of tables, into one checked form."""

import json
import logging
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxllm._utils.columns import (
    check_not_table,
    is_from_arrow,
    is_many,
    is_null,
    plain,
    rows_of,
    scalar,
)
from jaxllm.errors import VLLMValidationError, shown, unsupported

logger = logging.getLogger(__name__)

Turn = dict[str, Any]  # A message whose content is a list of texts, with no null among its values.
_MEDIA_KEYS = "images", "audio"
# The keys that may hold the picture, by a part's type: vLLM's, OpenAI's and transformers'.
_PICTURE_KEYS = {
    **{name: (name,) for name in ("image_url", "image_pil", "image_embeds")},
    **{"input_image": ("image_url",), "image": ("image", "url", "path")},
}
_NOT_NULL = "string", "integer", "number", "boolean", "array", "object"


class Thought(str):
    """Marks a text of a message's content as thinking."""


class PicturePart(str):
    """Stands among the texts of a message's content for a picture, which is its `source`."""

    source: Any

    @classmethod
    def of(cls, source: Any) -> "PicturePart":
        part = cls("\N{OBJECT REPLACEMENT CHARACTER}")
        part.source = source
        return part


def pictures_of(turns: list[Turn]) -> list[Any]:
    return [part.source for t in turns for part in t["content"] if isinstance(part, PicturePart)]


class _TableRow(list[Any]):
    """Marks a conversation that came out of a table."""


def conversations_of(messages: Any) -> list[Any]:
    """Returns a list of conversations, whether `messages` is one conversation or many."""
    check_not_table("messages", messages)
    if not is_many(scalar(messages)):
        raise TypeError("messages must be a list of messages, or a list of such lists.")
    rows = rows_of("messages", scalar(messages))
    if rows and isinstance(scalar(rows[0]), Mapping):
        return [_TableRow(rows) if _is_from_table(messages) else rows]
    if is_from_arrow(messages):
        return [_TableRow(row) if is_many(row) else row for row in rows]
    return rows


def turns_of(conversation: Any, schemas: Callable[[], Mapping[str, Any]]) -> list[Turn]:
    """Checks a conversation, and returns its messages as turns. `schemas` gives the tools'."""
    if not (isinstance(messages := plain(conversation), list) and messages):
        raise TypeError("A conversation is a non-empty list of messages.")
    if _is_from_table(conversation):
        for message in messages:
            calls = message.get("tool_calls") if isinstance(message, dict) else None
            for call in calls if isinstance(calls, list) else ():
                if isinstance(call, dict) and isinstance(function := call.get("function"), dict):
                    schema = schemas().get(function.get("name", ""))
                    function["arguments"] = _as_meant(function.get("arguments"), schema)
        messages = [_keeping_content(message) for message in messages]
    cut: list[str] = []
    turns = [_turn(message, cut) for message in messages]
    if cut:  # Refusing would end a conversation for good, for one reply that was cut.
        warning = "Earlier calls whose arguments are not JSON show none: %d, the first of %s."
        logger.warning(warning, len(cut), shown(cut[0], 80))
    return turns


def _is_from_table(value: Any) -> bool:
    # pandas holds each of Arrow's lists as an array.
    return isinstance(value, np.ndarray | _TableRow) or is_from_arrow(value)


def _keeping_content(message: Any) -> Any:
    """Drops the nulls that Arrow pads dicts with. A null `content` has a meaning of its own."""
    kept = plain(message, drop_nulls=True)
    return {"content": None, **kept} if isinstance(kept, dict) and "content" in message else kept


def _as_meant(value: Any, schema: Any, key: str = "") -> Any:
    """Undoes what a table did to a call's arguments, as far as the tool's schema tells.

    A table gives each dict the keys of all rows, and may store integers as floats.
    """
    schema = schema if isinstance(schema, Mapping) else {}
    if isinstance(value, list):
        return [_as_meant(item, schema.get("items"), key) for item in value]
    if isinstance(value, dict):
        listed, found = schema.get("properties"), {}
        for name, each in value.items():
            own = listed.get(name) if listed is not None else None
            own = {} if isinstance(own, bool) else own
            if not is_null(each):
                found[name] = _as_meant(each, own, name)
            elif listed is None or (own is not None and own.get("type") not in _NOT_NULL):
                raise _ambiguous(name, "null, or a gap in the table")
        return found
    if isinstance(value, float) and value.is_integer() and schema.get("type") != "number":
        if schema.get("type") != "integer":
            raise _ambiguous(key, f"{value}, or an integer that the table stores as a float")
        return int(value)
    return value


def _ambiguous(key: str, readings: str) -> VLLMValidationError:
    return VLLMValidationError(
        f"The tool argument {shown(key)} may be {readings}. Store arguments as JSON text, or pass "
        "tools whose schemas tell.",
        parameter="messages",
    )


def tools_of(tools: Any) -> Any:
    """Returns the tools as plain lists and dicts, or None if there are none.

    An empty list becomes None, because some templates would announce it.
    """
    return plain(tools, drop_nulls=_is_from_table(tools)) or None


def openai_call(call: dict[str, Any]) -> dict[str, Any]:
    """Returns a tool call with its arguments as JSON text."""
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


def _turn(message: Any, cut: list[str]) -> Turn:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise TypeError(f"A message is a dict with a 'role' and a 'content', not {shown(message)}.")
    turn = _without_nulls(message)
    for key in filter(turn.get, _MEDIA_KEYS):
        raise unsupported("content type", key, "Give texts and pictures as parts of 'content'.")
    if function := turn.pop("function_call", None):  # This is OpenAI's older form of a call.
        turn["tool_calls"] = turn.get("tool_calls") or [{"type": "function", "function": function}]
    if isinstance(turn.get("refusal"), str) and not turn.get("content"):
        turn["content"] = turn.pop("refusal")
    if calls := turn.pop("tool_calls", None):
        turn["tool_calls"] = [_tool_call(call, cut) for call in calls]
    elif "content" not in turn and not (turn["role"] == "assistant" and "content" in message):
        # A reply's content is null if its thinking took all the tokens.
        raise TypeError(f"The {turn['role']:.40} message has no 'content'.")
    content = turn.get("content", "")
    texts = list(map(_text, content if isinstance(content, list) else [content]))
    if turn["role"] == "assistant" and (thoughts := [t for t in texts if isinstance(t, Thought)]):
        turn["reasoning"] = "\n".join(filter(None, [turn.get("reasoning"), *thoughts]))
        texts = [text for text in texts if not isinstance(text, Thought)] or [""]
    return turn | {"content": texts}


def _without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if not is_null(value)}


def _text(part: Any) -> str:
    """Returns the text or the picture of one part of a message's content."""
    kind = part.get("type") if isinstance(part, Mapping) else "text"
    kind = kind or next((name for name in _PICTURE_KEYS if name in part), None)
    if isinstance(kind, str) and kind in _PICTURE_KEYS:
        return PicturePart.of(_picture(kind, part))
    if kind not in ("text", "refusal", "thinking"):
        raise unsupported("content type", kind, "Only text and pictures are.")
    part = part.get(kind) if isinstance(part, Mapping) else part
    if not isinstance(part, str):
        raise TypeError(f"A message's content is a string or a list of parts, not {shown(part)}.")
    return Thought(part) if kind == "thinking" else part


def _picture(kind: str, part: Mapping[str, Any]) -> Any:
    """Returns what a part has for its picture, in a form that `multi_modal_data` takes."""
    given = next((part[key] for key in _PICTURE_KEYS[kind] if not is_null(part.get(key))), None)
    if isinstance(given, Mapping) and kind != "image_embeds":
        given = given.get("url", given)
    if given is None:
        raise TypeError(f"A part of the type {kind!r} needs its {_PICTURE_KEYS[kind][0]!r}.")
    return {kind: given} if kind == "image_embeds" and not isinstance(given, Mapping) else given


def _tool_call(call: Any, cut: list[str]) -> dict[str, Any]:
    """Checks a tool call, and returns it with its arguments parsed.

    OpenAI's format holds the arguments as JSON text, but templates expect them parsed. If they
    cannot be, the call has none and its name is added to `cut`.
    """
    given = call.get("function", call) if isinstance(call, Mapping) else None
    if not (isinstance(given, Mapping) and isinstance(given.get("name"), str)):
        raise TypeError(f"A tool call is a dict whose 'function' has a 'name', not {shown(call)}.")
    arguments = (function := _without_nulls(given)).get("arguments")
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments.strip() or "null")
        except ValueError:
            cut.append(function["name"])
            arguments = None
    function["arguments"] = arguments or {}
    return _without_nulls(call) | {"function": function} if "function" in call else function
