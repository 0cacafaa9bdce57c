"""The engine's loop: schedule a step, execute it, process its outputs, update the scheduler."""

from collections.abc import Set
from typing import Any

from jaxllm.engine.metrics.statistics import Statistics
from jaxllm.engine.output_processor import OutputProcessor
from jaxllm.engine.requests.restrictions import logits_edits
from jaxllm.runner.model_runner import ForwardOutput, ModelRunner, ModelRunnerOutput
from jaxllm.runner.step.logits_edits import LogitsEdits
from jaxllm.sampling import settings
from jaxllm.scheduler.output import SchedulerOutput, SequenceUpdates
from jaxllm.scheduler.scheduler import Scheduler


class Loop:
    """Steps one model runner. With `overlaps`, the host reads a step while the next one runs."""

    def __init__(
        self, runner: ModelRunner, outputs: OutputProcessor, statistics: Statistics, overlaps: bool
    ) -> None:
        self.runner, self.runners = runner, [runner]
        self._outputs, self._statistics, self._overlaps = outputs, statistics, overlaps
        self.scheduler: Scheduler[Any] = Scheduler(runner.limits, settings.WORDS)
        # The step that is on the device, and whose tokens the host has not read yet.
        self._pending: tuple[SchedulerOutput[Any], ModelRunnerOutput] | None = None

    def step(self) -> None:
        """Runs one step, and leaves each output in its request's queue."""
        if (scheduled := self._schedule()) is None:
            self._finish_pending()
            return
        self._statistics.record_step(scheduled)
        forward = self.runner.execute_model(scheduled)  # This does not wait for the device.
        moved = self._finish_pending()  # This processes the previous step while the device runs.
        self._sample(scheduled.without_sampling(moved), forward)
        if not self._overlaps:
            self._finish_pending()

    def _schedule(self) -> SchedulerOutput[Any] | None:
        return self.scheduler.schedule()

    def _sample(self, scheduled: SchedulerOutput[Any], forward: ForwardOutput) -> None:
        self._pending = scheduled, self.runner.sample_tokens(forward, self._edits(scheduled))

    def _edits(self, scheduled: SchedulerOutput[Any]) -> LogitsEdits:
        return logits_edits(scheduled.sampled)

    def _finish_pending(self) -> Set[Any]:
        """Processes the pending step's outputs. Returns the sequences whose next draw is void."""
        if self._pending is None:
            return set()
        (scheduled, output), self._pending = self._pending, None
        self.update(updates := self._process(scheduled, output))
        return updates.rejected | updates.advanced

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
