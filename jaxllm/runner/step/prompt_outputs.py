"""Computes prompt outputs: a prompt's hidden states, their sum, or its tokens' logprobs.

Rows go through the device a chunk at a time, so the logits of a whole prompt never exist.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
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
from jaxllm.sites import Site

Floats = NDArray[np.float32]
PromptOutput = Floats | logprobs.Report  # Hidden states [rows, hidden], or logprobs, on the host.

_FEWEST_ROWS_A_CHUNK = 64
MOST_TARGETS = 128  # A sequence and its twins may ask about so many last tokens.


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
    site: Site | None = None  # If set, it selects those activations. They cannot be `summed`.

    @property
    def kind(self) -> Hashable:
        return self


@dataclasses.dataclass(frozen=True)
class LogprobsQuery:
    """Requests each position's logprob of its target token, and its best `top` tokens."""

    targets: Ints  # [positions], counted from the start of the sequence.
    top: int
    entropy: bool = False
    others: tuple[int, ...] = ()  # More targets for the last position, each with its own column.

    @property
    def kind(self) -> Hashable:
        return self.top, self.entropy, len(self.others)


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
        residuals: dict[Site, jax.Array],
        prompt_spans: Sequence[PromptSpan[Any]],
    ) -> list[Callable[[], list[PromptOutput]]]:
        """Starts computing a step's prompt outputs, and returns a function for each prompt span.

        Each function waits for the device, and returns an output for each of its sequence's
        `prompt_queries`. `residuals` holds the activations [tokens, width] at each captured site.
        """
        # For each kind of query, the askers of each run of tokens. Twins ask about the same run.
        groups: dict[Any, dict[int, list[tuple[PromptSpan[Any], Any]]]] = {}
        for span in prompt_spans:
            for query in span.seq.prompt_queries:
                key = (
                    (logprobs.size_for(query.top, self._vocab), query.entropy)
                    if isinstance(query, LogprobsQuery)
                    else query
                )
                groups.setdefault(key, {}).setdefault(span.index, []).append((span, query))
        results, final, waiting = {}, Site(len(weights.layers)), _Waiting(self._room)
        for key, runs in groups.items():
            group, site = [askers[0][0] for askers in runs.values()], getattr(key, "site", None)
            counts = [len(span.positions) for span in group]
            made: Iterable[Any]
            if key == HiddenStatesQuery(summed=True):
                made, counts = [self._sums(weights, residuals[final], group)], [1] * len(group)
            elif site is None or site == final:
                take = functools.partial(self._programs.states, weights.norm, residuals[final])
                made = map(take, self._indices(group))
            else:
                made = map(
                    functools.partial(functions.rows_at, residuals[site]), self._indices(group)
                )
            if isinstance(key, tuple):
                made = self._reports(weights, made, self._targets([*runs.values()]), *key)
            whole = functools.cache(functools.partial(joined, waiting.started(made)))
            for askers, stop, count in zip(runs.values(), np.cumsum(counts), counts, strict=True):
                for (span, query), columns in zip(askers, _columns(askers)[1], strict=True):
                    results[span.seq, id(query)] = whole, slice(stop - count, stop), columns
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
        size, rest = self._buckets[-1], values.shape[1:]
        padded = np.zeros((-(-len(values) // size) * size, *rest), np.int32)
        padded[: len(values)] = values
        return list(padded.reshape(-1, size, *rest))

    def _targets(self, runs: list[list[tuple[PromptSpan[Any], Any]]]) -> Ints:
        """Returns the tokens to score at each of these runs' positions: [positions, columns].

        The columns differ only at a run's last position, where twins and `others` have their own.
        """
        own = [
            query.targets[span.positions.start : span.positions.stop] for (span, query), *_ in runs
        ]
        lasts = [_columns(askers)[0] for askers in runs]
        others = max(map(len, lasts)) - 1
        width = 1 + (others and logprobs.size_for(others, MOST_TARGETS))
        targets = np.concatenate(own)[:, None].repeat(width, axis=1)
        for stop, each in zip(np.cumsum([*map(len, own)]), lasts, strict=True) if others else ():
            targets[stop - 1, : len(each)] = each
        return targets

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
        self,
        weights: functions.Weights,
        states: Iterable[Any],
        targets: Ints,
        top: int,
        entropy: bool,
    ) -> Iterator[logprobs.Report]:
        """Yields a logprob report for each chunk of hidden states, one chunk at a time."""
        size = self._buckets[-1]
        for number, (hidden, actual) in enumerate(zip(states, self._chunks(targets), strict=True)):
            count = min(len(targets) - number * size, size)
            rows = bucket_for(self._buckets, count)
            logits = self._programs.logits(rows, weights.head, hidden, np.array([count], np.int32))
            yield functions.report(
                top, logits, actual[:rows, 0], actual[:rows, 1:], entropy=entropy, ranked=False
            )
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


def _columns(askers: list[tuple[PromptSpan[Any], Any]]) -> tuple[list[int], list[slice]]:
    """Lists the targets at the last position of a run, and which of them each asker has."""
    starts: dict[tuple[int, ...], int] = {}
    targets: list[int] = []
    columns = []
    for span, query in askers:
        own: tuple[int, ...] = ()
        if isinstance(query, LogprobsQuery):
            target, is_end = (
                int(query.targets[span.positions[-1]]),
                span.positions.stop == len(query.targets),
            )
            own = target, *(query.others if is_end else [target] * len(query.others))
        if own not in starts:
            starts[own] = len(targets)
            targets += own
        columns.append(slice(starts[own], starts[own] + len(own)))
    return targets, columns


def joined(chunks: Sequence[Any]) -> Any:
    """Joins the rows of several `PromptOutput`s of one kind, on the host."""
    if len(chunks) == 1 and isinstance(getattr(chunks[0], "peak", None), np.ndarray):
        return chunks[0]
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *chunks)


def rows_of(output: PromptOutput, rows: slice, columns: slice = slice(None)) -> PromptOutput:
    """Copies rows, of a report with some of its columns. A view would keep all others alive."""
    if not isinstance(output, logprobs.Report):
        return output[rows].copy()
    own = (array[rows, columns].copy() for array in output[:3])
    return logprobs.Report(*own, *(array[rows].copy() for array in output[3:] if array is not None))


def _rows(parts: list[tuple[Callable[[], Any], slice, slice]]) -> list[PromptOutput]:
    """Returns one span's share of the joined chunks, for each of its queries."""
    return [rows_of(whole(), rows, columns) for whole, rows, columns in parts]
