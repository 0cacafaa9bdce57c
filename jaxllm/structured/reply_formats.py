"""Lists how each family of models marks its thinking and its tool calls."""

import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True)
class ThinkingFormat:
    """Holds the texts that open and close a model's thinking."""

    start: str
    end: str
    # gpt-oss always thinks, and then begins another message, with a header if that is the answer.
    bridge: str = ""
    answer: str = ""


THINK = ThinkingFormat("<think>", "</think>")
_FINAL = "<|channel|>final<|message|>"
_HARMONY = ThinkingFormat(
    "<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant", answer=_FINAL
)
# The keys are vLLM's names for `reasoning_parser`.
THINKING_FORMATS = {
    **dict.fromkeys(("qwen3", "deepseek_r1", "deepseek_v3"), THINK),
    "gemma4": ThinkingFormat("<|channel>thought\n", "<channel|>"),
    "openai_gptoss": _HARMONY,
    "mistral": ThinkingFormat("[THINK]", "[/THINK]"),
}

NAME_PATTERN = r"[A-Za-z0-9_.-]+"
GEMMA_QUOTE = '<|"|>'


@dataclasses.dataclass(frozen=True)
class CallFormat:
    """Describes one way of writing tool calls, both for a constraint and for a parser.

    Calls are `trigger`, `begin`, then for each `head`, its arguments and `tail`, with `separator`
    between them, and last `end`. These are regexes, in which NAME stands for the tool's name.

    `field` is the `tool_calls` field of a response template of transformers. In its patterns, NAME
    captures the name, START is the start of the answer, and LINE is a line break. A constraint
    always writes that break, which no JSON string can hold, so no argument can end a call early.
    """

    signs: tuple[str, ...]  # A chat template that has all of these writes this format.
    trigger: str
    head: str
    tail: str
    field: dict[str, Any]
    begin: str = ""
    separator: str | None = None  # None if a reply has at most one call.
    end: str = ""
    anchored: bool = False  # Whether a call must be the whole answer.
    answer: str = ""  # The header of an answer that is no call.
    notation: str = "json"  # How arguments are written: "json", "xml" or "gemma".
    reserved: tuple[str, ...] = ()  # Neither prose nor an argument may hold these.
    closer: str = ""  # Whole calls end with this, where a parser would accept a part of one.


_CAPTURED = {"name": "{name}", "arguments": "{content}"}


def _field(opening: str, closing: str | None, function: Any = _CAPTURED, **more: Any) -> Any:
    field = {"open_pattern": opening, "content": "json", "repeats": True, **more}
    field["transform"] = {"type": "function", "function": function}
    return field | ({"close_pattern": closing} if closing else {})


def _bare(signs: tuple[str, ...], key: str) -> CallFormat:
    """Returns the format in which a reply is one JSON object, with its arguments under `key`."""
    start = r'(?:<\|python_tag\|>)?\{ ?(?:"type": ?"function", ?)?"name":'
    return CallFormat(
        signs,
        trigger=start if signs else r'\{"name":',
        head=f' ?"NAME", "{key}": ',
        tail=r"\}",
        field=_field(rf'START\s*{start} ?"NAME",\s*"{key}":', r"\}\s*\Z"),
        anchored=True,
    )


def _array(signs: tuple[str, ...], trigger: str) -> CallFormat:
    """Returns the format in which a JSON array of calls follows a marker, and ends the reply."""
    function = {"name": "{name}", "arguments": "{arguments}"}
    return CallFormat(
        signs,
        trigger,
        begin=r" ?\[",
        head=r'\{"name": "NAME", "arguments": ',
        tail=r"\}",
        separator=", ",
        end=r"\]",
        field=_field(trigger, None, function, transform_each=True),
    )


_CALLS, _CALL = "<｜tool▁calls▁", "<｜tool▁call▁"  # noqa: RUF001
_BEGIN, _END, _SEP = "begin｜>", "end｜>", "<｜tool▁sep｜>"  # noqa: RUF001
_DEEPSEEK_HEAD = f"{_CALL}{_BEGIN}function{_SEP}NAME\n```json\n"
_MISTRAL = r"\[TOOL_CALLS\]"

