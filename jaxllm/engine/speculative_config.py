"""Reads vLLM's `speculative_config`.

Speculation changes no token, so whatever prevents it gives a warning, and the engine runs without.
"""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

from jaxllm._utils.checks import check_integer
from jaxllm.errors import invalid

logger = logging.getLogger(__name__)

_METHODS = {
    **dict.fromkeys(("ngram", "[ngram]", "ngram_gpu"), "ngram"),
    **dict.fromkeys(("mtp", "qwen3_5_mtp", "qwen3_next_mtp"), "mtp"),
    **dict.fromkeys(("deepseek_mtp", "glm4_moe_mtp", "glm4_moe_lite_mtp"), "mtp"),
    **{method: method for method in ("draft_model", "eagle3", "dflash")},
}
_LONGEST_DRAFT = 64
# These keys become the draft model's `EngineArgs`, under the names beside them.
_MODEL_KEYS = {
    **{key: key for key in ("model", "revision", "quantization", "kv_cache_dtype")},
    "max_model_len": "max_model_len",
    "draft_tensor_parallel_size": "tensor_parallel_size",
}
_COMMON_KEYS = "method", "num_speculative_tokens", "num_speculative_tokens_per_batch_size"
_HEAD_KEYS = "model", "revision", "quantization", "kv_cache_dtype"
_KEYS_OF = {
    "ngram": ("prompt_lookup_min", "prompt_lookup_max"),
    "draft_model": _MODEL_KEYS,
    **dict.fromkeys(("eagle3", "dflash"), _HEAD_KEYS),
}


@dataclasses.dataclass(frozen=True)
class SpeculativeConfig:
    method: str  # One of the values of `_METHODS`.
    num_speculative_tokens: int  # The longest draft.
    per_batch_size: tuple[tuple[int, ...], ...]  # Each is (fewest sequences, most, longest draft).
    prompt_lookup: range  # The lengths of the n-grams that are looked up.
    model_args: Mapping[str, Any]
    sets_length: bool  # Otherwise a head's checkpoint says how long its drafts are.
    is_default: bool = False  # Nobody asked for it, so it takes no memory and gives no warning.

    def longest_draft(self, sequences: int) -> int:
        """Returns the limit on each draft while so many sequences decode."""
        limits = (most for low, high, most in self.per_batch_size if low <= sequences <= high)
        return min([*limits, self.num_speculative_tokens])


def warn_of_no_speculation(problem: object) -> None:
    logger.warning("Running without speculation, which changes no token. %s", problem)


def read_speculative_config(args: Any) -> SpeculativeConfig | None:
    """Returns what an `EngineArgs` asks for, in any of vLLM's spellings, if that can be done.

    The checkpoint of a "draft_model" may yet turn out to be a head.
    """
    shorthands = {
        "method": args.spec_method,
        "model": args.spec_model or args.speculative_model,
        "num_speculative_tokens": args.spec_tokens or args.num_speculative_tokens,
    }
    try:
        if not isinstance(given := args.speculative_config, Mapping | None):
            raise invalid("speculative_config", given, "be a dict")
        pairs = *shorthands.items(), *(given or {}).items()
        fields = {key: value for key, value in pairs if value is not None}
        if not fields:
            return dataclasses.replace(_checked({"method": "ngram"}), is_default=True)
        return None if fields.get("method") == "none" else _checked(fields)
    except (TypeError, ValueError) as error:
        warn_of_no_speculation(error)
        return None


def _checked(fields: dict[str, Any]) -> SpeculativeConfig:
    model = fields.get("model")
    implied = "mtp" if model is None else _METHODS.get(str(model), "draft_model")
    if (method := _METHODS.get(str(fields.get("method", implied)))) is None:
        raise invalid(
            "method", fields["method"], f"be one of {[*dict.fromkeys(_METHODS.values()), 'none']}"
        )
    if "model" in _KEYS_OF.get(method, ()) and model is None:
        raise invalid("model", None, "name the draft model or the head in speculative_config")
    tokens = fields.get("num_speculative_tokens", 15 if method == "ngram" else 4)
    check_integer("num_speculative_tokens", tokens, 1, _LONGEST_DRAFT)
    # As in vLLM, one of these stands for both.
    shortest = fields.get("prompt_lookup_min", fields.get("prompt_lookup_max", 2))
    longest = fields.get("prompt_lookup_max", fields.get("prompt_lookup_min", 16))
    check_integer("prompt_lookup_min", shortest, 1)
    check_integer("prompt_lookup_max", longest, shortest)
    name = "num_speculative_tokens_per_batch_size"
    triples = fields.get(name, ())
    if not all(isinstance(each, list | tuple) and len(each) == 3 for each in triples):
        raise invalid(name, triples, "hold triples of (fewest sequences, most, tokens)")
    for number in (number for each in triples for number in each):
        check_integer(name, number, 0)
    used = {*_COMMON_KEYS, *_KEYS_OF.get(method, ()), *["model"] * (str(model) in _METHODS)}
    if others := sorted(map(str, fields.keys() - used)):
        logger.warning("These keys of speculative_config have no effect: %s", ", ".join(others))
    return SpeculativeConfig(
        method,
        int(tokens),
        tuple(map(tuple, triples)),
        range(shortest, longest + 1),
        {its: fields[key] for key, its in _MODEL_KEYS.items() if key in used & fields.keys()},
        "num_speculative_tokens" in fields,
    )
