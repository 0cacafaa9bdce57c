"""Writes a tool's arguments in the notations that some models use in place of JSON."""

import re
from collections.abc import Iterable
from typing import Any

from jaxllm.structured.grammar import terms
from jaxllm.structured.grammar.language import Language
from jaxllm.structured.grammar.terms import BLANK, Term, alt, lexeme, seq, text
from jaxllm.structured.readers import regex
from jaxllm.structured.readers.json.schema import TYPES, Node
from jaxllm.structured.readers.json.values import Style, Writer
from jaxllm.structured.replies.reply_formats import GEMMA_KEY, GEMMA_QUOTE

_WORD = "[A-Za-z0-9_-]+"
_CLOSE = "</parameter>"
_XML_RESERVED = _CLOSE, "\n<parameter=", "\n</function>"
_LINE = text("\n")


class GemmaWriter(Writer):
    """Writes Gemma 4's notation: bare keys in alphabetical order, and strings with no escapes."""

    def __init__(self, style: Style, language: Language) -> None:
        super().__init__(style._replace(space=BLANK), language)

    def _scalar(self, value: Any) -> Term:
        is_text = isinstance(value, str)
        return text(GEMMA_QUOTE + value + GEMMA_QUOTE) if is_text else super()._scalar(value)

    def _string(self, contents: Term) -> Term:
        return lexeme(seq(text(GEMMA_QUOTE), self._unreserved(contents), text(GEMMA_QUOTE)))

    def _key(self, name: str) -> Term:
        return lexeme(text(name) if re.fullmatch(GEMMA_KEY, name) else self._scalar(name))

    def _any_key(self, keys: Term) -> Term:
        return lexeme(terms.meet((regex.full_match(_WORD), keys)))

    def _ordered(self, names: Iterable[str]) -> Iterable[str]:
        return sorted(names, key=str.lower)


class XmlWriter(Writer):
    """Writes Qwen's `<parameter=key>` tags. Each holds a string as it is, or other JSON."""

    def __init__(self, style: Style, language: Language) -> None:
        super().__init__(style._replace(reserved=_XML_RESERVED), language)
        self._json = Writer(style._replace(reserved=(_CLOSE,)), language)
        self._json.logic, self._comma = self.logic, BLANK

    def root(self, node: Node) -> Term:
        return alt(*map(self._object, list(self.logic.cases([node]))))

    def value(self, nodes: Iterable[Node | None]) -> Term:
        return self._json.value(nodes)

    def finish(self) -> None:
        self._json.finish()

    def _bracketed(self, brackets: str, members: Term, may_be_empty: bool) -> Term:
        return terms.optional(members) if may_be_empty else members

    def _key(self, name: str) -> Term:
        if re.search("[>\n]", name):
            return terms.NOTHING
        return lexeme(text(f"\n<parameter={name}>\n"))

    def _any_key(self, keys: Term) -> Term:
        words = terms.meet((regex.full_match(_WORD), keys))
        return lexeme(seq(text("\n<parameter="), words, text(">\n")))

    def _member(self, key: Term, nodes: Iterable[Node | None]) -> Term:
        given = [node for node in nodes if node]
        raw = self._strings(given)
        if terms.ANYTHING in (raw.options if isinstance(raw, terms.Alt) else [raw]):
            body = terms.ANYTHING
        else:  # Models may leave out the line break before the tag, and a parser drops one.
            body = alt(seq(raw, _LINE), terms.meet((raw,), (seq(terms.ANYTHING, _LINE),)))
        options = [lexeme(seq(self._unreserved(body), text(_CLOSE)))]
        if body is not terms.ANYTHING:
            # Qwen's template prints booleans and nulls as Python does, so both spellings count.
            listed = (value for case in self.logic.cases(given) for value in self._listed(case))
            words = (text(str(v)) for v in list(listed) if v is None or isinstance(v, bool))
            other = self.value([*given, Node("#", {"type": TYPES - {"string"}})])
            options.append(
                seq(
                    alt(other, lexeme(alt(*words))),
                    lexeme(seq(terms.optional(_LINE), text(_CLOSE))),
                )
            )
        return seq(key, alt(*options))


WRITERS: dict[str, type[Writer]] = {"json": Writer, "gemma": GemmaWriter, "xml": XmlWriter}
