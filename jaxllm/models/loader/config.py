"""Reads a model's configuration, applies `hf_overrides`, and refuses what is not supported."""

import copy
import dataclasses
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub.errors import StrictDataclassError

from jaxllm.errors import VLLMValidationError, invalid, unsupported
from jaxllm.models.base import Model
from jaxllm.models.loader.quantisation.base import Method
from jaxllm.models.loader.quantisation.methods import CONFIG_FIELDS
from jaxllm.models.loader.source import Source
from jaxllm.models.multimodal import WRAPPERS, Wrapper, wrapper_for
from jaxllm.models.registry import family_for, is_registered
from jaxllm.models.vision import Vision

Overrides = Mapping[str, Any] | Callable[[Any], Any]

SETTINGS_FIELD = "jaxllm_settings"  # Where a saved config.json has the defaults of some settings.
_EXPERT_FIELDS = "num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"
_MULTIMODAL = f"Multimodal models load only if they are {', '.join(WRAPPERS)}."
_MULTIMODAL_FIELDS = "vision_config", "audio_config", "img_processor", "mm_vision_tower"
_OWN_EXPERTS = "A registered family that computes its own must set has_experts = True."
_MODELOPT = "hf_quant_config.json"
_OTHER = "Use a model without it."
_TWO_WAY = "use_bidirectional_attention"
_GEMMA_4 = "gemma4_text", "gemma4_unified_text"
# transformers reads each of these only to fill in the field beside it, if that is absent.
_SUPERSEDED = {
    "full_attention_interval": "layer_types",
    "global_head_dim": "per_layer_config",
    "num_global_key_value_heads": "per_layer_config",
    "experts_per_token": "num_experts_per_tok",
    "global_attn_every_n_layers": "layer_types",
    "global_rope_theta": "rope_parameters",
    "local_rope_theta": "rope_parameters",
    "hybrid_override_pattern": "layers_block_type",
}
# Fields that would change the result of any family, unless they are empty, false or absent.
_REFUSED = {
    **dict.fromkeys(_MULTIMODAL_FIELDS, _MULTIMODAL),
    "quantization": "That is MLX's format. Use a checkpoint that was made for transformers.",
    **dict.fromkeys(
        (
            *("add_cross_attention", _TWO_WAY, "attention_chunk_size"),
            *("dual_chunk_attention_config", "per_layer_config", "rope_interleaved"),
        ),
        _OTHER,
    ),
}


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    """Describes an engine's model, under the names of vLLM's `ModelConfig`."""

    model: str
    hf_config: Any = dataclasses.field(repr=False)
    dtype: str
    max_model_len: int
    runner_type: str = "generate"  # Or "pooling".
    supported_tasks: tuple[str, ...] = ()
    max_logprobs: int = 20
    logprobs_mode: str = "raw_logprobs"
    # The multimodal architecture whose text model `hf_config` describes, if any.
    _wrapper: Wrapper | None = dataclasses.field(default=None, repr=False)
    # The NumPy name of the KV cache's 8-bit type, or None if it has the model's dtype.
    _cache_dtype: str | None = dataclasses.field(default=None, repr=False)
    # The reader of the checkpoint's matrices, if they are quantised.
    _method: Method | None = dataclasses.field(default=None, repr=False, compare=False)
    # The model's `Vision`, or else the sentence that says why it takes no pictures.
    _vision: Vision | str = dataclasses.field(
        default="This model has no vision tower.", repr=False, compare=False
    )

    def get_vocab_size(self) -> int:
        return int(self.hf_config.vocab_size)

    def get_hidden_size(self) -> int:
        """Returns the width of the final hidden states, which OPT may project."""
        return int(getattr(self.hf_config, "word_embed_proj_dim", self.hf_config.hidden_size))


class Architecture(NamedTuple):
    """Says what a checkpoint's config.json describes."""

    hf_config: Any  # transformers' configuration of the text model.
    family: type[Model]
    suffix: str  # The part of the architecture's name that names the head, as in `family_for`.
    wrapper: Wrapper | None


