"""Computes prompt outputs: a prompt's hidden states, their sum, or its tokens' logprobs.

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
from jaxllm.runner.step import functions
from jaxllm.runner.step.programs import Programs
from jaxllm.sampling import logprobs
from jaxllm.scheduler.config import SchedulerConfig, bucket_for
from jaxllm.scheduler.output import PromptSpan
from jaxllm.scheduler.sequence import Ints

Floats = NDArray[np.float32]
PromptOutput = Floats | logprobs.Report  # Hidden states [rows, hidden], or logprobs, on the host.

_FEWEST_ROWS_A_CHUNK = 64


def chunk_rows(max_seqs: int) -> int:
    """Returns the most rows of logits that one program computes."""
    return max(max_seqs, _FEWEST_ROWS_A_CHUNK)


def waiting_bytes(tokens: int, hidden: int) -> int:
    """Returns how many bytes of a step's prompt outputs may wait on the device for the host.

    That is enough for the final hidden state of every token, in float32.
    """
    return 4 * tokens * hidden


@dataclasses.dataclass(frozen=True)
class HiddenStatesQuery:
    """Requests the final hidden state of each position, or their sum."""

    summed: bool = False
    # If set, it selects the residual after this many layers. It cannot be used with `summed`.
    layer: int | None = None


@dataclasses.dataclass(frozen=True)
class LogprobsQuery:
    """Requests each position's logprob of its target token, and its best `top` tokens."""

    targets: Ints  # [positions], counted from the start of the sequence.
    top: int


class PromptOutputReader:
    """Answers the prompt queries of a step's sequences from the step's residuals."""

    def __init__(
        self, programs: Programs, buckets: tuple[int, ...], limits: SchedulerConfig, dims: ModelDims
    ) -> None:
        """Takes the row counts that logits are padded to. The last bucket is a chunk's size."""
        self._programs, self._buckets, self._vocab = programs, buckets, dims.vocab
        self._max_seqs = limits.max_seqs
        self._room = waiting_bytes(limits.token_buckets[-1], dims.hidden)

    def read(
        self,
        weights: functions.Weights,
        residuals: dict[int, jax.Array],
        prompt_spans: Sequence[PromptSpan[Any]],
    ) -> list[Callable[[], list[PromptOutput]]]:
        """Starts computing a step's prompt outputs, and returns a function for each prompt span.

        Each function waits for the device, and returns an output for each of its sequence's
        `prompt_queries`. `residuals` maps a number of layers to the residual stream after them.
        """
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
                made = map(
                    functools.partial(functions.rows_at, residuals[layer]), self._indices(group)
                )
            if isinstance(key, int):
                targets = [
                    query.targets[span.positions.start : span.positions.stop]
                    for span, query in members
                ]
                made = self._reports(weights, made, np.concatenate(targets), key)
            chunks = waiting.started(made)
            joined = functools.cache(functools.partial(_joined, chunks))
            for (span, query), stop, count in zip(members, np.cumsum(counts), counts, strict=True):
                results[span.seq, id(query)] = joined, slice(stop - count, stop)
        return [
            functools.partial(
                _rows, [results[span.seq, id(query)] for query in span.seq.prompt_queries]
            )
            for span in prompt_spans
        ]

    def logprobs_of_states(
        self, weights: functions.Weights, states: Floats, *, normed: bool
    ) -> Iterator[Floats]:
        """Runs the host's states [rows, hidden] through the head, and first through the norm."""
        size = self._buckets[-1]
        for start in range(0, len(states), size):
            count = len(chunk := states[start : start + size])
            hidden = np.pad(chunk, ((0, size - count), (0, 0)))
            if not normed:
                hidden = self._programs.states(
                    weights.norm, hidden, np.arange(size, dtype=np.int32)
                )
            rows, real = bucket_for(self._buckets, count), np.array([count], np.int32)
            logits = self._programs.logits(rows, weights.head, hidden, real)
            yield np.asarray(functions.log_softmax(logits))[:count]

    def _chunks(self, values: NDArray[Any]) -> list[Ints]:
        """Splits values into chunks of equal size, and pads the last with zeros."""
        size = self._buckets[-1]
        return list(np.pad(values, (0, -len(values) % size)).astype(np.int32).reshape(-1, size))

    def _indices(self, group: list[PromptSpan[Any]]) -> list[Ints]:
        """Returns the indices of these spans' tokens within the step, in chunks."""
        return self._chunks(
            np.concatenate([span.index + np.arange(len(span.positions)) for span in group])
        )

    def _sums(self, weights: functions.Weights, x: jax.Array, group: list[PromptSpan[Any]]) -> Any:
        """Returns the sum of each span's final hidden states, [max_seqs, hidden]."""
        ranges = np.zeros((self._max_seqs, 2), np.int32)
        ranges[: len(group)] = [(span.index, span.index + len(span.positions)) for span in group]
        return self._programs.sums(weights.norm, x, ranges)

    def _reports(
        self, weights: functions.Weights, states: Iterable[Any], targets: Ints, top: int
    ) -> Iterator[logprobs.Report]:
        """Yields a logprob report for each chunk of hidden states, one chunk at a time."""
        size = self._buckets[-1]
        for number, (hidden, actual) in enumerate(zip(states, self._chunks(targets), strict=True)):
            count = min(len(targets) - number * size, size)
            rows = bucket_for(self._buckets, count)
            logits = self._programs.logits(rows, weights.head, hidden, np.array([count], np.int32))
            yield functions.report(top, logits, actual[:rows], np.zeros((rows, 0), np.int32))
            del logits  # This frees them before the next chunk's are computed.


class _Waiting:
    """Limits the bytes of one step's chunks that are still on the device.

    When a new chunk exceeds the room, the host waits for the oldest ones and frees them.
    """

    def __init__(self, room: int) -> None:
        self._room = room
        self._places: collections.deque[tuple[list[Any], int, int]] = collections.deque()

    def started(self, made: Iterable[Any]) -> list[Any]:
        """Starts copying each chunk to the host, and returns the list of chunks.

        Entries of that list are replaced by their host copies as room is needed.
        """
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
    """Copies one span's rows out of the joined chunks, for each of its queries.

    A view would keep the memory of other requests' outputs alive.
    """
    return [jax.tree.map(lambda x, rows=rows: x[rows].copy(), joined()) for joined, rows in parts]
