"""Gives a short `repr` to dataclasses that hold thousands of numbers."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

_NUMBERS, _CHARACTERS = 8, 100


class Readable:
    """Provides a `repr` that shortens long values and leaves out unset fields.

    Subclasses must be dataclasses with `repr=False`.
    """

    def __repr__(self) -> str:
        fields = sorted(dataclasses.fields(self), key=lambda field: bool(field.kw_only))  # type: ignore[arg-type]
        shown = (
            f"{field.name}={_short(field.name, value)}"
            for field in fields
            if field.repr and (value := getattr(self, field.name)) is not None
            if field.default in (None, dataclasses.MISSING) or value != field.default
        )
        return f"{type(self).__name__}({', '.join(shown)})"


def _short(name: str, value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"<array of shape {value.shape}>"
    if name in ("logprobs", "prompt_logprobs") and not (value and isinstance(value[0], float)):
        return f"<{len(value)} positions>"
    if name == "prompt" and len(value) > 2 * _CHARACTERS:
        return repr(f"{value[:_CHARACTERS]} ... {value[-_CHARACTERS:]}")
    if isinstance(value, Sequence) and len(value) > _NUMBERS and isinstance(value[0], int | float):
        return f"[{', '.join(map(repr, value[: _NUMBERS - 2]))}, ... {len(value)} in all]"
    return repr(value)
