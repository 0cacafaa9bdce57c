"""Finds the tokens with which the tokenizer would spell the text that a constraint fixes.

A grammar allows every way to cut a key or a label into tokens. A model that meant another word
then takes its first letter, and writes the rest in fragments that it has never seen.
"""

from typing import NamedTuple

from jaxllm._utils.memo import Memo
from jaxllm.structured.grammar.language import Language
from jaxllm.structured.grammar.terms import Term
from jaxllm.structured.vocabulary import Speller, Vocabulary

_MOST_BYTES, _MOST_TEXTS = 48, 256


class FixedText(NamedTuple):
    """Holds one text with which an output must go on."""

    text: bytes
    following: bytes  # The bytes of which one may come next.


class Usual(NamedTuple):
    """Holds the tokens with which the usual spellings of some fixed texts begin."""

    tokens: frozenset[int]
    # If some tokens run past the end of a fixed text, these are both kinds. Only the grammar can
    # say which of the longer ones are allowed.
    longer: frozenset[int]


class Spelling:
    """Spells the fixed texts of one constraint."""

    def __init__(self, language: Language, vocabulary: Vocabulary, speller: Speller) -> None:
        self._language, self._vocabulary, self._speller = language, vocabulary, speller
        self.fixed: Memo[Term, tuple[FixedText, ...]] = Memo(self._fixed_texts)

    def first_tokens(self, texts: tuple[FixedText, ...], before: bytes) -> Usual | None:
        """Returns how the texts begin after a token's bytes, or None if any token may."""
        vocabulary, tokens, longer = self._vocabulary, set[int](), set[int]()
        for text, following in texts:
            # A token may straddle the text's end, and the spelling then stops short of that token.
            ends = [at for at in range(len(text)) if vocabulary.goes_on(text[at:], following)]
            for end in filter(None, [*ends, len(text)]):
                token = vocabulary.first_token(before, text[:end])
                if token is not None and self._speller.can_use(token):
                    tokens.add(token)
                elif end == len(text):
                    return None
            if 0 in ends:
                longer.update(vocabulary.tokens_starting_with(text))
        return Usual(frozenset(tokens), frozenset(longer and longer | tokens))

    def _fixed_texts(self, start: Term) -> tuple[FixedText, ...]:
        """Lists the texts that may follow a state, or none if the model is free there."""
        language, found, stack = self._language, list[FixedText](), [(b"", start)]
        while stack:
            text, state = stack.pop()
            following = language.next_bytes(state)
            if text and language.ends(state):
                found.append(FixedText(text, b""))
            if len(text) < _MOST_BYTES and self._is_fixed(text, state, following):
                steps = (bytes([byte]) for byte in following)
                stack += ((text + step, language.after(state, step)) for step in steps)
            else:
                found.append(FixedText(text, following))
            if len(found) + len(stack) > _MOST_TEXTS:
                return ()
        lengths = [len(each.text) for each in found]  # One byte has only one spelling.
        return tuple(found) if all(lengths) and max(lengths, default=0) > 1 else ()

    def _is_fixed(self, text: bytes, state: Term, following: bytes) -> bool:
        """Returns whether the next byte belongs to a fixed text, or chooses among a few."""
        if len(following) < 2:
            return True
        is_space = b"\n" in following or text.endswith(b"  ")
        if is_space or (text and not self._vocabulary.goes_on(text, following)):
            return False  # This is optional white space, or a choice beyond the first token.
        # Bytes that lead to the same state are a class, such as the digits.
        states = set()
        for count, byte in enumerate(following, 1):
            states.add(self._language.after(state, bytes([byte])))
            if len(states) + 1 < count:
                return False
        return True
