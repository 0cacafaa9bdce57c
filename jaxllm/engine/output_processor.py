"""Gives a step's tokens to their samples, and the outputs to their callers."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxllm.engine.requests.generation import Request
from jaxllm.engine.requests.sequence import Mark, Sample
from jaxllm.runner.model_runner import Drawn
from jaxllm.scheduler.scheduler import Scheduler

Draw = tuple[Sample, int, int]  # With its token, and its row of `Drawn`.


class Handed(NamedTuple):
    given: list[Sample]
    refused: set[Sample]  # They draw again.
    ended: list[Request]


def hand_out(samples: list[Sample | None], drawn: Drawn, scheduler: Scheduler[Any]) -> Handed:
    """An exception takes back the tokens of undelivered outputs. They are drawn again, alike."""
    quiet, live = [], []
    tokens = np.asarray(drawn.tokens).tolist()
    for row, (sample, token) in enumerate(zip(samples, tokens, strict=False)):
        if sample is None or sample.removed:  # It may have ended while its token was made.
            continue
        plain = token >= 0 and token not in sample.request.stop_ids
        if plain and len(sample.output) < sample.quiet_tokens:
            sample.output.append(token)  # Nothing else changes, so it is never taken back.
            quiet.append(sample)
        else:
            live.append((sample, token, row))
    if drawn.report or drawn.states:
        drawn = jax.device_get(drawn)
    marks: dict[Request, dict[Sample, Mark]] = {}
    for sample, _, _ in live:
        marks.setdefault(sample.request, {})[sample] = sample.mark()
    try:
        refused = {sample for sample, token, _ in live if not sample.admits(token)}
        for sample in refused:
            scheduler.redraw(sample)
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
    return Handed(quiet + [sample for sample, _, _ in live], refused, ended)


def _advance(
    live: list[Draw], drawn: Drawn, scheduler: Scheduler[Any]
) -> dict[Request, list[Sample]]:
    """Appends the tokens. Returns the samples that have something to show."""
    advanced: dict[Request, list[Sample]] = {}
    for sample, token, row in live:
        if sample.append(token, drawn, row):
            advanced.setdefault(sample.request, []).append(sample)
            if sample.finish_reason:
                scheduler.remove(sample)
    return advanced
