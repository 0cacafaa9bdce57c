"""A request that generates: what its samples share, and its outputs."""

import bisect
import dataclasses
import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxllm.engine.requests.base import NOT_FINITE, PromptChunks, Request
from jaxllm.engine.requests.sequence import LOOK_BACK, GenerationSequence, Snapshot
from jaxllm.engine.text.logprobs import LogprobsProcessor
from jaxllm.logprobs import Position
from jaxllm.outputs import CompletionOutput, HiddenStates, RequestOutput
from jaxllm.runner.logits_edits import LogitsOptions
from jaxllm.sampling.logprobs import Report
from jaxllm.sampling_params import RequestOutputKind, SamplingParams
from jaxllm.structured.rules import Rules

_INDEX = operator.attrgetter("index")


@dataclasses.dataclass(eq=False, slots=True, kw_only=True)
class GenerationRequest(Request):
    """A prompt to continue, with its `n` samples."""

    prompt_token_ids: list[int]
    params: SamplingParams  # A checked copy.
    stop_ids: Mapping[int, int | None]  # To the `stop_reason` that each gives.
    stop_specials: Mapping[int, str]  # The skipped special tokens that its stop strings hold.
    tokenizer: Any  # None if no text is wanted.
    lists: object  # It holds them only so that later requests can share them.
    rules: Rules | None
    logits_options: LogitsOptions | None  # None if its draws need no edit and no report.
    logprobs_processor: LogprobsProcessor
    unfinished: int = 0
    failed: bool = False  # Whether any sample has ended in an error.
    prompt_logprobs: list[Position | None] | None = None
    prompt_states: HiddenStates | None = None
    pieces: PromptChunks = dataclasses.field(
        default_factory=PromptChunks
    )  # Of those, until they are whole.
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
        top, ids = self.sequences[0].prompt_queries[0].top, self.prompt_token_ids
        start = max(positions.start, self.params.prompt_logprob_start or 0)
        if self.sequences[0].error or not np.isfinite(report.peak).all():
            for seq in self.sequences:
                seq.error, seq.quiet_tokens = NOT_FINITE, 0
            return
        scores[start + 1 :] = [
            self.logprobs_processor.position(
                report, i - positions.start, top, 0, functools.partial(_before, ids, i + 1)
            )
            for i in range(start, min(positions.stop, len(ids) - 1))
        ]

    def cut_short(self) -> list[Any]:
        running = [seq for seq in self.sequences if not seq.finish_reason]
        for seq in running:
            seq.abort()
        self.unfinished = 0
        return self.outputs(running)

    def finish_reasons(self) -> list[str]:
        return [seq.finish_reason for seq in self.sequences]

    def settings(self) -> dict[str, Any]:
        params = self.params
        budget = self.sequences[0].limit - len(self.prompt_token_ids)
        sampling = {"temperature": float(params.temperature), "top_p": float(params.top_p)}
        return {"n": int(params.n), "max_tokens": int(params.max_tokens or budget), **sampling}

    def outputs(self, advanced: list[GenerationSequence]) -> list[RequestOutput]:
        """What to report after a step that gave these samples something to show."""
        if self.params.output_kind is RequestOutputKind.DELTA:
            done, advanced = not self.unfinished, sorted(advanced, key=lambda seq: seq.index)
            firsts = [not (seq.index or seq.shown_tokens) for seq in advanced]
            return [
                self._output([seq.delta()], done and seq is advanced[-1], first)
                for seq, first in zip(advanced, firsts, strict=True)
            ]
        if self.unfinished and self.params.output_kind is RequestOutputKind.FINAL_ONLY:
            return []
        if self._reported is None or not self.unfinished:
            begun = (seq for seq in self.sequences if seq.output or seq.finish_reason)
            self._reported = [seq.so_far() for seq in begun]
        else:
            for seq in advanced:
                at = bisect.bisect_left(self._reported, seq.index, key=_INDEX)
                known = at < len(self._reported) and self._reported[at].index == seq.index
                self._reported[at : at + known] = [seq.so_far()]
        return [self._output(self._reported[:], not self.unfinished)]

    def rewind(self, marks: Mapping[GenerationSequence, Snapshot]) -> None:
        for seq, mark in marks.items():
            seq.rewind(mark)
        self._reported = None
        self.unfinished = sum(not seq.finish_reason for seq in self.sequences)

    def _output(
        self, completions: list[CompletionOutput], finished: bool, with_prompt: bool = True
    ) -> RequestOutput:
        request_input, scores = self.input, None
        if self.prompt_logprobs is not None:
            if self._prompt_scores is None:
                self._prompt_scores = self.logprobs_processor.container(self.prompt_logprobs)
            scores = self._prompt_scores if with_prompt else self.logprobs_processor.container([])
        failed = (c for c in completions if c.finish_reason == "error") if self.failed else ()
        return RequestOutput(
            request_input.request_id,
            request_input.text,
            self.prompt_token_ids,
            scores,
            completions,
            finished,
            self.stats,
            request_input.lora_request,
            prompt_hidden_states=self.prompt_states if with_prompt else None,
            num_cached_tokens=self.sequences[0].cached_tokens or 0,
            error=next((str(completion.stop_reason) for completion in failed), None),
            prompt_index=request_input.index,
        )


def _before(tokens: list[int], position: int) -> list[int]:
    return tokens[max(position - LOOK_BACK, 0) : position]
