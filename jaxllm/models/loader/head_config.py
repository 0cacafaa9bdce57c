"""Reads the config.json of an EAGLE-3 or a DFlash head, in its authors' layout or speculators'."""

from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from huggingface_hub.errors import StrictDataclassError

from jaxllm._utils.checks import check_integer
from jaxllm.errors import invalid, unsupported
from jaxllm.models.base import Model
from jaxllm.models.dflash import DFlash
from jaxllm.models.draft_head import HeadConfig, SeparateHead
from jaxllm.models.eagle3 import Eagle3
from jaxllm.models.gemma import GemmaInputEmbedding
from jaxllm.models.loader.checkpoints import Checkpoint
from jaxllm.models.loader.config import build_config
from jaxllm.models.loader.quantisation.methods import CONFIG_FIELDS

Fields = Mapping[str, Any]

HEADS: Mapping[str, type[SeparateHead]] = {"eagle3": Eagle3, "dflash": DFlash}
VOCABULARY_PADDING = 1024  # Models of one tokenizer differ by up to so many unused ids.
_KIND, _LAYERS = "speculators_model_type", "transformer_layer_config"
# Parts of architectures' names. Some of the heads that are not supported contain another's.
_ARCHITECTURES = "dflash2", "dspark", "dflash", "eagle3", "eagle4"
# Any other value of these would change a head's logits in a way that is not implemented.
_REQUIRED = {
    "parallel_drafting": False,
    "use_aux_hidden_state": True,
    "is_neox_style": True,
    "attention_sink_bias": False,
    "add_swa_attention_sink_bias": False,
    "attention_value_scale": 1,
    "input_embedding_scale": 1,
}
_OWN_TARGET = "Use a head that was trained for this model."


def kind_of_head(fields: Fields) -> str | None:
    """Returns the method that a config.json shows itself to be a head of, supported or not."""
    if kind := fields.get(_KIND):
        return str(kind)
    names = str(fields.get("architectures")).lower()
    marks = ["dflash"] * ("dflash_config" in fields) + ["eagle3"] * ("draft_vocab_size" in fields)
    return next(iter([kind for kind in _ARCHITECTURES if kind in names] + marks), None)


def kind_by_name(name: str) -> str | None:
    """Returns the method that a checkpoint's own name mentions. The folders above do not count."""
    return next((kind for kind in HEADS if kind in PurePath(name).name.lower()), None)


def target_of_head(fields: Fields) -> str | None:
    """Returns the model that a head in the speculators format names, and otherwise None."""
    if not fields.get(_KIND):
        return None
    name = _part(_part(fields, "speculators_config"), "verifier").get("name_or_path")
    if not (name and isinstance(name, str)):
        raise ValueError(
            "This checkpoint is a head that drafts, and names no target. Give the target as model, "
            "and the head as the model of speculative_config."
        )
    return name


def build_head(
    method: str, fields: Fields, target: Model, dtype: str, checkpoint: Checkpoint | None
) -> tuple[HeadConfig, SeparateHead]:
    """Describes a head and builds it empty. It raises unless the head suits its target.

    Without its checkpoint, the head is taken to have the usual tensors.
    """
    try:
        own = _read(method, fields, target, checkpoint)
        return own, HEADS[method](own, dtype, target.dimensions)
    except (StrictDataclassError, ArithmeticError, LookupError, TypeError) as error:
        problem = " ".join(str(error).split())
        raise ValueError(f"The head's config.json is not valid: {problem}") from error


def _read(method: str, fields: Fields, target: Model, checkpoint: Checkpoint | None) -> HeadConfig:
    layers = _part(fields, _LAYERS) or fields
    # Each layout has some settings in an object of its own.
    flat = {**layers, **fields, **_part(fields, "eagle_config"), **_part(fields, "dflash_config")}
    flat = {name: value for name, value in flat.items() if value is not None}
    for name, required in _REQUIRED.items():
        if flat.get(name, required) != required:
            raise unsupported(name, flat[name], "Use a head without it.")
    if method == "dflash" and (kind := layers.get("model_type", "qwen3")) not in ("qwen3", "llama"):
        raise unsupported("model_type", kind, "Use a DFlash head that has Qwen3's layers.")
    is_qwen = method == "dflash" or layers.get("model_type") == "qwen3"
    quantised = {name: flat[name] for name in CONFIG_FIELDS if name in flat}
    sizes = {name: value for name, value in layers.items() if name != "layer_types"}
    config = build_config("qwen3" if is_qwen else "llama", sizes | quantised)
    own = _dflash(flat, config, target) if method == "dflash" else _eagle3(flat, target)
    _check_target(flat, config, own["target_layers"], target)

    def has(name: str, usually: bool) -> bool:
        return usually if checkpoint is None else name in checkpoint

    draft_vocab = flat.get("draft_vocab_size", config.vocab_size)
    check_integer("draft_vocab_size", draft_vocab, 1, config.vocab_size)
    # speculators may store the target's tables again. It trains only EAGLE-3's `lm_head`, and on
    # request its embedding.
    is_authors, is_eagle = _KIND not in fields, method == "eagle3"
    trained = bool(flat.get("embed_requires_grad"))
    own_embedding = (is_authors or trained) and has("model.embed_tokens.weight", trained)
    own_head = (is_authors or is_eagle) and has("lm_head.weight", is_eagle)
    own_head |= draft_vocab != config.vocab_size
    borrows = (
        not own_embedding and target.stem.embedding.width == config.hidden_size,
        not own_head and target.head.table.width == config.hidden_size,
    )
    return HeadConfig(
        hf_config=config,
        windows=_windows(flat, config.num_hidden_layers),
        head_norms=has("model.layers.0.self_attn.q_norm.weight", is_qwen),
        draft_vocab_size=draft_vocab,
        borrows=borrows,
        **own,
    )


