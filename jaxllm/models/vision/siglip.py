"""The SigLIP and CLIP encoders, which several families put a projector after."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxllm._utils.flax import nnx
from jaxllm.models.layers.common import Embedding, LayerNorm, Module, activation
from jaxllm.models.vision.base import (
    Coordinates,
    Geometry,
    LayerNames,
    PatchConvolution,
    Tensor,
    Tower,
    VisionLayer,
    tower_dims,
)

_NAMES = LayerNames(
    ("layer_norm1", "layer_norm2"),
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "self_attn.out_proj",
    ("mlp.fc1", "mlp.fc2"),
)


class PatchEmbedding(Module):
    """Adds a learnt vector for each place in a square view. CLIP also has a class token."""

    def __init__(self, name: str, vision: Any, dtype: DTypeLike, *, is_clip: bool) -> None:
        hidden, patch, own = vision.hidden_size, vision.patch_size, f"{name}.embeddings"
        self.patches = PatchConvolution(
            f"{own}.patch_embedding", hidden, patch, patch, dtype=dtype, bias=not is_clip
        )
        places = (vision.image_size // patch) ** 2 + is_clip
        self.positions = Embedding(f"{own}.position_embedding", places, hidden, dtype)
        self.first = Tensor(f"{own}.class_embedding", hidden) if is_clip else None
        eps = vision.layer_norm_eps
        self.norm = LayerNorm(f"{name}.pre_layrnorm", hidden, eps) if is_clip else None

    def __call__(self, pixels: jax.Array, at: Coordinates) -> tuple[jax.Array, None]:
        x, places = self.patches(pixels), at.row * at.columns + at.column
        if not (self.first and self.norm):
            return x + self.positions(places), None
        x = jnp.where(at.row[:, None] < 0, self.first(), x)
        return self.norm(x + self.positions(jnp.maximum(places + 1, 0))), None


class SiglipTower(Tower):
    """A tower whose views are all squares of one size."""

    def build_encoder(
        self, name: str, vision: Any, merge: int, dtype: DTypeLike, depth: int | None = None
    ) -> None:
        """Builds all but the merger, with only the first `depth` layers if that is given."""
        hidden, is_clip = vision.hidden_size, vision.model_type == "clip_vision_model"
        self.geometry = Geometry(vision.patch_size, merge, has_class_token=is_clip)
        self.dimensions = tower_dims(hidden, vision.num_attention_heads, vision.intermediate_size)
        self.stem = PatchEmbedding(name, vision, dtype, is_clip=is_clip)
        norm = functools.partial(LayerNorm, width=hidden, eps=vision.layer_norm_eps)
        parts = self.dimensions, _NAMES, norm, activation("hidden_act", vision.hidden_act), dtype
        count = vision.num_hidden_layers if depth is None else depth
        self.layers = nnx.List([VisionLayer(*parts) for _ in range(count)])
