"""An adapter on the host, checked against its model."""

import dataclasses
import hashlib
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxllm._arrays import check_floats, on_host
from jaxllm._checks import check_integer, check_number
from jaxllm.errors import VLLMValidationError, invalid, unsupported

PREFIX = "base_model.model."  # PEFT's, before the model's own names.
_FACTOR = re.compile(r"(.+)\.lora_([AB])(?:\.\w+)?\.weight")
_EMBEDDINGS = re.compile(r"lora_embedding_|\b(lm_head|embed_tokens|wte|wpe|\w+_embeddings)\b")
_VARIANTS = re.compile(
    r"use_(?!rslora$)\w+|(?!(eva|corda|loftq|lora_ga|megatron)_)\w+_config|lora_bias"
    r"|alora_invocation_tokens|layer_replication|trainable_token_indices|target_parameters"
)
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # They leave the base weights alone.


class Factors(NamedTuple):
    """The update of a weight [out, in] is scale * b @ a."""

    a: NDArray[Any]  # [rank, in]
    b: NDArray[Any]  # [out, rank]
    scale: float


@dataclasses.dataclass(frozen=True)
class Targets:
    """What an adapter may touch in a model."""

    linears: Mapping[str, tuple[int, int]]  # By name: outputs and inputs.
    heads: Mapping[str, tuple[int, ...]]  # A classifier's tensors, which it may replace.
    base_prefix: str
    max_rank: int

    def resolve(self, name: str) -> str | None:
        """An adapter for the bare model lacks the prefix."""
        spellings = name, self.base_prefix + name
        return next((s for s in spellings if s in self.linears or s in self.heads), None)


@dataclasses.dataclass(frozen=True)
class Adapter:
    """Adapters with the same content are equal, whatever their names."""

    digest: bytes
    factors: Mapping[str, Factors] = dataclasses.field(compare=False, repr=False)
    heads: Mapping[str, NDArray[Any]] = dataclasses.field(compare=False, repr=False)
    origin: Mapping[str, Any] = dataclasses.field(compare=False, repr=False)  # Of its config.

    @classmethod
    def build(
        cls, config: Mapping[str, Any], given: Mapping[str, Any], targets: Targets
    ) -> "Adapter":
        """Copies the tensors."""
        _check_config(config)
        halves: dict[str, dict[str, NDArray[Any]]] = {}
        heads, unmatched = {}, []
        keys: dict[Any, str] = {}
        for key, tensor in given.items():
            name = str(key).removeprefix(PREFIX)
            match = _FACTOR.fullmatch(name)
            target = targets.resolve(match[1] if match else name)
            if target is None or target not in (targets.linears if match else targets.heads):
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
                heads[target] = _shaped(key, array, targets.heads[target])
        _check_matched(unmatched, bool(halves))
        factors = {
            targets.resolve(name) or name: _factors(name, pair, config, targets)
            for name, pair in halves.items()
        }
        origin = {name: config.get(name) for name in ("base_model_name_or_path", "task_type")}
        return cls(_digest(factors, heads), factors, heads, origin)


def _bad(message: str) -> VLLMValidationError:
    return VLLMValidationError(message, parameter="lora_request")


def _check_config(config: Mapping[str, Any]) -> None:
    plain = "Merge it into the model with PEFT, or train a plain LoRA."
    if (kind := config.get("peft_type") or "LORA") != "LORA":
        raise unsupported("peft_type", kind, plain)
    for name, value in config.items():
        if (value and _VARIANTS.fullmatch(name)) or (name == "bias" and value != "none"):
            raise unsupported(name, value, plain)
    if (start := config.get("init_lora_weights", True)) not in _PLAIN_STARTS:
        way_out = "It changes the base weights. Have PEFT convert it to a plain LoRA when saving."
        raise unsupported("init_lora_weights", start, way_out)
    check_integer("r", config.get("r"), 1)
    check_number("lora_alpha", config.get("lora_alpha"), -math.inf)


def _check_matched(unmatched: list[str], any_factor: bool) -> None:
    if embeddings := [key for key in unmatched if _EMBEDDINGS.search(key)]:
        raise _bad(
            f"Adapters that change an embedding or lm_head are not supported: {embeddings[:4]}. "
            "Merge it into the model with PEFT."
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
    rank, alpha = (
        _setting(config, "rank_pattern", "r", name),
        _setting(config, "alpha_pattern", "lora_alpha", name),
    )
    if rank > targets.max_rank:
        raise _bad(f"{name} has rank {rank}, above max_lora_rank={targets.max_rank}. Raise that.")
    outputs, inputs = targets.linears[targets.resolve(name) or name]
    return Factors(
        _shaped(f"{name}.lora_A", pair["A"], (rank, inputs)),
        _shaped(f"{name}.lora_B", pair["B"], (outputs, rank)),
        alpha / (math.sqrt(rank) if config.get("use_rslora") else rank),
    )


def _setting(config: Mapping[str, Any], patterns: str, default: str, module: str) -> Any:
    """The first pattern that matches the end of the module's name, from a dot on, wins."""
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
