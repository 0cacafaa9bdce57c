"""Cuts views into patches, and lays a batch of them out in chunks, all on the host."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxllm.models.vision.base import Geometry
from jaxllm.multimodal.inputs import Grid, Pixels
from jaxllm.runner.vision.sizes import PAGE
from jaxllm.scheduler.config import bucket_for
from jaxllm.scheduler.sequence import Ints
from pallas_kernels.attention import PagedAttention, Queries


class Patches(NamedTuple):
    """One view, in the tower's order: window by window, token by token, and then row by row."""

    pixels: NDArray[np.uint8]  # [patches, side, side, 3]
    coordinates: Ints  # [patches, 4]: the fields of `Coordinates`.
    cells: Ints  # [tokens]: each one's number in the view's grid, or -1 for a class token.
    windows: Ints  # [windows]: how many patches each has. A view without windows is one.

    @classmethod
    def of(cls, view: Pixels, grid: Grid, geometry: Geometry) -> "Patches":
        patch, merge, unit = geometry.patch, geometry.merge, geometry.unit
        if Grid(len(view) // unit, view.shape[1] // unit) != grid:
            raise ValueError(f"The processor made a view of {view.shape}, for a grid of {grid}.")
        rows, columns = np.divmod(np.arange(grid.size), grid.columns)
        side = geometry.window or max(grid)
        window = rows // side * grid.columns + columns // side
        cells = np.argsort(window, kind="stable").astype(np.int32)
        down, across = np.divmod(np.arange(merge**2), merge)
        row = (rows[cells, None] * merge + down).ravel()
        column = (columns[cells, None] * merge + across).ravel()
        windows = np.unique_counts(window).counts.astype(np.int32) * merge**2
        if geometry.has_class_token:
            row, column, cells, windows = (
                np.r_[-1, row],
                np.r_[0, column],
                np.r_[-1, cells],
                windows + 1,
            )
        height, width = grid.rows * merge, grid.columns * merge
        squares = view[: height * patch, : width * patch].reshape(height, patch, width, patch, 3)
        coordinates = np.stack(np.broadcast_arrays(row, column, height, width), axis=1)
        return cls(squares[row, :, column], coordinates.astype(np.int32), cells, windows)

    @property
    def pages(self) -> int:
        return int((-(-self.windows // PAGE)).sum())


class Segments(NamedTuple):
    """Tells attention what each patch of a chunk sees: its view, or its window."""

    slots: Ints  # [bucket]: where each patch's key and value go, or -1 for padding.
    first_pages: Ints  # [max_seqs]: the pages of each segment lie in a row.
    work: Any  # The backend's work list.


class Chunk(NamedTuple):
    """Some consecutive patches of a batch, padded to a bucket."""

    real: Ints  # [1]: how many are not padding.
    pixels: NDArray[np.uint8]  # [bucket, side, side, 3]
    coordinates: Ints  # [bucket, 4]
    targets: Ints  # [its tokens]: the row that each one's result goes to, or -1 for none.
    segments: list[Segments]  # By views, and then by windows if the tower has any.


def chunks_of(
    views: list[Patches],
    rows: list[Ints],
    buckets: tuple[int, ...],
    attention: PagedAttention,
    *,
    windowed: bool,
) -> Iterator[Chunk]:
    """Lays views end to end, and cuts them up. `rows` has a target for each cell of each view."""
    pixels, coordinates, _, windows = map(np.concatenate, zip(*views, strict=True))
    pairs = zip(views, rows, strict=True)
    targets = np.concatenate([np.where(view.cells < 0, -1, its[view.cells]) for view, its in pairs])
    lengths = [np.array([len(view.pixels) for view in views]), *[windows] * windowed]
    ends, edges, per_token = np.cumsum(windows), [0], len(pixels) // len(targets)
    while edges[-1] < len(pixels):
        last = np.searchsorted(ends, edges[-1], side="right") + attention.spec.max_seqs - 1
        edges.append(min(edges[-1] + buckets[-1], int(ends[min(int(last), len(ends) - 1)])))
    for start, stop in itertools.pairwise(edges):
        bucket = bucket_for(buckets, stop - start)
        yield Chunk(
            np.array([stop - start], np.int32),
            _padded(pixels[start:stop], bucket, 0),
            _padded(coordinates[start:stop], bucket, 0),
            _padded(targets[start // per_token : stop // per_token], bucket // per_token, -1),
            [_segments(each, start, stop, bucket, attention) for each in lengths],
        )


def _segments(
    lengths: Ints, start: int, stop: int, bucket: int, attention: PagedAttention
) -> Segments:
    """Describes the patches [start, stop) of segments that have these lengths [segments]."""
    ends, pages = np.cumsum(lengths), -(-lengths // PAGE)
    own = (ends > start) & (ends - lengths < stop)
    lengths, ends, first_pages = lengths[own], ends[own], (np.cumsum(pages) - pages)[own]
    firsts = np.maximum(ends - lengths, start)
    counts = np.minimum(ends, stop) - firsts
    slots = np.arange(start, stop) + np.repeat(first_pages * PAGE - ends + lengths, counts)
    # A run sees up to its own end, so each is placed at the end of its segment.
    runs = np.array([firsts - start, counts, lengths - counts, np.arange(len(counts))], np.int32)
    return Segments(
        _padded(slots.astype(np.int32), bucket, -1),
        _padded(first_pages.astype(np.int32), attention.spec.max_seqs, 0),
        attention.list_work(Queries(*runs), bucket),
    )


def _padded(array: NDArray[Any], length: int, value: int) -> NDArray[Any]:
    if len(array) == length:
        return array
    padding = np.full((length - len(array), *array.shape[1:]), value, array.dtype)
    return np.concatenate([array, padding])
