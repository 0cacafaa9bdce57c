"""Defines what a source of drafts must do, and what is remembered about each sequence."""

import dataclasses
from collections.abc import Collection
from typing import Any, NamedTuple

from jaxllm.engine.requests.sequence import GenerationSequence
from jaxllm.runner.model_runner import ForwardOutput, ModelRunner, ModelRunnerOutput
from jaxllm.scheduler.output import SchedulerOutput
from jaxllm.scheduler.scheduler import Scheduler
from jaxllm.structured.grammar.terms import Term


class Evidence(NamedTuple):
    """A class of draft tokens whose acceptance is measured together."""

    name: str
    prior: float  # The acceptance that is assumed until it has been measured.


@dataclasses.dataclass(slots=True)
class Guess:
    """What may follow a sequence."""

    evidence: list[Evidence]  # One for each token that could be drafted.
    tokens: list[int] | None = None  # None until a model has been run for them.
    states: list[Term] | None = None  # For forced text, the constraint's state before each token.


@dataclasses.dataclass(slots=True)
class Track:
    """Follows a sequence for as long as it decodes."""

    guess: Guess = dataclasses.field(default_factory=lambda: Guess([], []))
    start: int = -1  # The length of the output when the guess was made.
    streak: int = 0  # How many guessed tokens in a row have been right.
    # How many of its recent guessed tokens were right, and how many were expected to be.
    right: float = 0.0
    expected: float = 0.0
    notes: Any = None  # These are the proposer's own.

    @property
    def trust(self) -> float:
        """Discounts a sequence that is harder to guess than others, such as prose after code."""
        return min((self.right + 1) / (self.expected + 1), 1.0)


class Proposer:
    """The base class of the methods of `speculative_config`. A wrong draft costs only time."""

    runner: ModelRunner | None = None  # That of the model which drafts, if there is one.
    # What that model costs, in `StepCost`'s unit: to draft at all, for each token of the longest
    # draft, and for each token of every draft.
    draft_cost = pass_cost = token_cost = 0.0

    def cost(self, longest: int, tokens: int) -> float:
        """Returns what it costs to propose so many tokens in all."""
        return self.draft_cost * bool(tokens) + self.pass_cost * longest + self.token_cost * tokens

    def guess(self, seq: GenerationSequence, track: Track, most: int) -> Guess:
        """Says cheaply what could be drafted, in at most `most` tokens."""
        raise NotImplementedError

    def propose(
        self, lengths: dict[GenerationSequence, int], scheduler: Scheduler[Any]
    ) -> dict[GenerationSequence, list[int]]:
        """Drafts so many tokens, or fewer, for sequences whose guesses have none."""
        raise NotImplementedError

    def follow(
        self,
        scheduled: SchedulerOutput[Any],
        forward: ForwardOutput,
        output: ModelRunnerOutput,
        scheduler: Scheduler[Any],
    ) -> None:
        """Sees each of the target's steps, as soon as it has been dispatched."""

    def finish(self, sequences: Collection[Any]) -> None:
        """Learns of sequences that have ended."""

    def reset(self) -> None:
        """Forgets everything that depends on the KV cache or on earlier outputs."""


# A model that has been right for longer tends to stay right.
_STREAKS = [Evidence(f"streak {n}", 0.7 + 0.03 * n) for n in range(7)]


def model_guess(track: Track, most: int) -> Guess:
    """Returns the guess of a model that has yet to run."""
    return Guess([_STREAKS[min(track.streak + n, len(_STREAKS) - 1)] for n in range(most)])
