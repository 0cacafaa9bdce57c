"""Picks the reader that a configuration names."""

from collections.abc import Callable
from typing import Any

from jaxllm.errors import invalid
from jaxllm.models.loader.quantisation import modelopt, relabelled, saved
from jaxllm.models.loader.quantisation.awq import Awq
from jaxllm.models.loader.quantisation.base import Fields, Method
from jaxllm.models.loader.quantisation.bitsandbytes import BitsAndBytes
from jaxllm.models.loader.quantisation.compressed_tensors import CompressedTensors
from jaxllm.models.loader.quantisation.fp8 import Fp8
from jaxllm.models.loader.quantisation.gptq import Gptq
from jaxllm.models.loader.quantisation.mxfp4 import Mxfp4
from jaxllm.models.loader.quantisation.planning import ON_LOADING

CONFIG_FIELDS = "quantization_config", "compression_config"  # The second is an older name.
_METHODS: dict[str, Callable[[Fields], Method]] = {
    "awq": Awq,
    "gptq": Gptq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "mxfp4": Mxfp4,
    "bitsandbytes": BitsAndBytes,
    "auto-round": relabelled.auto_round,
    **dict.fromkeys(modelopt.NAMES, modelopt.ModelOpt),
    saved.METHOD: saved.Saved,
}


def method_for(hf_config: Any, quantization: str | None) -> Method | None:
    """Returns the reader of a quantised checkpoint, or None. `quantization` must agree with it."""
    field = next((name for name in CONFIG_FIELDS if getattr(hf_config, name, None)), None)
    if field is None:
        if quantization not in (None, *ON_LOADING):
            rule = f"be one of {[None, *ON_LOADING]}, as config.json has no quantization_config"
            raise invalid("quantization", quantization, rule)
        return None
    fields = Fields(getattr(hf_config, field), field)
    implied = "modelopt" if "quant_algo" in fields.names() else None  # It may leave its name out.
    if (name := str(fields.get("quant_method", implied)).lower()) not in _METHODS:
        raise fields.refusal("quant_method", ", ".join(list(_METHODS)[:-1]))
    method = _METHODS[name](fields)
    if quantization not in (None, *method.names):
        rule = f"be unset or one of {list(method.names)}, as the checkpoint is already quantised"
        raise invalid("quantization", quantization, rule)
    return method
