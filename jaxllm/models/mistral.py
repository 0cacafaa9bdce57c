"""Mistral: Llama with a sliding window."""

from typing import Any

from jaxllm.models.llama import Llama, LlamaVariant


class Mistral(Llama):
    model_type = "mistral"

    def layout(self, config: Any) -> LlamaVariant:
        return LlamaVariant(slides=True)
