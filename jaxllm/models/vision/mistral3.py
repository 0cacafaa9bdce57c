"""Mistral 3's tower, Pixtral, which sees a picture in one piece."""

import functools
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxllm._utils.flax import nnx
from jaxllm.errors import unsupported
from jaxllm.models.layers.common import Linear, Module, RMSNorm, activation
from jaxllm.models.vision.base import (
    Coordinates,
    Geometry,
    LayerNames,
    PatchConvolution,
    Tower,
    VisionLayer,
    axial_turns,
    tower_dims,
)
from jaxllm.models.vision.llava import projector, used_layers
from jaxllm.models.vision.processor import Layout, Processor, Spell, blank, check_sides
from jaxllm.multimodal.inputs import Grid

_EPS = 1e-5
_NAMES = LayerNames(
    ("attention_norm", "ffn_norm"),
    ("attention.q_proj", "attention.k_proj", "attention.v_proj"),
    "attention.o_proj",
    ("feed_forward.gate_proj", "feed_forward.up_proj", "feed_forward.down_proj"),
)


class PatchEmbedding(Module):
    def __init__(self, vision: Any, head_dim: int, dtype: DTypeLike) -> None:
        hidden, patch = vision.hidden_size, vision.patch_size
        name = "vision_tower.patch_conv"
        self.patches = PatchConvolution(name, hidden, patch, patch, dtype=dtype, bias=False)
        self.norm = RMSNorm("vision_tower.ln_pre", hidden, _EPS)
        # Rows take the even frequencies, and columns the odd ones.
        theta = float(vision.rope_parameters["rope_theta"])
        every = (theta ** -(np.arange(0, head_dim, 2) / head_dim)).tolist()
        self.frequencies = (*every[::2], *every[1::2])

    def __call__(self, pixels: jax.Array, at: Coordinates) -> tuple[jax.Array, jax.Array]:
        return self.norm(self.patches(pixels)), axial_turns(at.row, at.column, self.frequencies)


class Merger(Module):
    """Joins each token's patches channel by channel, and projects them."""

    def __init__(self, config: Any, dtype: DTypeLike) -> None:
        hidden, name = config.vision_config.hidden_size, "multi_modal_projector"
        self.patches = config.spatial_merge_size**2
        self.norm = RMSNorm(f"{name}.norm", hidden, config.text_config.rms_norm_eps)
        merging = {f"{name}.patch_merger.merging_layer": hidden}
        self.merging = Linear(hidden * self.patches, merging, dtype)
        self.mlp = projector(config, dtype)

    def __call__(self, x: jax.Array) -> jax.Array:
        tokens = self.norm(x).reshape(-1, self.patches, x.shape[1]).swapaxes(1, 2)
        return self.mlp(self.merging(tokens.reshape(len(tokens), -1)))


class Mistral3Tower(Tower):
    layer_prefix = "vision_tower.transformer.layers.{}."

    def __init__(self, config: Any, dtype: DTypeLike) -> None:
        if (vision := config.vision_config).model_type != "pixtral":
            raise unsupported("vision_config", vision.model_type, "It can only be pixtral.")
        hidden, heads = vision.hidden_size, vision.num_attention_heads
        self.geometry = Geometry(vision.patch_size, config.spatial_merge_size)
        self.dimensions = dims = tower_dims(hidden, heads, vision.intermediate_size)
        self.stem = PatchEmbedding(vision, dims.head_dim, dtype)
        norm = functools.partial(RMSNorm, width=hidden, eps=_EPS)
        parts = dims, _NAMES, norm, activation("hidden_act", vision.hidden_act), dtype
        depth, self.spare = used_layers(config, self.layer_prefix)
        self.layers = nnx.List([VisionLayer(*parts, bias=False) for _ in range(depth)])
        self.mergers = nnx.List([Merger(config, dtype)])


class Mistral3Processor(Processor):
    class_name = "PixtralImageProcessorPil"
    options: ClassVar[Mapping[str, Any]] = {"size": check_sides("longest_edge")}
    how_to_shrink = "Pass a smaller {'size': {'longest_edge': ...}} as mm_processor_kwargs"

    @property
    def _longest(self) -> int:
        return int(self.fields.get("size", {}).get("longest_edge", 1024))

    @property
    def largest_view(self) -> int:
        return (-(-self._longest // self.geometry.unit)) ** 2

    def resized(self, height: int, width: int) -> tuple[int, int]:
        from transformers.models.pixtral import image_processing_pil_pixtral as sizes

        image, unit = blank(height, width), self.geometry.unit
        sides = sizes.get_resize_output_image_size(image, self._longest, unit, "channels_first")
        return max(sides[0], unit), max(sides[1], unit)

    def layout_of(self, grid: Grid, spell: Spell) -> Layout:
        rows = "[IMG_BREAK]".join([self.placeholder(spell)] * grid.rows)
        return Layout((grid,), f"{rows}[IMG_END]", by_rows=True)
