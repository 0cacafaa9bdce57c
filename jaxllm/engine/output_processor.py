"""Gives a step's tokens to their samples, and the outputs to their callers."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxllm.engine.requests.generation import GenerationRequest
from jaxllm.engine.requests.sequence import GenerationSequence, Snapshot
from jaxllm.runner.model_runner import ModelRunnerOutput
from jaxllm.scheduler.scheduler import Scheduler

Draw = tuple[GenerationSequence, int, int]  # With its token, and its row of `ModelRunnerOutput`.


class Handed(NamedTuple):
    given: list[GenerationSequence]
    refused: set[GenerationSequence]  # They draw again.
    ended: list[GenerationRequest]


def hand_out(
    sequences: list[GenerationSequence | None], drawn: ModelRunnerOutput, scheduler: Scheduler[Any]
) -> Handed:
    """An exception takes back the tokens of undelivered outputs. They are drawn again, alike."""
    quiet, live = [], []
    tokens = np.asarray(drawn.tokens).tolist()
    for row, (seq, token) in enumerate(zip(sequences, tokens, strict=False)):
        if seq is None or seq.removed:  # It may have ended while its token was made.
            continue
        plain = token >= 0 and token not in seq.request.stop_ids
        if plain and len(seq.output) < seq.quiet_tokens:
            seq.output.append(token)  # Nothing else changes, so it is never taken back.
            quiet.append(seq)
        else:
            live.append((seq, token, row))
    if drawn.report or drawn.states:
        drawn = jax.device_get(drawn)
    marks: dict[GenerationRequest, dict[GenerationSequence, Snapshot]] = {}
    for seq, _, _ in live:
        marks.setdefault(seq.request, {})[seq] = seq.mark()
    try:
        refused = {seq for seq, token, _ in live if not seq.admits(token)}
        for seq in refused:
            scheduler.redraw(seq)
        live = [draw for draw in live if draw[0] not in refused]
        advanced = _advance(live, drawn, scheduler)
        for request, its_samples in advanced.items():
            request.deliver(request.outputs(its_samples), last=not request.unfinished)
            del marks[request]
    except BaseException:
        for request, its_marks in marks.items():
            request.rewind(its_marks)
        raise
    ended = [request for request in advanced if request.done]
    return Handed(quiet + [seq for seq, _, _ in live], refused, ended)


def _advance(
    live: list[Draw], drawn: ModelRunnerOutput, scheduler: Scheduler[Any]
) -> dict[GenerationRequest, list[GenerationSequence]]:
    """Appends the tokens. Returns the samples that have something to show."""
    advanced: dict[GenerationRequest, list[GenerationSequence]] = {}
    for seq, token, row in live:
        if seq.append(token, drawn, row):
            advanced.setdefault(seq.request, []).append(seq)
            if seq.finish_reason:
                scheduler.remove(seq)
    return advanced
