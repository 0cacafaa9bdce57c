"""The gated delta net with a Mosaic GPU kernel for decoding, for every card from the T4 on.

Pallas takes a second to import, so that waits until a kernel is traced.
"""

import dataclasses

import jax

from pallas_kernels.common import Target
from pallas_kernels.delta_net.base import MOSAIC_DIM, DeltaNetInputs, DeltaNetSpec, State
from pallas_kernels.delta_net.xla import XlaDeltaNet


@dataclasses.dataclass(frozen=True)
class MosaicDeltaNet(XlaDeltaNet):
    """Updates all the singles in place, with one launch. Ordered segments stay with XLA."""

    interpret: bool = False  # Runs on the CPU, looking for races.
    capability: int = 90

    @property
    def target(self) -> Target:
        return Target(self.capability, self.interpret)

    @staticmethod
    def supports(spec: DeltaNetSpec) -> bool:
        """Returns whether the kernel can run a layer of these sizes."""
        if spec.corrects:
            has_values = spec.value_dim == MOSAIC_DIM
        else:
            has_values = spec.value_dim in range(16, 129, 16) and not spec.channels % MOSAIC_DIM
        return spec.key_dim == MOSAIC_DIM and has_values and jax.__version_info__ >= (0, 11, 2)

    def temporary_bytes(self, tokens: int) -> int:
        spec = self.spec
        convolved = 0 if spec.corrects else 2 * 4 * spec.conv_width * spec.channels
        return self._ordered_bytes(tokens) + convolved * min(tokens, self.max_seqs)

    def run_singles(
        self, state: State, taps: jax.Array, inputs: DeltaNetInputs, singles: jax.Array
    ) -> tuple[jax.Array, State]:
        from pallas_kernels.delta_net.mosaic_kernel import run_singles

        return run_singles(self.spec, state, taps, inputs, singles, self.target)
