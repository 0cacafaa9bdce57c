"""Translates between the regex syntaxes of JavaScript, Rust and Python."""

import functools
import re
from collections.abc import Callable

import numpy as np

from jaxllm.structured.grammar import charsets
from jaxllm.structured.grammar.charsets import Ranges
from jaxllm.structured.refusal import Refusal

_MAX_EXPANDED = 2**20
_ESCAPE = r"\\[pP](?:\{[^}]*\}|\w)|\\[ux]\{[0-9a-fA-F]+\}|\\c[a-zA-Z]|\\."
_CLASS = r"\[\^?\]?(?:\\.|[^\]\\])*\]"
_PIECE = rf"{_CLASS}|{_ESCAPE}|\(\?<(?![=!])|\{{,\d+\}}"


def as_python(pattern: str, *, any_character: bool = False) -> str:
    r"""Rewrites syntax that Python lacks: `\p{L}`, `\u{41}`, `\cJ`, `\z` and `(?<name>`.

    With `any_character`, it also rewrites JavaScript's `[^]`, which Python takes for the start of a
    class.
    """
    size = 0

    def rewrite(piece: str) -> str:
        nonlocal size
        if piece in (spellings := {"[^]": "(?s:.)", "(?<": "(?P<", r"\z": r"\Z"}):
            return spellings[piece]
        if piece[0] == "[":
            piece = re.sub(_ESCAPE, lambda found: _members(found[0]), piece, flags=re.DOTALL)
        elif (members := _members(piece)) != piece:
            piece = f"[{members}]"
        if (size := size + len(piece)) > _MAX_EXPANDED:
            raise Refusal(r"A regex has too many \p classes. Use a repeat such as \p{L}{9}.")
        return piece

    return _rewritten(pattern, rewrite, r"\[\^\]|" * any_character + _PIECE)


def as_javascript(pattern: str) -> str:
    r"""Rewrites `\A`, `\Z`, `\z` and `{,n}`, which JavaScript reads as plain text or rejects."""
    anchors = {r"\A": "^", r"\Z": "$", r"\z": "$"}
    return _rewritten(pattern, lambda p: "{0" + p[1:] if p[0] == "{" else anchors.get(p, p))


def _rewritten(pattern: str, rewrite: Callable[[str], str], piece: str = _PIECE) -> str:
    return re.sub(piece, lambda found: rewrite(found[0]), pattern, flags=re.DOTALL)


def _members(escape: str) -> str:
    """Spells an escape as it would be written inside a character class in Python."""
    if escape[:2] in (r"\p", r"\P"):
        ranges = _property(escape)
    elif escape[:3] in (r"\u{", r"\x{") and (point := int(escape[3:-1], 16)) <= charsets.LAST:
        ranges = ((point, point),)
    elif escape[:2] == r"\c" and escape[2:]:
        ranges = ((ord(escape[2]) % 32,) * 2,)
    else:
        return escape
    return "".join(rf"\U{low:08x}" + rf"-\U{high:08x}" * (high > low) for low, high in ranges)


@functools.lru_cache(maxsize=256)
def _property(escape: str) -> Ranges:
    """Returns the characters that an escape for a Unicode property matches."""
    import regex  # Python's own module knows no Unicode properties.

    try:
        runs = regex.finditer(escape + "+", every_character())
    except regex.error:
        raise Refusal(f"{escape:.60} is no Unicode property. Check its name.") from None
    return tuple((run.start(), run.end() - 1) for run in runs)


def every_character() -> str:
    """Returns a string of all code points in order, so that an index is a code point."""
    return np.arange(charsets.LAST + 1, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
