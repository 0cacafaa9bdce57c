"""Provides vLLM's helpers for scripts that fetch pictures, or send them to a server."""

import base64
import io
import os

from PIL import Image

from jaxllm.multimodal.image import WHITE, as_shown
from jaxllm.multimodal.sources import Source
from jaxllm.multimodal.urls import Access

__all__ = ["encode_image_base64", "encode_image_url", "fetch_image"]


def fetch_image(image_url: str | os.PathLike[str]) -> Image.Image:
    """Returns the picture at a URL or a path, upright and in RGB."""
    source = Source(image_url, copies=False)
    source.inspect(Access(), WHITE)
    return source.image(WHITE)


def encode_image_base64(image: Image.Image, *, format: str = "PNG") -> str:
    as_shown(image).save(buffer := io.BytesIO(), format)
    return base64.b64encode(buffer.getvalue()).decode()


def encode_image_url(image: Image.Image, *, format: str = "PNG") -> str:
    """Returns a data: URL of the picture, for an `image_url` part."""
    return f"data:image/{format.lower()};base64,{encode_image_base64(image, format=format)}"
