"""Runs lines through an engine, and gives their results in order."""

import collections
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from jaxllm.batch.formats import OwnFormat, format_of
from jaxllm.batch.lines import Line
from jaxllm.engine.arg_utils import EngineArgs
from jaxllm.engine.llm_engine import LLMEngine
from jaxllm.entrypoints.asks import BAD_REQUEST, Ask, Json, problem_of
from jaxllm.entrypoints.openai.scores import OpenAiScores
from jaxllm.entrypoints.translator import Translator, served_names, unknown_keys
from jaxllm.errors import VLLMValidationError, invalid, shown
from jaxllm.lora.request import LoRARequest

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
        self,
        engine: LLMEngine,
        sampling: Mapping[str, Any],
        adapters: Mapping[str, LoRARequest],
        began: int,
    ) -> None:
        """`began` is the format of the job's first `.resume` file, whose results the rest match."""
        self._engine, self._args, self._adapters = engine, engine.engine_args, adapters
        self._translator = Translator(engine, sampling)
        self._names = self._translator.names
        parsers = self._args.tool_call_parser, self._args.structured_outputs_config.reasoning_parser
        self._parses, self._is_older = began > 2 or any(parsers), began <= 2
        self._scores = OpenAiScores(engine.tokenizer)
        # Maps a running line's index to its format, its number and the name of its model.
        self._running: dict[int, tuple[OwnFormat, int, str]] = {}
        self._finished: dict[int, Json] = {}
        self._unwritten: collections.deque[int] = collections.deque()

    def results(self, lines: Iterator[Line]) -> Iterator[list[tuple[int, Json]]]:
        """Runs the lines, and yields lists of (line index, result) pairs in input order."""
        batch = self._engine.memory_plan.max_num_seqs
        while True:
            room = min(_QUEUED * batch, _AHEAD * batch - len(self._finished)) - len(self._running)
            for line in itertools.islice(lines, max(room, 0)):
                self._submit(line)
            if not self._unwritten:
                return
            for output in self._engine.step(warns=False):  # The job warns once, at its end.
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
            ask = form.ask(fields, self._parses)
            as_served = type(form) is not OwnFormat and not self._is_older
            if ask.tool_choice is None and (as_served or self._args.tool_call_parser):
                ask.tool_choice = "auto"
            adapter = self._adapter(ask, type(form) is OwnFormat)
            seed = (self._args.seed << 64) + line.index  # It is the same wherever the job resumed.
            [raw], tokenization, _ = self._translator.translate(ask, str(line.index), adapter, seed)
            self._engine.add(raw, tokenization)
            self._running[line.index] = (
                form,
                line.number,
                adapter.name if adapter else self._names[0],
            )
        except BAD_REQUEST as error:
            code = getattr(error, "code", None)
            self._finished[line.index] = form.failure(problem_of(error), line.number, code)

    def _adapter(self, ask: Ask, is_own_format: bool) -> LoRARequest | None:
        """Returns the adapter that a line names, or None for the base model."""
        name = ask.adapter or ask.model
        if isinstance(name, str) and name in self._adapters:
            return self._adapters[name]
        if ask.adapter:
            raise invalid("adapter", name, "be a folder, a Hugging Face name or a declared name")
        if is_own_format or self._adapters or not self._is_older:
            _check_model(ask, self._args, self._adapters)
        return None


def _check_model(ask: Ask, args: EngineArgs, adapters: Collection[str]) -> None:
    names = [*served_names(args), *adapters]
    if not ask.adapter and ask.model not in (None, args.model, *names):
        raise VLLMValidationError(
            f"model must be one of {names}, got {shown(ask.model)}. To run such lines on this "
            "model, pass that name as --served-model-name.",
            parameter="model",
        )


def check_some_can_run(lines: Iterable[Line], args: EngineArgs, adapters: Collection[str]) -> None:
    """Raises, before the model loads, if every line has an unknown key or names another model."""
    first = None
    for line in lines:
        form, fields = read(line)
        try:
            if isinstance(fields, ValueError):
                return
            ask = form.ask(fields, True)
        except BAD_REQUEST:
            return
        try:
            if unknown := unknown_keys(ask):
                problem = f"jaxllm knows no option {shown(unknown[0])}. Check its spelling"
                raise ValueError(f"{problem}, or move it into 'metadata', which a result repeats.")
            return _check_model(ask, args, adapters)
        except ValueError as error:
            first = first or error
    if first:
        raise ValueError(f"No line can run: {first}")
