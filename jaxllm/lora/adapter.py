"""Validates a LoRA adapter against its model, and holds its tensors on the host."""

import dataclasses
import hashlib
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxllm._utils.arrays import check_floats, on_host
from jaxllm._utils.checks import check_integer, check_number
from jaxllm.errors import invalid, unsupported
from jaxllm.lora.experts import ExpertTargets
from jaxllm.lora.factors import Factors, bad, read_pair, shaped
from jaxllm.models.names import NOT_TEXT, VISION, usual_name

PREFIX = "base_model.model."  # PEFT puts this before the model's own tensor names.
_FACTOR = re.compile(r"(.+)\.lora_([AB])(?:\.\w+)?\.weight")
_EMBEDDINGS = re.compile(
    r"lora_embedding_|\b(lm_head|embed_(tokens|in|out)|wte|wpe|\w+_embeddings)\b"
)
_VARIANTS = re.compile(
    r"use_(?!rslora$)\w+|(?!(eva|corda|loftq|lora_ga|megatron|runtime)_)\w+_config|lora_bias"
    r"|alora_invocation_tokens|layer_replication|trainable_token_indices"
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
        *("runtime_config", "target_parameters"),
    )
)
_BESIDE_LAYERS = re.compile(r"\.(per_layer_model_projection|project_in|project_out)\.")
_POOLER = re.compile(r"(\w+\.)?pooler\.dense\.")
# These values of `init_lora_weights` leave the base weights unchanged.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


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
    experts: ExpertTargets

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
    routers: frozenset[str] = dataclasses.field(default=frozenset(), compare=False, repr=False)

    @classmethod
    def build(
        cls, config: Mapping[str, Any], given: Mapping[str, Any], targets: Targets
    ) -> "Adapter":
        """Validates a PEFT configuration and its tensors, and copies the tensors to the host."""
        _check_config(config)
        halves: dict[str, dict[str, NDArray[Any]]] = {}
        on_experts: dict[str, dict[str, NDArray[Any]]] = {}
        heads, unmatched = {}, []
        keys: dict[Any, str] = {}
        for key, tensor in given.items():
            name = str(key).removeprefix(PREFIX)
            match = _FACTOR.fullmatch(name)
            target = targets.resolve(match[1] if match else name)
            located = targets.experts.locate(match[1]) if match and not target else None
            is_known = located or target in (targets.linears if match else targets.heads)
            if not (is_known and (target := target or located)):
                if not _changes_nothing(name, tensor, targets):
                    unmatched.append(str(key))
                continue
            if (other := keys.setdefault((target, match and match[2]), key)) != key:
                raise bad(f"{other} and {key} are the same tensor. Give those of one adapter.")
            check_floats(key, tensor)
            if not np.isfinite(array := np.array(on_host(tensor))).all():
                raise bad(f"Tensor {key} is not finite. Use an earlier checkpoint.")
            if match:
                (on_experts if located else halves).setdefault(match[1], {})[match[2]] = array
            else:
                heads[target] = array
        _check_matched(unmatched, bool(halves or on_experts))
        _check_heads(heads, {targets.resolve(name) for name in halves}, targets)
        factors = {}
        for name, pair in halves.items():
            shape = targets.linears[target := targets.resolve(name) or name]
            factors[target] = read_pair(name, pair, config, shape, targets.dtype)
        factors |= targets.experts.read(on_experts, config, targets.dtype)
        _check_ranks(factors, targets.max_rank)
        origin = {name: config.get(name) for name in ("base_model_name_or_path", "task_type")}
        changes_tower = any(_changes_tower(str(key), tensor) for key, tensor in given.items())
        routers = frozenset(factors.keys() & targets.experts.routers.keys())
        return cls(_digest(factors, heads), factors, heads, origin, changes_tower, routers)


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
        raise bad(f"It has only {given} of the head {last}. Save it again.")
    own_labels = given and given == last and targets.last_head not in adapted
    for name, array in heads.items():
        shape = targets.heads[name]
        rows = heads[last[0]].shape[:1] if own_labels and name in last else shape[:1]
        shaped(name, array, (*rows, *shape[1:]))


def _check_config(config: Mapping[str, Any]) -> None:
    """Refuses variants other than plain LoRA, and unknown keys in the configuration."""
    plain = "Merge it into the model with PEFT, or train a plain LoRA."
    if (kind := config.get("peft_type") or "LORA") != "LORA":
        raise unsupported("peft_type", kind, plain)
    for name, value in config.items():
        if (value and _VARIANTS.fullmatch(name)) or (name == "bias" and value != "none"):
            raise unsupported(name, value, plain)
        if value and name not in _UNDERSTOOD:
            way_out = "If it changes no result, remove it from the adapter's configuration."
            raise unsupported(name, value, way_out)
    if (start := config.get("init_lora_weights", True)) not in _PLAIN_STARTS:
        way_out = "It changes the base weights. Have PEFT convert it to a plain LoRA when saving."
        raise unsupported("init_lora_weights", start, way_out)
    parameters = config.get("target_parameters")
    if parameters and not isinstance(parameters, list | tuple | set):
        raise invalid("target_parameters", parameters, "be a list of names")
    check_integer("r", config.get("r"), 1)
    check_number("lora_alpha", config.get("lora_alpha"), -math.inf)


def _check_matched(unmatched: list[str], any_factor: bool) -> None:
    """Raises if some tensors match no layer of the model, or if there are no LoRA factors."""
    if embeddings := [key for key in unmatched if _EMBEDDINGS.search(key)]:
        raise bad(
            f"Adapters that change an embedding or lm_head are not supported: {embeddings[:4]}. "
            "Merge it into the model with PEFT."
        )
    if beside := [key for key in unmatched if _BESIDE_LAYERS.search(key)]:
        raise bad(
            f"Adapters may not change a projection outside the layers: {beside[:4]}. Merge it into "
            "the model with PEFT, or train one with that module in exclude_modules."
        )
    if unmatched:
        raise bad(
            f"{len(unmatched)} keys match no linear layer of this model, such as {unmatched[:4]}. "
            "Check that it was made for this model, and without other modules_to_save."
        )
    if not any_factor:
        raise bad("It has no lora_A and lora_B tensors. Save it again.")


def _check_ranks(factors: Mapping[str, Factors], most: int) -> None:
    for name, each in factors.items():
        if each.a.ndim == 2 and each.rank > most:
            raise bad(f"{name} has rank {each.rank}, above max_lora_rank={most}. Raise that.")


def _digest(factors: Mapping[str, Factors], heads: Mapping[str, NDArray[Any]]) -> bytes:
    digest = hashlib.sha256()
    entries = [(name, (a, b), scale) for name, (a, b, scale) in factors.items()]
    entries += [(name, (array,), 1) for name, array in heads.items()]  # type: ignore[misc]
    for name, arrays, scale in sorted(entries, key=lambda entry: entry[0]):
        for array in arrays:
            digest.update(repr((name, float(scale), array.shape, str(array.dtype))).encode())
            digest.update(array.tobytes())
    return digest.digest()
