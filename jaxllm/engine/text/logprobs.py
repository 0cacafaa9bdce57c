"""Turns the device's logprob reports into the dictionaries that users get."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from jaxllm.engine.text.detokenizer import TokenTexts
from jaxllm.logprobs import FlatLogprobs, Logprob, Position
from jaxllm.sampling.logprobs import Report


@dataclasses.dataclass(frozen=True, slots=True)
class LogprobsProcessor:
    """Builds one request's logprobs, in the form that the request asked for."""

    normalises: bool  # If false, the values are logits and not logprobs.
    texts: TokenTexts | None
    flat: bool

    def position(
        self, report: Report, row: int, top: int, named: int, before: Callable[[], Sequence[int]]
    ) -> Position:
        """Returns the logprobs of one position, by token id, from a row of the report.

        They cover the sampled or prompt token, the `named` ids that the request listed, and the
        `top` best tokens. `before` returns the tokens that precede the position.
        """
        peak = log_total = 0.0
        if self.normalises:
            peak, log_total = float(report.peak[row]), float(report.log_total[row])
        count = 1 + named
        ids = report.ids[row, :count].tolist() + report.top_ids[row, :top].tolist()
        logits = report.logits[row, :count].tolist() + report.top_logits[row, :top].tolist()
        ranks = [*report.ranks[row, :count].tolist(), *range(1, top + 1)]
        texts = self.texts
        return {
            token: Logprob(
                logit - peak - log_total, rank, texts.of(token, before) if texts else None
            )
            for token, logit, rank in zip(ids, logits, ranks, strict=True)
        }

    def container(self, positions: list[Any]) -> Sequence[Any]:
        return FlatLogprobs(positions) if self.flat else positions
