"""Chooses an engine's devices."""

import contextlib
import functools
import importlib.util
import logging
import os
import subprocess
from typing import Any

import jax
import numpy as np

from jaxllm.errors import invalid
from jaxllm.models.base import Model
from jaxllm.models.loader.sharding import check_size
from jaxllm.models.parallel.placement import Placement

logger = logging.getLogger(__name__)

_TENSOR_AXES = ("model", "tensor", "tp")
_FIRST_CUDA13_DRIVER = 580


def default_device() -> jax.Device:
    """Returns JAX's default device, with a warning if JAX fails to see the machine's card."""
    config: Any = jax.config
    chosen = config.jax_default_device
    device = chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if device.platform == "cpu" and not (chosen or hidden or config.jax_platforms):
        _warn_of_unseen_card()
    return device


@functools.cache
def _warn_of_unseen_card() -> None:
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    with contextlib.suppress(OSError, subprocess.SubprocessError, ValueError, IndexError):
        listing = subprocess.run(query, capture_output=True, text=True, check=True, timeout=10)
        name, driver = listing.stdout.splitlines()[0].rsplit(",", 1)
        extra = "cuda13" if int(driver.split(".")[0]) >= _FIRST_CUDA13_DRIVER else "cuda12"
        plugins = (n for n in ("cuda12", "cuda13") if importlib.util.find_spec(f"jax_{n}_plugin"))
        extra = min(extra, next(plugins, extra))  # JAX would try to start both of two.
        logger.warning(
            "JAX cannot see this machine's %s, so jaxllm runs on the CPU. Run pip install \"jax[%s]"
            '==%s" and restart Python, or set JAX_PLATFORMS=cpu.',
            *(name, extra, jax.__version__),
        )


def _local_devices() -> tuple[jax.Device, ...]:
    """Lists this process's devices of the default one's platform, beginning with that one."""
    local = jax.local_devices(backend=(first := default_device()).platform)
    start = local.index(first)
    return (*local[start:], *local[:start])


def choose_placement(model: Model, size: int, mesh: Any) -> Placement:
    """Returns the engine's devices, from the settings `tensor_parallel_size` and `mesh`."""
    if mesh is None:
        check_size(model, size, len(local := _local_devices()))
        return Placement(local[:size], size)
    if not isinstance(mesh, jax.sharding.Mesh) or mesh.empty or mesh.is_multi_process:
        raise invalid("mesh", mesh, "be a jax.sharding.Mesh of this process's devices")
    devices, shards = mesh.devices, mesh.size
    if axis := next((name for name in _TENSOR_AXES if name in mesh.axis_names), None):
        devices, shards = np.moveaxis(devices, mesh.axis_names.index(axis), -1), mesh.shape[axis]
    if size not in (1, shards):
        raise invalid("tensor_parallel_size", size, f"be unset, or the mesh's {shards}")
    check_size(model, shards)
    return Placement(tuple(devices.flat), shards, (mesh, (axis,) if axis else mesh.axis_names))


def replicas_of(first: Placement, count: int) -> list[Placement]:
    """Returns the devices of each replica, given the first one's and `data_parallel_size`."""
    if count == 1:
        return [first]
    if first.given:
        raise invalid("data_parallel_size", count, "be 1 with a mesh. Use tensor_parallel_size")
    alike, size = _devices_like(first), first.shards
    if count > (most := len(alike) // size):
        found = f"JAX has {len(alike)} {first.devices[0].device_kind} device(s)"
        rule = f"be at most {most} ({found}, and a replica takes {size})"
        raise invalid("data_parallel_size", count, rule)
    return [first, *(Placement(alike[n * size : (n + 1) * size], size) for n in range(1, count))]


def idle_cards_notice(first: Placement, replicas: int) -> str | None:
    """Returns the advice for an engine that leaves enough cards idle for another replica."""
    cards, used = len(_devices_like(first)), replicas * first.shards
    if first.given or cards < used + first.shards:
        return None
    return (
        f"This engine uses {used} of {cards} cards. data_parallel_size={cards // first.shards} "
        "would divide the prompts among more of them."
    )


def _devices_like(placement: Placement) -> tuple[jax.Device, ...]:
    """Lists the devices that can run the same plan and programs, beginning with its own."""
    own = placement.devices
    others = (each for each in _local_devices() if each not in own)
    return (*own, *(each for each in others if each.device_kind == own[0].device_kind))


def outside_any_mesh() -> contextlib.AbstractContextManager[Any]:
    """Returns a context that clears the caller's mesh, which would apply to the engine too."""
    return (
        contextlib.nullcontext() if jax.sharding.get_abstract_mesh().empty else jax.set_mesh(None)
    )


def unchecked_for_nans() -> contextlib.AbstractContextManager[Any]:
    """Returns a context that turns off `jax_debug_nans`, which a bucket's padding would trip.

    The engine checks its logits itself.
    """
    config: Any = jax.config
    return jax.debug_nans(False) if config.jax_debug_nans else contextlib.nullcontext()
