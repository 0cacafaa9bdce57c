"""Gives each step the rows of its pictures. It encodes a view once, and keeps the result."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.models.parallel.placement import Placement
from jaxllm.multimodal.inputs import Picture
from jaxllm.runner.step.interventions import ImageInputs
from jaxllm.runner.vision.look_ahead import LookAhead
from jaxllm.runner.vision.patches import Patches
from jaxllm.runner.vision.sizes import EncoderSizes
from jaxllm.runner.vision.tower import Arrays, TowerRunner
from jaxllm.runner.weights import WeightStore
from jaxllm.scheduler.images import Placeholder
from jaxllm.scheduler.output import SchedulerOutput
from jaxllm.scheduler.sequence import Ints, Sequence
from pallas_kernels.compiling import jit

_Key = tuple[bytes, int]  # A picture's digest, and the number of one of its views.


@dataclasses.dataclass
class _Wanted:
    """Says which of a step's tokens take which cells of one view."""

    placeholder: Placeholder
    seq: Sequence
    tokens: list[Any] = dataclasses.field(default_factory=list)
    cells: list[Any] = dataclasses.field(default_factory=list)


@functools.partial(jit, donate_argnums=0)
def _copy_rows(rows: Arrays, results: Arrays, sources: jax.Array) -> Arrays:
    """Fills in those of rows [tokens, width] that have a source [tokens] among the results."""
    pairs = zip(rows, results, strict=True)
    return [jnp.where(sources[:, None] < 0, own, its[sources]) for own, its in pairs]


class ImageEncoder:
    """Owns all that pictures need on the device. None of it exists until the first one comes."""

    def __init__(
        self,
        sizes: EncoderSizes,
        placement: Placement,
        load: Callable[[], WeightStore],
        build_runner: Callable[[], TowerRunner],
    ) -> None:
        self.sizes, self._placement = sizes, placement
        self._load, self._build_runner = load, build_runner
        self.store: WeightStore | None = None
        self._runner: TowerRunner | None = None
        self._kept: collections.OrderedDict[_Key, Ints] = collections.OrderedDict()
        self.look_ahead = LookAhead(
            sizes.vision.tower.geometry, functools.partial(_has, self._kept)
        )
        self.release()

    def weights(self) -> WeightStore:
        """Returns the tower's weights, after loading them if need be."""
        self.store = self.store or self._load()
        return self.store

    def release(self) -> None:
        """Forgets all results, and frees everything but the weights."""
        self._results: Arrays = []
        self._kept.clear()  # Each view's rows of the results, least recently used first.
        self._free = np.arange(self.sizes.kept_tokens, dtype=np.int32)
        if self._runner:
            self._runner.release()

    def close(self) -> None:
        self.look_ahead.close()
        if self.store:
            self.store.close()

    def for_step(self, scheduled: SchedulerOutput[Any], tokens: int) -> ImageInputs | None:
        """Returns the pictures' rows for a step that is padded to so many tokens, if it has any."""
        self.look_ahead.advance()
        if not scheduled.pictured:
            return None
        wanted, given, ended = dict[_Key, _Wanted](), np.zeros(tokens, bool), set[bytes]()
        for run, seq in scheduled.pictured.items():
            start, stop, shift = scheduled.span_of(run)
            for each in seq.images.within(start, stop):
                (positions, cells), digest = each.cells(start, stop), each.picture.digest
                own = wanted.setdefault((digest, each.view), _Wanted(each, seq))
                own.tokens.append(positions + shift)
                own.cells.append(cells)
                given[positions + shift] = True
                if each.view == len(each.picture.grids) - 1:
                    ended.add(digest)
        if not wanted:
            return None
        rows = self._given_rows(wanted, tokens)
        # A step may need more than can be kept, so each batch is copied out before the next.
        for batch in self._batches(wanted):
            sources = np.full(tokens, -1, np.int32)
            for key in batch:
                self._kept.move_to_end(key)
                cells = np.concatenate(wanted[key].cells)
                sources[np.concatenate(wanted[key].tokens)] = self._kept[key][cells]
            rows = _copy_rows(rows, self._results, sources)
        for digest in ended:
            self.look_ahead.drop(digest)
        return ImageInputs(rows, jax.device_put(given, self._placement.everywhere))

    def _zeros(self, rows: int) -> Arrays:
        vision, where = self.sizes.vision, self._placement.everywhere
        shape = rows, vision.width
        return [jnp.zeros(shape, self.sizes.dtype, device=where) for _ in vision.tower.mergers]

    def _given_rows(self, wanted: dict[_Key, _Wanted], tokens: int) -> Arrays:
        """Returns a step's rows, with only the `image_embeds` of its prompts filled in."""
        vision, rows = self.sizes.vision, None
        for own in wanted.values():
            picture, view = own.placeholder[:2]
            if picture.embeds is not None:
                shape = tokens, picture.embeds.shape[1]
                rows = np.zeros(shape, self.sizes.dtype) if rows is None else rows
                first = sum(grid.size for grid in picture.grids[:view])
                rows[np.concatenate(own.tokens)] = picture.embeds[first + np.concatenate(own.cells)]
        if rows is None:
            return self._zeros(tokens)
        parts = np.split(rows, len(vision.tower.mergers), axis=1)
        return jax.device_put([each.copy() for each in parts], self._placement.everywhere)  # type: ignore[no-any-return]

    def _batches(self, wanted: dict[_Key, _Wanted]) -> Iterator[list[_Key]]:
        """Yields lists of views whose results are on the device until it is asked for the next."""
        own = {k: each for k, each in wanted.items() if each.placeholder.picture.embeds is None}
        missing = {
            key: self.look_ahead.start(each.seq, each.placeholder.picture)
            for key, each in own.items()
            if key not in self._kept
        }
        if kept := [key for key in own if key not in missing]:
            yield kept
        batch, pages = dict[_Key, Patches](), 0
        for key, views in missing.items():
            view = views.result()[key[1]]
            if pages + view.pages > self.sizes.pages:
                yield self._encode(batch)
                batch, pages = {}, 0
            batch[key], pages = view, pages + view.pages
        if batch:
            yield self._encode(batch)

    def _encode(self, batch: dict[_Key, Patches]) -> list[_Key]:
        (store := self.weights()).restore()  # They stay on the host from a sleep until now.
        store.check()
        self._runner = self._runner or self._build_runner()
        self._results = self._results or self._zeros(self.sizes.kept_tokens)
        rows = [self._allocate(int(view.cells.max()) + 1) for view in batch.values()]
        self._runner.encode(store.arrays, [*batch.values()], rows, self._results)
        self._kept.update(zip(batch, rows, strict=True))
        return [*batch]

    def _allocate(self, count: int) -> Ints:
        while len(self._free) < count:
            self._free = np.concatenate([self._free, self._kept.popitem(last=False)[1]])
        rows, self._free = np.split(self._free, [count])
        return rows.copy()


def _has(kept: dict[_Key, Ints], picture: Picture) -> bool:
    return all((picture.digest, view) in kept for view in range(len(picture.grids)))
