"""Describes how one weight is divided among tensor-parallel shards."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

OUTPUTS, INPUTS = 0, 1  # A matrix's axes.


@dataclasses.dataclass(frozen=True)
class Split:
    """Divides one axis of a weight so that each shard takes its share of every section.

    Heads stay whole, and are repeated if there are fewer than shards. Anything else that does not
    divide is padded with zeros.
    """

    axis: int
    sections: tuple[int, ...]  # The lengths of the axis's sections, such as Q, K and V.
    head_dim: int | tuple[int, ...] | None = None  # One for all sections, or one for each.
    multiple: int = 1  # A share's length is a multiple of this.

    def lengths(self, shards: int) -> list[int]:
        """Returns the length of one shard's share of each section."""
        units = (-(-section // (shards * self.multiple)) for section in self.sections)
        least = np.broadcast_to(self.head_dim or 1, len(self.sections)).tolist()
        return [max(count * self.multiple, head) for count, head in zip(units, least, strict=True)]

    def _shares(self, shard: int, shards: int) -> Iterator[tuple[slice, slice]]:
        """Yields where each of a shard's shares lies in the whole weight, and in its own part."""
        before = filled = 0
        for section, length in zip(self.sections, self.lengths(shards), strict=True):
            index = shard * section // shards // length if self.head_dim else shard
            start, stop = min(index * length, section), min((index + 1) * length, section)
            if start < stop:
                yield slice(before + start, before + stop), slice(filled, filled + stop - start)
            before, filled = before + section, filled + length

    def part_shape(self, shape: tuple[int, ...], shards: int) -> tuple[int, ...]:
        return (*shape[: self.axis], sum(self.lengths(shards)), *shape[self.axis + 1 :])

    def part(self, whole: Any, shard: int, shards: int) -> NDArray[Any]:
        """Returns a shard's part, reading only its slices of the array-like `whole`."""
        lead = (slice(None),) * self.axis
        pieces = [(place, whole[*lead, share]) for share, place in self._shares(shard, shards)]
        # A shard of padding alone needs the others' type, which one value shows.
        dtype = (pieces[0][1] if pieces else whole[(slice(0, 1),)]).dtype
        part = np.zeros(self.part_shape(whole.shape, shards), dtype)
        for place, piece in pieces:
            part[*lead, place] = piece
        return part

    def whole(self, parts: Sequence[NDArray[Any]]) -> NDArray[Any]:
        """Joins all the shards' parts into the whole weight, without padding or repeats."""
        shape, lead = list(parts[0].shape), (slice(None),) * self.axis
        shape[self.axis] = sum(self.sections)
        whole = np.empty(shape, parts[0].dtype)
        for shard, part in enumerate(parts):
            for share, place in self._shares(shard, len(parts)):
                whole[*lead, share] = part[*lead, place]
        return whole
