"""Defines what a sequence may feed the model beside its tokens: embeddings, and steering.

Both change keys and values. So each gives a key for a range of positions, which joins the name of
that page. The key is empty where it changes nothing, so the pages before it are still shared.
"""

import dataclasses

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

# An edit's fields. A token's edits of one layer happen in the order of their rounds.
LAYER, ROUND, ROW, START, STOP = range(5)


@dataclasses.dataclass(frozen=True, eq=False)
class PromptEmbeds:
    """Holds vectors that take the place of some of a prompt's token embeddings."""

    vectors: Floats  # [prompt length, hidden]
    is_token: NDArray[np.bool_]  # [prompt length]: where the token's own embedding counts.

    def key(self, start: int, stop: int) -> bytes:
        if (is_token := self.is_token[start:stop]).all():
            return b""
        return is_token.tobytes() + self.vectors[start:stop][~is_token].tobytes()


@dataclasses.dataclass(frozen=True)
class SteeringTable:
    """Holds distinct changes of a residual x: each makes it a * x + (b - c * (x @ v)) * v."""

    digests: tuple[bytes, ...]  # One for each row. Equal tables share their place on the device.
    vectors: Floats = dataclasses.field(compare=False)  # [rows, hidden]: v.
    factors: Floats = dataclasses.field(compare=False)  # [rows, 3]: a, b and c.


@dataclasses.dataclass(frozen=True, eq=False)
class Steering:
    """Says which rows of a table change which layers and positions of one prompt's sequences."""

    table: SteeringTable
    edits: NDArray[np.int32]  # [edits, 5]

    def key(self, start: int, stop: int) -> bytes:
        edits = self.edits[(self.edits[:, START] < stop) & (self.edits[:, STOP] > start)]
        return b"".join(
            b"%d %d %d " % (layer, max(low, start), min(high, stop)) + self.table.digests[row]
            for layer, _, row, low, high in edits.tolist()
        )
