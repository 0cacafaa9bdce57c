"""Reads prompts' hidden states: as they are, summed, or as the scores of the next tokens.

Rows go through the device a chunk at a time, so the logits of a whole prompt never exist.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jaxllm.models.base import ModelDims
from jaxllm.runner import step
from jaxllm.runner.programs import Programs
from jaxllm.sampling import logprobs
from jaxllm.scheduler.config import SchedulerConfig, bucket_for
from jaxllm.scheduler.output import PromptSpan
from jaxllm.scheduler.sequence import Ints

Floats = NDArray[np.float32]
PromptOutput = Floats | logprobs.Report  # Hidden states [rows, hidden], or scores, on the host.

_FEWEST_ROWS_A_CHUNK = 64


def chunk_rows(max_seqs: int) -> int:
    """The most rows of logits that a program makes."""
    return max(max_seqs, _FEWEST_ROWS_A_CHUNK)


def waiting_bytes(tokens: int, hidden: int) -> int:
    """How much of a step's readings may wait on the device: the final state of every token."""
    return 4 * tokens * hidden


@dataclasses.dataclass(frozen=True)
class HiddenStatesQuery:
    """Asks for the final hidden state of each position, or for their sum."""

    summed: bool = False
    layer: int | None = None  # The residual after so many layers instead. Not with `summed`.


@dataclasses.dataclass(frozen=True)
class LogprobsQuery:
    """Asks how each position rates its target, and the best `top` tokens."""

    targets: Ints  # [positions], from the sequence's first.
    top: int


class PromptOutputReader:
    def __init__(
        self, programs: Programs, buckets: tuple[int, ...], limits: SchedulerConfig, dims: ModelDims
    ) -> None:
        """The last of `buckets` is the size of a chunk."""
        self._programs, self._buckets, self._vocab = programs, buckets, dims.vocab
        self._max_seqs = limits.max_seqs
        self._room = waiting_bytes(limits.token_buckets[-1], dims.hidden)

    def read(
        self,
        weights: step.Weights,
        residuals: dict[int, jax.Array],
        prompt_spans: Sequence[PromptSpan[Any]],
    ) -> list[Callable[[], list[PromptOutput]]]:
        """Starts on a step's residuals. Each result waits for all that one reading asks."""
        groups: dict[Any, list[tuple[PromptSpan[Any], Any]]] = {}
        for span in prompt_spans:
            for query in span.seq.prompt_queries:
                key = (
                    logprobs.size_for(query.top, self._vocab)
                    if isinstance(query, LogprobsQuery)
                    else query
                )
                groups.setdefault(key, []).append((span, query))
        results, depth, waiting = {}, max(residuals), _Waiting(self._room)
        for key, members in groups.items():
            group, layer = [span for span, _ in members], getattr(key, "layer", None)
            counts = [len(span.positions) for span in group]
            made: Iterable[Any]
            if key == HiddenStatesQuery(summed=True):
                made, counts = [self._sums(weights, residuals[depth], group)], [1] * len(group)
            elif layer in (None, depth):
                take = functools.partial(self._programs.states, weights.norm, residuals[depth])
                made = map(take, self._indices(group))
            else:
                made = map(functools.partial(step.rows_at, residuals[layer]), self._indices(group))
            if isinstance(key, int):
                targets = [
                    query.targets[r.positions.start : r.positions.stop] for r, query in members
                ]
                made = self._reports(weights, made, np.concatenate(targets), key)
            chunks = waiting.started(made)
            joined = functools.cache(functools.partial(_joined, chunks))
            for (span, query), stop, count in zip(members, np.cumsum(counts), counts, strict=True):
                results[span.seq, id(query)] = joined, slice(stop - count, stop)
        return [
            functools.partial(_rows, [results[r.seq, id(query)] for query in r.seq.prompt_queries])
            for r in prompt_spans
        ]

    def _chunks(self, values: NDArray[Any]) -> list[Ints]:
        size = self._buckets[-1]
        return list(np.pad(values, (0, -len(values) % size)).astype(np.int32).reshape(-1, size))

    def _indices(self, group: list[PromptSpan[Any]]) -> list[Ints]:
        return self._chunks(np.concatenate([r.index + np.arange(len(r.positions)) for r in group]))

    def _sums(self, weights: step.Weights, x: jax.Array, group: list[PromptSpan[Any]]) -> Any:
        ranges = np.zeros((self._max_seqs, 2), np.int32)
        ranges[: len(group)] = [(r.index, r.index + len(r.positions)) for r in group]
        return self._programs.sums(weights.norm, x, ranges)

    def _reports(
        self, weights: step.Weights, states: Iterable[Any], targets: Ints, top: int
    ) -> Iterator[logprobs.Report]:
        size = self._buckets[-1]
        for number, (hidden, actual) in enumerate(zip(states, self._chunks(targets), strict=True)):
            count = min(len(targets) - number * size, size)
            rows = bucket_for(self._buckets, count)
            logits = self._programs.logits(rows, weights.head, hidden, np.array([count], np.int32))
            yield step.report(top, logits, actual[:rows], np.zeros((rows, 0), np.int32))
            del logits  # Before the next are made.


class _Waiting:
    """The chunks of one step that are still on the device. Beyond its room, the host waits."""

    def __init__(self, room: int) -> None:
        self._room = room
        self._places: collections.deque[tuple[list[Any], int, int]] = collections.deque()

    def started(self, made: Iterable[Any]) -> list[Any]:
        """Starts each chunk for the host. Entries of the result become their host copies."""
        chunks: list[Any] = []
        for chunk in made:
            for array in (arrays := jax.tree.leaves(chunk)):
                array.copy_to_host_async()
            size = sum(array.nbytes for array in arrays)
            self._room -= size
            while self._room < 0 and self._places:
                owner, index, freed = self._places.popleft()
                owner[index], self._room = jax.tree.map(np.array, owner[index]), self._room + freed
            self._places.append((chunks, len(chunks), size))
            chunks.append(chunk)
        return chunks


def _joined(chunks: list[Any]) -> Any:
    return jax.tree.map(lambda *parts: np.concatenate(parts), *chunks)


def _rows(parts: list[tuple[Callable[[], Any], slice]]) -> list[PromptOutput]:
    """Copies, so that a result keeps no other's memory alive."""
    return [jax.tree.map(lambda x, rows=rows: x[rows].copy(), joined()) for joined, rows in parts]
