"""Provides vLLM's sample pictures."""

import dataclasses
import os
from pathlib import Path

from PIL import Image

from jaxllm.multimodal.utils import fetch_image

__all__ = ["ImageAsset"]

_BUCKET = "https://vllm-public-assets.s3.us-west-2.amazonaws.com/vision_model_images"


@dataclasses.dataclass(frozen=True)
class ImageAsset:
    """Names a picture, such as "cherry_blossom" or "stop_sign"."""

    name: str

    @property
    def pil_image(self) -> Image.Image:
        """Returns the copy in vLLM's cache, or else downloads the picture from vLLM's bucket."""
        cache = os.environ.get("VLLM_ASSETS_CACHE", "~/.cache/vllm/assets")
        kept = Path(cache, "vllm_public_assets", f"{self.name}.jpg").expanduser()
        return fetch_image(str(kept) if kept.is_file() else f"{_BUCKET}/{kept.name}")
