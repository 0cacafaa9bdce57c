"""Validates the numbers, switches and lists that users pass."""

import itertools
import math
import numbers
import sys
from typing import Any

from jaxllm._utils import request_limits
from jaxllm._utils.columns import check_not_table
from jaxllm.errors import VLLMValidationError, invalid


def is_integer(value: Any) -> bool:
    """Returns whether the value is a Python or NumPy integer. Booleans do not count."""
    return type(value) is int or (type(value) is not bool and isinstance(value, numbers.Integral))


def is_one_of(value: Any, options: tuple[Any, ...]) -> bool:
    """Returns `value in options`, but False for an array, which would compare by element."""
    return not getattr(value, "ndim", 0) and value in options


def check_switch(name: str, value: Any) -> None:
    if not is_one_of(value, (True, False)):
        raise invalid(name, value, "be True or False")


def check_length(name: str, value: Any, low: int) -> None:
    """Accepts None, -1 for as many tokens as fit, or a token count of at least `low`."""
    if value is not None and not (is_integer(value) and (value == -1 or value >= low)):
        raise invalid(name, value, f"be -1 or an integer of at least {low}")


def check_integer(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> None:
    if not (is_integer(value) and low <= value <= high):
        bounds = f" from {low} to {high}" if high < math.inf else f" of at least {low}"
        raise invalid(name, value, "be an integer" + (bounds if low > -math.inf else ""))


def check_number(
    name: str, value: Any, low: float, high: float = math.inf, *, above: bool = False
) -> None:
    """Accepts finite numbers in [low, high], or in (low, high] with `above`."""
    if type(value) is float and low < value <= min(high, sys.float_info.max):
        return
    real = type(value) in (float, int) or isinstance(value, numbers.Real)
    finite = real and (
        abs(value) <= sys.float_info.max if type(value) is int else math.isfinite(value)
    )
    if not (finite and low <= value <= high) or (above and value == low):
        interval = f"{'(' if above else '['}{low}, {high}{']' if high < math.inf else ')'}"
        raise invalid(name, value, f"be a number in {interval}")


def check_size(name: str, size: int, most: int, unit: str) -> None:
    if size > most:
        message = f"{name} is past its limit of {most:,} {unit}. Shorten it."
        raise VLLMValidationError(message, parameter=name)


def as_list(name: str, items: Any) -> list[Any]:
    """Returns an iterable or a column as a list, and None as an empty list.

    If `name` has a limit on its entries, reading stops just past the limit, and raises.
    """
    if items is None:
        return []
    check_not_table(name, items)
    items = items.to_pylist() if hasattr(items, "to_pylist") else items
    most = request_limits.ENTRIES.get(name, sys.maxsize - 1)
    try:
        listed = list(itertools.islice(items, most + 1))
    except TypeError:
        raise invalid(name, items, "be a list") from None
    check_size(name, len(listed), most, "entries")
    return listed


def indices(name: str, items: Any, rule: str) -> tuple[int, ...]:
    """Returns one or more integers as a tuple. `rule` says what else the option may be."""
    is_text = isinstance(items, str)
    listed = [] if is_text else as_list(name, items.tolist() if hasattr(items, "tolist") else items)
    if not listed:
        raise invalid(name, items, f"be {rule}, or a list of indices")
    for index in listed:
        check_integer(name, index)
    return tuple(map(int, listed))


def token_ids(name: str, items: Any) -> list[int]:
    """Returns the items as Python integers. Raises if there are none, or one is not a token id."""
    if not (tokens := as_list(name, items)):
        raise invalid(name, items, "be None or hold a token")
    if {*map(type, tokens)} == {int} and min(tokens) >= 0:
        return tokens
    for token in tokens:
        check_integer(name, token, 0)
    return list(map(int, tokens))
