"""Drafts with a head: Qwen's multi-token prediction head, EAGLE-3 or DFlash.

A head needs its target's hidden states, so it follows each of the target's steps, and keeps its
keys and values in pages of the same numbers. A draft uses the pages that are reserved for checking
it, and the step that does so overwrites what the draft left there.
"""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxllm.engine.requests.sequence import GenerationSequence
from jaxllm.engine.speculation.proposer import Evidence, Guess, Proposer, Track
from jaxllm.runner.cost import StepCost
from jaxllm.runner.head_runner import HeadRunner
from jaxllm.runner.model_runner import ForwardOutput, ModelRunnerOutput
from jaxllm.scheduler.output import LAST_SAMPLED, LONG, SchedulerOutput
from jaxllm.scheduler.scheduler import Scheduler
from jaxllm.scheduler.sequence import Ints
from pallas_kernels.attention.base import expand

Lengths = dict[GenerationSequence, int]
Drafts = dict[GenerationSequence, list[int]]

# How often a head is right depends on how far it has gone beyond the target's states.
_DEPTHS = [Evidence(f"depth {n}", 0.8) for n in range(64)]


class HeadProposer(Proposer):
    """What the two ways of drafting with a head share."""

    runner: HeadRunner

    def __init__(self, runner: HeadRunner) -> None:
        self.runner, self._cost = runner, StepCost(runner)
        self.token_cost = self._cost.per_token
        self.reset()

    def reset(self) -> None:
        self._followed: jax.Array | None = None  # What the head made of the last step.
        # The index of each of that step's draws, by sequence and the position of its input.
        self._draws: dict[tuple[Any, int], int] = {}

    def follow(
        self,
        scheduled: SchedulerOutput[Any],
        forward: ForwardOutput,
        output: ModelRunnerOutput,
        scheduler: Scheduler[Any],
    ) -> None:
        step = dataclasses.replace(scheduled, token_ids=self._inputs(scheduled, output, scheduler))
        self._followed = self.runner.follow(step, forward.residuals)
        positions = scheduled.positions[scheduled.sampled_tokens].tolist()
        self._draws = {
            key: n for n, key in enumerate(zip(scheduled.sampled, positions, strict=True))
        }

    def _inputs(
        self, scheduled: SchedulerOutput[Any], output: ModelRunnerOutput, scheduler: Scheduler[Any]
    ) -> Ints:
        """Returns the ids [tokens] that the head reads beside the states of the target's step."""
        return scheduled.token_ids

    def guess(self, seq: GenerationSequence, track: Track, most: int) -> Guess:
        return Guess(_DEPTHS[:most])

    def propose(self, lengths: Lengths, scheduler: Scheduler[Any]) -> Drafts:
        ready = [seq for seq in lengths if self._has_followed(seq, scheduler)]
        ready.sort(key=lengths.__getitem__, reverse=True)
        drafts = self._drafts({seq: lengths[seq] for seq in ready}, scheduler) if ready else {}
        # The sampler gives a negative id for logits that are not finite.
        return {seq: [max(token, 0) for token in draft] for seq, draft in drafts.items()}

    def _has_followed(self, seq: GenerationSequence, scheduler: Scheduler[Any]) -> bool:
        """Says whether the last step drew a sequence's last token, in the pages that it has now."""
        assert seq.row is not None
        return (
            (seq, len(seq) - 2) in self._draws
            and scheduler.batch.num_computed_tokens[seq.row] == len(seq) - 1
            and not scheduler.kv_cache_manager.is_new(seq.row)
        )

    def _drafts(self, lengths: Lengths, scheduler: Scheduler[Any]) -> Drafts:
        """Drafts so many tokens for each sequence. The longest come first."""
        raise NotImplementedError


