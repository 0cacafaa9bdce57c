"""Drafts with the multi-token prediction head of a Qwen3.5 or a Qwen3-Next.

At each position the head reads the target's final hidden state and the next token, and predicts the
token after that. It needs those states, so it follows each of the target's steps, and keeps its
keys and values in pages of the same numbers. A shared prefix's last position then has the next
token of whoever computed it, which can only make a draft worse.
"""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxllm.engine.requests.sequence import GenerationSequence
from jaxllm.engine.speculation.cost import StepCost
from jaxllm.engine.speculation.proposer import Guess, Proposer, Track, model_guess
from jaxllm.runner.head_runner import HeadRunner
from jaxllm.runner.model_runner import ForwardOutput, ModelRunnerOutput
from jaxllm.scheduler.output import LAST_SAMPLED, SchedulerOutput
from jaxllm.scheduler.scheduler import Scheduler


class MTPProposer(Proposer):
    runner: HeadRunner

    def __init__(self, runner: HeadRunner) -> None:
        self.runner, cost = runner, StepCost(runner)
        self.pass_cost = cost.of_a_pass
        self.token_cost = cost.per_token
        self.reset()

    def reset(self) -> None:
        self._states: jax.Array | None = None  # The head's, for each draw of the last step.
        self._draws: dict[tuple[Any, int], int] = {}  # By sequence and the position of its input.

    def follow(
        self,
        scheduled: SchedulerOutput[Any],
        forward: ForwardOutput,
        output: ModelRunnerOutput,
        scheduler: Scheduler[Any],
    ) -> None:
        following = np.roll(scheduled.token_ids, -1)
        ends = scheduled.run_starts + scheduled.run_lengths
        for end in np.setdiff1d(ends - 1, scheduled.sampled_tokens).tolist():
            seq = scheduler.batch.running.get(scheduled.rows[end])
            after = scheduled.positions[end] + 1
            following[end] = seq.tokens(after, after + 1)[0] if seq and after < len(seq) else 0
        following[scheduled.sampled_tokens] = LAST_SAMPLED
        if scheduled.drafts:  # The host is about to wait for these tokens anyway.
            following[scheduled.sampled_tokens] = np.asarray(output.tokens)[
                : len(scheduled.sampled)
            ]
        step = dataclasses.replace(scheduled, token_ids=following, adapter_loads={})
        self._states = self.runner.follow(step, forward.residuals[max(forward.residuals)])
        positions = scheduled.positions[scheduled.sampled_tokens].tolist()
        self._draws = {
            key: n for n, key in enumerate(zip(scheduled.sampled, positions, strict=True))
        }

    def guess(self, seq: GenerationSequence, track: Track, most: int) -> Guess:
        return model_guess(track, most)

    def propose(
        self, lengths: dict[GenerationSequence, int], scheduler: Scheduler[Any]
    ) -> dict[GenerationSequence, list[int]]:
        # The longest come first, so each pass serves the first so many.
        ready = [seq for seq in lengths if (seq, len(seq) - 2) in self._draws]
        ready.sort(key=lengths.__getitem__, reverse=True)
        if not ready or (states := self._states) is None:
            return {}
        sources, drawn = np.array([self._draws[seq, len(seq) - 2] for seq in ready]), []
        for depth in range(lengths[ready[0]]):
            active = [seq for seq in ready if lengths[seq] > depth]
            step = scheduler.one_token_each(active, [len(seq) - 2 + depth for seq in active])
            states, tokens = self.runner.draft(step, states, sources[: len(active)], runs=depth > 0)
            sources = np.arange(len(active))
            drawn.append(tokens)
        columns = [np.asarray(tokens).tolist() for tokens in drawn]
        return {
            seq: [max(column[n], 0) for column in columns[: lengths[seq]]]
            for n, seq in enumerate(ready)
        }
