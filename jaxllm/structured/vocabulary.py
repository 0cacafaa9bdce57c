"""Maps tokens to their bytes, and spells bytes as the tokenizer does, or in the fewest tokens."""

import bisect
import codecs
import functools
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxllm._utils.memo import Memo
from jaxllm.structured.masks import holds, mask_of
from jaxllm.structured.refusal import Refusal

Tokens = tuple[int, ...]

_CHUNK = 128  # Longer text is spelled in pieces, each of which may cost one token more.


class Vocabulary:
    """Holds the bytes of the token for each logit.

    Special tokens, EOS and ids that only the model knows have no bytes. The exception is special
    tokens that are among the `markers`, with which a model writes tool calls.
    """

    def __init__(self, tokenizer: Any, size: int, eos: int, markers: Iterable[int] = ()) -> None:
        backend = tokenizer.backend_tokenizer
        added = backend.get_added_tokens_decoder()
        self.size, self.eos = size, eos
        self.special = {
            i: token.content for i, token in added.items() if token.special and i < size
        }
        self.added = {token.content: i for i, token in added.items() if not token.special}
        self.pieces = [b""] * size
        for token, piece in token_bytes(backend).items():
            if token < size and token not in self.special and token != eos:
                self.pieces[token] = piece
        for token in self.special.keys() & set(markers):
            self.pieces[token] = self.special[token].encode()
        self.first_bytes = np.array([piece[0] if piece else -1 for piece in self.pieces])
        self.lengths = np.array(list(map(len, self.pieces)))
        self._backend = backend
        self._in_order = sorted(range(size), key=self.pieces.__getitem__)
        self._sorted_pieces = [self.pieces[token] for token in self._in_order]
        self._next_bytes: Memo[bytes, frozenset[int]] = Memo(self._find_next_bytes)
        self._first_tokens: Memo[tuple[bytes, bytes], int | None] = Memo(self._find_first_token)

    def tokens_starting_with(self, start: bytes) -> list[int]:
        low = bisect.bisect_left(self._sorted_pieces, start)
        return self._in_order[low : bisect.bisect_left(self._sorted_pieces, start + b"\xff", low)]

    def goes_on(self, start: bytes, following: bytes) -> bool:
        """Returns whether some token begins with `start` and then one of the `following` bytes."""
        return not self._next_bytes[start].isdisjoint(following)

    def first_token(self, before: bytes, text: bytes) -> int | None:
        """Returns the token with which the tokenizer begins a text, after a token's bytes."""
        return self._first_tokens[before, text]

    def _find_next_bytes(self, start: bytes) -> frozenset[int]:
        pieces = (self.pieces[token] for token in self.tokens_starting_with(start))
        return frozenset(piece[len(start)] for piece in pieces if piece != start)

    def _find_first_token(self, key: tuple[bytes, bytes]) -> int | None:
        """Encodes the text after each of a few leads, until a token begins where the text does."""
        before, text = key
        for lead in b"\n" + before, b"\n", b"1":  # Some tokenizers add a space at the very start.
            whole = (lead + text).decode(errors="replace")
            tail = b""
            for token in reversed(self._backend.encode(whole, add_special_tokens=False).ids):
                if token >= self.size or not self.pieces[token] or len(tail) > len(text):
                    break
                if (tail := self.pieces[token] + tail) == text:
                    return int(token)
        return None


def special_tokens_in(text: str, tokenizer: Any) -> dict[int, str]:
    """Returns the special tokens that a text spells, by id."""
    added = tokenizer.backend_tokenizer.get_added_tokens_decoder().items()
    return {n: token.content for n, token in added if token.special and token.content in text}


def token_bytes(backend: Any) -> dict[int, bytes]:
    """Maps each id of a `tokenizers.Tokenizer` to its bytes, which may be part of a character."""
    names = {token: name for name, token in backend.get_vocab().items()}

    def reads(name: str, text: str) -> bool:
        return bool(backend.decoder and backend.decoder.decode(["a", name]) == "a" + text)

    if reads("Ġb", " b"):
        # Such a tokenizer names a printable byte by itself, and the others by U+0100 onwards.
        printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
        others = [byte for byte in range(256) if byte not in printable]
        table = {chr(b): b for b in printable} | {chr(256 + i): b for i, b in enumerate(others)}
        return {
            token: bytes(map(table.__getitem__, name))
            if table.keys() >= set(name)
            else name.encode()
            for token, name in names.items()
        }
    if not reads("▁b", " b"):
        raise Refusal("It needs a byte-level or a SentencePiece-style tokenizer.")
    fallback = re.compile("<0x[0-9A-F]{2}>" if reads("<0x41>", "A") else "(?!)")
    return {
        token: bytes.fromhex(name[3:5])
        if fallback.fullmatch(name)
        else name.replace("▁", " ").encode()
        for token, name in names.items()
    }


class Speller:
    """Spells bytes in the fewest tokens, using only the given tokens of a vocabulary."""

    def __init__(self, vocabulary: Vocabulary, tokens: Iterable[int]) -> None:
        self.pieces = pieces = vocabulary.pieces
        usable = sorted(token for token in tokens if pieces[token])
        self.usable = mask_of(usable, vocabulary.size)
        # Of tokens with equal bytes the highest id wins, so byte fallbacks, which come first, lose.
        self._ids = {pieces[token]: token for token in usable}
        self.longest = max(map(len, self._ids), default=0)
        self._reach = {piece[:2]: len(piece) for piece in sorted(self._ids, key=len)}
        self._spelled: Memo[bytes, Tokens | None] = Memo(self._spell)
        self.spell = functools.lru_cache(64)(self._spell_in_chunks)

    def can_use(self, token: int) -> bool:
        return holds(self.usable, token)

    def _spell_in_chunks(self, data: bytes) -> Tokens | None:
        """Returns tokens that spell the bytes, or None if the usable tokens cannot."""
        tokens: Tokens = ()
        while data:
            edge = max(len(data) - _CHUNK, 0)
            while edge and data[edge] >> 6 == 2:  # A chunk must not start inside a character.
                edge -= 1
            if (spelled := self._spelled[data[edge:]]) is None:
                return None
            data, tokens = data[:edge], spelled + tokens
        return tokens

    def _spell(self, data: bytes) -> Tokens | None:
        best: Tokens | None = None if data else ()
        for size in range(min(self._reach.get(data[:2], 1), len(data)), 0, -1):
            if (token := self._ids.get(data[:size])) is not None:
                rest = self._spelled[data[size:]]
                if rest is not None and (best is None or len(rest) + 1 < len(best)):
                    best = (token, *rest)
        return best


class Transcript:
    """Decodes exactly the bytes that a constraint saw, which a tokenizer's decoder may not."""

    def __init__(self, vocabulary: Vocabulary, skip_special: bool) -> None:
        self._pieces, self._special = vocabulary.pieces, vocabulary.special
        self._skips = skip_special
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    @property
    def withheld(self) -> int:
        """How many characters an incomplete one gives, if nothing completes it."""
        return len(self._decoder.getstate()[0].decode(errors="replace"))

    def extend(self, tokens: Sequence[int]) -> str:
        shown = (t for t in tokens if t not in self._special) if self._skips else tokens
        pieces = (self._pieces[t] or self._special.get(t, "").encode() for t in shown)
        return self._decoder.decode(b"".join(pieces))
