"""Recognises a tensor under the different names that checkpoints and transformers give it."""

import re

_VISION = (
    "vision_tower|vision_model|visual|multi_modal_projector|connector|embed_vision|vision_embedder"
)
VISION = re.compile(rf"^(model\.)?({_VISION})\.")
# The vision and audio towers of a multimodal checkpoint, which a text prompt never reaches.
NOT_TEXT = re.compile(rf"^(model\.)?({_VISION}|audio_tower|embed_audio)\.")
# Constants that older checkpoints store, a tied head's second copy, BERT's pretraining heads,
# Qwen's head for predicting several tokens, and the scales of activations, which are not quantised.
_REDUNDANT = re.compile(
    r"\.(attn|attention)\.(masked_)?bias$|\.(inv_freq|(cos|sin)_cached)$|\.position_ids$"
    r"|^cls\.|\bpooler\.|^lm_head\.weight$|^(model\.)?mtp\."
    r"|[._](input|output|activation)_(scale|scale_ub|global_scale|zero_point)$"
    r"|\.([qkv]|kv|prob)_(scale|zero_point)$"
)
_RENAMES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"^(language_model\.lm_head|embed_out)\.", "lm_head."),
        (r"^(model\.)?(language_model|text_model)\.(model\.)?", "model."),
        (rf"^model\.({_VISION})\.", r"\1."),
        (r"^vision_tower\.vision_model\.", "vision_tower."),
        (r"^(vision_embedder|embed_vision\.multimodal_embedder)\.", "embed_vision."),
        (r"^backbone\.", "model."),
        (r"^(model\.)?midlayer\.", "model.layers.0."),
        (r"\.block_sparse_moe\.router(\.layer)?\.", ".mlp.gate."),
        (r"\.block_sparse_moe\.input_linear\.weight$", ".mlp.experts.gate_up_proj"),
        (r"\.block_sparse_moe\.output_linear\.weight$", ".mlp.experts.down_proj"),
        (r"\.block_sparse_moe\.", ".mlp."),
        (r"(\.experts\.\d+)\.w1\.", r"\1.gate_proj."),
        (r"(\.experts\.\d+)\.w2\.", r"\1.down_proj."),
        (r"(\.experts\.\d+)\.w3\.", r"\1.up_proj."),
    )
]


def usual_name(name: str) -> str:
    """Returns one name for all of a tensor's spellings, mostly that of transformers' modules."""
    for pattern, replacement in _RENAMES:
        name = pattern.sub(replacement, name)
    return name


def is_needless(name: str, *, causal: bool) -> bool:
    """Returns whether a model that has no place for this tensor may leave it out in silence."""
    if name.startswith("lm_head.") and not causal:  # RoBERTa has it for pretraining.
        return True
    return bool(NOT_TEXT.match(name) or _REDUNDANT.search(usual_name(name)))
