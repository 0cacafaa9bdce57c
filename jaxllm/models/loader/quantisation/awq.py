"""Reads AWQ checkpoints, as AutoAWQ and GPTQModel write them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxllm.models.loader.checkpoints import Checkpoint
from jaxllm.models.loader.quantisation.base import (
    FLOATS,
    Fields,
    PackedTensor,
    Request,
    Scheme,
    as_bytes,
)
from jaxllm.models.loader.quantisation.gptq import HARMLESS, Gptq
from pallas_kernels.quantised import QuantisedMatrix
from pallas_kernels.quantised.matrix import unpack

_NIBBLES = 0, 4, 1, 5, 2, 6, 3, 7  # The nibble of a word that holds each of its eight outputs.


class Awq(Gptq):
    """`qweight` [in, out / 8] and `qzeros` [groups, out / 8] hold eight outputs in each word.

    It has the configuration and the tensors' names of GPTQ, and another layout.
    """

    names = "awq", "awq_marlin", "auto_awq", "moe_wna16"

    def __init__(self, fields: Fields) -> None:
        for name in ("version", "format", "checkpoint_format"):
            fields.choice(name, "gemm")
        if fields.get("backend") == "llm-awq":
            raise fields.refusal("backend", "any other")
        self._read_common(fields, 4)
        fields.finish(f"{HARMLESS} zero_point do_fuse fuse_max_seq_len modules_to_fuse")

    def open(self, checkpoint: Checkpoint, request: Request, scheme: Scheme) -> PackedTensor:
        module, (outputs, inputs) = request.module, request.shape[-2:]
        groups, width = -(-inputs // (scheme.group or inputs)), -(-outputs // 8)
        words = checkpoint.typed(f"{module}.qweight", [(inputs, width)], ("I32",))
        zeros = checkpoint.typed(f"{module}.qzeros", [(groups, width)], ("I32",))
        scales = checkpoint.scales(f"{module}.scales", [(groups, outputs)], FLOATS)
        format = scheme.format(request.dtype, inputs, checkpoint.dtype(f"{module}.scales").name)

        def read() -> QuantisedMatrix:
            own = unpack(as_bytes(zeros()), 4).reshape(groups, width, 8)[..., _NIBBLES]
            own = own.reshape(groups, -1)[:, :outputs]
            return format.from_bytes(_by_output(words())[:outputs], scales().T, own.T, inputs)

        return PackedTensor(format, read)


def _by_output(words: NDArray[Any]) -> NDArray[np.uint8]:
    """Repacks words [in, out / 8] as bytes [out, in / 2].

    Each 8 by 8 block of codes is transposed within its words, in three rounds of exchanges. That
    takes a fraction of the time of unpacking them.
    """
    words = np.pad(words.view(np.uint32), ((0, -len(words) % 8), (0, 0)))
    for distance, mask in (4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F):
        low, high = words.reshape(-1, 2, distance, words.shape[1]).swapaxes(0, 1)
        change = (low >> 4 * distance ^ high) & mask
        high ^= change
        low ^= change << 4 * distance
    blocks = words.reshape(-1, 8, words.shape[1])[:, _NIBBLES]  # [in / 8, output, out / 8]
    return as_bytes(blocks.transpose(2, 1, 0))
