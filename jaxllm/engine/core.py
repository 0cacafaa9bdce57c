"""The loop: start a forward pass, complete the step before while it runs, then sample."""

import collections
import dataclasses
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, ParamSpec, TypeVar

from jaxllm._notices import Notices
from jaxllm.engine.arg_utils import EngineArgs
from jaxllm.engine.input_processor import InputProcessor
from jaxllm.engine.lock import Guard, check_not_forked, uninterrupted
from jaxllm.engine.metrics.statistics import Statistics
from jaxllm.engine.output_processor import hand_out
from jaxllm.engine.progress import BarOption, open_bar
from jaxllm.engine.requests.base import OutputQueue, Request
from jaxllm.engine.requests.outcomes import Outcome
from jaxllm.engine.requests.restrictions import logits_edits
from jaxllm.engine.requests.sequence import GenerationSequence
from jaxllm.engine.startup import build, model_config
from jaxllm.engine.startup.generation_config import GenerationConfig
from jaxllm.engine.text.tokenizer import load_tokenizer
from jaxllm.errors import VLLMValidationError
from jaxllm.runner.devices import outside_any_mesh, unchecked_for_nans
from jaxllm.runner.model_runner import ModelRunnerOutput
from jaxllm.runner.prompt_outputs import PromptOutput
from jaxllm.runner.weights import CLOSED, Update
from jaxllm.sampling import settings
from jaxllm.scheduler.output import PromptSpan
from jaxllm.scheduler.scheduler import Scheduler

P = ParamSpec("P")
T = TypeVar("T")

_SECONDS_BETWEEN_LOOKS = 0.01


class InFlight(NamedTuple):
    prompt_spans: Iterable[tuple[PromptSpan[Any], Callable[[], list[PromptOutput]]]]
    sequences: list[GenerationSequence | None]  # None for a draw that nobody wants.
    drawn: ModelRunnerOutput | None


