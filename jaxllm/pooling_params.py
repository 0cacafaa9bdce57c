"""Defines the options for pooling a prompt's hidden states, under vLLM's names."""

import copy
import dataclasses
import math
from typing import Any

from jaxllm._utils.checks import check_integer, check_number, check_switch, token_ids
from jaxllm.errors import invalid
from jaxllm.steering import SteeringVector, as_steering_vectors

__all__ = ["PoolerConfig", "PoolingParams"]

TASKS = ("embed", "classify", "token_embed", "token_classify")
_SEQUENCE_TYPES, _TOKEN_TYPES = ("CLS", "LAST", "MEAN"), ("ALL", "STEP")


@dataclasses.dataclass(kw_only=True)
class _Options:
    """Holds the options that `PoolingParams` and `PoolerConfig` share."""

    use_activation: bool | None = None
    dimensions: int | None = None
    task: str | None = None
    step_tag_id: int | None = None
    returned_token_ids: list[int] | None = None

    def __post_init__(self) -> None:
        if self.use_activation is not None:
            check_switch("use_activation", self.use_activation)
        if self.dimensions is not None:
            check_integer("dimensions", self.dimensions, 1)
        if self.step_tag_id is not None:
            check_integer("step_tag_id", self.step_tag_id, 0)
        if self.returned_token_ids is not None:
            self.returned_token_ids = token_ids("returned_token_ids", self.returned_token_ids)
        _check_choice("task", self.task, TASKS)


@dataclasses.dataclass(kw_only=True)
class PoolingParams(_Options):
    """Holds the pooling options of one request, which `docs/pooling.md` describes.

    A field that is None takes the engine's default.
    """

    skip_reading_prefix_cache: bool | None = None
    steering_vectors: list[SteeringVector] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.steering_vectors is not None:
            self.steering_vectors = as_steering_vectors(self.steering_vectors)

    def clone(self) -> "PoolingParams":
        return copy.deepcopy(self)


@dataclasses.dataclass(kw_only=True)
class PoolerConfig(_Options):
    """Holds an engine's pooling defaults. A field that is None takes the model's own value."""

    pooling_type: str | None = None  # Sets whichever of the next two fields accepts the value.
    seq_pooling_type: str | None = None
    tok_pooling_type: str | None = None
    logit_mean: float | None = None
    logit_sigma: float | None = None
    normalize: bool | None = None  # The older name of `use_activation` for embeddings.
    softmax: bool | None = None  # The older name of `use_activation` for classification.

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_choice("pooling_type", self.pooling_type, _SEQUENCE_TYPES + _TOKEN_TYPES)
        for name, kinds in (
            ("seq_pooling_type", _SEQUENCE_TYPES),
            ("tok_pooling_type", _TOKEN_TYPES),
        ):
            if self.pooling_type in kinds:
                _check_choice(name, getattr(self, name), (self.pooling_type,))
                setattr(self, name, self.pooling_type)
            _check_choice(name, getattr(self, name), kinds)
        if self.logit_mean is not None:
            check_number("logit_mean", self.logit_mean, -math.inf)
        if self.logit_sigma is not None:
            check_number("logit_sigma", self.logit_sigma, 0, above=True)


def _check_choice(name: str, value: Any, choices: tuple[str | None, ...]) -> None:
    if value is not None and value not in choices:
        raise invalid(name, value, f"be one of {choices}")
