"""Reads the NF4 checkpoints of bitsandbytes, with or without double quantisation."""

import json
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxllm.models.loader.checkpoints import Checkpoint
from jaxllm.models.loader.quantisation.base import (
    FLOATS,
    Fields,
    Method,
    PackedTensor,
    Request,
    Scheme,
)
from pallas_kernels.quantised import Code, QuantisedMatrix
from pallas_kernels.quantised.matrix import in_groups, pack, unpack

NF4 = Scheme(Code.NF4, 64)


class BitsAndBytes(Method):
    """`weight` holds the flattened matrix, the first code in a byte's upper half.

    Its blocks run on from one row into the next. Their scales are in `weight.absmax`.
    """

    names = ("bitsandbytes",)

    def __init__(self, fields: Fields) -> None:
        fields.empty("load_in_8bit", "_load_in_8bit")
        if fields.get("bnb_4bit_quant_type") != "nf4":  # The default is another type.
            raise fields.refusal("bnb_4bit_quant_type", "'nf4'")
        self.skipped = fields.texts("llm_int8_skip_modules")
        fields.finish(
            "load_in_4bit _load_in_4bit bnb_4bit_compute_dtype bnb_4bit_quant_storage "
            "bnb_4bit_use_double_quant llm_int8_threshold llm_int8_enable_fp32_cpu_offload "
            "llm_int8_has_fp16_weight"
        )

    def scheme(self, module: str) -> Scheme:
        return NF4

    def holds(self, checkpoint: Checkpoint, name: str) -> bool:
        return checkpoint.has(f"{name}.absmax")

    def open(self, checkpoint: Checkpoint, request: Request, scheme: Scheme) -> PackedTensor:
        name, inputs, size = request.name, request.inputs, math.prod(request.shape)
        block, nested = _read_state(checkpoint, request)
        table = checkpoint.typed(f"{name}.quant_map", [(16,)], ("F32",))()
        if not np.allclose(table, Code.NF4.values, rtol=0, atol=1e-7):
            raise checkpoint.mismatch(f"{name}.quant_map", "does not hold the values of NF4")
        # The bytes may be stored as a wider type, which training on several cards needs.
        length = -(-size // 2) // (checkpoint.dtype(name).itemsize if checkpoint.has(name) else 1)
        stored = checkpoint.typed(name, [(length, 1)], ("U8", *FLOATS))
        absmax = _open_absmax(checkpoint, name, -(-size // block), nested)
        format = Scheme(Code.NF4, math.gcd(block, inputs)).format(request.dtype, inputs)

        def read() -> QuantisedMatrix:
            packed: NDArray[Any] = stored().reshape(1, -1).view(np.uint8)
            packed = packed << 4 | packed >> 4
            if inputs % 2:
                codes = unpack(packed, 4)[0, :size].reshape(-1, inputs)
                packed = pack(in_groups(codes, inputs + 1)[:, 0], 4)
            rows, spread = size // inputs, absmax().repeat(block // format.group)
            scales = spread[: size // format.group].reshape(rows, -1)
            return format.from_bytes(packed.reshape(rows, -1), scales, None, inputs)

        return PackedTensor(format, read)


def _read_state(checkpoint: Checkpoint, request: Request) -> tuple[int, tuple[int, float] | None]:
    """Returns the size of a block, and that of a block of scales with their offset, if any."""
    name = f"{request.name}.quant_state.bitsandbytes__nf4"
    text = checkpoint.typed(name, None, ("U8",))().tobytes()
    try:
        state = json.loads(text)
        shape, block, nested = tuple(state["shape"]), int(state["blocksize"]), None
        if "nested_offset" in state:
            nested = int(state["nested_blocksize"]), float(state["nested_offset"])
    except (ValueError, KeyError, TypeError) as error:
        raise checkpoint.mismatch(name, f"is not the JSON of a quant_state ({error!r})") from error
    if shape != request.shape or block < 1 or (nested and nested[0] < 1):
        raise checkpoint.mismatch(name, f"says {state}, but the model needs {request.shape}")
    return block, nested


def _open_absmax(
    checkpoint: Checkpoint, name: str, blocks: int, nested: tuple[int, float] | None
) -> Callable[[], NDArray[Any]]:
    """Checks the scales' tensors, and returns a function that reads float32 [blocks]."""
    if not nested:
        return checkpoint.scales(f"{name}.absmax", [(blocks,)], ("F32",))
    read = checkpoint.typed(f"{name}.absmax", [(blocks,)], ("U8",))
    size, offset = nested
    table = checkpoint.scales(f"{name}.nested_quant_map", [(256,)], ("F32",))
    outer = checkpoint.scales(f"{name}.nested_absmax", [(-(-blocks // size),)], ("F32",))
    return lambda: table()[read()] * outer().repeat(size)[:blocks] + np.float32(offset)
