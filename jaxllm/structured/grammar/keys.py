"""Follows the keys of a JSON text, since a grammar cannot keep an unlisted key from repeating."""

from typing import NamedTuple

_QUOTE, _BACKSLASH, _COMMA, _OBJECT, _ARRAY = b'"\\,{['


class Keys(NamedTuple):
    """Holds what is open at some point of a JSON text."""

    # For each open object, its keys so far. An open array has None.
    brackets: tuple[frozenset[bytes] | None, ...] = ()
    key: bytes | None = None  # The key that is due or being written, from its first quote on.
    in_string: bool = False
    escaped: bool = False

    def after(self, data: bytes) -> "Keys | None":
        """Returns what is open after more text, or None if that repeats a key."""
        brackets, key, in_string, escaped = self
        for byte in data:
            if in_string:
                in_string, escaped = escaped or byte != _QUOTE, byte == _BACKSLASH and not escaped
                if key is not None and in_string:
                    key += bytes([byte])
                elif key is not None:
                    if key in (seen := brackets[-1] or frozenset()):
                        return None
                    brackets, key = (*brackets[:-1], seen | {key}), None
            elif byte == _QUOTE:
                in_string = True
            elif byte == _OBJECT:
                brackets, key = (*brackets, frozenset()), b""
            elif byte == _ARRAY:
                brackets = *brackets, None
            elif byte in b"]}":
                brackets, key = brackets[:-1], None
            elif byte == _COMMA and brackets and brackets[-1] is not None:
                key = b""
        return Keys(brackets, key, in_string, escaped)
