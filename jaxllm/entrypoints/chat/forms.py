"""Rewrites a conversation in the forms that chat templates differ in, with nothing left out."""

import functools
import hashlib
import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxllm.entrypoints.chat.messages import PicturePart, Thought, Turn, openai_call

Repair = Callable[[list[Turn]], list[Turn]]

SYSTEM_ROLES = "system", "developer"
HARMONY = "<|channel|>analysis"  # Only a template of gpt-oss's kind has this.
_REASONING_KEYS = "reasoning_content", "thinking", "reasoning"
_ID_LENGTH = 9  # Mistral's templates refuse any other.


class PictureMarks(NamedTuple):
    """Says how a model's prompts show where a picture goes."""

    placeholder: str
    in_a_text: str  # It holds the placeholder, and is for a template that takes no parts.
    keep_their_place: bool  # Otherwise such a template gets the pictures before the texts.


def as_message(turn: Turn, in_parts: frozenset[str], marks: Callable[[], PictureMarks]) -> Turn:
    """Returns a turn as a template takes it. The roles `in_parts` have a list as their content."""
    texts = turn["content"]
    if turn["role"] in in_parts:
        return turn | {"content": list(map(_as_part, texts))}
    if any(map(_is_picture, texts)):
        own = marks()
        texts = texts if own.keep_their_place else sorted(texts, key=_is_picture, reverse=True)
        texts = [own.in_a_text if _is_picture(text) else text for text in texts]
    return turn | {"content": "\n".join(texts)}


def _is_picture(text: str) -> bool:
    return isinstance(text, PicturePart)


def _as_part(text: str) -> dict[str, str]:
    kind = "thinking" if isinstance(text, Thought) else "text"
    return {"type": "image"} if _is_picture(text) else {"type": kind, kind: str(text)}


def quotes(source: str, word: str) -> bool:
    """Returns whether a template's source has a word as a string, and not merely in its prose."""
    return f"'{word}'" in source or f'"{word}"' in source


@functools.lru_cache(8)
def reads_thinking_parts(source: str) -> bool:
    return bool(re.search(r"""type['")\]]* *== *['"]thinking['"]""", source))


def in_own_words(turns: list[Turn], source: str) -> list[Turn]:
    """Gives turns the roles and the key of reasoning that a template's source names."""
    if not quotes(source, "developer"):
        turns = [t | {"role": "system"} if t["role"] == "developer" else t for t in turns]
    return [_with_reasoning(turn, source) for turn in _results_in_order(turns)]


def _with_reasoning(turn: Turn, source: str) -> Turn:
    if not (reasoning := next(filter(None, map(turn.get, _REASONING_KEYS)), None)):
        return turn
    rest = {key: value for key, value in turn.items() if key not in _REASONING_KEYS}
    if "reasoning_content" in source:
        return rest | {"reasoning_content": reasoning}
    if HARMONY in source and turn.get("tool_calls"):
        # gpt-oss's template takes thinking or text beside a call, and writes either as thinking.
        both = "\n\n".join(filter(None, [reasoning, *turn["content"]]))
        return rest | {"thinking": both, "content": [""]}
    if reads_thinking_parts(source):
        return rest | {"content": [Thought(reasoning), *turn["content"]]}
    return rest | {"thinking" if ".thinking" in source else "reasoning": reasoning}


def _with_results(turns: list[Turn]) -> list[tuple[Turn, list[Turn], dict[Any, int]]]:
    """Returns each turn with the results that follow it, and the places of its calls by id."""
    groups: list[tuple[Turn, list[Turn], dict[Any, int]]] = []
    for turn in turns:
        if turn["role"] == "tool" and groups:
            groups[-1][1].append(turn)
        else:
            calls = enumerate(turn.get("tool_calls", ()))
            groups.append((turn, [], {call["id"]: n for n, call in calls if call.get("id")}))
    return groups


def _results_in_order(turns: list[Turn]) -> list[Turn]:
    """Sorts results as their calls are. Most templates write no ids, so only the order tells."""
    found = []
    for turn, results, places in _with_results(turns):
        if all(result.get("tool_call_id") in places for result in results):
            results.sort(key=lambda result: places[result["tool_call_id"]])
        found += [turn, *results]
    return found


def repairs_for(turns: list[Turn]) -> list[Repair]:
    """Lists the rewritings that would change this conversation, in the order that they apply."""
    calling = [turn for turn in turns if "tool_calls" in turn]
    later_roles = {turn["role"] for turn in turns[1:]}
    applies = {
        _one_system_message: turns[0]["role"] == "developer" or later_roles & {*SYSTEM_ROLES},
        _without_empty_replies: any(map(_is_empty_reply, turns[:-1])),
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
    texts = [text for turn in turns if turn["role"] in SYSTEM_ROLES for text in turn["content"]]
    is_plain = not any(isinstance(text, Thought | PicturePart) for text in texts)
    whole = ["\n\n".join(texts)] if is_plain else texts
    return [
        {"role": "system", "content": whole},
        *(t for t in turns if t["role"] not in SYSTEM_ROLES),
    ]


def _is_empty_reply(turn: Turn) -> bool:
    return turn["role"] == "assistant" and not ("tool_calls" in turn or any(turn["content"]))


def _without_empty_replies(turns: list[Turn]) -> list[Turn]:
    """Serves Mistral's templates, which refuse a reply whose thinking took all its tokens."""
    return [turn for turn in turns[:-1] if not _is_empty_reply(turn)] + turns[-1:]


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
    found = []
    for turn, results, places in _with_results(turns):
        calls = turn.get("tool_calls", [])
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
            functions = (call.get("function", call) for call in calls)
            texts = [json.dumps({"name": f["name"], **f}, ensure_ascii=False) for f in functions]
            rest = {key: value for key, value in turn.items() if key != "tool_calls"}
            turn = rest | {"content": [*filter(None, turn["content"]), *texts]}
        found.append(turn)
    return found


def _each_call(turn: Turn, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Turn:
    return (
        turn | {"tool_calls": [*map(change, turn["tool_calls"])]} if "tool_calls" in turn else turn
    )
