"""Writes outputs as OpenAI's completions or chat completions, whole or in chunks."""

import base64
import dataclasses
import io
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxllm.entrypoints.asks import Json
from jaxllm.entrypoints.chat.messages import openai_call
from jaxllm.entrypoints.openai.bodies import CHAT, Form
from jaxllm.entrypoints.openai.scores import OpenAiScores, own_scores
from jaxllm.entrypoints.replies.reader import Reply, ReplyReader
from jaxllm.outputs import CompletionOutput, RequestOutput


@dataclasses.dataclass
class _Choice:
    """Holds what a stream has sent of one sample."""

    reader: ReplyReader | None
    offset: int = 0  # Where its next token begins. The text that was sent may lag behind that.
    calls: int = 0


class ChoicesWriter:
    """Writes the response to one request, which may have several prompts."""

    def __init__(self, form: Form, name: str, model: str, scores: OpenAiScores) -> None:
        self._form, self._scores, self._chat = form, scores, form.url == CHAT
        kind = "chat.completion" + ".chunk" * form.stream if self._chat else "text_completion"
        self._head: Json = {"id": name, "object": kind, "created": int(time.time()), "model": model}
        self._read: dict[int, int] = {}  # The tokens of each prompt.
        self._cached: dict[int, int] = {}  # Those of them that came from the prefix cache.
        self._written = 0
        self._choices: dict[int, _Choice] = {}
        self._prompt_scores: dict[int, Any] = {}

    def whole(self, outputs: list[Any]) -> Json:
        """Returns the body for the final outputs of all the prompts, in order."""
        choices: list[Json] = []
        for number, output in enumerate(outputs):
            self._note_prompt(number, output)
            for sample in output.outputs:
                choices.append(self._choice(len(choices), number, output, sample, _Choice(None)))
        body = self._head | {"choices": choices, "usage": self._usage()}
        if self._chat or not outputs[1:]:
            body |= self._of_prompt(0, outputs[0])
        return body

    def first_chunks(self) -> list[Json]:
        return []

    def chunks(
        self, output: RequestOutput, n: int, reader: Callable[[], ReplyReader] | None
    ) -> Iterator[Json]:
        """Yields the chunks for a delta of a prompt that has `n` samples."""
        self._note_prompt(number := output.prompt_index or 0, output)
        for sample in output.outputs:
            head = self._head
            if first := (index := number * n + sample.index) not in self._choices:
                self._choices[index] = _Choice(reader() if reader else None)
                head = head | self._of_prompt(number, output) if self._chat else head
            choice = self._choice(index, number, output, sample, self._choices[index], first)
            is_empty = choice.get("delta") == {} and sample.logprobs is None
            if self._form.include_usage and self._form.continuous_usage_stats:
                head = head | {"usage": self._usage()}
            if sample.finish_reason or self._form.return_token_ids or not is_empty:
                yield head | {"choices": [choice]}

    def last_chunks(self) -> list[Json]:
        usage = {"choices": [], "usage": self._usage()}
        return [self._head | usage] if self._form.include_usage else []

    def failing_chunks(self, error: Json) -> list[Json]:
        return [{"error": error}]

    def _note_prompt(self, number: int, output: RequestOutput) -> None:
        self._cached[number] = output.num_cached_tokens
        self._read[number] = len(output.prompt_token_ids)
        if output.prompt_logprobs:  # Only the first delta has them.
            self._prompt_scores[number] = output.prompt_logprobs

    def _usage(self) -> Json:
        read, written = sum(self._read.values()), self._written
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(self._cached.values())},
        }

    def _of_prompt(self, number: int, output: RequestOutput) -> Json:
        fields: Json = {}
        if number in self._prompt_scores and not self._form.echo:
            fields["prompt_logprobs"] = own_scores(self._prompt_scores[number])
        if self._form.return_token_ids:
            fields["prompt_token_ids"] = output.prompt_token_ids
        return fields

    def _choice(
        self,
        index: int,
        number: int,
        output: RequestOutput,
        sample: CompletionOutput,
        state: _Choice,
        first: bool = True,
    ) -> Json:
        if self._form.only_echo:
            scores: Any = None if sample.logprobs is None else []
            # The engine sampled one token, which is dropped. So the prompt's last is no input.
            routed = None if sample.routed_experts is None else sample.routed_experts[:-1]
            sample = CompletionOutput(sample.index, "", [], None, scores, "length")
            sample.routed_experts = routed
        self._written += len(sample.token_ids)
        choice: Json = {"index": index, "finish_reason": sample.finish_reason, "logprobs": None}
        if sample.finish_reason:
            choice |= {"stop_reason": sample.stop_reason, "force_closed": sample.force_closed}
            choice |= {"parse_error": sample.parse_error} if sample.parse_error else {}
        if sample.routed_experts is not None:  # As in vLLM, this is a .npy file in base64.
            np.save(file := io.BytesIO(), sample.routed_experts)
            choice["routed_experts"] = base64.b64encode(file.getvalue()).decode()
        if self._form.return_token_ids:
            choice["token_ids"] = sample.token_ids
        if self._chat:
            return choice | self._message(sample, state, first)
        echoes, text = self._form.echo and first, sample.text
        if echoes:
            text = self._scores.prompt_text(output) + text
        if sample.logprobs is not None:
            ids, positions = sample.token_ids, [*sample.logprobs]
            if echoes:
                ids = output.prompt_token_ids + ids
                positions[:0] = self._prompt_scores.get(number) or [None] * self._read[number]  # type: ignore[list-item]
            as_ids = self._form.return_tokens_as_token_ids
            choice["logprobs"], state.offset = self._scores.text(
                ids, positions, state.offset, as_ids
            )
        return choice | {"text": text} | (self._of_prompt(number, output) if first else {})

    def _message(self, sample: CompletionOutput, state: _Choice, first: bool) -> Json:
        """Returns a choice's `message` or `delta`, and the fields that go with that."""
        reply = Reply.of(sample) if self._form.parses else Reply("", sample.text, [])
        reply = state.reader.read(sample) if state.reader else reply
        message: Json = {"role": "assistant", "content": reply.content} if first else {}
        fields: Json = {"delta" if self._form.stream else "message": message}
        parts_given = (
            ("reasoning", reply.reasoning * self._form.include_reasoning),
            ("content", reply.content),
        )
        message |= {key: text for key, text in parts_given if text}
        if reply.tool_calls:
            message["tool_calls"] = list(map(openai_call, reply.tool_calls))
            for number, call in enumerate(message["tool_calls"] if self._form.stream else ()):
                call["index"] = state.calls + number
            message["content"] = reply.content or None
            state.calls += len(reply.tool_calls)
        if state.calls and sample.finish_reason == "stop":
            fields["finish_reason"] = "tool_calls"
        if reply.error:
            fields["parse_error"] = reply.error
        if sample.logprobs is not None:
            fields["logprobs"] = self._scores.chat(
                sample, self._form.top_logprobs, self._form.return_tokens_as_token_ids
            )
        return fields
