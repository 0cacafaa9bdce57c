"""Validates a LoRA adapter against its model, and holds its tensors on the host."""

import dataclasses
import hashlib
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from jaxllm._utils.arrays import check_floats, on_host
from jaxllm._utils.checks import check_integer, check_number
from jaxllm.errors import VLLMValidationError, invalid, unsupported
from jaxllm.models.names import NOT_TEXT, VISION, usual_name

PREFIX = "base_model.model."  # PEFT puts this before the model's own tensor names.
_FACTOR = re.compile(r"(.+)\.lora_([AB])(?:\.\w+)?\.weight")
_EMBEDDINGS = re.compile(
    r"lora_embedding_|\b(lm_head|embed_(tokens|in|out)|wte|wpe|\w+_embeddings)\b"
)
_VARIANTS = re.compile(
    r"use_(?!rslora$)\w+|(?!(eva|corda|loftq|lora_ga|megatron|runtime)_)\w+_config|lora_bias"
    r"|alora_invocation_tokens|layer_replication|trainable_token_indices|target_parameters"
)
# The other keys of PEFT's LoraConfig: those that are applied, those whose effect the saved tensors
# show, and those that matter only in training.
_UNDERSTOOD = frozenset(
    (
        *("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "bias"),
        *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
        *("modules_to_save", "fan_in_fan_out", "ensure_weight_tying", "task_type"),
        *("init_lora_weights", "lora_dropout", "inference_mode", "qalora_group_size"),
        *("eva_config", "corda_config", "loftq_config", "lora_ga_config", "megatron_config"),
        *("megatron_core", "auto_mapping", "peft_version", "base_model_name_or_path", "revision"),
        "runtime_config",
    )
)
_EXPERTS = re.compile(r"\.(experts|block_sparse_moe|mlp\.gate|router)\.")
_BESIDE_LAYERS = re.compile(r"\.(per_layer_model_projection|project_in|project_out)\.")
_POOLER = re.compile(r"(\w+\.)?pooler\.dense\.")
_NOT_ON_EXPERTS = (
    "Adapters may not change experts or their router. Merge it into the model with PEFT, or train "
    "one for the attention alone."
)
# These values of `init_lora_weights` leave the base weights unchanged.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


class Factors(NamedTuple):
    """Holds the low-rank factors of one weight [out, in], whose update is scale * b @ a."""

    a: NDArray[Any]  # [rank, in]
    b: NDArray[Any]  # [out, rank]
    scale: float


@dataclasses.dataclass(frozen=True)
class Targets:
    """Describes the layers of a model that an adapter may change."""

    linears: Mapping[str, tuple[int, int]]  # Each linear layer's (outputs, inputs), by name.
    heads: Mapping[str, tuple[int, ...]]  # The shapes of the classifier's replaceable tensors.
    last_head: str | None  # The layer that scores labels. An adapter may change their number.
    base_prefix: str
    max_rank: int
    holds: Callable[[str, NDArray[Any]], bool]  # Whether the model has an equal tensor by name.
    is_needless: Callable[[str], bool]  # Whether the model computes nothing with a tensor.
    dtype: str  # That in which adapters run.

    def resolve(self, name: str) -> str | None:
        """Returns the model's name for an adapter's layer or tensor, or None if it has none.

        An adapter that was trained on the bare model lacks `base_prefix` in its names, and one
        that was trained on a multimodal model has that model's prefix.
        """
        spellings = name, self.base_prefix + name, usual_name(name)
        return next((s for s in spellings if s in self.linears or s in self.heads), None)


@dataclasses.dataclass(frozen=True)
class Adapter:
    """Holds an adapter's tensors. Adapters with the same content are equal, whatever the name."""

    digest: bytes
    factors: Mapping[str, Factors] = dataclasses.field(compare=False, repr=False)
    heads: Mapping[str, NDArray[Any]] = dataclasses.field(compare=False, repr=False)
    # The base model and the task type that the adapter's configuration names.
    origin: Mapping[str, Any] = dataclasses.field(compare=False, repr=False)
    changes_tower: bool = False  # It came with tensors for the vision tower, which it has left out.

    @classmethod
    def build(
        cls, config: Mapping[str, Any], given: Mapping[str, Any], targets: Targets
    ) -> "Adapter":
        """Validates a PEFT configuration and its tensors, and copies the tensors to the host."""
        _check_config(config)
        halves: dict[str, dict[str, NDArray[Any]]] = {}
        heads, unmatched = {}, []
        keys: dict[Any, str] = {}
        for key, tensor in given.items():
            name = str(key).removeprefix(PREFIX)
            match = _FACTOR.fullmatch(name)
            target = targets.resolve(match[1] if match else name)
            if target is None or target not in (targets.linears if match else targets.heads):
                if not _changes_nothing(name, tensor, targets):
                    unmatched.append(str(key))
                continue
            if (other := keys.setdefault((target, match and match[2]), key)) != key:
                raise _bad(f"{other} and {key} are the same tensor. Give those of one adapter.")
            check_floats(key, tensor)
            if not np.isfinite(array := np.array(on_host(tensor))).all():
                raise _bad(f"Tensor {key} is not finite. Use an earlier checkpoint.")
            if match:
                halves.setdefault(match[1], {})[match[2]] = array
            else:
                heads[target] = array
        _check_matched(unmatched, bool(halves))
        _check_heads(heads, {targets.resolve(name) for name in halves}, targets)
        factors = {
            targets.resolve(name) or name: _factors(name, pair, config, targets)
            for name, pair in halves.items()
        }
        origin = {name: config.get(name) for name in ("base_model_name_or_path", "task_type")}
        changes_tower = any(_changes_tower(str(key), tensor) for key, tensor in given.items())
        return cls(_digest(factors, heads), factors, heads, origin, changes_tower)


def _bad(message: str) -> VLLMValidationError:
    return VLLMValidationError(message, parameter="lora_request")


def _changes_tower(key: str, tensor: Any) -> bool:
    """Training on text alone leaves each B factor of the tower at zero, which changes nothing."""
    if not VISION.match(name := key.removeprefix(PREFIX)):
        return False
    factor = _FACTOR.fullmatch(name)
    return not factor or (factor[2] == "B" and bool(on_host(tensor).any()))


def _changes_nothing(name: str, tensor: Any, targets: Targets) -> bool:
    """Returns whether a tensor that matches no target can safely be ignored.

    PEFT may save unchanged copies of the embeddings, and factors for a pooler that embedding models
    do not use, for a vision tower, or for K and V in layers that share another's.
    """
    if _POOLER.match(name) or NOT_TEXT.match(name):
        return True
    if _FACTOR.fullmatch(name) and targets.is_needless(name):
        return True
    if not _EMBEDDINGS.search(name) or "lora_" in name:
        return False
    check_floats(name, tensor)
    return targets.holds(name.replace(".base_layer.", "."), on_host(tensor))


def _check_heads(heads: Mapping[str, NDArray[Any]], adapted: set[Any], targets: Targets) -> None:
    """Checks the shapes of an adapter's classifier tensors.

    The number of labels may differ from the model's only if the last layer is replaced whole.
    """
    last = [name for name in targets.heads if name.rpartition(".")[0] == targets.last_head]
    given = [name for name in last if name in heads]
    if given and given != last and targets.last_head not in targets.linears:
        raise _bad(f"It has only {given} of the head {last}. Save it again.")
    own_labels = given and given == last and targets.last_head not in adapted
    for name, array in heads.items():
        shape = targets.heads[name]
        rows = heads[last[0]].shape[:1] if own_labels and name in last else shape[:1]
        _shaped(name, array, (*rows, *shape[1:]))


def _check_config(config: Mapping[str, Any]) -> None:
    """Refuses variants other than plain LoRA, and unknown keys in the configuration."""
    plain = "Merge it into the model with PEFT, or train a plain LoRA."
    if (kind := config.get("peft_type") or "LORA") != "LORA":
        raise unsupported("peft_type", kind, plain)
    for name, value in config.items():
        if (value and _VARIANTS.fullmatch(name)) or (name == "bias" and value != "none"):
            on_experts = name == "target_parameters" and re.search("gate|down_proj", str(value))
            raise unsupported(name, value, _NOT_ON_EXPERTS if on_experts else plain)
        if value and name not in _UNDERSTOOD:
            way_out = "If it changes no result, remove it from the adapter's configuration."
            raise unsupported(name, value, way_out)
    if (start := config.get("init_lora_weights", True)) not in _PLAIN_STARTS:
        way_out = "It changes the base weights. Have PEFT convert it to a plain LoRA when saving."
        raise unsupported("init_lora_weights", start, way_out)
    check_integer("r", config.get("r"), 1)
    check_number("lora_alpha", config.get("lora_alpha"), -math.inf)


def _check_matched(unmatched: list[str], any_factor: bool) -> None:
    """Raises if some tensors match no layer of the model, or if there are no LoRA factors."""
    if embeddings := [key for key in unmatched if _EMBEDDINGS.search(key)]:
        raise _bad(
            f"Adapters that change an embedding or lm_head are not supported: {embeddings[:4]}. "
            "Merge it into the model with PEFT."
        )
    if experts := [key for key in unmatched if _EXPERTS.search(key)]:
        raise _bad(f"{_NOT_ON_EXPERTS} This one has {experts[:4]}.")
    if beside := [key for key in unmatched if _BESIDE_LAYERS.search(key)]:
        raise _bad(
            f"Adapters may not change a projection outside the layers: {beside[:4]}. Merge it into "
            "the model with PEFT, or train one with that module in exclude_modules."
        )
    if unmatched:
        raise _bad(
            f"{len(unmatched)} keys match no linear layer of this model, such as {unmatched[:4]}. "
            "Check that it was made for this model, and without other modules_to_save."
        )
    if not any_factor:
        raise _bad("It has no lora_A and lora_B tensors. Save it again.")


def _shaped(name: str, array: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    if array.shape != shape:
        raise _bad(
            f"Tensor {name} has shape {array.shape}, but this model and the adapter's rank need "
            f"{shape}. Check that it was made for this model."
        )
    return array


def _factors(
    name: str, pair: Mapping[str, NDArray[Any]], config: Mapping[str, Any], targets: Targets
) -> Factors:
    if len(pair) < 2:
        raise _bad(f"{name} has only lora_{min(pair)}. Save it again.")
    rank = _setting(config, "rank_pattern", "r", name)
    alpha = _setting(config, "alpha_pattern", "lora_alpha", name)
    if rank > targets.max_rank:
        raise _bad(f"{name} has rank {rank}, above max_lora_rank={targets.max_rank}. Raise that.")
    outputs, inputs = targets.linears[targets.resolve(name) or name]
    factors = Factors(
        _shaped(f"{name}.lora_A", pair["A"], (rank, inputs)),
        _shaped(f"{name}.lora_B", pair["B"], (outputs, rank)),
        alpha / (math.sqrt(rank) if config.get("use_rslora") else rank),
    )
    # An infinity in one slot would reach the other requests of a step, as 0 times infinity.
    sizes = float(abs(factors.a).max()), float(abs(factors.b).max()) * abs(factors.scale)
    if max(sizes) > float(ml_dtypes.finfo(targets.dtype).max):
        problem = f"{name} has values up to {max(sizes):.3g} after scaling"
        raise _bad(f"{problem}, which {targets.dtype} cannot hold. Check its lora_alpha.")
    return factors


def _setting(config: Mapping[str, Any], patterns: str, default: str, module: str) -> Any:
    """Returns a module's rank or alpha, from `config[patterns]` or else `config[default]`.

    The first pattern wins that matches the module's whole name, or its end from a dot on.
    """
    try:
        for pattern, value in (config.get(patterns) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                check_number(patterns, value, 1 if default == "r" else -math.inf)
                return value
    except (re.error, AttributeError):
        raise invalid(patterns, config[patterns], "map regular expressions to numbers") from None
    return config[default]


def _digest(factors: Mapping[str, Factors], heads: Mapping[str, NDArray[Any]]) -> bytes:
    digest = hashlib.sha256()
    entries = [(name, (a, b), scale) for name, (a, b, scale) in factors.items()]
    entries += [(name, (array,), 1) for name, array in heads.items()]  # type: ignore[misc]
    for name, arrays, scale in sorted(entries, key=lambda entry: entry[0]):
        for array in arrays:
            digest.update(repr((name, float(scale), array.shape, str(array.dtype))).encode())
            digest.update(array.tobytes())
    return digest.digest()
