"""Defines the outputs of requests, under vLLM's names."""

import dataclasses
import functools
import json
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from jaxllm._utils.readable import Readable
from jaxllm.logprobs import Position
from jaxllm.lora.request import LoRARequest
from jaxllm.metrics import RequestStateStats
from jaxllm.sites import SiteName

__all__ = [
    "BeamSearchOutput",
    "BeamSearchSequence",
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "LoglikelihoodOutput",
    "PatchingOutput",
    "PoolingOutput",
    "PoolingRequestOutput",
    "RequestOutput",
    "SamplingMask",
    "ScoringOutput",
    "ScoringRequestOutput",
    "SelectionOutput",
]

T = TypeVar("T")
HiddenStates = dict[SiteName, NDArray[np.float32]]  # [tokens, width] by requested site.


class Unread:
    """Stands in for an output's logprobs, whose objects are made only if someone reads them."""

    def __init__(self, make: Callable[[], Sequence[Any]]) -> None:
        self.make = make


class _HasLogprobs:
    """Replaces `Unread` by its value whenever the field, or all fields at once, are asked for."""

    if not TYPE_CHECKING:  # A type checker would take this to allow any attribute.

        def __getattribute__(self, name: str) -> Any:
            if name in ("logprobs", "prompt_logprobs", "__dict__"):
                fields = object.__getattribute__(self, "__dict__")
                for field in "logprobs", "prompt_logprobs":
                    if type(value := fields.get(field)) is Unread:
                        fields[field] = value.make()
            return object.__getattribute__(self, name)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle or a copy holds no class of the user's, which its reader might lack."""
        return {name: value for name, value in vars(self).items() if name != "_class"}


@dataclasses.dataclass(kw_only=True, repr=False)
class Output(Readable):
    """Holds the fields that the output of every kind of request has."""

    error: str | None = None  # Why the request failed, or was skipped under on_error="skip".
    # The prompt's index among those of its call.
    prompt_index: int | None = dataclasses.field(default=None, repr=False)


class SamplingMask:
    """Holds the tokens that each token of an output was sampled from, after every filter."""

    def __init__(self, candidates: list[NDArray[Any]]) -> None:
        """Takes each position's int32 ids, or its uint8 of a bit a token where that is smaller."""
        self._candidates = candidates

    @functools.cached_property
    def token_ids(self) -> list[list[int]]:
        """The ascending ids for each position. The lists are made on first use."""
        return [
            (np.flatnonzero(np.unpackbits(each)) if each.dtype == np.uint8 else each).tolist()
            for each in self._candidates
        ]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SamplingMask) and self.token_ids == other.token_ids

    def __repr__(self) -> str:
        return f"SamplingMask(<{len(self._candidates)} positions>)"

    __hash__ = None  # type: ignore[assignment]


@dataclasses.dataclass(repr=False)
class CompletionOutput(Readable, _HasLogprobs):
    """Holds one of the `n` sequences that a request generated."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None = None
    logprobs: Sequence[Position] | None = None
    finish_reason: str | None = None  # None while the sequence is unfinished.
    stop_reason: int | str | None = None  # The stop id or string; None for the tokenizer's EOS.
    lora_request: LoRARequest | None = dataclasses.field(default=None, repr=False)
    sampling_mask: SamplingMask | None = dataclasses.field(default=None, repr=False)
    hidden_states: HiddenStates | None = dataclasses.field(default=None, repr=False, compare=False)
    force_closed: bool = False  # Whether the model was overruled to end a constraint in time.
    # The parts of a conversation's finished reply. Each is None in any other output.
    reasoning: str | None = dataclasses.field(default=None, repr=False)
    content: str | None = dataclasses.field(default=None, repr=False)
    tool_calls: list[dict[str, Any]] | None = dataclasses.field(default=None, repr=False)
    # Why the output does not suit its constraint or its class, or why a tool call is only text.
    parse_error: str | None = None
    # In nats, that of the distribution whose logprobs are reported for each token.
    entropy: list[float] | None = dataclasses.field(default=None, repr=False)
    # Once it has finished, the experts [tokens - 1, layers, top_k] of its prompt and its output.
    routed_experts: NDArray[Any] | None = dataclasses.field(default=None, repr=False, compare=False)
    # The special tokens that a parser needs, with their offsets in the whole text.
    _markers: tuple[tuple[int, str], ...] = dataclasses.field(default=(), repr=False, compare=False)
    _answer: str | None = dataclasses.field(default=None, repr=False, compare=False)  # As JSON.

    # These two are no fields, because `dataclasses.asdict` must give what JSON can hold.
    _class = None  # type: Any
    _masks = None  # type: list[bytes | None] | None

    @property
    def parsed(self) -> Any:
        """What a constraint held: an instance of its Pydantic class, a JSON value, or else text.

        It is None unless the output has finished and conforms.
        """
        if self._answer is None:
            return None
        return (self._class.model_validate_json if self._class else json.loads)(self._answer)

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclasses.dataclass(repr=False)
class RequestOutput(Output, _HasLogprobs):
    """Holds a generation request's prompt and its completions."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: Sequence[Position | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    metrics: RequestStateStats | None = dataclasses.field(default=None, repr=False, compare=False)
    lora_request: LoRARequest | None = None
    encoder_prompt: str | None = dataclasses.field(default=None, repr=False)
    encoder_prompt_token_ids: list[int] | None = dataclasses.field(default=None, repr=False)
    num_cached_tokens: int = 0  # Prompt tokens that came from the prefix cache.
    prompt_hidden_states: HiddenStates | None = dataclasses.field(
        default=None, repr=False, compare=False
    )
    # [heads, queries, keys] by requested index.
    prompt_attentions: dict[int, NDArray[np.float32]] | None = dataclasses.field(
        default=None, repr=False, compare=False
    )
    # It lines up with `prompt_logprobs`, and is NaN where those are None.
    prompt_entropy: list[float] | None = dataclasses.field(default=None, repr=False, compare=False)
    # Whether the prompt is only its tokens, without pictures or embeddings.
    _is_text: bool = dataclasses.field(default=True, repr=False, compare=False)
    _is_delta: bool = dataclasses.field(default=False, repr=False, compare=False)


