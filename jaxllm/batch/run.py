"""Runs lines through an engine, and gives their results in order."""

import collections
import itertools
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from jaxllm.batch.formats import OwnFormat, format_of
from jaxllm.batch.lines import Line
from jaxllm.engine.llm_engine import LLMEngine
from jaxllm.entrypoints.asks import Ask, Json
from jaxllm.entrypoints.openai.scores import OpenAiScores
from jaxllm.entrypoints.translator import Translator
from jaxllm.errors import invalid
from jaxllm.lora.request import LoRARequest

logger = logging.getLogger(__name__)

# In multiples of max_num_seqs: the most requests in the engine, and the most when the finished ones
# that wait behind a slow request are counted too.
_QUEUED, _AHEAD = 2, 64


def read(line: Line) -> tuple[OwnFormat, Json | ValueError]:
    """Returns a line's format, and either its fields or the error from parsing it."""
    try:
        fields = line.fields()
    except ValueError as error:
        return OwnFormat({}, line.index), error
    return format_of(fields, line.index), fields


class Run:
    """Feeds a job's lines to an engine, and puts their results back in input order."""

    def __init__(
        self, engine: LLMEngine, sampling: Mapping[str, Any], adapters: Mapping[str, LoRARequest]
    ) -> None:
        self._engine, self._args, self._adapters = engine, engine._core.args, adapters
        self._translator = Translator(engine, sampling)
        self._names = self._translator.names
        parsers = self._args.tool_call_parser, self._args.structured_outputs_config.reasoning_parser
        self._has_parser = any(parsers)
        self._scores = OpenAiScores(engine._core.tokenizer)
        # Maps a running line's index to its format, its number and the name of its model.
        self._running: dict[int, tuple[OwnFormat, int, str]] = {}
        self._finished: dict[int, Json] = {}
        self._unwritten: collections.deque[int] = collections.deque()
        self._other_models = False

    def results(self, lines: Iterator[Line]) -> Iterator[list[tuple[int, Json]]]:
        """Runs the lines, and yields lists of (line index, result) pairs in input order."""
        batch = self._engine.memory_plan.max_num_seqs
        while True:
            room = min(_QUEUED * batch, _AHEAD * batch - len(self._finished)) - len(self._running)
            for line in itertools.islice(lines, max(room, 0)):
                self._submit(line)
            if not self._unwritten:
                return
            for output in self._engine.step():
                form, number, model = self._running.pop(index := int(output.request_id))
                self._finished[index] = (
                    form.failure(output.error, number)
                    if output.error
                    else form.result(output, model, self._scores)
                )
            ready = []
            while self._unwritten and self._unwritten[0] in self._finished:
                index = self._unwritten.popleft()
                ready.append((index, self._finished.pop(index)))
            if ready:
                yield ready

    def _submit(self, line: Line) -> None:
        """Adds a line's request to the engine. A bad line gets an error as its result."""
        form, fields = read(line)
        self._unwritten.append(line.index)
        try:
            if isinstance(fields, ValueError):
                raise fields
            ask = form.ask(fields, self._has_parser)
            if self._args.tool_call_parser and ask.tool_choice is None:
                ask.tool_choice = "auto"
            adapter = self._adapter(ask, type(form) is OwnFormat)
            seed = (self._args.seed << 64) + line.index  # It is the same wherever the job resumed.
            [raw], tokenization, _ = self._translator.translate(ask, str(line.index), adapter, seed)
            self._engine.add_request(
                raw.request_id,
                raw.prompt,
                raw.params,
                None,
                adapter,
                tokenization,
                None,
                raw.priority,
            )
            self._running[line.index] = (
                form,
                line.number,
                adapter.name if adapter else self._names[0],
            )
        except (ValueError, TypeError, RecursionError) as error:
            message = str(error).split("at index 0: ", 1)[-1]
            self._finished[line.index] = form.failure(message, line.number)

    def _adapter(self, ask: Ask, strict: bool) -> LoRARequest | None:
        """Returns the adapter that a line names, or None for the base model.

        An unknown model is an error if `strict` is set or the job has adapters. Otherwise it only
        warns, because files written for OpenAI name OpenAI's models.
        """
        name = ask.adapter or ask.model
        if isinstance(name, str) and name in self._adapters:
            return self._adapters[name]
        if ask.adapter:
            raise invalid("adapter", name, "be a folder, a Hugging Face name or a declared name")
        if name not in (None, self._args.model, *self._names):
            if strict or self._adapters:
                raise invalid("model", name, f"be one of {[*self._names, *self._adapters]}")
            if not self._other_models:
                logger.warning("Lines name the model %r. All run on %r.", name, self._args.model)
            self._other_models = True
        return None
