"""Deals with the pool from which JAX allocates a card's memory.

The pool starts with three quarters of the card, and from JAX 0.12.1 it may grow to all of it. It
grows at its upper end, which is also where it puts arrays first. So once it holds any array, the
memory that it gains is cut off from the free memory that it had.
"""

import logging
from collections.abc import Sequence

import jax

from jaxllm.runner.devices import driver
from jaxllm.runner.devices.hardware import CARD_RESERVE
from jaxllm.runner.kv_cache.arrays import zeros_on

logger = logging.getLogger(__name__)

# Where the driver refuses a growth, the allocator asks for nine tenths of it. So only that share of
# the free memory is sure to be had at once.
_SURE_SHARE = 0.9
_ROW = 2**20  # Placeholders are made of rows of so many bytes.
_MARGIN = 4 * _ROW


def largest_piece(devices: Sequence[jax.Device]) -> int | None:
    """Returns the largest array that fits the pools that hold arrays, or None if none says."""
    stats = (each.memory_stats() or {} for each in devices)
    pieces = (each.get("largest_free_block_bytes") for each in stats if each.get("bytes_in_use"))
    return min(filter(None, pieces), default=None)


def grow_once(device: jax.Device, needed: int, limit: int) -> None:
    """Grows a card's pool now, if it lacks room for `needed` more bytes, and with some to spare.

    Left alone, it would grow in many steps, and waste a piece at each. The last would take the
    whole card, and leave nothing for CUDA's graphs and libraries.
    """
    ordinal, held = device.local_hardware_id, []
    try:
        held.append(_placeholder(_ROW, device))  # The pool comes into being with its first array.
        stats = device.memory_stats() or {}
        pool = stats.get("pool_bytes", 0)
        if largest_piece([device]) and needed > (room := pool - stats["bytes_in_use"]):
            with driver.withheld(ordinal, CARD_RESERVE):
                free = min(driver.free_on_card(ordinal) or 0, stats["bytes_limit"] - pool)
                missing = min(needed * 5 // 4, limit) - room
                _force_growth(device, min(missing, int(_SURE_SHARE * free)), held)
    except jax.errors.JaxRuntimeError:
        logger.debug("The pool is left to grow as it will.", exc_info=True)
    finally:  # A traceback would keep them alive.
        for array in held:
            array.delete()


def _force_growth(device: jax.Device, size: int, held: list[jax.Array]) -> None:
    """Fills the pool until it has no room for an array of this size, and then asks for one."""
    if size > 4 * _MARGIN:
        while (piece := largest_piece([device]) or 0) > size - _MARGIN:
            held.append(_placeholder(piece - size + 2 * _MARGIN, device))
        held.append(_placeholder(size, device))


def is_exhausted(error: Exception) -> bool:
    """Returns whether an error says that a device had no memory for something."""
    return any(words in str(error) for words in ("OUT_OF_MEMORY", "Out of memory"))


def _placeholder(size: int, device: jax.Device) -> jax.Array:
    like = jax.ShapeDtypeStruct((size // _ROW, _ROW // 4), "float32")
    return zeros_on(like, device).block_until_ready()
