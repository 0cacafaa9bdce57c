"""Defines the options for sampling and stopping, under vLLM's names."""

import copy
import dataclasses
import enum
import math
import numbers
from collections.abc import Mapping
from typing import Any, ClassVar

from jaxllm._utils import request_limits
from jaxllm._utils.checks import (
    as_list,
    check_integer,
    check_length,
    check_number,
    check_size,
    check_switch,
    indices,
    is_one_of,
    token_ids,
)
from jaxllm.errors import invalid, unsupported
from jaxllm.sites import SiteName, site_names
from jaxllm.steering import SteeringVector, as_steering_vectors

__all__ = [
    "BeamSearchParams",
    "GuidedDecodingParams",
    "RepetitionDetectionParams",
    "RequestOutputKind",
    "SamplingParams",
    "StructuredOutputsParams",
]

_CONSTRAINTS = ("json", "json_object", "regex", "choice", "grammar", "structural_tag")
_SWITCHES = (
    *("ignore_eos", "include_stop_str_in_output", "detokenize", "skip_special_tokens"),
    *("spaces_between_special_tokens", "skip_reading_prefix_cache", "flat_logprobs", "entropy"),
)
_MIN_TEMPERATURE = 0.01


class RequestOutputKind(enum.Enum):
    """Selects what each of a request's streamed outputs holds."""

    CUMULATIVE = 0  # Every output repeats all that came before.
    DELTA = 1  # Every output holds only what is new.
    FINAL_ONLY = 2  # There is only one output, at the end.


@dataclasses.dataclass
class StructuredOutputsParams:
    """Holds a constraint on the output, which `docs/structured-outputs.md` describes.

    Exactly one kind of constraint must be set.
    """

    json: Any = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None
    structural_tag: str | dict[str, Any] | None = None
    close_on_length: bool = dataclasses.field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        kind = self.kind()
        value = getattr(self, kind)
        if kind == "choice":
            self.choice = choice = [] if isinstance(value, str) else as_list(kind, value)
            if not choice or not all(isinstance(option, str) for option in choice):
                raise invalid(kind, value, "be a list of one or more strings")
        elif kind == "json_object":
            check_switch(kind, value)
        for name in ("regex", "grammar", "whitespace_pattern"):
            if not isinstance(getattr(self, name), str | None):
                raise invalid(name, getattr(self, name), "be a string")
        for name in ("disable_any_whitespace", "disable_additional_properties", "close_on_length"):
            check_switch(name, getattr(self, name))
        if self.disable_any_whitespace and self.whitespace_pattern:
            rule = "be unset with disable_any_whitespace"
            raise invalid("whitespace_pattern", self.whitespace_pattern, rule)

    def kind(self) -> str:
        """Returns the name of the field that holds the constraint."""
        given = [name for name in _CONSTRAINTS if getattr(self, name) is not None]
        if self.json_object is False:
            given.remove("json_object")
        if len(given) != 1:
            raise invalid("structured_outputs", given, f"set exactly one of {_CONSTRAINTS}")
        return given[0]


@dataclasses.dataclass
class GuidedDecodingParams(StructuredOutputsParams):
    """Accepts a constraint under vLLM's older name for `StructuredOutputsParams`."""

    backend: str | None = None
    disable_fallback: bool = False


@dataclasses.dataclass
class RepetitionDetectionParams:
    """Ends an output once it repeats one pattern of tokens `min_count` times in a row."""

    max_pattern_size: int = 0  # 0 turns detection off.
    min_pattern_size: int = 0
    min_count: int = 0

    def __post_init__(self) -> None:
        check_integer("max_pattern_size", self.max_pattern_size, 0)
        check_integer("min_pattern_size", self.min_pattern_size, 0, self.max_pattern_size)
        check_integer("min_count", self.min_count, 2 if self.max_pattern_size else 0)


@dataclasses.dataclass
class BeamSearchParams:
    """Holds the options of `LLM.beam_search`."""

    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0
    length_penalty: float = 1.0
    include_stop_str_in_output: bool = False  # Beam search has no stop strings.
    structured_outputs: StructuredOutputsParams | None = None
    skip_special_tokens: bool = True
    steering_vectors: list[SteeringVector] | None = None

    def __post_init__(self) -> None:
        if self.steering_vectors is not None:
            self.steering_vectors = as_steering_vectors(self.steering_vectors)
        check_integer("beam_width", self.beam_width, 1, request_limits.BEAMS)
        check_integer("max_tokens", self.max_tokens, 1)
        check_number("temperature", self.temperature, 0)
        check_number("length_penalty", self.length_penalty, -32, 32)
        if self.structured_outputs is not None:
            raise unsupported("structured_outputs", self.structured_outputs, "Use generate().")


