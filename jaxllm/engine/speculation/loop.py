"""The engine's loop with drafts: guessed tokens that one step checks together."""

import math
from typing import Any

from jaxllm.engine.loop import Loop
from jaxllm.engine.requests.restrictions import logits_edits
from jaxllm.engine.speculation.drafts import Draft, checked_draft
from jaxllm.engine.speculation.speculator import Speculator
from jaxllm.runner.model_runner import ForwardOutput, ModelRunnerOutput
from jaxllm.runner.step.logits_edits import LogitsEdits
from jaxllm.scheduler.output import SchedulerOutput, SequenceUpdates


class SpeculativeLoop(Loop):
    """Adds drafts to the steps in which they pay. Such a step overlaps with no other."""

    def __init__(self, speculator: Speculator, *plain: Any) -> None:
        super().__init__(*plain)
        self.speculator = speculator
        self.runners += filter(None, [speculator.proposer.runner])
        self._statistics.expect_drafts(speculator.config.num_speculative_tokens)
        self._drafts: dict[Any, Draft] = {}  # Those of the step that is being run, by sequence.
        self._steps_since_drafts = math.inf

    def _needs_tokens(self) -> bool:
        return self.speculator.is_worth_waiting(self.scheduler)

    def _schedule(self) -> SchedulerOutput[Any] | None:
        scheduler, speculator = self.scheduler, self.speculator
        if self._pending:  # A draft needs every token that was sampled.
            return scheduler.schedule()
        scheduler.plan()
        lengths = scheduler.reserve_drafts(speculator.draft_lengths(*scheduler.room_for_drafts()))
        guesses = speculator.guesses(lengths, scheduler)
        self._drafts = {seq: checked_draft(seq, tokens) for seq, tokens in guesses.items()}
        scheduler.add_drafts({seq: draft.tokens for seq, draft in self._drafts.items()})
        return scheduler.commit()

    def _burst_from(self, scheduled: SchedulerOutput[Any]) -> list[SchedulerOutput[Any]]:
        """No draft is tried inside a burst, so bursts are short while drafts have been recent."""
        if self._drafts:
            self._steps_since_drafts = 0
        if self._drafts or self.speculator.proposer.runner:  # Its model may follow every step.
            return []
        steps = self.bursts.plan(self.scheduler, scheduled, self._steps_since_drafts)
        self._steps_since_drafts += len(steps) or 1
        return steps

    def _sample(self, scheduled: SchedulerOutput[Any], forward: ForwardOutput) -> ModelRunnerOutput:
        output = super()._sample(scheduled, forward)
        self.speculator.proposer.follow(scheduled, forward, output, self.scheduler)
        return output

    def _edits(self, scheduled: SchedulerOutput[Any]) -> LogitsEdits:
        drafts, self._drafts = self._drafts, {}
        if not drafts:
            return super()._edits(scheduled)
        edits = logits_edits([None if seq in drafts else seq for seq in scheduled.sampled])
        unused = {seq: iter(draft.edits) for seq, draft in drafts.items() if draft.edits}
        edits |= {n: next(unused[seq]) for n, seq in enumerate(scheduled.sampled) if seq in unused}
        return dict(sorted(edits.items()))

    def _process(
        self, scheduled: SchedulerOutput[Any], output: ModelRunnerOutput
    ) -> SequenceUpdates[Any]:
        updates = super()._process(scheduled, output)
        self.scheduler.drop_drafts(scheduled.drafts)
        return updates

    def update(self, updates: SequenceUpdates[Any]) -> None:
        ended = [*updates.finished, *(seq for seq in updates.rejected if seq.must_rewind)]
        super().update(updates)
        if ended:
            self.speculator.finish(ended)

    def reset(self) -> None:
        super().reset()
        self._drafts, self._steps_since_drafts = {}, math.inf
        self.speculator.reset()
