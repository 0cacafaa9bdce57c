"""What requests return, under vLLM's names."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Generic, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from jaxllm._readable import Readable
from jaxllm.logprobs import Position
from jaxllm.lora.request import LoRARequest
from jaxllm.metrics import RequestStateStats

__all__ = [
    "BeamSearchOutput",
    "BeamSearchSequence",
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "LoglikelihoodOutput",
    "PoolingOutput",
    "PoolingRequestOutput",
    "RequestOutput",
    "ScoringOutput",
    "ScoringRequestOutput",
]

T = TypeVar("T")
HiddenStates = dict[int, NDArray[np.float32]]  # By layer, as it was asked for: [tokens, hidden]


@dataclasses.dataclass(kw_only=True, repr=False)
class Output(Readable):
    """What every kind of request reports."""

    error: str | None = None  # Why it failed, or under on_error="skip" did not run.
    prompt_index: int | None = dataclasses.field(default=None, repr=False)  # Within its call.


@dataclasses.dataclass(repr=False)
class CompletionOutput(Readable):
    """One sample of a request."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None = None
    logprobs: Sequence[Position] | None = None
    finish_reason: str | None = None  # None while it runs.
    stop_reason: int | str | None = None  # The stop id or string; None for the tokenizer's EOS.
    lora_request: LoRARequest | None = dataclasses.field(default=None, repr=False)
    sampling_mask: Any = dataclasses.field(default=None, repr=False)
    hidden_states: HiddenStates | None = dataclasses.field(default=None, repr=False, compare=False)
    force_closed: bool = False  # Closing a constraint in time overruled the model's own choice.

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclasses.dataclass(repr=False)
class RequestOutput(Output):
    """A request's prompt and its samples."""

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


@dataclasses.dataclass(eq=False, repr=False)
class PoolingOutput(Readable):
    data: NDArray[np.float32]  # [width], or [tokens, width] for a token task.

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PoolingOutput) and np.array_equal(self.data, other.data)


@dataclasses.dataclass(repr=False)
class EmbeddingOutput(Readable):
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)

    def __repr__(self) -> str:
        return f"EmbeddingOutput(hidden_size={self.hidden_size})"


@dataclasses.dataclass(repr=False)
class ClassificationOutput(Readable):
    probs: list[float]

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclasses.dataclass(repr=False)
class ScoringOutput(Readable):
    score: float


@dataclasses.dataclass(repr=False)
class PoolingRequestOutput(Output, Generic[T]):
    request_id: str
    outputs: T
    prompt_token_ids: list[int]
    num_cached_tokens: int = 0
    finished: bool = True
    metrics: RequestStateStats | None = dataclasses.field(default=None, repr=False, compare=False)

    @classmethod
    def like(cls, other: "PoolingRequestOutput[Any]", **changes: Any) -> Self:
        return cls(**vars(other) | changes)


class EmbeddingRequestOutput(PoolingRequestOutput[EmbeddingOutput]):
    @classmethod
    def from_base(cls, base: PoolingRequestOutput[PoolingOutput]) -> Self:
        return cls.like(base, outputs=EmbeddingOutput(base.outputs.data.tolist()))


class ClassificationRequestOutput(PoolingRequestOutput[ClassificationOutput]):
    @classmethod
    def from_base(cls, base: PoolingRequestOutput[PoolingOutput]) -> Self:
        return cls.like(base, outputs=ClassificationOutput(base.outputs.data.tolist()))


class ScoringRequestOutput(PoolingRequestOutput[ScoringOutput]):
    @classmethod
    def from_base(cls, base: PoolingRequestOutput[PoolingOutput]) -> Self:
        score = math.nan if base.error else base.outputs.data.item()
        return cls.like(base, outputs=ScoringOutput(score))


@dataclasses.dataclass(repr=False)
class LoglikelihoodOutput(Output):
    """How likely a continuation is."""

    request_id: str
    prompt_token_ids: list[int]  # The context's.
    token_ids: list[int]  # The continuation's.
    token_logprobs: list[float]
    logprob: float  # Their sum.
    is_greedy: bool  # Whether greedy decoding would give it.
    num_cached_tokens: int = 0


@dataclasses.dataclass(repr=False)
class BeamSearchSequence(Readable):
    """`tokens` and `text` include the prompt."""

    tokens: list[int]
    logprobs: list[Position]  # For each generated token, what was proposed in its place.
    cum_logprob: float = 0.0
    text: str | None = None
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    lora_request: LoRARequest | None = None


@dataclasses.dataclass(repr=False)
class BeamSearchOutput(Readable):
    sequences: list[BeamSearchSequence]  # The best first.
