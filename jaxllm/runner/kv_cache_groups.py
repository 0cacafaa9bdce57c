"""Divides a model's layers into KV cache groups, and decides which layers share an array.

The layers of a group share a block table. The nth layers of all groups share one array, so a page
number names the same bytes whichever group holds it, and one allocator can serve them all. Groups
should therefore be equally large: Gemma 3's 5 full and 29 sliding layers make 7 groups of up to 5.
"""

import collections
import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

from jaxllm.models.context import KVSpec

_TOLERATED_WASTE = 1.05  # More groups waste less, but each costs a block table and host time.


class KVCacheGroup(NamedTuple):
    window: int | None  # The group frees the pages behind this many positions. None keeps all.
    layers: tuple[int, ...]


class LayerPlace(NamedTuple):
    """Says where one layer keeps its keys and values."""

    group: int
    array: int


@dataclasses.dataclass(frozen=True)
class KVCacheLayout:
    specs: tuple[KVSpec, ...]  # One for each layer.
    groups: tuple[KVCacheGroup, ...]  # The widest window comes first.

    @classmethod
    def single_group(cls, specs: tuple[KVSpec, ...]) -> "KVCacheLayout":
        """Gives every layer an array of its own, and frees no page before its sequence ends."""
        return cls(specs, (KVCacheGroup(None, tuple(range(len(specs)))),))

    @classmethod
    def choose(cls, specs: tuple[KVSpec, ...], max_model_len: int) -> "KVCacheLayout":
        """Returns the fewest groups that waste little, on short sequences and on the longest."""

        def waste(layout: KVCacheLayout) -> float:
            ratios = (layout._size(n) / _least_size(specs, n) for n in (1, max_model_len))
            return max(*ratios, _TOLERATED_WASTE)

        if not any(spec.window for spec in specs):
            return cls.single_group(specs)
        split = (cls(specs, tuple(_groups(specs, size))) for size in range(1, len(specs) + 1))
        layouts = cls.single_group(specs), *split
        return min(layouts, key=lambda layout: (waste(layout), len(layout.groups)))

    @functools.cached_property
    def places(self) -> list[LayerPlace]:
        """Each layer's place. Only layers whose pages have the same shape share an array."""
        arrays: dict[tuple[int, int, int], int] = {}
        places = {}
        for number, group in enumerate(self.groups):
            taken: collections.Counter[tuple[int, int]] = collections.Counter()
            for layer in group.layers:
                shape = self.specs[layer].kv_heads, self.specs[layer].head_dim
                array = arrays.setdefault((*shape, taken[shape]), len(arrays))
                places[layer] = LayerPlace(number, array)
                taken[shape] += 1
        return [places[layer] for layer in range(len(self.specs))]

    @functools.cached_property
    def array_specs(self) -> list[KVSpec]:
        """For each array, the spec of a layer that uses it."""
        by_array = {place.array: spec for place, spec in zip(self.places, self.specs, strict=True)}
        return [by_array[array] for array in range(len(by_array))]

    def _size(self, length: int) -> int:
        """Counts the elements of keys that a decoding sequence of this length takes up."""
        width = sum(spec.kv_heads * spec.head_dim for spec in self.array_specs)
        return width * sum(min(group.window or length, length) for group in self.groups)


def _least_size(specs: tuple[KVSpec, ...], length: int) -> int:
    return sum(s.kv_heads * s.head_dim * min(s.window or length, length) for s in specs)


def _groups(specs: tuple[KVSpec, ...], size: int) -> Iterator[KVCacheGroup]:
    """Cuts the layers of each window into groups of up to `size`."""
    for window in sorted({spec.window for spec in specs}, key=lambda window: -(window or 2**62)):
        layers = [n for n, spec in enumerate(specs) if spec.window == window]
        for first in range(0, len(layers), size):
            yield KVCacheGroup(window, tuple(layers[first : first + size]))