@dataclasses.dataclass(eq=False, repr=False)
class PoolingOutput(Readable):
    """Holds the pooled hidden states of one prompt."""

    data: NDArray[np.float32]  # [width], or [tokens, width] for a token task.

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PoolingOutput) and np.array_equal(self.data, other.data)


@dataclasses.dataclass(repr=False)
class EmbeddingOutput(Readable):
    """Holds the embedding of one prompt."""

    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)

    def __repr__(self) -> str:
        return f"EmbeddingOutput(hidden_size={self.hidden_size})"


@dataclasses.dataclass(repr=False)
class ClassificationOutput(Readable):
    """Holds one prompt's score for each class."""

    probs: list[float]

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclasses.dataclass(repr=False)
class ScoringOutput(Readable):
    """Holds the score of one pair of texts."""

    score: float


@dataclasses.dataclass(repr=False)
class PoolingRequestOutput(Output, Generic[T]):
    """Holds a pooling request's prompt and its result."""

    request_id: str
    outputs: T
    prompt_token_ids: list[int]
    num_cached_tokens: int = 0
    finished: bool = True
    metrics: RequestStateStats | None = dataclasses.field(default=None, repr=False, compare=False)

    @classmethod
    def like(cls, other: "PoolingRequestOutput[Any]", **changes: Any) -> Self:
        """Returns a shallow copy of `other` as this class, with some fields replaced."""
        return cls(**vars(other) | changes)


class EmbeddingRequestOutput(PoolingRequestOutput[EmbeddingOutput]):
    """Holds the result of `LLM.embed` for one prompt."""

    @classmethod
    def from_base(cls, base: PoolingRequestOutput[PoolingOutput]) -> Self:
        return cls.like(base, outputs=EmbeddingOutput(base.outputs.data.tolist()))


class ClassificationRequestOutput(PoolingRequestOutput[ClassificationOutput]):
    """Holds the result of `LLM.classify` for one prompt."""

    @classmethod
    def from_base(cls, base: PoolingRequestOutput[PoolingOutput]) -> Self:
        return cls.like(base, outputs=ClassificationOutput(base.outputs.data.tolist()))


class ScoringRequestOutput(PoolingRequestOutput[ScoringOutput]):
    """Holds the result of `LLM.score` for one pair. The score of a failed request is NaN."""

    @classmethod
    def from_base(cls, base: PoolingRequestOutput[PoolingOutput]) -> Self:
        score = math.nan if base.error else base.outputs.data.item()
        return cls.like(base, outputs=ScoringOutput(score))


@dataclasses.dataclass(repr=False)
class LoglikelihoodOutput(Output):
    """Holds the log-likelihood of a continuation, given its context."""

    request_id: str
    prompt_token_ids: list[int]  # The tokens of the context.
    token_ids: list[int]  # The tokens of the continuation.
    token_logprobs: list[float]
    logprob: float  # The sum of `token_logprobs`.
    is_greedy: bool  # Whether greedy decoding would give the continuation.
    num_cached_tokens: int = 0

    @property
    def perplexity(self) -> float:
        """That of the continuation's tokens. It is NaN for a failed request."""
        return float(np.exp(-self.logprob / max(len(self.token_ids), 1)))


@dataclasses.dataclass(repr=False)
class SelectionOutput(Output):
    """Holds the probability of each of one prompt's labels."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    labels: list[str]
    label: str | None  # The most probable. It is None for a failed request.
    probs: list[float]  # They add up to 1.
    logprobs: list[float]  # That of each label's tokens, before they are normalised.
    num_cached_tokens: int = 0
    finished: bool = True


@dataclasses.dataclass(eq=False, repr=False)
class PatchingOutput(Readable):
    """Holds the logprobs of some labels after each patch of a grid, and without any."""

    labels: list[str]
    token_ids: list[int]  # The target's, one for each position of the grid.
    logprobs: NDArray[np.float64]  # [layers, positions or heads, labels]
    source_logprobs: NDArray[np.float64]  # [labels]
    target_logprobs: NDArray[np.float64]  # [labels]


@dataclasses.dataclass(repr=False)
class BeamSearchSequence(Readable):
    """Holds one beam of a beam search. Its `tokens` and `text` include the prompt."""

    tokens: list[int]
    logprobs: list[Position]  # The candidate tokens at each generated position.
    cum_logprob: float = 0.0
    text: str | None = None
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    lora_request: LoRARequest | None = None


@dataclasses.dataclass(repr=False)
class BeamSearchOutput(Readable):
    """Holds the beams of one prompt."""

    sequences: list[BeamSearchSequence]  # Sorted from best to worst.
