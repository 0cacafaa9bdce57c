"""Runs lines through an engine, and gives their results in order."""

import collections
import contextlib
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from jaxllm.batch.early import EarlyResults
from jaxllm.batch.formats import OwnFormat, format_of
from jaxllm.batch.lines import Line
from jaxllm.engine.arg_utils import EngineArgs
from jaxllm.engine.input_processor import RawRequest
from jaxllm.engine.llm_engine import LLMEngine
from jaxllm.engine.requests.base import Request
from jaxllm.entrypoints.asks import BAD_REQUEST, Ask, Json, problem_of
from jaxllm.entrypoints.openai.scores import OpenAiScores
from jaxllm.entrypoints.translator import Translator, served_names, unknown_keys
from jaxllm.errors import VLLMValidationError, invalid, shown
from jaxllm.lora.request import LoRARequest

# In multiples of max_num_seqs: how few requests the engine has when it gets more, the lines that it
# then gets and orders as one job, and the most finished ones that wait behind a slow request.
_LOW, _WINDOW, _AHEAD = 2, 8, 64
_WINDOW_TOKENS = 2**22  # A window ends early once its prompts have this many.
_CHECKED_AT_ONCE = 16  # Threads check the pictures of so many lines together.


class _Translated(NamedTuple):
    line: Line
    form: OwnFormat
    raw: RawRequest
    tokenization: Json


def read(line: Line) -> tuple[OwnFormat, Json | ValueError]:
    """Returns a line's format, and either its fields or the error from parsing it."""
    try:
        fields = line.fields()
    except ValueError as error:
        return OwnFormat({}, line.index), error
    return format_of(fields, line.index), ValueError(line.problem) if line.problem else fields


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
        self._translator = Translator(engine, sampling, is_remote=False)
        self._names, self._processor = self._translator.names, engine.input_processor
        parsers = self._args.tool_call_parser, self._args.structured_outputs_config.reasoning_parser
        self._parses, self._is_older = began > 2 or any(parsers), began <= 2
        self._scores = OpenAiScores(engine.tokenizer)
        # Maps a running line's index to its format, its number and the name of its model.
        self._running: dict[int, tuple[OwnFormat, int, str]] = {}
        self._finished: dict[int, Json] = {}
        self._known: dict[int, Json] = {}  # From an earlier run, for lines yet to be read.
        self._unwritten: collections.deque[int] = collections.deque()

    def results(
        self, lines: Iterator[Line], early: EarlyResults
    ) -> Iterator[list[tuple[int, Json]]]:
        """Runs the lines, and yields lists of (line index, result) pairs in input order."""
        batch = self._engine.memory_plan.max_num_seqs * self._args.data_parallel_size
        self._known = early.read()
        while True:
            room = _AHEAD * batch - len(self._finished) - len(self._running)
            is_low = len(self._running) <= _LOW * batch and room >= _WINDOW * batch
            if is_low and not (self._running and self._processor.pictures.is_full):
                self._engine.add_prepared(self._window(itertools.islice(lines, _WINDOW * batch)))
            if not self._unwritten:
                return
            outputs = self._engine.step(warns=False)  # The job warns once, at its end.
            for output in outputs:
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
            if outputs:
                early.save(self._known | self._finished)

    def _window(self, lines: Iterable[Line]) -> list[Request]:
        """Returns the requests of the lines that have no result yet."""
        requests, tokens = [], 0
        begun: collections.deque[_Translated] = collections.deque()
        for line in lines:
            self._unwritten.append(line.index)
            if line.index in self._known:
                self._finished[line.index] = self._known.pop(line.index)
                continue
            begun.extend(filter(None, [self._translate(line)]))
            while begun and (len(begun) > _CHECKED_AT_ONCE or not begun[0].raw.started):
                if request := self._prepare(begun.popleft()):
                    requests.append(request)
                    tokens += len(request.input.ids)
            if tokens >= _WINDOW_TOKENS or (begun and self._processor.pictures.is_full):
                break
        return [*requests, *filter(None, map(self._prepare, begun))]

    def _translate(self, line: Line) -> _Translated | None:
        """Reads a line's request, and begins to check its pictures."""
        form, fields = read(line)
        with self._failing(line, form):
            if isinstance(fields, ValueError):
                raise fields
            ask = form.ask(fields, self._parses)
            as_served = type(form) is not OwnFormat and not self._is_older
            if ask.tool_choice is None and (as_served or self._args.tool_call_parser):
                ask.tool_choice = "auto"
            adapter = self._adapter(ask, type(form) is OwnFormat)
            seed = (self._args.seed << 64) + line.index  # It is the same wherever the job resumed.
            [raw], tokenization, _ = self._translator.translate(ask, str(line.index), adapter, seed)
            self._processor.look_ahead(raw)
            return _Translated(line, form, raw, tokenization)
        return None

    def _prepare(self, translated: _Translated) -> Request | None:
        line, form, raw, tokenization = translated
        with self._failing(line, form):
            [request] = self._processor.prepare([raw], tokenization)
            assert isinstance(request, Request)
            model = raw.lora_request.name if raw.lora_request else self._names[0]
            self._running[line.index] = form, line.number, model
            return request
        return None

    @contextlib.contextmanager
    def _failing(self, line: Line, form: OwnFormat) -> Iterator[None]:
        """Returns a context in which a bad line gets an error as its result."""
        try:
            yield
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
