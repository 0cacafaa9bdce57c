"""What every kind of request has, from intake until its last output."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from jaxllm.engine.text.prompts import Prompt, Tokenization
from jaxllm.lora.adapter import Adapter
from jaxllm.lora.request import LoRARequest
from jaxllm.metrics import RequestStateStats
from jaxllm.runner.prompt_outputs import PromptOutput
from jaxllm.scheduler.sequence import Ints, Sequence

ABORTED = "The engine went to sleep, and aborted it."
NOT_FINITE = "The model's numbers are not finite. Try dtype='float32', or from sm_80 'bfloat16'."


@dataclasses.dataclass(eq=False)
class OutputQueue:
    """Where one caller's outputs wait, whoever steps the engine."""

    outputs: list[Any] = dataclasses.field(default_factory=list)
    open: set[str] = dataclasses.field(default_factory=set)  # Requests with more to come.

    def take(self) -> list[Any]:
        outputs, self.outputs = self.outputs, []
        return outputs


@dataclasses.dataclass(slots=True)
class RequestInput:
    """A submission that passed intake."""

    request_id: str
    index: int | None  # Within its call.
    text: str | None
    ids: Ints  # [tokens]
    segments: Ints | None  # [tokens]: their types.
    cache_salt: str | None
    lora_request: LoRARequest | None
    adapter: Adapter | None
    priority: int
    arrival_time: float
    trace_headers: Mapping[str, str] | None
    numbers: Iterator[int]  # The engine's. They break ties between sequences.

    def sequence_fields(self) -> dict[str, Any]:
        urgency = self.priority, self.arrival_time, next(self.numbers)
        return {"urgency": urgency, "cache_salt": self.cache_salt, "adapter": self.adapter}


@dataclasses.dataclass(eq=False, slots=True, kw_only=True)
class Request:
    input: RequestInput
    sequences: list[Any] = dataclasses.field(default_factory=list)  # Its `RequestSequence`s.
    output_queue: OutputQueue = dataclasses.field(init=False)
    stats: RequestStateStats | None = None
    trace: Any = None
    done: bool = False  # Its last output is in the outbox.

    def deliver(self, outputs: list[Any], *, last: bool) -> None:
        self.output_queue.outputs += outputs
        self.done = last

    def read(self, positions: range, found: list[PromptOutput]) -> Any:
        """Takes a reading, in place of any from there on. Returns its output if that ends it."""
        raise NotImplementedError

    def cut_short(self) -> list[Any]:
        """Its last outputs, if the engine aborts it."""
        raise NotImplementedError

    def finish_reasons(self) -> list[str]:
        """Once it has ended, one for each sample."""
        return ["stop"]

    def settings(self) -> dict[str, Any]:
        """Those that its span records."""
        return {}


@dataclasses.dataclass(eq=False, slots=True, kw_only=True)
class RequestSequence(Sequence):
    """A sequence that knows its request."""

    request: Request
    read_from: int | None = None  # Where `wanted_positions` began, once it has moved on.


class PromptChunks(dict[int, Any]):
    """A job's readings, by first position."""

    def put(self, positions: range, piece: Any) -> None:
        for start in [start for start in self if start >= positions.start]:
            del self[start]
        self[positions.start] = piece


class RequestFactory:
    """Checked params. They serve any number of prompts."""

    spare: ClassVar[int] = 0  # Tokens of the context that a prompt must leave free.
    keep: int | None = None  # Overrides `truncate_prompt_tokens`.

    def tokenization(self, asked: Tokenization, longest: int) -> Tokenization:
        """Returns how its texts are tokenised. `longest` is the most that a prompt may have."""
        return asked.settled(self.keep, longest, pools=False)

    def own_ids(self, prompt: Prompt, tokenization: Tokenization) -> list[int] | None:
        """Returns a text's ids, if it is not simply tokenised."""
        return None

    def check_adapter(self, adapter: Adapter | None) -> None:
        """Raises if it cannot serve with this adapter, or without one."""

    def check(self, length: int) -> None:
        """Raises if it cannot serve a prompt of this many tokens, although they fit."""

    def create_request(self, request_input: RequestInput) -> Request:
        raise NotImplementedError
