"""Builds transformers' response templates for the formats that jaxllm knows."""

import json
import re
from typing import Any

from jaxllm.structured.replies.reply_formats import CallFormat, ThinkingFormat

Template = dict[str, Any]


def response_template(
    thinking: ThinkingFormat | None, calls: CallFormat | None, between: str
) -> Template:
    """Returns the template for replies that may think and call tools in these formats.

    `between` is a pattern for markers to drop. All the text from the first call on is one value.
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
        fields["tool_calls"] = {
            "open_pattern": f"{start * calls.is_bare}(?P<opening>{calls.opening().pattern})",
            "content_args": {"strip": False},
            "transform": {"opening": "{opening}", "rest": "{content}"},
        }
    return {"start_anchor_pattern": r"\A", "fields": fields}


def without_calls(template: Template) -> Template:
    fields = {name: field for name, field in template["fields"].items() if name != "tool_calls"}
    return template | {"fields": fields}


def spelled_in(template: Template) -> str:
    """Returns a text that holds every marker that a template looks for."""
    return json.dumps(template["fields"], ensure_ascii=False).replace("\\", "")
