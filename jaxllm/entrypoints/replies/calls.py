"""Reads tool calls out of a reply's text, in any of the ways in which a family writes them."""

import json
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import regex

from jaxllm.errors import shown
from jaxllm.structured.replies.reply_formats import GEMMA_KEY, GEMMA_QUOTE, NAME_PATTERN, CallFormat

_XML_ARGUMENT = regex.compile(
    r"\s*<parameter=([^>\n]*)>\n?(.*?)(?:\n?</parameter>|(?=\n<parameter=|\n</function>))",
    regex.DOTALL,
)
_XML_END = regex.compile(r"\s*</function>")
_GEMMA_PART = regex.compile(
    rf"{regex.escape(GEMMA_QUOTE)}(?P<string>.*?){regex.escape(GEMMA_QUOTE)}"
    rf"|(?<=[{{,]\s*)(?P<key>{GEMMA_KEY})(?=\s*:)|(?P<other>\"(?:[^\"\\]|\\.)*\"|.)",
    regex.DOTALL,
)
_INCOMPLETE = "it is incomplete."


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


class Calls(NamedTuple):
    """Holds the whole calls of a text, up to the first that cannot be read."""

    calls: list[Call]
    rest: str  # The text that is not part of those calls.
    problem: str | None


def read_calls(
    text: str, format: CallFormat, check: Callable[[Any, Any], Call], *, may_grow: bool = False
) -> Calls:
    """Reads a text that begins with a call. `check` takes a name and arguments, and may raise.

    With `may_grow`, a call counts only if no further text could spoil it.
    """
    syntax, calls, rest, at = format.syntax, list[Call](), "", 0
    lead = regex.compile(syntax.lead.replace("NAME", f"(?P<name>{NAME_PATTERN})"))
    head = lead.match(text)
    while True:
        try:
            if head is None:
                raise ValueError("it does not begin as a call does.")
            body, end = _BODIES[format.notation](text, head.end())
            # A call that lacks only its closing marker is whole.
            if not (tail := regex.compile(syntax.trail).match(text, end, partial=True)):
                raise ValueError(f"{shown(text[end:], 40)} follows its arguments.")
            if may_grow and (tail.partial or not text[end:].strip()):
                raise ValueError(_INCOMPLETE)
            calls.append(check(*_name_and_arguments(head.groupdict().get("name"), body)))
        except (ValueError, RecursionError) as error:
            return Calls(calls, rest + text[at:], str(error))
        at = tail.end()
        if not (head := regex.compile(syntax.again).match(text, at)):
            if format.is_bare or not (opening := format.opening().search(text, at)):
                return Calls(calls, rest + text[at:], None)
            rest, at = rest + text[at : opening.start()], opening.start()
            head = lead.match(text, at)


def _name_and_arguments(name: str | None, body: Any) -> tuple[Any, Any]:
    """Takes both from a JSON object, unless the name stood before it."""
    if name is not None or not isinstance(body, dict):
        return name, body
    others = body.keys() - {"name", "id", "type"}
    if others and others.isdisjoint(("arguments", "parameters")):
        raise ValueError(f"it has {shown(min(others))} in place of 'arguments'.")
    arguments = body.get("arguments", body.get("parameters", {}))
    return body.get("name"), _JSON.decode(arguments) if isinstance(arguments, str) else arguments


def _distinct(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) != value:
            raise ValueError(f"it has two values for {shown(key)}.")
    return found


def _no_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON.")


# Models write real line breaks in strings, which strict JSON forbids.
_JSON = json.JSONDecoder(object_pairs_hook=_distinct, parse_constant=_no_constant, strict=False)


def _json_body(text: str, at: int) -> tuple[Any, int]:
    try:
        return _JSON.raw_decode(text, len(text) - len(text[at:].lstrip()))
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON ({error.msg.removesuffix(' at')}).") from None


def _xml_body(text: str, at: int) -> tuple[Any, int]:
    """Reads Qwen's `<parameter=key>` tags. Every value is a string."""
    pairs = []
    while argument := _XML_ARGUMENT.match(text, at):
        pairs.append((argument[1], argument[2]))
        at = argument.end()
    if not (end := _XML_END.match(text, at)):
        raise ValueError(_INCOMPLETE)
    return _distinct(pairs), end.end()


def _gemma_body(text: str, at: int) -> tuple[Any, int]:
    """Reads Gemma 4's notation, by writing its strings and bare keys as JSON does."""
    pieces, depth = [], 0
    for part in _GEMMA_PART.finditer(text, at):
        other = part["other"]
        pieces.append(other or json.dumps(part["key"] or part["string"]))
        depth += (other == "{") - (other == "}")
        if other == "}" and not depth:
            return _json_body("".join(pieces), 0)[0], part.end()
    raise ValueError(_INCOMPLETE)


_BODIES = {"json": _json_body, "xml": _xml_body, "gemma": _gemma_body}
