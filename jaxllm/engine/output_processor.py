"""Gives a step's tokens to their sequences, and delivers the outputs that follow from them.

Detokenizing and stop strings happen in `GenerationSequence.append`, in `requests/sequence.py`.
"""

import collections
from typing import Any

import jax
import numpy as np

from jaxllm.engine.metrics.statistics import Statistics
from jaxllm.engine.requests.base import OutputQueue, Request
from jaxllm.engine.requests.generation import GenerationRequest
from jaxllm.engine.requests.outcomes import Outcome
from jaxllm.engine.requests.sequence import GenerationSequence, Snapshot
from jaxllm.engine.text.logprobs import StepScores
from jaxllm.runner.model_runner import ModelRunnerOutput
from jaxllm.runner.step.prompt_outputs import PromptOutput, joined, rows_of
from jaxllm.scheduler.output import PromptSpan, SchedulerOutput, SequenceUpdates
from jaxllm.scheduler.prompt_records import PromptRecord
from jaxllm.scheduler.sequence import common_length

# A sequence, its new token, and its row of the model runner's output.
_Sampled = tuple[Any, int, int]


class OutputProcessor:
    """Holds each request from when it is added until its last output is delivered."""

    def __init__(self, statistics: Statistics) -> None:
        self.requests: dict[str, Request] = {}
        self.outcomes: collections.Counter[Outcome] = collections.Counter()  # Not yet warned of.
        self.generated_tokens = 0
        self._statistics = statistics
        self._unrecorded: dict[Request, None] = {}  # Ended, but not yet counted or traced.

    def add_requests(self, requests: list[Request], output_queue: OutputQueue) -> None:
        self._statistics.record_arrivals(requests)
        for request in requests:
            request.output_queue, self.requests[request.input.request_id] = output_queue, request
            output_queue.unfinished.add(request.input.request_id)

    def process(
        self, scheduled: SchedulerOutput[Any], output: ModelRunnerOutput
    ) -> SequenceUpdates[Any]:
        """Waits for a step's results and hands them out. Returns what the scheduler must learn."""
        updates: SequenceUpdates[Any] = SequenceUpdates([], set(), set())
        for span, wait in zip(scheduled.prompt_spans, output.prompt_outputs, strict=True):
            self._process_prompt_span(span, wait(), updates)
        if output.tokens is not None:
            self._process_tokens(scheduled, output, updates)
        self._record_ends()
        return updates

    def abort(self, request_ids: set[str], *, report: bool) -> SequenceUpdates[Any]:
        """Ends those of the requests that are here. With `report`, each gives a last output."""
        updates: SequenceUpdates[Any] = SequenceUpdates([], set())
        for request_id in request_ids & self.requests.keys():
            request = self.requests[request_id]
            outputs = request.abort() if report else []
            for seq in request.sequences:
                seq.finish_reason = seq.finish_reason or "abort"
            self._deliver(request, outputs, last=True)
            updates.finished.extend(request.sequences)
        self._record_ends()
        return updates

    def _record_ends(self) -> None:
        """Counts and traces the requests whose last output has been delivered."""
        for request in list(self._unrecorded):
            del self._unrecorded[request]
            for seq in request.sequences:
                seq.finish_reason = seq.finish_reason or "stop"  # A prompt-only one has none yet.
            aborted = any(seq.finish_reason == "abort" for seq in request.sequences)
            if isinstance(request, GenerationRequest) and not aborted:
                self.outcomes.update(seq.outcome for seq in request.sequences if seq.outcome)
            self._statistics.record_end(request, aborted=aborted)
            request.sequences.clear()  # This breaks a cycle, so that its memory goes at once.

    def _process_prompt_span(
        self, span: PromptSpan[Any], results: list[PromptOutput], updates: SequenceUpdates[Any]
    ) -> None:
        """Gives a request outputs for its prompt. A sequence that samples none ends on the last."""
        seq, request, positions = span.seq, span.seq.request, span.positions
        if span.served:
            positions = range(span.served[0].start, positions.stop)
            results = list(map(joined, zip(*_recorded(*span.served), results, strict=True)))
        if span.record:  # Others may count on it, even if this sequence has been aborted.
            size = sum(array.nbytes for array in jax.tree.leaves(results))
            span.record.add(positions, results, size)
        if seq.finish_reason or seq.leader is not span.leader:
            return
        if (final := request.add_prompt_outputs(seq, positions, results)) is not None:
            self._deliver(request, [final], last=True)
            self.outcomes.update([Outcome.NOT_FINITE] if final.error else [])
            updates.finished.append(seq)
        elif seq.limit == len(seq.prompt) and positions.stop == seq.wanted_positions.stop:
            seq.finish_reason = "stop"
            updates.finished.append(seq)
        else:
            seq.advance_prompt_outputs(positions)

    def _process_tokens(
        self,
        scheduled: SchedulerOutput[Any],
        output: ModelRunnerOutput,
        updates: SequenceUpdates[Any],
    ) -> None:
        appended, rest, scores = [], [], StepScores(output.logprobs)  # type: ignore[arg-type]
        tokens = np.asarray(output.tokens).tolist()
        sequences = _verified(scheduled, tokens) if scheduled.drafts else scheduled.sampled
        lengths = [len(span.seq.output) for span in scheduled.drafts]
        for row, (seq, token) in enumerate(zip(sequences, tokens, strict=False)):
            if seq is None or seq.finish_reason:  # It may have ended while its token was made.
                continue
            if seq.twins and not seq.error:
                rest += [(twin, token, row) for twin in seq.twins if not twin.finish_reason]
            ordinary = token >= 0 and token not in seq.options.stop_ids
            if ordinary and (length := len(seq.output)) < seq.fast_path_tokens:
                if seq.scores:
                    seq.scores.rows[length:] = [scores[seq.scores.key][row]]
                seq.output.append(token)  # This fast path has no text or output to roll back.
                appended.append(seq)
            else:
                rest.append((seq, token, row))
        if rest:
            appended += self._append_and_deliver(rest, output, scores, updates)
        for span, length in zip(scheduled.drafts, lengths, strict=True):
            accepted = common_length(span.tokens, span.seq.output[length:])
            self._statistics.record_draft(len(span.tokens), accepted)
        self.generated_tokens += len(appended)
        self._statistics.record_tokens(appended)

    def _append_and_deliver(
        self,
        sampled: list[_Sampled],
        output: ModelRunnerOutput,
        scores: StepScores,
        updates: SequenceUpdates[Any],
    ) -> list[GenerationSequence]:
        """Appends tokens that may need text, logprobs or a stop, and delivers what is due.

        Tokens that a constraint leaves no choice about follow at once. It returns the sequence of
        each token that it took. An exception takes back the tokens whose outputs were not
        delivered. Sampling is a function of the position, so they come again.
        """
        if output.hidden_states or output.candidates is not None:
            names = "hidden_states", "candidates"
            output = output._replace(**jax.device_get({n: getattr(output, n) for n in names}))
        undelivered: dict[GenerationRequest, dict[GenerationSequence, Snapshot]] = {}
        for seq, _, _ in sampled:
            undelivered.setdefault(seq.request, {})[seq] = seq.snapshot()
        appended: list[GenerationSequence] = []
        changed: dict[GenerationRequest, dict[GenerationSequence, None]] = {}

        def take(seq: Any, token: int, row: int) -> None:
            if not seq.accepts(token):
                updates.rejected.add(seq)
                return
            appended.append(seq)
            if seq.append(token, output, scores, row):
                changed.setdefault(seq.request, {})[seq] = None
                if seq.finish_reason:
                    updates.finished.append(seq)

        try:
            for seq, token, row in sampled:
                if not (seq.finish_reason or seq in updates.rejected):  # Or its draft ends here.
                    take(seq, token, row)
            for seq in dict.fromkeys(seq for seq in appended if seq.guide):
                while not (seq.finish_reason or seq in updates.rejected):
                    if (decided := seq.decided_token()) is None:
                        break
                    updates.advanced.add(seq)  # type: ignore[attr-defined]
                    take(seq, decided, 0)
            for request, sequences in changed.items():
                self._deliver(request, request.outputs([*sequences]), last=request.finished)
                del undelivered[request]
        except BaseException:
            for request, snapshots in undelivered.items():
                if request not in self._unrecorded:
                    request.restore(snapshots)
            raise
        return appended

    def _deliver(self, request: Request, outputs: list[Any], *, last: bool) -> None:
        """Queues outputs. No Ctrl-C can come between the last one and the request's removal."""
        request.output_queue.outputs += outputs
        if last:
            del self.requests[request.input.request_id]
            self._unrecorded[request] = None
            request.output_queue.unfinished.discard(request.input.request_id)


def _recorded(positions: range, record: PromptRecord) -> list[list[PromptOutput]]:
    """Returns a record's outputs for these positions: for each chunk, one for each query."""
    return [
        [
            rows_of(each, slice(max(positions.start - its.start, 0), positions.stop - its.start))
            for each in results
        ]
        for its, results in record.chunks
        if its.start < positions.stop and positions.start < its.stop
    ]


def _verified(scheduled: SchedulerOutput[Any], tokens: list[int]) -> list[Any]:
    """Returns `scheduled.sampled` with None for each draw that follows a wrong draft token."""
    sequences = scheduled.sampled[:]
    for span in scheduled.drafts:
        row = span.index + 1 + common_length(span.tokens, tokens[span.index :])
        while row < len(sequences) and sequences[row] is span.seq:
            sequences[row], row = None, row + 1
    return sequences
