"""Checks of the numbers that users pass."""

import math
import numbers
from typing import Any

from jaxllm.errors import invalid


def is_integer(value: Any) -> bool:
    """True for Python's and NumPy's integers, and false for booleans."""
    return type(value) is int or (isinstance(value, numbers.Integral) and type(value) is not bool)


def check_integer(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> None:
    if not (is_integer(value) and low <= value <= high):
        bounds = f" from {low} to {high}" if high < math.inf else f" of at least {low}"
        raise invalid(name, value, "be an integer" + (bounds if low > -math.inf else ""))


def check_number(
    name: str, value: Any, low: float, high: float = math.inf, *, above: bool = False
) -> None:
    """Accepts finite numbers in [low, high], or in (low, high] with `above`."""
    real = type(value) is float or isinstance(value, numbers.Real)
    if not (real and math.isfinite(value) and low <= value <= high) or (above and value == low):
        interval = f"{'(' if above else '['}{low}, {high}{']' if high < math.inf else ')'}"
        raise invalid(name, value, f"be a number in {interval}")
