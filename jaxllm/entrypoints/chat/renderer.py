"""Renders conversations with a chat template, and checks that nothing was lost on the way.

A template may skip a role, a form of content, tool calls or tools silently. So each new shape of
conversation is first rendered as a `Probe`, in other forms too if need be. If every form loses a
text, the conversation is refused.
"""

import functools
import inspect
import itertools
import logging
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jaxllm._utils.checks import check_switch
from jaxllm.engine.text.prompts import Tokenization, plainly_longer, too_long
from jaxllm.entrypoints.chat import forms
from jaxllm.entrypoints.chat.messages import (
    Thought,
    Turn,
    conversations_of,
    pictures_of,
    tools_of,
    turns_of,
)
from jaxllm.entrypoints.chat.probe import TOOLS, Piece, Probe
from jaxllm.entrypoints.chat.tools import functions_of, schemas_of
from jaxllm.entrypoints.chat.truncation import truncated
from jaxllm.errors import VLLMValidationError, at_index, invalid, shown

logger = logging.getLogger(__name__)

Conversation = Sequence[Mapping[str, Any]]

# A template that never mentions one of these keys of a message gets no warning for that.
_LABELS = frozenset({"role", "content", "tool_calls", "name", "id", "tool_call_id", "type"})
_ROLES = frozenset({"system", "developer", "user", "assistant", "tool"})
_MAX_CACHED_SHAPES, _MOST_NAMED = 1024, 8


class _Form(NamedTuple):
    """Describes one way of handing messages to a template."""

    in_parts: frozenset[str] = frozenset()  # The roles whose content is a list of parts.
    repairs: tuple[forms.Repair, ...] = ()
    drops_tools: bool = False

    def repaired(self, turns: list[Turn]) -> list[Turn]:
        for repair in self.repairs:
            turns = repair(turns)
        return turns


