"""Defines a picture as the engine holds it.

A picture reaches the model as one or more views, such as its tiles and then the whole of it. The
tower encodes each view by itself, and gives a token for each cell of the view's grid.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]  # [height, width, 3]


class Grid(NamedTuple):
    """The tokens of one view."""

    rows: int
    columns: int

    @property
    def size(self) -> int:
        return self.rows * self.columns


@dataclasses.dataclass(frozen=True, eq=False)
class Picture:
    """A checked picture. It holds no resized pixels, so that many thousands of them can wait."""

    digest: bytes  # Of its content, and of the options that resize it.
    grids: tuple[Grid, ...]  # One for each view.
    # It returns each view's pixels. Any thread may call it.
    load: Callable[[], list[Pixels]] = list
    # It says at once why `load` would raise, if it can tell.
    problem: Callable[[], str | None] = lambda: None
    embeds: NDArray[np.float32] | None = None  # [tokens, width], in place of the tower's results.

    @property
    def tokens(self) -> int:
        return sum(grid.size for grid in self.grids)


class UnreadablePicture(Exception):
    """A picture that passed its checks can no longer be read, as when its file has changed."""

    def __init__(self, picture: Picture, problem: str) -> None:
        super().__init__(problem)
        self.picture = picture
