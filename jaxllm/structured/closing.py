"""Plans the tokens that bring an output to a conforming end."""

from collections.abc import Iterator

from jaxllm.structured import terms
from jaxllm.structured.language import Language, Memo
from jaxllm.structured.terms import Alt, Lexeme, Rule, Seq, Term
from jaxllm.structured.vocabulary import Speller, Tokens

_FILLERS = "-0 "  # Vocabularies hold long runs of these.
_BRANCHES = 64


class Closer:
    """The fewest bytes are not always the fewest tokens, so it tries a few endings."""

    def __init__(self, language: Language, speller: Speller) -> None:
        self._language, self._speller = language, speller
        self._plain: Memo[Term, Tokens | None] = Memo(self._plain_closing)
        self._best: Memo[Term, Tokens | None] = Memo(self._best_closing)

    def closing(self, state: Term, budget: int) -> Tokens | None:
        """At most `budget` tokens after which the output conforms, if such are found."""
        if self._language.length(state) <= budget * self._speller.longest:
            for closings in (self._plain, self._best):
                if (tokens := closings[state]) is not None and len(tokens) <= budget:
                    return tokens
        return None

    def _plain_closing(self, state: Term) -> Tokens | None:
        return self._speller.spell(self._language.shortest(state, "a"))

    def _best_closing(self, state: Term) -> Tokens | None:
        language = self._language
        # Over this many bytes, a branch takes more tokens than the shortest has bytes.
        reach = language.length(state) * self._speller.longest
        branches = sorted(
            (b for b in _branches(state) if language.length(b) <= reach), key=language.length
        )
        endings = [language.shortest(branch, "a") for branch in branches[:_BRANCHES]]
        endings += [language.shortest(state, filler) for filler in _FILLERS]
        spelled = map(self._speller.spell, dict.fromkeys(endings))
        return min((tokens for tokens in spelled if tokens is not None), key=len, default=None)


def _branches(state: Term) -> Iterator[Term]:
    """The state with each way to make its first choice, behind whatever text is fixed."""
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
