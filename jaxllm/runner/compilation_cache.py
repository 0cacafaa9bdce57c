"""Keeps compiled programs between processes. This is jaxllm's only process-wide setting."""

import logging
import os
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

logger = logging.getLogger(__name__)

_MINIMUM_TIME = "jax_persistent_cache_min_compile_time_secs"
_JAX_DEFAULT_MINIMUM = 1.0


def _chosen() -> str | None:
    config: Any = jax.config
    return config.jax_compilation_cache_dir or None


def _default_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jaxllm")


def cache_folder() -> Path | None:
    """Returns the folder for jaxllm's own files: JAX's, unless that is a URL such as gs://."""
    if (chosen := _chosen()) is None:
        return None
    return _default_folder() if "://" in chosen else Path(chosen)


def enable_compilation_cache() -> None:
    """Chooses a folder and keeps quick compilations too, except where the user has chosen."""
    if _chosen() is None:
        folder = _default_folder()
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            logger.warning("Compiled programs will not be kept (%s). Set XDG_CACHE_HOME.", error)
            return
        compilation_cache.set_cache_dir(str(folder))
        compilation_cache.reset_cache()  # JAX looks for a folder only once.
    untouched = getattr(jax.config, _MINIMUM_TIME) == _JAX_DEFAULT_MINIMUM
    if untouched and _MINIMUM_TIME.upper() not in os.environ:
        jax.config.update(_MINIMUM_TIME, 0.0)
