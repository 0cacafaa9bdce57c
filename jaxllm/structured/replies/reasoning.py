"""Finds where a model's thinking begins and ends, in tokens."""

import dataclasses
import enum
import functools
from collections.abc import Collection, Sequence
from typing import Any

from jaxllm.errors import VLLMValidationError, invalid
from jaxllm.structured.replies.reply_formats import THINK, THINKING_FORMATS, ThinkingFormat

Tokens = tuple[int, ...]

PARSERS = (*THINKING_FORMATS, "hf")  # With "hf", the tokenizer shows which format it has.
_TURNS = "<|start|>", "<｜Assistant｜>"  # noqa: RUF001
_LONGEST_TOKEN = 256  # In characters.
_LEAD = 4  # Thinking may begin after this many tokens, such as line breaks.


class Entry(enum.Enum):
    """Says how an output comes to think."""

    OPEN = enum.auto()  # It thinks from its first token.
    OPTIONAL = enum.auto()  # It thinks if it begins with the start marker.
    FORCED = enum.auto()  # It must begin with the start marker.


@dataclasses.dataclass(frozen=True, slots=True)
class Thinking:
    """Describes the thinking of one prompt's outputs."""

    entry: Entry
    start: Tokens
    end: Tokens  # The first is a marker. After it, the others are forced.
    budget: int | None = None
    answer_follows: int | None = None  # The token after which the answer begins, if one does.
    spelled_end: bytes = b""  # The end marker, if no one token is that.
    marker: str = ""  # The end marker's text.

    def answer_offset(self, output: list[int], text: str) -> int | None:
        """Returns where the answer begins in the output's text, or None if it has not begun.

        Ask after each token, until there is an offset.
        """
        if self.entry is Entry.OPTIONAL and self.start[0] not in output[:_LEAD]:
            return 0 if text.strip() or len(output) >= _LEAD else None
        if self.spelled_end:
            at = text.find(self.marker, -_LONGEST_TOKEN)
            return None if at < 0 else at + len(self.marker)
        opens = tuple(output[-len(self.start) :]) == self.start  # gpt-oss's headers all end alike.
        return len(text) if output[-1:] == [self.answer_follows] and not opens else None

    def due(self, output: list[int]) -> int | None:
        """Returns the token that must follow `output` because the budget is spent, if any."""
        if self.budget is None or len(output) < self.budget:
            return None
        limit = self.budget
        if self.start[0] in output[:_LEAD]:
            at = output.index(self.start[0])
            if tuple(output[at : at + len(self.start)]) != self.start:
                return None
            limit += at + len(self.start)
        elif self.entry is not Entry.OPEN:
            return None
        if not 0 <= len(output) - limit < len(self.end) or self.end[0] in output[:limit]:
            return None
        return self.end[len(output) - limit]


class Reasoning:
    """Knows how one engine's model thinks, by `reasoning_parser` or else by its tokenizer."""

    def __init__(
        self, parser: str, tokenizer: Any, eos_ids: Collection[int], constrained: bool
    ) -> None:
        """`constrained` is the setting `enable_in_reasoning`."""
        self._parser, self._eos, self._constrained = parser, eos_ids, constrained
        self._backend = tokenizer and tokenizer.backend_tokenizer
        named = THINKING_FORMATS.get(parser)
        formats = [named] if named else THINKING_FORMATS.values()
        # It is None if no token ends thinking, and then only a parser of text can find it.
        self.format = next(filter(self._is_known, formats), None) if tokenizer else None
        if named and tokenizer and not (self.format or constrained):
            lacking = named.end if self._backend.token_to_id(named.end) is None else "its markers"
            rule = f"be unset for a tokenizer without {lacking}"
            raise invalid("reasoning_parser", parser, rule)

    def _is_known(self, format: ThinkingFormat) -> bool:
        markers = format.end, *(["<|channel|>"] if format.bridge else [])  # Phi has `<|end|>` too.
        return None not in map(self._backend.token_to_id, markers)

    def check_budget(self, *, constrained: bool) -> None:
        if self.format is None:
            message = "thinking_token_budget needs a model with a token that ends its thinking, "
            message += "such as </think>, and its tokenizer. Leave it unset, or use max_tokens."
            raise VLLMValidationError(message, parameter="thinking_token_budget")
        if constrained and self._constrained:
            raise invalid("enable_in_reasoning", True, "be False to use thinking_token_budget")

    def thinking(
        self,
        prompt: Sequence[int],
        budget: int | None,
        *,
        constrained: bool,
        calls: bool,
        chat: bool,
    ) -> Thinking | None:
        """Returns the thinking that a constraint, a budget or stop strings must wait for, if any.

        `constrained` stands for `structured_outputs`, and `calls` for tool calls that are held.
        """
        if self._backend is None or (constrained and self._constrained and not calls):
            return None
        format = self.format or THINK
        tail = self._backend.decode(list(prompt[-_LEAD * 2 :]), False).rstrip()
        is_open = tail.endswith(tuple(filter(None, (format.start.strip(), format.bridge))))
        # Without a parser, a plain prompt's output is divided only if the prompt asks for thinking.
        divided = chat or self._parser or budget is not None or (constrained and is_open)
        if not (divided and (self.format or is_open)):
            return None
        # With this parser, a constraint waits for `</think>` even if nothing opens the thinking.
        assumed = constrained and not calls and self._parser == "qwen3"
        if (entry := self.entry(format, prompt, assumed=assumed, chat=chat)) is None:
            return None
        start = self._tokens(format.start)
        end = self._tokens(format.end + format.bridge + ("" if calls else format.answer))
        spelled = b"" if self.format else format.end.encode()
        follows = start[-1] if format.bridge else end[0]
        return Thinking(entry, start, end, budget, follows, spelled, format.end)

    def entry(
        self, format: ThinkingFormat, prompt: Sequence[int], *, chat: bool, assumed: bool = False
    ) -> Entry | None:
        """Says how a prompt's outputs come to think. None means that its last turn has done so."""
        edges = (n + 1 for n in reversed(range(len(prompt))) if prompt[n] in self._boundaries)
        turn = self._backend.decode(list(prompt[(edge := next(edges, 0)) :]), False)
        markers = format.start.strip(), format.answer or format.end
        if chat and edge <= 1 and not turn.rstrip().endswith(markers):
            turn = ""  # The template marks no turns, so any marker is in a user's text.
        opened, closed = map(turn.rfind, markers)
        if max(opened, closed) >= 0:
            return Entry.OPEN if opened > closed else None
        if assumed or self._parser == "deepseek_r1":
            return Entry.OPEN
        return Entry.FORCED if format.bridge else Entry.OPTIONAL

    @functools.cached_property
    def _boundaries(self) -> frozenset[int]:
        """The tokens before which no marker counts, as they end a turn or begin one."""
        own = "".join(dataclasses.astuple(self.format)) if self.format else ""
        added = self._backend.get_added_tokens_decoder().items()
        found = (n for n, t in added if t.content in _TURNS or (t.special and t.content not in own))
        return frozenset({*self._eos, *found})

    def _tokens(self, text: str) -> Tokens:
        if (token := self._backend.token_to_id(text)) is not None:
            return (token,)
        return tuple(self._backend.encode(text, add_special_tokens=False).ids)
