"""Decides in each step which sequences get a draft, and how long each is.

Every guess is scored against the tokens that come, whether or not a step checked it. That gives a
chance for each token of a new guess. The likeliest tokens join the step for as long as they raise
its expected tokens per unit of cost, so a full batch or free prose gets none.
"""

from collections.abc import Collection, Iterable
from typing import Any

from jaxllm.engine.requests.sequence import GenerationSequence
from jaxllm.engine.speculation.forced import forced_guess
from jaxllm.engine.speculation.proposer import Evidence, Guess, Proposer, Track
from jaxllm.engine.speculative_config import SpeculativeConfig
from jaxllm.runner.cost import StepCost
from jaxllm.scheduler.input_batch import PREFILLING
from jaxllm.scheduler.scheduler import Scheduler
from jaxllm.scheduler.sequence import common_length

_LEAST_GAIN = 1.03  # A smaller one is within the error of the estimates.
# Guessing takes the host's time. So nothing is looked up unless drafts this good gain this much.
_BEST_CHANCE, _LEAST_BEST_GAIN = 0.95, 1.15
# Where the host bounds a step, guessing in vain is followed by so many steps without guesses: this
# many for each sequence, and at most this many.
_REST_A_SEQUENCE, _LONGEST_REST = 0.25, 16
_PRIOR_WEIGHT, _MEMORY = 4, 64  # In measured tokens.
_FADING = 0.97  # How much of a sequence's own record is left after each step.
_FORGETTING = 1 / 512  # How far an unused model's estimates return to their prior, in each step.


class Acceptance:
    """Keeps a moving average of how often each class of draft tokens was right."""

    def __init__(self) -> None:
        self._measured: dict[Evidence, tuple[float, int]] = {}  # A rate and its weight.

    def rate(self, evidence: Evidence) -> float:
        return self._measured[evidence][0] if evidence in self._measured else evidence.prior

    def record(self, evidence: Evidence, right: bool) -> None:
        rate, weight = self._measured.get(evidence, (evidence.prior, _PRIOR_WEIGHT))
        self._measured[evidence] = rate + (right - rate) / (weight + 1), min(weight + 1, _MEMORY)

    def forget(self, classes: Iterable[Evidence]) -> None:
        """Moves estimates a little towards their priors, so that a model is tried again."""
        for evidence in self._measured.keys() & classes:
            rate, weight = self._measured[evidence]
            self._measured[evidence] = rate + (evidence.prior - rate) * _FORGETTING, weight


