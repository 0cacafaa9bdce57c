"""Updates device matrices sparsely, and keeps sequences' tokens and penalty counts in them."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxllm.sampling.edits import IN_OUTPUT, IN_PROMPT
from jaxllm.scheduler.sequence import Ints, Sequence
from pallas_kernels.compiling import jit

_ENTRIES_A_CALL, _CALLS_AHEAD = 16384, 8
UPLOAD_BYTES = 3 * 12 * _ENTRIES_A_CALL * _CALLS_AHEAD  # For biases and both sequence tables.

Entries = tuple[NDArray[Any], NDArray[Any]]  # One row's columns [n] and addends [n].


def add_entries(matrix: jax.Array, entries: dict[int, Entries]) -> jax.Array:
    """Returns `matrix`, which is donated, plus the entries. The keys of `entries` are rows."""
    columns, values = zip(*entries.values(), strict=True)
    rows = np.repeat(list(entries), list(map(len, columns)))
    padding = -len(rows) % _ENTRIES_A_CALL
    places = np.array([rows, np.concatenate(columns)], np.int32)
    places = np.pad(places, ((0, 0), (0, padding)), constant_values=len(matrix))
    addends = np.pad(np.concatenate(values).astype(matrix.dtype), (0, padding))
    for start in range(0, len(addends), _ENTRIES_A_CALL):
        if start and not start % (_ENTRIES_A_CALL * _CALLS_AHEAD):
            matrix.block_until_ready()
        part = slice(start, start + _ENTRIES_A_CALL)
        matrix = _add(matrix, places[:, part], addends[part])
    return matrix


@functools.partial(jit, donate_argnums=0)
def _add(matrix: jax.Array, places: jax.Array, values: jax.Array) -> jax.Array:
    return matrix.at[places[0], places[1]].add(values, mode="drop")


@functools.partial(jit, donate_argnums=0)
def _clear(matrix: jax.Array, row: jax.Array) -> jax.Array:
    return matrix.at[row].set(0, mode="promise_in_bounds")


class SequenceTable:
    """Keeps a row of integers on the device for each running sequence that needs one.

    The matrix is allocated on first use. It is told only of tokens that the host has accepted, so
    refused tokens and preemption need no care.
    """

    def __init__(
        self,
        shape: tuple[int, int],
        entries: Callable[[Sequence, int], Entries],
        where: jax.sharding.Sharding,
    ) -> None:
        """Takes `entries(seq, start)`, which returns what the tokens from `start` on add."""
        self._shape, self._entries, self._where = shape, entries, where
        self._matrix: jax.Array | None = None
        self._holds: dict[int, tuple[object, int]] = {}  # Each row's owner and token count.

    def updated(self, seqs: Iterable[Sequence]) -> jax.Array:
        """Brings these sequences' rows up to date, and returns the whole matrix."""
        matrix = self._matrix
        if matrix is None:
            matrix = jnp.zeros(self._shape, jnp.int32, device=self._where)
        entries = {}
        for seq in dict.fromkeys(seqs):
            assert seq.row is not None
            owner, length = self._holds.get(seq.row, (None, 0))
            if owner != (seq.queue_order, seq.rewinds):
                matrix, length = _clear(matrix, np.int32(seq.row)), 0
            entries[seq.row] = self._entries(seq, length)
            self._holds[seq.row] = (seq.queue_order, seq.rewinds), len(seq)
        self._matrix = add_entries(matrix, entries)
        return self._matrix


def penalty_counts(seq: Sequence, start: int) -> Entries:
    """Returns token ids from `start` on, and their increments to the penalty counts."""
    tokens = seq.prompt[seq.embeds.is_token] if seq.embeds else seq.prompt
    prompt: Ints = tokens[:0] if start else np.unique(tokens)
    output = seq.tokens(max(start, len(seq.prompt)), len(seq))
    weights = np.repeat([IN_PROMPT, IN_OUTPUT], [len(prompt), len(output)])
    return np.concatenate([prompt, output]), weights


def tokens_plus_one(seq: Sequence, start: int) -> Entries:
    """Returns positions from `start` on, and their token ids plus one, so that 0 means empty."""
    tokens = seq.tokens(start, len(seq)) + 1
    if seq.embeds and not start:
        tokens[: len(seq.prompt)] *= seq.embeds.is_token
    return np.arange(start, len(seq)), tokens
