"""Defines the options for choosing among labels, which `LLM.select` and batch files use."""

import collections
import dataclasses
from typing import Any

from jaxllm._utils.checks import as_list
from jaxllm.errors import invalid
from jaxllm.steering import SteeringVector, as_steering_vectors

__all__ = ["SelectionParams"]


@dataclasses.dataclass
class SelectionParams:
    """Holds the labels of one request. Each is a text that may continue the prompt."""

    labels: Any
    steering_vectors: list[SteeringVector] | None = None

    def __post_init__(self) -> None:
        given = self.labels
        self.labels = labels = [] if isinstance(given, str) else as_list("labels", given)
        if not labels or not all(isinstance(label, str) and label for label in labels):
            raise invalid("labels", labels or given, "be a list of one or more non-empty strings")
        if repeated := [label for label, n in collections.Counter(labels).items() if n > 1]:
            raise invalid("labels", repeated[0], "name each label once")
        if self.steering_vectors is not None:
            self.steering_vectors = as_steering_vectors(self.steering_vectors)
