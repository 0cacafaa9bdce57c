"""The gated delta net and Mamba-2, which recurrent layers compute in place of attention."""

from pallas_kernels.delta_net.base import DeltaNet, DeltaNetInputs, DeltaNetSpec, State

__all__ = ["DeltaNet", "DeltaNetInputs", "DeltaNetSpec", "State"]