class ChainProposer(HeadProposer):
    """Drafts a token at a time, each from the one before.

    The head's key at a position depends on the next token. So the last position of a shared prefix
    has the next token of whoever computed it, which can only make a draft worse.
    """

    def __init__(self, runner: HeadRunner) -> None:
        super().__init__(runner)
        self.pass_cost = self._cost.of(1) - self.token_cost
        self.draft_cost = self._cost.overhead

    def _inputs(
        self, scheduled: SchedulerOutput[Any], output: ModelRunnerOutput, scheduler: Scheduler[Any]
    ) -> Ints:
        following = np.roll(scheduled.token_ids, -1)
        following[following >= LONG + LAST_SAMPLED] -= LONG
        following[scheduled.sampled_tokens] = LAST_SAMPLED
        if scheduled.drafts:  # The host is about to wait for these tokens anyway.
            drawn = np.asarray(output.tokens)[: len(scheduled.sampled)]
            following[scheduled.sampled_tokens] = drawn
        # The host has the token that follows a chunk, or that a constraint put in a draw's place.
        counted = scheduled.sampled_tokens[[seq is not None for seq in scheduled.sampled]]
        ends = scheduled.run_starts + scheduled.run_lengths - 1
        for end in np.setdiff1d(ends, counted).tolist():
            seq = scheduler.batch.running.get(scheduled.rows[end])
            after = scheduled.positions[end] + 1
            following[end] = seq.tokens(after, after + 1)[0] if seq and after < len(seq) else 0
        return following

    def _drafts(self, lengths: Lengths, scheduler: Scheduler[Any]) -> Drafts:
        passes = []
        for depth in range(max(lengths.values())):
            active = [seq for seq, length in lengths.items() if length > depth]
            passes.append(_pass(scheduler, active, depth - 1, np.ones(len(active), np.int32)))
        sources = np.array([self._draws[seq, len(seq) - 2] for seq in lengths], np.int32)
        drawn = np.asarray(self.runner.draft(passes, 2, self._followed, sources)).T.tolist()
        return {seq: its[:n] for (seq, n), its in zip(lengths.items(), drawn, strict=False)}


class BlockProposer(HeadProposer):
    """Drafts all the tokens in one pass. A block is only as long as the draft that is wanted."""

    def __init__(self, runner: HeadRunner) -> None:
        super().__init__(runner)
        self.draft_cost = self._cost.of(1) - self.token_cost + self._cost.overhead

    def _drafts(self, lengths: Lengths, scheduler: Scheduler[Any]) -> Drafts:
        model, counts = self.runner.model, np.array([*lengths.values()], np.int32)
        assert model.mask_token is not None
        ahead = int(model.predicts_next)
        block = _pass(scheduler, [*lengths], 0, counts + 1 - ahead)
        block.token_ids[:] = model.mask_token
        block.token_ids[block.run_starts] = [seq.output[-1] for seq in lengths]
        drawn = np.asarray(self.runner.draft([block], ahead))[0].tolist()
        ends = (block.run_starts + block.run_lengths).tolist()
        return {
            seq: drawn[end - n : end] for (seq, n), end in zip(lengths.items(), ends, strict=True)
        }


def _pass(
    scheduler: Scheduler[Any], sequences: list[GenerationSequence], start: int, lengths: Ints
) -> SchedulerOutput[Any]:
    """Lays out runs of lengths [sequences], which begin `start` after each one's last token.

    Every token is the last that its row drew, and is drawn from. The scheduler does not change.
    """
    run, offset = expand(lengths)
    run_rows, firsts = np.array([(seq.row, len(seq) - 1 + start) for seq in sequences], np.int32).T
    rows, positions, manager = run_rows[run], firsts[run] + offset, scheduler.kv_cache_manager
    return SchedulerOutput(
        run_rows=run_rows,
        run_starts=np.cumsum(lengths, dtype=np.int32) - lengths,
        run_lengths=lengths,
        token_ids=np.full_like(rows, LAST_SAMPLED),
        positions=positions,
        rows=rows,
        slot_mappings=manager.slot_mappings(rows, positions),
        adapter_slots=np.full_like(rows, -1),
        block_tables=manager.block_tables,
        sampled=[sequences[n] for n in run.tolist()],
        sampled_tokens=np.arange(len(rows), dtype=np.int32),
        sampling=np.array([seq.sampling for seq in sequences], np.int32)[run],
    )
