"""The format of a fused matrix whose parts a checkpoint has not all quantised in the same way."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxllm.models.formats.base import PackedWeight, Weight, WeightFormat
from jaxllm.models.parallel.splits import Split


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class JoinedWeight(PackedWeight):
    members: tuple[Weight, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return sum(member.shape[0] for member in self.members), self.members[0].shape[1]


@dataclasses.dataclass(frozen=True)
class Joined(WeightFormat):
    """Stores each run of a matrix's rows in a format of its own, and has a product for each."""

    formats: tuple[WeightFormat, ...]
    heights: tuple[int, ...]

    trainable = False
    product_copies = 4
    is_shard_independent = True

    @classmethod
    def of(cls, runs: Sequence[tuple[WeightFormat, int]], keys: Sequence[Any]) -> WeightFormat:
        """Returns the format for runs of rows. Neighbours with equal keys share a product."""
        pairs = itertools.groupby(zip(keys, runs, strict=True), key=lambda pair: pair[0])
        groups = [[run for _, run in group] for _, group in pairs]
        formats = tuple(group[0][0] for group in groups)
        heights = tuple(sum(rows for _, rows in group) for group in groups)
        return cls(formats[0].dtype, formats, heights) if groups[1:] else formats[0]

    def _runs(self) -> Iterator[tuple[WeightFormat, slice]]:
        edges = itertools.pairwise([0, *itertools.accumulate(self.heights)])
        return zip(self.formats, itertools.starmap(slice, edges), strict=True)

    def _locate(self, rows: slice) -> tuple[int, slice]:
        """Returns the member that holds these rows, and where they are in it."""
        n, run = next((n, run) for n, (_, run) in enumerate(self._runs()) if rows.start < run.stop)
        return n, slice(rows.start - run.start, rows.stop - run.start)

    def _members(self, weight: JoinedWeight) -> list[tuple[WeightFormat, Weight]]:
        return list(zip(self.formats, weight.members, strict=True))

    def empty(self, shape: tuple[int, ...]) -> JoinedWeight:
        pairs = zip(self.formats, self.heights, strict=True)
        return JoinedWeight(tuple(format.empty((rows, shape[1])) for format, rows in pairs))

    def encode(self, matrix: jax.Array) -> JoinedWeight:
        return JoinedWeight(tuple(format.encode(matrix[rows]) for format, rows in self._runs()))

    def encode_on_host(self, matrix: NDArray[Any], device: Any = None) -> JoinedWeight:
        runs = self._runs()
        return JoinedWeight(tuple(its.encode_on_host(matrix[rows], device) for its, rows in runs))

    def dequantize(self, weight: JoinedWeight) -> NDArray[Any]:
        return np.concatenate([format.dequantize(own) for format, own in self._members(weight)])

    def rows(self, weight: JoinedWeight, ids: jax.Array) -> jax.Array:
        pairs = list(zip(self._runs(), weight.members, strict=True))
        found = [format.rows(own, ids - run.start) for (format, run), own in pairs]
        return jnp.select([ids[:, None] < run.stop for (_, run), _ in pairs], found)

    def temporary_bytes(self, shape: tuple[int, ...], *, on_gpu: bool) -> int:
        pairs = zip(self.formats, self.heights, strict=True)
        return sum(its.temporary_bytes((rows, shape[1]), on_gpu=on_gpu) for its, rows in pairs)

    def format_of(self, rows: slice) -> WeightFormat:
        return self.formats[self._locate(rows)[0]]

    def piece(self, weight: JoinedWeight, rows: slice) -> Weight:
        n, own = self._locate(rows)
        return self.formats[n].piece(weight.members[n], own)

    def join(self, pieces: Sequence[Weight]) -> JoinedWeight:
        starts = [0, *itertools.accumulate(piece.shape[0] for piece in pieces)]
        runs = ((its, starts.index(run.start), starts.index(run.stop)) for its, run in self._runs())
        return JoinedWeight(tuple(format.join(pieces[first:last]) for format, first, last in runs))

    def replaced(self, old: JoinedWeight, rows: slice, matrix: NDArray[Any]) -> JoinedWeight:
        (n, own), members = self._locate(rows), list(old.members)
        members[n] = self.formats[n].replaced(members[n], own, matrix)
        return JoinedWeight(tuple(members))

    def _splits(self, split: Split) -> list[Split]:
        """Gives each member the sections that lie in it. Fused matrices are divided by rows."""
        edges = [0, *itertools.accumulate(split.sections)]
        spans = (slice(edges.index(run.start), edges.index(run.stop)) for _, run in self._runs())
        return [dataclasses.replace(split, sections=split.sections[span]) for span in spans]

    def for_shard(self, split: Split, shards: int) -> "Joined":
        heights = tuple(sum(each.lengths(shards)) for each in self._splits(split))
        return dataclasses.replace(self, heights=heights)

    def part(self, weight: JoinedWeight, split: Split, shard: int, shards: int) -> JoinedWeight:
        each = zip(self._members(weight), self._splits(split), strict=True)
        return JoinedWeight(tuple(f.part(own, its, shard, shards) for (f, own), its in each))

    def whole(self, parts: Sequence[JoinedWeight], split: Split) -> JoinedWeight:
        by_member = zip(*(part.members for part in parts), strict=True)
        each = zip(self.formats, by_member, self._splits(split), strict=True)
        return JoinedWeight(tuple(format.whole(own, its) for format, own, its in each))