def read_config(source: Source, overrides: Overrides | None) -> Architecture:
    """Reads config.json, and applies `overrides` to it, or to its text model if it has one."""
    fields = source.read_json("config.json", required=True)
    # NVIDIA's older checkpoints have a file of their own, which the Hub is rarely asked for.
    may_have_it = Path(source.name).is_dir() or any(
        n in source.name.lower() for n in ("fp4", "fp8")
    )
    if may_have_it and not any(map(fields.get, CONFIG_FIELDS)) and source.is_at_hand(_MODELOPT):
        fields["quantization_config"] = {"quant_method": "modelopt", **source.read_json(_MODELOPT)}
    try:
        wrapper, head = (None, "") if is_registered(fields) else wrapper_for(fields)
        if wrapper:
            fields, overrides = _unwrapped(wrapper, fields, overrides)
        edited, changes = _edit(overrides, fields) if callable(overrides) else (None, overrides)
        _check_not_superseded(changes or {}, _SUPERSEDED.values() if edited else fields)
        fields = _overridden(fields, changes or {})
        _check_fields(fields, fields.get("model_type"))
        family, suffix = family_for(fields)
        suffix = head or suffix
        config = build_config(family.model_type, fields)
        if type(edited) is type(config):
            # Building derives some fields anew. Only those in `derived` should keep the new value.
            stale = {"num_hidden_layers", "layer_types"} & set(changes or ()) == {
                "num_hidden_layers"
            }
            derived = "rope_parameters", "rope_theta", "rope_scaling", *["layer_types"] * stale
            vars(config).update({k: v for k, v in vars(edited).items() if k not in derived})
    except StrictDataclassError as error:
        origin = f"config.json of {source.name!r}" + (", with hf_overrides," if overrides else "")
        raise ValueError(f"{origin} is not valid: {' '.join(str(error).split())}") from error
    _check_fields(vars(config), family.model_type)
    for name in () if family.has_experts else _EXPERT_FIELDS:
        if count := getattr(config, name, None):
            raise unsupported(
                name, count, f"The family {family.__name__} has no experts. {_OWN_EXPERTS}"
            )
    if family.causal and getattr(config, "is_causal", True) is False:
        raise unsupported("is_causal", False, _OTHER)
    if wrapper and getattr(config, _TWO_WAY, None) is True:
        raise unsupported(_TWO_WAY, True, "Only a model without a vision tower can be an encoder.")
    return Architecture(config, family, suffix, wrapper)


def _unwrapped(
    wrapper: Wrapper, fields: dict[str, Any], overrides: Overrides | None
) -> tuple[dict[str, Any], Overrides | None]:
    """Returns the fields of a multimodal checkpoint's text model, and the overrides for those."""
    text = wrapper.text_fields(build_config(wrapper.model_type, fields), fields)
    outer = {*_REFUSED, *CONFIG_FIELDS, SETTINGS_FIELD} - {*_MULTIMODAL_FIELDS}
    text |= {name: fields[name] for name in outer if fields.get(name)}
    if isinstance(overrides, Mapping):
        overrides = {**overrides, **(overrides.get("text_config") or {})}
        overrides.pop("text_config", None)
    return text, overrides


def build_config(model_type: str, fields: Mapping[str, Any]) -> Any:
    """Returns transformers' configuration of this type, with the fields of a config.json."""
    from transformers import AutoConfig  # It imports torch where that is installed: seconds.

    own = {key: value for key, value in copy.deepcopy(fields).items() if key != "model_type"}
    return AutoConfig.for_model(model_type, **own)


