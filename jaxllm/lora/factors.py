"""Defines one weight's low-rank factors, and converts them from and to the form that PEFT saves."""

import math
import re
import statistics
from collections.abc import Mapping
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from jaxllm._utils.checks import check_number
from jaxllm.errors import VLLMValidationError, invalid

Pair = Mapping[str, NDArray[Any]]  # PEFT's tensors for one module, under "A" and "B".


class Factors(NamedTuple):
    """Holds the low-rank factors of one weight [out, in], whose update is scale * b @ a.

    For a stack of experts' matrices, both arrays have a first axis with one entry for each expert.
    """

    a: NDArray[Any]  # [rank, in]
    b: NDArray[Any]  # [out, rank]
    scale: float

    @property
    def rank(self) -> int:
        return int(self.b.shape[-1])


def bad(message: str) -> VLLMValidationError:
    return VLLMValidationError(message, parameter="lora_request")


def shaped(name: str, array: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    if array.shape != shape:
        raise bad(
            f"Tensor {name} has shape {array.shape}, but this model and the adapter's rank need "
            f"{shape}. Check that it was made for this model."
        )
    return array


def read_pair(
    name: str, pair: Pair, config: Mapping[str, Any], shape: tuple[int, ...], dtype: str
) -> Factors:
    """Checks PEFT's tensors for a weight [out, in] or [experts, out, in], which runs in `dtype`."""
    if len(pair) < 2:
        raise bad(f"{name} has only lora_{min(pair)}. Save it again.")
    # PEFT matches its patterns against whatever was targeted: the module, or its parameter.
    key = f"{name}.weight" if is_targeted(f"{name}.weight", config) else name
    rank = _setting(config, "rank_pattern", "r", key)
    alpha = _setting(config, "alpha_pattern", "lora_alpha", key)
    *experts, outputs, inputs = shape
    a = shaped(f"{name}.lora_A", pair["A"], (math.prod(experts) * rank, inputs))
    b = shaped(f"{name}.lora_B", pair["B"], (outputs, math.prod(experts) * rank))
    if experts:  # A has one expert's ranks together, and B has one rank's experts together.
        a, b = a.reshape(*experts, -1, inputs), b.reshape(outputs, -1, *experts).transpose(2, 0, 1)
    factors = Factors(a, b, alpha / (math.sqrt(rank) if config.get("use_rslora") else rank))
    # An infinity in one slot would reach the other requests of a step, as 0 times infinity.
    sizes = float(abs(a).max()), float(abs(b).max()) * abs(factors.scale)
    if max(sizes) > float(ml_dtypes.finfo(dtype).max):
        problem = f"{name} has values up to {max(sizes):.3g} after scaling"
        raise bad(f"{problem}, which {dtype} cannot hold. Check its lora_alpha.")
    return factors


def is_targeted(parameter: str, config: Mapping[str, Any]) -> bool:
    """Returns whether a configuration's `target_parameters` name this parameter."""
    return any(f".{parameter}".endswith(f".{end}") for end in config.get("target_parameters") or ())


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


def peft_form(
    factors: Mapping[str, Factors], routers: frozenset[str] = frozenset()
) -> tuple[dict[str, NDArray[Any]], dict[str, Any]]:
    """Returns PEFT's tensors for these factors, and the keys of its configuration that they need.

    PEFT adapts a stack of experts or one of these `routers` as a parameter, and not as a module.
    """
    tensors: dict[str, NDArray[Any]] = {}
    ranks, alphas = {}, {}
    targets: dict[str, list[str]] = {"target_modules": [], "target_parameters": []}
    for name, each in factors.items():
        (a, b, scale), module = each, name
        key = f"{name}.weight" if name in routers else name
        targets["target_parameters" if a.ndim == 3 or key != name else "target_modules"] += [key]
        ranks[re.escape(key)], alphas[re.escape(key)] = each.rank, float(scale * each.rank)
        if a.ndim == 3:
            module, _, last = name.rpartition(".")
            # PEFT wraps the experts once for each of their stacks, and the first ends up inside.
            module += ".base_layer" * (last != "down_proj" and f"{module}.down_proj" in factors)
            a, b = a.reshape(-1, a.shape[2]), b.transpose(1, 2, 0).reshape(b.shape[1], -1)
        tensors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
    rank, alpha = (statistics.mode(values.values()) for values in (ranks, alphas))
    config = {
        "target_modules": targets["target_modules"],
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {name: its for name, its in ranks.items() if its != rank},
        "alpha_pattern": {name: its for name, its in alphas.items() if its != alpha},
    }
    config |= {name: keys for name, keys in targets.items() if keys}
    return {name: np.ascontiguousarray(array) for name, array in tensors.items()}, config
