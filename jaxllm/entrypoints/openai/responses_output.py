"""Writes a reply as the items of /v1/responses, whole or as the events of a stream."""

import dataclasses
import itertools
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any

from jaxllm.entrypoints.asks import Json
from jaxllm.entrypoints.chat.messages import openai_call
from jaxllm.entrypoints.openai.bodies import Form
from jaxllm.entrypoints.openai.responses_input import repeated, sealed
from jaxllm.entrypoints.openai.scores import OpenAiScores
from jaxllm.entrypoints.replies.reader import Reply, ReplyReader
from jaxllm.outputs import CompletionOutput, RequestOutput

# For each kind of item that holds text: the start of its id, and the type of its one part.
_PREFIXES = {"reasoning": "rs", "message": "msg"}
_PARTS = {"reasoning": "reasoning_text", "message": "output_text"}


@dataclasses.dataclass
class _Open:
    """Holds the item whose text is being written."""

    kind: str
    id: str
    texts: list[str] = dataclasses.field(default_factory=list)
    logprobs: list[Json] = dataclasses.field(default_factory=list)


class ResponsesWriter:
    """Writes the response to one request. A whole one is what its events would add up to."""

    def __init__(self, form: Form, name: str, model: str, scores: OpenAiScores) -> None:
        self._form, self._scores = form, scores
        self._head: Json = {"id": name, "object": "response", "created_at": int(time.time())}
        self._head |= {"model": model, "store": False, "error": None, "incomplete_details": None}
        self._numbers = itertools.count()
        self._reader: ReplyReader | None = None
        self._items: list[Json] = []  # Those that are done.
        self._open: _Open | None = None
        self._logprobs: list[Json] = []  # Those that wait for the next piece of a message.
        self._thoughts: list[str] = []
        self._written = 0
        self._final: Json = {}

    def whole(self, outputs: list[Any]) -> Json:
        [output] = outputs
        [sample] = output.outputs
        list(self._events(output, sample, Reply.of(sample)))
        return self._final

    def first_chunks(self) -> list[Json]:
        response = self._response("in_progress")
        return [self._event(kind, response=response) for kind in ("created", "in_progress")]

    def chunks(
        self, output: RequestOutput, n: int, reader: Callable[[], ReplyReader] | None
    ) -> Iterator[Json]:
        """Yields the events for a delta of the one sample."""
        assert reader
        self._reader = self._reader or reader()
        for sample in output.outputs:
            yield from self._events(output, sample, self._reader.read(sample))

    def last_chunks(self) -> list[Json]:
        return [self._event(self._final["status"], response=self._final)]

    def failing_chunks(self, error: Json) -> list[Json]:
        """Returns the error twice. OpenAI's client raises for the first, and others read either."""
        first = {**error, "type": "error", "error": error, "sequence_number": next(self._numbers)}
        # The request's own settings may be what could not be written.
        failed = self._response("failed") | repeated({})
        failed["error"] = {"code": "server_error", "message": error["message"]}
        return [first, self._event("failed", response=failed)]

    def _events(
        self, output: RequestOutput, sample: CompletionOutput, reply: Reply
    ) -> Iterator[Json]:
        form = self._form
        self._written += len(sample.token_ids)
        self._thoughts.append(reply.reasoning)
        if sample.logprobs is not None:
            scores = self._scores.chat(sample, form.top_logprobs, form.return_tokens_as_token_ids)
            self._logprobs += scores["content"]
        if reply.reasoning and form.include_reasoning:
            yield from self._add_text("reasoning", reply.reasoning)
        if reply.content:
            yield from self._add_text("message", reply.content)
        for call in reply.tool_calls:
            yield from self._add_call(openai_call(call))
        if sample.finish_reason:
            status = "completed" if sample.finish_reason == "stop" else "incomplete"
            kinds = {item["type"] for item in self._items} | {self._open and self._open.kind}
            if status == "completed" and kinds.isdisjoint({"message", "function_call"}):
                yield from self._add_text("message", "")  # An agent would otherwise ask again.
            yield from self._close(status)
            self._final = self._response(status) | {"usage": self._usage(output)}
            self._final["force_closed"] = sample.force_closed
            if status == "incomplete":
                self._final["incomplete_details"] = {"reason": "max_output_tokens"}
            if reply.error:
                self._final["parse_error"] = reply.error

    def _add_text(self, kind: str, text: str) -> Iterator[Json]:
        if not (self._open and self._open.kind == kind):
            yield from self._close("completed")
            self._open = new = _Open(kind, f"{_PREFIXES[kind]}_{uuid.uuid4().hex}")
            yield self._of_item("output_item.added", item=_item(new, "in_progress", []))
            yield self._of_part("content_part.added", part=_part(new))
        self._open.texts.append(text)
        scores = {"logprobs": self._take_logprobs()} if kind == "message" else {}
        yield self._of_part(f"{_PARTS[kind]}.delta", delta=text, **scores)

    def _take_logprobs(self) -> list[Json]:
        assert self._open
        taken, self._logprobs = self._logprobs, []
        self._open.logprobs += taken
        return taken

    def _close(self, status: str) -> Iterator[Json]:
        if not (current := self._open):
            return
        if current.kind == "message":
            self._take_logprobs()
        item = _item(current, status, [part := _part(current)])
        if current.kind == "reasoning" and self._form.seals_reasoning:
            item["encrypted_content"] = sealed(part["text"])
        whole = {key: part[key] for key in ("text", "logprobs") if key in part}
        yield self._of_part(f"{part['type']}.done", **whole)
        yield self._of_part("content_part.done", part=part)
        yield self._of_item("output_item.done", item=item)
        self._items.append(item)
        self._open = None

    def _add_call(self, call: Json) -> Iterator[Json]:
        yield from self._close("completed")
        name = f"fc_{uuid.uuid4().hex}"
        item = {"id": name, "type": "function_call", "call_id": call["id"], **call["function"]}
        begun = item | {"arguments": "", "status": "in_progress"}
        yield self._of_item("output_item.added", item=begun)
        yield self._of_item("function_call_arguments.delta", item_id=name, delta=item["arguments"])
        yield self._of_item("function_call_arguments.done", item_id=name, **call["function"])
        yield self._of_item("output_item.done", item=(item := item | {"status": "completed"}))
        self._items.append(item)

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _of_item(self, kind: str, **fields: Any) -> Json:
        return self._event(kind, output_index=len(self._items), **fields)

    def _of_part(self, kind: str, **fields: Any) -> Json:
        assert self._open
        return self._of_item(kind, item_id=self._open.id, content_index=0, **fields)

    def _response(self, status: str) -> Json:
        state = {"status": status, "output": self._items[:], "usage": None}
        return self._head | state | self._form.repeated

    def _usage(self, output: RequestOutput) -> Json:
        read, written, thought = (
            len(output.prompt_token_ids),
            self._written,
            "".join(self._thoughts),
        )
        # OpenAI's client requires `cache_write_tokens`, which counts tokens that cost extra.
        cache = {"cached_tokens": output.num_cached_tokens, "cache_write_tokens": 0}
        return {
            "input_tokens": read,
            "input_tokens_details": cache,
            "output_tokens": written,
            "output_tokens_details": {
                "reasoning_tokens": min(self._scores.count(thought), written)
            },
            "total_tokens": read + written,
        }


def _part(item: _Open) -> Json:
    more = {"annotations": [], "logprobs": item.logprobs[:]} if item.kind == "message" else {}
    return {"type": _PARTS[item.kind], "text": "".join(item.texts), **more}


def _item(item: _Open, status: str, content: list[Json]) -> Json:
    more: Json = {"role": "assistant"} if item.kind == "message" else {"summary": []}
    return {"id": item.id, "type": item.kind, "status": status, "content": content, **more}


def as_choice(response: Json) -> Json:
    """Returns a finished response in the form of a chat's choice."""
    items = response["output"]
    texts = {
        key: "".join(item["content"][0]["text"] for item in items if item["type"] == kind) or None
        for key, kind in (("reasoning", "reasoning"), ("content", "message"))
    }
    calls = [
        {"id": item["call_id"], "type": "function"}
        | {"function": {key: item[key] for key in ("name", "arguments")}}
        for item in items
        if item["type"] == "function_call"
    ]
    reason = "length" if response["incomplete_details"] else "tool_calls" if calls else "stop"
    ending = {key: response.get(key) for key in ("force_closed", "parse_error")}
    return {"message": texts | {"tool_calls": calls}, "finish_reason": reason, **ending}
