"""Allocates the KV cache on the device, and edits its pages and block tables between steps."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxllm.scheduler.config import SchedulerConfig
from pallas_kernels.compiling import jit
from pallas_kernels.delta_net import State
from pallas_kernels.native.calls import call


class KVCache(NamedTuple):
    """The device state that each forward pass consumes, and updates in place."""

    arrays: list[jax.Array]  # Keys and values. `KVCacheLayout` says which layers use each.
    block_tables: list[jax.Array]  # [max_seqs, pages_per_seq] for each KV cache group.
    states: list[State]  # One for each recurrent layer.


def block_table_types(config: SchedulerConfig) -> list[jax.ShapeDtypeStruct]:
    shape = config.max_seqs, config.pages_per_seq
    return [jax.ShapeDtypeStruct(shape, "int32") for _ in config.windows]


def allocate_kv_cache(
    kv_cache: jax.ShapeDtypeStruct, device: jax.Device, *, native: bool
) -> jax.Array:
    """Allocates one array. Layers read only what was written, so its contents do not matter.

    Filling takes the CPU a second a gigabyte, and commits memory that a small job never uses. XLA
    always fills, even for `lax.empty`, but a native kernel that does nothing does not.
    """
    if not native:  # A card reports that it had no room only when the array is awaited.
        return zeros_on(kv_cache, device).block_until_ready()
    with jax.default_device(device):
        array: jax.Array = jax.device_put(_untouched(kv_cache), device)
    return array


def zeros_on(like: jax.ShapeDtypeStruct, device: jax.Device) -> jax.Array:
    """Makes zeros on a device. `device=` alone would make them elsewhere, and then copy them."""
    with jax.default_device(device):
        return jnp.zeros(like.shape, like.dtype, device=device)


@functools.partial(jit, static_argnums=0)
def _untouched(kv_cache: jax.ShapeDtypeStruct) -> jax.Array:
    array: jax.Array = call("allocate", kv_cache)
    return array


# These two copy a partly shared page. One program that did both would copy the whole cache.
# A step's own keys and values are written by `PagedContext.attention`.
def read_pages(pages: int, arrays: list[jax.Array], sources: jax.Array) -> list[jax.Array]:
    """Reads pages sources [n] of each array as [n, page]. Every backend stores page after page."""
    return [array.reshape(pages, -1).at[sources].get(mode="clip") for array in arrays]


def write_pages(
    arrays: list[jax.Array], targets: jax.Array, contents: list[jax.Array]
) -> list[jax.Array]:
    """Writes what `read_pages` gave to pages targets [n]. Targets out of range are dropped."""
    return [
        array.reshape(-1, new.shape[1]).at[targets].set(new, mode="drop").reshape(array.shape)
        for array, new in zip(arrays, contents, strict=True)
    ]


@functools.partial(jit, donate_argnums=0)
def share_pages(block_table: jax.Array, entries: jax.Array) -> jax.Array:
    """Records the prefix cache's entries [3, n] of (row, column, page) in a block table."""
    rows, columns, pages = entries
    return block_table.at[rows, columns].set(pages, mode="drop")
