"""Gemma 4's towers, which resize every picture to about the same number of tokens."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxllm._utils.checks import is_one_of
from jaxllm._utils.flax import nnx
from jaxllm.errors import invalid
from jaxllm.models.base import ModelDims, TransformerLayer
from jaxllm.models.layers.common import LayerNorm, Linear, Module, RMSNorm, activation
from jaxllm.models.vision.base import (
    Coordinates,
    Geometry,
    Tensor,
    Tower,
    axial_frequencies,
    axial_turns,
    tower_dims,
)
from jaxllm.models.vision.processor import Layout, Processor, Spell
from jaxllm.multimodal.inputs import Grid

_SOFT_TOKENS = 70, 140, 280, 560, 1120


class ClippedLinear(Module):
    """A linear layer whose inputs and outputs may be held within stored bounds."""

    def __init__(self, name: str, inputs: int, outputs: int, vision: Any, dtype: DTypeLike) -> None:
        self.linear = Linear(inputs, {f"{name}.linear": outputs}, dtype)
        ends = "input_min", "input_max", "output_min", "output_max"
        self.bounds = nnx.List([Tensor(f"{name}.{n}") for n in ends if vision.use_clipped_linears])

    def __call__(self, x: jax.Array) -> jax.Array:
        """Maps [patches, in] to float32 [patches, out]."""
        bounds = [each() for each in self.bounds]
        return jnp.clip(self.linear(jnp.clip(x, *bounds[:2]), wide=True), *bounds[2:])


class Gemma4VisionLayer(TransformerLayer):
    """Normalises before and after each of its parts, and normalises each head of Q, K and V."""

    def __init__(self, vision: Any, dims: ModelDims, dtype: DTypeLike) -> None:
        self.dims, hidden, inner, eps = dims, dims.hidden, dims.mlp_width, vision.rms_norm_eps
        q, kv = dims.heads * dims.head_dim, dims.kv_heads * dims.head_dim
        self.q, self.k, self.v = (
            ClippedLinear(f"self_attn.{name}_proj", hidden, width, vision, dtype)
            for name, width in zip("qkv", (q, kv, kv), strict=True)
        )
        self.output = ClippedLinear("self_attn.o_proj", q, hidden, vision, dtype)
        self.gate, self.up = (
            ClippedLinear(f"mlp.{n}_proj", hidden, inner, vision, dtype) for n in ("gate", "up")
        )
        self.down = ClippedLinear("mlp.down_proj", inner, hidden, vision, dtype)
        self.q_norm, self.k_norm = (
            RMSNorm(f"self_attn.{name}_norm", dims.head_dim, eps) for name in "qk"
        )
        self.attention_norm, self.post_attention_norm, self.mlp_norm, self.post_mlp_norm = (
            RMSNorm(f"{name}_layernorm", hidden, eps)
            for name in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        )
        self.activation = activation("hidden_activation", vision.hidden_activation)

    def project(self, x: jax.Array, turns: jax.Array) -> list[jax.Array]:
        x, shape = self.attention_norm(x), (len(x), -1, self.dims.head_dim)
        q, k, v = (linear(x).reshape(shape) for linear in (self.q, self.k, self.v))

        def rotated(heads: jax.Array) -> jax.Array:
            """Rotates within each half of a head: the first by columns, and the second by rows."""
            halves = jnp.split(heads, 2, axis=2), jnp.split(turns, 2, axis=2)
            return jnp.concatenate(list(map(self.ops.rotate, *halves)), axis=2)

        v = self.ops.rms_norm(v, None, self.q_norm.eps)
        return [rotated(self.q_norm(q)), rotated(self.k_norm(k)), v]

    def finish(self, x: jax.Array, attended: jax.Array) -> jax.Array:
        x = x + self.post_attention_norm(self.output(attended))
        normed = self.mlp_norm(x)
        gated = self.activation(self.gate(normed)) * self.up(normed)
        return x + self.post_mlp_norm(self.down(gated))


class PatchEmbedding(Module):
    def __init__(self, vision: Any, dtype: DTypeLike) -> None:
        name, hidden = "vision_tower.patch_embedder", vision.hidden_size
        self.patches = Linear(3 * vision.patch_size**2, {f"{name}.input_proj": hidden}, dtype)
        shape = 2, vision.position_embedding_size, hidden
        self.tables = Tensor(f"{name}.position_embedding_table", *shape, dtype=dtype)
        self.frequencies = axial_frequencies(vision, vision.head_dim)

    def __call__(self, pixels: jax.Array, at: Coordinates) -> tuple[jax.Array, jax.Array]:
        x = self.patches(2 * pixels.reshape(len(pixels), -1) - 1, wide=True)
        x = x + self.tables()[0, at.column] + self.tables()[1, at.row]
        return x, axial_turns(at.column, at.row, self.frequencies)


class Projector(Module):
    """Normalises tokens [tokens, inputs], and projects them to the text model's width."""

    def __init__(self, config: Any, inputs: int, dtype: DTypeLike) -> None:
        name, outputs = "embed_vision.embedding_projection", config.text_config.hidden_size
        self.projection = Linear(inputs, {name: outputs}, dtype)
        self.eps = config.vision_config.rms_norm_eps

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.projection(self.ops.rms_norm(x, None, self.eps), wide=True)