def _part(fields: Fields, name: str) -> Fields:
    """Returns an object within config.json, which is empty if it is absent."""
    if not isinstance(part := fields.get(name) or {}, Mapping):
        raise invalid(name, part, "be an object in the head's config.json")
    return part


def _layer_ids(flat: Fields, name: str) -> tuple[int, ...]:
    if not (isinstance(ids := flat.get(name, []), list) and all(type(n) is int for n in ids)):
        raise invalid(name, ids, "be a list of integers")
    return tuple(ids)


def _eagle3(flat: Fields, target: Model) -> dict[str, Any]:
    depth = len(target.layers)
    flags = "norm_before_residual", "norm_before_fc", "fc_norm", "norm_output"
    return {
        "target_layers": _layer_ids(flat, "eagle_aux_hidden_state_layer_ids")
        or (2, depth // 2, depth - 3),
        "num_speculative_tokens": _advised_length(flat) or 3,
        **{name: bool(flat.get(name)) for name in flags},
    }


def _dflash(flat: Fields, config: Any, target: Model) -> dict[str, Any]:
    # The authors number the layers whose outputs are read, and speculators those whose inputs are.
    outputs = _layer_ids(flat, "target_layer_ids")
    if not outputs:
        depth, count = len(target.layers), config.num_hidden_layers
        spread = (round(1 + n * (depth - 4) / (count - 1)) for n in range(count))
        outputs = tuple(spread) if count > 1 else (depth // 2,)
    check_integer("mask_token_id", flat.get("mask_token_id"), 0, target.dimensions.vocab - 1)
    check_integer("block_size", block := flat.get("block_size"), 2, 64)
    from_anchor = bool(flat.get("sample_from_anchor"))
    slides = "sliding_attention" in flat.get("layer_types", ())
    usual = False, slides and not flat.get("sliding_window_non_causal")
    # The authors' code calls the target's embedding, and in transformers Gemma's includes a scale.
    scales = isinstance(target.stem, GemmaInputEmbedding) and _KIND not in flat
    causal = flat.get("is_causal", flat.get("causal"))
    return {
        "target_layers": _layer_ids(flat, "aux_hidden_state_layer_ids")
        or tuple(n + 1 for n in outputs),
        "num_speculative_tokens": _advised_length(flat) or block - 1 + from_anchor,  # type: ignore[operator]
        "mask_token_id": flat["mask_token_id"],
        "sample_from_anchor": from_anchor,
        "embedding_scale": config.hidden_size**0.5 if scales else 1.0,
        "causal_layers": usual if causal is None else (bool(causal),) * 2,
    }


def _advised_length(flat: Fields) -> Any:
    """Returns the length of draft that a head in the speculators format asks for, if any."""
    match _part(flat, "speculators_config").get("proposal_methods"):
        case [{"speculative_tokens": length}, *_]:
            check_integer("speculative_tokens", length, 1, 64)
            return length
    return None


def _windows(flat: Fields, layers: int) -> tuple[int | None, ...]:
    slides = [kind == "sliding_attention" for kind in flat.get("layer_types", ())]
    if not any(slides):
        slides = [bool(flat.get("use_swa"))] * layers
    if len(slides) != layers:
        raise invalid("layer_types", flat["layer_types"], f"have {layers} entries")
    if not any(slides):
        return (None,) * layers
    check_integer(
        "sliding_window", window := flat.get("swa_window_size", flat.get("sliding_window")), 1
    )
    return tuple(window if each else None for each in slides)


def _check_target(flat: Fields, config: Any, layers: tuple[int, ...], target: Model) -> None:
    dims, depth = target.dimensions, len(target.layers)
    sizes = (
        ("a hidden size of", flat.get("target_hidden_size", config.hidden_size), dims.hidden, 0),
        ("a depth of", flat.get("num_target_layers", depth), depth, 0),
        ("a vocabulary of", config.vocab_size, dims.vocab, VOCABULARY_PADDING),
    )
    for what, wanted, actual, slack in sizes:
        if wanted not in range(actual - slack, actual + slack + 1):
            raise ValueError(
                f"The head is for a model with {what} {wanted}, not {actual}. {_OWN_TARGET}"
            )
    if not all(0 <= n <= depth for n in layers):
        raise ValueError(
            f"The head reads the states after {list(layers)} layers, and the model has {depth}. "
            f"{_OWN_TARGET}"
        )
