"""Drafts the text that a constraint leaves no choice about, such as a schema's keys.

The model still picks the tokens that spell it, and any optional whitespace, so both are guesses.
Where it picks another, the constraint remembers that for the next output.
"""

import contextlib
import re
from typing import Any

from jaxllm.engine.speculation.proposer import Evidence, Guess
from jaxllm.structured.constraint import Constraint
from jaxllm.structured.grammar.terms import NOTHING, Term
from jaxllm.structured.guide import Guide

_FORCED, _SPACED = Evidence("forced", 0.95), Evidence("forced, with whitespace", 0.85)
_LAST = Evidence("last forced", 0.75)  # The free text after it may share its token.
_CHOSEN, _CHOSEN_LAST = Evidence("chosen before", 0.9), Evidence("chosen before, last", 0.6)
_WHITESPACE = b" \t\r\n"
_FEW_OPTIONS = 32  # Where more bytes than this may follow, whitespace is part of free text.
_BYTES_A_TOKEN, _LOOK_BACK = 8, 128
# The last of each pattern's matches shows what whitespace an output puts after that sign.
_HABITS = {
    b":": re.compile(rb'":(\s*)\S'),
    b",": re.compile(rb'(?:,|\{(?=\s))(\s*)"'),
}


def forced_guess(guide: Guide, output: list[int], tokenizer: Any, most: int) -> Guess | None:
    """Returns up to `most` tokens that a constraint all but forces after `output`, if any."""
    constraint, state = guide.constraint, guide.place.state
    if state is None or guide.thinking:
        return None
    pieces = constraint.vocabulary.pieces
    written = b"".join(map(pieces.__getitem__, output[-_LOOK_BACK:]))
    tokens, evidence, states = list[int](), list[Evidence](), list[Term]()
    planned: list[tuple[int, Evidence]] = []
    with contextlib.suppress(RecursionError):
        while len(tokens) < most:
            if not (planned := planned or _spelled(constraint, state, written, tokenizer, most)):
                break
            token, its = planned.pop(0)
            if (chosen := constraint.choices.get(state, token)) != token:
                token, its, planned = chosen, _CHOSEN if planned else _CHOSEN_LAST, []
            tokens.append(token)
            evidence.append(its)
            states.append(state)
            state, written = constraint.after[state, token], written + pieces[token]
    return Guess(evidence, tokens, states) if tokens else None


def _spelled(
    constraint: Constraint, state: Term, written: bytes, tokenizer: Any, most: int
) -> list[tuple[int, Evidence]]:
    """Returns the usual tokens for the text that is forced after a state."""
    pieces = constraint.vocabulary.pieces
    text, spaces = _forced_text(constraint, state, written, most * _BYTES_A_TOKEN)
    if not text:
        return []
    # A model mostly spells as its tokenizer does. That may add a space, or lose half a letter.
    tokens = tokenizer.encode(text.decode(errors="ignore"), add_special_tokens=False).ids
    if max(tokens, default=0) >= len(pieces) or b"".join(pieces[t] for t in tokens) != text:
        tokens = constraint.speller.spell(text) or ()
    found, start = [], 0
    for token in tokens:
        end = start + len(pieces[token])
        is_certain = spaces.isdisjoint(range(start, end + 1))
        found.append((token, _LAST if end == len(text) else _FORCED if is_certain else _SPACED))
        start = end
    return found


def _forced_text(
    constraint: Constraint, state: Term, before: bytes, most: int
) -> tuple[bytes, set[int]]:
    """Returns about `most` bytes that follow a state, and the offsets at which it had to guess."""
    language, text, spaces = constraint.language, b"", set[int]()
    while len(text) < most and not language.ends(state):
        more = options = language.next_bytes(state)
        if len(options) > 1:
            solid = options.translate(None, _WHITESPACE)
            space = _usual_space(before + text)
            if solid == options or len(options) > _FEW_OPTIONS or space is None:
                break
            more = space + (solid if len(solid) == 1 else b"")
            spaces.add(len(text))
        if not more or (state := language.after(state, more)) is NOTHING:
            break
        text += more
    return text, spaces


def _usual_space(written: bytes) -> bytes | None:
    """Guesses the rest of the whitespace after JSON that ends in a comma or a colon."""
    solid = written.rstrip(_WHITESPACE)
    if (habit := _HABITS.get(solid[-1:])) is None:
        return None
    usual, begun = (habit.findall(solid) or [b" "])[-1], written[len(solid) :]
    return usual[len(begun) :] if usual.startswith(begun) else b""
