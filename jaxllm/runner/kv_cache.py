"""Allocates the pool. Attention reads only what was written, so its contents do not matter."""

import functools

import jax
import jax.numpy as jnp

from pallas_kernels.native.calls import call


def allocate_kv_cache(
    kv_cache: jax.ShapeDtypeStruct, device: jax.Device, *, native: bool
) -> jax.Array:
    """Filling takes the CPU a second a gigabyte, and commits memory that a small job never uses.

    XLA always fills, even for `lax.empty`. A native kernel that does nothing does not.
    """
    if not native:
        return zeros_on(kv_cache, device)
    with jax.default_device(device):
        array: jax.Array = jax.device_put(_untouched(kv_cache), device)
    return array


def zeros_on(like: jax.ShapeDtypeStruct, device: jax.Device) -> jax.Array:
    """`device=` alone would fill the array on the default device, and then copy it."""
    with jax.default_device(device):
        return jnp.zeros(like.shape, like.dtype, device=device)


@functools.partial(jax.jit, static_argnums=0)
def _untouched(kv_cache: jax.ShapeDtypeStruct) -> jax.Array:
    array: jax.Array = call("allocate", kv_cache)
    return array
