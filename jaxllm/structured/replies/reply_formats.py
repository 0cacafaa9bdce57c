"""Lists how each family of models marks its thinking and its tool calls."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import regex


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
GEMMA_KEY = r'[^\s{}\[\]:,<"](?:[^\n{}\[\]:,<"]*[^\s{}\[\]:,<"])?'  # Others need quotes.
JSON_GAP = (
    r"( |\r?\n[ \t]{0,32})?"  # The white space that a constraint allows between JSON's parts.
)
_CONTENT_TYPE = r"(?: ?<\|constrain\|> ?[A-Za-z_]{1,16}| [A-Za-z_]{1,16})?"
# gpt-oss writes these between the parts of a reply, and they belong to none of them.
HARMONY_HEADERS = (
    r"<\|end\|>|(?:<\|start\|>assistant)?[ \n]*<\|channel\|>(?:final|commentary)"
    rf"{_CONTENT_TYPE}<\|message\|>"
)


@dataclasses.dataclass(frozen=True)
class Syntax:
    """Holds the regexes with which calls are read. They allow more than a constraint writes."""

    opening: str  # The text is a call, sound or not, from where this is found.
    lead: str  # What comes from there to the body. Without NAME, the body's JSON holds the name.
    trail: str = r'(?!\s*[,"}\]])'  # What follows the body. The default only rules out more JSON.
    again: str = "(?!)"  # What leads from one call straight to the body of another.


@dataclasses.dataclass(frozen=True)
class CallFormat:
    """Describes one way of writing tool calls, both for a constraint and for a parser.

    A constraint writes a trigger and what that maps to, then for each call `head`, its arguments
    and `tail`, with `separator` between them, and last `end`. These are regexes, in which NAME
    stands for the tool's name.
    """

    signs: tuple[str, ...]  # A chat template that has all of these writes this format.
    triggers: Mapping[str, str]
    head: str
    tail: str
    syntax: Syntax
    separator: str | None = None  # None if a reply has at most one call.
    end: str = ""
    is_bare: bool = False  # Whether calls have no marker, and so must be the whole answer.
    answer: str = ""  # The header of an answer that is no call.
    notation: str = "json"  # How arguments are written: "json", "xml" or "gemma".
    reserved: tuple[str, ...] = ()  # Neither prose nor an argument may hold these.

    @property
    def spelled(self) -> str:
        """Returns a text that holds every marker that calls and answers may have."""
        parts = *self.triggers, self.head, self.tail, self.end, self.answer, *self.reserved
        return " ".join(parts).replace("\\", "")

    def opening(self) -> "regex.Pattern[str]":
        return regex.compile(self.syntax.opening.replace("NAME", NAME_PATTERN))


def _bare(signs: tuple[str, ...], key: str, gap: str, **more: Any) -> CallFormat:
    """Returns the format in which a call is a JSON object, with its arguments under `key`."""
    kind = r'(?:"type":\s*"function",\s*)?'
    typed, space = f'(?:"type":{gap}"function",{gap})?' if gap else "", gap or " "
    tag = r"\s*(?:<\|python_tag\|>\s*)?"
    return CallFormat(
        signs,
        head=f'{typed}"name":{space}"NAME",{space}"{key}":{space}',
        tail=rf"{gap}\}}",
        syntax=Syntax(
            rf'{tag}\{{\s*{kind}"name":\s*"NAME",\s*"(?:parameters|arguments)":',
            lead=tag,
            trail=r'(?!\s*(?:["}\]]|,(?!\s*\{)))',
            again=rf"\s*[;,]?{tag}(?=\{{)",
        ),
        is_bare=True,
        **more,
    )


def _array(signs: tuple[str, ...], trigger: str) -> CallFormat:
    """Returns the format in which a JSON array of calls follows a marker, and ends the reply."""
    return CallFormat(
        signs,
        {trigger: r" ?\["},
        head=r'\{"name": "NAME", "arguments": ',
        tail=r"\}",
        separator=", ",
        end=r"\]",
        syntax=Syntax(trigger, rf"(?:{trigger})\s*\[?", r"\s*(?:\]|(?=,)|\Z)", again=r"(?<!\]),"),
    )


_CALLS, _CALL = "<｜tool▁calls▁", "<｜tool▁call▁"  # noqa: RUF001
_BEGIN, _END, _SEP = "begin｜>", "end｜>", "<｜tool▁sep｜>"  # noqa: RUF001
_DEEPSEEK_HEAD = f"{_CALL}{_BEGIN}function{_SEP}NAME\n```json\n"
_MISTRAL = r"\[TOOL_CALLS\]"
_HARMONY_CALL = (
    r"(?:<\|start\|>assistant)?[ \n]{0,4}(?:<\|channel\|>\w+)? to=functions\.NAME"
    rf"(?:<\|channel\|>\w+)?{_CONTENT_TYPE}<\|message\|>"
)
_LLAMA_CALL = rf"(?:<\|python_tag\|>)?\{{{JSON_GAP}"

# Where a chat template has the signs of several, the first is its format.
CALL_FORMATS = {
    "qwen3_xml": CallFormat(
        ("<tool_call>", "<function=", "<parameter="),
        {"<tool_call>": "\n<function=", "<function=": ""},  # Models may leave the outer tag out.
        head="NAME>",
        tail="\n</function>",
        separator="(?:\n</tool_call>)?\n(?:<tool_call>\n)?<function=",
        end="(?:\n</tool_call>)?",
        notation="xml",
        syntax=Syntax(
            "<tool_call>|<function=", r"(?:<tool_call>\s*)?<function=NAME>", r"(?:\s*</tool_call>)?"
        ),
    ),
    "hermes": CallFormat(
        ("</tool_call>", '"name'),
        {"<tool_call>": ""},
        head='\n\\{"name": "NAME", "arguments": ',
        tail="\\}\n</tool_call>",
        separator="\n<tool_call>",
        syntax=Syntax("<tool_call>", "<tool_call>", r"\s*(?:</tool_call>|(?=<tool_call>))"),
    ),
    "gemma4": CallFormat(
        ("<|tool_call>",),
        {r"<\|tool_call>": ""},
        head="call:NAME",
        tail=r"<tool_call\|>",
        separator=r"<\|tool_call>",
        notation="gemma",
        reserved=("<tool_call|>", GEMMA_QUOTE),
        syntax=Syntax(r"<\|tool_call>", r"<\|tool_call>\s*call:NAME", r"\s*<tool_call\|>"),
    ),
    "openai": CallFormat(
        ("<|channel|>", "<|call|>"),
        {r"(?:<\|channel\|>commentary)? to=functions\.": ""},
        head=r"NAME(?:<\|channel\|>commentary)?(?: ?<\|constrain\|>| )json<\|message\|>",
        tail="",
        answer=rf"<\|channel\|>final{_CONTENT_TYPE}<\|message\|>",
        reserved=("<|message|>",),
        syntax=Syntax(_HARMONY_CALL, _HARMONY_CALL, r"\s*<\|(?:call|end)\|>"),
    ),
    "mistral_v11": CallFormat(
        ("[TOOL_CALLS]", "[ARGS]"),
        {_MISTRAL: ""},
        head=r"NAME\[ARGS\]",
        tail="",
        separator=_MISTRAL,
        reserved=("[TOOL_CALLS]",),
        syntax=Syntax(_MISTRAL, rf"{_MISTRAL}\s*NAME(?:\[CALL_ID\]\w+)?(?:\[ARGS\])?"),
    ),
    "mistral": _array(("[TOOL_CALLS]",), _MISTRAL),
    "deepseek_v3": CallFormat(
        (_CALL + _BEGIN, "```json"),
        {_CALLS + _BEGIN: ""},
        head=_DEEPSEEK_HEAD,
        tail=f"\n```{_CALL}{_END}",
        separator="\n?",
        end=_CALLS + _END,
        reserved=(_CALL + _BEGIN,),
        syntax=Syntax(
            f"{_CALLS}{_BEGIN}|{_CALL}{_BEGIN}",
            rf"(?:{_CALLS}{_BEGIN})?\s*{_DEEPSEEK_HEAD}",
            rf"\s*```\s*{_CALL}{_END}(?:\s*{_CALLS}{_END})?",
        ),
    ),
    "granite": _array(("<|start_of_role|>", "tool_call"), r"<\|tool_call\|>|<tool_call>"),
    "llama3_json": _bare(
        ("<|start_header_id|>", '"parameters": '),
        "parameters",
        JSON_GAP,
        triggers={_LLAMA_CALL: ""},
        separator=f"; ?{_LLAMA_CALL}",
    ),
    # This is for a model that has no format of its own.
    "plain": _bare((), "arguments", "", triggers={r"\{": ""}),
}
# vLLM's names for `tool_call_parser`. Its "mistral" means whichever the tokenizer has.
CALL_PARSERS = {name: name for name in CALL_FORMATS if name not in ("mistral_v11", "plain")} | {
    "qwen3_coder": "qwen3_xml"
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
