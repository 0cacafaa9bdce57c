"""Divides a reply into its reasoning, its content and its tool calls, whole or as it is made."""

import hashlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jaxllm.entrypoints.replies.arguments import are_valid, typed
from jaxllm.entrypoints.replies.calls import Call, Calls, read_calls
from jaxllm.entrypoints.replies.templates import Template, without_calls
from jaxllm.errors import shown
from jaxllm.outputs import CompletionOutput
from jaxllm.structured.replies.reply_formats import CallFormat

# Past this many characters, a stream's calls are read again only once they have grown by a
# sixteenth. Otherwise a long argument would take quadratic time.
_SHORT_CALLS = 256


class Reply(NamedTuple):
    """Holds what a piece of a reply adds. A call comes whole, and an error only at the end."""

    reasoning: str
    content: str
    tool_calls: list[dict[str, Any]]
    error: str | None = None

    @classmethod
    def of(cls, sample: CompletionOutput) -> "Reply":
        """Returns the parts of a finished sample. If it was not parsed, all its text is content."""
        if sample.content is None:
            return cls("", sample.text, [])
        parts = sample.reasoning or "", sample.content, sample.tool_calls or []
        return cls(*parts, sample.parse_error)


class Reading(NamedTuple):
    """Says how the replies to one prompt are parsed."""

    parser: Callable[[Template], Any]  # It starts transformers' parser at the end of the prompt.
    template: Template | None  # None if all the text is content.
    schemas: Mapping[str, Any]  # Each tool's, by its name.
    format: CallFormat | None  # None if there are no tools, or if the template reads the calls.
    held: bool  # Whether calls must suit their schemas.
    exact: bool  # Whether the answer is constrained, so that its white space may matter.
    closers: Mapping[int, str]  # The stop tokens that a checkpoint's own template looks for.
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
        self._problem: str | None = None
        self._calls_start: int | None = None  # Where they begin in the text.
        self._calls_due, self._calls_sent = 0, 0  # The former is a length of the text.

    def read(self, sample: CompletionOutput) -> Reply:
        """Takes a whole sample, or its next delta."""
        if not self._parser:
            return Reply("", sample.text, [], sample.parse_error)
        last, text = sample.finished(), self._with_markers(sample)
        has_ended = sample.finish_reason == "stop" and not isinstance(sample.stop_reason, str)
        closers = self._reading.closers
        closer = closers.get(sample.token_ids[-1], "") if has_ended and closers else ""
        self._text += (text := text if text.endswith(closer) else text + closer)
        try:
            if not self._problem:
                self._take(self._parser.feed(text))
                self._take(self._parser.finalize()[1] if last else [], is_cut=not has_ended)
        except (ValueError, KeyError, RecursionError) as error:
            self._problem = str(error).rpartition("\nError: ")[2]
        if not last:
            return self._unsent(self._settled_calls(), sample.index, None, last=False)
        calls = self._last_calls(has_ended)
        self._parts["content"] = self._parts["content"].removesuffix(closer)
        failure = None
        if self._problem:
            failure = f"A tool call could not be parsed: {self._problem:.300}"
            if sample.finish_reason == "length":
                failure += " The reply was cut off, so raise max_tokens."
        elif not calls and self._call_in_reasoning() is not None:
            failure = "The reply has no answer, and a tool call stands inside its reasoning."
        return self._unsent(calls, sample.index, failure or sample.parse_error, last=True)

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

    def _take(self, events: list[dict[str, Any]], *, is_cut: bool = False) -> None:
        for event in events:
            self._thinks |= _is_thought(event)
            if event["field"] == "tool_calls":
                self._calls = self._calls or []
                value = event.get("value", [])
                if value and is_cut and not self._reading.format:
                    raise ValueError("it is incomplete.")  # The template would take a part of it.
                self._calls += value if isinstance(value, list) else [value]
            elif event["type"] == "region_chunk":
                self._parts["reasoning" if _is_thought(event) else "content"] += event["text"]

    def _settled_calls(self) -> list[Call]:
        """Returns calls that the finished reply will have too, whatever the model writes next."""
        format, template, text = self._reading.format, self._reading.template, self._text
        if self._calls is None or not (format and template) or len(text) < self._calls_due:
            return []
        if self._calls_start is None:  # A parser tells where they begin only when it ends.
            parser = self._reading.parser(template)
            parser.feed(text)
            part = parser.finalize()[0]["tool_calls"]
            self._calls_start = len(text) - len(part["opening"] + part["rest"])
        self._calls_due = len(text) + (len(text) - self._calls_start - _SHORT_CALLS) // 16
        return read_calls(text[self._calls_start :], format, self._checked, may_grow=True).calls

    def _last_calls(self, has_ended: bool) -> list[Call]:
        """Returns a finished reply's whole calls, and adds what else stood there to the content."""
        if (format := self._reading.format) is None:
            return self._calls_by_template()
        if self._calls is None:
            return self._calls_that_end_the_reasoning(format) if has_ended else []
        text = "".join(part["opening"] + part["rest"] for part in self._calls)
        calls, rest, self._problem = read_calls(text, format, self._checked)
        self._parts["content"] += rest if calls and self._problem is None else rest.lstrip("\n")
        return calls

    def _call_in_reasoning(self, *, partial: bool = False) -> int | None:
        """Returns where a call begins in the reasoning of a reply that has nothing else."""
        format, reasoning = self._reading.format, self._parts["reasoning"].lstrip()
        if not format or format.is_bare or self._parts["content"].strip():
            return None
        found = format.opening().search(reasoning, self._sent["reasoning"], partial=partial)
        return found.start() if found else None

    def _calls_that_end_the_reasoning(self, format: CallFormat) -> list[Call]:
        """Returns the calls of a model that made them without closing its thinking first."""
        reasoning = self._parts["reasoning"].lstrip()
        if (first := self._call_in_reasoning()) is not None:
            for opening in format.opening().finditer(reasoning, first):
                found = read_calls(reasoning[opening.start() :], format, self._checked)
                if self._are_usable(found):
                    self._parts["reasoning"] = reasoning[: opening.start()]
                    return found.calls
        return []

    def _are_usable(self, found: Calls) -> bool:
        """Judges calls that stood in the thinking, where no constraint has held them."""
        schemas, held = self._reading.schemas, self._reading.held
        suit = not held or all(are_valid(its, schemas[name]) for name, its in found.calls)
        return suit and not (found.problem or found.rest.strip())

    def _calls_by_template(self) -> list[Call]:
        """Checks the calls that a checkpoint's own template read. If any is bad, all are text."""
        try:
            if self._calls == [] and not self._problem:
                raise ValueError("it is incomplete.")
            if not self._problem:
                functions = (c.get("function", c) for c in self._calls or ())
                return [
                    self._checked(f.get("name"), f.get("arguments", f.get("parameters", {})))
                    for f in functions
                ]
        except (ValueError, AttributeError) as error:
            self._problem = str(error)
        assert self._reading.template
        self._parts = dict.fromkeys(self._parts, "")
        try:
            parser = self._reading.parser(without_calls(self._reading.template))
            self._take(parser.feed(self._text) + parser.finalize()[1])
        except (ValueError, KeyError):  # The template may require a call.
            self._parts["content"] = ""
        if not self._parts["content"].strip():  # It may also drop what it cannot place.
            self._parts["content"] = self._text
        return []

    def _checked(self, name: Any, arguments: Any) -> Call:
        schemas, format = self._reading.schemas, self._reading.format
        if not (isinstance(name, str) and name in schemas):
            raise ValueError(f"it names {shown(name)}, and the tools are {[*schemas]}.")
        if not isinstance(arguments, dict):
            raise ValueError(f"the arguments of {name!r} are not an object.")
        if format and format.notation == "xml":
            arguments = {key: typed(key, text, schemas[name]) for key, text in arguments.items()}
        return Call(name, arguments)

    def _with_id(self, call: Call, sample: int, number: int) -> dict[str, Any]:
        # Mistral's templates want ids of nine characters. The same reply gets the same ids.
        source = repr((self._reading.prompt, sample, number, call)).encode()
        identifier = hashlib.blake2b(source).hexdigest()[:9]
        return {"id": identifier, "type": "function", "function": call._asdict()}

    def _unsent(self, calls: list[Call], sample: int, error: str | None, *, last: bool) -> Reply:
        reasoning, content = self._parts["reasoning"].lstrip(), self._parts["content"]
        if self._thinks and not self._reading.exact:
            content = content.lstrip()
        if not last and self._calls is None:
            reasoning = reasoning[: self._call_in_reasoning(partial=True)]
        if not last and (self._problem or (self._calls is not None and not self._reading.format)):
            content = ""  # A checkpoint's template goes on after a call, which may yet become text.
        if not last or (calls and not error):
            content = content.rstrip()
        new = []
        for name, whole in ("reasoning", reasoning.rstrip()), ("content", content):
            new.append(whole[self._sent[name] :])
            self._sent[name] += len(new[-1])
        unsent = enumerate(calls[self._calls_sent :], self._calls_sent)
        found = [self._with_id(call, sample, number) for number, call in unsent]
        self._calls_sent += len(found)
        return Reply(new[0], new[1], found, error)


def _is_thought(event: Mapping[str, Any]) -> bool:
    return event["field"] in ("reasoning_content", "reasoning", "thinking")
