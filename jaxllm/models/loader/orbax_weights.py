"""Writes and reads a snapshot's tensors, with Orbax."""

import contextlib
import logging
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxllm.models.loader.checkpoints import Checkpoint, Reader, as_matrix
from jaxllm.models.loader.snapshots import WEIGHTS

_BYTES_A_READ = 2**29
_SECONDS_FOR_OTHER_WRITES = 0.5  # After one has failed, those under way fail within this.
_DTYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}


def write_weights(snapshot: Path, tensors: Mapping[str, NDArray[Any]]) -> None:
    import orbax.checkpoint as ocp  # It takes a second.

    handler = ocp.PyTreeCheckpointHandler(use_compression=False)
    with _one_error(), ocp.Checkpointer(handler) as checkpointer:
        checkpointer.save((snapshot / WEIGHTS).resolve(), dict(tensors))


@contextlib.contextmanager
def _one_error() -> Iterator[None]:
    """Silences the tracebacks that Orbax's threads print of a failed write. It still raises."""
    absl, usual_hook = logging.getLogger("absl"), sys.unraisablehook

    def below_error(record: logging.LogRecord) -> bool:
        return record.levelno < logging.ERROR

    def hook(unraisable: Any) -> None:
        if "Event loop is closed" not in str(unraisable.exc_value):
            usual_hook(unraisable)

    absl.addFilter(below_error)
    sys.unraisablehook = hook
    try:
        yield
    except Exception:
        time.sleep(_SECONDS_FOR_OTHER_WRITES)
        raise
    finally:
        sys.unraisablehook = usual_hook
        absl.removeFilter(below_error)


class OrbaxCheckpoint(Checkpoint):
    """Reads a snapshot's tensors a bounded amount ahead, in the order that they were checked."""

    def __init__(self, snapshot: Path, base_prefix: str) -> None:
        import orbax.checkpoint as ocp

        super().__init__([], base_prefix)
        self._path, self._checkpointer = (snapshot / WEIGHTS).resolve(), ocp.PyTreeCheckpointer()
        with self._reading():
            tree = self._checkpointer.metadata(self._path).item_metadata.tree
            for name, entry in tree.items():
                dtype = jnp.dtype(entry.dtype).name
                self._entries[name] = self._path, tuple(entry.shape), _DTYPES.get(dtype, dtype)
        self._unused = set(self._entries)
        self._ahead: dict[str, NDArray[Any]] = {}

    def read(self, name: str) -> NDArray[Any]:
        import orbax.checkpoint as ocp

        if (name := self._stored_name(name)) not in self._ahead:
            later = self._checked[self._checked.index(name) :] if name in self._checked else [name]
            sizes = np.cumsum([4 * np.prod(self._entries[each][1]) for each in later])
            names = later[: max(int(np.searchsorted(sizes, _BYTES_A_READ)), 1)]
            as_numpy = dict.fromkeys(names, ocp.RestoreArgs(restore_type=np.ndarray))
            wanted = ocp.args.PyTreeRestore(dict.fromkeys(names, 0), as_numpy, partial_restore=True)
            with self._reading():
                self._ahead = self._checkpointer.restore(self._path, wanted)
        return self._ahead.pop(name)

    def alias(self, name: str, existing: str, shape: tuple[int, ...]) -> None:
        """Does nothing, since a snapshot has each of its model's tensors under the usual name."""

    def _file_reader(self, name: str) -> Reader:
        tensor = self.read(name)
        return tensor.reshape(as_matrix(tensor.shape)).__getitem__

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax raises no narrower type.
            raise ValueError(f"{self._path} is damaged ({error}). Copy it again.") from error
