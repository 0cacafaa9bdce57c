"""Builds the term for a schema's numbers, so that they still conform once parsed as floats."""

import functools
import json
import math
import operator
from decimal import Decimal
from fractions import Fraction

from jaxllm.structured.grammar import terms
from jaxllm.structured.grammar.terms import BLANK, NOTHING, Term, alt, optional, repeat, seq, text
from jaxllm.structured.readers import regex
from jaxllm.structured.readers.json.logic import Case
from jaxllm.structured.readers.json.schema import NUMBERS, refusal, type_of

_DIGITS = 20  # The digits on each side of the point, unless a bound needs more.
_MAX_DIGITS = 60
_PLACES_OF_A_FRACTION = 6  # The decimal places of a number that must not round to an integer.
_FLOAT_DIGITS = 15
_TRIES = 64  # Multiples to try, when floating point spoils the nearest.
_ANY_NUMBER = (
    rf"-?(0|[1-9][0-9]{{0,{_DIGITS - 1}}})(\.[0-9]{{1,{_DIGITS}}})?([eE][+-]?[0-9][0-9]?)?"
)
_BOUNDS = {
    "minimum": operator.ge,
    "exclusiveMinimum": operator.gt,
    "maximum": operator.le,
    "exclusiveMaximum": operator.lt,
}


def admits(case: Case, value: float) -> bool:
    """Returns whether a number satisfies the case. It divides as floats, as validators do."""
    for step in case.each("multipleOf"):
        if not (value % step == 0 if isinstance(step, int) else (value / step).is_integer()):
            return False
    bounded = all(test(value, bound) for key, test in _BOUNDS.items() for bound in case.each(key))
    return bounded and type_of(value) in case.types


def numerals(case: Case) -> Term:
    """Returns the term for the case's numbers, ignoring any `enum`."""
    types, steps = case.types & NUMBERS, [_exact(step) for step in case.each("multipleOf")]
    bounds = [bound for keyword in _BOUNDS for bound in case.each(keyword)]
    if types == NUMBERS and not steps and not bounds:
        return terms.lexeme(regex.full_match(_ANY_NUMBER))
    if "fraction" not in types:
        places = 0
    elif steps:
        places = max(1, min(map(_places, case.each("multipleOf"))))
    elif types == NUMBERS:
        places = min(max([_DIGITS, *(_places(bound) + 3 for bound in bounds)]), _MAX_DIGITS)
    else:
        places = _PLACES_OF_A_FRACTION
    if places > _MAX_DIGITS:
        raise refusal("multipleOf", case.path_of("multipleOf"), "is too small. Remove it.")
    low, high = _range(case, places)
    term = alt(
        _magnitudes(max(low, 0), high, places),
        seq(text("-"), _magnitudes(max(-high, 1), -low, places)),
    )
    if steps or "integer" not in types:
        step = math.lcm(*((step * 10**places).numerator for step in steps))
        term = terms.checked(term, functools.partial(_finish, case, low, high, step, places))
    return terms.lexeme(term)


def _exact(number: float) -> Fraction:
    """Returns the exact value of a number as it was written in decimal."""
    return Fraction(number if number == int(number) else Decimal(repr(number)))


def _places(number: float) -> int:
    return 0 if number == int(number) else -int(Decimal(repr(number)).as_tuple().exponent)


def _range(case: Case, places: int) -> tuple[int, int]:
    """Returns the least and the greatest allowed value, in units of the last decimal place."""
    edges: dict[int, list[int]] = {1: [], -1: []}  # Lower bounds under 1, upper bounds under -1.
    for keyword, test in _BOUNDS.items():
        inward = 1 if keyword.endswith("inimum") else -1
        for bound in case.each(keyword):
            if not places:
                edge = inward * math.ceil(inward * bound)
                edges[inward].append(edge if test(edge, bound) else edge + inward)
                continue
            nearest = float(max(min(bound, 1e300), -1e300))
            if not test(nearest, bound):
                nearest = math.nextafter(nearest, inward * math.inf)
            edges[inward].append(inward * math.ceil(inward * _exact(nearest) * 10**places))
    nearest_to_zero = max([0, *edges[1], *(-edge for edge in edges[-1])])
    usual = _DIGITS + places if "integer" in case.types else max(_FLOAT_DIGITS, places + 1)
    digits = max(usual, len(str(nearest_to_zero)) + 1)
    if digits > _MAX_DIGITS + places:
        keyword = next(keyword for keyword in _BOUNDS if case.each(keyword))
        raise refusal(keyword, case.path_of(keyword), f"needs over {_MAX_DIGITS} digits.")
    return max([1 - 10**digits, *edges[1]]), min([10**digits - 1, *edges[-1]])