class EngineCore:
    """What `LLM` and `LLMEngine` share. Whatever touches its state does so through `alone`.

    Python raises KeyboardInterrupt only where a function starts, a loop turns or C code returns,
    so statements with none of those between them happen together or not at all.
    """

    def __init__(self, args: EngineArgs) -> None:
        check_not_forked()
        self.args = dataclasses.replace(args)  # Checks fields that were assigned since.
        notices = Notices(self.args.use_tqdm_on_load, self.args.log_level)
        self.statistics = Statistics(self.args)
        kernels = build.prepare_kernels(self.args)
        args = model_config.pinned(self.args)
        source = model_config.model_source(args)
        source.require("config.json")  # A mistyped name gets its error and nothing else.
        notices.say(f"Loading {self.args.model}")
        config, model = model_config.describe_model(args)
        self.generation = GenerationConfig.read(args, source, config.hf_config)
        self.tokenizer = load_tokenizer(args, config)
        with outside_any_mesh():
            self.model_runner, config = build.start_runner(args, config, model, kernels, notices)
        self.config = config = dataclasses.replace(config, model=self.args.model)
        store, eos_ids = self.model_runner.store, self.generation.eos_ids
        self.input_processor = InputProcessor(args, config, source, store, self.tokenizer, eos_ids)
        self.scheduler: Scheduler[Any] = Scheduler(self.model_runner.limits, settings.WORDS)
        self.requests: dict[str, Request] = {}
        self.output_queue = OutputQueue()  # `LLMEngine`'s. Each call of `LLM` has its own.
        self.outcomes: collections.Counter[Outcome] = collections.Counter()  # Not yet warned of.
        self.generated_tokens = 0
        self._in_flight: InFlight | None = None
        self.asleep: set[str] = set()  # The tags of `wake_up`.
        self.sleeper: int | None = None  # The thread that put it to sleep, until it runs again.
        self.closed = False
        self._guard = Guard()
        self._interrupted = False  # In the middle of a change.
        self._withdrawn: list[OutputQueue] = []  # Whose requests have yet to be aborted.
        # Even if a cycle of unfinished requests holds the runner.
        weakref.finalize(self, self.model_runner.close).atexit = False

    def alone(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Runs it with no other thread in the engine, once nothing is left half done."""
        if self._guard.held_here:
            return function(*args, **kwargs)

        def settled() -> T:
            try:
                with outside_any_mesh(), unchecked_for_nans():
                    if (self._interrupted or self._withdrawn) and not self.closed:
                        self.change(self._settle)
                    return function(*args, **kwargs)
            finally:
                if self.closed:
                    uninterrupted(self._release)

        return self._guard.run(settled)

    def change(self, function: Callable[..., object], *args: Any) -> None:
        """Like `alone`. An exception leaves a mark, and the next entry starts from the host."""

        def marked() -> None:
            self.check_open()
            if self._interrupted:
                self.drop_cache()
                if "kv_cache" not in self.asleep:
                    self.model_runner.reset()
            self._interrupted = True
            try:
                function(*args)
            except KeyboardInterrupt as error:
                traceback.clear_frames(error.__traceback__)  # A notebook keeps it, and its arrays.
                raise
            self._interrupted = False

        self.alone(uninterrupted, marked)

    def _settle(self) -> None:
        while self._withdrawn:
            self._abort(set(self._withdrawn[0].open), False)
            del self._withdrawn[0]

    def close(self) -> None:
        """From a signal handler during a step, it takes effect when the step ends."""
        self.closed = True
        self.alone(lambda: None)

    def _release(self) -> None:
        self._in_flight, self.requests = None, {}
        self.output_queue.take()
        self.model_runner.close()

    def check_open(self) -> None:
        if self.closed:
            raise RuntimeError(CLOSED)

    def check_awake(self) -> None:
        self.check_open()
        if self.asleep:
            raise RuntimeError(f"The engine is asleep ({sorted(self.asleep)}). Call wake_up().")
        self.model_runner.store.check()

    def unless_paused(
        self, function: Callable[..., object], *args: Any, waits: bool = True
    ) -> bool:
        """Like `alone`, but it idles and returns False while another thread has it asleep.

        After `sleep(level=2)` that lasts until the weights are back.
        """

        def attempt() -> bool:
            if self.sleeper is not None and not self.closed:
                if not (self.asleep or self.model_runner.store.lacks_weights):
                    self.sleeper = None
                elif waits and self.sleeper != threading.get_ident():
                    return False
            function(*args)
            return True

        if not (ran := self.alone(attempt)):
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        return ran

    def active_ids(self) -> set[str]:
        """Of the requests whose last output the caller has not yet had."""
        return self.alone(
            lambda: {*self.requests, *(o.request_id for o in self.output_queue.outputs)}
        )

    def check_unused(self, name: str) -> None:
        if name in self.requests or any(o.request_id == name for o in self.output_queue.outputs):
            message = f"Request id {name!r} is in use. Choose another, or abort it first."
            raise VLLMValidationError(message, parameter="request_id", value=name)

    def add(self, results: Iterable[Request | Exception], output_queue: OutputQueue) -> None:
        """Queues the jobs among what intake gave. Their ids must be unused."""
        self.change(
            self._add,
            [request for request in results if isinstance(request, Request)],
            output_queue,
        )

    def _add(self, requests: list[Request], output_queue: OutputQueue) -> None:
        self.statistics.queued(requests)
        for request in requests:
            request.output_queue, self.requests[request.input.request_id] = output_queue, request
            output_queue.open.add(request.input.request_id)
            for seq in request.sequences:
                self.scheduler.add(seq)

    def abort(self, request_ids: Iterable[str], *, report: bool = False) -> None:
        """With `report`, each gives a last output. Otherwise none of its outputs remains."""
        self.change(self._abort, set(request_ids), report)

    def _abort(self, names: set[str], report: bool) -> None:
        if not report:
            waiting = self.output_queue.outputs
            waiting[:] = [output for output in waiting if output.request_id not in names]
        for name in names & self.requests.keys():
            request = self.requests[name]
            request.deliver(request.cut_short() if report else [], last=True)
            self._end(request, aborted=True)

    def withdraw(self, output_queue: OutputQueue) -> None:
        """Aborts a caller's requests. The garbage collector may call this during a step."""
        self._withdrawn.append(output_queue)
        if not self._guard.busy:
            self.alone(lambda: None)

    def step(self) -> None:
        """Leaves each output in its request's outbox."""

        def if_awake() -> None:
            self.check_awake()
            self.change(self._step)

        self.alone(if_awake)

    def _step(self) -> None:
        if scheduled := self.scheduler.schedule():
            self.statistics.scheduled(scheduled)
        started = self.model_runner.execute_model(scheduled) if scheduled else None
        refused = self._complete()
        if scheduled and started:
            # What follows a refused token is not wanted.
            sequences = [None if seq in refused else seq for seq in scheduled.sampled]
            prompt_spans = zip(scheduled.prompt_spans, started.prompt_spans, strict=True)
            drawn = self.model_runner.sample_tokens(started, logits_edits(sequences))
            self._in_flight = InFlight(prompt_spans, sequences, drawn)
        if not self.args.async_scheduling:
            self._complete()

    def _complete(self) -> set[GenerationSequence]:
        """Hands out what is in flight, and returns the samples that refused their tokens."""
        if self._in_flight is None:
            return set()
        (prompt_spans, sequences, drawn), self._in_flight = self._in_flight, None
        for span, wait in prompt_spans:
            seq, positions = span.seq, span.positions
            if seq.removed:
                continue
            if (output := seq.request.read(positions, wait())) is None:
                seq.read_from = positions.start if seq.read_from is None else seq.read_from
                seq.wanted_positions = range(positions.stop, seq.wanted_positions.stop)
            else:
                seq.request.deliver([output], last=True)
                self.outcomes.update([Outcome.NOT_FINITE] if output.error else [])
                self._end(seq.request)
        if drawn is None:
            return set()
        given, refused, ended = hand_out(sequences, drawn, self.scheduler)
        self.generated_tokens += len(given)
        self.statistics.drew(given)
        for request in ended:
            self.outcomes.update(s.outcome for s in request.sequences if s.outcome)
            self._end(request)
        return refused

    def _end(self, request: Request, *, aborted: bool = False) -> None:
        for seq in request.sequences:
            if not seq.removed:
                self.scheduler.remove(seq)
        self.statistics.ended(request, aborted=aborted)
        request.output_queue.open.discard(request.input.request_id)
        del self.requests[request.input.request_id]
        request.sequences.clear()  # Breaks the cycle, so that its memory goes at once.

    def update_weights(self, weights: Any) -> None:
        """Requests go on under the new weights. A prompt that is half read is read again."""
        self.change(self._update_weights, self.model_runner.store.checked(weights))

    def _update_weights(self, update: Update) -> None:
        self.drop_cache()
        for seq in (seq for request in self.requests.values() for seq in request.sequences):
            if seq.wanted_positions and seq.read_from is not None:
                seq.wanted_positions = range(seq.read_from, seq.wanted_positions.stop)
        self.model_runner.forget_weights()
        self.model_runner.store.apply(update)

    def warmup(self, use_tqdm: BarOption) -> None:
        self.check_awake()
        tasks = self.model_runner.warmup_tasks(generates="generate" in self.config.supported_tasks)
        with open_bar(use_tqdm, len(tasks), "Compiling") as bar:
            for task in tasks:
                self.change(task)
                bar.update()

    def drop_cache(self) -> None:
        """Forgets all pages. The host has every token, so requests go on by recomputing."""
        scheduler: Scheduler[Any] = Scheduler(self.model_runner.limits, settings.WORDS)
        scheduler.preemptions = self.scheduler.preemptions
        scheduler.batch.adapters.pinned = self.scheduler.batch.adapters.pinned
        self._in_flight, self.scheduler = None, scheduler
        for request in list(self.requests.values()):
            for seq in request.sequences:
                seq.row = None
                if not (seq.removed or request.done):
                    scheduler.add(seq)
            if request.done:  # It was interrupted after its last output.
                self._end(request)
