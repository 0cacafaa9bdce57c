"""Reads scales that each serve a tensor, a row, a group or a block, as FP8 and int8 files have."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxllm.models.loader.checkpoints import Checkpoint
from jaxllm.models.loader.quantisation.base import FLOATS, Request, Scheme, as_bytes

_EXPONENTS = "U8", "F8_E8M0"
# The scale that each such byte stands for. The last would mean NaN.
_POWERS = np.ldexp(1.0, np.arange(-127, 128)).astype(jnp.bfloat16)


def grid_shapes(request: Request, scheme: Scheme) -> list[tuple[int, ...]]:
    """Lists the shapes in which a tensor may hold a number for each block of the matrix."""
    *lead, rows, inputs = request.shape
    shapes = [(-(-rows // scheme.block_rows), -(-inputs // (scheme.group or inputs)))]
    others = [] if scheme.group else [(rows,), (1, 1), (1,), ()]
    return [(*lead, *shape) for shape in (*shapes, *others)]


def by_row(grid: NDArray[Any], request: Request, scheme: Scheme) -> NDArray[Any]:
    """Repeats a tensor of one of `grid_shapes` to [all rows, groups]."""
    *lead, rows, inputs = request.shape
    groups = -(-inputs // (scheme.group or inputs))
    grid = grid.reshape(*lead, -1, groups)
    height = rows if grid.shape[-2] == 1 else scheme.block_rows
    return grid.take(np.arange(rows) // height, axis=-2).reshape(-1, groups)


def open_scales(
    checkpoint: Checkpoint, name: str, request: Request, scheme: Scheme
) -> tuple[Callable[[], NDArray[Any]], str]:
    """Checks a tensor of scales. Returns a function that reads [all rows, groups], and its type."""
    read = checkpoint.scales(name, grid_shapes(request, scheme), (*FLOATS, *_EXPONENTS))
    if checkpoint.dtype(name).itemsize == 1:
        return lambda: _POWERS[by_row(read(), request, scheme).view(np.uint8)], "bfloat16"
    return lambda: by_row(read(), request, scheme), checkpoint.dtype(name).name


def open_float8(
    checkpoint: Checkpoint, name: str, shape: tuple[int, ...]
) -> Callable[[], NDArray[np.uint8]]:
    """Checks a tensor of 8-bit floats, and returns a function that reads its codes."""
    read = checkpoint.typed(name, [shape], ("F8_E4M3",))

    def codes() -> NDArray[np.uint8]:
        found = as_bytes(read())
        if found.max() == 0xFF or found.view(np.int8).max() == 0x7F:
            raise checkpoint.mismatch(name, "holds NaN")
        return found

    return codes
