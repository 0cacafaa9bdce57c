"""Writes the replies that may hold tool calls as a term."""

import json
import logging
import re
from collections.abc import Callable
from typing import Any

from jaxllm.structured import regex, terms
from jaxllm.structured.refusal import Refusal
from jaxllm.structured.reply_formats import CALL_FORMATS, CallFormat, Calls
from jaxllm.structured.terms import ANYTHING, BLANK, Rule, Term, alt, lexeme, repeat, seq, text

logger = logging.getLogger(__name__)

SPACE = regex.full_match("[ \n]{0,4}")  # Models leave a blank line after their thinking.


def spelled_in(format: CallFormat) -> str:
    """Returns a text that holds every marker that a format's calls and answers may have."""
    parts = format.trigger, format.head, format.tail, format.end, format.answer, *format.reserved
    return " ".join(parts).replace("\\", "")


def reply_term(calls: Calls, arguments: Callable[[Any], Term], answer: Term | None) -> Term:
    """Returns the term for a whole reply after any thinking.

    `arguments` translates a tool's schema. A reply without calls is prose, or else an `answer`.
    """
    format = CALL_FORMATS[calls.format]
    trigger, options = regex.full_match(format.trigger), []
    for name, schema in json.loads(calls.tools).items():
        try:
            written = arguments(schema)
        except Refusal as error:
            if name not in calls.lenient:
                raise Refusal(f"In the tool {name!r}: {error}") from None
            logger.warning(
                "Calls of %r are held to no schema, and may not suit it. %s", name, error
            )
            written = arguments({"type": "object"})
        options.append(seq(_piece(format.head.replace("NAME", re.escape(name))), written))
    call = Rule(seq(alt(*options), _piece(format.tail))) if options else terms.NOTHING
    more = BLANK
    if calls.parallel and format.separator is not None:
        more = repeat(seq(_piece(format.separator), call))
    rest = seq(_piece(format.begin), call, more, _piece(format.end))
    at_once = seq(lexeme(seq(SPACE, trigger)), rest)
    if calls.required:
        return at_once
    if answer is not None:
        if format.anchored and not format.answer and options:
            raise Refusal(
                "This model's calls cannot be told from a constrained answer. Drop the "
                "constraint, or set tool_choice to 'none'."
            )
        return alt(at_once, seq(lexeme(seq(SPACE, text(format.answer))), answer))
    reserved = alt(*map(text, format.reserved))
    if format.anchored:
        # A call may follow any white space, as far as a parser is concerned.
        starts = seq(regex.full_match(r"\s*"), trigger, ANYTHING)
        prose = terms.meet((ANYTHING,), (seq(ANYTHING, reserved, ANYTHING), starts))
        return alt(at_once, lexeme(seq(text(format.answer), prose)))
    marker = alt(trigger, reserved)
    return alt(seq(terms.up_to(trigger, marker), rest), lexeme(terms.without(ANYTHING, marker)))


def _piece(pattern: str) -> Term:
    return lexeme(regex.full_match(pattern))
