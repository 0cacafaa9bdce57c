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
    return VLLMValidationError(f"{name} must {rule}, got {value!r}.", parameter=name, value=value)


def unsupported(name: str, value: Any, way_out: str = "Leave it unset.") -> VLLMValidationError:
    shown = repr(value)
    shown = shown if len(shown) <= 80 else shown[:77] + "..."
    message = f"{name}={shown} is not supported by this version of jaxllm. {way_out}"
    return VLLMValidationError(message, parameter=name, value=value)
