"""Divides a reply into its reasoning, its content and its tool calls, whole or as it is made."""

import contextlib
import hashlib
import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jaxllm.entrypoints.replies.templates import Template, without_calls
from jaxllm.outputs import CompletionOutput

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


class Reply(NamedTuple):
    """Holds what a piece of a reply adds. Calls and errors come only with the last piece."""

    reasoning: str
    content: str
    tool_calls: list[dict[str, Any]]
    error: str | None = None


class Reading(NamedTuple):
    """Says how the replies to one prompt are parsed."""

    parser: Callable[[Template], Any]  # It starts transformers' parser at the end of the prompt.
    template: Template | None  # None if all the text is content.
    schemas: Mapping[str, Any]  # Each tool's, by its name.
    untyped: bool  # Whether the format writes every argument as a string.
    closer: str  # Whole calls end with this.
    trigger: str  # The pattern with which calls begin, if there are tools.
    prompt: str


class ReplyReader:
    """Reads one sample. The pieces that it returns add up to the same, however the text is cut.

    White space around the reasoning and before a call is dropped, so it waits to see what follows.
    """

    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self._parser = reading.template and reading.parser(reading.template)
        self._text, self._length, self._markers = "", 0, 0  # The latter two count what was read.
        self._parts = {"reasoning": "", "content": ""}
        self._sent = dict.fromkeys(self._parts, 0)
        self._thinks = any(map(_is_thought, getattr(self._parser, "initial_events", ())))
        self._calls: list[Any] | None = None  # A list from the moment when a call begins.
        self._error: str | None = None

    def read(self, sample: CompletionOutput) -> Reply:
        """Takes a whole sample, or its next delta."""
        if not self._parser:
            return Reply("", sample.text, [])
        self._text += (text := self._with_markers(sample))
        last, calls = sample.finished(), []
        try:
            if not self._error:
                self._take(self._parser.feed(text))
                self._take(self._parser.finalize()[1] if last else [])
                calls = self._checked_calls(sample) if last else []
        except (ValueError, KeyError, RecursionError) as error:
            cause = str(error).rpartition("\nError: ")[2]
            self._error = f"A tool call could not be parsed: {cause:.300}"
        if last and self._error:
            self._read_calls_as_text()
            if sample.finish_reason != "stop":
                self._error += " The reply was cut off, so raise max_tokens."
        elif last and not calls and self._has_only_thought_of_calling():
            self._error = "The reply has no answer, and a tool call stands inside its reasoning."
        return self._unsent(calls, last)

    def _has_only_thought_of_calling(self) -> bool:
        trigger, parts = self._reading.trigger, self._parts
        return bool(
            trigger and not parts["content"].strip() and re.search(trigger, parts["reasoning"])
        )

    def _with_markers(self, sample: CompletionOutput) -> str:
        """Returns the sample's text, with the special tokens that it skipped put back."""
        pieces, done = list[str](), 0
        for offset, marker in sample._markers[self._markers :]:
            if (at := offset - self._length) > len(sample.text):
                break
            pieces += sample.text[done:at], marker
            done, self._markers = at, self._markers + 1
        self._length += len(sample.text)
        return "".join(pieces) + sample.text[done:]

    def _take(self, events: list[dict[str, Any]]) -> None:
        for event in events:
            self._thinks |= _is_thought(event)
            if event["field"] == "tool_calls":
                self._calls = self._calls or []
                value = event.get("value", [])
                self._calls += value if isinstance(value, list) else [value]
            elif event["type"] == "region_chunk":
                self._parts["reasoning" if _is_thought(event) else "content"] += event["text"]

    def _read_calls_as_text(self) -> None:
        """Reads the reply again, with all that is not reasoning as content."""
        assert self._reading.template
        self._parts, self._calls = dict.fromkeys(self._parts, ""), None
        try:
            parser = self._reading.parser(without_calls(self._reading.template))
            self._take(parser.feed(self._text) + parser.finalize()[1])
        except (ValueError, KeyError):  # A checkpoint's own template may ask for more.
            self._parts["content"] = self._text
        if not self._parts[
            "content"
        ].strip():  # Such a template may also drop what it cannot place.
            self._parts["content"] = self._text

    def _unsent(self, calls: list[dict[str, Any]], last: bool) -> Reply:
        content = self._parts["content"].lstrip("\n") if self._thinks else self._parts["content"]
        if not last and (self._calls is not None or self._error):
            content = ""  # What follows a call waits, as the call may yet turn out to be text.
        elif calls or not last:
            content = content.rstrip()
        new = []
        for name, whole in ("reasoning", self._parts["reasoning"].strip()), ("content", content):
            new.append(whole[self._sent[name] :])
            self._sent[name] += len(new[-1])
        return Reply(new[0], new[1], calls, self._error if last else None)

    def _checked_calls(self, sample: CompletionOutput) -> list[dict[str, Any]]:
        reading, calls = self._reading, []
        if self._calls is None:
            return []
        if not (self._calls and self._text.rstrip().endswith(self._closer(sample))):
            raise ValueError("it is incomplete.")
        for number, call in enumerate(self._calls):
            function = call.get("function", call) if isinstance(call, dict) else call
            name = function.get("name") if isinstance(function, dict) else None
            if not (isinstance(name, str) and name in reading.schemas):
                raise ValueError(f"it names {name!r}, and the tools are {[*reading.schemas]}.")
            if not isinstance(
                arguments := function.get("arguments", function.get("parameters", {})), dict
            ):
                raise ValueError(f"the arguments of {name!r} are not an object.")
            if reading.untyped:
                arguments = {k: _typed(k, v, reading.schemas[name]) for k, v in arguments.items()}
            # Mistral's templates want ids of nine characters. The same reply gets the same ids.
            source = repr((reading.prompt, sample.index, number, self._text)).encode()
            identifier = hashlib.blake2b(source).hexdigest()[:9]
            function = {"name": name, "arguments": arguments}
            calls.append({"id": identifier, "type": "function", "function": function})
        return calls

    def _closer(self, sample: CompletionOutput) -> str:
        """Returns what the text must end with. A model that stops by itself may say more."""
        ended = sample.finish_reason == "stop" and not isinstance(sample.stop_reason, str)
        return "" if ended or sample.stop_reason == self._reading.closer else self._reading.closer


def _is_thought(event: Mapping[str, Any]) -> bool:
    return event["field"] in ("reasoning_content", "reasoning", "thinking")


def _typed(key: str, text: str, schema: Any) -> Any:
    """Reads an argument as JSON if the tool's schema allows that value, and else as a string."""
    import jsonschema
    import referencing

    # A schema that nothing has checked may make the validator raise anything.
    with contextlib.suppress(Exception):
        if not isinstance(value := json.loads(_PYTHON_WORDS.get(text, text)), str):
            json.dumps(value, allow_nan=False)
            kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
            errors = kind(schema, registry=referencing.Registry()).iter_errors({key: value})
            if not any(map(_is_about_a_value, errors)):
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
