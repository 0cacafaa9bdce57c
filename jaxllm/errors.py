"""Errors, under vLLM's names."""

from typing import Any


class VLLMValidationError(ValueError):
    """A request or a setting that the engine refuses."""

    def __init__(self, message: str, *, parameter: str | None = None, value: Any = None) -> None:
        super().__init__(message)
        self.parameter = parameter
        self.value = value


BAD_INPUT = VLLMValidationError, TypeError  # What one prompt can be at fault for.


def invalid(name: str, value: Any, rule: str) -> VLLMValidationError:
    """`rule` completes the sentence "`name` must ..."."""
    message = f"{name} must {rule}, got {_shown(value, 200)}."
    return VLLMValidationError(message, parameter=name, value=value)


def unsupported(name: str, value: Any, way_out: str = "Leave it unset.") -> VLLMValidationError:
    message = f"{name}={_shown(value, 80)} is not supported by this version of jaxllm. {way_out}"
    return VLLMValidationError(message, parameter=name, value=value)


def _shown(value: Any, width: int) -> str:
    text = repr(value)
    return text if len(text) <= width else text[: width - 3] + "..."