def _edit(function: Callable[[Any], Any], fields: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Returns the configuration that a function makes, and its changes as a dict of overrides."""
    try:
        model_type = family_for(fields)[0].model_type
    except VLLMValidationError:  # The function may be there to name a supported architecture.
        model_type = fields.get("model_type", "")
    config = build_config(model_type, fields)
    before = copy.deepcopy(vars(config))
    after = vars(config := function(config) or config)
    changed = (key for key in {*before, *after} if before.get(key) != after.get(key))
    return config, {key: after.get(key) for key in changed if not key.startswith("_")}


def _check_not_superseded(overrides: Mapping[str, Any], present: Collection[str]) -> None:
    for name, field in _SUPERSEDED.items():
        if name in overrides and field in present and field not in overrides:
            raise invalid("hf_overrides", overrides, f"set {field}, which supersedes {name}")


def _check_fields(fields: Mapping[str, Any], model_type: Any) -> None:
    for name, way_out in _REFUSED.items():
        # Gemma 4 checks its layers' settings itself, and "vision" concerns only images.
        if model_type in _GEMMA_4 and (name == "per_layer_config" or fields.get(name) == "vision"):
            continue
        if fields.get(name) and (model_type, name) != ("gemma3_text", _TWO_WAY):
            raise unsupported(name, fields[name], way_out)


def _overridden(fields: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the fields of config.json with the overrides merged in.

    Some settings have an old and a new spelling, and an override in either must win.
    """
    overrides = dict(overrides)
    listed = {"hybrid_override_pattern", "layers_block_type"} & overrides.keys()
    if fields.get("model_type") == "nemotron_h" and "num_hidden_layers" in overrides and not listed:
        raise invalid("hf_overrides", overrides, "set layers_block_type, which gives the depth")
    if fields.get("model_type") == "gpt_neox":
        if "rotary_emb_base" in overrides:
            overrides["rope_theta"] = overrides["rotary_emb_base"]
        if "rotary_pct" in overrides:
            overrides["partial_rotary_factor"] = overrides["rotary_pct"]
    if "partial_rotary_factor" in overrides:
        share = {"partial_rotary_factor": overrides["partial_rotary_factor"]}
        overrides["rope_parameters"] = (overrides.get("rope_parameters") or {}) | share
    merged = {**fields, **overrides}
    for name in overrides.keys() & _EXPERT_FIELDS:
        merged |= dict.fromkeys(merged.keys() & _EXPERT_FIELDS, overrides[name])
    if "num_hidden_layers" in overrides and "layer_types" not in overrides:
        merged.pop("layer_types", None)  # It has the old depth. transformers derives it again.
    if {"rope_scaling", "rope_parameters", "rope_theta"}.isdisjoint(overrides):
        return merged
    if fields.get("model_type") in ("gemma3_text", "modernbert", "olmo3", *_GEMMA_4):
        kinds = {"full_attention", "sliding_attention"}
        nested = set(overrides.get("rope_parameters") or ()) == kinds
        if not (nested and {"rope_scaling", "rope_theta"}.isdisjoint(overrides)):
            raise invalid("hf_overrides", overrides, f"give rope_parameters for {sorted(kinds)}")
        merged.pop("rope_scaling", None)
        return merged
    rope = {"rope_theta": fields["rope_theta"]} if "rope_theta" in fields else {}
    rope |= fields.get("rope_scaling") or fields.get("rope_parameters") or {}
    kept = {"rope_theta", "partial_rotary_factor"}  # These outlast a change of the scaling's type.
    if "llama_4_scaling_beta" in rope:
        kept |= {"llama_4_scaling_beta", "original_max_position_embeddings"}
    for spelling in ("rope_scaling", "rope_parameters"):
        if spelling in overrides:
            change = overrides[spelling]
            if change is None or "rope_type" in change or "type" in change:
                rope = {key: value for key, value in rope.items() if key in kept}
            rope |= {k: v for k, v in (change or {}).items() if (k, v) != ("rope_theta", None)}
    if "rope_theta" in overrides:
        rope["rope_theta"] = overrides["rope_theta"]
    merged.pop("rope_scaling", None)
    merged.pop("rope_theta", None)
    return merged | {"rope_parameters": rope}


def context_length(requested: int | None, model: Model) -> int:
    """Returns `max_model_len`, checked against the model's context. None or -1 means all of it."""
    longest = model.dimensions.context
    if requested is not None and requested > longest:
        raise invalid("max_model_len", requested, f"be at most the model's context of {longest}")
    return longest if requested in (None, -1) else requested
