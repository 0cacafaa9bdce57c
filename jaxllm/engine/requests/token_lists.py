"""Shares the options of `SamplingParams` that may list a whole vocabulary.

Prompts often have params of their own that differ only in a seed. Equal lists are checked,
converted and held once, for as long as a request uses them.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxllm.engine.text.tokenizer import needs_tokenizer
from jaxllm.errors import invalid
from jaxllm.sampling_params import SamplingParams
from jaxllm.structured.rules import Bans

NAMES = "allowed_token_ids", "stop_token_ids", "bad_words", "logit_bias"
_LARGEST_BIAS = 1e9  # Beyond this, logits would overflow and leave the sampler nothing to compare.


@dataclasses.dataclass(frozen=True, eq=False)
class TokenList:
    """Holds the value of one such option, in its checked form and in its converted form."""

    checked: Any  # The value as `SamplingParams` holds it.
    converted: Any  # The value as a step uses it, or None if it is empty.


class TokenLists:
    """Caches checked and converted token lists, so that requests with equal lists share them."""

    def __init__(self, tokenizer: Any, vocab_size: int, eos: Mapping[int, int | None]) -> None:
        self._tokenizer, self._vocab_size, self._eos = tokenizer, vocab_size, eos
        self._alive: weakref.WeakValueDictionary[Any, TokenList] = weakref.WeakValueDictionary()
        self._newest: dict[str, TokenList] = {}  # Each option's latest list outlives its requests.

    def get(self, name: str, given: Any) -> TokenList:
        """Returns the shared list for a value of the option `name`, checking it if it is new."""
        key = _key(name, given)
        if (found := key and self._alive.get(key)) is None:
            checked = getattr(SamplingParams(**{name: given}), name)
            if name != "bad_words" and (token := max(checked or (0,))) >= self._vocab_size:
                raise invalid(name, token, f"be below {self._vocab_size}")
            found = TokenList(checked, self._converters[name](checked) if checked else None)
            self._alive[_key(name, checked)] = found
        self._newest[name] = found
        return found

    @functools.cached_property
    def _converters(self) -> dict[str, Callable[[Any], Any]]:
        return dict(zip(NAMES, (frozenset, self._stops, self._bans, _bias), strict=True))

    def _stops(self, tokens: list[int]) -> "Stops":
        reasons: dict[int, int | None] = {int(token): int(token) for token in tokens}
        with_eos = reasons | dict(self._eos)
        usable = frozenset(token for token in with_eos if 0 <= token < self._vocab_size)
        return Stops(reasons, with_eos, usable)

    def _bans(self, words: list[str]) -> Bans:
        """Returns the token sequences that `bad_words` forbids.

        Each word is banned as it is spelled at the start of a text, and after a space.
        """
        if self._tokenizer is None:
            raise needs_tokenizer("bad_words", "bad_words", "Pass logit_bias")
        bans: dict[int, dict[tuple[int, ...], set[int]]] = {}
        for word in words:
            bare = word.lstrip() or word
            for text in {bare, " " + bare} if word.strip() else {word}:
                try:
                    ids = self._tokenizer.encode(text, add_special_tokens=False)
                except (TypeError, UnicodeError):
                    ids = []
                if not ids or max(ids) >= self._vocab_size:
                    raise invalid("bad_words", word, "hold words that the model's tokens spell")
                bans.setdefault(len(ids) - 1, {}).setdefault(tuple(ids[:-1]), set()).add(ids[-1])
        return {n: {k: frozenset(v) for k, v in endings.items()} for n, endings in bans.items()}


@dataclasses.dataclass(frozen=True)
class Stops:
    """Holds a request's stop tokens. The two mappings give each token's `stop_reason`."""

    asked: Mapping[int, int | None]  # Only the request's `stop_token_ids`.
    with_eos: Mapping[int, int | None]  # Those, and the model's end-of-sequence tokens.
    tokens: frozenset[int]  # The keys of `with_eos` that are within the vocabulary.


def _bias(addends: Mapping[int, float]) -> tuple[Any, Any]:
    """Converts `logit_bias` into an array of token ids and an array of clipped biases."""
    values = np.clip([*addends.values()], -_LARGEST_BIAS, _LARGEST_BIAS)
    return np.fromiter(addends, np.int32), values.astype(np.float32)


def _key(name: str, given: Any) -> Any:
    """Returns the cache key for an option's value, or None if the value must be checked first."""
    if given is None:
        return (name,)
    if type(given) not in (list, dict):
        return None
    values = tuple(given.values()) if isinstance(given, dict) else None
    key = name, tuple(given), values, frozenset(map(type, given))  # Types tell True from 1.
    try:
        hash(key)
    except TypeError:
        return None
    return key
