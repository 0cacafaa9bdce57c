"""Drives the engine for one call of `LLM`: all prompts at once, or lazily."""

import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

from jaxllm._utils.checks import check_integer, is_integer
from jaxllm._utils.columns import check_not_table, is_many, rows_of, scalar
from jaxllm._utils.garbage import no_full_collections
from jaxllm.engine.core import EngineCore
from jaxllm.engine.input_processor import RawRequest
from jaxllm.engine.progress import BarOption, Progress, open_bar
from jaxllm.engine.requests import failures
from jaxllm.engine.requests.base import OutputQueue, Request
from jaxllm.engine.requests.likelihood import LikelihoodFactory
from jaxllm.engine.requests.outcomes import warn_of
from jaxllm.engine.requests.replies import Reply
from jaxllm.errors import VLLMValidationError, invalid
from jaxllm.outputs import Output
from jaxllm.pooling_params import PoolingParams
from jaxllm.sampling_params import RequestOutputKind
from jaxllm.selection_params import SelectionParams
from jaxllm.tables import Outputs

logger = logging.getLogger(__name__)

_MISSING = object()
_FINAL = RequestOutputKind.FINAL_ONLY


@dataclasses.dataclass
class Caller:
    """Holds the state that all calls of one `LLM` share."""

    core: EngineCore
    counter: Iterator[int] = dataclasses.field(default_factory=itertools.count)
    partial_outputs: dict[int, Any] = dataclasses.field(default_factory=dict)

    @contextlib.contextmanager
    def keeping(self, finished: Callable[[], dict[int, Any]]) -> Iterator[None]:
        """Returns a context that stores `finished()` in `partial_outputs` if its body raises.

        An ordinary error before any output has finished, such as bad input, leaves the earlier
        outputs in place.
        """
        try:
            yield
        except BaseException as error:
            if (outputs := finished()) or not isinstance(error, Exception):
                self.partial_outputs = outputs
            if outputs and not isinstance(error, GeneratorExit):
                logger.warning("%d finished outputs are in llm.partial_outputs.", len(outputs))
            raise


