"""Rewrites a body for /v1/responses as a body for /v1/chat/completions."""

import base64
import contextlib
from typing import Any

from jaxllm.entrypoints.asks import Json, given
from jaxllm.errors import VLLMValidationError, invalid, shown, unsupported

SEALED, _LOGPROBS = "reasoning.encrypted_content", "message.output_text.logprobs"  # In `include`.
# The key of this route's body, by that of a chat's.
RENAMED = {
    "messages": "input",
    "max_completion_tokens": "max_output_tokens",
    "response_format": "text.format",
}
_SEAL = "jaxllm:"
_STORES_NOTHING = "This server stores nothing."
_RESEND = f"{_STORES_NOTHING} Send the earlier input and output items in 'input'."
_ONLY_IN_CHAT = "It belongs to /v1/chat/completions."
# These keys are refused unless they are empty or false.
_WAYS_OUT = {
    **dict.fromkeys(("previous_response_id", "conversation"), _RESEND),
    "background": f"{_STORES_NOTHING} Wait for the response, or stream it.",
    "context_management": "Shorten 'input' yourself.",
    **dict.fromkeys(("messages", "prompt_token_ids"), "Send 'input'."),
    **dict.fromkeys(("logprobs", "return_token_ids"), _ONLY_IN_CHAT),
}
_ROLES = "user", "assistant", "system", "developer"
_FUNCTION_KEYS = "name", "description", "parameters", "strict"
_REPEATED = {
    **dict.fromkeys(("instructions", "max_output_tokens", "reasoning", "temperature", "top_p")),
    **{"metadata": {}, "parallel_tool_calls": True, "tool_choice": "auto", "tools": []},
    **{"text": {"format": {"type": "text"}}, "top_logprobs": 0, "truncation": "disabled"},
}


def as_chat(fields: Json) -> Json:
    """Takes a body without nulls. Keys that both routes have, and unknown ones, pass through."""
    body = dict(fields)
    for key, way_out in _WAYS_OUT.items():
        if value := body.pop(key, None):
            raise unsupported(key, value, way_out)
    if stored := _object(body, "prompt"):
        way_out = f"{_STORES_NOTHING} Send the prompt's text as 'instructions'."
        raise unsupported("prompt.id", stored.get("id"), way_out)
    for key, neutral in ("n", 1), ("prompt_logprobs", None):
        if (value := body.pop(key, neutral)) != neutral:
            raise unsupported(key, value, _ONLY_IN_CHAT)
    if (truncation := body.pop("truncation", "disabled")) != "disabled":
        raise unsupported("truncation", truncation, "Set truncate_prompt_tokens.")
    if any(isinstance(each, dict | list) for each in _object(body, "metadata").values()):
        raise invalid("metadata", fields["metadata"], "have strings as its values")
    body.pop("max_tool_calls", None)  # It limits only the tools that OpenAI runs itself.
    if "input" not in body:
        raise VLLMValidationError("A body for /v1/responses needs 'input'.", parameter="input")
    body["messages"] = _messages(body.pop("instructions", ""), body.pop("input"))
    if "max_output_tokens" in body:
        body["max_completion_tokens"] = body.pop("max_output_tokens")
    # Its other values concern items that never appear here.
    if not isinstance(include := body.pop("include", []), list):
        raise invalid("include", include, "be a list")
    body["logprobs"] = _LOGPROBS in include or bool(body.get("top_logprobs"))
    if not isinstance(tools := body.pop("tools", []), list):
        raise invalid("tools", tools, "be a list")
    body |= {"tools": list(map(_tool, tools))} if tools else {}
    if "tool_choice" in body:
        body["tool_choice"] = _tool_choice(body["tool_choice"])
    text, reasoning = _object(body, "text"), _object(body, "reasoning")
    if "format" in text:
        body["response_format"] = _response_format(text.pop("format"))
    if "effort" in reasoning:
        body["reasoning_effort"] = reasoning.pop("effort")
    # A reasoning item has the whole of the thinking, so there is nothing to summarise.
    reasoning.pop("summary", None), reasoning.pop("generate_summary", None)
    _refuse_others("text", text, {"verbosity": "medium"})
    _refuse_others("reasoning", reasoning, {"context": "auto", "mode": "standard"})
    return body


def repeated(fields: Json) -> Json:
    """Returns the settings that a response repeats from its request."""
    return {key: fields.get(key, default) for key, default in _REPEATED.items()}


def sealed(reasoning: str) -> str:
    """Returns an `encrypted_content`, for clients that send back only that. It is no secret."""
    return _SEAL + base64.b64encode(reasoning.encode()).decode()


def _unsealed(content: Any) -> str:
    if isinstance(content, str) and content.startswith(_SEAL):
        with contextlib.suppress(ValueError):
            return base64.b64decode(content.removeprefix(_SEAL), validate=True).decode()
    raise _bad_input("A reasoning item has only another server's encrypted_content. Leave it out.")


def _object(body: Json, key: str) -> Json:
    """Takes an object out of a body, and returns a copy without nulls."""
    if not isinstance(value := body.pop(key, {}), dict):
        raise invalid(key, value, "be an object")
    return given(value)


def _refuse_others(name: str, fields: Json, neutral: Json) -> None:
    for key, value in fields.items():
        if value != neutral.get(key):
            raise unsupported(f"{name}.{key}", value)


def _response_format(format: Any) -> Json:
    match format:
        case {"type": "text" | "json_object"}:
            return dict(format)
        case {"type": "json_schema", "schema": _}:
            return {"type": "json_schema", "json_schema": format}
    rule = "be of type 'text', 'json_object', or 'json_schema' with a 'schema'"
    raise invalid("text.format", format, rule)


