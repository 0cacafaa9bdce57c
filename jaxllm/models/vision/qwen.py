"""The towers of Qwen2-VL, Qwen2.5-VL, Qwen3-VL and Qwen3.5, which see a picture in one piece."""

import functools
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxllm._utils.flax import nnx
from jaxllm._utils.request_limits import PICTURE_RATIO
from jaxllm.errors import invalid
from jaxllm.models.layers.common import Embedding, LayerNorm, Module, RMSNorm, activation
from jaxllm.models.vision.base import (
    MLP,
    Coordinates,
    Geometry,
    LayerNames,
    PatchConvolution,
    Tower,
    VisionLayer,
    axial_frequencies,
    axial_turns,
    tower_dims,
)
from jaxllm.models.vision.processor import Processor, Spell, check_positive, check_sides

_EPS = 1e-6
_BOUNDS = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}  # Both kinds are areas.
_USUAL_AREAS = 56 * 56, 28 * 28 * 1280


class PatchEmbedding(Module):
    """Embeds patches. From Qwen3 on, it also stretches a square table of places over each view."""

    def __init__(self, vision: Any, hidden: int, dtype: DTypeLike, *, has_table: bool) -> None:
        kernel = vision.temporal_patch_size, vision.patch_size, vision.patch_size
        name, places = "visual.patch_embed.proj", has_table and vision.num_position_embeddings
        self.patches = PatchConvolution(name, hidden, *kernel, dtype=dtype, bias=has_table)
        self.table = Embedding("visual.pos_embed", places, hidden, dtype) if has_table else None
        self.side = math.isqrt(places)
        self.frequencies = axial_frequencies(vision, hidden // vision.num_heads)

    def __call__(self, pixels: jax.Array, at: Coordinates) -> tuple[jax.Array, jax.Array]:
        x = self.patches(pixels)
        if self.table:
            for row, its_share in self._neighbours(at.row, at.rows):
                for column, share in self._neighbours(at.column, at.columns):
                    x += self.table(row * self.side + column) * (its_share * share)[:, None]
        return x, axial_turns(at.row, at.column, self.frequencies)

    def _neighbours(self, index: jax.Array, count: jax.Array) -> list[tuple[jax.Array, jax.Array]]:
        """Returns the table's two places on either side of each patch, and the share of each."""
        steps = jnp.maximum(count - 1, 1)
        before, rest = jnp.divmod(index * (self.side - 1), steps)
        return [(before, 1 - rest / steps), (jnp.minimum(before + 1, self.side - 1), rest / steps)]


class Merger(Module):
    """Joins each token's patches end to end, for an MLP. Its norm has one width or the other."""

    def __init__(
        self, norm: RMSNorm, names: tuple[str, str], width: int, outputs: int, dtype: DTypeLike
    ) -> None:
        self.norm, self.width = norm, width
        self.mlp = MLP(names, (width, width, outputs), activation("", "gelu"), dtype)

    def __call__(self, x: jax.Array) -> jax.Array:
        normed = self.norm(x.reshape(-1, len(self.norm.gain)))
        return self.mlp(normed.reshape(-1, self.width))


class Qwen2VLTower(Tower):
    layer_prefix = "visual.blocks.{}."
    mrope_section = 16, 24, 24
    mlp_names: ClassVar[tuple[str, ...]] = "mlp.fc1", "mlp.fc2"
    norm_class: ClassVar[type[RMSNorm]] = LayerNorm

    def __init__(self, config: Any, dtype: DTypeLike) -> None:
        vision = config.vision_config
        hidden, inner = self.widths(vision)
        self.geometry = Geometry(vision.patch_size, vision.spatial_merge_size)
        self.dimensions = dims = tower_dims(hidden, vision.num_heads, inner)
        self.stem = PatchEmbedding(vision, hidden, dtype, has_table=self.interleaves_axes)
        names = LayerNames(("norm1", "norm2"), ("attn.qkv",), "attn.proj", self.mlp_names)
        norm = functools.partial(self.norm_class, width=hidden, eps=_EPS)
        parts = dims, names, norm, activation("hidden_act", vision.hidden_act), dtype
        self.layers = nnx.List([VisionLayer(*parts) for _ in range(vision.depth)])
        sizes = hidden * vision.spatial_merge_size**2, config.text_config.hidden_size, dtype
        self.mergers = nnx.List(self.build_mergers(vision, *sizes))

    def widths(self, vision: Any) -> tuple[int, int]:
        """Returns the width of the residual, and that of the MLP."""
        return vision.embed_dim, int(vision.embed_dim * vision.mlp_ratio)

    def build_mergers(self, vision: Any, *sizes: Any) -> list[Merger]:
        norm = self.norm_class("visual.merger.ln_q", self.dimensions.hidden, _EPS)
        return [Merger(norm, ("visual.merger.mlp.0", "visual.merger.mlp.2"), *sizes)]


class Qwen2_5VLTower(Qwen2VLTower):
    """Most of its layers attend only within windows."""

    mlp_names = "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"
    norm_class = RMSNorm

    def __init__(self, config: Any, dtype: DTypeLike) -> None:
        super().__init__(config, dtype)
        vision = config.vision_config
        self.geometry = self.geometry._replace(window=vision.window_size // self.geometry.unit)
        self.windowed = frozenset(range(vision.depth)) - set(vision.fullatt_block_indexes)

    def widths(self, vision: Any) -> tuple[int, int]:
        return vision.hidden_size, vision.intermediate_size


class Qwen3VLTower(Qwen2VLTower):
    """It also gives the first text layers the results of some of its own inner layers."""

    mrope_section, interleaves_axes = (24, 20, 20), True
    mlp_names = "mlp.linear_fc1", "mlp.linear_fc2"
    has_deepstack: ClassVar[bool] = True

    def widths(self, vision: Any) -> tuple[int, int]:
        return vision.hidden_size, vision.intermediate_size

    def build_mergers(self, vision: Any, *sizes: Any) -> list[Merger]:
        tapped = vision.deepstack_visual_indexes if self.has_deepstack else ()
        self.taps = tuple(index + 1 for index in sorted(tapped))
        widths = {"visual.merger": self.dimensions.hidden} | {
            f"visual.deepstack_merger_list.{tapped.index(tap - 1)}": sizes[0] for tap in self.taps
        }
        return [
            Merger(LayerNorm(f"{n}.norm", w, _EPS), (f"{n}.linear_fc1", f"{n}.linear_fc2"), *sizes)
            for n, w in widths.items()
        ]


class Qwen3_5Tower(Qwen3VLTower):
    mrope_section, has_deepstack = (11, 11, 10), False


class QwenProcessor(Processor):
    class_name = "Qwen2VLImageProcessorPil"
    options: ClassVar = {
        "size": check_sides(*_BOUNDS.values()),
        **dict.fromkeys(_BOUNDS, check_positive),
    }
    how_to_shrink = "Pass a lower max_pixels in mm_processor_kwargs"

    @functools.cached_property
    def _areas(self) -> list[int]:
        """The fewest and the most pixels of a resized picture."""
        found = []
        for (bound, edge), area in zip(_BOUNDS.items(), _USUAL_AREAS, strict=True):
            for fields in self.saved, self.given:
                size = fields.get("size") or {}
                area = fields.get(bound) or size.get(edge) or size.get(bound) or area
            found.append(area)
        if found[1] < self.geometry.unit**2:
            raise invalid("max_pixels", found[1], f"be at least {self.geometry.unit**2}")
        return found

    def with_options(self, given: Any) -> Processor:
        """A later bound replaces an earlier one, in whichever way each is spelt."""
        sizes = dict(zip(_BOUNDS.values(), self._areas, strict=True))
        saved = {**self.saved, "size": sizes, **dict.fromkeys(_BOUNDS)}
        return type(self)(self.config, self.geometry, saved, given)

    @property
    def largest_view(self) -> int:
        # Enlarging a picture rounds both its sides up, and shrinking leaves each at least a token.
        least, most = (area // self.geometry.unit**2 for area in self._areas)
        narrowest = math.isqrt(PICTURE_RATIO * (most + 1))
        return max(most, least + 16 * math.isqrt(least + 1) + 16, narrowest)

    def in_a_message(self, spell: Spell) -> str:
        ends = self.config.vision_start_token_id, self.config.vision_end_token_id
        return self.placeholder(spell).join(map(spell, ends))

    def resized(self, height: int, width: int) -> tuple[int, int]:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        return smart_resize(height, width, self.geometry.unit, *self._areas)  # type: ignore[no-any-return]
