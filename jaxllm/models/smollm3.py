"""SmolLM3: Llama in which some layers have no rotary embedding."""

import dataclasses
from typing import Any

import jax
from jax.typing import DTypeLike

from jaxllm._utils.flax import nnx
from jaxllm.errors import invalid
from jaxllm.models.llama import Llama, LlamaLayer, LlamaVariant


class SmolLM3Layer(LlamaLayer):
    rotates = True
    splits = LlamaLayer.splits

    def prepare_qkv(self, heads: jax.Array, turns: jax.Array) -> list[jax.Array]:
        return super().prepare_qkv(heads, turns) if self.rotates else self.split_heads(heads)


class SmolLM3(Llama):
    """The SmolLM3 family."""

    model_type = "smollm3"
    layer_class = SmolLM3Layer
    layers: nnx.List[SmolLM3Layer]  # type: ignore[assignment]

    def __init__(self, config: Any, dtype: DTypeLike) -> None:
        super().__init__(config, dtype)
        if len(flags := config.no_rope_layers) < len(self.layers):
            raise invalid("no_rope_layers", flags, "have an entry for each layer")
        for layer, flag in zip(self.layers, flags, strict=False):
            layer.rotates = bool(flag)  # Despite the field's name, 1 means that the layer rotates.

    def layout(self, config: Any) -> LlamaVariant:
        return dataclasses.replace(super().layout(config), slides=True)
