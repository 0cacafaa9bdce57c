"""The loop: start a forward pass, complete the step before while it runs, then sample."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxllm.engine import startup
from jaxllm.engine.arg_utils import EngineArgs
from jaxllm.engine.completion import Outcome, Request, Sample
from jaxllm.engine.generation_config import GenerationConfig
from jaxllm.engine.intake import Intake
from jaxllm.engine.job import Job, Outbox
from jaxllm.engine.progress import BarOption, open_bar
from jaxllm.engine.restrictions import edits_for
from jaxllm.engine.statistics import Statistics
from jaxllm.engine.tokenizer import load_tokenizer
from jaxllm.errors import VLLMValidationError
from jaxllm.runner.reading import Found
from jaxllm.runner.runner import Drawn
from jaxllm.sampling import settings
from jaxllm.scheduler.plan import Reading
from jaxllm.scheduler.scheduler import Scheduler


class InFlight(NamedTuple):
    readings: Iterable[tuple[Reading[Any], Callable[[], list[Found]]]]
    samples: list[Sample | None]  # None for a draw that nobody wants.
    drawn: Drawn | None


class EngineCore:
    """What `LLM` and `LLMEngine` share."""

    def __init__(self, args: EngineArgs) -> None:
        self.args = dataclasses.replace(args)  # Checks fields that were assigned since.
        self.statistics = Statistics(self.args)
        args = startup.pinned(self.args)
        config, model = startup.describe_model(args)
        source = startup.model_source(args)
        self.generation = GenerationConfig.read(args, source, config.hf_config)
        self.tokenizer = load_tokenizer(args, config)
        self.runner, config = startup.start_runner(args, config, model)
        self.config = config = dataclasses.replace(config, model=self.args.model)
        store, eos_ids = self.runner.store, self.generation.eos_ids
        self.intake = Intake(args, config, source, store, self.tokenizer, eos_ids)
        self.scheduler: Scheduler[Any] = Scheduler(self.runner.limits, settings.WORDS)
        self.requests: dict[str, Job] = {}
        self.outbox = Outbox()  # `LLMEngine`'s. Each call of `LLM` has its own.
        self.outcomes: collections.Counter[Outcome] = collections.Counter()  # Not yet warned of.
        self.generated_tokens = 0
        self._in_flight: InFlight | None = None
        self.asleep: set[str] = set()  # The tags of `wake_up`.
        self._busy = self._interrupted = False
        self._withdrawn: list[str] = []  # While it was busy.

    def active_ids(self) -> set[str]:
        """Of the requests whose last output the caller has not yet had."""
        return self.requests.keys() | {output.request_id for output in self.outbox.outputs}

    def check_unused(self, name: str) -> None:
        if name in self.requests or any(o.request_id == name for o in self.outbox.outputs):
            message = f"Request id {name!r} is in use. Choose another, or abort it first."
            raise VLLMValidationError(message, parameter="request_id", value=name)

    def add(self, results: Iterable[Job | Exception], outbox: Outbox) -> None:
        """Queues the jobs among what intake gave. Their ids must be unused."""
        jobs = [job for job in results if isinstance(job, Job)]
        self.statistics.queued(jobs)
        with self._changing_state():
            for job in jobs:
                job.outbox = outbox
                outbox.open.add(job.ticket.request_id)
                self.requests[job.ticket.request_id] = job
                for sample in job.samples:
                    self.scheduler.add(sample)

    def abort(self, request_ids: Iterable[str], *, report: bool = False) -> None:
        """With `report`, each gives a last output. Otherwise none of its outputs remains."""
        names = set(request_ids)
        if not report:
            self.outbox.outputs = [o for o in self.outbox.outputs if o.request_id not in names]
        with self._changing_state():
            for name in names & self.requests.keys():
                job = self.requests[name]
                if report:
                    job.outbox.outputs += job.cut_short()
                self._end(job, aborted=True)

    def withdraw(self, outbox: Outbox) -> None:
        """Aborts a caller's requests. The garbage collector may call this during a step."""
        if self._busy:
            self._withdrawn += outbox.open
        else:
            self.abort(outbox.open)

    def check_awake(self) -> None:
        if self.asleep:
            raise RuntimeError(f"The engine is asleep ({sorted(self.asleep)}). Call wake_up().")
        self.runner.store.check()

    def step(self) -> None:
        """Leaves each output in its request's outbox."""
        self.check_awake()
        with self._changing_state():
            if plan := self.scheduler.schedule():
                self.statistics.scheduled(plan)
            started = self.runner.submit(plan) if plan else None
            refused = self._complete()
            if plan and started:
                # What follows a refused token is not wanted.
                samples = [None if sample in refused else sample for sample in plan.sampled]
                readings = zip(plan.readings, started.readings, strict=True)
                drawn = self.runner.sample(started, edits_for(samples))
                self._in_flight = InFlight(readings, samples, drawn)
            if not self.args.async_scheduling:
                self._complete()

    def _complete(self) -> set[Sample]:
        """Hands out what is in flight, and returns the samples that refused their tokens."""
        if self._in_flight is None:
            return set()
        (readings, samples, drawn), self._in_flight = self._in_flight, None
        for reading, wait in readings:
            seq, positions = reading.seq, reading.positions
            if seq.removed:
                continue
            if (output := seq.request.read(positions, wait())) is None:
                seq.read_from = positions.start if seq.read_from is None else seq.read_from
                seq.unread = range(positions.stop, seq.unread.stop)
            else:
                seq.request.outbox.outputs.append(output)
                self._end(seq.request)
        return self._hand_out(samples, drawn) if drawn else set()

    def _hand_out(self, samples: list[Sample | None], drawn: Drawn) -> set[Sample]:
        """Tokens that an exception takes back are sampled again, to the same."""
        quiet, live = [], []
        tokens = np.asarray(drawn.tokens).tolist()
        for row, (sample, token) in enumerate(zip(samples, tokens, strict=False)):
            if sample is None or sample.removed:  # It may have ended while its token was made.
                continue
            plain = token >= 0 and token not in sample.request.stop_ids
            if plain and len(sample.output) < sample.quiet_tokens:
                sample.output.append(token)  # Nothing else changes, so it is never taken back.
                quiet.append(sample)
            else:
                live.append((sample, token, row))
        if drawn.report or drawn.states:
            drawn = jax.device_get(drawn)
        marks = {sample: sample.mark() for sample, _, _ in live}
        try:
            refused = {sample for sample, token, _ in live if not sample.admits(token)}
            for sample in refused:
                self.scheduler.redraw(sample)
            outputs = self._advance([draw for draw in live if draw[0] not in refused], drawn)
        except BaseException:
            for sample, mark in marks.items():
                sample.rewind(mark)
            for request in {sample.request for sample in marks}:
                request.recount()
            raise
        for request, its_outputs in outputs.items():
            request.outbox.outputs += its_outputs
        given = quiet + [sample for sample in marks if sample not in refused]
        self.generated_tokens += len(given)
        self.statistics.drew(given)
        for request in outputs:
            if not request.unfinished:
                self.outcomes.update(s.outcome for s in request.samples if s.outcome)
                self._end(request)
        return refused

    def _advance(
        self, live: list[tuple[Sample, int, int]], drawn: Drawn
    ) -> dict[Request, list[Any]]:
        """Appends the tokens, each with its row of `drawn`. Returns what there is to show."""
        advanced: dict[Request, list[Sample]] = {}
        for sample, token, row in live:
            if sample.append(token, drawn, row):
                advanced.setdefault(sample.request, []).append(sample)
                if sample.finish_reason:
                    self.scheduler.remove(sample)
        return {request: request.outputs(samples) for request, samples in advanced.items()}

    def _end(self, job: Job, *, aborted: bool = False) -> None:
        del self.requests[job.ticket.request_id]
        job.outbox.open.discard(job.ticket.request_id)
        for sample in job.samples:
            if not sample.removed:
                self.scheduler.remove(sample)
        self.statistics.ended(job, aborted=aborted)
        job.samples.clear()  # Breaks the cycle, so that its memory goes at once.

    def update_weights(self, weights: Any) -> None:
        """Requests go on under the new weights. A prompt that is half read is read again."""
        update = self.runner.store.checked(weights)
        with self._changing_state():
            self.drop_cache()
            for seq in (seq for job in self.requests.values() for seq in job.samples):
                if seq.unread and seq.read_from is not None:
                    seq.unread = range(seq.read_from, seq.unread.stop)
            self.runner.forget_weights()
            self.runner.store.apply(update)

    def warmup(self, use_tqdm: BarOption) -> None:
        self.check_awake()
        tasks = self.runner.warmup_tasks(generates="generate" in self.config.supported_tasks)
        with self._changing_state(), open_bar(use_tqdm, len(tasks), "Compiling") as bar:
            for task in tasks:
                task()
                bar.update()

    def drop_cache(self) -> None:
        """Forgets all pages. The host has every token, so requests go on by recomputing."""
        self._in_flight, old = None, self.scheduler
        self.scheduler = Scheduler(self.runner.limits, settings.WORDS)
        self.scheduler.preemptions = old.preemptions
        self.scheduler.batch.adapters.pinned = old.batch.adapters.pinned
        for job in list(self.requests.values()):
            if not (running := [sample for sample in job.samples if not sample.removed]):
                self._end(job)  # It was interrupted after its last output.
            for sample in running:
                self.scheduler.add(sample)

    @contextlib.contextmanager
    def _changing_state(self) -> Iterator[None]:
        """An exception or Ctrl-C inside leaves a mark, and the next entry starts from the host."""
        self._busy = True
        try:
            if self._interrupted:
                self.drop_cache()
                if "kv_cache" not in self.asleep:
                    self.runner.reset()
            self._interrupted = True
            yield
            while self._withdrawn:
                if job := self.requests.get(self._withdrawn.pop()):
                    self._end(job, aborted=True)
            self._interrupted = False
        finally:
            self._busy = False