@dataclasses.dataclass
class Call:
    """Holds the arguments of one call of `LLM`, and runs its prompts through the engine.

    `params`, `lora_request` and `priority` are each one value, or one for each prompt.
    """

    caller: Caller
    prompts: Iterable[Any]
    params: Any
    lora_request: Any = None
    priority: Any = None
    tokenization_kwargs: Mapping[str, Any] | None = None
    on_error: str = "raise"
    reply: Reply | list[Reply | None] | None = None  # It is set for conversations.
    mm_processor_kwargs: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        self.core, self._skips = self.caller.core, skips(self.on_error)
        self._columns = {
            "params": self.params,
            "lora_request": self.lora_request,
            "priority": 0 if self.priority is None else self.priority,
            "tools": self.reply,
        }
        for name, value in self._columns.items():
            check_not_table(name, value)
            sized = isinstance(value, Sized) and isinstance(self.prompts, Sized)
            if sized and is_many(value) and len(value) != len(self.prompts):  # type: ignore[arg-type]
                raise _unequal(name, value, f"{len(value)} entries for {len(self.prompts)}")  # type: ignore[arg-type]

    def raw_requests(self) -> Iterator[RawRequest]:
        """Yields a raw request for each prompt, under an id that the engine is not using."""
        columns = {
            name: iter(value) if is_many(value) else itertools.repeat(value)
            for name, value in self._columns.items()
        }
        for index, prompt in enumerate(self.prompts):
            row: list[Any] = [next(column, _MISSING) for column in columns.values()]
            for name, value in zip(columns, row, strict=True):
                if value is _MISSING:
                    raise _unequal(name, self._columns[name], f"{index} entries for more")
            while self.core.is_in_use(name := str(next(self.caller.counter))):
                pass
            params, lora_request, priority, reply = row
            prompt, priority = scalar(prompt), scalar(priority)
            yield RawRequest(
                name,
                prompt,
                params,
                lora_request,
                priority,
                index=index,
                reply=reply,
                mm_processor_kwargs=self.mm_processor_kwargs,
            )

    def enqueue(self) -> list[str]:
        """Adds the prompts to the engine without running them, and returns their request ids."""
        core = self.core
        names: list[str] = []

        def add() -> None:
            raw_requests = list(self.raw_requests())
            names.extend(raw.request_id for raw in raw_requests)
            core.add(
                core.input_processor.prepare(raw_requests, self.tokenization_kwargs, _FINAL),
                core.output_queue,
            )

        try:
            core.lock.run(add)
        except KeyboardInterrupt:
            core.abort(names)
            raise
        return names

    def run(self, use_tqdm: BarOption, convert: Callable[[Any], Any] = lambda x: x) -> Outputs[Any]:
        """Returns the final output of each prompt, in order, after passing it to `convert`.

        If the call is cut short, the finished outputs are kept in `partial_outputs`.
        """
        queue = OutputQueue()
        with self.caller.keeping(lambda: {o.prompt_index: convert(o) for o in _ordered(queue)}):
            return Outputs(map(convert, self.outputs(use_tqdm, queue)))

    @no_full_collections()
    def outputs(
        self,
        use_tqdm: BarOption,
        queue: OutputQueue | None = None,
        *,
        continuing: bool = False,
    ) -> list[Any]:
        """Runs the prompts and returns their final outputs in order, for one part of a call.

        Unlike `run`, it keeps no partial outputs if it is interrupted. `continuing` says that an
        earlier part has run, so this one waits if another thread has paused the engine.
        """
        queue = queue or OutputQueue()
        try:
            if not continuing:
                self.core.lock.run(self._admit_all, queue)
            while continuing and not self.core.lock.run_unless_paused(self._admit_all, queue):
                pass
            finish(self.core, queue, use_tqdm)
        finally:
            self._withdraw(queue)
        return _ordered(queue)

    def stream(self) -> Iterator[Any]:
        """Yields outputs as they are made, and reads only enough prompts to keep the engine busy.

        An error from a prompt or from the caller's iterable is raised after the earlier prompts
        have finished.
        """
        core, queue, raw_requests = self.core, OutputQueue(), self.raw_requests()
        window, error, more = 2 * core.replicas.max_seqs, None, True
        try:
            core.lock.run(core.check_awake)
            while more or queue.unfinished or queue.outputs:
                room = window - len(queue.unfinished)
                has_room = more and room >= window // 4 and room > 0
                if has_room and not (queue.unfinished and core.input_processor.pictures.is_full):
                    batch, error, more = self._take(raw_requests, room)
                    error = core.lock.run(self._admit, batch, queue) or error
                    batch, more = [], more and error is None
                if queue.unfinished:
                    core.lock.run_unless_paused(core.step)
                while queue.outputs:  # Outputs not yet yielded stay queued, in case of Ctrl-C.
                    output = queue.outputs[0]
                    del queue.outputs[0]
                    yield output
        except (KeyboardInterrupt, GeneratorExit):  # Leaving a loop raises GeneratorExit.
            with self.caller.keeping(lambda: {o.prompt_index: o for o in _ordered(queue)}):
                raise
        finally:
            self._withdraw(queue)
        if error:
            raise error

    def _take(
        self, items: Iterator[RawRequest], count: int
    ) -> tuple[list[RawRequest], Exception | None, bool]:
        """Returns up to `count` items, any error that ended them, and whether more may come."""
        taken, processor = [], self.core.input_processor
        try:
            for item in itertools.islice(items, count):
                processor.look_ahead(item)
                taken.append(item)
                if item.started and processor.pictures.is_full:
                    return taken, None, True
        except Exception as error:  # The caller's iterable can raise anything.
            return taken, error, False
        return taken, None, len(taken) == count

    def check_shared(self) -> None:
        """Checks the params, priority and adapter that all prompts share.

        An error in them fails the whole call, even with `on_error="skip"`.
        """
        if not is_many(self.params):
            self.core.input_processor.factory(self.params)
        if not is_many(priority := self._columns["priority"]):
            check_integer("priority", priority)
        if self.lora_request is not None and not is_many(self.lora_request):
            self.core.input_processor.library().get(self.lora_request)

    def _admit_all(self, queue: OutputQueue) -> None:
        """Checks all the prompts, and then adds them to the engine."""
        core, raw_requests = self.core, list(self.raw_requests())
        core.check_awake()
        if self._skips:
            self.check_shared()
        results = core.input_processor.prepare(
            raw_requests, self.tokenization_kwargs, _FINAL, skip=self._skips, blocks=True
        )
        self._add(raw_requests, results, queue)

    def _admit(self, batch: list[RawRequest], queue: OutputQueue) -> Exception | None:
        """Adds a batch to the engine. Returns the error of the prompt that stopped it, if any."""
        results = self.core.input_processor.prepare(batch, self.tokenization_kwargs, skip=True)
        for number, result in enumerate(results):
            if isinstance(result, Exception) and not self._skips:
                self.core.add(results[:number], queue)
                return result
        self._add(batch, results, queue)
        return None

    def _add(
        self, batch: list[RawRequest], results: list[Request | Exception], queue: OutputQueue
    ) -> None:
        """Adds the good requests to the engine, and queues an error output for each bad one."""
        pairs = zip(batch, results, strict=True)
        if failed := [_failure(*pair) for pair in pairs if isinstance(pair[1], Exception)]:
            logger.warning("Skipped %d bad prompts. The first: %s", len(failed), failed[0].error)
            queue.outputs += failed
        self.core.add(results, queue)

    def _withdraw(self, queue: OutputQueue) -> None:
        """Aborts the call's unfinished requests, and logs the warning about abnormal endings."""
        if queue.unfinished:
            self.core.withdraw(queue)
        warn_of(self.core.output_processor.outcomes)