def _tool(tool: Any) -> Json:
    if not isinstance(tool, dict):
        raise invalid("tools", tool, "hold objects")
    if (kind := (fields := given(tool)).pop("type", None)) != "function":
        raise VLLMValidationError(
            f"A tool of the type {shown(kind, 80)} is not supported. This server runs no tools, "
            "so describe it as one of the type 'function', and run it in the client.",
            parameter="tools",
        )
    if "name" not in fields:
        raise invalid("tools", tool, "have each function's 'name' beside its 'type'")
    function = {key: fields.pop(key) for key in _FUNCTION_KEYS if key in fields}
    neutral = {"defer_loading": False, "async": False, "allowed_callers": ["direct"]}
    _refuse_others("tools", fields, neutral)
    return {"type": "function", "function": function}


def _tool_choice(choice: Any) -> Any:
    match choice:
        case "auto" | "none" | "required":
            return choice
        case {"type": "function", "name": str(name)}:
            return {"type": "function", "function": {"name": name}}
        case {"type": "allowed_tools", "mode": mode, "tools": list(tools)}:
            allowed = {"mode": mode, "tools": list(map(_tool, tools))}
            return {"type": "allowed_tools", "allowed_tools": allowed}
    rule = "be 'auto', 'none', 'required', or of the type 'function' or 'allowed_tools'"
    raise invalid("tool_choice", choice, rule)


def _messages(instructions: Any, items: Any) -> list[Json]:
    if not isinstance(instructions, str):
        raise invalid("instructions", instructions, "be a string")
    items = [{"role": "user", "content": items}] if isinstance(items, str) else items
    if not isinstance(items, list) or not (items or instructions):
        raise invalid("input", items, "be a string, or a list of one or more items")
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    called = set()
    for item in items:
        match fields := given(item) if isinstance(item, dict) else {}:
            case {"type": "reasoning"}:
                if text := _reasoning(fields):
                    _reply(messages)["content"].append({"type": "thinking", "thinking": text})
            case {"type": "function_call", "call_id": str(id), "name": str(name)}:
                function = {"name": name, "arguments": fields.get("arguments")}
                call = {"id": id, "type": "function", "function": function}
                _reply(messages, is_call=True).setdefault("tool_calls", []).append(call)
                called.add(id)
            case {"type": "function_call_output", "call_id": str(id), "output": output}:
                if id not in called:
                    raise _bad_input(f"No function_call has the call_id {shown(id, 80)}. {_RESEND}")
                messages.append({"role": "tool", "tool_call_id": id, "content": _parts(output)})
            case {"role": role, "content": content} if (
                fields.get("type", "message") == "message" and role in _ROLES
            ):
                if role == "assistant":
                    _reply(messages)["content"] += _parts(content)
                else:
                    messages.append({"role": role, "content": _parts(content)})
            case _:
                raise _bad_item(item, fields)
    return [message | {"content": message["content"] or ""} for message in messages]


def _reply(messages: list[Json], *, is_call: bool = False) -> Json:
    """Returns the assistant's message to which its next item belongs.

    One message has the reasoning, the text and the calls that are separate items here. Its calls'
    results must follow it at once, so only a message without calls ends with its text.
    """
    if messages and (last := messages[-1])["role"] == "assistant":
        has_text = last["content"] and last["content"][-1]["type"] != "thinking"
        if is_call or "tool_calls" in last or not has_text:
            return last
    messages.append({"role": "assistant", "content": []})
    return messages[-1]


def _parts(content: Any) -> list[Json]:
    return list(map(_part, content if isinstance(content, list) else [content]))


def _part(part: Any) -> Json:
    match part:
        case (
            str(text)
            | {"type": "input_text" | "output_text" | "text", "text": str(text)}
            | {"type": "refusal", "refusal": str(text)}
        ):
            return {"type": "text", "text": text}
        case {"type": "input_image", "image_url": str(url)}:
            return {"type": "image_url", "image_url": url}
        case {"type": "input_image", "file_id": str()}:
            raise _bad_input(f"{_STORES_NOTHING} Send the picture as 'image_url'.")
    raise _bad_input(
        "A content is a string, or a list of the parts input_text and output_text with a 'text', "
        f"and input_image with an 'image_url'. This is not: {shown(part)}."
    )


def _reasoning(item: Json) -> str:
    """Returns the fullest form of the thinking that a reasoning item has."""

    def text_in(key: str) -> str:
        parts = item.get(key, [])
        if not isinstance(parts, list) or not all(
            isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts
        ):
            raise _bad_input(f"A reasoning item's {key!r} must be a list of parts with a 'text'.")
        return "\n".join(part["text"] for part in parts)

    content, summary, hidden = text_in("content"), text_in("summary"), item.get("encrypted_content")
    if not content and hidden and (str(hidden).startswith(_SEAL) or not summary):
        return _unsealed(hidden)
    return content or summary


def _bad_item(item: Any, fields: Json) -> VLLMValidationError:
    if fields.get("type") == "item_reference" or fields.keys() == {"id"}:
        return _bad_input(f"An item reference is not supported. {_RESEND}")
    return _bad_input(
        "An item is a message with a 'role' and a 'content', a reasoning, a function_call with a "
        "'call_id' and a 'name', or a function_call_output with a 'call_id' and an 'output'. This "
        f"one, of the type {shown(fields.get('type'), 80)}, is not: {shown(item)}."
    )


def _bad_input(message: str) -> VLLMValidationError:
    return VLLMValidationError(message, parameter="input")
