"""Mistral: Llama with a sliding window."""

from typing import Any

from jaxllm.models.llama import Llama, LlamaVariant


class Mistral(Llama):
    """The Mistral family, which has no biases and may have a sliding window."""

    model_type = "mistral"

    def layout(self, config: Any) -> LlamaVariant:
        return LlamaVariant(slides=True)
