"""LLaVA's tower, which sees the square in the middle of a picture."""

from typing import Any

from jax.typing import DTypeLike

from jaxllm._utils.flax import nnx
from jaxllm.errors import unsupported
from jaxllm.models.layers.common import activation
from jaxllm.models.vision.base import MLP
from jaxllm.models.vision.processor import Processor
from jaxllm.models.vision.siglip import SiglipTower
from jaxllm.multimodal.inputs import Grid, Pixels

# The one way of selecting features that gives a token for each patch, by the kind of encoder.
_STRATEGIES = {"clip_vision_model": "default", "siglip_vision_model": "full"}


def projector(config: Any, dtype: DTypeLike) -> MLP:
    """Builds the MLP from the tower's width to the text model's."""
    names = "multi_modal_projector.linear_1", "multi_modal_projector.linear_2"
    inputs, outputs = config.vision_config.hidden_size, config.text_config.hidden_size
    activate = activation("projector_hidden_act", config.projector_hidden_act)
    bias = config.multimodal_projector_bias
    return MLP(names, (inputs, outputs, outputs), activate, dtype, bias=bias)


def used_layers(config: Any, layer_prefix: str) -> tuple[int, tuple[str, ...]]:
    """Returns how many layers come before the projector, and the prefixes of the later ones."""
    if not isinstance(layer := config.vision_feature_layer, int):
        raise unsupported("vision_feature_layer", layer, "It can only be one layer.")
    count = config.vision_config.num_hidden_layers
    depth = range(count + 1)[layer]
    return depth, tuple(map(layer_prefix.format, range(depth, count)))


class LlavaTower(SiglipTower):
    layer_prefix = "vision_tower.encoder.layers.{}."

    def __init__(self, config: Any, dtype: DTypeLike) -> None:
        vision, strategy = config.vision_config, config.vision_feature_select_strategy
        if _STRATEGIES.get(vision.model_type) != strategy:
            way_out = f"The encoder and its vision_feature_select_strategy can be {_STRATEGIES}."
            raise unsupported("vision_config", (vision.model_type, strategy), way_out)
        depth, later = used_layers(config, self.layer_prefix)
        self.spare = (*later, "vision_tower.post_layernorm.", "vision_tower.head.")
        self.build_encoder("vision_tower", vision, 1, dtype, depth)
        self.mergers = nnx.List([projector(config, dtype)])


class LlavaProcessor(Processor):
    @property
    def class_name(self) -> str:  # type: ignore[override]
        kind = str(self.fields.get("image_processor_type"))
        own = (name for name in ("Siglip", "Llava") if kind.startswith(name))
        return f"{next(own, 'CLIP')}ImageProcessorPil"

    @property
    def largest_view(self) -> int:
        return self.grid_of_embeds(0).size

    def resized(self, height: int, width: int) -> tuple[int, int]:
        return (self.config.vision_config.image_size,) * 2

    def grid_of_embeds(self, tokens: int) -> Grid:
        return Grid(*[self.config.vision_config.image_size // self.geometry.patch] * 2)

    def views(self, image: Any) -> list[Pixels]:
        return self._unnormalised(image)