class Pooler(Module):
    """Averages each token's patches. It stays in float32, since its results outgrow float16."""

    def __init__(self, config: Any, dtype: DTypeLike) -> None:
        vision = config.vision_config
        hidden, names = vision.hidden_size, ("std_bias", "std_scale") * vision.standardize
        self.patches = vision.pooling_kernel_size**2
        self.standard = nnx.List([Tensor(f"vision_tower.{name}", hidden) for name in names])
        self.projector = Projector(config, hidden, dtype)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.reshape(-1, self.patches, x.shape[1]).mean(axis=1) * x.shape[1] ** 0.5
        if self.standard:
            x = (x - self.standard[0]()) * self.standard[1]()
        return self.projector(x)


def _has_two_way(config: Any) -> bool:
    return bool(config.text_config.use_bidirectional_attention == "vision")


class Gemma4Tower(Tower):
    layer_prefix = "vision_tower.encoder.layers.{}."

    def __init__(self, config: Any, dtype: DTypeLike) -> None:
        vision = config.vision_config
        self.geometry = Geometry(vision.patch_size, vision.pooling_kernel_size)
        self.two_way = "sliding" if _has_two_way(config) else None
        heads = vision.num_attention_heads, vision.num_key_value_heads, vision.head_dim
        self.dimensions = dims = ModelDims(
            0, vision.hidden_size, *heads, vision.intermediate_size, 0, attention_scale=1.0
        )
        self.stem = PatchEmbedding(vision, dtype)
        count = vision.num_hidden_layers
        self.layers = nnx.List([Gemma4VisionLayer(vision, dims, dtype) for _ in range(count)])
        self.mergers = nnx.List([Pooler(config, dtype)])


class UnifiedEmbedding(Module):
    """Embeds each token's pixels at once."""

    def __init__(self, vision: Any, dtype: DTypeLike) -> None:
        inputs, hidden = 3 * vision.model_patch_size**2, vision.mm_embed_dim
        self.pixel_norm, self.patch_norm, self.norm = (
            LayerNorm(f"embed_vision.{name}", width, 1e-5)
            for name, width in (("patch_ln1", inputs), ("patch_ln2", hidden), ("pos_norm", hidden))
        )
        self.patches = Linear(inputs, {"embed_vision.patch_dense": hidden}, dtype, bias=True)
        shape = vision.mm_posemb_size, 2, hidden
        self.tables = Tensor("embed_vision.pos_embedding", *shape, dtype=dtype)

    def __call__(self, pixels: jax.Array, at: Coordinates) -> tuple[jax.Array, None]:
        x = self.patches(self.pixel_norm(pixels.reshape(len(pixels), -1)), wide=True)
        x = self.patch_norm(x) + self.tables()[at.column, 0] + self.tables()[at.row, 1]
        return self.norm(x), None


class Gemma4UnifiedTower(Tower):
    """Gemma 4 12B has no layers for pictures. Its text model does all their work."""

    def __init__(self, config: Any, dtype: DTypeLike) -> None:
        vision = config.vision_config
        self.geometry = Geometry(vision.model_patch_size)
        self.two_way = "all" if _has_two_way(config) else None
        self.dimensions = tower_dims(vision.mm_embed_dim, 1, 0)
        self.stem, self.layers = UnifiedEmbedding(vision, dtype), nnx.List()
        self.mergers = nnx.List([Projector(config, vision.output_proj_dims, dtype)])


def _check_soft_tokens(name: str, value: Any) -> None:
    if not is_one_of(value, _SOFT_TOKENS):
        raise invalid(name, value, f"be one of {_SOFT_TOKENS}")


class Gemma4Processor(Processor):
    class_name = "Gemma4ImageProcessorPil"
    options: ClassVar = {"max_soft_tokens": _check_soft_tokens}
    how_to_shrink = "Pass a lower max_soft_tokens in mm_processor_kwargs"

    @property
    def largest_view(self) -> int:
        return int(self.fields.get("max_soft_tokens", 280))

    def resized(self, height: int, width: int) -> tuple[int, int]:
        from transformers.models.gemma4 import image_processing_pil_gemma4 as sizes

        vision = self.config.vision_config
        patch, merge = vision.patch_size, vision.pooling_kernel_size
        most = self.largest_view * merge**2
        return sizes.get_aspect_ratio_preserving_size(height, width, patch, most, merge)  # type: ignore[no-any-return]

    def layout_of(self, grid: Grid, spell: Spell) -> Layout:
        ids = self.config.boi_token_id, self.config.image_token_id, self.config.eoi_token_id
        return Layout((grid,), "".join(map(spell, ids)))

    def grid_of_embeds(self, tokens: int) -> Grid:
        return Grid(1, tokens)
