"""Defines the validation error, under vLLM's name, and builds its messages."""

import reprlib
from typing import Any


class VLLMValidationError(ValueError):
    """Reports a request or a setting that the engine refuses.

    `code` is OpenAI's, where its clients act on one. `in_json` replaces the message for a request
    in JSON, where the remedies of Python do not exist.
    """

    def __init__(
        self,
        message: str,
        *,
        parameter: str | None = None,
        value: Any = None,
        code: str | None = None,
        in_json: str | None = None,
    ) -> None:
        super().__init__(message)
        self.parameter, self.value, self.code, self.in_json = parameter, value, code, in_json


NEEDS_DTYPE = "Try dtype='float32', or from sm_80 'bfloat16'."  # It ends an overflow's message.
BAD_INPUT = VLLMValidationError, TypeError  # The errors that one bad prompt can cause.


def invalid(name: str, value: Any, rule: str) -> VLLMValidationError:
    """Builds the error for a bad value. `rule` completes the sentence "`name` must ..."."""
    message = f"{name} must {rule}, got {shown(value)}."
    return VLLMValidationError(message, parameter=name, value=value)


def unsupported(name: str, value: Any, way_out: str = "Leave it unset.") -> VLLMValidationError:
    """Builds the error for an unsupported option. `way_out` tells the user what to do."""
    option = f"{name if str(name).isprintable() else shown(name)!s:.80}={shown(value, 80)}"
    message = f"{option} is not supported by this version of jaxllm. {way_out}"
    return VLLMValidationError(message, parameter=name, value=value)


def at_index(error: Exception, what: str, index: int) -> Exception:
    """Begins an error's message with the place of its prompt, and keeps both parts apart too."""
    vars(error).update(index=index, problem=str(error))
    error.args = (f"{what} at index {index}: {error}",)
    return error


def shown(value: Any, width: int = 200) -> str:
    """Quotes a user's value for a message or a log, on one line and cut short."""
    text = _REPR.repr(value) if isinstance(value, str | list | dict) else repr(value)
    return text if len(text) <= width else text[: width - 3] + "..."


_REPR = reprlib.Repr()  # Unlike `repr`, it never reads the whole of a huge value.
_REPR.maxstring = _REPR.maxother = 1000
_REPR.maxlist = _REPR.maxdict = 12
_REPR.maxlevel = 4
