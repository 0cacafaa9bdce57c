"""Finds the text model inside a multimodal checkpoint. `vision/` has the towers."""

import dataclasses
from collections.abc import Mapping
from typing import Any

_DERIVED_FIELDS = (
    *("layer_types", "sliding_window", "sliding_window_pattern", "full_attention_interval"),
    *("per_layer_config", "global_head_dim", "num_global_key_value_heads"),
)
# These describe the whole checkpoint, so the outer configuration has the last word on them.
_OUTER_FIELDS = "eos_token_id", "id2label", "label2id", "problem_type"
_OTHER_HEADS = "Model", "ForSequenceClassification", "ForTokenClassification"


@dataclasses.dataclass(frozen=True)
class Wrapper:
    """Describes one multimodal architecture."""

    model_type: str
    text_type: str | None = None  # The text model's `model_type`, unless `text_config` names it.
    text_prefix: str = "model.language_model."  # Where transformers keeps the text model.

    def text_fields(self, config: Any, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the text model's config.json, given the wrapper's as `config` and as `fields`.

        A published `text_config` may leave out defaults, which transformers has filled in here.
        """
        text: dict[str, Any] = config.text_config.to_dict()
        text |= {"architectures": None, "model_type": self.text_type or text["model_type"]}
        # Fields that transformers derives go back to how they were given, to follow any overrides.
        given = fields.get("text_config") or fields
        text.pop("layer_types", None)
        text.pop("per_layer_config", None)
        text |= {name: given[name] for name in _DERIVED_FIELDS if name in given}
        text |= {name: fields[name] for name in _OUTER_FIELDS if fields.get(name) is not None}
        if config.dtype:
            text["dtype"] = str(config.dtype).removeprefix("torch.")
        if "tie_word_embeddings" in fields or "tie_word_embeddings" not in text:
            text["tie_word_embeddings"] = config.tie_word_embeddings
        if self.model_type == "qwen3_vl_moe":
            text["norm_topk_prob"] = True  # Its router always renormalises, and has no such field.
        # Qwen's rotary embedding has three axes, which are equal in text. Its tower knows of them.
        rope = text["rope_parameters"].items()
        text["rope_parameters"] = {k: v for k, v in rope if "mrope" not in k and v != "mrope"}
        return text


WRAPPERS = {
    "Gemma3ForConditionalGeneration": Wrapper("gemma3"),
    "Gemma4ForConditionalGeneration": Wrapper("gemma4"),
    "Gemma4UnifiedForConditionalGeneration": Wrapper("gemma4_unified"),
    "Idefics3ForConditionalGeneration": Wrapper("idefics3", text_prefix="model.text_model."),
    "LlavaForConditionalGeneration": Wrapper("llava"),
    "Mistral3ForConditionalGeneration": Wrapper("mistral3"),
    "Qwen2VLForConditionalGeneration": Wrapper("qwen2_vl", "qwen2"),
    "Qwen2_5_VLForConditionalGeneration": Wrapper("qwen2_5_vl", "qwen2"),
    "Qwen3VLForConditionalGeneration": Wrapper("qwen3_vl", "qwen3"),
    "Qwen3VLMoeForConditionalGeneration": Wrapper("qwen3_vl_moe", "qwen3_moe"),
    "Qwen3_5ForConditionalGeneration": Wrapper("qwen3_5"),
    "Qwen3_5MoeForConditionalGeneration": Wrapper("qwen3_5_moe"),
    "SmolVLMForConditionalGeneration": Wrapper("smolvlm", text_prefix="model.text_model."),
}


def wrapper_for(fields: Mapping[str, Any]) -> tuple[Wrapper | None, str]:
    """Returns the wrapper for the contents of config.json, or None for a text-only model.

    The second result is the architecture's suffix, if that names a head other than the usual one.
    """
    names = [str(name) for name in fields.get("architectures") or ()]
    for name, wrapper in WRAPPERS.items():
        is_its_type = wrapper.model_type == fields.get("model_type")
        if name in names or (is_its_type and not names):
            return wrapper, ""
        for head in _OTHER_HEADS if is_its_type else ():
            if name.replace("ForConditionalGeneration", head) in names:
                return wrapper, head
    return None, ""
