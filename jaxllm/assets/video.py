"""Lets vLLM's examples import their sample video, which only those about video then use."""

from typing import Any

from jaxllm.errors import unsupported

__all__ = ["VideoAsset"]


class VideoAsset:
    def __init__(self, name: str, *_: Any, **__: Any) -> None:
        raise unsupported("video", name, "Give some of its frames as pictures.")
