"""Checks pictures that are given as the tower's results."""

import base64
import hashlib
import io
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxllm._utils.arrays import finite_floats, on_host
from jaxllm.errors import invalid
from jaxllm.models.vision import Vision
from jaxllm.models.vision.processor import Layout, Spell
from jaxllm.multimodal.inputs import Grid, Picture

_KEYS = "image_embeds", "image_grid_thw"


class Embeds(NamedTuple):
    """The unchecked results for one picture."""

    rows: Any  # [tokens, width]
    grid: Any  # Its frames, rows and columns, in patches. It may be None.


def embeds_in(given: Any, vision: Vision, *, enabled: bool) -> list[Embeds] | None:
    """Returns the pictures that a dict or an array has results for, or None if it holds pixels."""
    width = _width(vision)
    if not (isinstance(given, Mapping) and _KEYS[0] in given):
        is_wide = getattr(given, "ndim", 0) in (2, 3) and given.shape[-1] == width
        # Pixels may have that width too, but none is negative.
        if not (is_wide and "float" in str(given.dtype) and (enabled or (given < 0).any())):
            return None
        given = {_KEYS[0]: given}
    if not enabled:
        raise invalid("enable_mm_embeds", False, "be True to pass image_embeds")
    rows, grids = (_array(key, given.get(key)) for key in _KEYS)
    if rows is None or rows.ndim not in (2, 3) or not rows.nbytes or rows.shape[-1] != width:
        raise invalid(_KEYS[0], list(np.shape(rows)), f"have the shape [tokens, {width}]")
    if grids is None:
        return [Embeds(each, None) for each in (rows if rows.ndim == 3 else [rows])]
    if grids.dtype.kind not in "iu" or grids.shape[-1:] != (3,) or (grids < 1).any():
        raise invalid(_KEYS[1], grids.tolist(), "hold three positive integers for each picture")
    grids = grids.reshape(-1, 3)
    ends = np.cumsum(grids.prod(axis=1) // vision.tower.geometry.merge**2)[:-1]
    return list(map(Embeds, np.split(rows.reshape(-1, rows.shape[-1]), ends), grids.tolist()))


def checked_embeds(embeds: Embeds, vision: Vision, spell: Spell) -> tuple[Picture, Layout]:
    rows, processor = finite_floats(_KEYS[0], embeds.rows), vision.processor
    grid, merge = processor.grid_of_embeds(len(rows)), vision.tower.geometry.merge
    if embeds.grid is not None:
        grid = Grid(*(side // merge for side in embeds.grid[1:]))
    if grid is None or not 0 < grid.size <= len(rows):
        raise invalid(_KEYS[1], embeds.grid, "be [1, rows, columns], in patches, for this model")
    layout = processor.layout_of(grid, spell)
    digest = hashlib.sha256(repr(layout.grids).encode() + rows.tobytes()).digest()
    if (picture := Picture(digest, layout.grids, embeds=rows)).tokens != len(rows):
        raise invalid(_KEYS[0], list(rows.shape), f"have {picture.tokens} rows for this picture")
    return picture, layout


def _width(vision: Vision) -> int:
    """Qwen3-VL's results for its later layers follow those for its embeddings, in each row."""
    return vision.width * len(vision.tower.mergers)


def _array(name: str, value: Any) -> Any:
    """Reads an array, or the base64 of a file that `numpy.save` wrote."""
    try:
        if isinstance(value, str):
            return np.lib.format.read_array(io.BytesIO(base64.b64decode(value)), allow_pickle=False)
        return None if value is None else on_host(value)
    except (ValueError, MemoryError):
        rule = "be an array, or the base64 of what numpy.save writes"
        raise invalid(name, type(value), rule) from None