class Renderer:
    """Turns conversations into prompts with a chat template. It gives each warning only once."""

    def __init__(
        self,
        tokenizer: Any,
        template: str | None,
        context: int,
        content_format: str,
        marks: Callable[[], forms.PictureMarks],
    ) -> None:
        if content_format not in ("auto", "string", "openai"):
            rule = "be 'auto', 'string' or 'openai'"
            raise invalid("chat_template_content_format", content_format, rule)
        self._tokenizer, self._context, self._format = tokenizer, context, content_format
        self._template, self._marks = template, marks
        self._forms: dict[Any, _Form] = {}
        self._warned: set[str] = set()

    def render(
        self,
        messages: Any,
        options: Mapping[str, Any],
        cuts: Iterator[Tokenization],
        *,
        needs_tools: bool,
        first_index: int = 0,
    ) -> list[Any]:
        """Returns each conversation's prompt, or its error. `options` go to the template.

        `cuts` says how each is truncated. With `needs_tools`, a prompt must show the tools.
        Errors count the conversations from `first_index`.
        """
        for name in "add_generation_prompt", "continue_final_message":
            check_switch(name, options[name])
        if options["add_generation_prompt"] and options["continue_final_message"]:
            raise invalid("add_generation_prompt", True, "be False with continue_final_message")
        options = {"chat_template": self._template, **options, "tokenize": False}
        options["tools"] = tools_of(options.get("tools"))
        source = self._tokenizer.get_chat_template(options["chat_template"], options["tools"])
        if (effort := options.get("reasoning_effort")) and "enable_thinking" in source:
            options.setdefault("enable_thinking", effort != "none")
            # A template that has the switch may refuse an effort that it does not know.
            is_unknown = effort == "none" and not forms.quotes(source, "none")
            if is_unknown or "reasoning_effort" not in source:
                del options["reasoning_effort"]
        prompts: list[Any] = []
        for index, conversation in enumerate(conversations_of(messages), first_index):
            try:
                prompts.append(self._prompt(conversation, options, source, next(cuts), needs_tools))
            except Exception as error:  # A template can raise anything.
                if not isinstance(error, TypeError | VLLMValidationError):
                    error = VLLMValidationError(f"{error!s:.1000}", parameter="messages")
                prompts.append(at_index(error.with_traceback(None), "Conversation", index))
        return prompts

    def _prompt(
        self,
        conversation: Any,
        options: Mapping[str, Any],
        source: str,
        cut: Tokenization,
        needs_tools: bool,
    ) -> str | dict[str, Any]:
        # A cut that leaves no room for a reply could only lead to a refusal, and at great cost.
        keep = cut.keep if cut.keep and cut.keep < self._context else 0
        if isinstance(conversation, list) and len(conversation) > self._context and not keep:
            raise too_long(f"more than {self._context}", self._context)
        schemas = functools.cache(lambda: schemas_of(functions_of(options["tools"])))
        turns = forms.in_own_words(turns_of(conversation, schemas), source)
        if has_pictures := bool(pictures_of(turns)):
            self._marks()  # This raises if the model takes none.
        elif keep:

            def fits(some: list[Turn]) -> bool:
                text = self._apply(self._form(some, options, source), some, options)
                if plainly_longer(self._tokenizer, text, keep):
                    return False
                special = cut.add_special_tokens
                ids = self._tokenizer.encode(text, add_special_tokens=special, verbose=False)
                return len(ids) <= keep

            turns = truncated(turns, str(cut.side), fits)
        form = self._form(turns, options, source)
        if form.drops_tools and not _names_all(turns, schemas()):
            if needs_tools:
                raise VLLMValidationError(
                    f"The chat template leaves out {TOOLS}, so the model cannot know of them. "
                    "Describe each by its name in a system message, or set tool_choice to "
                    "'required' or 'none'.",
                    parameter="tools",
                )
            self._warn([TOOLS])
        text = self._apply(form, turns, options)
        if not has_pictures:
            return text
        return {"prompt": text, "multi_modal_data": {"image": pictures_of(form.repaired(turns))}}

    def _form(self, turns: list[Turn], options: Mapping[str, Any], source: str) -> _Form:
        # What a template does may depend on a setting, and on the length of a list.
        given = frozenset(
            (name, len(value) if isinstance(value, list | dict) else repr(value))
            for name, value in options.items()
            if name != "chat_template"
        )
        if (form := self._forms.get(shape := hash((given, *map(_shape, turns))))) is None:
            if len(self._forms) >= _MAX_CACHED_SHAPES:
                self._forms.clear()
                self._warned.clear()
            if (form := self._best_form(turns, options, source)) is None:
                # The real texts will raise the template's error. Others of this shape may not.
                return _Form(self._usual_parts(turns, source))
            self._forms[shape] = form
            self._warn_of_unread(turns, options, source)
        return form

    def _apply(self, form: _Form, turns: list[Turn], options: Mapping[str, Any]) -> str:
        messages = [forms.as_message(t, form.in_parts, self._marks) for t in form.repaired(turns)]
        try:
            return str(self._tokenizer.apply_chat_template(messages, **options))
        except Exception:
            # OpenAI's tools need no description, and gpt-oss's template needs one.
            if (tools := [*map(_described, options["tools"] or ())]) == (options["tools"] or []):
                raise
            return str(self._tokenizer.apply_chat_template(messages, **{**options, "tools": tools}))

    def _usual_parts(self, turns: list[Turn], source: str) -> frozenset[str]:
        """Returns the roles whose content is first tried as a list of parts."""
        if self._format == "string" or (self._format == "auto" and not pictures_of(turns)):
            some = turns if forms.reads_thinking_parts(source) else ()
            turns = [t for t in some if any(isinstance(text, Thought) for text in t["content"])]
        return frozenset(turn["role"] for turn in turns)

    def _best_form(
        self, turns: list[Turn], options: Mapping[str, Any], source: str
    ) -> _Form | None:
        """Returns the plainest form that loses no text, or None if the template refuses them all.

        It raises if every form that the template takes loses a text.
        """
        probe, roles = Probe(turns, options), frozenset(turn["role"] for turn in turns)
        usual, is_harmony = self._usual_parts(turns, source), forms.HARMONY in source
        least: list[Piece] | None = None
        pictures = len(pictures_of(turns))
        repairs = forms.repairs_for(turns)
        for some in (
            s for n in range(len(repairs) + 1) for s in itertools.combinations(repairs, n)
        ):
            layouts = [usual]
            for in_parts in layouts:
                try:
                    rendered = self._apply(_Form(in_parts, some), probe.turns, probe.options)
                except Exception:  # Rendering the real texts reports it, unless another form works.
                    suspects = roles - {"system", "developer"}
                else:
                    missing = probe.missing_from(rendered)
                    if pictures and rendered.count(self._marks().placeholder) != pictures:
                        missing.append(Piece("", "pictures, or some of them"))
                    # For gpt-oss, text beside a call is thinking, which earlier turns never show.
                    lost = [
                        piece
                        for piece in missing
                        if piece.description != TOOLS and not (piece.is_beside_calls and is_harmony)
                    ]
                    if not lost:
                        return _Form(in_parts, some, Piece("", TOOLS) in missing)
                    least = min(least or lost, lost, key=len)
                    suspects = roles & {piece.role for piece in lost}
                if self._format == "auto" and in_parts is usual:
                    others = dict.fromkeys((usual | suspects, roles | {"system"}))
                    if pictures:  # These began as parts, which it may take in fewer roles.
                        shown_in = frozenset(t["role"] for t in turns if pictures_of([t]))
                        others |= dict.fromkeys((shown_in, frozenset[str]()))
                    layouts += [other for other in others if other != usual]
        if least is None:
            return None
        named = [*dict.fromkeys(piece.description for piece in least)][:_MOST_NAMED]
        raise VLLMValidationError(
            f"The chat template leaves out {' and '.join(named)}, which the model would not see. "
            "Put it in a message that the template writes, such as a user's.",
            parameter="messages",
        )

    def _warn_of_unread(self, turns: list[Turn], options: Mapping[str, Any], source: str) -> None:
        """Warns of odd roles, and of variables and keys that the template never mentions."""
        own = inspect.signature(self._tokenizer.apply_chat_template).parameters
        keys = sorted({key for turn in turns for key in _filled_keys(turn)} - _LABELS)
        unread = itertools.chain(
            (f"the option {shown(n, 40)}" for n in options if n not in own and n not in source),
            (f"messages' {shown(key, 40)}" for key in keys if key not in source),
        )
        self._warn([*itertools.islice(unread, _MOST_NAMED)])
        for role in sorted({turn["role"] for turn in turns} - _ROLES - self._warned)[:_MOST_NAMED]:
            if (usual := unicodedata.normalize("NFKC", role).strip(" .\t").lower()) in _ROLES:
                self._warned.add(role)
                message = "The role %s is passed on as it is. Models know %r."
                logger.warning(message, shown(role, 40), usual)

    def _warn(self, unread: list[str]) -> None:
        if new := [what for what in unread if what not in self._warned]:
            self._warned.update(new)
            logger.warning("The chat template does not read %s.", " or ".join(new))


