"""Finds the scales that a checkpoint has for an 8-bit KV cache."""

import math

from jaxllm._utils.flax import nnx
from jaxllm.models.base import Model
from jaxllm.models.layers.common import Parameter
from jaxllm.models.loader.checkpoints import Checkpoint

# The ways in which tools name them within the attention's module, with {} for k or v.
_SPELLINGS = "{}_scale", "{0}_proj.{0}_scale", "attn.{}_scale", "{}_proj.output_scale", "kv_scale"


def attach_kv_scales(model: Model, checkpoint: Checkpoint, *, needed: bool) -> bool:
    """Gives each layer of an empty model a place for its scales. Returns whether any has some.

    Scales that are not `needed` are loaded too, so that a save keeps them, unless they are bad.
    """
    for n, layer in enumerate(model.layers):
        # A layer that reads another's keys and values needs that one's scales.
        source = model.layer_prefix.format(n if layer.kv_from is None else layer.kv_from)
        found = [_find(checkpoint, f"{source}{layer.attention_name}.", part) for part in "kv"]
        stored = [name for name in found if name]
        bad = [name for name in stored if len(stored) < 2 or not _is_scale(checkpoint, name)]
        if bad and needed:
            raise ValueError(
                f"Tensor {bad[0]} is not one of a pair of positive numbers for K and V, as an "
                "8-bit KV cache needs. Leave kv_cache_dtype unset."
            )
        if stored and not bad:
            names = [f"{layer.attention_name}.{part}_scale" for part in "kv"]
            for name, its in zip(names, stored, strict=True):
                checkpoint.alias(model.layer_prefix.format(n) + name, its, (1,))
            layer.kv_scales = nnx.data(scales := Parameter(names[0], 2))
            scales.weight.set_metadata("parts", tuple((name, 1) for name in names))
    return any(layer.kv_scales for layer in model.layers)


def _find(checkpoint: Checkpoint, prefix: str, part: str) -> str | None:
    """Returns the name of the tensor that scales K or V."""
    return next(filter(checkpoint.has, (prefix + each.format(part) for each in _SPELLINGS)), None)


def _is_scale(checkpoint: Checkpoint, name: str) -> bool:
    scale = checkpoint.read(name)
    return scale.size == 1 and 0 < float(scale.item()) < math.inf
