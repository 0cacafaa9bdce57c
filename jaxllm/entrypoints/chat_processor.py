"""Prepares conversations for an engine, alike for `LLM`, `AsyncLLM`, batch files and the server."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxllm._checks import check_length
from jaxllm.engine.llm_engine import LLMEngine
from jaxllm.engine.text.prompts import Tokenization
from jaxllm.entrypoints.chat import Renderer
from jaxllm.entrypoints.replies.conventions import Conventions, Replies


class Prepared(NamedTuple):
    """Holds what the engine takes for some conversations."""

    prompts: list[Any]  # Each a text, or the error of a conversation that cannot be rendered.
    params: Any  # One, or a list, as they were given.
    tokenization_kwargs: dict[str, Any]
    replies: Replies


class ChatProcessor:
    """Renders conversations with one template, and gives them params that parse the replies."""

    def __init__(
        self, engine: LLMEngine, template: str | None = None, content_format: str = "auto"
    ) -> None:
        core, tokenizer = engine._core, engine.get_tokenizer()
        core.input_processor.require_head()
        template, self._context = template or core.args.chat_template, core.config.max_model_len
        self._renderer = Renderer(tokenizer, template, self._context, content_format)
        self._defaults = core.args.default_chat_template_kwargs or {}
        self._conventions = Conventions(core, template)

    def prepare(
        self,
        messages: Any,
        params: Any,
        options: Mapping[str, Any],
        tool_choice: Any = None,
        parallel_tool_calls: Any = True,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> Prepared:
        """Takes the template's variables as `options`, and one or a list of `params`."""
        options = {"add_generation_prompt": True, "continue_final_message": False, **options}
        defaults = dict(self._defaults)
        if "reasoning_effort" in options:  # A request's effort wins over the engine's switch.
            defaults.pop("enable_thinking", None)
        options = defaults | options
        replies = self._conventions.replies(options.get("tools"), tool_choice, parallel_tool_calls)
        # The template has written the special tokens already.
        tokenization_kwargs = {"add_special_tokens": False, **(tokenization_kwargs or {})}
        asked = Tokenization.parse(tokenization_kwargs)
        listed, cuts = params if isinstance(params, list) else [params], []
        for each in listed:
            keep = getattr(each, "truncate_prompt_tokens", None)
            check_length("truncate_prompt_tokens", keep, 1)
            cuts.append(asked.settled(keep, self._context - 1, pools=False))
        needs_tools = tool_choice in (None, "auto")  # Only the prompt then tells of them.
        every = itertools.cycle(cuts or [asked])
        prompts = self._renderer.render(messages, options, every, needs_tools=needs_tools)
        distinct = {id(each): each for each in listed}
        made = {key: replies.params(each) for key, each in distinct.items()}
        params = [made[id(each)] for each in params] if listed is params else made[id(params)]
        return Prepared(prompts, params, tokenization_kwargs, replies)
