"""Gemma 3's tower, which sees a picture as one square, and on request some crops of it too."""

import functools
import math
from typing import Any, ClassVar

import jax
from jax.typing import DTypeLike

from jaxllm._utils.checks import check_integer, check_number, check_switch
from jaxllm._utils.flax import nnx
from jaxllm.models.layers.common import LayerNorm, Matrix, Module, RMSNorm, weight
from jaxllm.models.vision.processor import (
    Layout,
    Processor,
    Spell,
    blank,
    check_positive,
)
from jaxllm.models.vision.siglip import SiglipTower
from jaxllm.multimodal.inputs import Grid, Pixels

_CROPPING = {
    "pan_and_scan_min_crop_size": 256,
    "pan_and_scan_max_num_crops": 4,
    "pan_and_scan_min_ratio_to_activate": 1.2,
}
_MOST_CROPS = 64


class Projection(Matrix):
    def __init__(self, inputs: int, outputs: int, dtype: DTypeLike) -> None:
        name = "multi_modal_projector.mm_input_projection_weight"
        self.weight = weight({name: outputs}, inputs, dtype=dtype, transposed=True)


class Projector(Module):
    """Averages each token's patches, and projects the result."""

    def __init__(self, config: Any, merge: int, dtype: DTypeLike) -> None:
        hidden, eps = config.vision_config.hidden_size, config.vision_config.layer_norm_eps
        self.patches = merge**2
        self.patch_norm = LayerNorm("vision_tower.post_layernorm", hidden, eps)
        self.norm = RMSNorm("multi_modal_projector.mm_soft_emb_norm", hidden, eps, offset=1.0)
        self.projection = Projection(hidden, config.text_config.hidden_size, dtype)

    def __call__(self, x: jax.Array) -> jax.Array:
        pooled = self.patch_norm(x).reshape(-1, self.patches, x.shape[1]).mean(axis=1)
        return self.projection.matmul(self.norm(pooled), x.dtype)


class Gemma3Tower(SiglipTower):
    layer_prefix = "vision_tower.encoder.layers.{}."
    spare, two_way = ("vision_tower.head.",), "all"

    def __init__(self, config: Any, dtype: DTypeLike) -> None:
        vision = config.vision_config
        merge = vision.image_size // vision.patch_size // math.isqrt(config.mm_tokens_per_image)
        self.build_encoder("vision_tower", vision, merge, dtype)
        self.mergers = nnx.List([Projector(config, merge, dtype)])


class Gemma3Processor(Processor):
    class_name = "Gemma3ImageProcessorPil"
    options: ClassVar = {
        "do_pan_and_scan": check_switch,
        "pan_and_scan_min_crop_size": check_positive,
        "pan_and_scan_max_num_crops": lambda name, value: check_integer(
            name, value, 1, _MOST_CROPS
        ),
        "pan_and_scan_min_ratio_to_activate": lambda name, value: check_number(name, value, 0),
    }

    @functools.cached_property
    def _cropping(self) -> dict[str, Any]:
        return {name: type(own)(self.fields.get(name, own)) for name, own in _CROPPING.items()}

    @property
    def largest_view(self) -> int:
        return int(self.config.mm_tokens_per_image)

    def placeholder(self, spell: Spell) -> str:
        return spell(self.config.boi_token_id)

    def layout(self, height: int, width: int, spell: Spell) -> Layout:
        whole = self.layout_of(self.grid_of_embeds(0), spell)
        crops = self.pillow.do_pan_and_scan and len(
            self.pillow.pan_and_scan(blank(height, width), **self._cropping)
        )
        if not crops:
            return whole
        # The model was trained with these words.
        lead = f"Here is the original image {whole.text} and here are some crops to help you see"
        return Layout(whole.grids * (crops + 1), " ".join([lead, "better", *[whole.text] * crops]))

    def layout_of(self, grid: Grid, spell: Spell) -> Layout:
        ids = self.config.boi_token_id, self.config.image_token_id, self.config.eoi_token_id
        return Layout((self.grid_of_embeds(0),), f"\n\n{''.join(map(spell, ids))}\n\n")

    def grid_of_embeds(self, tokens: int) -> Grid:
        return Grid(*[math.isqrt(self.largest_view)] * 2)

    def views(self, image: Any) -> list[Pixels]:
        return self._unnormalised(image, **self._cropping)
