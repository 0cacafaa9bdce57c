"""The kernel of `MosaicCutoff`, in which a program searches one row of logits.

It deals the row out to 1,024 short lists in its registers, each of which keeps its largest values.
Together they hold about the best thousand tokens, which usually settles both filters with that one
read. If a filter keeps more, the program weighs the row against 15 pivots until few candidates are
left, and lists those. Nothing is atomic, so every run gives the same bits.

Logits are compared as keys, which are the integers of `mosaic.ordered`.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import mosaic
from pallas_kernels.common import Ref, Target, div_rem, maximum
from pallas_kernels.mosaic import ordered, plgpu, unordered

T = TypeVar("T")

# One load reads a line, of which each thread gets 16 bytes along the last axis. The threads lie
# along two axes, since Mosaic reduces over a whole warp at once in a way that a T4 lacks.
_HEIGHT, _WIDTH = 32, 16
_LINE = _HEIGHT, _WIDTH // 4, 4
_LAYOUT = plgpu.Layout.TILED(
    plgpu.Tiling((_LINE, (8, *_LINE[1:]))), warp_dims=(-6,), lane_dims=(-3, -2), vector_dim=-1
)
_LINES = 8  # The loads that are on their way while as many earlier lines are used.
_BLOCK = _LINES * _HEIGHT * _WIDTH
_GROUPS = 2  # Lines take turns among so many lines of lists.
_PARTS = 16  # The pivots cut the candidates' range into so many parts.
_REACH = 16.0  # The first pivots span at most so many nats. Any value is exact.
_LEAST, _MOST = -(2**31), 2**31 - 1


def cutoff(
    logits: jax.Array, settings: Sequence[jax.Array], depth: int, target: Target
) -> jax.Array:
    """Launches the kernel, which implements `MosaicCutoff`."""
    rows, vocab = logits.shape
    if logits.size + _BLOCK > _MOST:
        raise ValueError(f"{rows} rows of {vocab} logits are too many. Lower max_num_seqs.")
    # A row may start anywhere, but a wide load may not. So rows are read as parts of one array.
    # That needs a padded copy only if it is tiny, or if 16 does not divide its size.
    flat = jnp.pad(logits.reshape(-1), (0, max(-logits.size % _WIDTH, _BLOCK - logits.size)))
    raised: jax.Array = mosaic.kernel(target, reduction_bytes=512)(
        functools.partial(_kernel, vocab, depth),
        out_type=jax.ShapeDtypeStruct((rows,), jnp.float32),
        grid=(rows,),
        grid_names=("row",),
        kernel_name="cutoff",
    )(flat.reshape(-1, *_LINE[1:]), *settings)
    return raised


class _Search(NamedTuple):
    """Says that the answer is the largest key whose candidates, from it up, weigh `target`.

    The candidates are the keys from `low` to `high`. If they weigh less, it is the lowest of them.
    """

    low: jax.Array
    high: jax.Array
    target: jax.Array  # It is negative until the row has been weighed.
    reach: jax.Array  # The next pivots lie at most this far below `high`, in logits.


class _Lists(NamedTuple):
    """Holds the largest candidates of one read. It has every key above `edge`, up to `high`."""

    keys: list[jax.Array]  # Lines. Unused places have a key below the candidates'.
    edge: jax.Array
    high: jax.Array


@dataclasses.dataclass(frozen=True)
class _Row:
    """Reads the `vocab` logits from `start` on, of logits [any, 4, 4]."""

    logits: Ref
    start: jax.Array
    vocab: int

    def fold(self, add: Callable[[T, list[jax.Array]], T], state: T) -> T:
        """Adds each block of lines to `state`. Places outside the row hold minus infinity."""
        first, end = self.start & -_WIDTH, self.start + self.vocab
        blocks = div_rem(end - first + (_BLOCK - 1), _BLOCK)[0]

        def place_of(block: jax.Array) -> jax.Array:
            last = self.logits.shape[0] * _WIDTH - _BLOCK
            return jnp.minimum(first + jnp.minimum(block, blocks - 1) * _BLOCK, last)

        def read(block: jax.Array) -> list[jax.Array]:
            top = div_rem(place_of(block), _WIDTH)[0]
            lines = (pl.ds(top + n * _HEIGHT, _HEIGHT) for n in range(_LINES))
            return [mosaic.load(self.logits.at[line], _LAYOUT) for line in lines]

        def step(block: jax.Array, carry: tuple[T, list[jax.Array]]) -> tuple[T, list[jax.Array]]:
            (state, lines), later = carry, read(block + 1)
            place, begin = place_of(block), jnp.maximum(first + block * _BLOCK, self.start)
            is_whole = (place == begin) & (place + _BLOCK <= end)
            lines = lax.cond(
                is_whole, lambda: lines, lambda: _between(lines, begin - place, end - place)
            )
            return add(state, lines), later

        folded: T = lax.fori_loop(0, blocks, step, (state, read(jnp.int32(0))))[0]
        return folded


@dataclasses.dataclass(frozen=True)
class _Filter:
    """Searches a row for top-k's cut-off, where each token weighs 1, or for top-p's."""

    row: _Row
    depth: int
    by_count: jax.Array
    peak: jax.Array
    sharpness: jax.Array
    amount: jax.Array  # k or p.

    def apply(self, floor: jax.Array, lists: _Lists) -> tuple[jax.Array, _Lists]:
        """Raises the floor. The lists of an earlier filter spare a read if they reach below it."""

        def one_round(state: tuple[_Search, _Lists]) -> tuple[_Search, _Lists]:
            search, lists = state
            suffice = (lists.edge < search.low) & (lists.high >= search.high)
            search, lists, total = lax.cond(
                suffice,
                lambda: (search, lists, jnp.float32(0)),
                lambda: self._list(self._narrow(search)),
            )
            return self._settle(search, lists, total), lists

        # Zero has two keys, and both are candidates if one is.
        low = maximum(jnp.float32(jnp.finfo(jnp.float32).min), floor)
        low, high = ordered(low) - (low == 0), ordered(self.peak) + (self.peak == 0)
        reach = jnp.where(self.by_count, _REACH, _REACH / self.sharpness)
        search = _Search(low, high, jnp.float32(-1), reach)
        search, lists = lax.while_loop(lambda state: _is_open(state[0]), one_round, (search, lists))
        return maximum(floor, unordered(search.low)), lists

    def _weigh(self, logits: jax.Array) -> jax.Array:
        return jnp.where(self.by_count, 1.0, jnp.exp((logits - self.peak) * self.sharpness))

    def _list(self, search: _Search) -> tuple[_Search, _Lists, jax.Array]:
        """Reads the row, and lists its largest candidates. Also weighs all from `low` up."""
        State = tuple[list[list[jax.Array]], jax.Array, jax.Array]

        def add(state: State, lines: list[jax.Array]) -> State:
            (groups, lowest, total), keys = state, [ordered(line) for line in lines]
            groups = list(groups)
            for n, key in enumerate(keys):
                groups[n % _GROUPS] = _inserted(groups[n % _GROUPS], _down_from(search.high, key))
                lowest = jnp.minimum(lowest, _up_from(search.low, key))
            return groups, lowest, total + _weights_from(search.low, keys, map(self._weigh, lines))

        below = _down_from(search.high, search.low - 1)
        empty = [[_full(below)] * self.depth] * _GROUPS
        groups, lowest, total = self.row.fold(add, (empty, _full(_MOST), _no_weights()))
        # A list has dropped nothing that is larger than its last key.
        edge = _largest(functools.reduce(jnp.maximum, (group[-1] for group in groups)))
        shift = search.high - _MOST
        lists = _Lists(
            [key + shift for group in groups for key in group], edge + shift, search.high
        )
        return search._replace(low=_smallest(lowest) + (search.low - _LEAST)), lists, _sum(total)

    def _settle(self, search: _Search, lists: _Lists, total: jax.Array) -> _Search:
        """Finds the answer among the lists by bisection, or else rules out what they hold."""
        weights = [self._weigh(unordered(key)) for key in lists.keys]

        def weight_from(key: jax.Array) -> jax.Array:
            return _sum(_weights_from(key, lists.keys, weights))

        low, has_all = jnp.maximum(search.low, lists.edge), lists.edge < search.low
        listed = weight_from(low)
        whole = jnp.where(self.by_count, 1.0, jnp.where(has_all, listed, total))
        target = jnp.where(search.target < 0, self.amount * whole, search.target)

        def halve(search: _Search) -> _Search:
            low, high = search.low, search.high
            middle = (low >> 1) + (high >> 1) + ((low | high) & 1)
            reached = weight_from(middle) >= target
            return search._replace(
                low=jnp.where(reached, middle, low), high=jnp.where(reached, high, middle - 1)
            )

        settled: _Search = lax.cond(
            has_all | (listed >= target),
            lambda: lax.while_loop(_is_open, halve, search._replace(low=low)),
            lambda: search._replace(high=low, target=_less(target, weight_from(low + 1))),
        )
        return settled

    def _narrow(self, search: _Search) -> _Search:
        """Once the lists have failed, splits the candidates until they are likely to succeed."""
        # Lists fill unevenly, so this is about how many keys arrive before the first is full.
        room = _GROUPS * _HEIGHT * _WIDTH * self.depth**2 // 40

        def split(state: tuple[_Search, jax.Array]) -> tuple[_Search, jax.Array]:
            search = self._split(state[0])
            is_crowded = search.target > room * self._weigh(unordered(search.low))
            return search, is_crowded & _is_open(search)

        narrowed: _Search = lax.while_loop(lambda s: s[1], split, (search, search.target >= 0))[0]
        return narrowed

    def _split(self, search: _Search) -> _Search:
        """Reads the row, and keeps the candidates between the two pivots around the answer."""
        top = unordered(search.high)
        stride = top / _PARTS - maximum(unordered(search.low), top - search.reach) / _PARTS
        # However they round, each pivot has a key of the range on either side, so the search ends.
        pivots = [
            jnp.minimum(jnp.maximum(ordered(top - n * stride), search.low + 1), search.high)
            for n in range(1, _PARTS)
        ]
        State = tuple[list[jax.Array], jax.Array, jax.Array]

        def add(state: State, lines: list[jax.Array]) -> State:
            (sums, lowest, highest), keys = state, [ordered(line) for line in lines]
            lowest = functools.reduce(jnp.minimum, (_up_from(search.low, k) for k in keys), lowest)
            keys, weights = [_down_from(search.high, k) for k in keys], [*map(self._weigh, lines)]
            sums = [
                total + _weights_from(_down_from(search.high, pivot), keys, weights)
                for pivot, total in zip(pivots, sums, strict=True)
            ]
            return sums, lowest, functools.reduce(jnp.maximum, keys, highest)

        nothing = [_no_weights()] * len(pivots), _full(_MOST), _full(_LEAST)
        sums, lowest, highest = self.row.fold(add, nothing)
        low = _smallest(lowest) + (search.low - _LEAST)
        high, spent = _largest(highest) + (search.high - _MOST), jnp.float32(0)
        for pivot, weight in zip(pivots, map(_sum, sums), strict=True):
            # Rounding may leave all the candidates short of the target. The lowest must then stay.
            reached = (weight >= search.target) | (pivot <= low)
            low = jnp.where(reached, jnp.maximum(low, pivot), low)
            high = jnp.where(reached, high, jnp.minimum(high, pivot - 1))
            spent = jnp.where(reached, spent, weight)
        return _Search(low, high, _less(search.target, spent), search.reach * _PARTS)


def _kernel(vocab: int, depth: int, logits: Ref, *refs: Ref) -> None:
    """Reads logits [any, 4, 4] and the five settings [rows], and writes its row's floor."""
    index, (*settings, out) = lax.axis_index("row"), refs
    floor, peak, sharpness, top_k, top_p = (ref[index] for ref in settings)
    row = _Row(logits, index * vocab, vocab)

    # One loop over both filters makes half the code to compile.
    def apply_filter(
        number: jax.Array, state: tuple[jax.Array, _Lists]
    ) -> tuple[jax.Array, _Lists]:
        amount = jnp.where(number == 0, top_k.astype(jnp.float32), top_p)
        return _Filter(row, depth, number == 0, peak, sharpness, amount).apply(*state)

    first, last = (top_k <= 0).astype(jnp.int32), ((top_p > 0) & (top_p < 1)).astype(jnp.int32)
    end = (last + 1) * (jnp.abs(peak) < jnp.inf)
    none = _Lists([_full(_LEAST)] * (_GROUPS * depth), jnp.int32(_MOST), jnp.int32(_LEAST))
    out[index] = lax.fori_loop(jnp.minimum(first, end), end, apply_filter, (floor, none))[0]


