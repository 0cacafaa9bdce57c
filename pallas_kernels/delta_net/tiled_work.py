"""The work list of `TiledDeltaNet`, in which the host settles what depends on what.

The step's tokens are cut into tiles at multiples of `TILE`, wherever its segments begin. So a tile
may hold parts of several segments, and the number of tiles depends only on the bucket.

An input of the convolution is named by an origin. From 0 up that is a token of the step. `ZEROS` is
what comes before a sequence. Below that, `ZEROS - 1 - n` is row n of the convolution's states, seen
as [slots * (conv_width - 1), channels], as they were before the step.
"""

import itertools
import math
from typing import Generic, NamedTuple, TypeVar

import jax
import numpy as np

from pallas_kernels.attention.base import Ints
from pallas_kernels.delta_net.base import SOURCE, TARGET

TILE = 64
QUEUES = 8  # Each has its own programs, and so many fill the largest card several times over.
ZEROS = -1

A = TypeVar("A", Ints, jax.Array)


class TiledWork(NamedTuple, Generic[A]):
    """Views of the work list. `padded` is the bucket's tokens, rounded up to whole tiles."""

    segments: A  # [tokens, 4]: the ordered segments, one queue after another.
    starts: A  # [padded]: where each token's segment starts. Any other token stands alone.
    earlier: A  # [conv_width - 1, padded]: the origins of the inputs before each token.
    used: A  # [tiles]: whether any ordered segment has a token in the tile.
    edges: A  # [QUEUES + 1]: where each queue starts among the segments, and where the last ends.


def _shapes(tokens: int, conv_width: int) -> list[tuple[int, ...]]:
    padded = tokens + -tokens % TILE
    return [(tokens, 4), (padded,), (conv_width - 1, padded), (padded // TILE,), (QUEUES + 1,)]


def size(tokens: int, conv_width: int) -> int:
    return sum(map(math.prod, _shapes(tokens, conv_width)))


def unpack(buffer: A, tokens: int, conv_width: int) -> TiledWork[A]:
    """Views the start of a buffer, on the host or on the device."""
    shapes = _shapes(tokens, conv_width)
    edges = itertools.pairwise(itertools.accumulate(map(math.prod, shapes), initial=0))
    parts = zip(edges, shapes, strict=True)
    return TiledWork(*(buffer[low:high].reshape(shape) for (low, high), shape in parts))


def fill(work: TiledWork[Ints], segments: Ints) -> None:
    """Describes the ordered segments [n, 4] in a work list that holds zeros."""
    queues = _queues(segments)
    work.segments[: len(segments)] = segments[np.argsort(queues, kind="stable")]
    work.edges[1:] = np.bincount(queues, minlength=QUEUES).cumsum()
    kept, padded = work.earlier.shape
    work.starts[:] = np.arange(padded)
    work.earlier[:] = work.starts - np.arange(kept, 0, -1)[:, None]
    histories = {-1: [ZEROS] * kept}  # The origins of what each slot that was written holds.
    for start, length, source, target in segments.tolist():
        end = start + length
        work.used[start // TILE : (end - 1) // TILE + 1] = True
        work.starts[start:end] = start
        before = histories.get(source) or [ZEROS - 1 - source * kept - n for n in range(kept)]
        for n in range(min(kept, length)):
            work.earlier[: kept - n, start + n] = before[n:]
        histories[target] = [*before[length:], *range(max(start, end - kept), end)]


def _queues(segments: Ints) -> Ints:
    """Gives each segment a queue, so that no queue writes a slot that another reads or writes."""
    sources, targets = (segments[:, field].tolist() for field in (SOURCE, TARGET))
    parents = {slot: slot for slot in targets}

    def root(slot: int) -> int:
        while parents[slot] != slot:
            slot = parents[slot]
        return slot

    for source, target in zip(sources, targets, strict=True):
        if source in parents:
            parents[root(target)] = root(source)
    chains = np.unique([root(slot) for slot in targets], return_inverse=True)[1]
    return (chains % QUEUES).astype(np.int32)
