"""Renders conversations with a chat template."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxllm._checks import check_switch
from jaxllm.errors import VLLMValidationError, invalid, unsupported

Conversation = Sequence[Mapping[str, Any]]


def render(
    tokenizer: Any,
    messages: Conversation | Sequence[Conversation],
    template: str | None,
    content_format: str,
    options: Mapping[str, Any],
) -> list[str | Exception]:
    """Returns each conversation's prompt, or why it has none. `options` go to the template."""
    if content_format not in ("auto", "string", "openai"):
        rule = "be 'auto', 'string' or 'openai'"
        raise invalid("chat_template_content_format", content_format, rule)
    for name in "add_generation_prompt", "continue_final_message":
        check_switch(name, options[name])
    if options["add_generation_prompt"] and options["continue_final_message"]:
        raise invalid("add_generation_prompt", True, "be False with continue_final_message")
    if not isinstance(messages, list | tuple):
        raise TypeError("messages must be a list of messages, or a list of such lists.")
    options = {"chat_template": template_text(tokenizer, template), **options, "tokenize": False}
    conversations = [messages] if messages and isinstance(messages[0], Mapping) else messages
    prompts: list[str | Exception] = []
    for index, conversation in enumerate(conversations):
        try:
            if not conversation or not isinstance(conversation, list | tuple):
                raise TypeError("A conversation is a non-empty list of messages.")
            turns = [_message(message, content_format) for message in conversation]
            prompts.append(tokenizer.apply_chat_template(turns, **options))
        except Exception as error:  # A template can raise anything.
            message = f"Conversation at index {index}: {error}"
            invalid_value = VLLMValidationError(message, parameter="messages")
            prompts.append(TypeError(message) if isinstance(error, TypeError) else invalid_value)
    return prompts


def tokenization(options: Mapping[str, Any] | None) -> dict[str, Any]:
    """The template has written the special tokens."""
    return {"add_special_tokens": False, **(options or {})}


def template_text(tokenizer: Any, template: str | None) -> str | None:
    """A template is Jinja text, a file of it, or the name of one of the tokenizer's."""
    own = tokenizer.chat_template
    if template is None:
        if not own:
            message = "The tokenizer has no chat template. Pass chat_template=, or use generate()."
            raise VLLMValidationError(message, parameter="chat_template")
        return None
    if os.path.isfile(template):
        return Path(template).read_text(encoding="utf-8-sig")
    if "{" not in str(template) and not (isinstance(own, Mapping) and template in own):
        raise invalid("chat_template", template, "be a Jinja template or a file that exists")
    return template


def _message(message: Any, content_format: str) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise TypeError(f"A message is a dict with a 'role' and a 'content', not {message!r}.")
    content = message.get("content")
    if content is None and not message.get("tool_calls"):
        raise TypeError(f"The {message['role']} message has no 'content'.")
    content = "" if content is None else content
    texts = [_text(part) for part in (content if isinstance(content, list | tuple) else [content])]
    parts = [{"type": "text", "text": text} for text in texts]
    turn = {**message, "content": parts if content_format == "openai" else "\n".join(texts)}
    if message.get("tool_calls"):
        turn["tool_calls"] = [_tool_call(call) for call in message["tool_calls"]]
    return turn


def _text(part: Any) -> str:
    if isinstance(part, Mapping):
        if part.get("type") != "text":
            raise unsupported("content type", part.get("type"), "Only text is.")
        part = part.get("text")
    if not isinstance(part, str):
        raise TypeError(f"A message's content is a string or a list of text parts, not {part!r}.")
    return part


def _tool_call(call: Any) -> Mapping[str, Any]:
    """OpenAI's format holds the arguments as JSON text, and templates expect them parsed."""
    if not isinstance(call, Mapping) or not isinstance(call.get("function", {}), Mapping):
        raise TypeError(f"A tool call is a dict whose 'function' is a dict, not {call!r}.")
    function = call.get("function", {})
    if not isinstance(function.get("arguments"), str):
        return call
    arguments = json.loads(function["arguments"] or "{}")
    return {**call, "function": {**function, "arguments": arguments}}