def _is_open(search: _Search) -> jax.Array:
    return search.low < search.high


def _less(target: jax.Array, spent: jax.Array) -> jax.Array:
    """Subtracts from a target, which stays positive."""
    return maximum(jnp.float32(1e-37), target - spent)


def _down_from(high: jax.Array, keys: jax.Array) -> jax.Array:
    """Shifts keys so that `high` is the largest integer. Those above it wrap to the smallest."""
    return keys + (_MOST - high)


def _up_from(low: jax.Array, keys: jax.Array) -> jax.Array:
    """Shifts keys so that `low` is the smallest integer. Those below it wrap to the largest."""
    return keys + (_LEAST - low)


def _inserted(lists: list[jax.Array], keys: jax.Array) -> list[jax.Array]:
    """Inserts a line of keys into a line of descending lists, each of which drops its smallest."""
    result = []
    for held in lists:
        result.append(jnp.maximum(held, keys))
        keys = jnp.minimum(held, keys)
    return result


def _weights_from(
    least: jax.Array, keys: Sequence[jax.Array], weights: Iterable[jax.Array]
) -> jax.Array:
    """Returns each thread's sum [32, 4] of the weights whose keys are at least `least`."""
    total = _full(0.0)
    for key, weight in zip(keys, weights, strict=True):
        total = jnp.where(key >= least, total + weight, total)
    return total.sum(axis=2)


def _between(lines: list[jax.Array], begin: jax.Array, end: jax.Array) -> list[jax.Array]:
    """Puts minus infinity in a block's places before `begin`, and in those from `end` on."""
    i, j, k = (plgpu.broadcasted_iota(jnp.int32, _LINE, n, layout=_LAYOUT) for n in range(3))
    places, size = i * _WIDTH + j * _LINE[2] + k, _HEIGHT * _WIDTH
    # The bounds move instead of the places, which would all be kept in registers.
    return [
        jnp.where((places >= begin - n * size) & (places < end - n * size), line, -jnp.inf)
        for n, line in enumerate(lines)
    ]


def _full(value: jax.Array | float) -> jax.Array:
    line: jax.Array = plgpu.layout_cast(jnp.full(_LINE, value), _LAYOUT)
    return line


def _no_weights() -> jax.Array:
    return _full(0.0).sum(axis=2)


def _sum(sums: jax.Array) -> jax.Array:
    return sums.sum(axis=1).sum()


def _largest(line: jax.Array) -> jax.Array:
    return line.max(axis=2).max(axis=1).max()


def _smallest(line: jax.Array) -> jax.Array:
    return line.min(axis=2).min(axis=1).min()
