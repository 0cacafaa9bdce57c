"""A replica's weights, which are copies of the first replica's."""

import weakref
from typing import Any

import jax

from jaxllm.models.parallel.placement import Placement
from jaxllm.runner.weights import WeightStore, is_gone


class WeightCopy(WeightStore):
    """Follows another store from device to device, so that only that one is ever read or updated.

    It remembers which array each copy was made from. So however an update ended, the next `follow`
    leaves both stores with the same weights.
    """

    def __init__(self, source: WeightStore, placement: Placement) -> None:
        super().__init__(source.sharded, [None] * len(source.arrays), placement)
        self._source, self._followed = source, -1  # The source's version that it has copied whole.
        self._origins: dict[int, weakref.ref[Any]] = {}
        self.follow()

    @property
    def is_stale(self) -> bool:
        return self._followed != self._source.version

    def follow(self) -> None:
        """Copies the arrays that have changed, one at a time."""
        self.version += 1
        for leaf, array in enumerate(self._source.arrays):
            if self.arrays[leaf] is not None and self._origins[leaf]() is array is not None:
                continue
            self.arrays[leaf] = None
            if not is_gone(array):
                self._origins[leaf] = weakref.ref(array)
                self.arrays[leaf] = self._copied(array)
        self._followed = self._source.version

    def _copied(self, array: Any) -> Any:
        def part(shard: int, device: jax.Device) -> Any:
            # Simulated devices could share the memory, which a trainer may donate.
            return jax.device_put(
                self._source.placement.part(array, shard), device, may_alias=False
            )

        return self.placement.stacked(part)

    def release(self, *, keep: bool) -> None:
        """Lets go of the arrays. The source's copy on the host, if any, serves every replica."""
        self._followed = -1
        super().release(keep=False)

    def restore(self) -> None:
        self._source.restore()
        self.follow()