def _names_all(turns: list[Turn], tools: Mapping[str, Any]) -> bool:
    """Returns whether the system messages name every tool, as they must if the template won't."""
    texts = (text for t in turns if t["role"] in forms.SYSTEM_ROLES for text in t["content"])
    words = {word[0].rstrip(".") for text in texts for word in re.finditer(r"[\w.-]+", text)}
    return bool(tools) and words.issuperset(tools)


def _described(tool: Any) -> Any:
    if not (isinstance(tool, dict) and isinstance(function := tool.get("function"), dict)):
        return tool
    return tool | {"function": function | {"description": function.get("description") or ""}}


def _filled_keys(turn: Turn) -> frozenset[str]:
    """Returns the keys of a message whose values are non-empty strings, dicts or lists."""
    return frozenset(k for k, v in turn.items() if v and isinstance(v, str | dict | list))


def _shape(turn: Turn) -> tuple[Any, ...]:
    """Returns a message's cache key, which must cover all that `_best_form` depends on."""
    calls = (call.get("function", call) for call in turn.get("tool_calls", ()))
    texts = tuple((bool(text.strip()), type(text)) for text in turn["content"])
    arguments = tuple(bool(call.get("arguments")) for call in calls)
    labels = turn["role"], frozenset(turn), _filled_keys(turn), forms.has_long_id(turn)
    return *labels, texts, arguments
