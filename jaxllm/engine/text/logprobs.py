"""Keeps logprobs in arrays, and turns them into the dictionaries that users get."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxllm.engine.text.detokenizer import TokenTexts
from jaxllm.logprobs import FlatLogprobs, Logprob, Position
from jaxllm.sampling.logprobs import Report
from jaxllm.scheduler.sequence import Ints

# [positions, 3, entries]: the ids, the logprobs and the ranks. The entries are the sampled or
# prompt token, then the ids that the request listed, then the best tokens.
Table = NDArray[np.float64]
LOOK_BACK = 16  # How many earlier tokens can affect a token's text.


def table_of(report: Report, top: int, named: int, normalises: bool) -> Table:
    """Cuts a request's entries out of a report. Without `normalises`, the values are logits."""
    table, own = np.empty((len(report.ids), 3, 1 + named + top)), 1 + named
    with np.errstate(invalid="ignore"):  # Padding need not be finite.
        for n, column in enumerate((report.ids, report.logits, report.ranks)):
            table[:, n, :own] = column[:, :own]
        table[:, 0, own:], table[:, 1, own:] = report.top_ids[:, :top], report.top_logits[:, :top]
        table[:, 2, own:] = np.arange(1, top + 1)
        if normalises:
            table[:, 1] -= report.peak[:, None]
            table[:, 1] -= report.log_total[:, None]
    return table


class StepScores(dict[tuple[int, int, bool], list[bytes]]):
    """Holds each row of a step's report as bytes, by the last three arguments of `table_of`.

    A sequence keeps its own row. A view of the array would keep every other row alive too.
    """

    def __init__(self, report: Report) -> None:
        self._report = report

    @functools.cached_property
    def entropies(self) -> list[float]:
        return np.asarray(self._report.entropy).tolist()  # type: ignore[no-any-return]

    def __missing__(self, key: tuple[int, int, bool]) -> list[bytes]:
        table = table_of(Report(*map(np.asarray, self._report[:-1])), *key)
        self[key] = table.reshape(len(table), -1).view(f"V{table[0].nbytes}").ravel().tolist()
        return self[key]


@dataclasses.dataclass(frozen=True, slots=True)
class LogprobsProcessor:
    """Builds one request's logprobs, in the form that the request asked for."""

    normalises: bool  # If false, the values are logits and not logprobs.
    texts: TokenTexts | None
    flat: bool

    def positions(self, table: Table, before: Ints) -> list[Position]:
        """Returns each position's logprobs by token id. The tokens `before` precede the first."""
        ids, ranks = table[:, ::2].astype(np.int32).transpose(1, 0, 2).tolist()
        texts: Any = itertools.repeat(itertools.repeat(None))
        if self.texts:
            lead = before[-LOOK_BACK:].tolist()
            tokens = lead + [row[0] for row in ids]
            texts = (
                self.texts.of_each(row, functools.partial(_before, tokens, at))
                for at, row in enumerate(ids, len(lead))
            )
        rows = zip(ids, table[:, 1].tolist(), ranks, texts, strict=False)
        return [dict(zip(row, map(Logprob, *fields), strict=True)) for row, *fields in rows]

    def container(self, positions: list[Any]) -> Sequence[Any]:
        return FlatLogprobs(positions) if self.flat else positions

    def of_prompt(self, prompt: Ints, start: int, tables: list[Table]) -> Sequence[Position | None]:
        """Returns a prompt's logprobs, given the tables of its tokens from position `start` on."""
        scores = self.positions(np.concatenate(tables), prompt[:start]) if tables else []
        return self.container([None] * start + scores)


class Scores:
    """Holds the logprobs of one output, and makes a position's dictionary when it is first read."""

    __slots__ = "_positions", "_processor", "_prompt", "_totals", "key", "rows"

    def __init__(self, processor: LogprobsProcessor, prompt: Ints, top: int, named: int) -> None:
        self._processor, self._prompt = processor, prompt
        self.key = top, named, processor.normalises  # This finds its rows in `StepScores`.
        self.rows: list[bytes] = []
        self._positions: list[Position] = []
        self._totals = [0.0]  # The cumulative logprob of each length so far.

    def truncate(self, length: int) -> None:
        del self.rows[length:], self._positions[length:], self._totals[length + 1 :]

    def total(self, length: int) -> float:
        """Returns the cumulative logprob of the first tokens."""
        if (known := len(self._totals) - 1) < length:
            more = self._table(known, length)[:, 1, 0].tolist()
            self._totals[known:] = itertools.accumulate(more, initial=self._totals[known])
        return self._totals[length]

    def positions(self, start: int, stop: int) -> list[Position]:
        if (known := len(self._positions)) < stop:
            earlier = self._table(max(known - LOOK_BACK, 0), known)[:, 0, 0].astype(np.int32)
            before = np.concatenate([self._prompt[-LOOK_BACK:], earlier])
            self._positions += self._processor.positions(self._table(known, stop), before)
        return self._positions[start:stop]

    def container(self, start: int, stop: int) -> Sequence[Position]:
        return self._processor.container(self.positions(start, stop))

    def _table(self, start: int, stop: int) -> Table:
        return np.frombuffer(b"".join(self.rows[start:stop])).reshape(-1, 3, 1 + sum(self.key[:2]))


def _before(tokens: list[int], position: int) -> list[int]:
    return tokens[max(position - LOOK_BACK, 0) : position]
