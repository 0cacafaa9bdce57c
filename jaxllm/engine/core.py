"""The loop: start a forward pass, complete the step before while it runs, then sample."""

import collections
import contextlib
import dataclasses
from collections.abc import Iterable, Iterator

import jax
import numpy as np

from jaxllm.engine import startup
from jaxllm.engine.arg_utils import EngineArgs
from jaxllm.engine.completion import Outcome, Request, Sample
from jaxllm.engine.generation_config import GenerationConfig
from jaxllm.engine.intake import Intake
from jaxllm.engine.progress import BarOption, open_bar
from jaxllm.engine.restrictions import edits_for
from jaxllm.engine.tokenizer import load_tokenizer
from jaxllm.errors import VLLMValidationError
from jaxllm.outputs import RequestOutput
from jaxllm.sampling import settings
from jaxllm.scheduler.scheduler import Scheduler

InFlight = tuple[list[Sample | None], jax.Array]  # None for a draw that nobody wants.


class EngineCore:
    """What `LLM` and `LLMEngine` share."""

    def __init__(self, args: EngineArgs) -> None:
        self.args = dataclasses.replace(args)  # Checks fields that were assigned since.
        args = startup.pinned(self.args)
        config, model = startup.describe_model(args)
        self.generation = GenerationConfig.read(args, startup.model_source(args), config.hf_config)
        self.tokenizer = load_tokenizer(args, config.hf_config)
        self.runner = startup.start_runner(args, config, model)
        self.config = dataclasses.replace(config, max_model_len=self.runner.limits.max_model_len)
        self.intake = Intake(args, self.config, self.tokenizer, self.generation.eos_ids)
        self.scheduler: Scheduler[Sample] = Scheduler(self.runner.limits, settings.WORDS)
        self.requests: dict[str, Request] = {}
        self.undelivered: list[RequestOutput] = []  # Left by `generate`, or by an interruption.
        self.outcomes: collections.Counter[Outcome] = collections.Counter()  # Not yet warned of.
        self.generated_tokens = 0
        self._in_flight: InFlight | None = None
        self._interrupted = False

    def active_ids(self) -> set[str]:
        """Of the requests whose last output the caller has not yet had."""
        return self.requests.keys() | {output.request_id for output in self.undelivered}

    def check_unused(self, name: str) -> None:
        if name in self.requests or any(o.request_id == name for o in self.undelivered):
            message = f"Request id {name!r} is in use. Choose another, or abort it first."
            raise VLLMValidationError(message, parameter="request_id", value=name)

    def add(self, requests: list[Request]) -> None:
        """Their ids must be unused."""
        with self._changing_state():
            for request in requests:
                self.requests[request.request_id] = request
                for sample in request.samples:
                    self.scheduler.add(sample)

    def abort(self, request_ids: Iterable[str]) -> None:
        names = set(request_ids)
        self.undelivered = [o for o in self.undelivered if o.request_id not in names]
        with self._changing_state():
            for name in names & self.requests.keys():
                for sample in self.requests.pop(name).samples:
                    self.scheduler.remove(sample)

    def step(self) -> list[RequestOutput]:
        older = len(self.undelivered)
        with self._changing_state():
            plan = self.scheduler.schedule()
            scores = self.runner.submit(plan) if plan else None
            refused = self._complete()
            if plan and scores:
                # What follows a refused token is not wanted.
                samples = [None if sample in refused else sample for sample in plan.sampled]
                self._in_flight = samples, self.runner.sample(scores, edits_for(samples))
            if not self.args.async_scheduling:
                self._complete()
        outputs, self.undelivered = self.undelivered[older:], self.undelivered[:older]
        return outputs

    def _complete(self) -> set[Sample]:
        """Hands out the tokens in flight, and returns the samples that refused theirs.

        Tokens that an exception takes back are sampled again, to the same.
        """
        if self._in_flight is None:
            return set()
        (samples, tokens), self._in_flight, live = self._in_flight, None, []
        for sample, token in zip(samples, np.asarray(tokens).tolist(), strict=False):
            if sample is None or sample.removed:  # It may have ended while its token was made.
                continue
            if len(sample.output) < sample.quiet_tokens and token not in sample.request.stop_ids:
                sample.output.append(token)  # Nothing else changes, so it is never taken back.
            else:
                live.append((sample, token))
            self.generated_tokens += 1
        marks = [sample.mark() for sample, _ in live]
        try:
            refused = {sample for sample, token in live if not sample.admits(token)}
            for sample in refused:
                self.scheduler.redraw(sample)
            outputs, ended = self._advance([pair for pair in live if pair[0] not in refused])
        except BaseException:
            for (sample, _), mark in zip(live, marks, strict=True):
                sample.rewind(mark)
            for request in {sample.request for sample, _ in live}:
                request.recount()
                self.requests[request.request_id] = request
            raise
        self.undelivered += outputs
        for request in ended:
            if request.rules:
                self.outcomes.update(s.outcome for s in request.samples if s.outcome)
            request.samples.clear()  # Breaks the cycle, so that its memory goes at once.
        return refused

    def _advance(self, live: list[tuple[Sample, int]]) -> tuple[list[RequestOutput], list[Request]]:
        """Appends the tokens. Returns what there is to report, and the requests that ended."""
        advanced: dict[Request, list[Sample]] = {}
        for sample, token in live:
            if sample.append(token):
                advanced.setdefault(sample.request, []).append(sample)
                if sample.finish_reason:
                    self.scheduler.remove(sample)
        outputs, ended = [], []
        for request, its_samples in advanced.items():
            outputs += request.outputs(its_samples)
            if not request.unfinished:
                ended.append(self.requests.pop(request.request_id))
        return outputs, ended

    def warmup(self, use_tqdm: BarOption) -> None:
        tasks = self.runner.warmup_tasks()
        with self._changing_state(), open_bar(use_tqdm, len(tasks), "Compiling") as bar:
            for task in tasks:
                task()
                bar.update()

    def drop_cache(self) -> None:
        """Forgets all pages. The host has every token, so requests go on by recomputing."""
        self._in_flight = None
        self.scheduler = Scheduler(self.runner.limits, settings.WORDS)
        for request in self.requests.values():
            for sample in request.samples:
                if not sample.finish_reason:
                    self.scheduler.add(sample)

    @contextlib.contextmanager
    def _changing_state(self) -> Iterator[None]:
        """An exception or Ctrl-C inside leaves a mark, and the next entry starts from the host."""
        if self._interrupted:
            self.drop_cache()
            self.runner.reset()
        self._interrupted = True
        yield
        self._interrupted = False
