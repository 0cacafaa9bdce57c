"""Divides a model's layers into KV cache groups, and decides which layers share an array.

The layers of a group share a block table. The nth layers of all groups share one array, so a page
number names the same bytes whichever group holds it, and one allocator can serve them all. Groups
should therefore be equally large: Gemma 3's 5 full and 29 sliding layers make 7 groups of up to 5.
Where some layers' pages are a whole fraction of the others', as in Gemma 4, several of those layers
divide one array's pages among them.
"""

import collections
import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

from jaxllm.models.layers.context import CacheSpec, KVSpec
from pallas_kernels.delta_net import DeltaNetSpec

_TOLERATED_WASTE = 1.05  # More groups waste less, but each costs a block table and host time.


class KVCacheGroup(NamedTuple):
    window: int | None  # The group frees the pages behind this many positions. None keeps all.
    layers: tuple[int, ...]


class LayerPlace(NamedTuple):
    """Says where one layer keeps its keys and values, or its recurrent states."""

    group: int
    array: int  # For a recurrent layer, this is an index into `KVCache.states`.
    # The layer has this one of so many equal parts of each of the array's pages.
    part: int = 0
    parts: int = 1  # It is 0 for a layer that keeps nothing.


@dataclasses.dataclass(frozen=True)
class KVCacheLayout:
    specs: tuple[CacheSpec, ...]  # One for each layer.
    groups: tuple[KVCacheGroup, ...]  # The widest window comes first.

    @classmethod
    def single_group(cls, specs: tuple[CacheSpec, ...]) -> "KVCacheLayout":
        """Gives every layer an array of its own, and frees no page before its sequence ends."""
        return cls(specs, (KVCacheGroup(None, tuple(_owners(specs))),))

    @classmethod
    def choose(cls, specs: tuple[CacheSpec, ...], max_model_len: int) -> "KVCacheLayout":
        """Returns the fewest groups that waste little, on short sequences and on the longest."""
        single, owners = cls.single_group(specs), _owners(specs)

        def waste(layout: KVCacheLayout) -> float:
            ratios = (layout._size(n) / _least_size(owners, n) for n in (1, max_model_len))
            return max(*ratios, _TOLERATED_WASTE)

        # Saved states would not fit with a prefix cache that lacks the pages behind windows.
        if single.state_specs or not any(spec.window for spec in owners.values()):
            return single
        split = (cls(specs, tuple(_groups(owners, size))) for size in range(1, len(owners) + 1))
        return min((single, *split), key=lambda layout: (waste(layout), len(layout.groups)))

    @functools.cached_property
    def kv_specs(self) -> list[KVSpec]:
        """The distinct kinds of attention."""
        return [spec for spec in dict.fromkeys(self.specs) if isinstance(spec, KVSpec)]

    @functools.cached_property
    def state_specs(self) -> list[DeltaNetSpec]:
        """One for each recurrent layer."""
        return [spec for spec in self.specs if isinstance(spec, DeltaNetSpec)]

    @functools.cached_property
    def state_bytes(self) -> int:
        """The size of one slot's states in all the recurrent layers."""
        return sum(spec.state_bytes for spec in self.state_specs)

    @functools.cached_property
    def places(self) -> list[LayerPlace]:
        """Each layer's place. One that reads another's keys and values has that one's."""
        places: list[LayerPlace] = []
        states = 0
        for layer, spec in enumerate(self.specs):
            if isinstance(spec, DeltaNetSpec):
                places.append(LayerPlace(0, states))
                states += 1
            elif spec is None:
                places.append(LayerPlace(0, 0, parts=0))
            else:
                places.append(self._arrays[0][layer if spec.kv_from is None else spec.kv_from])
        return places

    @property
    def array_specs(self) -> list[KVSpec]:
        """For each array, the spec of a layer that would fill its pages."""
        return self._arrays[1]

    @functools.cached_property
    def _arrays(self) -> tuple[dict[int, LayerPlace], list[KVSpec]]:
        owners, places = _owners(self.specs), {}
        arrays: dict[tuple[KVSpec, int], int] = {}
        for number, group in enumerate(self.groups):
            opened: collections.Counter[KVSpec] = collections.Counter()
            last: dict[int, LayerPlace] = {}  # By width.
            for layer in group.layers:
                width = _width(spec := owners[layer])
                host = _host(owners, spec) if self.groups[1:] else spec
                if (place := last.get(width)) and place.part + 1 < place.parts:
                    place = place._replace(part=place.part + 1)
                else:
                    array = arrays.setdefault((host, opened[host]), len(arrays))
                    place = LayerPlace(number, array, 0, _width(host) // width)
                    opened[host] += 1
                places[layer] = last[width] = place
        return places, [spec for spec, _ in arrays]

    def _size(self, length: int) -> int:
        """Counts the elements of keys that a decoding sequence of this length takes up."""
        width = sum(map(_width, self.array_specs))
        return width * sum(min(group.window or length, length) for group in self.groups)


def _owners(specs: tuple[CacheSpec, ...]) -> dict[int, KVSpec]:
    """Returns the layers that write keys and values of their own."""
    return {n: s for n, s in enumerate(specs) if isinstance(s, KVSpec) and s.kv_from is None}


def _width(spec: KVSpec) -> int:
    return spec.kv_heads * spec.head_dim


def _host(owners: dict[int, KVSpec], spec: KVSpec) -> KVSpec:
    """Returns the first of the widest layers whose page is a whole number of this one's."""
    return max((each for each in owners.values() if not _width(each) % _width(spec)), key=_width)


def _least_size(owners: dict[int, KVSpec], length: int) -> int:
    return sum(_width(spec) * min(spec.window or length, length) for spec in owners.values())


def _groups(owners: dict[int, KVSpec], arrays: int) -> Iterator[KVCacheGroup]:
    """Cuts the layers of each window into groups that fill up to so many arrays."""
    for window in sorted({spec.window for spec in owners.values()}, key=lambda w: -(w or 2**62)):
        layers = [n for n, spec in owners.items() if spec.window == window]
        size = arrays * _width(_host(owners, spec := owners[layers[0]])) // _width(spec)
        for first in range(0, len(layers), size):
            yield KVCacheGroup(window, tuple(layers[first : first + size]))
