"""The folders that `LLM.save` writes. `docs/training.md` gives the format."""

import contextlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxllm.models.checkpoints import Checkpoint, Reader

FORMAT = 1
_POINTER = "jaxllm.json"
_SNAPSHOT = re.compile(r"snapshot-[0-9a-f]{32}")
_DRAFT = ".draft"
_WEIGHTS = "orbax"
_BYTES_A_READ = 2**29
_DTYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}


def current(folder: Path) -> Path | None:
    """The snapshot that a saved folder stands for; None for any other folder."""
    if not (pointer := folder / _POINTER).is_file():
        return None
    damaged = ValueError(f"{pointer} is damaged, or its snapshot is missing. Copy all of {folder}.")
    try:
        fields = json.loads(pointer.read_bytes())
        version, name = fields["format"], str(fields.get("snapshot"))
    except (ValueError, KeyError, TypeError) as error:
        raise damaged from error
    if version != FORMAT:
        raise ValueError(f"{folder} has format {version}, and this jaxllm reads {FORMAT}. Upgrade.")
    if not (_SNAPSHOT.fullmatch(name) and (folder / name).is_dir()):
        raise damaged
    return folder / name


@contextlib.contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Yields an empty snapshot. Only once it is whole does one rename make it the current one."""
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ImportError, OSError):  # Some systems have no such locks.
            import fcntl

            handle = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, handle)
            fcntl.flock(handle, fcntl.LOCK_EX)
        earlier = current(folder)
        names = [path.name for path in folder.iterdir()]
        if not earlier and not all(
            _SNAPSHOT.fullmatch(name.removesuffix(_DRAFT)) for name in names
        ):
            raise FileExistsError(f"{folder} holds other files. Save to a new or an empty folder.")
        for abandoned in folder.glob(f"snapshot-*{_DRAFT}"):
            shutil.rmtree(abandoned, ignore_errors=True)
        snapshot = folder / f"snapshot-{uuid.uuid4().hex}"
        (draft := snapshot.with_suffix(_DRAFT)).mkdir()
        stack.callback(shutil.rmtree, draft, ignore_errors=True)
        yield draft
        (draft / _POINTER).write_text(json.dumps({"format": FORMAT, "snapshot": snapshot.name}))
        flush(draft, *draft.rglob("*"))
        draft.rename(snapshot)
        flush(folder)
        (snapshot / _POINTER).replace(folder / _POINTER)
        flush(folder)
        if earlier:
            shutil.rmtree(earlier, ignore_errors=True)


def flush(*paths: Path) -> None:
    for path in paths:
        handle = os.open(path, os.O_RDONLY)
        try:
            os.fsync(handle)
        except OSError:
            if path.is_file():  # Some file systems cannot flush a folder.
                raise
        finally:
            os.close(handle)


def write_weights(snapshot: Path, tensors: Mapping[str, NDArray[Any]]) -> None:
    import orbax.checkpoint as ocp  # It takes a second.

    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_compression=False)) as checkpointer:
        checkpointer.save((snapshot / _WEIGHTS).resolve(), dict(tensors))


def has_weights(folder: Path) -> bool:
    return bool(_SNAPSHOT.fullmatch(folder.name)) and (folder / _WEIGHTS).is_dir()


class OrbaxCheckpoint(Checkpoint):
    """Reads a bounded amount ahead, in the order in which the tensors were checked."""

    def __init__(self, snapshot: Path, base_prefix: str) -> None:
        import orbax.checkpoint as ocp

        super().__init__([], base_prefix)
        self._path, self._checkpointer = (snapshot / _WEIGHTS).resolve(), ocp.PyTreeCheckpointer()
        with self._reading():
            tree = self._checkpointer.metadata(self._path).item_metadata.tree
            for name, entry in tree.items():
                dtype = jnp.dtype(entry.dtype).name
                self._entries[name] = self._path, tuple(entry.shape), _DTYPES.get(dtype, dtype)
        self._unused = set(self._entries)
        self._ahead: dict[str, NDArray[Any]] = {}

    def read(self, name: str) -> NDArray[Any]:
        import orbax.checkpoint as ocp

        if name not in self._ahead:
            later = self._checked[self._checked.index(name) :] if name in self._checked else [name]
            sizes = np.cumsum([4 * np.prod(self._entries[each][1]) for each in later])
            names = later[: max(int(np.searchsorted(sizes, _BYTES_A_READ)), 1)]
            as_numpy = dict.fromkeys(names, ocp.RestoreArgs(restore_type=np.ndarray))
            wanted = ocp.args.PyTreeRestore(dict.fromkeys(names, 0), as_numpy, partial_restore=True)
            with self._reading():
                self._ahead = self._checkpointer.restore(self._path, wanted)
        return self._ahead.pop(name)

    def reader(self, name: str) -> Reader:
        return self.read(name).__getitem__

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax raises no narrower type.
            raise ValueError(f"{self._path} is damaged ({error}). Copy it again.") from error
