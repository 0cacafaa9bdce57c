"""How to sample and when to stop, under vLLM's names."""

import copy
import dataclasses
import enum
from typing import Any

from jaxllm._checks import check_integer, check_length, check_number, is_one_of
from jaxllm.errors import invalid

__all__ = [
    "BeamSearchParams",
    "GuidedDecodingParams",
    "RepetitionDetectionParams",
    "RequestOutputKind",
    "SamplingParams",
    "StructuredOutputsParams",
]

_MAX_N = 16384
_MIN_TEMPERATURE = 0.01


class RequestOutputKind(enum.Enum):
    CUMULATIVE = 0  # Every output repeats all that came before.
    DELTA = 1  # Every output holds only what is new.
    FINAL_ONLY = 2  # One output, at the end.


@dataclasses.dataclass
class StructuredOutputsParams:
    """A constraint on the output. Requests that carry one are refused."""

    json: Any = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None
    structural_tag: str | None = None


@dataclasses.dataclass
class GuidedDecodingParams(StructuredOutputsParams):
    """The older spelling of `StructuredOutputsParams`."""

    backend: str | None = None
    disable_fallback: bool = False


@dataclasses.dataclass
class RepetitionDetectionParams:
    """When a repeating tail ends the output. Requests that carry this are refused."""

    max_pattern_size: int = 0
    min_pattern_size: int = 0
    min_count: int = 0


@dataclasses.dataclass
class BeamSearchParams:
    """The settings of beam search, which is refused."""

    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0
    length_penalty: float = 1.0


@dataclasses.dataclass(kw_only=True)
class SamplingParams:
    """Sampling options for one request. `docs/api.md` describes each, and lists those refused.

    Fields may be assigned after construction: they are checked again at submission.
    """

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    max_tokens: int | None = 16
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    detokenize: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    stream_interval: int | None = None
    skip_reading_prefix_cache: bool | None = None
    truncate_prompt_tokens: int | None = None
    extra_args: dict[str, Any] | None = None
    skip_clone: bool = False
    flat_logprobs: bool = False

    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    min_tokens: int = 0
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logprob_token_ids: list[int] | None = None
    prompt_logprob_start: int | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    structured_outputs: StructuredOutputsParams | None = None
    guided_decoding: GuidedDecodingParams | None = None
    repetition_detection: RepetitionDetectionParams | None = None
    logits_processors: list[Any] | None = None
    best_of: int | None = None
    thinking_token_budget: int | None = None
    prompt_logprob_token_ids: list[int] | None = None
    trace_decode_token_ids: list[int] | None = None
    watermarking: Any = None
    routed_experts_prompt_start: int = 0

    def __post_init__(self) -> None:
        self.stop = _as_list("stop", [self.stop] if isinstance(self.stop, str) else self.stop)
        self.stop_token_ids = _as_list("stop_token_ids", self.stop_token_ids)
        self.bad_words = _as_list("bad_words", self.bad_words)
        self._check_ranges()
        if self.seed == -1:
            self.seed = None
        if self.temperature == 0:
            self.top_p, self.top_k, self.min_p = 1.0, 0, 0.0
        else:
            self.temperature = max(self.temperature, _MIN_TEMPERATURE)

    def _check_ranges(self) -> None:
        check_integer("n", self.n, 1, _MAX_N)
        check_number("temperature", self.temperature, 0)
        check_number("top_p", self.top_p, 0, 1, above=True)
        check_integer("top_k", self.top_k, -1)
        check_number("min_p", self.min_p, 0, 1)
        check_number("presence_penalty", self.presence_penalty, -2, 2)
        check_number("frequency_penalty", self.frequency_penalty, -2, 2)
        check_number("repetition_penalty", self.repetition_penalty, 0, above=True)
        check_integer("min_tokens", self.min_tokens, 0)
        if self.seed is not None:
            check_integer("seed", self.seed)
        if self.max_tokens is not None:
            check_integer("max_tokens", self.max_tokens, 1)
        if self.stream_interval is not None:
            check_integer("stream_interval", self.stream_interval, 1)
        check_length("truncate_prompt_tokens", self.truncate_prompt_tokens, 1)
        if self.temperature == 0 and self.n > 1:
            raise invalid("n", self.n, "be 1 at temperature 0, where all samples would be alike")
        if not all(isinstance(stop, str) and stop for stop in self.stop or ()):
            raise invalid("stop", self.stop, "hold only non-empty strings")
        if self.stop and not self.detokenize:
            raise invalid("detokenize", self.detokenize, "be True to match stop strings")
        for token in self.stop_token_ids or ():
            check_integer("stop_token_ids", token, 0)
        if not isinstance(self.output_kind, RequestOutputKind):
            raise invalid("output_kind", self.output_kind, "be a RequestOutputKind")

    @classmethod
    def from_optional(cls, **options: Any) -> "SamplingParams":
        """Like the constructor, but None means the default (except for `max_tokens`)."""
        return cls(**{k: v for k, v in options.items() if v is not None or k == "max_tokens"})

    def clone(self) -> "SamplingParams":
        return copy.deepcopy(self)

    def __repr__(self) -> str:
        fields = vars(self).items()
        changed = (f"{k}={v!r}" for k, v in fields if not is_one_of(v, (_DEFAULTS.get(k),)))
        return f"SamplingParams({', '.join(changed)})"


def _as_list(name: str, items: Any) -> list[Any]:
    try:
        return [] if items is None else list(items)
    except TypeError:
        raise invalid(name, items, "be a list") from None


_DEFAULTS = vars(SamplingParams())
