"""Random rows of logits, to compare a top-k and top-p kernel with a sort in NumPy."""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np
from numpy.typing import NDArray

from pallas_kernels.compiling import jit

Floats = NDArray[np.float32]

TOLERANCE = 1e-5  # A bound on `CutoffCase.error`, which allows for summing in float32.


@dataclasses.dataclass(frozen=True)
class CutoffCase:
    """Holds rows of logits, and the arguments with which a kernel filters each row."""

    logits: Floats  # [rows, vocabulary], with ties and masked tokens. The rest are [rows].
    floor: Floats
    sharpness: Floats
    top_k: NDArray[np.int32]
    top_p: Floats

    @classmethod
    def random(cls, rows: int, vocab: int, seed: int = 0) -> "CutoffCase":
        rng = np.random.default_rng(seed)
        logits = rng.normal(size=(rows, vocab)) * rng.choice([0.01, 3, 20], (rows, 1))
        logits[::3] = logits[::3].round(1)
        logits[1::4, 1::2] = -np.inf
        floor = logits.max(axis=1) - rng.choice([np.inf, np.inf, 5], rows)
        return cls(
            logits.astype(np.float32),
            floor.astype(np.float32),
            rng.choice([0.5, 1, 4], rows).astype(np.float32),
            np.resize([0, 50, 0, 1, vocab // 2], rows).astype(np.int32),
            np.resize([0.9, 1, 0.3, 0.95, 1e-9, 1], rows).astype(np.float32),
        )

    def error(self, kernel: Callable[..., jax.Array]) -> float:
        """Returns the most by which a row's kept mass misses top-p, or 1 for wrong tokens."""
        settings = self.sharpness, self.top_k, self.top_p
        found = np.asarray(jit(kernel)(self.logits, self.floor, self.logits.max(axis=1), *settings))
        return max(map(_row_error, self.logits, self.floor, *settings, found))


def _row_error(
    logits: Floats, floor: float, sharpness: float, top_k: int, top_p: float, found: float
) -> float:
    logits = logits[logits > -np.inf]
    if 0 < top_k <= len(logits):
        floor = max(floor, np.sort(logits)[-top_k])
    if top_p == 1:
        return float(not np.array_equal(logits >= found, logits >= floor))
    if not (found >= floor and found in logits):
        return 1.0
    weights = np.exp((logits.astype(np.float64) - logits.max()) * sharpness) * (logits >= floor)
    weights /= weights.sum()
    return float(max(top_p - weights[logits >= found].sum(), weights[logits > found].sum() - top_p))
