"""Builds transformers' response templates for the formats that jaxllm knows."""

import json
import re
from typing import Any

from jaxllm.structured.reply_formats import BETWEEN_PARTS, NAME_PATTERN, CallFormat, ThinkingFormat

Template = dict[str, Any]


def response_template(
    thinking: ThinkingFormat | None, calls: CallFormat | None, between: str, *, held: bool
) -> Template:
    """Returns the template for replies that may think and call tools in these formats.

    `between` is a pattern for markers to drop. `held` says that a constraint writes the calls.
    """
    fields: dict[str, Any] = {"content": {"close_pattern": between} if between else {}}
    start = r"\A"
    if thinking:
        marker, end = re.escape(thinking.start), re.escape(thinking.end)
        # A model may open its thinking although its prompt has done so.
        opening = rf"\A\s*(?:{marker})+"
        if thinking.bridge:
            opening = f"(?:{re.escape(thinking.bridge)})?{marker}"
        fields["reasoning_content"] = {"open_pattern": opening, "close": thinking.end}
        start = rf"(?:\A|(?<={end}))"
    if calls:
        words = {
            "NAME": f"(?P<name>{NAME_PATTERN})",
            "START": start,
            "LINE": "\n" if held else r"\n?",
        }
        spelled = json.dumps(calls.field)
        for word, pattern in words.items():
            spelled = spelled.replace(word, json.dumps(pattern)[1:-1])
        fields["tool_calls"] = json.loads(spelled)
    return {"start_anchor_pattern": r"\A", "fields": fields}


def markers_between(thinking: ThinkingFormat | None, calls: CallFormat | None) -> str:
    """Returns the pattern for what these formats write between the parts of a reply."""
    spelled = (thinking.start if thinking else "") + (calls.answer + calls.end if calls else "")
    return "|".join(pattern for sign, pattern in BETWEEN_PARTS.items() if sign in spelled)


def without_calls(template: Template) -> Template:
    fields = {name: field for name, field in template["fields"].items() if name != "tool_calls"}
    return template | {"fields": fields}


def spelled_in(template: Template) -> str:
    """Returns a text that holds every marker that a template looks for."""
    return json.dumps(template["fields"], ensure_ascii=False).replace("\\", "")
