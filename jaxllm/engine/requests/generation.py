"""A request that generates: what its samples share, and its outputs."""

import bisect
import dataclasses
import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxllm.engine.requests.base import NOT_FINITE, Job, Pieces
from jaxllm.engine.requests.sequence import LOOK_BACK, Mark, Sample
from jaxllm.engine.text.logprobs import Scorer
from jaxllm.logprobs import Position
from jaxllm.outputs import CompletionOutput, HiddenStates, RequestOutput
from jaxllm.runner.logits_edits import Treatment
from jaxllm.sampling.logprobs import Report
from jaxllm.sampling_params import RequestOutputKind, SamplingParams
from jaxllm.structured.rules import Rules

_INDEX = operator.attrgetter("index")


@dataclasses.dataclass(eq=False, slots=True, kw_only=True)
class Request(Job):
    """A prompt to continue, with its `n` samples."""

    prompt_token_ids: list[int]
    params: SamplingParams  # A checked copy.
    stop_ids: Mapping[int, int | None]  # To the `stop_reason` that each gives.
    stop_specials: Mapping[int, str]  # The skipped special tokens that its stop strings hold.
    tokenizer: Any  # None if no text is wanted.
    lists: object  # It holds them only so that later requests can share them.
    rules: Rules | None
    treatment: Treatment | None  # None if its draws need no edit and no report.
    scorer: Scorer
    unfinished: int = 0
    failed: bool = False  # Whether any sample has ended in an error.
    prompt_logprobs: list[Position | None] | None = None
    prompt_states: HiddenStates | None = None
    pieces: Pieces = dataclasses.field(default_factory=Pieces)  # Of those, until they are whole.
    # What cumulative outputs repeat: each begun sample's latest report, and the prompt's scores.
    _reported: list[CompletionOutput] | None = None
    _prompt_scores: Sequence[Position | None] | None = None

    def read(self, positions: range, found: Any) -> None:
        if self.prompt_logprobs is not None:
            self._prompt_scores = None
            self._score_prompt(positions, found.pop(0), self.prompt_logprobs)
        if layers := self.params.prompt_hidden_states:
            self.pieces.put(positions, found)
            if positions.stop == len(self.prompt_token_ids):
                columns = map(np.concatenate, zip(*self.pieces.values(), strict=True))
                self.prompt_states = dict(zip(layers, columns, strict=True))

    def _score_prompt(
        self, positions: range, report: Report, scores: list[Position | None]
    ) -> None:
        """Position i scores token i + 1."""
        top, ids = self.samples[0].asks[0].top, self.prompt_token_ids
        start = max(positions.start, self.params.prompt_logprob_start or 0)
        if self.samples[0].error or not np.isfinite(report.peak).all():
            for sample in self.samples:
                sample.error, sample.quiet_tokens = NOT_FINITE, 0
            return
        scores[start + 1 :] = [
            self.scorer.position(
                report, i - positions.start, top, 0, functools.partial(_before, ids, i + 1)
            )
            for i in range(start, min(positions.stop, len(ids) - 1))
        ]

    def cut_short(self) -> list[Any]:
        running = [sample for sample in self.samples if not sample.finish_reason]
        for sample in running:
            sample.abort()
        self.unfinished = 0
        return self.outputs(running)

    def finish_reasons(self) -> list[str]:
        return [sample.finish_reason for sample in self.samples]

    def settings(self) -> dict[str, Any]:
        params = self.params
        budget = self.samples[0].limit - len(self.prompt_token_ids)
        sampling = {"temperature": float(params.temperature), "top_p": float(params.top_p)}
        return {"n": int(params.n), "max_tokens": int(params.max_tokens or budget), **sampling}

    def outputs(self, advanced: list[Sample]) -> list[RequestOutput]:
        """What to report after a step that gave these samples something to show."""
        if self.params.output_kind is RequestOutputKind.DELTA:
            done, advanced = not self.unfinished, sorted(advanced, key=lambda sample: sample.index)
            firsts = [not (sample.index or sample.shown_tokens) for sample in advanced]
            return [
                self._output([sample.delta()], done and sample is advanced[-1], first)
                for sample, first in zip(advanced, firsts, strict=True)
            ]
        if self.unfinished and self.params.output_kind is RequestOutputKind.FINAL_ONLY:
            return []
        if self._reported is None or not self.unfinished:
            begun = (sample for sample in self.samples if sample.output or sample.finish_reason)
            self._reported = [sample.so_far() for sample in begun]
        else:
            for sample in advanced:
                at = bisect.bisect_left(self._reported, sample.index, key=_INDEX)
                known = at < len(self._reported) and self._reported[at].index == sample.index
                self._reported[at : at + known] = [sample.so_far()]
        return [self._output(self._reported[:], not self.unfinished)]

    def rewind(self, marks: Mapping[Sample, Mark]) -> None:
        for sample, mark in marks.items():
            sample.rewind(mark)
        self._reported = None
        self.unfinished = sum(not sample.finish_reason for sample in self.samples)

    def _output(
        self, completions: list[CompletionOutput], finished: bool, with_prompt: bool = True
    ) -> RequestOutput:
        ticket, scores = self.ticket, None
        if self.prompt_logprobs is not None:
            if self._prompt_scores is None:
                self._prompt_scores = self.scorer.container(self.prompt_logprobs)
            scores = self._prompt_scores if with_prompt else self.scorer.container([])
        failed = (c for c in completions if c.finish_reason == "error") if self.failed else ()
        return RequestOutput(
            ticket.request_id,
            ticket.text,
            self.prompt_token_ids,
            scores,
            completions,
            finished,
            self.stats,
            ticket.lora_request,
            prompt_hidden_states=self.prompt_states if with_prompt else None,
            num_cached_tokens=self.samples[0].cached_tokens or 0,
            error=next((str(completion.stop_reason) for completion in failed), None),
            prompt_index=ticket.index,
        )


def _before(tokens: list[int], position: int) -> list[int]:
    return tokens[max(position - LOOK_BACK, 0) : position]
