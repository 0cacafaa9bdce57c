"""Holds each family's vision tower and processor, and finds those of a checkpoint."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxllm.errors import invalid
from jaxllm.models.base import Model
from jaxllm.models.layers.context import KVSpec
from jaxllm.models.vision import gemma3, gemma4, idefics3, llava, mistral3, qwen
from jaxllm.models.vision.base import Tower
from jaxllm.models.vision.processor import Processor

# By the `model_type` of the outer configuration.
_FAMILIES: dict[str, tuple[type[Tower], type[Processor]]] = {
    **dict.fromkeys(("idefics3", "smolvlm"), (idefics3.Idefics3Tower, idefics3.Idefics3Processor)),
    "qwen2_vl": (qwen.Qwen2VLTower, qwen.QwenProcessor),
    "qwen2_5_vl": (qwen.Qwen2_5VLTower, qwen.QwenProcessor),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe"), (qwen.Qwen3VLTower, qwen.QwenProcessor)),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), (qwen.Qwen3_5Tower, qwen.QwenProcessor)),
    "gemma3": (gemma3.Gemma3Tower, gemma3.Gemma3Processor),
    "gemma4": (gemma4.Gemma4Tower, gemma4.Gemma4Processor),
    "gemma4_unified": (gemma4.Gemma4UnifiedTower, gemma4.Gemma4Processor),
    "mistral3": (mistral3.Mistral3Tower, mistral3.Mistral3Processor),
    "llava": (llava.LlavaTower, llava.LlavaProcessor),
}


@dataclasses.dataclass(frozen=True, eq=False)
class Vision:
    """Describes how a model takes pictures. The tower's weights are only shapes."""

    tower: Tower
    processor: Processor  # With the engine's options.
    width: int  # That of the text model.
    rope_axes: tuple[int, ...]  # For M-RoPE, the axis of each of its rotary frequencies.
    blank_id: int  # A picture's tokens have this id wherever a text layer looks them up.

    @classmethod
    def build(
        cls,
        config: Any,
        text: tuple[Model, Any],
        dtype: DTypeLike,
        fields: Mapping[str, Any],
        options: Mapping[str, Any],
    ) -> "Vision":
        """Takes the outer configuration, the text model with its own, and the processor's file."""
        (tower_class, processor_class), (model, own) = _FAMILIES[config.model_type], text
        tower, width = tower_class(config, dtype), model.dimensions.hidden
        if width != config.text_config.hidden_size:
            raise invalid("hidden_size", width, "be the one that the tower was trained for")
        if len(tower.taps) >= len(model.layers):
            raise invalid("num_hidden_layers", len(model.layers), f"exceed {len(tower.taps)}")
        processor = processor_class(config, tower.geometry, fields, options)
        axes: list[int] = []
        if tower.mrope_section:
            given = config.text_config.rope_parameters | own.rope_parameters
            shares, pairs = given.get("mrope_section", tower.mrope_section), _pairs(model)
            if tower.interleaves_axes:
                axes = [n % 3 if n < 3 * shares[n % 3] else 0 for n in range(pairs)]
            elif len(axes := np.repeat(np.arange(len(shares)) % 3, shares).tolist()) != pairs:
                raise invalid("mrope_section", shares, f"add up to {pairs}")
        blank_id = own.pad_token_id if model.dimensions.per_layer_inputs else 0
        return cls(tower, processor, width, tuple(axes), blank_id or 0)

    @functools.cached_property
    def weight_bytes(self) -> list[int]:
        """The size of each part of the tower that runs as one program."""
        parts = map(jax.tree.leaves, (self.tower.stem, *self.tower.layers, *self.tower.mergers))
        return [sum(leaf.size * leaf.dtype.itemsize for leaf in leaves) for leaves in parts]

    def is_two_way(self, layer: KVSpec) -> bool:
        """Returns whether a view's tokens see each other in such a layer of the text model."""
        return self.tower.two_way == "all" or bool(self.tower.two_way and layer.window)


def _pairs(model: Any) -> int:
    return len(model.stem.rope.frequencies)
