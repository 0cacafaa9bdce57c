"""Prepares conversations for an engine, alike for `LLM`, `AsyncLLM`, batch files and the server."""

import itertools
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxllm._utils.checks import check_length
from jaxllm._utils.columns import is_null
from jaxllm.engine.llm_engine import LLMEngine
from jaxllm.engine.text.prompts import Tokenization
from jaxllm.engine.text.tokenizer import template_text
from jaxllm.entrypoints.chat.forms import PictureMarks
from jaxllm.entrypoints.chat.messages import conversations_of, tools_of
from jaxllm.entrypoints.chat.renderer import Renderer
from jaxllm.entrypoints.replies.conventions import Conventions, Replies
from jaxllm.errors import BAD_INPUT, at_index, invalid
from jaxllm.selection_params import SelectionParams

_PROCESSORS: "weakref.WeakKeyDictionary[LLMEngine, ChatProcessor]" = weakref.WeakKeyDictionary()


class Prepared(NamedTuple):
    """Holds what the engine takes for some conversations."""

    prompts: list[Any]  # Each a prompt, or the error of a conversation that cannot be rendered.
    tokenization_kwargs: dict[str, Any]
    replies: Replies


class ChatProcessor:
    """Renders an engine's conversations, and says how their replies are parsed."""

    def __init__(self, engine: LLMEngine) -> None:
        engine.input_processor.require_head()
        self._engine: LLMEngine = weakref.proxy(engine)
        self._context = engine.model_config.max_model_len
        self._last: tuple[Any, Renderer, Conventions] | None = None

    @classmethod
    def of(cls, engine: LLMEngine) -> "ChatProcessor":
        """Returns the engine's one processor."""
        return _PROCESSORS.get(engine) or _PROCESSORS.setdefault(engine, cls(engine))

    def _for_template(self, template: Any, content_format: str) -> tuple[Renderer, Conventions]:
        """Keeps what it learnt of the last template. Users may assign the tokenizer another."""
        tokenizer = self._engine.get_tokenizer()
        template = template_text(tokenizer, template or self._engine.engine_args.chat_template)
        own = tokenizer.chat_template, getattr(tokenizer, "response_template", None)
        key, last = (template, content_format, repr(own)), self._last
        if not last or last[0] != key:
            renderer = Renderer(
                tokenizer, template, self._context, content_format, self._picture_marks
            )
            self._last = last = key, renderer, Conventions(self._engine, template)
        return last[1:]

    def _picture_marks(self) -> PictureMarks:
        """Raises unless the engine takes pictures."""
        pictures, args = self._engine.input_processor.pictures, self._engine.engine_args
        processor = pictures.vision.processor
        texts = processor.placeholder(pictures.spell), processor.in_a_message(pictures.spell)
        return PictureMarks(*texts, args.interleave_mm_strings)

    def prepare(
        self,
        messages: Any,
        params: Any,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        *,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Any = None,
        tool_choice: Any = None,
        parallel_tool_calls: Any = True,
        first_index: int = 0,
    ) -> Prepared:
        """Takes one or a list of `params`, and the keywords of `LLM.chat`."""
        options = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            **(chat_template_kwargs or {}),
        }
        template = options.pop("chat_template", None) or chat_template
        renderer, conventions = self._for_template(template, chat_template_content_format)
        defaults = dict(self._engine.engine_args.default_chat_template_kwargs or {})
        first = params[0] if isinstance(params, list) and params else params
        if isinstance(first, SelectionParams) and conventions.switches_thinking:
            defaults.setdefault("enable_thinking", False)  # A label must follow at once.
        if "reasoning_effort" in options:  # A request's effort wins over the engine's switch.
            defaults.pop("enable_thinking", None)
        options = defaults | options
        replies = conventions.replies(options.get("tools"), tool_choice, parallel_tool_calls)
        # The template has written the special tokens already.
        tokenization_kwargs = {"add_special_tokens": False, **(tokenization_kwargs or {})}
        asked, cuts = Tokenization.parse(tokenization_kwargs), []
        for each in params if isinstance(params, list) else [params]:
            keep = getattr(each, "truncate_prompt_tokens", None)
            check_length("truncate_prompt_tokens", keep, 1)
            cuts.append(asked.settled(keep, self._context - 1, pools=False))
        needs_tools = tool_choice in (None, "auto")  # Only the prompt then tells of them.
        every = itertools.cycle(cuts or [asked])
        prompts = renderer.render(
            messages, options, every, needs_tools=needs_tools, first_index=first_index
        )
        return Prepared(prompts, tokenization_kwargs, replies)

    def prepare_many(
        self, messages: Any, params: Any, given: Any, *, tools: Any = None, **options: Any
    ) -> tuple[list[Any], dict[str, Any], Any]:
        """Does `prepare`, where `tools` may also hold a list, or None, for each conversation."""
        each = tools_of(tools)
        if not (isinstance(each, list) and all(isinstance(t, list) or is_null(t) for t in each)):
            return self.prepare(messages, params, given, tools=tools, **options)
        if len(each) != len(conversations := conversations_of(messages)):
            rule = f"be one list, or a list for each of the {len(conversations)} conversations"
            raise invalid("tools", len(each), rule)
        # This raises for what is wrong with all of them.
        shared: dict[str, Any] = options | {"tool_choice": None}
        _, tokenization, _ = self.prepare([], params, given, **shared)
        prompts: list[Any] = []
        replies: list[Replies | None] = []
        for index, (conversation, own) in enumerate(zip(conversations, each, strict=True)):
            its = params[index : index + 1] if isinstance(params, list) else params
            own = None if is_null(own) else own
            try:
                [prompt], _, reply = self.prepare(
                    [conversation], its, given, tools=own, first_index=index, **options
                )
                prompts.append(prompt)
                replies.append(reply)
            except BAD_INPUT as error:
                prompts.append(at_index(error, "Conversation", index))
                replies.append(None)
        return prompts, tokenization, replies
