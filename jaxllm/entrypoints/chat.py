"""Renders conversations with a chat template, and checks that nothing was lost on the way.

A template may skip a role, a form of content, tool calls or tools silently. So each new shape of
conversation is first rendered with a numbered marker in place of every text. The markers that are
missing show what the template drops, whatever the real texts are.
"""

import functools
import inspect
import logging
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxllm._checks import check_switch
from jaxllm.engine.text.tokenizer import template_text
from jaxllm.entrypoints.messages import Turn, conversations_of, openai_call, tools_of, turns_of
from jaxllm.errors import VLLMValidationError, invalid

logger = logging.getLogger(__name__)

Conversation = Sequence[Mapping[str, Any]]

# A template that never mentions one of these keys of a message gets no warning for that.
_LABELS = frozenset({"role", "content", "tool_calls", "name", "id", "tool_call_id", "type"})
_ROLES = frozenset({"system", "developer", "user", "assistant", "tool"})
_MAX_CACHED_SHAPES = 1024


class _Form(NamedTuple):
    """Describes one way of handing messages to a template."""

    in_parts: frozenset[str] = frozenset()  # The roles whose content is a list of parts.
    developer_as_system: bool = False
    arguments_as_text: bool = False  # DeepSeek's templates take a call's arguments only so.

    def message(self, turn: Turn) -> Turn:
        """Returns a turn as the message that the template receives in this form."""
        texts, role = turn["content"], turn["role"]
        parts = [{"type": "text", "text": text} for text in texts]
        if self.arguments_as_text and "tool_calls" in turn:
            turn = turn | {"tool_calls": list(map(openai_call, turn["tool_calls"]))}
        return turn | {
            "role": "system" if self.developer_as_system and role == "developer" else role,
            "content": parts if role in self.in_parts else "\n".join(texts),
        }


class Renderer:
    """Turns conversations into prompts with a chat template.

    A renderer warns only once of each kind of loss, so keep one for a whole call or batch file.
    """

    def __init__(self, tokenizer: Any, template: str | None, content_format: str = "auto") -> None:
        if content_format not in ("auto", "string", "openai"):
            rule = "be 'auto', 'string' or 'openai'"
            raise invalid("chat_template_content_format", content_format, rule)
        self._tokenizer, self._format = tokenizer, content_format
        self._template = functools.cache(lambda: template_text(tokenizer, template))
        self._forms: dict[Any, _Form] = {}
        self._warned: set[str] = set()

    def render(self, messages: Any, options: Mapping[str, Any]) -> list[str | Exception]:
        """Returns each conversation's prompt, or its error. `options` go to the template."""
        for name in "add_generation_prompt", "continue_final_message":
            check_switch(name, options[name])
        if options["add_generation_prompt"] and options["continue_final_message"]:
            raise invalid("add_generation_prompt", True, "be False with continue_final_message")
        options = {"chat_template": self._template(), **options, "tokenize": False}
        options["tools"] = tools_of(options.get("tools"))
        # What a template does may depend on a switch, and on the length of a list.
        given = frozenset(
            (name, len(value) if isinstance(value, list) else value is None or value is False)
            for name, value in options.items()
        )
        prompts: list[str | Exception] = []
        for index, conversation in enumerate(conversations_of(messages)):
            try:
                turns = [self._with_reasoning(turn, options) for turn in turns_of(conversation)]
                if (shape := (given, *map(_shape, turns))) not in self._forms:
                    if len(self._forms) >= _MAX_CACHED_SHAPES:
                        self._forms.clear()
                        self._warned.clear()
                    self._forms[shape] = self._best_form(turns, options)
                prompts.append(self._apply(self._forms[shape], turns, options))
            except Exception as error:  # A template can raise anything.
                message = f"Conversation at index {index}: {error}"
                invalid_value = VLLMValidationError(message, parameter="messages")
                prompts.append(
                    TypeError(message) if isinstance(error, TypeError) else invalid_value
                )
        return prompts

    def _with_reasoning(self, turn: Turn, options: Mapping[str, Any]) -> Turn:
        """Gives an earlier reply's `reasoning` the key under which the template reads it."""
        if "reasoning" in turn:
            source = self._tokenizer.get_chat_template(options["chat_template"], options["tools"])
            # gpt-oss's template takes either thinking or text beside a call, and not both.
            is_free = not (turn.get("tool_calls") and any(turn["content"]))
            for key, sign in ("reasoning_content", "reasoning_content"), ("thinking", ".thinking"):
                if sign in source and key not in turn and (is_free or key != "thinking"):
                    return {key if name == "reasoning" else name: v for name, v in turn.items()}
        return turn

    def _apply(self, form: _Form, turns: list[Turn], options: Mapping[str, Any]) -> str:
        return str(self._tokenizer.apply_chat_template(list(map(form.message, turns)), **options))

    def _best_form(self, turns: list[Turn], options: Mapping[str, Any]) -> _Form:
        """Returns the plainest form that loses the least, and warns of what that still loses."""
        probe, roles = _Probe(turns, options), frozenset(turn["role"] for turn in turns)

        @functools.cache
        def lost(form: _Form) -> list[tuple[str, str]] | None:
            try:
                return probe.missing_from(self._apply(form, probe.turns, probe.options))
            except Exception:  # Rendering the real texts reports it, unless another form works.
                return None

        forms = []
        for renamed in (False, True) if "developer" in roles else (False,):
            forms.append(_Form(roles if self._format == "openai" else frozenset(), renamed))
            if self._format == "auto" and (missed := lost(forms[-1])) != []:
                dropped = (
                    {role for role, _ in missed} if missed else roles - {"system", "developer"}
                )
                some = roles & dropped
                forms += _Form(some, renamed), _Form(roles, renamed)
        if any("tool_calls" in turn for turn in turns) and all(lost(f) is None for f in forms):
            forms += [form._replace(arguments_as_text=True) for form in forms]
        working = [form for form in forms if lost(form) is not None]
        best = min(working, key=lambda form: len(lost(form) or ()), default=forms[0])
        self._warn([what for _, what in lost(best) or ()] + self._unread(turns, options))
        for role in sorted(roles - _ROLES - self._warned):
            if (usual := unicodedata.normalize("NFKC", role).strip(" .\t").lower()) in _ROLES:
                self._warned.add(role)
                logger.warning("The role %r is passed on as it is. Models know %r.", role, usual)
        return best

    def _unread(self, turns: list[Turn], options: Mapping[str, Any]) -> list[str]:
        """Lists the variables and the keys of messages that the template never mentions."""
        source = self._tokenizer.get_chat_template(options["chat_template"], options["tools"])
        own = inspect.signature(self._tokenizer.apply_chat_template).parameters
        keys = {key for turn in turns for key in _filled_keys(turn)}
        return [
            *(f"the option {name!r}" for name in options if name not in own and name not in source),
            *(f"messages' {key!r}" for key in sorted(keys - _LABELS) if key not in source),
        ]

    def _warn(self, losses: list[str]) -> None:
        if new := [what for what in dict.fromkeys(losses) if what not in self._warned]:
            self._warned.update(new)
            logger.warning(
                "The chat template leaves out %s, which the model will not see. Put it in a "
                "message that the template writes, or pass another chat_template.",
                " and ".join(new),
            )


