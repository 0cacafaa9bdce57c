"""Defines what every kind of request has, from its checked input until its last output."""

import dataclasses
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from jaxllm.engine.text.prompts import Prompt, Tokenization
from jaxllm.errors import NEEDS_DTYPE
from jaxllm.lora.adapter import Adapter
from jaxllm.lora.request import LoRARequest
from jaxllm.metrics import RequestStateStats
from jaxllm.runner.step.prompt_outputs import PromptOutput
from jaxllm.scheduler.images import PromptImages
from jaxllm.scheduler.interventions import PromptEmbeds
from jaxllm.scheduler.sequence import Ints, Sequence

ABORTED = "The engine went to sleep, and aborted it."
NOT_FINITE = f"The model's numbers are not finite. {NEEDS_DTYPE}"


@dataclasses.dataclass(eq=False)
class OutputQueue:
    """Holds one caller's outputs until it takes them, whichever thread steps the engine."""

    outputs: list[Any] = dataclasses.field(default_factory=list)
    # The ids of this caller's entries in `OutputProcessor.requests`. Only that class writes it.
    unfinished: set[str] = dataclasses.field(default_factory=set)
    # The list of outputs that `holds` last read, how many it had, and their ids.
    _read: tuple[list[Any] | None, int, Any] = None, 0, None

    def holds(self, request_id: str) -> bool:
        """Returns whether an output has this id. It reads only those added since it last did."""
        outputs, (read, count, ids) = self.outputs, self._read
        count, ids = (count, ids) if read is outputs else (0, set())
        fresh = outputs[count:]
        ids.update(output.request_id for output in fresh)
        self._read = outputs, count + len(fresh), ids
        return request_id in ids

    def take(self) -> list[Any]:
        outputs, self.outputs, self._read = self.outputs, [], (None, 0, None)
        return outputs


@dataclasses.dataclass(slots=True)
class RequestInput:
    """A prompt and its options, after the input processor has checked and tokenised them."""

    request_id: str
    index: int | None  # The prompt's place within its call.
    text: str | None
    ids: Ints  # [tokens]
    segments: Ints | None  # [tokens]: the token types of an encoder.
    cache_salt: str | None
    lora_request: LoRARequest | None
    adapter: Adapter | None
    priority: int
    arrival_time: float
    trace_headers: Mapping[str, str] | None
    numbers: Iterator[int]  # The engine's counter, which breaks ties between sequences.
    embeds: PromptEmbeds | None = None
    images: PromptImages | None = None

    def listed_ids(self) -> list[int]:
        """Returns the ids as a list. A picture's thousands of equal ones share one integer."""
        if not self.images:
            return self.ids.tolist()  # type: ignore[no-any-return]
        values, places = np.unique_inverse(self.ids)
        return values.astype(object)[places].tolist()  # type: ignore[no-any-return]

    def sequence_fields(self) -> dict[str, Any]:
        """Returns the keywords of `Sequence` that every kind of request fills in alike."""
        queue_order = self.priority, self.arrival_time, next(self.numbers)
        origin = {"cache_salt": self.cache_salt, "adapter": self.adapter, "embeds": self.embeds}
        return {"queue_order": queue_order, "images": self.images, **origin}


@dataclasses.dataclass(eq=False, slots=True, kw_only=True)
class Request:
    """One prompt in the engine. The scheduler sees only its sequences."""

    input: RequestInput
    sequences: list[Any] = dataclasses.field(default_factory=list)  # Each a `RequestSequence`.
    output_queue: OutputQueue = dataclasses.field(init=False)
    stats: RequestStateStats | None = None
    trace: Any = None
    abort_reason: str | None = None  # It is set if the engine, and not the caller, ends it.

    @property
    def finished(self) -> bool:
        # Later sequences mostly end later, so a large `n` is rarely walked far.
        return all(seq.finish_reason for seq in reversed(self.sequences))

    def add_prompt_outputs(self, seq: Any, positions: range, results: list[PromptOutput]) -> Any:
        """Takes the answers to a sequence's `prompt_queries` for these positions.

        They replace any from there on. Returns the final output if that completes the request.
        """
        raise NotImplementedError

    def restart_prompt_outputs(self) -> None:
        """Asks again for all of a prompt that is half read, so that one model scores all of it."""
        for seq in self.sequences:
            seq.restart_prompt_outputs()

    def abort(self) -> list[Any]:
        """Returns the last outputs of a request that the engine ends early."""
        raise NotImplementedError

    def twin_key(self) -> Hashable:
        """Returns what must be equal, beside the prompt, for two requests to run as one.

        None says that this one must run by itself. Otherwise it has one sequence.
        """
        return ()

    def can_follow(self, leader: Any) -> bool:
        """Decides whether it can take the results of a request of its class with an equal key."""
        return True

    def trace_parameters(self) -> dict[str, Any]:
        """Returns the parameters to record on the request's trace span."""
        return {}