class Speculator:
    """Guesses how sequences go on. Text that a constraint forces comes before the proposer's."""

    def __init__(
        self, config: SpeculativeConfig, proposer: Proposer, cost: StepCost, tokenizer: Any
    ) -> None:
        self.config, self.proposer, self._cost = config, proposer, cost
        self._tokenizer = getattr(tokenizer, "backend_tokenizer", None)
        self._acceptance = Acceptance()
        self._tracks: dict[GenerationSequence, Track] = {}
        self._rest = 0

    def reset(self) -> None:
        self._tracks, self._rest = {}, 0
        self.proposer.reset()

    def finish(self, sequences: Collection[Any]) -> None:
        for seq in sequences:
            self._tracks.pop(seq, None)
        self.proposer.finish(sequences)

    def is_worth_waiting(self, scheduler: Scheduler[Any]) -> bool:
        """Says whether to wait for the step on the device, since drafts need its tokens.

        It judges by the tokens before those. Forced text starts without warning, so for a
        constraint it waits whenever drafts could pay.
        """
        batch, limits = scheduler.batch, scheduler.config
        tokens = int((batch.num_tokens - batch.num_computed_tokens).sum())
        room = min(limits.token_buckets[-1] - tokens, limits.max_draws - len(batch.running))
        if not self._could_pay(len(batch.running), tokens, room):
            return False
        sequences = [seq for row, seq in batch.running.items() if batch.decoding[row] != PREFILLING]
        return any(seq.guide for seq in sequences) or bool(
            self.draft_lengths(sequences, tokens, room)
        )

    def _could_pay(self, sequences: int, tokens: int, room: int) -> bool:
        most = min(room, sequences * self.config.longest_draft(sequences))
        if most <= 0 or not tokens:  # Requests that only score have none left after their prompts.
            return False
        counts = most, -(-most // 4)  # The second may stay within a smaller bucket.
        return any(self._gain(tokens, n, n * _BEST_CHANCE) > _LEAST_BEST_GAIN for n in counts)

    def _gain(self, tokens: int, drafted: int, accepted: float, drafting: float = 0.0) -> float:
        """Returns how many times faster a step of so many tokens gets with drafts."""
        cost = self._cost
        # The host's work hides behind a plain step, but not behind one with drafts.
        plain = max(cost.of(tokens), cost.overhead)
        return (
            (1 + accepted / tokens) * plain / (cost.of(tokens + drafted) + cost.overhead + drafting)
        )

    def draft_lengths(
        self, sequences: list[GenerationSequence], tokens: int, room: int
    ) -> dict[GenerationSequence, int]:
        """Shares out up to `room` draft tokens, in a step that has `tokens` without them."""
        self._rest -= 1
        if self._rest >= 0 or not self._could_pay(len(sequences), tokens, room):
            return {}
        self._tracks = {seq: self._tracks.get(seq) or Track() for seq in sequences}
        longest, candidates = self.config.longest_draft(len(sequences)), []
        for seq, track in self._tracks.items():
            self._update(seq, track, min(longest, seq.limit - len(seq) - 1))
            chance, trust = 1.0, 1.0 if track.guess.states else track.trust
            for depth, evidence in enumerate(track.guess.evidence[:longest], 1):
                chance *= trust * self._acceptance.rate(evidence)
                candidates.append((chance, depth, seq, track.guess.tokens is None))
        candidates.sort(key=lambda each: (-each[0], each[1]))
        best, best_gain, accepted, passes, computed = 0, _LEAST_GAIN, 0.0, 0, 0
        for count, (chance, depth, _, needs_model) in enumerate(candidates[:room], 1):
            accepted += chance
            if needs_model:
                passes, computed = max(passes, depth), computed + 1
            drafting = self.proposer.cost(passes, computed)
            if (gain := self._gain(tokens, count, accepted, drafting)) > best_gain:
                best, best_gain = count, gain
        if computed and not best:
            self._acceptance.forget(
                e for each in self._tracks.values() for e in each.guess.evidence
            )
        if not best and not any(seq.guide for seq in sequences):
            share = min(self._cost.overhead / self._cost.of(tokens), 1)
            self._rest = min(int(len(sequences) * share * _REST_A_SEQUENCE), _LONGEST_REST)
        return {seq: depth for _, depth, seq, _ in candidates[:best]}

    def _update(self, seq: GenerationSequence, track: Track, most: int) -> None:
        """Scores a sequence's last guess, and makes the next, if its output has grown."""
        if track.start == len(seq.output):
            return
        track.right, track.expected = track.right * _FADING, track.expected * _FADING
        if guessed := track.guess.tokens:
            actual = seq.output[track.start :]
            right = common_length(guessed, actual)
            known = min(right + 1, len(guessed), len(actual))
            for position, evidence in enumerate(track.guess.evidence[:known]):
                track.right += position < right
                track.expected += self._acceptance.rate(evidence)
                self._acceptance.record(evidence, position < right)
            if right < known and seq.guide and (states := track.guess.states):
                seq.guide.constraint.note_choice(states[right], actual[right])
            track.streak = track.streak + right if right == known else 0
        guess = Guess([], []) if most <= 0 else None
        if seq.guide and not guess:
            guess = forced_guess(seq.guide, seq.output, self._tokenizer, most)
        track.guess, track.start = guess or self.proposer.guess(seq, track, most), len(seq.output)

    def guesses(
        self, lengths: dict[GenerationSequence, int], scheduler: Scheduler[Any]
    ) -> dict[GenerationSequence, list[int]]:
        """Returns a guess of at most its length for each sequence, whose pages are reserved."""
        guesses = {seq: self._tracks[seq].guess for seq in lengths}
        if lacking := {seq: n for seq, n in lengths.items() if guesses[seq].tokens is None}:
            for seq, tokens in self.proposer.propose(lacking, scheduler).items():
                guesses[seq].tokens = tokens
        return {seq: (guesses[seq].tokens or [])[:n] for seq, n in lengths.items()}
