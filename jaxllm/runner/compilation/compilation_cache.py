"""Keeps compiled programs between processes, through JAX's process-wide compilation cache.

These are the only settings of JAX that jaxllm changes for the whole process.
"""

import contextlib
import functools
import logging
import os
import warnings
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

logger = logging.getLogger(__name__)

_MINIMUM_TIME = "jax_persistent_cache_min_compile_time_secs"
_JAX_DEFAULT_MINIMUM = 1.0
_MOST_BYTES = 2**32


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


def _prune(folder: Path) -> None:
    """Deletes the programs that were used longest ago, until the rest are within the limit."""
    with contextlib.suppress(OSError):  # Another process may be doing the same.
        entries = [(entry.stat(), entry) for entry in folder.glob("*-cache")]
        excess = sum(status.st_size for status, _ in entries) - _MOST_BYTES
        for status, entry in sorted(entries, key=lambda pair: pair[0].st_atime):
            if excess > 0:
                entry.unlink()
                excess -= status.st_size


def _show(usual: Any, message: Warning | str, *details: Any, **more: Any) -> None:
    """Shows a warning. JAX never replaces an entry that was cut short, so its own gets a remedy."""
    if str(message).startswith("Error reading persistent compilation cache entry"):
        message = f"{message}\nIf this comes back, delete the folder {_chosen()}."
    usual(message, *details, **more)


def enable_compilation_cache() -> None:
    """Turns on JAX's persistent cache, for quick compilations too. The user's own settings win."""
    if _chosen() is None:
        folder = _default_folder()
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            logger.warning("Compiled programs will not be kept (%s). Set XDG_CACHE_HOME.", error)
            return
        _prune(folder)
        compilation_cache.set_cache_dir(str(folder))
        compilation_cache.reset_cache()  # JAX looks for a folder only once.
    if not (isinstance(shows := warnings.showwarning, functools.partial) and shows.func is _show):
        warnings.showwarning = functools.partial(_show, shows)
    untouched = getattr(jax.config, _MINIMUM_TIME) == _JAX_DEFAULT_MINIMUM
    if untouched and _MINIMUM_TIME.upper() not in os.environ:
        jax.config.update(_MINIMUM_TIME, 0.0)
