"""The exact cut-off of top-k and top-p on Pallas's Mosaic GPU backend, for every card from the T4.

Pallas takes a second to import, so that waits until the kernel is traced.
"""

import dataclasses

import jax

from pallas_kernels.common import Target


@dataclasses.dataclass(frozen=True)
class MosaicCutoff(Target):
    """Finds the lowest logit that top-k and top-p keep in each row, with a Mosaic GPU kernel."""

    depth: int = 6  # The length of each of the kernel's lists. Any is exact.

    def __call__(
        self,
        logits: jax.Array,
        floor: jax.Array,
        peak: jax.Array,
        sharpness: jax.Array,
        top_k: jax.Array,
        top_p: jax.Array,
    ) -> jax.Array:
        """Raises floor [rows] to the lowest logit that top-k, then top-p keeps.

        logits is float32 [rows, vocabulary], and the rest [rows]. peak is a row's largest logit,
        and a token weighs exp((logit - peak) * sharpness). top_k=0 keeps everything, as does a
        top_p of 0 or 1. A row whose peak is not finite keeps its floor.
        """
        from pallas_kernels.cutoff.mosaic_kernel import cutoff

        settings = floor, peak, sharpness, top_k, top_p
        return cutoff(logits, settings, self.depth, self)
