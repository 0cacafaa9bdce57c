"""The engine's loop: schedule a step, execute it, process its outputs, update the scheduler."""

from collections.abc import Generator, Iterable, Iterator, Set
from typing import Any

from jaxllm.engine.bursts import BurstPlanner
from jaxllm.engine.metrics.statistics import Statistics
from jaxllm.engine.output_processor import OutputProcessor
from jaxllm.engine.requests.restrictions import logits_edits
from jaxllm.engine.requests.routed_experts import RoutingLog
from jaxllm.runner.model_runner import ForwardOutput, ModelRunner, ModelRunnerOutput
from jaxllm.runner.step.logits_edits import LogitsEdits
from jaxllm.sampling import settings
from jaxllm.scheduler.output import SchedulerOutput, SequenceUpdates
from jaxllm.scheduler.scheduler import Scheduler

_Dispatched = Iterable[tuple[SchedulerOutput[Any], ModelRunnerOutput]]


class Loop:
    """Steps one model runner. With `overlaps`, the host reads a step while the next one runs."""

    def __init__(
        self, runner: ModelRunner, outputs: OutputProcessor, statistics: Statistics, overlaps: bool
    ) -> None:
        self.runner, self.runners = runner, [runner]
        self._outputs, self._statistics, self._overlaps = outputs, statistics, overlaps
        self.scheduler: Scheduler[Any] = Scheduler(runner.limits, settings.WORDS)
        self.bursts = BurstPlanner(runner)
        self._routing = runner.routed_shape and RoutingLog(runner.routed_shape, runner.limits)
        # The steps that are on the device, and whose tokens the host has not read yet.
        self._pending: _Dispatched | None = None
        self._awaited: Any = None  # The last of their results.

    def step(self) -> None:
        """Runs one step or one burst of steps, and leaves each output in its request's queue."""
        for _ in self.stages():
            pass

    def stages(self) -> Iterator[None]:
        """Does `step`, and yields before each wait for the device, which `is_ready` foretells."""
        if self._pending and self._needs_tokens():
            yield from self._finish_pending()
        if (scheduled := self._schedule()) is None:
            yield from self._finish_pending()
            return
        steps = self._burst_from(scheduled)
        if self._routing:
            for each in steps or [scheduled]:
                self._routing.expect(each, self.scheduler.batch.running)
        yield from self._run_burst(steps) if steps else self._run(scheduled)
        if scheduled.drafts or not self._overlaps:
            yield from self._finish_pending()

    @property
    def has_pending(self) -> bool:
        return self._pending is not None

    @property
    def is_ready(self) -> bool:
        """Whether the device has finished the steps that the host reads next."""
        return self._awaited is None or bool(self._awaited.is_ready())

    @property
    def checks_drafts(self) -> bool:
        """Whether a step with drafts is on the device. No sequence may be freed meanwhile."""
        return isinstance(self._pending, list) and bool(self._pending[0][0].drafts)

    def _needs_tokens(self) -> bool:
        """Says whether the next step should be scheduled only once the host has every token."""
        return False

    def _schedule(self) -> SchedulerOutput[Any] | None:
        return self.scheduler.schedule()

    def _run(self, scheduled: SchedulerOutput[Any]) -> Iterator[None]:
        self._statistics.record_step(scheduled)
        forward = self.runner.execute_model(scheduled)  # This does not wait for the device.
        moved = yield from self._finish_pending()  # The device runs meanwhile.
        self._sample(scheduled.without_sampling(moved), forward)

    def _sample(self, scheduled: SchedulerOutput[Any], forward: ForwardOutput) -> ModelRunnerOutput:
        output = self.runner.sample_tokens(forward, self._edits(scheduled))
        self._pending, self._awaited = [(scheduled, output)], self.runner.latest
        return output

    def _edits(self, scheduled: SchedulerOutput[Any]) -> LogitsEdits:
        return logits_edits(scheduled.sampled)

    def _burst_from(self, scheduled: SchedulerOutput[Any]) -> list[SchedulerOutput[Any]]:
        return self.bursts.plan(self.scheduler, scheduled)

    def _run_burst(self, steps: list[SchedulerOutput[Any]]) -> Iterator[None]:
        """Starts steps whose sampling needs none of the tokens that the host has yet to read."""
        runner = self.runner
        for scheduled in steps:
            self._statistics.record_step(scheduled)
        outputs = runner.execute_burst(steps, logits_edits(steps[0].sampled)) or [
            runner.sample_tokens(runner.execute_model(each), logits_edits(each.sampled))
            for each in steps
        ]
        yield from self._finish_pending()
        self._pending, self._awaited = zip(steps, outputs, strict=True), runner.latest

    def _finish_pending(self) -> Generator[None, None, Set[Any]]:
        """Processes the pending steps' outputs. Returns the sequences whose next draw is void."""
        if self._pending:
            yield
        pending, self._pending, self._awaited = self._pending, None, None
        moved: set[Any] = set()
        for scheduled, output in pending or ():
            if self._routing:
                self._routing.record(output.routed_experts)
            self.update(updates := self._process(scheduled, output))
            moved |= updates.rejected | updates.advanced
        return moved

    def _process(
        self, scheduled: SchedulerOutput[Any], output: ModelRunnerOutput
    ) -> SequenceUpdates[Any]:
        return self._outputs.process(scheduled, output)

    def update(self, updates: SequenceUpdates[Any]) -> None:
        """Frees the sequences that have ended, and steps back those that rejected a token."""
        self.scheduler.update_from_output(updates)

    def reset(self) -> None:
        """Forgets every sequence, and every page of the KV cache."""
        self._pending, self._awaited, self.scheduler = None, None, self.scheduler.emptied()
        if self._routing:
            self._routing.reset()
