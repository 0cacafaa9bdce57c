"""Mistral: Llama with a sliding window."""

from typing import Any

from jaxllm.models.llama import Layout, Llama


class Mistral(Llama):
    model_type = "mistral"

    def layout(self, config: Any) -> Layout:
        return Layout(slides=True)
