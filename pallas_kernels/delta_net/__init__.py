"""The gated delta net, which Qwen3.5's recurrent layers compute in place of attention."""

from pallas_kernels.delta_net.base import DeltaNet, DeltaNetInputs, DeltaNetSpec, State

__all__ = ["DeltaNet", "DeltaNetInputs", "DeltaNetSpec", "State"]
