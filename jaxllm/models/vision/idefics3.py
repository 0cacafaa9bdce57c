"""Idefics3 and SmolVLM, which see a picture as tiles, and then once more as a whole."""

import math
from typing import Any, ClassVar

import jax
from jax.typing import DTypeLike

from jaxllm._utils.checks import check_switch
from jaxllm._utils.flax import nnx
from jaxllm.errors import invalid
from jaxllm.models.layers.common import LayerNorm, Linear, Module
from jaxllm.models.vision.processor import Layout, Processor, Spell, blank, check_sides
from jaxllm.models.vision.siglip import SiglipTower
from jaxllm.multimodal.inputs import Grid, Pixels

_EDGE = "<fake_token_around_image>"


class Connector(Module):
    """Joins each token's patches end to end, which is the "pixel shuffle", and projects them."""

    def __init__(self, config: Any, dtype: DTypeLike) -> None:
        vision = config.vision_config
        self.width = vision.hidden_size * config.scale_factor**2
        name, eps = "connector.modality_projection.proj", vision.layer_norm_eps
        self.norm = LayerNorm("vision_model.post_layernorm", vision.hidden_size, eps)
        self.projection = Linear(self.width, {name: config.text_config.hidden_size}, dtype)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.projection(self.norm(x).reshape(-1, self.width), wide=True)


class Idefics3Tower(SiglipTower):
    layer_prefix = "vision_model.encoder.layers.{}."

    def __init__(self, config: Any, dtype: DTypeLike) -> None:
        self.build_encoder("vision_model", config.vision_config, config.scale_factor, dtype)
        self.mergers = nnx.List([Connector(config, dtype)])


class Idefics3Processor(Processor):
    class_name = "Idefics3ImageProcessorPil"
    options: ClassVar = {
        "do_image_splitting": check_switch,
        **dict.fromkeys(("size", "max_image_size"), check_sides("longest_edge")),
    }
    how_to_shrink = "Pass mm_processor_kwargs={'do_image_splitting': False}, or a smaller 'size'"

    @property
    def _tile(self) -> int:
        """The side of a tile, in tokens."""
        return int(self.config.vision_config.image_size // self.geometry.unit)

    @property
    def largest_view(self) -> int:
        return self._tile**2

    def layout(self, height: int, width: int, spell: Spell) -> Layout:
        from transformers.models.idefics3 import image_processing_pil_idefics3 as sizes

        own, side = self.pillow, self.config.vision_config.image_size
        if own.max_image_size["longest_edge"] != side:
            raise invalid("max_image_size", own.max_image_size, f"be the tower's, {side}")
        tiles = [1, 1]
        if own.do_image_splitting:
            # The longer side is rounded up to whole tiles, and the other follows it.
            sides = sizes.get_resize_output_image_size(blank(height, width), own.size.longest_edge)
            height, width = sides
            longer = math.ceil(max(sides) / side) * side
            ratio = width / height
            sides = (int(longer / ratio), longer) if ratio >= 1 else (longer, int(longer * ratio))
            tiles = [math.ceil(each / side) for each in sides]
        return self.layout_of(Grid(*(count * self._tile for count in tiles)), spell)

    def layout_of(self, grid: Grid, spell: Spell) -> Layout:
        token, (rows, columns) = self.placeholder(spell), (each // self._tile for each in grid)
        text, views = f"{_EDGE}<global-img>{token}{_EDGE}", 1
        if rows * columns > 1:
            lines = (
                "".join(f"{_EDGE}<row_{row + 1}_col_{n + 1}>{token}" for n in range(columns))
                for row in range(rows)
            )
            text, views = "\n".join([*lines, "", text]), rows * columns + 1
        return Layout((Grid(self._tile, self._tile),) * views, text)

    def grid_of_embeds(self, tokens: int) -> Grid | None:
        return Grid(self._tile, self._tile) if tokens == self.largest_view else None

    def views(self, image: Any) -> list[Pixels]:
        return self._unnormalised(image, do_pad=False)
