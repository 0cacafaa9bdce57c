"""Reads prompts' hidden states: as they are, summed, or as the scores of the next tokens.

Rows go through the device a chunk at a time, so the logits of a whole prompt never exist.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jaxllm.runner import step
from jaxllm.sampling import logprobs
from jaxllm.scheduler.plan import Reading, bucket_for
from jaxllm.scheduler.sequence import Ints

Floats = NDArray[np.float32]
Found = Floats | logprobs.Report  # Hidden states [rows, hidden], or scores, on the host.


@dataclasses.dataclass(frozen=True)
class States:
    """Asks for the final hidden state of each position, or for their sum."""

    summed: bool = False
    layer: int | None = None  # The residual after so many layers instead. Not with `summed`.


@dataclasses.dataclass(frozen=True)
class Scores:
    """Asks how each position rates its target, and the best `top` tokens."""

    targets: Ints  # [positions], from the sequence's first.
    top: int


class Reader:
    def __init__(
        self, programs: step.Programs, buckets: tuple[int, ...], vocab: int, max_seqs: int
    ) -> None:
        """The last of `buckets` is the size of a chunk."""
        self._programs, self._buckets, self._vocab = programs, buckets, vocab
        self._max_seqs = max_seqs

    def read(
        self,
        weights: step.Weights,
        residuals: dict[int, jax.Array],
        readings: Sequence[Reading[Any]],
    ) -> list[Callable[[], list[Found]]]:
        """Starts on a step's residuals. Each result waits for all that one reading asks."""
        groups: dict[Any, list[tuple[Reading[Any], Any]]] = {}
        for reading in readings:
            for ask in reading.seq.asks:
                key = logprobs.size_for(ask.top, self._vocab) if isinstance(ask, Scores) else ask
                groups.setdefault(key, []).append((reading, ask))
        results, depth = {}, max(residuals)
        for key, members in groups.items():
            group, layer = [reading for reading, _ in members], getattr(key, "layer", None)
            counts = [len(reading.positions) for reading in group]
            if key == States(summed=True):
                chunks, counts = [self._sums(weights, residuals[depth], group)], [1] * len(group)
            elif layer in (None, depth):
                take = functools.partial(self._programs.states, weights.norm, residuals[depth])
                chunks = list(map(take, self._indices(group)))
            else:
                chunks = [step.rows_at(residuals[layer], each) for each in self._indices(group)]
            if isinstance(key, int):
                targets = [ask.targets[r.positions.start : r.positions.stop] for r, ask in members]
                chunks = self._reports(weights, chunks, np.concatenate(targets), key)
            for array in jax.tree.leaves(chunks):
                array.copy_to_host_async()
            joined = functools.cache(functools.partial(_joined, chunks))
            for (reading, ask), stop, count in zip(members, np.cumsum(counts), counts, strict=True):
                results[reading.seq, id(ask)] = joined, slice(stop - count, stop)
        return [
            functools.partial(_rows, [results[r.seq, id(ask)] for ask in r.seq.asks])
            for r in readings
        ]

    def _chunks(self, values: NDArray[Any]) -> list[Ints]:
        size = self._buckets[-1]
        return list(np.pad(values, (0, -len(values) % size)).astype(np.int32).reshape(-1, size))

    def _indices(self, group: list[Reading[Any]]) -> list[Ints]:
        return self._chunks(np.concatenate([r.index + np.arange(len(r.positions)) for r in group]))

    def _sums(self, weights: step.Weights, x: jax.Array, group: list[Reading[Any]]) -> Any:
        ranges = np.zeros((self._max_seqs, 2), np.int32)
        ranges[: len(group)] = [(r.index, r.index + len(r.positions)) for r in group]
        return self._programs.sums(weights.norm, x, ranges)

    def _reports(
        self, weights: step.Weights, states: list[Any], targets: Ints, top: int
    ) -> list[Any]:
        reports, size = [], self._buckets[-1]
        for number, (hidden, actual) in enumerate(zip(states, self._chunks(targets), strict=True)):
            rows = bucket_for(self._buckets, min(len(targets) - number * size, size))
            logits = self._programs.logits(rows, weights.head, hidden)
            reports.append(step.report(top, logits, actual[:rows], np.zeros((rows, 0), np.int32)))
        return reports


def _joined(chunks: list[Any]) -> Any:
    return jax.tree.map(lambda *parts: np.concatenate(parts), *chunks)


def _rows(parts: list[tuple[Callable[[], Any], slice]]) -> list[Found]:
    """Copies, so that a result keeps no other's memory alive."""
    return [jax.tree.map(lambda x, rows=rows: x[rows].copy(), joined()) for joined, rows in parts]
