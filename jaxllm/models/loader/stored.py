"""Reads one of a model's weights from the tensors that it is made of."""

import collections
import math
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxllm.models.formats import Quantised, Weight, WeightFormat
from jaxllm.models.loader.checkpoints import Checkpoint, Reader
from jaxllm.models.loader.places import Place
from jaxllm.models.loader.quantisation.base import PackedTensor

_HOST_BYTES_AHEAD, _READERS = 2**30, 4


class Stored:
    """Presents a weight's tensors in a checkpoint as one array, whose slices are read on demand."""

    def __init__(
        self, checkpoint: Checkpoint, parts: Mapping[str, Place], shape: tuple[int, ...]
    ) -> None:
        self.shape = shape
        self._parts = [(checkpoint.reader(name), place) for name, place in parts.items()]

    def read(self) -> NDArray[Any]:
        return self[(slice(None),)]

    def __getitem__(self, index: tuple[slice, ...]) -> NDArray[Any]:
        index += (slice(None),) * (len(self.shape) - len(index))
        rows, *rest = (
            slice(*each.indices(n)[:2]) for each, n in zip(index, self.shape, strict=True)
        )
        pieces: list[NDArray[Any]] = []
        for read, place in self._parts:
            first, last = place.rows.start, place.rows.stop
            own = slice(max(rows.start, first) - first, min(rows.stop, last) - first)
            if own.start < own.stop and place.transposed:
                pieces += _read_transposed(read, place.shape, own, rest[0])
            elif own.start < own.stop:
                pieces.append(read((own, *rest)))
        return np.concatenate(pieces) if pieces[1:] else pieces[0]


class StoredPacked:
    """Reads a weight of which some tensors are quantised, and joins them in the weight's format."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        parts: Mapping[str, Place],
        shape: tuple[int, ...],
        format: WeightFormat,
        packed: Mapping[str, PackedTensor],
    ) -> None:
        self.shape, self._format = shape, format
        self._plain = Stored(checkpoint, {n: p for n, p in parts.items() if n not in packed}, shape)
        self._parts = [(packed.get(name), place.rows) for name, place in parts.items()]

    def read(self) -> Weight:
        return self._format.join([self._piece(*part) for part in self._parts])

    def _piece(self, tensor: PackedTensor | None, rows: slice) -> Weight:
        if tensor is None:
            return self._plain[(rows,)].astype(self._format.dtype, copy=False)
        if isinstance(self._format.format_of(rows), Quantised):
            return tensor.read()
        return tensor.format.dequantize(tensor.read()).astype(self._format.dtype, copy=False)


def _read_transposed(
    read: Reader, shape: tuple[int, ...], rows: slice, columns: slice
) -> Iterator[NDArray[Any]]:
    """Reads a slice of a weight [n * outputs, inputs] from a tensor [n, inputs, outputs]."""
    inputs, outputs = shape[-2:]
    for n in range(rows.start // outputs, -(-rows.stop // outputs)):
        own = slice(max(rows.start - n * outputs, 0), min(rows.stop - n * outputs, outputs))
        yield read((slice(n * inputs + columns.start, n * inputs + columns.stop), own)).T


def read_ahead(stored: Iterable[Any]) -> Iterator[Weight]:
    """Yields each stored weight in order. Threads read ahead while the caller uploads one."""
    pending: collections.deque[tuple[Future[Weight], int]] = collections.deque()
    with ThreadPoolExecutor(_READERS, "jaxllm-read") as threads:
        for each in stored:
            size = 2 * math.prod(each.shape)  # Most checkpoints have 16 bits.
            while pending and size + sum(its for _, its in pending) > _HOST_BYTES_AHEAD:
                yield pending.popleft()[0].result()
            pending.append((threads.submit(each.read), size))
        while pending:
            yield pending.popleft()[0].result()
