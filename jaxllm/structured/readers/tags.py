"""Reads a structural tag: free text, with constrained spans between markers."""

from collections.abc import Callable
from typing import Any

from jaxllm.structured.grammar import terms
from jaxllm.structured.grammar.terms import ANYTHING, BLANK, Term, alt, lexeme, repeat, seq, text
from jaxllm.structured.readers import gbnf, regex
from jaxllm.structured.refusal import Refusal

# Maps each kind of format to the fields that it may have.
_FIELDS = {
    "const_string": {"value"},
    "json_schema": {"json_schema"},
    "regex": {"pattern"},
    "grammar": {"grammar"},
    "any_text": set(),
    "sequence": {"elements"},
    "or": {"elements"},
    "tag": {"begin", "content", "end"},
    "triggered_tags": {"triggers", "tags", "at_least_one", "stop_after_first"},
    "tags_with_separator": {"tags", "separator", "at_least_one", "stop_after_first"},
}


class TagReader:
    """Translates a structural tag into a term."""

    def __init__(self, from_schema: Callable[[Any], Term], special_tokens: set[str]) -> None:
        self._from_schema, self._special_tokens = from_schema, special_tokens

    def read(self, source: Any) -> Term:
        """Translates {"format": ...}, or the older {"structures": ..., "triggers": ...}."""
        try:
            if "format" in source:
                return self._format(source["format"], last=True)
            tags = [
                {
                    "begin": each["begin"],
                    "content": {"type": "json_schema", "json_schema": each["schema"]},
                    "end": each["end"],
                }
                for each in source["structures"]
            ]
            return self._triggered({"triggers": source["triggers"], "tags": tags})
        except KeyError as error:
            raise Refusal(f"The structural tag lacks the field {error}. Add it.") from None

    def _format(self, spec: dict[str, Any], last: bool) -> Term:
        """Translates one format. `last` says that nothing follows it in the output."""
        kind = spec["type"]
        if kind not in _FIELDS:
            raise Refusal(f"The format {kind!r} is not supported. Use {', '.join(_FIELDS)}.")
        for field in spec.keys() - _FIELDS[kind] - {"type"}:
            if spec[field] and (field, spec[field]) != ("style", "json"):
                raise Refusal(f"The field {field!r} of {kind} is not supported. Remove it.")
        match kind:
            case "const_string":
                return self._literal(spec["value"])
            case "json_schema":
                return self._from_schema(spec["json_schema"])
            case "regex":
                return regex.full_match(spec["pattern"])
            case "grammar":
                return gbnf.read(spec["grammar"])
            case "any_text":
                return ANYTHING
            case "sequence":
                parts = spec["elements"]
                return seq(*(self._format(part, last and part is parts[-1]) for part in parts))
            case "or":
                return alt(*(self._format(part, last) for part in spec["elements"]))
            case "tag":
                return self._tag(spec)
            case "tags_with_separator":
                tag = alt(*map(self._tag, spec["tags"]))
                more = repeat(seq(self._literal(spec["separator"]), tag))
                tags = seq(tag, BLANK if spec.get("stop_after_first") else more)
                return tags if spec.get("at_least_one") else terms.optional(tags)
        if not last:
            raise Refusal("Something follows triggered_tags. Make it the last element.")
        return self._triggered(spec)

    def _literal(self, value: str) -> Term:
        if special := next((token for token in self._special_tokens if token in value), None):
            raise Refusal(f"{special} is a special token, not text. Name it in a Lark grammar.")
        return text(value)

    def _tag(self, spec: dict[str, Any], skip: int = 0) -> Term:
        """Translates a tag, without the first `skip` characters of its `begin`."""
        ends = spec["end"] if isinstance(spec["end"], list) else [spec["end"]]
        begin, end = self._literal(spec["begin"][skip:]), alt(*map(self._literal, ends))
        if any(map(_has_free_text, spec["content"].get("elements", ()))):
            raise Refusal("any_text inside a tag must be its whole content. Use a regex.")
        content = self._format(spec["content"], last=False)
        if content is ANYTHING and all(ends):
            return seq(begin, terms.up_to(end, end))
        return seq(begin, content, end)

    def _triggered(self, spec: dict[str, Any]) -> Term:
        """Translates free text in which each trigger must go on as one of its tags."""
        triggers, firsts, later = spec["triggers"], [], []
        if not (isinstance(triggers, list) and triggers and all(triggers)):
            raise Refusal("triggers must be a list of strings, none of them empty.")
        any_trigger = alt(*map(self._literal, triggers))
        for tag in spec["tags"]:
            matching = [trigger for trigger in triggers if tag["begin"].startswith(trigger)]
            if len(matching) != 1:
                raise Refusal(f"The tag {tag['begin']!r} must begin with exactly one trigger.")
            rest = terms.Rule(self._tag(tag, len(matching[0])))
            firsts.append(seq(text(matching[0]), rest))
            later.append(seq(terms.up_to(text(matching[0]), any_trigger), rest))
        free = lexeme(terms.without(ANYTHING, any_trigger))
        if spec.get("stop_after_first"):
            return alt(*firsts) if spec.get("at_least_one") else alt(free, *later)
        return seq(alt(*firsts) if spec.get("at_least_one") else BLANK, repeat(alt(*later)), free)


def _has_free_text(spec: dict[str, Any]) -> bool:
    return spec["type"] == "any_text" or any(map(_has_free_text, spec.get("elements", ())))
