"""Reads the checkpoints of llm-compressor: packed integers, int8, FP8 and NVFP4."""

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxllm.models.loader.checkpoints import Checkpoint
from jaxllm.models.loader.quantisation import scale_grids
from jaxllm.models.loader.quantisation.base import (
    INTEGERS,
    Fields,
    Method,
    PackedTensor,
    Request,
    Scheme,
    as_bytes,
    column_order,
    spellings,
)
from jaxllm.models.loader.quantisation.nvfp4 import NVFP4, open_nvfp4
from pallas_kernels.quantised import Code, QuantisedMatrix
from pallas_kernels.quantised.matrix import pack, unpack

_LAYOUTS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
    "nvfp4-pack-quantized",
)


class CompressedTensors(Method):
    """`weight_packed` [out, in / 8] holds 4-bit codes, the lowest first, or `weight` one each."""

    names = ("compressed-tensors",)

    def __init__(self, fields: Fields) -> None:
        fields.empty("transform_config", "moe_sparsity_config")
        fields.within("sparsity_config").choice("format", "dense")
        self.skipped, groups = fields.texts("ignore"), fields.within("config_groups")
        self._targets: list[tuple[str, Scheme]] = []
        self._asymmetric: set[Scheme] = set()
        for group in map(groups.within, groups.names()):
            if group.get("weights"):
                group.choice("format", *_LAYOUTS)
                scheme = self._read_scheme(group.within("weights"))
                inputs = group.within("input_activations")
                if scheme.code is Code.E4M3 and inputs.get("type") == "float":
                    scheme = scheme._replace(float8_inputs=True)
                self._targets += [(target, scheme) for target in _targets(group)]
                group.finish("output_activations")
        # A name goes before a pattern, and that before a class such as Linear. The
        # library takes patterns in the order of their text.
        self._targets.sort(key=lambda pair: (pair[0][:1].isupper(), "re:" in pair[0], pair[0]))
        fields.choice("format", *_LAYOUTS, "mixed-precision", *["dense"] * (not self._targets))
        self.quantises_head = bool(self.skipped) or any(t == "lm_head" for t, _ in self._targets)
        fields.finish("kv_cache_scheme quantization_status global_compression_ratio version")

    def _read_scheme(self, fields: Fields) -> Scheme:
        is_float = fields.choice("type", "int", "float") == "float"
        bits = fields.choice("num_bits", 8, 4)
        is_nvfp4 = is_float and bits == 4
        strategies = (
            ("tensor_group",) if is_nvfp4 else (None, "tensor", "channel", "group", "block")
        )
        strategy = fields.choice("strategy", *strategies)
        fields.empty("dynamic", "sub_block_structure")
        rows, group = 1, fields.size("group_size")
        if (block := fields.block("block_structure")) and strategy in (None, "block"):
            rows, group = block
        shuffled = fields.get("actorder") in (True, "group", "dynamic")
        scheme = Scheme(
            Code.E4M3 if is_float else INTEGERS[bits], group, rows, "bfloat16", shuffled
        )
        if is_nvfp4:
            fields.choice("group_size", NVFP4.group)
            scheme = NVFP4._replace(shuffled=shuffled)
        if not fields.choice("symmetric", *((True,) if is_float else (True, False))):
            self._asymmetric.add(scheme)
        fields.finish("observer observer_kwargs scale_dtype zp_dtype")
        return scheme

    def scheme(self, module: str) -> Scheme | None:
        names = spellings(module)
        for target, scheme in self._targets:
            if target.startswith("re:") and any(re.match(target[3:], name) for name in names):
                return scheme
            if target in names or target == ("Embedding" if "embed_" in module else "Linear"):
                return scheme
        return None

    def holds(self, checkpoint: Checkpoint, name: str) -> bool:
        is_narrow = checkpoint.has(name) and checkpoint.dtype(name).itemsize == 1
        return is_narrow or checkpoint.has(f"{name}_packed")

    def open(self, checkpoint: Checkpoint, request: Request, scheme: Scheme) -> PackedTensor:
        name, inputs = request.name, request.inputs
        if scheme.code is NVFP4.code:
            names = f"{name}_packed", f"{name}_global_scale"
            return open_nvfp4(checkpoint, request, scheme, *names, divides=True)
        codes = _open_codes(checkpoint, request, scheme.code)
        scales, scale_dtype = scale_grids.open_scales(checkpoint, f"{name}_scale", request, scheme)
        format = scheme.format(request.dtype, inputs, scale_dtype)
        order = column_order(checkpoint, f"{name}_g_idx", inputs, scheme)
        zeros = self._open_zeros(checkpoint, request, scheme)

        def read() -> QuantisedMatrix:
            return format.from_bytes(codes(), scales(), zeros(), inputs, order)

        return PackedTensor(format, read, order)

    def _open_zeros(
        self, checkpoint: Checkpoint, request: Request, scheme: Scheme
    ) -> Callable[[], Any]:
        """Checks the zero points, and returns a function that reads them as codes."""
        name, (*lead, rows, inputs) = f"{request.name}_zero_point", request.shape
        bits, groups = scheme.code.bits, -(-inputs // (scheme.group or inputs))
        if not scheme.code.is_integer:
            return lambda: None
        if scheme not in self._asymmetric and not checkpoint.has(name):
            return lambda: np.full((math.prod(lead) * rows, groups), 2 ** (bits - 1), np.uint8)
        if checkpoint.has(name) and checkpoint.dtype(name) == np.int8:
            plain = checkpoint.typed(name, scale_grids.grid_shapes(request, scheme), ("I8",))
            return lambda: _unsigned(scale_grids.by_row(plain(), request, scheme), bits)
        words = checkpoint.typed(name, [(*lead, -(-rows * bits // 32), groups)], ("I32",))

        def unpacked() -> NDArray[np.uint8]:
            zeros = unpack(as_bytes(words().swapaxes(-1, -2)), bits)[:, :rows]
            return zeros.reshape(-1, groups, rows).swapaxes(1, 2).reshape(-1, groups)  # type: ignore[no-any-return]

        return unpacked


def _targets(group: Fields) -> list[str]:
    targets = group.texts("targets")
    try:
        [re.compile(target[3:]) for target in targets if target.startswith("re:")]
    except re.error:
        raise group.refusal("targets", "names, classes and regular expressions") from None
    return targets


def _open_codes(checkpoint: Checkpoint, request: Request, code: Code) -> Callable[[], Any]:
    """Checks the matrix's own tensor, and returns a function that reads its packed codes."""
    name, (*lead, inputs) = request.name, request.shape
    if code is Code.E4M3:
        return scale_grids.open_float8(checkpoint, name, request.shape)
    if not checkpoint.has(f"{name}_packed"):
        plain = checkpoint.typed(name, [request.shape], ("I8",))
        return lambda: pack(_unsigned(plain().reshape(-1, inputs), code.bits), code.bits)
    words = checkpoint.typed(f"{name}_packed", [(*lead, -(-inputs * code.bits // 32))], ("I32",))
    if checkpoint.has(f"{name}_shape"):
        shape = tuple(checkpoint.typed(f"{name}_shape", None, ("I64", "I32"))().ravel().tolist())
        if shape != request.shape:
            problem = f"says {shape}, but the configuration needs {request.shape}"
            raise checkpoint.mismatch(f"{name}_shape", problem)
    return lambda: as_bytes(words())


def _unsigned(values: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    """Shifts signed integers of so many bits up, so that the lowest becomes 0."""
    return values.view(np.uint8) + np.uint8(2 ** (bits - 1))
