"""Defines the request that generates: it gathers its sequences into `RequestOutput`s."""

import bisect
import dataclasses
import functools
import math
import operator
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxllm.engine.requests.base import NOT_FINITE, PromptChunks, Request
from jaxllm.engine.requests.readings import PromptReadings
from jaxllm.engine.requests.sequence import GenerationOptions, GenerationSequence, Snapshot
from jaxllm.engine.text.logprobs import table_of
from jaxllm.logprobs import Position
from jaxllm.outputs import CompletionOutput, HiddenStates, RequestOutput, Unread
from jaxllm.sampling.logprobs import Report
from jaxllm.sampling_params import RequestOutputKind

_INDEX = operator.attrgetter("index")


@dataclasses.dataclass(eq=False, slots=True, kw_only=True)
class GenerationRequest(Request):
    """A prompt to continue, with a `GenerationSequence` for each of its `n` samples."""

    options: GenerationOptions
    prompt_token_ids: list[int]
    readings: PromptReadings | None = None
    prompt_hidden_states: HiddenStates | None = None
    prompt_attentions: dict[int, Any] | None = None
    _entropy_chunks: PromptChunks = dataclasses.field(default_factory=PromptChunks)
    _score_chunks: PromptChunks = dataclasses.field(default_factory=PromptChunks)
    _state_chunks: PromptChunks = dataclasses.field(default_factory=PromptChunks)
    _has_error: bool = False  # Whether any sequence has ended in an error.
    # Cumulative outputs repeat these: each begun sequence's latest output, and the prompt's scores.
    _latest: list[CompletionOutput] | None = None
    _prompt_scores: Sequence[Position | None] | None = None

    def add_prompt_outputs(self, seq: Any, positions: range, results: Any) -> RequestOutput | None:
        length, is_last = len(seq.prompt), positions.stop == seq.wanted_positions.stop
        if self.options.params.prompt_logprobs is not None:
            self._add_prompt_logprobs(positions, results[0])
        if readings := self.readings:
            own = results[-len(readings.sites) :]
            self._state_chunks.put(positions, readings.kept(positions, length, own))
            if is_last:
                found = readings.joined([*self._state_chunks.values()], length, self.input.images)
                self.prompt_hidden_states, self.prompt_attentions = found
        if not (is_last and seq.limit == length):
            return None
        read = *(self.prompt_hidden_states or {}).values(), *(self.prompt_attentions or {}).values()
        if not all(np.isfinite(each).all() for each in read):
            seq.error = NOT_FINITE
        self._has_error, reason = bool(seq.error), "error" if seq.error else "length"
        empty = CompletionOutput(0, "", [], None, None, reason, seq.error, self.input.lora_request)
        empty.routed_experts = seq.chosen_experts()
        return self._output([empty], True)

    def _add_prompt_logprobs(self, positions: range, report: Report) -> None:
        """Keeps a chunk's report, in which position i scores token i + 1."""
        first, self._prompt_scores = self.sequences[0], None
        if first.error or not np.isfinite(report.peak).all():
            for seq in self.sequences:
                seq.error, seq.fast_path_tokens = NOT_FINITE, 0
            return
        top, normalises = first.prompt_queries[0].top, self.options.logprobs_processor.normalises
        scored = range(self._unscored - 1, len(first.prompt) - 1)
        rows = slice(max(scored.start - positions.start, 0), scored.stop - positions.start)
        self._score_chunks.put(positions, table_of(report, top, 0, normalises)[rows])
        if report.entropy is not None:
            self._entropy_chunks.put(positions, report.entropy[rows].tolist())

    @property
    def _unscored(self) -> int:
        """Counts the prompt's first tokens that get no logprob."""
        return min((self.options.params.prompt_logprob_start or 0) + 1, len(self.input.ids))

    def _prompt_logprobs(self) -> Any:
        if self._prompt_scores is None:
            known = self.input.ids, self._unscored, [*self._score_chunks.values()]
            make = functools.partial(self.options.logprobs_processor.of_prompt, *known)
            if self.options.params.output_kind is RequestOutputKind.FINAL_ONLY:
                return Unread(make)
            self._prompt_scores = make()
        return self._prompt_scores

    def _prompt_entropy(self) -> list[float] | None:
        params = self.options.params
        if not params.entropy or params.prompt_logprobs is None:
            return None
        return sum(self._entropy_chunks.values(), [math.nan] * self._unscored)

    def twin_key(self) -> Hashable:
        params, [seq, *others] = self.options.params, self.sequences
        is_random = params.temperature and params.seed is None and params.max_tokens != 0
        if others or is_random or seq.is_beam or params.logits_processors:
            return None
        return seq.thinking, seq.sampling if params.temperature and params.max_tokens != 0 else None

    def can_follow(self, leader: Any) -> bool:
        own, its = self.options, leader.options
        if own is its:
            return True
        fields = (vars(each.params) | {"seed": None, "extra_args": None} for each in (own, its))
        return bool(operator.eq(*fields)) and own.rules == its.rules

    def abort(self) -> list[Any]:
        running = [seq for seq in self.sequences if seq.finish_reason in (None, "abort")]
        for seq in running:
            seq.abort()
        return self.outputs(running)

    def trace_parameters(self) -> dict[str, Any]:
        params = self.options.params
        budget = self.sequences[0].limit - len(self.prompt_token_ids)
        sampling = {"temperature": float(params.temperature), "top_p": float(params.top_p)}
        return {"n": int(params.n), "max_tokens": int(params.max_tokens or budget), **sampling}

    def outputs(self, changed: list[GenerationSequence]) -> list[RequestOutput]:
        """Returns the outputs that are due after a step gave these sequences something to show."""
        kind, finished = self.options.params.output_kind, self.finished
        self._has_error = self._has_error or any(seq.error for seq in changed)
        if kind is RequestOutputKind.DELTA:
            changed = sorted(changed, key=_INDEX)
            firsts = [not (seq.index or seq.num_sent_tokens) for seq in changed]
            return [
                self._output([seq.delta_output()], finished and seq is changed[-1], first)
                for seq, first in zip(changed, firsts, strict=True)
            ]
        if kind is RequestOutputKind.FINAL_ONLY and not finished:
            return []
        if self._latest is None or finished:
            begun = (seq for seq in self.sequences if seq.output or seq.finish_reason)
            self._latest = [seq.cumulative_output() for seq in begun]
        else:
            for seq in changed:
                at = bisect.bisect_left(self._latest, seq.index, key=_INDEX)
                known = at < len(self._latest) and self._latest[at].index == seq.index
                self._latest[at : at + known] = [seq.cumulative_output()]
        output = self._output(self._latest[:], finished)
        if finished and self.options.reply:
            self.options.reply.parse(self.options.params, output)
        return [output]

    def restore(self, snapshots: Mapping[GenerationSequence, Snapshot]) -> None:
        """Takes back a step whose outputs were never delivered."""
        for seq, snapshot in snapshots.items():
            seq.restore(snapshot)
        self._latest = None

    def _output(
        self, completions: list[CompletionOutput], finished: bool, with_prompt: bool = True
    ) -> RequestOutput:
        container, scores = self.options.logprobs_processor.container, None
        if self.options.params.prompt_logprobs is not None:
            scores = self._prompt_logprobs() if with_prompt else container([])
        failed = (c for c in completions if c.finish_reason == "error") if self._has_error else ()
        return RequestOutput(
            self.input.request_id,
            self.input.text,
            self.prompt_token_ids,
            scores,
            completions,
            finished,
            self.stats,
            self.input.lora_request,
            prompt_hidden_states=self.prompt_hidden_states if with_prompt else None,
            prompt_attentions=self.prompt_attentions if with_prompt else None,
            prompt_entropy=self._prompt_entropy() if with_prompt else None,
            _is_text=not (self.input.embeds or self.input.images),
            _is_delta=self.options.params.output_kind is RequestOutputKind.DELTA,
            num_cached_tokens=self.sequences[0].cached_tokens or 0,
            error=next((str(completion.stop_reason) for completion in failed), self.abort_reason),
            prompt_index=self.input.index,
        )
