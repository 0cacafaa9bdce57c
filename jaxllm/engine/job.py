"""What every kind of request has, from intake until its last output."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from jaxllm.metrics import RequestStateStats
from jaxllm.runner.reading import Found
from jaxllm.scheduler.sequence import Ints, Sequence


@dataclasses.dataclass(eq=False)
class Outbox:
    """Where one caller's outputs wait, whoever steps the engine."""

    outputs: list[Any] = dataclasses.field(default_factory=list)
    open: set[str] = dataclasses.field(default_factory=set)  # Requests with more to come.

    def take(self) -> list[Any]:
        outputs, self.outputs = self.outputs, []
        return outputs


@dataclasses.dataclass(slots=True)
class Ticket:
    """A submission that passed intake."""

    request_id: str
    index: int | None  # Within its call.
    text: str | None
    ids: Ints  # [tokens]
    segments: Ints | None  # [tokens]: their types.
    cache_salt: str | None
    priority: int
    arrival_time: float
    trace_headers: Mapping[str, str] | None
    numbers: Iterator[int]  # The engine's. They break ties between sequences.

    def sequence_fields(self) -> dict[str, Any]:
        urgency = self.priority, self.arrival_time, next(self.numbers)
        return {"urgency": urgency, "cache_salt": self.cache_salt}


@dataclasses.dataclass(eq=False, slots=True, kw_only=True)
class Job:
    ticket: Ticket
    samples: list[Any] = dataclasses.field(default_factory=list)  # Its `Part`s.
    outbox: Outbox = dataclasses.field(init=False)
    stats: RequestStateStats | None = None
    trace: Any = None

    def read(self, positions: range, found: Found) -> Any:
        """Takes a reading, again after an interruption. Returns its output if that ends it."""
        raise NotImplementedError

    def finish_reasons(self) -> list[str]:
        """Once it has ended, one for each sample."""
        return ["stop"]

    def settings(self) -> dict[str, Any]:
        """Those that its span records."""
        return {}


@dataclasses.dataclass(eq=False, slots=True, kw_only=True)
class Part(Sequence):
    """A sequence that knows its request."""

    request: Job


class Recipe:
    """Checked params. They serve any number of prompts."""

    spare: ClassVar[int] = 0  # Tokens of the context that a prompt must leave free.
    cut_side: ClassVar[str] = "left"  # The default of `truncation_side`.
    keep: int | None = None  # Overrides `truncate_prompt_tokens`.

    def check(self, length: int) -> None:
        """Raises if it cannot serve a prompt of this many tokens, although they fit."""

    def job(self, ticket: Ticket) -> Job:
        raise NotImplementedError
