"""Drafts with a smaller model, which has a scheduler and a KV cache of its own.

A shadow sequence follows each of the target's, and catches up only when a draft is wanted, so the
model costs nothing while it is not used. A shadow samples with its original's noise, which makes
the two agree far more often than a greedy draft would.
"""

import itertools
from collections.abc import Collection
from typing import Any

import numpy as np

from jaxllm.engine.requests.sequence import GenerationSequence
from jaxllm.engine.speculation.proposer import Guess, Proposer, Track, model_guess
from jaxllm.runner.cost import StepCost
from jaxllm.runner.model_runner import ModelRunner
from jaxllm.sampling import settings
from jaxllm.scheduler.output import SequenceUpdates
from jaxllm.scheduler.scheduler import Scheduler
from jaxllm.scheduler.sequence import Ints, Sequence, common_length

_CATCHING_UP_SHARE = 0.25  # The most that it may cost, of the time that a sequence has left to run.


class DraftModelProposer(Proposer):
    runner: ModelRunner

    def __init__(self, runner: ModelRunner, target: StepCost, target_vocab: int) -> None:
        self.runner, cost = runner, StepCost(runner)
        self.pass_cost = cost.of_a_pass
        self.token_cost, self._target_step = cost.per_token, max(target.of(1), target.overhead)
        self._vocab = min(runner.store.skeleton.dimensions.vocab, target_vocab)
        self._numbers = itertools.count()
        self.reset()

    def reset(self) -> None:
        self.scheduler: Scheduler[Sequence] = Scheduler(self.runner.limits, settings.WORDS)
        self._shadows: dict[GenerationSequence, Sequence] = {}

    def finish(self, sequences: Collection[Any]) -> None:
        shadows = [self._shadows.pop(seq) for seq in sequences if seq in self._shadows]
        for shadow in shadows:
            shadow.finish_reason = "stop"
        self.scheduler.update_from_output(SequenceUpdates(shadows, set()))

    def guess(self, seq: GenerationSequence, track: Track, most: int) -> Guess:
        behind = len(seq) - len(self._shadows.get(seq, ()))
        allowed = _CATCHING_UP_SHARE * (seq.limit - len(seq)) * self._target_step
        if behind * self.token_cost > allowed or not self._has_room(seq, most):
            return Guess([], [])
        return model_guess(track, most)

    def _has_room(self, seq: GenerationSequence, count: int) -> bool:
        limits, length = self.runner.limits, len(seq) + count
        if length > limits.max_model_len:
            return False
        if seq in self._shadows:
            return True
        lengths = length, *(len(other) for other in self._shadows if other.row is not None)
        pages = sum(limits.pages_for_one(each) + 1 for each in lengths)
        return len(lengths) <= limits.max_seqs and pages <= limits.pages_per_group

    def propose(
        self, lengths: dict[GenerationSequence, int], scheduler: Scheduler[Any]
    ) -> dict[GenerationSequence, list[int]]:
        self.finish([seq for seq in self._shadows if seq.row is None])
        shadows = {s: self._shadow(s, n) for s, n in lengths.items() if self._has_room(s, n)}
        self._run()
        drafts = {}
        for seq, shadow in shadows.items():
            tokens = shadow.tokens(len(seq), len(shadow)).tolist()
            drafts[seq] = list(itertools.takewhile(range(self._vocab).__contains__, tokens))
        # One that was preempted may have put pages with its draft in the prefix cache.
        self.finish([s for s, its in self._shadows.items() if its.row is None or its.preemptions])
        return drafts

    def _shadow(self, seq: GenerationSequence, count: int) -> Sequence:
        """Returns a sequence's shadow, with its tokens and room for `count` more."""
        if (shadow := self._shadows.get(seq)) is None:
            self._shadows[seq] = shadow = Sequence(
                prompt=self._tokens(seq, 0),
                limit=len(seq) + count,
                queue_order=(0, 0.0, next(self._numbers)),
                sampling=seq.sampling,
                cache_salt=seq.cache_salt,
                steps_back=True,
            )
            self.scheduler.add(shadow)
            return shadow
        output = self._tokens(seq, len(shadow.prompt)).tolist()
        unchanged = len(shadow.prompt) + common_length(shadow.output, output)
        shadow.output, shadow.limit, shadow.sampling = output, len(seq) + count, seq.sampling
        assert shadow.row is not None
        self.scheduler.batch.resume(shadow.row, unchanged)
        self.scheduler.batch.limit[shadow.row] = shadow.limit
        return shadow

    def _tokens(self, seq: GenerationSequence, start: int) -> Ints:
        """Returns a sequence's tokens from `start` on, with ids that the draft model has."""
        return np.minimum(seq.tokens(start, len(seq)), self._vocab - 1)

    def _run(self) -> None:
        """Steps until every shadow has its draft, and reads each step while the next one runs."""
        pending: tuple[list[Any], Any] | None = None  # A step's shadows, and their tokens.
        while True:
            if scheduled := self.scheduler.schedule():
                output = self.runner.sample_tokens(self.runner.execute_model(scheduled), {})
            if pending:
                for shadow, token in zip(pending[0], np.asarray(pending[1]).tolist(), strict=False):
                    shadow.output.append(token)
            if not (scheduled or pending):
                return
            pending = (
                (scheduled.sampled, output.tokens) if scheduled and scheduled.sampled else None
            )
