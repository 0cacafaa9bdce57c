"""The folders that `LLM.save` writes. `docs/training.md` gives the format."""

import contextlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from jaxllm._utils.files import flush, lock

# Format 1 holds its tensors in Orbax, and format 2, for quantised matrices, in safetensors.
FORMAT = 2
WEIGHTS = "orbax"  # A snapshot's folder of tensors.
_POINTER = "jaxllm.json"
_SNAPSHOT = re.compile(r"snapshot-[0-9a-f]{32}")
_DRAFT = ".draft"


def current(folder: Path) -> Path | None:
    """Returns the current snapshot of a folder that `LLM.save` wrote, or None for any other."""
    if not (pointer := folder / _POINTER).is_file():
        return None
    damaged = ValueError(f"{pointer} is damaged, or its snapshot is missing. Copy all of {folder}.")
    try:
        fields = json.loads(pointer.read_bytes())
        version, name = fields["format"], str(fields.get("snapshot"))
    except (ValueError, KeyError, TypeError) as error:
        raise damaged from error
    if version not in (1, FORMAT):
        raise ValueError(f"{folder} has format {version}, and this jaxllm reads {FORMAT}. Upgrade.")
    if not (_SNAPSHOT.fullmatch(name) and (folder / name).is_dir()):
        raise damaged
    return folder / name


@contextlib.contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Yields an empty snapshot. Only once it is whole does one rename make it the current one."""
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # Some systems cannot open a folder.
            stack.callback(os.close, handle := os.open(folder, os.O_RDONLY))
            lock(handle, wait=True)
        earlier = current(folder)
        names = [path.name for path in folder.iterdir()]
        if not earlier and not all(
            _SNAPSHOT.fullmatch(name.removesuffix(_DRAFT)) for name in names
        ):
            raise FileExistsError(f"{folder} holds other files. Save to a new or an empty folder.")
        for abandoned in _abandoned(folder, earlier):
            shutil.rmtree(abandoned, ignore_errors=True)
        snapshot = folder / f"snapshot-{uuid.uuid4().hex}"
        (draft := snapshot.with_suffix(_DRAFT)).mkdir()
        stack.callback(shutil.rmtree, draft, ignore_errors=True)
        yield draft
        version = 1 if (draft / WEIGHTS).is_dir() else FORMAT
        pointer = {"format": version, "snapshot": snapshot.name}
        pointer |= {"replaces": earlier.name} if earlier else {}
        (draft / _POINTER).write_text(json.dumps(pointer))
        flush(draft, *draft.rglob("*"))
        draft.rename(snapshot)
        flush(folder)
        (snapshot / _POINTER).replace(folder / _POINTER)
        flush(folder)
        if earlier:
            shutil.rmtree(earlier, ignore_errors=True)


def _abandoned(folder: Path, earlier: Path | None) -> list[Path]:
    """Lists what killed saves have left, and no snapshot that a user has put in the folder.

    That is drafts, snapshots that still hold their pointer, and the one that was last replaced.
    """
    replaced = earlier and json.loads((folder / _POINTER).read_bytes()).get("replaces")
    return [
        path
        for path in folder.iterdir()
        if _SNAPSHOT.fullmatch(path.name.removesuffix(_DRAFT))
        and path != earlier
        and (path.suffix == _DRAFT or path.name == replaced or (path / _POINTER).is_file())
    ]


def is_snapshot(folder: Path) -> bool:
    return bool(_SNAPSHOT.fullmatch(folder.name)) and folder.is_dir()


def has_weights(folder: Path) -> bool:
    """Returns whether a folder is a snapshot that holds Orbax tensors."""
    return is_snapshot(folder) and (folder / WEIGHTS).is_dir()
