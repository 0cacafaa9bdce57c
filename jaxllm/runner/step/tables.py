"""Updates device matrices sparsely, and keeps sequences' tokens and penalty counts in them."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxllm.sampling.edits import IN_OUTPUT, IN_PROMPT
from jaxllm.scheduler.sequence import Ints, Sequence
from pallas_kernels.compiling import jit

_FEW_ENTRIES, _ENTRIES_A_CALL, _CALLS_AHEAD = 512, 16384, 8
UPLOAD_BYTES = 3 * 12 * _ENTRIES_A_CALL * _CALLS_AHEAD  # For biases and both sequence tables.

Entries = tuple[NDArray[Any], NDArray[Any]]  # One row's columns [n] and addends [n].


def add_entries(matrix: jax.Array, entries: dict[int, Entries]) -> jax.Array:
    """Returns `matrix`, which is donated, plus the entries. The keys of `entries` are rows."""
    columns, values = zip(*entries.values(), strict=True)
    rows = np.repeat(list(entries), list(map(len, columns)))
    return _added(matrix, rows, np.concatenate(columns), np.concatenate(values))


def _added(matrix: jax.Array, rows: Any, columns: Any, values: Any) -> jax.Array:
    """Adds values [n] at rows [n] and columns [n], in calls of two sizes."""
    size = _FEW_ENTRIES if len(rows) <= _FEW_ENTRIES else _ENTRIES_A_CALL
    places = np.full((2, -(-len(rows) // size) * size), len(matrix), np.int32)
    addends = np.zeros(places.shape[1], matrix.dtype)
    places[0, : len(rows)], places[1, : len(rows)], addends[: len(rows)] = rows, columns, values
    for start in range(0, len(addends), size):
        if start and not start % (size * _CALLS_AHEAD):
            matrix.block_until_ready()
        matrix = _add(matrix, places[:, start : start + size], addends[start : start + size])
    return matrix


@functools.partial(jit, donate_argnums=0)
def _add(matrix: jax.Array, places: jax.Array, values: jax.Array) -> jax.Array:
    return matrix.at[places[0], places[1]].add(values, mode="drop")


@functools.partial(jit, donate_argnums=0)
def _clear(matrix: jax.Array, rows: jax.Array, count: jax.Array) -> jax.Array:
    """Zeroes the rows that the first `count` of rows [n] name."""
    return jax.lax.fori_loop(  # type: ignore[no-any-return]
        0, count, lambda n, matrix: matrix.at[rows[n]].set(0, mode="promise_in_bounds"), matrix
    )


class Layout(NamedTuple):
    """Says what a sequence adds to its row of a table."""

    of_prompt: Callable[[Sequence], Entries]
    of_output: Callable[[Ints, Ints], Entries]  # It takes tokens [n] and their positions [n].


@dataclasses.dataclass(slots=True)
class _Held:
    """Names a row's sequence by its `queue_order` and `rewinds`, and counts its output tokens."""

    owner: object = None
    rewinds: int = 0
    tokens: int = 0


class SequenceTable:
    """Keeps a row of integers on the device for each running sequence that needs one.

    The matrix is allocated on first use. It is told only of tokens that the host has accepted, so
    refused tokens and preemption need no care.
    """

    def __init__(
        self,
        shape: tuple[int, int],
        entries: Layout,
        where: jax.sharding.Sharding,
    ) -> None:
        """Takes `entries`, which says what a sequence's tokens add to its row."""
        self._shape, self._entries, self._where = shape, entries, where
        self._matrix: jax.Array | None = None
        self._held: dict[Any, _Held] = collections.defaultdict(_Held)  # By row.

    def updated(self, seqs: Iterable[Sequence]) -> jax.Array:
        """Brings these sequences' rows up to date, and returns the whole matrix."""
        matrix = self._matrix
        if matrix is None:
            matrix = jnp.zeros(self._shape, jnp.int32, device=self._where)
        prompts, rows, tokens, positions = (
            dict[Any, Entries](),
            list[Any](),
            list[int](),
            list[int](),
        )
        for seq in dict.fromkeys(seqs):
            held, output = self._held[row := seq.row], seq.output
            if held.owner != seq.queue_order or held.rewinds != seq.rewinds:
                held.owner, held.rewinds, held.tokens = seq.queue_order, seq.rewinds, 0
                prompts[row] = self._entries.of_prompt(seq)
            while (known := held.tokens) < len(output):
                rows.append(row)
                tokens.append(output[known])
                positions.append(len(seq.prompt) + known)
                held.tokens = known + 1
        if prompts:
            fresh = np.zeros(len(matrix), np.int32)
            fresh[: len(prompts)] = [*prompts]
            matrix = add_entries(_clear(matrix, fresh, np.int32(len(prompts))), prompts)
        new = np.array(tokens, np.int32), np.array(positions, np.int32)
        self._matrix = _added(matrix, rows, *self._entries.of_output(*new))
        return self._matrix


def _prompt_counts(seq: Sequence) -> Entries:
    tokens = np.unique(seq.prompt[seq.embeds.is_token] if seq.embeds else seq.prompt)
    return tokens, np.full(len(tokens), IN_PROMPT)


def _prompt_plus_one(seq: Sequence) -> Entries:
    tokens = seq.prompt + 1
    return np.arange(len(tokens)), tokens * seq.embeds.is_token if seq.embeds else tokens


# A column for each token id, with its count for the penalties.
PENALTY_COUNTS = Layout(_prompt_counts, lambda tokens, _: (tokens, np.full_like(tokens, IN_OUTPUT)))
# A column for each position, with its token id plus one, so that 0 means empty.
TOKENS_PLUS_ONE = Layout(_prompt_plus_one, lambda tokens, positions: (positions, tokens + 1))
