"""Reads GPTQ checkpoints, as AutoGPTQ and GPTQModel write them."""

import re
from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxllm.models.loader.checkpoints import Checkpoint
from jaxllm.models.loader.quantisation.base import (
    FLOATS,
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
from pallas_kernels.quantised import QuantisedMatrix
from pallas_kernels.quantised.matrix import unpack

_LAYOUT_FIELDS = "checkpoint_format", "format"
# These describe the calibration, another library's kernels, or what the tensors show anyway.
HARMLESS = """
    act_group_aware activation autoround_version backend batch_size block_name_to_quantize
    cache_block_outputs damp_auto_increment damp_percent dataset desc_act exllama_config
    max_input_length meta method model_file_base_name model_name_or_path model_seqlen
    module_name_preceding_first_block modules_in_block_to_quantize mse pad_token_id static_groups
    sym tokenizer true_sequential use_cuda_fp16 use_exllama disable_exllama
    amp enable_alg_ext enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input
    gradient_accumulate_steps iters low_gpu_mem_usage lr minmax_lr nsamples provider
    quant_block_list scale_dtype seqlen to_quant_block_names train_bs use_quant_input
"""


class Gptq(Method):
    """`qweight` [in / 8, out] and `qzeros` [groups, out / 8] hold 4-bit codes, the lowest first."""

    names: Collection[str] = "gptq", "gptq_marlin", "auto_gptq", "moe_wna16"

    def __init__(self, fields: Fields) -> None:
        layouts = {fields.choice(name, None, "gptq", "gptq_v2") for name in _LAYOUT_FIELDS}
        if layouts >= {"gptq", "gptq_v2"}:
            raise fields.refusal("format", "only the same as checkpoint_format")
        self._zero_offset = int("gptq_v2" not in layouts)  # The first version stores one less.
        # GPTQModel takes those ones off a whole word at once, so a zero borrows from the next.
        self._borrows = "gptqmodel" in str(fields.get("meta")).lower()
        fields.empty("is_marlin_format")
        self._read_common(fields, 4, 8)
        fields.finish(HARMLESS)

    def _read_common(self, fields: Fields, *bits: int) -> None:
        """Reads the fields that AWQ has too. `dynamic` gives some modules settings of their own."""
        fields.choice("pack_dtype", "int32")
        fields.choice("data_type", "int")
        fields.empty("rotation", "adapter")
        self.quantises_head = bool(fields.get("lm_head"))
        self.skipped = fields.texts("modules_to_not_convert")
        usual, group = fields.choice("bits", *bits), fields.size("group_size", 128)
        # With static groups, the calibration's order leaves each column in its own group.
        static, shuffled = fields.get("static_groups"), fields.get("desc_act", False)
        self._usual = Scheme(INTEGERS[usual], group, 1, "float16", shuffled and not static)
        dynamic = fields.within("dynamic")
        self._special: list[tuple[re.Pattern[str], Scheme | None]] = []
        for key in dynamic.names():
            try:
                pattern = re.compile(key.removeprefix("-:").removeprefix("+:"))
            except re.error:
                raise dynamic.refusal(key, "named only by a regular expression") from None
            own, scheme = dynamic.within(key), None
            if not key.startswith("-:"):
                code = INTEGERS[own.choice("bits", *dict.fromkeys((usual, *bits)))]
                scheme = self._usual._replace(code=code, group=own.size("group_size", group))
                scheme = scheme._replace(shuffled=own.get("desc_act", shuffled) and not static)
                own.finish(HARMLESS)
            self._special.append((pattern, scheme))

    def scheme(self, module: str) -> Scheme | None:
        names = spellings(module)
        found = (own for pattern, own in self._special if any(map(pattern.match, names)))
        return next(found, self._usual)

    def holds(self, checkpoint: Checkpoint, name: str) -> bool:
        return checkpoint.has(f"{name.removesuffix('.weight')}.qweight")

    def open(self, checkpoint: Checkpoint, request: Request, scheme: Scheme) -> PackedTensor:
        module, (outputs, inputs), bits = request.module, request.shape[-2:], scheme.code.bits
        groups = -(-inputs // (scheme.group or inputs))
        words = checkpoint.typed(
            f"{module}.qweight", [(-(-inputs * bits // 32), outputs)], ("I32",)
        )
        zeros = checkpoint.typed(f"{module}.qzeros", [(groups, -(-outputs * bits // 32))], ("I32",))
        scales = checkpoint.scales(f"{module}.scales", [(groups, outputs)], FLOATS)
        format = scheme.format(request.dtype, inputs, checkpoint.dtype(f"{module}.scales").name)
        order = column_order(checkpoint, f"{module}.g_idx", inputs, scheme)

        def read() -> QuantisedMatrix:
            own = self._zeros(zeros(), bits)[:, :outputs]
            return format.from_bytes(as_bytes(words().T), scales().T, own.T, inputs, order)

        return PackedTensor(format, read, order)

    def _zeros(self, words: NDArray[Any], bits: int) -> NDArray[Any]:
        """Unpacks `qzeros`. A zero is itself a code, so the largest stored value came from -1."""
        if self._borrows:
            ones = (2**32 - 1) // (2**bits - 1) * self._zero_offset
            return unpack(as_bytes(words.view(np.uint32) + np.uint32(ones)), bits)  # type: ignore[no-any-return]
        return (unpack(as_bytes(words), bits) + self._zero_offset) & 2**bits - 1  # type: ignore[no-any-return]
