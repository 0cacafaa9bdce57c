"""Decodes and resizes the pictures of waiting sequences on threads, as far as memory allows."""

import dataclasses
import heapq
import itertools
import os
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from jaxllm.models.vision.base import Geometry
from jaxllm.multimodal.inputs import Picture, UnreadablePicture
from jaxllm.runner.vision.patches import Patches
from jaxllm.scheduler.sequence import Sequence

BYTES_AHEAD, _PICTURES_AHEAD = 2**29, 512
THREADS = min(os.cpu_count() or 1, 8)


@dataclasses.dataclass
class _Prepared:
    views: Future[list[Patches]]
    size: int
    users: list[Sequence]


class LookAhead:
    """Prepares pictures in the order in which the scheduler will want them."""

    def __init__(self, geometry: Geometry, is_encoded: Callable[[Picture], bool]) -> None:
        self._geometry, self._is_encoded = geometry, is_encoded
        self._waiting: list[tuple[Any, int, Sequence, Picture]] = []  # A heap.
        self._prepared: dict[bytes, _Prepared] = {}  # By digest.
        self._numbers, self.bytes = itertools.count(), 0
        self._pool = ThreadPoolExecutor(THREADS, "jaxllm-pictures")

    def expect(self, sequences: Iterable[Sequence]) -> None:
        for seq in sequences:
            for picture in seq.images.pictures if seq.images else ():
                if picture.embeds is None:
                    entry = seq.queue_order, next(self._numbers), seq, picture
                    heapq.heappush(self._waiting, entry)
        self.advance()

    def advance(self) -> None:
        """Drops the pictures that no sequence needs any more, and starts on the next ones."""
        for digest, prepared in list(self._prepared.items()):
            while prepared.users and _is_past_its_prompt(prepared.users[-1]):
                prepared.users.pop()
            if not prepared.users:
                self.drop(digest)
        while self._waiting and self.bytes < BYTES_AHEAD and len(self._prepared) < _PICTURES_AHEAD:
            *_, seq, picture = heapq.heappop(self._waiting)
            if not (_is_past_its_prompt(seq) or self._is_encoded(picture)):
                self.start(seq, picture)

    def start(self, seq: Sequence, picture: Picture) -> Future[list[Patches]]:
        """Has a picture prepared, whatever the memory, unless that has begun."""
        if picture.digest not in self._prepared:
            size = 3 * picture.tokens * self._geometry.unit**2
            views = self._pool.submit(_patches, picture, self._geometry)
            self._prepared[picture.digest], self.bytes = (
                _Prepared(views, size, []),
                self.bytes + size,
            )
        prepared = self._prepared[picture.digest]
        prepared.users += [seq] * (seq not in prepared.users[-1:])
        return prepared.views

    def drop(self, digest: bytes) -> None:
        if prepared := self._prepared.pop(digest, None):
            self.bytes -= prepared.size
            prepared.views.cancel()

    def close(self) -> None:
        self._waiting, self._prepared = [], {}
        self._pool.shutdown(wait=False, cancel_futures=True)


def _is_past_its_prompt(seq: Sequence) -> bool:
    return bool(seq.finish_reason or seq.output)


def _patches(picture: Picture, geometry: Geometry) -> list[Patches]:
    try:
        pairs = zip(picture.load(), picture.grids, strict=True)
        return [Patches.of(view, grid, geometry) for view, grid in pairs]
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise UnreadablePicture(picture, str(error)) from error