def finish(core: EngineCore, queue: OutputQueue, use_tqdm: BarOption) -> None:
    """Steps the engine until all the requests of an output queue have finished."""
    seen = len(queue.outputs)
    with open_bar(use_tqdm, len(queue.unfinished), "Processed prompts") as bar:
        progress = Progress(
            bar,
            core.output_processor.generated_tokens,
            lambda: core.model_runner.precompiler.remaining,
        )
        while queue.unfinished:
            core.lock.run_unless_paused(core.step)
            fresh = queue.outputs[seen:]
            seen += len(fresh)
            progress.update(
                _final(fresh), core.output_processor.generated_tokens, last=not queue.unfinished
            )


def collect(core: EngineCore, use_tqdm: BarOption) -> Outputs[Any]:
    """Runs the enqueued requests, and returns their final outputs, sorted by request id."""
    core.check_open()
    finish(core, core.output_queue, use_tqdm)
    warn_of(core.output_processor.outcomes)
    outputs = core.output_queue.take()
    try:
        return Outputs(sorted(_final(outputs), key=lambda o: (len(o.request_id), o.request_id)))
    except KeyboardInterrupt:
        core.output_queue.outputs = outputs + core.output_queue.outputs
        raise


def _final(outputs: list[Any]) -> list[Any]:
    return [output for output in outputs if getattr(output, "finished", True)]


def _ordered(queue: OutputQueue) -> list[Any]:
    return sorted(_final(queue.outputs), key=lambda output: output.prompt_index)


def skips(on_error: Any) -> bool:
    """Checks `on_error`, and returns whether it asks to skip bad prompts."""
    if on_error not in ("raise", "skip"):
        raise invalid("on_error", on_error, "be 'raise' or 'skip'")
    return bool(on_error == "skip")


def listed(prompts: Any) -> list[Any]:
    """Returns a list of prompts, given one or many. A flat list of integers is one prompt."""
    check_not_table("prompts", prompts)
    if not is_many(prompts):
        return [scalar(prompts)]
    items = rows_of("prompts", prompts)
    return [items] if items and all(map(is_integer, items)) else items


def lazily(prompts: Any) -> Iterable[Any]:
    """Returns an iterable of prompts, given one or many, without consuming a lazy source."""
    check_not_table("prompts", prompts)
    whole = isinstance(prompts, list | tuple) or getattr(prompts, "ndim", 0) == 1
    return listed(prompts) if whole or not is_many(prompts) else prompts  # type: ignore[no-any-return]


def _unequal(name: str, value: Any, counts: str) -> VLLMValidationError:
    """Returns the error for an argument that does not have one entry for each prompt."""
    if name == "params":
        pools = isinstance(value, list) and any(isinstance(p, PoolingParams) for p in value)
        name = "pooling_params" if pools else "sampling_params"
    return VLLMValidationError(
        f"{name} has {counts} prompts. Give one, or one each.", parameter=name
    )


def _failure(raw: RawRequest, error: object) -> Output:
    """Returns the output that stands in for a skipped prompt, of the type its params imply."""
    facts = raw.request_id, raw.index, str(error)
    if isinstance(raw.params, PoolingParams):
        return failures.pooling(*facts)
    if isinstance(raw.params, SelectionParams):
        return failures.selection(*facts, raw.prompt, raw.params.labels)
    if isinstance(raw.params, LikelihoodFactory):
        return failures.likelihood(*facts)
    return failures.generation(*facts, raw.prompt)
