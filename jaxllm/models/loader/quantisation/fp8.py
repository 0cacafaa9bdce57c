"""Reads FP8 checkpoints, with a scale for each tensor, row or block."""

from collections.abc import Collection

import numpy as np

from jaxllm.models.loader.checkpoints import Checkpoint
from jaxllm.models.loader.quantisation import scale_grids
from jaxllm.models.loader.quantisation.base import Fields, Method, PackedTensor, Request, Scheme
from jaxllm.models.loader.quantisation.gptq import HARMLESS
from pallas_kernels.quantised import Code, QuantisedMatrix


class Fp8(Method):
    """`weight` is e4m3, and is multiplied by `weight_scale` or, for all its name, `_scale_inv`.

    Only GPTQModel's checkpoints are divided by it, and their configuration says so.
    """

    names: Collection[str] = ("fp8",)

    def __init__(self, fields: Fields) -> None:
        fields.choice("fmt", "e4m3")
        fields.choice("format", "float8_e4m3fn", "e4m3", "fp8")
        fields.choice("weight_scale_method", "row", "tensor", "block")
        fields.choice("expert_dtype", "fp8")
        activations = fields.choice("activation_scheme", None, "dynamic", "static")
        self._divides = fields.choice("weight_scale_semantics", None, "inverse") == "inverse"
        rows, group = fields.block("weight_block_size") or (1, None)
        self._scheme = Scheme(Code.E4M3, group, rows, float8_inputs=bool(activations))
        self.skipped = fields.texts("ignored_layers", "modules_to_not_convert")
        fields.finish(
            f"{HARMLESS} scale_fmt dequantize modules_to_convert activation_scale_ub "
            "kv_cache_scheme weight_per_tensor act_per_tensor bits group_size lm_head pack_dtype "
            "checkpoint_format"
        )

    def scheme(self, module: str) -> Scheme | None:
        return self._scheme

    def holds(self, checkpoint: Checkpoint, name: str) -> bool:
        return checkpoint.has(name) and checkpoint.dtype(name).itemsize == 1

    def open(self, checkpoint: Checkpoint, request: Request, scheme: Scheme) -> PackedTensor:
        usual, other = f"{request.name}_scale", f"{request.name}_scale_inv"
        usual, other = (other, usual) if scheme.group else (usual, other)
        name = other if checkpoint.has(other) and not checkpoint.has(usual) else usual
        codes = scale_grids.open_float8(checkpoint, request.name, request.shape)
        scales, scale_dtype = scale_grids.open_scales(checkpoint, name, request, scheme)
        format = scheme.format(
            request.dtype, request.inputs, "float32" if self._divides else scale_dtype
        )

        def read() -> QuantisedMatrix:
            factors = 1 / scales().astype(np.float32) if self._divides else scales()
            return format.from_bytes(codes(), factors, None, request.inputs)

        return PackedTensor(format, read)
