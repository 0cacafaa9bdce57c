"""The layout of matrices in 4 or 8 bits, which every kernel for them reads."""

from pallas_kernels.quantised.matrix import Code, QuantisedMatrix

__all__ = ["Code", "QuantisedMatrix"]
