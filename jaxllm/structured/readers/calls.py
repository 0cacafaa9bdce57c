"""Writes the replies that may hold tool calls as a grammar."""

import json
import logging
import re
from collections.abc import Callable
from typing import Any

from jaxllm.errors import shown
from jaxllm.structured.constraint import Grammar
from jaxllm.structured.grammar import terms
from jaxllm.structured.grammar.terms import (
    ANYTHING,
    BLANK,
    Rule,
    Term,
    alt,
    lexeme,
    repeat,
    seq,
    text,
)
from jaxllm.structured.readers import regex
from jaxllm.structured.refusal import Refusal
from jaxllm.structured.replies.reply_formats import CALL_FORMATS, Calls

logger = logging.getLogger(__name__)

SPACE = regex.full_match("[ \n]{0,4}")  # Models leave a blank line after their thinking.


def reply_grammar(calls: Calls, arguments: Callable[[str], Term], answer: Term | None) -> Grammar:
    """Returns the grammar for a whole reply after any thinking.

    `arguments` translates a tool's schema, given as JSON. A reply without calls is prose, or else
    an `answer`.
    """
    format = CALL_FORMATS[calls.format]
    written = _written(json.loads(calls.tools), calls.lenient, arguments)
    heads = {name: format.head.replace("NAME", re.escape(name)) for name in written}
    options = [seq(_piece(heads[name]), term) for name, term in written.items()]
    call = Rule(seq(alt(*options), _piece(format.tail))) if options else terms.NOTHING
    more = BLANK
    if calls.parallel and format.separator is not None:
        more = repeat(seq(_piece(format.separator), call))
    rests = {
        regex.full_match(trigger): seq(_piece(begin), call, more, _piece(format.end))
        for trigger, begin in format.triggers.items()
    }
    at_once = alt(*(seq(lexeme(seq(SPACE, trigger)), rest) for trigger, rest in rests.items()))
    in_thinking = None if format.is_bare else at_once
    if calls.required:
        return Grammar(at_once, None, at_once, in_thinking)
    header = regex.full_match(format.answer)
    if answer is not None:
        if format.is_bare and options:
            raise Refusal(
                "This model's calls cannot be told from a constrained answer. Drop the "
                "constraint, or set tool_choice to 'none'."
            )
        answer = seq(lexeme(seq(SPACE, header)), answer)
        return Grammar(alt(at_once, answer), answer, answer, in_thinking, header=format.answer)
    reserved, triggers = alt(*map(text, format.reserved)), alt(*rests)
    if format.is_bare:
        # Prose may be JSON too. Only a tool's name and the key of its arguments make it a call.
        lead = seq(regex.full_match(r"\s*"), triggers)
        openings = {name: seq(lead, regex.full_match(head)) for name, head in heads.items()}
        calling = (seq(lexeme(openings[name]), written[name]) for name in heads)
        prose = terms.meet(
            (ANYTHING,), (seq(lead, alt(*map(regex.full_match, heads.values())), ANYTHING),)
        )
        whole = alt(seq(alt(*calling), _piece(format.tail), more), lexeme(prose))
    elif format.answer:
        whole = alt(at_once, lexeme(seq(header, terms.without(ANYTHING, reserved))))
    else:
        marker = alt(triggers, reserved)
        after_prose = (seq(terms.up_to(trigger, marker), rest) for trigger, rest in rests.items())
        whole = alt(*after_prose, lexeme(terms.without(ANYTHING, marker)))
    return Grammar(whole, None, None, in_thinking)


def _written(
    tools: dict[str, Any], lenient: frozenset[str], arguments: Callable[[str], Term]
) -> dict[str, Term]:
    """Returns the term for each tool's arguments."""
    found = {}
    for name, schema in tools.items():
        try:
            found[name] = arguments(json.dumps(schema))
        except Refusal as error:
            if name not in lenient:
                raise Refusal(f"In the tool {shown(name)}: {error}") from None
            message = "Calls of %s are held to no schema, and may not suit it. %s"
            logger.warning(message, shown(name), shown(str(error), 500))
            found[name] = arguments('{"type": "object"}')
    return found


def _piece(pattern: str) -> Term:
    return lexeme(regex.full_match(pattern))
