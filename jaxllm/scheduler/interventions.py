"""Defines what a sequence may feed the model beside its tokens: embeddings, and steering.

Both change keys and values. So each gives a key for a range of positions, which joins the name of
that page. The key is empty where it changes nothing, so the pages before it are still shared.
"""

import dataclasses

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

# An edit's fields. A token's edits of one site happen in the order of their rounds.
LAYER, ROUND, ROW, START, STOP = range(5)
FACTORS, PART = 6, 3  # The length of a row of `SteeringTable.factors`, and where its part is.


@dataclasses.dataclass(frozen=True, eq=False)
class PromptEmbeds:
    """Holds vectors that take the place of some of a prompt's token embeddings."""

    vectors: Floats  # [prompt length, hidden]
    is_token: NDArray[np.bool_]  # [prompt length]: where the token's own embedding counts.

    def key(self, start: int, stop: int) -> bytes:
        if (is_token := self.is_token[start:stop]).all():
            return b""
        return is_token.tobytes() + self.vectors[start:stop][~is_token].tobytes()


@dataclasses.dataclass(frozen=True, eq=False)
class KnownResidual:
    """Holds a prompt's residual at a layer before any steering, so that it may skip to that layer.

    Its pages may then lack the earlier layers. So it reads the prefix cache, and adds nothing.
    """

    layer: int
    states: Floats  # [prompt length, hidden]


@dataclasses.dataclass(frozen=True)
class SteeringTable:
    """Holds distinct changes of activations x: each makes them a * x + (b - c * (x @ v)) * v."""

    digests: tuple[bytes, ...]  # One for each row. Equal tables share their place on the device.
    vectors: Floats = dataclasses.field(compare=False)  # [rows, widest site]: v.
    # [rows, FACTORS]: a, b and c, the index in `sites.PARTS`, and the columns [start, stop) of x.
    factors: Floats = dataclasses.field(compare=False)


@dataclasses.dataclass(frozen=True, eq=False)
class Steering:
    """Says which rows of a table change which layers and positions of one prompt's sequences."""

    table: SteeringTable
    edits: NDArray[np.int32]  # [edits, 5]

    def _within(self, start: int, stop: int) -> NDArray[np.int32]:
        inside = np.maximum(self.edits[:, START], start) < np.minimum(self.edits[:, STOP], stop)
        return self.edits[inside]  # type: ignore[no-any-return]

    def first_position(self, start: int, stop: int) -> int:
        """Returns the first position in [start, stop) that is steered, or `stop`."""
        return max(int(self._within(start, stop)[:, START].min(initial=stop)), start)

    def shifted(self, by: int) -> "Steering":
        """Returns the same edits for a sequence that lacks so many first tokens."""
        return Steering(self.table, self.edits - np.array([0, 0, 0, by, by], np.int32))

    def key(self, start: int, stop: int) -> bytes:
        edits = self._within(start, stop)
        return b"".join(
            b"%d %d %d " % (layer, max(low, start), min(high, stop)) + self.table.digests[row]
            for layer, _, row, low, high in edits.tolist()
        )
