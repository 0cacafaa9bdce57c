"""Holds a picture in its smallest form, from when it is checked until it is encoded."""

import hashlib
import os
import stat
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from jaxllm._utils.arrays import on_host
from jaxllm.errors import shown
from jaxllm.multimodal.image import (
    FORMATS,
    Colour,
    as_shown,
    check_size,
    checked_size,
    from_array,
    open_image,
)
from jaxllm.multimodal.urls import Access, check_bytes


class Source:
    """A file, the contents of one, an array or a Pillow image."""

    def __init__(self, given: Any, *, copies: bool) -> None:
        """With `copies`, the caller may then change or close what it gave."""
        if isinstance(given, Mapping) and given.keys() & {"bytes", "path"}:  # As `datasets` has it.
            given = given.get("bytes") or given.get("path")
        self._value: Any
        if isinstance(given, Image.Image):
            self._value = _unread_file(given, copies)
            if self._value is None:
                check_size(*given.size)
                given.load()
                self._value = given.copy() if copies else given
        elif isinstance(given, os.PathLike):
            self._value = Path(given).expanduser().absolute()
        elif isinstance(given, bytes | bytearray | memoryview):
            self._value = bytes(given)
        elif isinstance(given, str):
            self._value = given
        elif hasattr(given, "__array__"):
            self._value = np.array(on_host(given), copy=copies or None)
        else:
            raise TypeError(
                f"It is {shown(given, 80)}. Give a Pillow image, an array, a path, a URL or bytes."
            )
        self._stamp: object = None

    @property
    def held(self) -> int:
        """The bytes that it keeps in memory."""
        if isinstance(value := self._value, Image.Image):
            return 4 * value.width * value.height
        return 0 if isinstance(value, Path) else getattr(value, "nbytes", None) or len(value)

    def inspect(self, access: Access, background: Colour) -> tuple[bytes, tuple[int, int]]:
        """Checks the picture. Returns a digest of it, and its upright height and width."""
        if isinstance(self._value, str):
            self._value = access.resolve(self._value)
        if isinstance(self._value, Path):
            self._stamp = _stamp(self._value)
        if isinstance(self._value, Path | bytes):
            data = self._data()
            return hashlib.sha256(data).digest(), checked_size(open_image(data))
        image = self.image(background)
        digest = hashlib.sha256(b"%d %d " % image.size)
        digest.update(image.tobytes())
        return digest.digest(), image.size[::-1]

    def image(self, background: Colour) -> Image.Image:
        """Returns the picture as a viewer shows it."""
        if isinstance(value := self._value, Path | bytes):
            value = open_image(self._data())
        return as_shown(from_array(value) if isinstance(value, np.ndarray) else value, background)

    def problem(self) -> str | None:
        """Says if the file is no longer the one that was checked."""
        try:
            if not isinstance(self._value, Path) or _stamp(self._value) == self._stamp:
                return None
        except (OSError, ValueError):
            pass
        return f"{shown(self._value.name)} was changed or removed while its prompt waited."

    def _data(self) -> bytes:
        if isinstance(self._value, bytes):
            return self._value
        data: bytes = b"" if self.problem() else self._value.read_bytes()
        if problem := self.problem():
            raise ValueError(problem)
        return data


def name_of(given: Any) -> str:
    """Returns the words that help a user to find a picture, if there are any."""
    name = given.get("path") if isinstance(given, Mapping) else getattr(given, "filename", given)
    if not isinstance(name, str | os.PathLike) or not name or str(name)[:5].lower() == "data:":
        return ""
    return f" ({shown(str(name))})"


def _stamp(path: Path) -> tuple[int, int]:
    found = path.stat()
    if not stat.S_ISREG(found.st_mode):
        raise ValueError("It is not a file.")
    check_bytes(found.st_size)
    return found.st_size, found.st_mtime_ns


def _unread_file(image: Any, copies: bool) -> Path | bytes | None:
    """Returns the file of an image that Pillow has only opened, so that no pixel need be kept."""
    is_unread = getattr(image, "tile", None) and not (image.decoderconfig or image.tell())
    if not (is_unread and image.format in (*FORMATS, "MPO")):
        return None
    file, path = image.fp, Path(os.fsdecode(image.filename)).absolute()
    if file is None or file.closed:
        return path if image.filename else None
    is_there = image.filename and not copies and path.is_file()
    if is_there and os.path.samestat(os.fstat(file.fileno()), path.stat()):
        return path
    file.seek(0)  # Pillow seeks again before it decodes.
    return bytes(file.read())