def _magnitudes(low: int, high: int, places: int) -> Term:
    """Returns the term for unsigned numerals from low to high, in units of the last place."""
    options = []
    for whole in range(1, max(len(str(high)) - places, 1) + 1):
        width = whole + places
        first, last = max(low, 10 ** (width - 1) * (whole > 1)), min(high, 10**width - 1)
        if first <= last:
            options.append(_between(f"{first:0{width}}", f"{last:0{width}}", whole))
    return alt(*options)


def _digit(first: int, last: int) -> Term:
    return terms.chars(((48 + first, 48 + last),)) if first <= last else NOTHING


@functools.lru_cache(maxsize=1024)
def _between(low: str, high: str, whole: int) -> Term:
    """Returns the term for digits from low to high, with the point after `whole` of them.

    Trailing zeros after the point are optional.
    """
    if not low:
        return BLANK
    width, point = len(low), text(".") if whole == 0 else BLANK
    if not low.strip("0") and len(set(high)) == 1 and high[0] in "09":
        digit = _digit(0, int(high[0]))
        if whole < 0:
            return repeat(digit, 0, width)
        return seq(
            repeat(digit, whole, whole), optional(text("."), repeat(digit, 1, width - whole))
        )
    first, last, zeros, nines = int(low[0]), int(high[0]), "0" * (width - 1), "9" * (width - 1)
    if first == last:
        rest = seq(_digit(first, last), _between(low[1:], high[1:], whole - 1))
    else:
        inner = first + (low[1:] != zeros), last - (high[1:] != nines)
        spans = (
            ((first, inner[0] - 1), low[1:], nines),
            (inner, zeros, nines),
            ((inner[1] + 1, last), zeros, high[1:]),
        )
        rest = alt(
            *(seq(_digit(*d), _between(a, b, whole - 1)) for d, a, b in spans if d[0] <= d[1])
        )
    return optional(point, rest) if whole <= 0 and not low.strip("0") else seq(point, rest)


def _finish(case: Case, low: int, high: int, step: int, places: int, read: bytes) -> bytes | None:
    """Returns the shortest ending that makes `read` a number that the case admits, or None.

    `low`, `high` and `step` are in units of the last decimal place.
    """
    start, found = read.decode(), []
    whole, point, fraction = start.lstrip("-").partition(".")
    for sign in ("", "-") if not start else ("-" * start.startswith("-"),):
        least, most = (max(-high, 1), -low) if sign else (max(low, 0), high)
        widest = len(whole) if point or whole == "0" else max(len(str(most)) - places, 1)
        shapes = (
            (width + shown + bool(shown), width, shown)
            for width in range(max(len(whole), 1), widest + 1)
            for shown in range(
                max(len(fraction), bool(point), "integer" not in case.types), places + 1
            )
        )
        for _, width, shown in sorted(shapes):
            first, last = (int((whole + fraction).ljust(width + places, fill)) for fill in "09")
            first = max(first, least, 10 ** (width + places - 1) * (width > 1))
            stride = math.lcm(step, 10 ** (places - shown))
            values = range(first + -first % stride, min(last, most) + 1, stride)[:_TRIES]
            digits = (f"{value:0{width + places}}"[: width + shown] for value in values)
            written = (sign + d[:width] + "." * bool(shown) + d[width:] for d in digits)
            if numeral := next((n for n in written if admits(case, json.loads(n))), None):
                found.append(numeral)
                break
    return min(found, key=len)[len(start) :].encode() if found else None
