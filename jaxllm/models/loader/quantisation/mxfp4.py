"""Reads the experts of gpt-oss, which are in MXFP4."""

from jaxllm.models.loader.checkpoints import Checkpoint
from jaxllm.models.loader.quantisation import scale_grids
from jaxllm.models.loader.quantisation.base import (
    Fields,
    Method,
    PackedTensor,
    Request,
    Scheme,
    as_bytes,
)
from pallas_kernels.quantised import Code, QuantisedMatrix

_GROUP = 32


class Mxfp4(Method):
    """`_blocks` holds 4-bit floats, the first in a byte's lower half. `_scales` has exponents."""

    names = "mxfp4", "gpt_oss_mxfp4"

    def __init__(self, fields: Fields) -> None:
        self.skipped = fields.texts("modules_to_not_convert")
        fields.finish("dequantize")

    def scheme(self, module: str) -> Scheme | None:
        return Scheme(Code.E2M1, _GROUP, scale_dtype="bfloat16") if ".experts." in module else None

    def holds(self, checkpoint: Checkpoint, name: str) -> bool:
        return checkpoint.has(f"{name}_blocks")

    def open(self, checkpoint: Checkpoint, request: Request, scheme: Scheme) -> PackedTensor:
        name, (*lead, inputs) = request.name, request.shape
        groups = -(-inputs // _GROUP)
        blocks = checkpoint.typed(f"{name}_blocks", [(*lead, groups, _GROUP // 2)], ("U8",))
        scales, scale_dtype = scale_grids.open_scales(checkpoint, f"{name}_scales", request, scheme)
        format = scheme.format(request.dtype, inputs, scale_dtype)

        def read() -> QuantisedMatrix:
            return format.from_bytes(as_bytes(blocks().reshape(*lead, -1)), scales(), None, inputs)

        return PackedTensor(format, read)
