"""Plans a closing: the tokens that complete an output so that it satisfies its constraint."""

import math
import re
import string
from collections.abc import Iterator

from jaxllm._utils.memo import Memo
from jaxllm.structured.grammar import terms
from jaxllm.structured.grammar.keys import Keys
from jaxllm.structured.grammar.language import Language
from jaxllm.structured.grammar.terms import Alt, Lexeme, Rule, Seq, Term
from jaxllm.structured.vocabulary import Speller, Tokens

_FILLERS = "-0 "  # Vocabularies have tokens for long runs of these characters.
_RUN = re.compile(rb"(\w)\1\1")
_LETTERS = (string.ascii_letters + string.digits).encode()
_BRANCHES = 64
_SHORT_ENDING = 256  # In bytes. Trying other branches gains too little for a longer ending.


class Closer:
    """Finds short closings for the states of one constraint.

    The fewest bytes are not always the fewest tokens, so it tries a few endings.
    """

    def __init__(self, language: Language, speller: Speller, *, searches: bool = False) -> None:
        """Creates a closer. `searches` says that patterns intersect, so searching is slow."""
        self._language, self._speller, self._searches = language, speller, searches
        self._plain: Memo[Term, Tokens | None] = Memo(self._plain_closing)
        self._best: Memo[Term, Tokens | None] = Memo(self._best_closing)
        self.memos = self._plain, self._best

    def closing(
        self, state: Term, budget: int, earlier: Tokens | None = None, keys: Keys | None = None
    ) -> Tokens | None:
        """Returns at most `budget` tokens that complete the output, or None if none are found.

        The closing of an `earlier` state often still serves, which spares a search. None of the
        output's `keys` is repeated.
        """
        tokens = self._any_closing(state, budget, earlier)
        if tokens and keys and keys.key is not None and not keys.after(text := self._text(tokens)):
            tokens = self._with_new_key(state, text, keys)
        return tokens if tokens is not None and len(tokens) <= budget else None

    def _any_closing(self, state: Term, budget: int, earlier: Tokens | None) -> Tokens | None:
        language = self._language
        may_serve = self._searches and earlier is not None and len(earlier) <= budget
        if may_serve and language.ends(language.after(state, self._text(earlier or ()))):
            return earlier
        if language.length(state) <= budget * self._speller.longest:
            for closings in (self._plain, self._best):
                if (tokens := closings[state]) is not None and len(tokens) <= budget:
                    return tokens
        return None

    def _text(self, tokens: Tokens) -> bytes:
        return b"".join(self._speller.pieces[token] for token in tokens)

    def _with_new_key(self, state: Term, text: bytes, keys: Keys) -> Tokens | None:
        """Spells an ending that parts from `text` before that repeats a key."""
        language = self._language
        repeated = next(at for at in range(len(text)) if not keys.after(text[: at + 1]))
        for at in range(repeated, -1, -1):
            for byte in filter(
                _LETTERS.__contains__, language.next_bytes(language.after(state, text[:at]))
            ):
                start = text[:at] + bytes([byte])
                rest = language.after(state, start)
                is_live = language.length(rest) < math.inf
                if is_live and keys.after(ending := start + language.shortest(rest, "a")):
                    return self._speller.spell(ending)
        return None

    def lacks_only_room(self, state: Term, budget: int) -> bool:
        """Returns whether a larger budget would let the state be closed.

        An ending that is too long for the budget is assumed to be spellable.
        """
        length = self._language.length(state)
        if length > budget * self._speller.longest:
            return length < math.inf
        return self.closing(state, int(length)) is not None

    def _plain_closing(self, state: Term) -> Tokens | None:
        return self._speller.spell(self._language.shortest(state, "a"))

    def _best_closing(self, state: Term) -> Tokens | None:
        """Spells several short endings, and returns the one with the fewest tokens."""
        language = self._language
        endings = [language.shortest(state, "a")]
        if len(endings[0]) <= _SHORT_ENDING or _RUN.search(endings[0]):
            endings += [language.shortest(state, filler) for filler in _FILLERS]
        if len(endings[0]) <= _SHORT_ENDING:
            # Over this many bytes, a branch takes more tokens than the shortest has bytes.
            reach = len(endings[0]) * self._speller.longest
            branches = [branch for branch in _branches(state) if language.length(branch) <= reach]
            branches.sort(key=language.length)
            endings += [language.shortest(branch, "a") for branch in branches[:_BRANCHES]]
        spelled = map(self._speller.spell, dict.fromkeys(endings))
        return min((tokens for tokens in spelled if tokens is not None), key=len, default=None)


def _branches(state: Term) -> Iterator[Term]:
    """Yields the state once for each option of its first choice, keeping any text before that."""
    fixed: list[Term] = []
    head, tail = state, terms.BLANK
    for _ in range(16):
        if isinstance(head, Alt):
            yield from (terms.seq(*fixed, option, tail) for option in head.options)
            return
        if isinstance(head, Seq):
            tail, head = terms.seq(head.tail, tail), head.head
        elif isinstance(head, Rule | Lexeme):
            head = head.inner
        else:
            fixed.append(head)
            head, tail = tail, terms.BLANK
