"""Qwen2 and Qwen2.5: Llama with biases on Q, K and V."""

from typing import Any

from jax.typing import DTypeLike

from jaxllm.errors import unsupported
from jaxllm.models.llama import Biases, Llama


class Qwen2(Llama):
    def __init__(self, config: Any, dtype: DTypeLike) -> None:
        if "sliding_attention" in config.layer_types:
            raise unsupported("use_sliding_window", True, "Every layer must use full attention.")
        super().__init__(config, dtype)

    @staticmethod
    def biases(config: Any) -> Biases:
        return Biases(qkv=True, output=False, mlp=False)
