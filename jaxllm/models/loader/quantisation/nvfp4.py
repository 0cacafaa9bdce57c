"""Reads a matrix in NVFP4, which ModelOpt and compressed-tensors store under different names.

It has 4-bit floats, the first in a byte's lower half, an e4m3 scale for every 16 of them, and one
float32 global scale. The two scales stay apart, since their product would need 32 bits.
"""

import numpy as np

from jaxllm.models.loader.checkpoints import Checkpoint
from jaxllm.models.loader.quantisation import scale_grids
from jaxllm.models.loader.quantisation.base import (
    FLOATS,
    PackedTensor,
    Request,
    Scheme,
    as_bytes,
    column_order,
)
from pallas_kernels.quantised import Code, QuantisedMatrix
from pallas_kernels.quantised.matrix import BYTE_SCALES, NVFP4_GROUP

NVFP4 = Scheme(Code.E2M1, NVFP4_GROUP, scale_dtype=BYTE_SCALES)


def open_nvfp4(
    checkpoint: Checkpoint,
    request: Request,
    scheme: Scheme,
    codes_name: str,
    global_name: str,
    *,
    divides: bool,
) -> PackedTensor:
    """Checks a matrix's tensors. With `divides`, the global scale is stored as its reciprocal."""
    name, (*lead, inputs) = request.name, request.shape
    codes = checkpoint.typed(codes_name, [(*lead, -(-inputs // 2))], ("U8",))
    scales = scale_grids.open_float8(
        checkpoint, f"{name}_scale", (*lead, -(-inputs // NVFP4_GROUP))
    )
    global_scale = checkpoint.scales(global_name, [(), (1,)], FLOATS)
    format = scheme.format(request.dtype, inputs)
    order = column_order(checkpoint, f"{name}_g_idx", inputs, scheme)

    def read() -> QuantisedMatrix:
        packed, factor = as_bytes(codes()), float(global_scale().item())
        if divides and abs(factor) < np.finfo(np.float32).tiny:
            raise checkpoint.mismatch(
                global_name, f"is {factor}, and the weights are divided by it"
            )
        each_row = np.full((len(packed), 1), 1 / factor if divides else factor, np.float32)
        return format.from_bytes(packed, scales(), None, inputs, order, each_row)

    return PackedTensor(format, read, order)
