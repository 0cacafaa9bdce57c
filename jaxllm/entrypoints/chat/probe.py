"""Finds what a chat template leaves out, by rendering a numbered marker in place of every text."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxllm.entrypoints.chat.messages import PicturePart, Turn
from jaxllm.errors import shown

TOOLS = "the tools, or some of them"
# A marker has only digits, so that no escaping and no change of case can alter it.
_MARKER = "7410{:08}963"
_MARKERS = re.compile(r"('type': 'text', 'text': ')?7410(\d{8})963")


class Piece(NamedTuple):
    """Describes one text of a conversation."""

    role: str
    description: str
    is_beside_calls: bool = False


class Probe:
    """Holds a copy of a conversation and its options, with a marker in place of each text."""

    def __init__(self, turns: list[Turn], options: Mapping[str, Any]) -> None:
        self._pieces: list[Piece] = []
        self.turns, self.options = list(map(self._turn, turns)), dict(options)
        empty = {"type": "object", "properties": {}, "required": []}
        if options["tools"]:
            names = (self._marker("", TOOLS) for _ in options["tools"])
            tools = ({"name": name, "description": "x", "parameters": empty} for name in names)
            self.options["tools"] = [{"type": "function", "function": t, **t} for t in tools]
        if documents := options.get("documents"):
            texts = (self._marker("", "the documents, or some of them") for _ in documents)
            self.options["documents"] = [{"title": "x", "text": text} for text in texts]

    def missing_from(self, prompt: str) -> list[Piece]:
        """Returns the texts that a rendered probe has lost.

        A text also counts as lost where the template printed its list of parts as Python would.
        So does one beside calls that comes after their results: Gemma 4's template takes that for
        the final answer, and ends the model's turn.
        """
        found, last_result = set(), -1
        for match in _MARKERS.finditer(prompt):
            if not match[1] and (number := int(match[2])) < len(self._pieces):
                piece = self._pieces[number]
                last_result = number if piece.role == "tool" else last_result
                if not (piece.is_beside_calls and number < last_result):
                    found.add(number)
        return [piece for number, piece in enumerate(self._pieces) if number not in found]

    def _marker(self, role: str, what: str, is_beside_calls: bool = False) -> str:
        self._pieces.append(Piece(role, what, is_beside_calls))
        return _MARKER.format(len(self._pieces) - 1)

    def _turn(self, turn: Turn) -> Turn:
        role, calls = turn["role"], turn.get("tool_calls")
        what = f"the text of a message with the role {shown(role, 40)}"
        piece = role, what + " and tool calls" * bool(calls), bool(calls)
        texts = [
            type(text)(self._marker(*piece))
            if text.strip() and type(text) is not PicturePart
            else text
            for text in turn["content"]
        ]
        calls = {"tool_calls": list(map(self._call, calls))} if calls else {}
        return turn | {"content": texts} | calls

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        function = call.get("function", call)
        marked = function | {"name": self._marker("", "tool calls")}
        if function.get("arguments"):
            marked["arguments"] = {"x": self._marker("", "the arguments of tool calls")}
        return call | {"function": marked} if "function" in call else marked