# Where a chat template has the signs of several, the first is its format.
CALL_FORMATS = {
    "qwen3_xml": CallFormat(
        ("<tool_call>", "<function=", "<parameter="),
        trigger="<tool_call>",
        head="\n<function=NAME>",
        tail="\n</function>\n</tool_call>",
        separator="\n<tool_call>",
        notation="xml",
        closer="</tool_call>",
        field=_field(
            r"<tool_call>\s*<function=NAME>",
            "</function>LINE</tool_call>",
            content="xml-inline",
            content_args={
                "tag_pattern": r"<parameter=(?P<key>[^>\n]*)>LINE(?P<value>.*?)LINE</parameter>"
            },
        ),
    ),
    "hermes": CallFormat(
        ("</tool_call>", '"name'),
        trigger="<tool_call>",
        head='\n\\{"name": "NAME", "arguments": ',
        tail="\\}\n</tool_call>",
        separator="\n<tool_call>",
        field=_field("<tool_call>", "LINE</tool_call>", "{content}"),
    ),
    "gemma4": CallFormat(
        ("<|tool_call>",),
        trigger=r"<\|tool_call>",
        head="call:NAME",
        tail=r"<tool_call\|>",
        separator=r"<\|tool_call>",
        notation="gemma",
        # transformers' parser keeps the two control characters for itself.
        reserved=("<tool_call|>", GEMMA_QUOTE, "\x01", "\x02"),
        field=_field(
            r"<\|tool_call>call:NAME",
            r"<tool_call\|>",
            content_args={"unquoted_keys": True, "string_delims": [[GEMMA_QUOTE] * 2]},
        ),
    ),
    "openai": CallFormat(
        ("<|channel|>", "<|call|>"),
        trigger=r"(?:<\|channel\|>commentary)? to=functions\.",
        head=r"NAME(?:<\|channel\|>commentary)? (?:<\|constrain\|>)?json<\|message\|>",
        tail="",
        anchored=True,
        answer=_FINAL,
        reserved=("<|message|>",),
        field=_field(
            r"(?:<\|start\|>assistant)?[ \n]{0,4}(?:<\|channel\|>\w+)? to=functions\.NAME"
            r"(?:<\|channel\|>\w+)?(?: ?<\|constrain\|> ?\w+| \w+)?<\|message\|>",
            r"<\|call\|>\Z",
        ),
    ),
    "mistral_v11": CallFormat(
        ("[TOOL_CALLS]", "[ARGS]"),
        trigger=_MISTRAL,
        head=r"NAME\[ARGS\]",
        tail="",
        separator=_MISTRAL,
        reserved=("[TOOL_CALLS]",),
        field=_field(
            rf"(?:{_MISTRAL}|(?<={_MISTRAL}))NAME(?:\[CALL_ID\]\w+)?\[ARGS\]", closing=_MISTRAL
        ),
    ),
    "mistral": _array(("[TOOL_CALLS]",), _MISTRAL),
    "deepseek_v3": CallFormat(
        (_CALL + _BEGIN, "```json"),
        trigger=_CALLS + _BEGIN,
        head=_DEEPSEEK_HEAD,
        tail=f"\n```{_CALL}{_END}",
        separator="\n?",
        end=_CALLS + _END,
        reserved=(_CALL + _BEGIN,),
        field=_field(f"(?:{_CALLS}{_BEGIN})?{_DEEPSEEK_HEAD}", f"LINE```{_CALL}{_END}"),
    ),
    "granite": _array(("<|start_of_role|>", "tool_call"), r"<\|tool_call\|>|<tool_call>"),
    "llama3_json": _bare(("<|start_header_id|>", '"parameters": '), "parameters"),
    "plain": _bare((), "arguments"),  # For a model that has no format of its own.
}
# vLLM's names for `tool_call_parser`. Its "mistral" means whichever the tokenizer has.
CALL_PARSERS = {name: name for name in CALL_FORMATS if name not in ("mistral_v11", "plain")} | {
    "qwen3_coder": "qwen3_xml"
}
# Markers that stand between the parts of a reply, and belong to none of them.
BETWEEN_PARTS = {
    "<|message|>": (
        r"<\|end\|>|(?:<\|start\|>assistant)?[ \n]*<\|channel\|>(?:final|commentary)<\|message\|>"
    ),
    _CALLS: _CALLS + _END,
}


@dataclasses.dataclass(frozen=True)
class Calls:
    """Says which tool calls a reply may hold."""

    format: str  # A key of `CALL_FORMATS`.
    tools: str  # A JSON object of each tool's schema by its name. It is empty if none may be made.
    required: bool
    parallel: bool
    # These tools take any object if their schema cannot be enforced, as they may never be called.
    lenient: frozenset[str] = frozenset()
