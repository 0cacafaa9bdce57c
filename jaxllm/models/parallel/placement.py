"""The devices that hold a model, and arrays of which each shard has its own part.

Such an array is stacked: its parts lie end to end along its first axis. Inside `per_shard`, a
function sees one part, so the same code serves one device and many.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

AXIS = "tensor"
# The partition specs of an argument or a result: stacked, or the same on every device.
OWN, SAME = jax.P(AXIS), jax.P()


def host_copy(array: jax.Array) -> NDArray[Any]:
    """Copies an array to the host.

    It goes through a second handle, because an array keeps its host copy for as long as it lives.
    """
    return np.array(jax.device_put(array, array.sharding))


@dataclasses.dataclass(frozen=True)
class Placement:
    """Holds an engine's devices, and builds arrays and functions that are sharded over them."""

    devices: tuple[jax.Device, ...]  # Shard after shard, and again along a mesh's other axes.
    shards: int = 1
    # The caller's mesh, if it gave one, and those of its axes that count the shards.
    given: tuple[jax.sharding.Mesh, tuple[str, ...]] | None = None

    @functools.cached_property
    def mesh(self) -> jax.sharding.Mesh:
        return jax.sharding.Mesh(np.reshape(self.devices, (-1, self.shards)), ("replica", AXIS))

    @property
    def is_single(self) -> bool:
        return len(self.devices) == 1

    @functools.cached_property
    def everywhere(self) -> jax.sharding.Sharding:
        """Returns the sharding that gives every device the whole of an array."""
        if self.is_single:
            return jax.sharding.SingleDeviceSharding(self.devices[0])
        return jax.NamedSharding(self.mesh, SAME)

    def stacked(self, make: Callable[[int, jax.Device], Any]) -> Any:
        """Builds a stacked pytree. `make(shard, device)` returns a shard's part on that device."""
        trees = [make(n % self.shards, device) for n, device in enumerate(self.devices)]
        if self.is_single:
            return trees[0]

        def stack(*parts: jax.Array) -> jax.Array:
            whole = self.stacked_type(parts[0])
            return jax.make_array_from_single_device_arrays(whole.shape, whole.sharding, parts)

        return jax.tree.map(stack, *trees)

    def stacked_type(self, part: Any) -> jax.ShapeDtypeStruct:
        """Returns the type of a stacked array whose parts have the shape and dtype of `part`."""
        if self.is_single:
            return self.shared_type(part)
        shape = (self.shards * part.shape[0], *part.shape[1:])
        return jax.ShapeDtypeStruct(shape, part.dtype, sharding=jax.NamedSharding(self.mesh, OWN))

    def shared_type(self, array: Any) -> jax.ShapeDtypeStruct:
        """Returns the type of an array like `array` when every device has all of it."""
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=self.everywhere)

    def part(self, tree: Any, shard: int) -> Any:
        """Returns a shard's part of a stacked pytree, on that shard's device."""

        def own(array: jax.Array) -> Any:
            [found] = (s.data for s in array.addressable_shards if s.device == self.devices[shard])
            return found

        return jax.tree.map(own, tree)

    def host_parts(self, tree: Any) -> list[Any]:
        """Returns a host copy of each shard's part of a stacked pytree."""
        return [jax.tree.map(host_copy, self.part(tree, shard)) for shard in range(self.shards)]

    def per_shard(
        self, function: Callable[..., Any], takes: Sequence[jax.P], gives: Any = SAME
    ) -> Callable[..., Any]:
        """Wraps a function so that each shard runs it on its own parts of the arguments.

        `takes` holds the partition specs of its last arguments, and any before those are static.
        `gives` holds those of its results.
        """
        if self.is_single:
            return function

        def mapped(*args: Any) -> Any:
            static, data = args[: -len(takes)], args[-len(takes) :]
            return jax.shard_map(
                functools.partial(function, *static),
                mesh=self.mesh.abstract_mesh,  # So replicas on other devices share its trace.
                in_specs=tuple(takes),
                out_specs=gives,
                check_vma=False,  # Pallas kernels do not say how their results vary.
            )(*data)

        return mapped
