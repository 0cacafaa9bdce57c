"""Which family serves a checkpoint."""

from collections.abc import Mapping
from typing import Any

from jaxllm.errors import unsupported
from jaxllm.models.decoder import Decoder
from jaxllm.models.gpt2 import GPT2
from jaxllm.models.llama import Llama
from jaxllm.models.qwen2 import Qwen2

# By architecture: the `model_type` whose configuration it reads, and the module.
_FAMILIES: Mapping[str, tuple[str, type[Decoder]]] = {
    "LlamaForCausalLM": ("llama", Llama),
    "Qwen2ForCausalLM": ("qwen2", Qwen2),
    "GPT2LMHeadModel": ("gpt2", GPT2),
}


def family_for(config: Mapping[str, Any]) -> tuple[str, type[Decoder]]:
    """Takes the contents of config.json. Without `architectures`, `model_type` decides."""
    names = config.get("architectures")
    for name, (model_type, family) in _FAMILIES.items():
        if name in names if names else model_type == config.get("model_type"):
            return model_type, family
    field = "architectures" if names else "model_type"
    raise unsupported(field, config.get(field), f"The supported ones are {', '.join(_FAMILIES)}.")
