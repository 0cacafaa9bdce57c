"""Turns tokens into text as they are generated."""

import contextlib
import copy
from collections.abc import Callable, Sequence
from typing import Any

from tokenizers.decoders import DecodeStream

from jaxllm.sampling_params import SamplingParams

_LONGEST_CHARACTER = 4  # A character has at most this many bytes, and so this many tokens.
_CONTEXT_TOKENS = 16
_REPLACEMENT = "\ufffd"  # The bytes of an incomplete character decode to this.


class TokenTexts:
    """Decodes single tokens, for the `decoded_token` of logprobs.

    Where a character spans several tokens, the last gives the whole character and the others give
    "".
    """

    def __init__(self, tokenizer: Any) -> None:
        self._backend = tokenizer.backend_tokenizer
        # Decoders drop a space at the very start, so something must come before.
        self._lead = self._backend.encode("a", add_special_tokens=False).ids
        self._lead_length = len(self._backend.decode(self._lead, False))
        self._known: dict[int, str] = {}

    def of_each(self, tokens: list[int], before: Callable[[], Sequence[int]]) -> list[str]:
        """Returns the text that each token would add to the tokens that `before` returns."""
        texts = map(self._alone, tokens)
        return [
            self._ending(token, text, before) if _REPLACEMENT in text else text
            for token, text in zip(tokens, texts, strict=True)
        ]

    def _ending(self, token: int, text: str, before: Callable[[], Sequence[int]]) -> str:
        run = [token]
        for earlier in reversed(before()):
            if _REPLACEMENT not in self._alone(earlier):
                break
            run.insert(0, earlier)
            if _REPLACEMENT not in (whole := self._decode(run)):
                return whole
        return "" if text.endswith(_REPLACEMENT) else text

    def _alone(self, token: int) -> str:
        if (text := self._known.get(token)) is None:
            text = self._known[token] = self._decode([token])
        return text

    def _decode(self, tokens: list[int]) -> str:
        return str(self._backend.decode(self._lead + tokens, False)[self._lead_length :])


class Detokenizer:
    """Decodes one sample's tokens as a continuation of its prompt, so a leading space survives."""

    def __init__(self, tokenizer: Any, prompt: Sequence[int], params: SamplingParams) -> None:
        self._backend = tokenizer.backend_tokenizer
        self._skip_special = bool(params.skip_special_tokens)
        self._stream = DecodeStream(skip_special_tokens=self._skip_special)
        spaced = params.skip_special_tokens or params.spaces_between_special_tokens
        self._unspaced = {} if spaced else self._backend.get_added_tokens_decoder()
        self._last = -1
        self._held: list[int] = []  # Tokens that have given no text yet.
        tail = list(prompt[-_CONTEXT_TOKENS:])
        if (text := self._decode(tail)) and not text.endswith(_REPLACEMENT):
            self._stream.step(self._backend, tail)
        elif self._decode(prompt):  # The tail has no text, or is cut inside a character.
            self._restart(self._begun_character(list(prompt)))

    def _decode(self, tokens: Sequence[int]) -> str:
        return str(self._backend.decode(tokens, self._skip_special))

    def _encode(self, text: str) -> list[int]:
        return list(self._backend.encode(text, add_special_tokens=False).ids)

    def _begun_character(self, prompt: list[int]) -> list[int]:
        """Returns the prompt's last tokens if they spell only part of a character, or else []."""
        # A replacement character that was typed comes back as the same tokens.
        if self._encode(self._backend.decode(prompt, False))[-2:] != prompt[-2:]:
            for edge in range(len(prompt), max(len(prompt) - _LONGEST_CHARACTER, -1), -1):
                if not self._decode(prompt[:edge]).endswith(_REPLACEMENT):
                    return prompt[edge:]
        return []

    def _restart(self, tokens: list[int]) -> str:
        """Starts a stream in the middle of some text, and returns what `tokens` add to it."""
        self._stream = DecodeStream(skip_special_tokens=self._skip_special)
        self._stream.step(self._backend, self._encode("a"))
        self._held = tokens
        return (self._stream.step(self._backend, tokens) or "") if tokens else ""

    @property
    def withheld(self) -> int:
        """How many characters the tokens that have given no text yet give, if no more follow."""
        return len(self._decode(self._held))

    def extend(self, tokens: list[int]) -> str:
        """Returns the text that these tokens complete, as calling `step` for each would.

        It is many times faster than that where all their characters are whole.
        """
        if len(tokens) > 1 and not self._unspaced and not self._held:
            with contextlib.suppress(Exception):  # tokenizers raises no narrower type.
                stream = copy.copy(self._stream)
                if (text := stream.step(self._backend, tokens)) and _REPLACEMENT not in text:
                    self._stream = stream
                    return str(text)
        return "".join(map(self.step, tokens))

    def step(self, token: int) -> str:
        """Returns the text that this token completes, which is empty inside a character."""
        self._held.append(token)
        try:
            piece: str = self._stream.step(self._backend, token) or ""
        except Exception:  # tokenizers raises no narrower type.
            piece = self._restart(self._held)  # Invalid bytes changed text already returned.
        if piece:
            self._held.clear()
        if token in self._unspaced and self._last in self._unspaced:
            piece = self._unspaced[token].content
        self._last = token
        return piece
