"""The engine's loop: schedule a step, execute it, process its outputs, update the scheduler."""

from collections.abc import Iterable, Set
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

    def step(self) -> None:
        """Runs one step or one burst of steps, and leaves each output in its request's queue."""
        if (scheduled := self._schedule()) is None:
            self._finish_pending()
            return
        steps = self._burst_from(scheduled)
        if self._routing:
            for each in steps or [scheduled]:
                self._routing.expect(each, self.scheduler.batch.running)
        if steps:
            self._run_burst(steps)
        else:
            self._run(scheduled)
        if not self._overlaps:
            self._finish_pending()

    def _schedule(self) -> SchedulerOutput[Any] | None:
        return self.scheduler.schedule()

    def _run(self, scheduled: SchedulerOutput[Any]) -> None:
        self._statistics.record_step(scheduled)
        forward = self.runner.execute_model(scheduled)  # This does not wait for the device.
        moved = self._finish_pending()  # This processes the previous step while the device runs.
        self._sample(scheduled.without_sampling(moved), forward)

    def _sample(self, scheduled: SchedulerOutput[Any], forward: ForwardOutput) -> ModelRunnerOutput:
        output = self.runner.sample_tokens(forward, self._edits(scheduled))
        self._pending = [(scheduled, output)]
        return output

    def _edits(self, scheduled: SchedulerOutput[Any]) -> LogitsEdits:
        return logits_edits(scheduled.sampled)

    def _burst_from(self, scheduled: SchedulerOutput[Any]) -> list[SchedulerOutput[Any]]:
        return self.bursts.plan(self.scheduler, scheduled)

    def _run_burst(self, steps: list[SchedulerOutput[Any]]) -> None:
        """Starts steps whose sampling needs none of the tokens that the host has yet to read."""
        runner = self.runner
        for scheduled in steps:
            self._statistics.record_step(scheduled)
        outputs = runner.execute_burst(steps, logits_edits(steps[0].sampled)) or [
            runner.sample_tokens(runner.execute_model(each), logits_edits(each.sampled))
            for each in steps
        ]
        self._finish_pending()
        self._pending = zip(steps, outputs, strict=True)

    def _finish_pending(self) -> Set[Any]:
        """Processes the pending steps' outputs. Returns the sequences whose next draw is void."""
        pending, self._pending = self._pending, None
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
        self._pending, self.scheduler = None, self.scheduler.emptied()
        if self._routing:
            self._routing.reset()
