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


def choose_placement(model: Model, size: int, mesh: Any) -> Placement:
    """Returns the engine's devices, from the settings `tensor_parallel_size` and `mesh`."""
    if mesh is None:
        first = default_device()
        local = jax.local_devices(backend=first.platform)
        check_size(model, size, len(local))
        start = local.index(first)
        return Placement(tuple(local[start:] + local[:start])[:size], size)
    if not isinstance(mesh, jax.sharding.Mesh) or mesh.empty or mesh.is_multi_process:
        raise invalid("mesh", mesh, "be a jax.sharding.Mesh of this process's devices")
    devices, shards = mesh.devices, mesh.size
    if axis := next((name for name in _TENSOR_AXES if name in mesh.axis_names), None):
        devices, shards = np.moveaxis(devices, mesh.axis_names.index(axis), -1), mesh.shape[axis]
    if size not in (1, shards):
        raise invalid("tensor_parallel_size", size, f"be unset, or the mesh's {shards}")
    check_size(model, shards)
    return Placement(tuple(devices.flat), shards, (mesh, (axis,) if axis else mesh.axis_names))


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
