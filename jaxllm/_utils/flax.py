"""Imports Flax, which relies on JAX's internals and so works only with some of its versions."""

import importlib.metadata
import importlib.util
import sys

import jax

__all__ = ["nnx"]

# These repeat pyproject.toml, because a plain checkout has no installed metadata to read.
JAX_VERSIONS = ">=0.10.2,<0.12.2"
FLAX_VERSIONS = ">=0.12.10" if sys.version_info >= (3, 12) else ">=0.12.8"


def _mismatch(error: Exception) -> ImportError:
    """Builds the error for a Flax that does not work with the installed JAX.

    The message names both versions, and a command that keeps any CUDA plugin in step with JAX.
    """
    plugins = (n for n in ("cuda12", "cuda13") if importlib.util.find_spec(f"jax_{n}_plugin"))
    extra = next((f"[{name}]" for name in plugins), "")
    return ImportError(
        f"Flax {importlib.metadata.version('flax')} cannot be imported with JAX {jax.__version__} "
        f'({error}). Run pip install --upgrade "jax{extra}{JAX_VERSIONS}" "flax{FLAX_VERSIONS}" '
        "and restart Python."
    )


try:
    from flax import nnx
except Exception as error:  # A mismatch shows as ImportError, AttributeError or TypeError.
    if importlib.util.find_spec("flax") is None:
        raise
    raise _mismatch(error) from error
