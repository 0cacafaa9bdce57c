"""Defines the validation error, under vLLM's name, and builds its messages."""

from typing import Any


class VLLMValidationError(ValueError):
    """Reports a request or a setting that the engine refuses."""

    def __init__(self, message: str, *, parameter: str | None = None, value: Any = None) -> None:
        super().__init__(message)
        self.parameter = parameter
        self.value = value


BAD_INPUT = VLLMValidationError, TypeError  # The errors that one bad prompt can cause.


def invalid(name: str, value: Any, rule: str) -> VLLMValidationError:
    """Builds the error for a bad value. `rule` completes the sentence "`name` must ..."."""
    message = f"{name} must {rule}, got {_shown(value, 200)}."
    return VLLMValidationError(message, parameter=name, value=value)


def unsupported(name: str, value: Any, way_out: str = "Leave it unset.") -> VLLMValidationError:
    """Builds the error for an unsupported option. `way_out` tells the user what to do."""
    message = f"{name}={_shown(value, 80)} is not supported by this version of jaxllm. {way_out}"
    return VLLMValidationError(message, parameter=name, value=value)


def _shown(value: Any, width: int) -> str:
    text = repr(value)
    return text if len(text) <= width else text[: width - 3] + "..."
