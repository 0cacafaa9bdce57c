"""Reads the checkpoints of NVIDIA's Model Optimizer: FP8, NVFP4, or either of them by module."""

import fnmatch

from jaxllm.models.loader.checkpoints import Checkpoint
from jaxllm.models.loader.quantisation.base import Fields, PackedTensor, Request, Scheme, spellings
from jaxllm.models.loader.quantisation.fp8 import Fp8
from jaxllm.models.loader.quantisation.nvfp4 import NVFP4, open_nvfp4
from pallas_kernels.quantised import Code

NAMES = "modelopt", "modelopt_fp4", "modelopt_mixed"
_FP8 = Scheme(Code.E4M3, float8_inputs=True)
_SCHEMES = {"fp8": _FP8, "fp8_per_channel_per_token": _FP8, "nvfp4": NVFP4, "w4a16_nvfp4": NVFP4}
_MIXED = "mixed_precision"
# `config_groups` repeats the rest for other tools. `kv_cache_dtype` decides about the KV cache.
_HARMLESS = (
    "config_groups producer quant_library group_size kv_cache_scheme kv_cache_quant_algo "
    "kv_cache_quantized_layers kv_cache_schema_version kv_cache_deployment_supported"
)


class ModelOpt(Fp8):
    """`weight` holds the codes, which `weight_scale` and, in NVFP4, `weight_scale_2` multiply."""

    def __init__(self, fields: Fields) -> None:
        super().__init__(Fields({}))
        if fields.get("quantization"):  # hf_quant_config.json has its settings one level down.
            fields = fields.within("quantization")
        self._of_all = _read_scheme(fields, _MIXED)
        self._by_module: dict[str, Scheme | None] = {}
        if self._of_all is None:
            modules = fields.within("quantized_layers")
            if not modules.names():
                raise fields.refusal("quantized_layers", "an object that has each module's format")
            for name in modules.names():
                self._by_module[name] = _read_scheme(own := modules.within(name))
                own.finish("group_size")
        self.skipped = [
            f"re:{fnmatch.translate(name)}" if "*" in name else name
            for name in fields.texts("ignore", "exclude_modules")
        ]
        self.quantises_head = bool(self.skipped or self._by_module)
        self.names = ("modelopt", "fp8") if self._of_all == _FP8 else NAMES
        fields.finish(_HARMLESS)

    def scheme(self, module: str) -> Scheme | None:
        """One entry may stand for all that is within a module, such as a layer's experts."""
        names = set() if self._of_all else spellings(module)
        while names and self._by_module.keys().isdisjoint(names):
            names = {name.rpartition(".")[0] for name in names if "." in name}
        listed = (self._by_module[name] for name in sorted(names) if name in self._by_module)
        return next(listed, self._of_all)

    def open(self, checkpoint: Checkpoint, request: Request, scheme: Scheme) -> PackedTensor:
        if scheme != NVFP4:
            return super().open(checkpoint, request, scheme)
        name = request.name
        return open_nvfp4(checkpoint, request, scheme, name, f"{name}_scale_2", divides=False)


def _read_scheme(fields: Fields, *others: str) -> Scheme | None:
    """Returns the scheme that `quant_algo` names, or None if it is one of `others`."""
    scheme = _SCHEMES.get(fields.choice("quant_algo", *_SCHEMES, *others))
    if scheme == NVFP4:
        fields.choice("group_size", NVFP4.group)
    return scheme