@dataclasses.dataclass(kw_only=True)
class SamplingParams:
    """Holds the sampling options of one request.

    `docs/sampling.md` describes each option, and lists those that are refused. Fields may be
    assigned after construction, because they are checked again when the request is submitted.
    """

    # Outlines reads the field names here, because vLLM's class is a msgspec struct.
    __struct_fields__: ClassVar[tuple[str, ...]]

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    max_tokens: int | None = 16
    min_tokens: int = 0
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    structured_outputs: StructuredOutputsParams | None = None
    guided_decoding: GuidedDecodingParams | None = None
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
    output_text_buffer_length: int = 0  # Internal to vLLM, and without effect here.
    flat_logprobs: bool = False
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logprob_token_ids: list[int] | None = None
    prompt_logprob_start: int | None = None
    entropy: bool = False
    hidden_states: list[SiteName] | None = None
    prompt_hidden_states: list[SiteName] | None = None
    prompt_attentions: list[int] | None = None
    prompt_positions: Any = "all"  # Or "mean", or a list of indices.
    bad_words: list[str] | None = None
    repetition_detection: RepetitionDetectionParams | None = None
    logits_processors: list[Any] | None = None
    best_of: int | None = None
    thinking_token_budget: int | None = None
    prompt_logprob_token_ids: list[int] | None = None
    trace_decode_token_ids: list[int] | None = None
    watermarking: Any = None
    routed_experts_prompt_start: int = 0
    steering_vectors: list[SteeringVector] | None = None

    def __post_init__(self) -> None:
        self.stop = as_list("stop", [self.stop] if isinstance(self.stop, str) else self.stop)
        self.stop_token_ids = as_list("stop_token_ids", self.stop_token_ids)
        words = self.bad_words
        self.bad_words = as_list("bad_words", [words] if isinstance(words, str) else words)
        if self.logits_processors is not None:
            self.logits_processors = as_list("logits_processors", self.logits_processors)
        if self.steering_vectors is not None:
            self.steering_vectors = as_steering_vectors(self.steering_vectors)
        if self.allowed_token_ids is not None:
            self.allowed_token_ids = token_ids("allowed_token_ids", self.allowed_token_ids)
        if self.logit_bias is not None:
            self.logit_bias = _as_bias(self.logit_bias)
        self._check_readings()
        self._check_ranges()
        self._check_logprobs()
        self._check_constraint()
        if self.seed == -1:
            self.seed = None
        if self.temperature == 0:
            self.top_p, self.top_k, self.min_p = 1.0, 0, 0.0
        else:
            self.temperature = max(self.temperature, _MIN_TEMPERATURE)

    def _check_readings(self) -> None:
        for name in ("hidden_states", "prompt_hidden_states"):
            if (given := getattr(self, name)) is not None:
                setattr(self, name, site_names(name, given))
        if self.prompt_attentions is not None:
            self.prompt_attentions = as_list("prompt_attentions", self.prompt_attentions)
            for index in self.prompt_attentions:
                check_integer("prompt_attentions", index)
        if is_one_of(positions := self.prompt_positions, ("all",)):
            return
        if not is_one_of(positions, ("mean",)):
            self.prompt_positions = indices("prompt_positions", positions, "'all', 'mean'")
        if not (self.prompt_hidden_states or self.prompt_attentions):
            rule = "be unset without prompt_hidden_states or prompt_attentions"
            raise invalid("prompt_positions", positions, rule)

    def _check_ranges(self) -> None:
        for name in _SWITCHES:
            if type(value := getattr(self, name)) is not bool and value is not None:
                check_switch(name, value)
        check_integer("n", self.n, 1, request_limits.SAMPLES)
        check_number("temperature", self.temperature, 0)
        check_number("top_p", self.top_p, 0, 1, above=True)
        check_integer("top_k", self.top_k, -1)
        check_number("min_p", self.min_p, 0, 1)
        check_number("presence_penalty", self.presence_penalty, -2, 2)
        check_number("frequency_penalty", self.frequency_penalty, -2, 2)
        check_number("repetition_penalty", self.repetition_penalty, 0, above=True)
        check_integer("min_tokens", self.min_tokens, 0)
        if self.routed_experts_prompt_start is not None:
            check_integer("routed_experts_prompt_start", self.routed_experts_prompt_start, 0)
        if self.seed is not None:
            check_integer("seed", self.seed)
        if self.max_tokens is not None:
            reads = self.prompt_hidden_states or self.prompt_attentions
            only_reads = (reads or self.prompt_logprobs is not None) and self.n == 1
            check_integer("max_tokens", self.max_tokens, 0 if only_reads else 1)
            if self.min_tokens > self.max_tokens:
                raise invalid(
                    "min_tokens", self.min_tokens, f"be at most max_tokens={self.max_tokens}"
                )
        check_length("thinking_token_budget", self.thinking_token_budget, 0)
        if self.stream_interval is not None:
            check_integer("stream_interval", self.stream_interval, 1)
        check_length("truncate_prompt_tokens", self.truncate_prompt_tokens, 1)
        if self.temperature == 0 and self.n > 1:
            raise invalid("n", self.n, "be 1 at temperature 0, where all samples would be alike")
        for name, phrases in ("stop", self.stop), ("bad_words", self.bad_words):
            for phrase in phrases or ():
                if not (isinstance(phrase, str) and phrase):
                    raise invalid(name, phrases, "hold only non-empty strings")
                check_size(
                    name, len(phrase), request_limits.PHRASE_CHARACTERS, "characters an entry"
                )
        if self.stop and not self.detokenize:
            raise invalid("detokenize", self.detokenize, "be True to match stop strings")
        for token in self.stop_token_ids or ():
            check_integer("stop_token_ids", token, 0)
        if not isinstance(self.output_kind, RequestOutputKind):
            raise invalid("output_kind", self.output_kind, "be a RequestOutputKind")
        if (detection := self.repetition_detection) is not None:
            if not isinstance(detection, RepetitionDetectionParams):
                raise invalid("repetition_detection", detection, "be a RepetitionDetectionParams")
            self.repetition_detection = dataclasses.replace(detection)

    def _check_logprobs(self) -> None:
        for name, low in ("logprobs", -1), ("prompt_logprobs", -1), ("prompt_logprob_start", 0):
            if (value := getattr(self, name)) is not None:
                value = int(value) if isinstance(value, bool) else value
                check_integer(name, value, low)
                setattr(self, name, int(value))
        if self.logprob_token_ids is not None:
            named = as_list("logprob_token_ids", self.logprob_token_ids)
            self.logprob_token_ids = token_ids("logprob_token_ids", named) if named else None
            if named and self.logprobs not in (None, len(named)):
                raise invalid("logprobs", self.logprobs, "be unset with logprob_token_ids")

    def _check_constraint(self) -> None:
        for name in ("structured_outputs", "guided_decoding"):
            value = getattr(self, name)
            if value is not None and not isinstance(value, StructuredOutputsParams):
                raise invalid(name, value, "be a StructuredOutputsParams")
        if self.guided_decoding and self.structured_outputs not in (None, self.guided_decoding):
            raise invalid(
                "guided_decoding", self.guided_decoding, "be unset with structured_outputs"
            )

    @classmethod
    def from_optional(cls, **options: Any) -> "SamplingParams":
        """Builds params in which None means the default, except for `max_tokens`.

        Logit biases are clamped to ±100.
        """
        if options.get("logit_bias") is not None:
            biases = _as_bias(options["logit_bias"]).items()
            options["logit_bias"] = {token: min(max(x, -100.0), 100.0) for token, x in biases}
        return cls(**{k: v for k, v in options.items() if v is not None or k == "max_tokens"})

    def clone(self) -> "SamplingParams":
        """Returns a deep copy that shares the logits processors, to avoid recompiling them."""
        return copy.deepcopy(self, {id(f): f for f in self.logits_processors or ()})

    def __repr__(self) -> str:
        fields = vars(self).items()
        changed = (f"{k}={v!r}" for k, v in fields if not is_one_of(v, (_DEFAULTS.get(k),)))
        return f"SamplingParams({', '.join(changed)})"


def _as_bias(given: Any) -> dict[int, float]:
    """Validates and copies a `logit_bias`. Its keys may be strings, as they are in JSON."""
    if not isinstance(given, Mapping):
        raise invalid("logit_bias", given, "map token ids to numbers")
    check_size("logit_bias", len(given), request_limits.ENTRIES["logit_bias"], "entries")
    bias = {}
    for key, value in given.items():
        token = int(key) if isinstance(key, str) and key.isdecimal() else key
        check_integer("logit_bias", token, 0)
        if not (isinstance(value, numbers.Real) and abs(value) == math.inf):
            check_number("logit_bias", value, -math.inf)
        bias[int(token)] = float(value)
    return bias


_DEFAULTS = vars(SamplingParams())
SamplingParams.__struct_fields__ = tuple(_DEFAULTS)
