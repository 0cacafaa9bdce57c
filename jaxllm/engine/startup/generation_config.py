"""Reads what a model's generation_config.json says about sampling and stopping."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxllm._utils.checks import is_integer
from jaxllm.engine.arg_utils import EngineArgs
from jaxllm.errors import invalid
from jaxllm.models.loader.source import Source

_SAMPLING_FIELDS = {
    "max_new_tokens": "max_tokens",
    **{
        name: name
        for name in (
            *("temperature", "top_k", "top_p", "min_p", "skip_special_tokens"),
            *("repetition_penalty", "presence_penalty", "frequency_penalty"),
        )
    },
}


@dataclasses.dataclass(frozen=True)
class GenerationConfig:
    """Holds a model's default sampling params and its end-of-sequence tokens."""

    sampling: Mapping[str, Any]  # Keywords of SamplingParams, for calls that pass none.
    eos_ids: frozenset[int]  # These end a request, unless it has `ignore_eos`.
    fields: Mapping[str, Any]  # The file's fields after the overrides, for `save` and `export`.
    suppressed: tuple[int, ...]  # These are never drawn.

    @classmethod
    def read(cls, args: EngineArgs, source: Source, hf_config: Any) -> "GenerationConfig":
        """Reads the file that `args.generation_config` selects, and applies the overrides.

        With "vllm", the model's file supplies only the end-of-sequence and suppressed tokens.
        """
        if args.generation_config in ("auto", "vllm"):
            fields = source.read_json("generation_config.json")
        else:
            elsewhere = dataclasses.replace(source, name=str(args.generation_config), revision=None)
            fields = elsewhere.read_json("generation_config.json", required=True)
        overrides = dict(args.override_generation_config or {})
        if unknown := overrides.keys() - {
            *_SAMPLING_FIELDS,
            "eos_token_id",
            "suppress_tokens",
            "do_sample",
        }:
            rule = f"hold only eos_token_id, suppress_tokens, {', '.join(_SAMPLING_FIELDS)}"
            raise invalid("override_generation_config", sorted(unknown), rule)
        eos = (fields | overrides).get("eos_token_id", hf_config.eos_token_id)
        eos_ids = eos if isinstance(eos, list | tuple) else [] if eos is None else [eos]
        if not all(map(is_integer, eos_ids)):
            raise invalid("eos_token_id", eos, "be a token id or a list of them")
        suppressed = (fields | overrides).get("suppress_tokens") or []
        if not (isinstance(suppressed, list | tuple) and all(map(is_integer, suppressed))):
            raise invalid("suppress_tokens", suppressed, "be a list of token ids")
        fields = overrides if args.generation_config == "vllm" else fields | overrides
        fields = {**fields, "suppress_tokens": list(map(int, suppressed))} if suppressed else fields
        return cls(
            {
                ours: fields[key]
                for key, ours in _SAMPLING_FIELDS.items()
                if fields.get(key) is not None
            },
            frozenset(map(int, eos_ids)),
            {**fields, "eos_token_id": list(map(int, eos_ids))} if eos_ids else fields,
            tuple(token for token in suppressed if 0 <= token < hf_config.vocab_size),
        )
