"""Says where the tokens of a prompt's pictures lie, and how they change the names of its pages."""

import bisect
import dataclasses
import operator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxllm.multimodal.inputs import Grid, Picture

_STOP = operator.attrgetter("stop")


class Placeholder(NamedTuple):
    """Locates one view's tokens in a prompt."""

    picture: Picture
    view: int
    start: int
    stride: int  # From one row's first token to the next one's. Other tokens may end each row.

    @property
    def grid(self) -> Grid:
        return self.picture.grids[self.view]

    @property
    def stop(self) -> int:
        return self.start + (self.grid.rows - 1) * self.stride + self.grid.columns

    def cells(self, start: int, stop: int) -> tuple[NDArray[np.int_], NDArray[np.int_]]:
        """Returns the positions in [start, stop) that it fills, and each one's cell."""
        positions = np.arange(max(start, self.start), min(stop, self.stop))
        rows, columns = np.divmod(positions - self.start, self.stride)
        own = columns < self.grid.columns
        return positions[own], (rows * self.grid.columns + columns)[own]


@dataclasses.dataclass(frozen=True, eq=False)
class PromptImages:
    """Holds the views of one prompt's pictures, in the order of their positions."""

    placeholders: tuple[Placeholder, ...]
    two_way: bool = False  # A view's tokens see each other, so one step must run them all.

    @property
    def pictures(self) -> list[Picture]:
        return [each.picture for each in self.placeholders if not each.view]

    @property
    def stop(self) -> int:
        return self.placeholders[-1].stop

    def within(self, start: int, stop: int) -> list[Placeholder]:
        """Lists the views that reach into the positions [start, stop)."""
        first = bisect.bisect_right(self.placeholders, start, key=_STOP)
        return [each for each in self.placeholders[first:] if each.start < stop]

    def key(self, start: int, stop: int) -> bytes:
        """Returns what joins the name of a page with these positions. It is empty for text."""
        return b"".join(
            b"%d %d " % (each.start, each.view) + each.picture.digest
            for each in self.within(start, stop)
        )

    def uncut(self, position: int) -> range:
        """Returns the view whose tokens see each other across a position, or an empty range."""
        cut = self.within(position, position) if self.two_way else ()
        return range(cut[0].start, cut[0].stop) if cut else range(position, position)

    def chunk(self, start: int, count: int) -> int:
        """Returns how many of `count` tokens from `start` on may run without the rest."""
        return max(self.uncut(start + count).start - start, 0)

    @property
    def last_rope_shift(self) -> int:
        """What `rope_shifts` gives for all the text after the last picture."""
        return sum(max(each.grid) - each.grid.size for each in self.placeholders)

    def rope_shifts(self, start: int, stop: int) -> NDArray[np.int32]:
        """Returns how far M-RoPE moves the positions [start, stop) on its axes: [3, stop - start].

        The axes are time, rows and columns. A view's tokens all have the time of its first, and
        the text after it goes on from its longer side.
        """
        shifts = np.zeros((3, stop - start), np.int32)
        for each in self.within(0, stop):
            positions, cells = each.cells(start, stop)
            moved = np.array([0 * cells, *np.divmod(cells, each.grid.columns)]) - cells
            shifts[:, positions - start] += moved
            shifts[:, max(each.stop - start, 0) :] += max(each.grid) - each.grid.size
        return shifts
