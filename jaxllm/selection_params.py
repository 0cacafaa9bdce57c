"""Defines the options for choosing among labels, which `LLM.select` and batch files use."""

import collections
import dataclasses
import logging
import re
from typing import Any

from jaxllm._utils.checks import as_list
from jaxllm._utils.columns import is_many
from jaxllm.errors import invalid, shown
from jaxllm.steering import SteeringVector, as_steering_vectors

__all__ = ["SelectionParams"]

logger = logging.getLogger(__name__)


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


def warn_if_glued(prompt: Any, labels: Any) -> None:
    """Warns if a label follows the last word or colon of a text without a space."""
    if not (isinstance(prompt, str) and re.fullmatch("[A-Za-z0-9:?.,}]", prompt[-1:])):
        return
    texts = (each for each in (labels if is_many(labels) else ()) if isinstance(each, str))
    if label := next((text for text in texts if re.match("[A-Za-z0-9]", text)), None):
        logger.warning(
            "A label continues the prompt exactly, as in %s. If a space belongs between them, end "
            "the prompt with one.",
            shown(prompt[-20:] + label),
        )