@dataclasses.dataclass(eq=False, slots=True, kw_only=True)
class RequestSequence(Sequence):
    """A sequence that knows its request."""

    request: Request
    _first_wanted: int | None = None  # Where `wanted_positions` began, once it has moved on.

    def advance_prompt_outputs(self, received: range) -> None:
        """Takes positions whose outputs have arrived off `wanted_positions`."""
        if self._first_wanted is None:
            self._first_wanted = received.start
        self.wanted_positions = range(received.stop, self.wanted_positions.stop)

    def restart_prompt_outputs(self) -> None:
        if self.wanted_positions and self._first_wanted is not None:
            self.wanted_positions = range(self._first_wanted, self.wanted_positions.stop)


class PromptChunks(dict[int, Any]):
    """Collects the outputs for a prompt's chunks, by each chunk's first position."""

    def put(self, positions: range, chunk: Any) -> None:
        """Stores a chunk, and drops those that a recomputation is about to replace."""
        for start in [start for start in self if start >= positions.start]:
            del self[start]
        self[positions.start] = chunk


@dataclasses.dataclass(eq=False, slots=True, kw_only=True)
class PromptOnlyRequest(Request):
    """A request that samples nothing, and ends once its sequences' queries have their answers."""

    _chunks: dict[int, PromptChunks] = dataclasses.field(default_factory=dict)  # By sequence's id.

    def add_prompt_outputs(self, seq: Any, positions: range, results: list[PromptOutput]) -> Any:
        self._chunks.setdefault(id(seq), PromptChunks()).put(positions, results)
        others = (each.finish_reason for each in reversed(self.sequences) if each is not seq)
        if positions.stop < seq.wanted_positions.stop or not all(others):
            return None
        chunks = (self._chunks[id(each)].values() for each in self.sequences)
        return self.final_output([[*its] for each in chunks for its in zip(*each, strict=True)])

    def restart_prompt_outputs(self) -> None:
        for seq in self.sequences:
            seq.finish_reason = None
            seq.restart_prompt_outputs()

    def final_output(self, answers: list[list[Any]]) -> Any:
        """Builds the request's output from the chunks of each query of each sequence."""
        raise NotImplementedError


class RequestFactory:
    """Holds checked params, and makes a request from them for any number of prompts."""

    keep: int | None = None  # If set, it overrides `truncate_prompt_tokens`.

    @property
    def spare(self) -> int:
        """The tokens of the context that a prompt must leave free."""
        return 0

    def tokenization(self, asked: Tokenization, longest: int) -> Tokenization:
        """Returns how texts are tokenised. `longest` is the most tokens that a prompt may have."""
        return asked.settled(self.keep, longest, pools=False)

    def own_ids(self, prompt: Prompt, tokenization: Tokenization) -> list[int] | None:
        """Returns a text's token ids, or None if the engine's usual tokenising serves."""
        return None

    def check_adapter(self, adapter: Adapter | None) -> None:
        """Raises if the params cannot serve with this adapter, or without one."""

    def check(self, prompt: Prompt) -> None:
        """Raises if the params cannot serve a tokenised prompt, although it fits."""

    def create_request(self, request_input: RequestInput) -> Request:
        raise NotImplementedError
