"""Decides how many decode steps go to the device at once, as a burst.

A burst saves the host's time. But the host learns of a stop up to two bursts late, and a new
request waits as long. So a burst has several steps only where that is expected to cost less than it
saves. The decision rests on no timing, so a script forms the same batches in every run.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from jaxllm.engine.requests.sequence import GenerationSequence
from jaxllm.runner.cost import StepCost
from jaxllm.runner.model_runner import ModelRunner
from jaxllm.runner.step.bursts import MOST_LOGPROBS
from jaxllm.scheduler.output import SchedulerOutput
from jaxllm.scheduler.scheduler import Scheduler

# Where the host's time is a smaller share of a step's, a burst would only hold outputs back.
_LEAST_SHARE = 1 / 8
_SURPLUS = 1.5  # A stop wastes so many bursts on average: half of its own, and the next.
_HIDDEN_GAIN = 0.02  # What a burst saves of a card's step behind which the host's work hides.
# A card with so many multiprocessors reads its memory several times as fast as a T4 or an L4.
_FAST_CORES, _FAST_CARD = 100, 4


class BurstPlanner:
    """Extends a step that only decodes into a burst, if no request needs the host meanwhile."""

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner

    @functools.cached_property
    def _cost(self) -> StepCost:
        return StepCost(self._runner)

    def plan(
        self, scheduler: Scheduler[Any], first: SchedulerOutput[Any], undisturbed: float = math.inf
    ) -> list[SchedulerOutput[Any]]:
        """Returns the burst that begins with the step just scheduled, or no steps if it has none.

        `undisturbed` counts the steps since the host last had a reason to come between two.
        """
        if not (first.only_decodes and self._runner.runs_bursts_of(len(first.rows))):
            return []
        sequences: list[Any] = first.sampled
        share = self._host_share(len(sequences), int(first.positions.sum()))
        if not (lengths := self._lengths(share)) or any(map(_needs_host, sequences)):
            return []
        if (most := scheduler.room_for_steps(first, lengths[-1])) > 1:
            # Something that has not happened for n steps is expected once in the next n.
            calm = min([undisturbed, *(len(seq.output) for seq in sequences if _may_stop(seq))])
            most = int(min(most, max(calm * self._gain(share) / _SURPLUS, 1)))
        count = max(n for n in lengths if n <= most)
        return [first, *scheduler.schedule_ahead(first, count - 1)]

    def warmup_tasks(self) -> list[Callable[[], object]]:
        """Lists tasks that compile the bursts which a few sequences may get."""
        return self._runner.burst_warmup_tasks(self._lengths(self._host_share(1, 0)))

    def _host_share(self, sequences: int, positions: int) -> float:
        """Divides the host's time for a single step by the device's, given all their contexts."""
        cost, is_fast = self._cost, self._runner.hardware.cores >= _FAST_CORES
        host = cost.overhead * (_FAST_CARD if is_fast else 1)
        return host / (cost.of(sequences) + cost.per_position * positions)

    def _lengths(self, share: float) -> list[int]:
        """Lists the numbers of steps that a burst may have, in ascending order."""
        most, on_gpu = self._runner.limits.max_burst, self._runner.hardware.is_gpu
        if share < _LEAST_SHARE:  # On a CPU, compiling the program would cost more than it saves.
            return [1] if on_gpu else []
        return [1, most] if on_gpu else [*range(1, most + 1)]  # A card has a program for each.

    def _gain(self, share: float) -> float:
        """Returns how much of a step's time a burst saves. A CPU works for the host too."""
        return min(max(share - 1, _HIDDEN_GAIN) if self._runner.hardware.is_gpu else share, 1)


def _may_stop(seq: GenerationSequence) -> bool:
    """Says whether a sequence may end before its limit."""
    params = seq.options.params
    return bool(seq.options.stop_ids or params.stop or params.repetition_detection)


def _needs_host(seq: GenerationSequence) -> bool:
    """Says whether a sequence's logits are edited, or it wants more than a few logprobs back."""
    if seq.sampled_sites or seq.options.params.entropy:
        return True
    if (logits := seq.options.logits_options) is None:
        return False
    if logits.changes_logits or logits.named or (logits.top or 0) > MOST_LOGPROBS:
        return True
    if (rules := seq.options.rules) is None:
        return False
    restricts = rules.constraint or rules.allowed is not None or rules.bans or seq.thinking
    return bool(restricts or len(seq.output) < rules.min_tokens)