class _Probe:
    """Holds a copy of a conversation and its options, with a marker in place of each text."""

    def __init__(self, turns: list[Turn], options: Mapping[str, Any]) -> None:
        self._markers: dict[str, tuple[str, str]] = {}  # Each marker's role and description.
        self.turns, self.options = list(map(self._turn, turns)), dict(options)
        empty = {"type": "object", "properties": {}, "required": []}
        if options["tools"]:
            names = (self._marker("", "the tools, or some of them") for _ in options["tools"])
            tools = ({"name": name, "description": "x", "parameters": empty} for name in names)
            self.options["tools"] = [{"type": "function", "function": t, **t} for t in tools]
        if documents := options.get("documents"):
            texts = (self._marker("", "the documents, or some of them") for _ in documents)
            self.options["documents"] = [{"title": "x", "text": text} for text in texts]

    def missing_from(self, prompt: str) -> list[tuple[str, str]]:
        """Returns the role and the description of each text that a rendered probe has lost.

        A text also counts as lost where the template printed its list of parts as Python would.
        """
        return [
            piece
            for marker, piece in self._markers.items()
            if marker not in prompt or f"'type': 'text', 'text': '{marker}" in prompt
        ]

    def _marker(self, role: str, what: str) -> str:
        """Registers and returns a new marker.

        A marker has only digits, so that no escaping and no change of case can alter it.
        """
        marker = f"7410{len(self._markers):06}963"
        self._markers[marker] = role, what
        return marker

    def _turn(self, turn: Turn) -> Turn:
        role, calls = turn["role"], turn.get("tool_calls")
        what = f"the text of a message with the role {role!r}" + " and tool calls" * bool(calls)
        texts = [self._marker(role, what) if text.strip() else text for text in turn["content"]]
        calls = {"tool_calls": list(map(self._call, calls))} if calls else {}
        return turn | {"content": texts} | calls

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        function = call.get("function", call)
        marked = function | {"name": self._marker("", "tool calls")}
        if function.get("arguments"):
            marked["arguments"] = {"x": self._marker("", "the arguments of tool calls")}
        return call | {"function": marked} if "function" in call else marked


def _filled_keys(turn: Turn) -> frozenset[str]:
    """Returns the keys of a message whose values are non-empty strings, dicts or lists."""
    return frozenset(k for k, v in turn.items() if v and isinstance(v, str | dict | list))


def _shape(turn: Turn) -> tuple[Any, ...]:
    """Returns a message's cache key, which must cover all that `_best_form` depends on."""
    calls = (call.get("function", call) for call in turn.get("tool_calls", ()))
    texts = tuple(bool(text.strip()) for text in turn["content"])
    arguments = tuple(bool(call.get("arguments")) for call in calls)
    return turn["role"], frozenset(turn), _filled_keys(turn), texts, arguments


def tokenization(options: Mapping[str, Any] | None) -> dict[str, Any]:
    """Returns the `tokenization_kwargs` for rendered conversations.

    By default no special tokens are added, because the template has already written them.
    """
    return {"add_special_tokens": False, **(options or {})}
