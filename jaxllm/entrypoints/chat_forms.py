"""Rewrites a conversation in the forms that chat templates differ in, with nothing left out."""

import hashlib
import json
from collections.abc import Callable
from typing import Any

from jaxllm.entrypoints.messages import Thought, Turn, openai_call

Repair = Callable[[list[Turn]], list[Turn]]

_SYSTEM_ROLES = "system", "developer"
_REASONING_KEYS = "reasoning_content", "thinking", "reasoning"
_ID_LENGTH = 9  # Mistral's templates refuse any other.


def as_message(turn: Turn, in_parts: frozenset[str]) -> Turn:
    """Returns a turn as a template takes it. The roles `in_parts` have a list as their content."""
    texts = turn["content"]
    if turn["role"] not in in_parts:
        return turn | {"content": "\n".join(texts)}
    kinds = ("thinking" if isinstance(text, Thought) else "text" for text in texts)
    parts = [{"type": kind, kind: str(text)} for kind, text in zip(kinds, texts, strict=True)]
    return turn | {"content": parts}


def in_own_words(turn: Turn, source: str) -> Turn:
    """Gives a turn the role and the key of reasoning that a template's source names."""
    if turn["role"] == "developer" and "developer" not in source:
        turn = turn | {"role": "system"}
    if not (reasoning := next(filter(None, map(turn.get, _REASONING_KEYS)), None)):
        return turn
    rest = {key: value for key, value in turn.items() if key not in _REASONING_KEYS}
    if "reasoning_content" in source:
        return rest | {"reasoning_content": reasoning}
    if ".thinking" in source:
        if not turn.get("tool_calls"):
            return rest | {"thinking": reasoning}
        # gpt-oss's template takes thinking or text beside a call, and writes either as thinking.
        return rest | {
            "thinking": "\n\n".join(filter(None, [reasoning, *turn["content"]])),
            "content": [""],
        }
    if "'thinking'" in source:
        return rest | {"content": [Thought(reasoning), *turn["content"]]}
    return turn


def repairs_for(turns: list[Turn]) -> list[Repair]:
    """Lists the rewritings that would change this conversation, in the order that they apply."""
    calling = [turn for turn in turns if "tool_calls" in turn]
    later_roles = {turn["role"] for turn in turns[1:]}
    applies = {
        _one_system_message: turns[0]["role"] == "developer" or later_roles & {*_SYSTEM_ROLES},
        _text_before_calls: any(any(turn["content"]) for turn in calling),
        _one_call_a_message: any(turn["tool_calls"][1:] for turn in calling),
        _short_ids: any(map(has_long_id, turns)),
        _arguments_as_text: calling,
        _calls_as_text: calling,
    }
    return [repair for repair, does in applies.items() if does]


def has_long_id(turn: Turn) -> bool:
    ids = turn.get("tool_call_id"), *(call.get("id") for call in turn.get("tool_calls", ()))
    return any(isinstance(each, str) and len(each) != _ID_LENGTH for each in ids)


def _one_system_message(turns: list[Turn]) -> list[Turn]:
    texts = [text for turn in turns if turn["role"] in _SYSTEM_ROLES for text in turn["content"]]
    whole = texts if any(isinstance(text, Thought) for text in texts) else ["\n\n".join(texts)]
    return [
        {"role": "system", "content": whole},
        *(t for t in turns if t["role"] not in _SYSTEM_ROLES),
    ]


def _text_before_calls(turns: list[Turn]) -> list[Turn]:
    found = []
    for turn in turns:
        if "tool_calls" in turn and any(turn["content"]):
            found.append({key: value for key, value in turn.items() if key != "tool_calls"})
            turn = {"role": turn["role"], "content": [""], "tool_calls": turn["tool_calls"]}
        found.append(turn)
    return found


def _one_call_a_message(turns: list[Turn]) -> list[Turn]:
    """Gives each call a message, and puts its result straight after that."""
    groups: list[tuple[Turn, list[Turn]]] = []  # Each turn, with the results that follow it.
    for turn in turns:
        if turn["role"] == "tool" and groups:
            groups[-1][1].append(turn)
        else:
            groups.append((turn, []))
    found = []
    for turn, results in groups:
        calls = turn.get("tool_calls", [])
        places = {call.get("id"): n for n, call in enumerate(calls) if call.get("id")}
        own: list[list[Turn]] = [[] for _ in calls or [turn]]
        for n, result in enumerate(results):  # A result without a known id goes by its order.
            own[places.get(result.get("tool_call_id"), min(n, len(own) - 1))].append(result)
        for n, its_results in enumerate(own):
            base = {"role": turn["role"], "content": [""]} if n else turn
            found += [base | {"tool_calls": [calls[n]]} if calls else turn, *its_results]
    return found


def _short_ids(turns: list[Turn]) -> list[Turn]:
    def shortened(fields: dict[str, Any], key: str) -> dict[str, Any]:
        if key not in fields:
            return fields
        return fields | {key: hashlib.blake2b(ascii(fields[key]).encode()).hexdigest()[:_ID_LENGTH]}

    return [_each_call(shortened(t, "tool_call_id"), lambda c: shortened(c, "id")) for t in turns]


def _arguments_as_text(turns: list[Turn]) -> list[Turn]:
    """Serves DeepSeek's templates, which take a call's arguments only so."""
    return [_each_call(turn, openai_call) for turn in turns]


def _calls_as_text(turns: list[Turn]) -> list[Turn]:
    """Writes calls as a model does whose template has no place for them."""
    found = []
    for turn in turns:
        if calls := turn.get("tool_calls"):
            texts = [json.dumps(call.get("function", call), ensure_ascii=False) for call in calls]
            rest = {key: value for key, value in turn.items() if key != "tool_calls"}
            turn = rest | {"content": [*filter(None, turn["content"]), *texts]}
        found.append(turn)
    return found


def _each_call(turn: Turn, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Turn:
    return (
        turn | {"tool_calls": [*map(change, turn["tool_calls"])]} if "tool_calls" in turn else turn
    )
