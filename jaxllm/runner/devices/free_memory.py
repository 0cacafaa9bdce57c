"""Finds how much of a device's memory a new engine may count on."""

import collections
import contextlib
import gc
import os
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax

from jaxllm.runner.devices.driver import free_on_card
from jaxllm.runner.devices.hardware import card_offer

Devices = Sequence[jax.Device]

# For each live engine: its devices, the bytes that it has planned but does not hold, and its total.
# No allocator knows of the second.
_promised: weakref.WeakKeyDictionary[object, tuple[Devices, int, int]] = weakref.WeakKeyDictionary()

# For each version of cgroups: its folder, its limit, its use, and the prefix of its statistics.
_CGROUPS = {
    "": ("", "memory.max", "memory.current", ""),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def promise(owner: object, devices: Devices, size: int, total: int = 0) -> None:
    """Reserves `size` bytes on each device, until `owner` is dropped or calls this again."""
    _promised[owner] = devices, size, total


def live_engines() -> list[int]:
    """Returns the bytes that each engine of this process has planned, unless it is asleep."""
    return [total for _, _, total in list(_promised.values()) if total]


def free_bytes(devices: Devices) -> int | None:
    """Returns the free bytes of the device that has fewest, or None if they do not say."""
    on_cpu = devices[0].platform == "cpu"
    if _promised and not on_cpu:
        gc.collect()  # An engine that was dropped may be waiting in a cycle.
    promised: collections.Counter[Any] = collections.Counter()
    for its_devices, size, _ in list(_promised.values()):
        for device in its_devices:
            promised["host" if device.platform == "cpu" else device] += size
    offers: dict[Any, int | None] = (
        {"host": host_bytes()} if on_cpu else {d: _card_bytes(d) for d in devices}
    )
    left = [free - promised[where] for where, free in offers.items() if free is not None]
    sharers = len(devices) if on_cpu else 1  # Simulated devices all use the host's memory.
    return max(min(left), 0) // sharers if len(left) == len(offers) else None


def _card_bytes(device: jax.Device) -> int | None:
    stats = device.memory_stats() or {}
    if not (limit := stats.get("bytes_limit")):
        return None
    used: int = stats["bytes_in_use"]
    pool, free = stats.get("pool_bytes") or used, free_on_card(device.local_hardware_id)
    if free is None:  # Then only what JAX takes by default is counted on.
        free = max(limit * 3 // 4 - pool, 0)
    return max(card_offer(limit, pool, free) - used, 0)


def host_bytes(root: Path = Path("/")) -> int | None:
    """Returns the least free memory of the machine, the container and any cgroup above it."""
    found = list(_left_by_cgroups(root))
    with contextlib.suppress(OSError, KeyError):
        found.append(_fields(root / "proc/meminfo")["MemAvailable:"] * 1024)
    if not found:
        with contextlib.suppress(AttributeError, ValueError, OSError):
            found.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    return min(found, default=None)


def _left_by_cgroups(root: Path) -> Iterator[int]:
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text().splitlines() if memberships.is_file() else ():
        _, controller, name = line.split(":", 2)
        if controller in _CGROUPS:
            mount, limit, usage, prefix = _CGROUPS[controller]
            group = Path(name.lstrip("/"))
            for each in group, *group.parents:
                folder = root / "sys/fs/cgroup" / mount / each
                with contextlib.suppress(OSError, ValueError):  # No limit reads "max".
                    most, used = (int((folder / file).read_text()) for file in (limit, usage))
                    stats = _fields(folder / "memory.stat")
                    files = (stats.get(f"{prefix}{n}_file", 0) for n in ("active", "inactive"))
                    yield most - used + sum(files)  # The system can reclaim its file cache.


def _fields(path: Path) -> dict[str, int]:
    return {line.split()[0]: int(line.split()[1]) for line in path.read_text().splitlines()}
