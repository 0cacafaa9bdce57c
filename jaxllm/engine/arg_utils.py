"""Defines and checks the engine's settings, under vLLM's names."""

import argparse
import dataclasses
import difflib
import inspect
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Self

from jaxllm._checks import (
    as_list,
    check_integer,
    check_length,
    check_number,
    check_switch,
    is_one_of,
)
from jaxllm.engine import flags
from jaxllm.engine.vllm_keywords import DEFAULTS, REFUSED, VllmKeywords
from jaxllm.errors import invalid, unsupported
from jaxllm.pooling_params import PoolerConfig
from jaxllm.structured.config import read_config
from jaxllm.structured.reply_formats import CALL_PARSERS

if TYPE_CHECKING:
    from jaxllm.models.config import ModelConfig

__all__ = ["AsyncEngineArgs", "EngineArgs"]

_DTYPES = {"half": "float16", "float": "float32"} | {
    name: name for name in ("auto", "float32", "bfloat16", "float16")
}
_ATTENTION_BACKENDS = ("auto", "native", "xla", "mosaic", "wgmma", "triton", "interpret")
# The readers that give these a meaning need JAX, which this module must not import.
_QUANTIZATIONS = (
    "int8", "int4", "fp8", "bitsandbytes", "awq", "awq_marlin", "auto_awq", "gptq", "gptq_marlin",
    "auto_gptq", "moe_wna16", "compressed-tensors", "mxfp4", "gpt_oss_mxfp4", "auto-round", "inc",
    "modelopt",
)  # fmt: skip
_ROUNDINGS = {"int8_per_channel_weight_only": "int8"}  # vLLM's name for the same.
_CHOICES = {
    "kv_cache_dtype": ("auto", "fp8", "fp8_e4m3", "fp8_e5m2", "float16", "bfloat16"),
    "load_format": ("auto", "safetensors", "hf", "bitsandbytes", "dummy"),
    "tokenizer_mode": ("auto", "hf"),
    "scheduling_policy": ("priority", "fcfs"),
    "runner": ("auto", "generate", "pooling"),
    "convert": ("auto", "none", "embed", "classify"),
    "task": ("auto", "generate", "embed", "embedding", "classify", "score", "reward"),
    "logprobs_mode": ("raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"),
}
_POSITIVE = (
    "tensor_parallel_size",
    "kv_cache_memory_bytes",
    "num_gpu_blocks_override",
    "block_size",
    "max_num_seqs",
    "max_num_batched_tokens",
    "max_loras",
    "max_lora_rank",
    "max_cpu_loras",
)


@dataclasses.dataclass
class EngineArgs(VllmKeywords):  # type: ignore[misc]
    """Holds the engine's settings, which `docs/api.md` describes. None always means the default."""

    model: str
    _: dataclasses.KW_ONLY
    tokenizer: str | None = None
    revision: str | None = None
    served_model_name: Any = None
    tokenizer_revision: str | None = None
    tokenizer_mode: str = "auto"
    skip_tokenizer_init: bool = False
    trust_remote_code: bool = False
    code_revision: str | None = None
    download_dir: str | None = None
    hf_token: str | bool | None = dataclasses.field(default=None, repr=False)
    hf_overrides: Mapping[str, Any] | Callable[[Any], Any] | None = None
    chat_template: str | None = None
    default_chat_template_kwargs: Mapping[str, Any] | None = None
    dtype: Any = "auto"
    quantization: str | None = None
    kv_cache_dtype: str = "auto"
    load_format: str = "auto"
    seed: int = 0
    generation_config: str = "auto"
    override_generation_config: Mapping[str, Any] | None = None

    tensor_parallel_size: int = 1
    mesh: Any = None
    max_model_len: int | None = None
    gpu_memory_utilization: float | None = None
    kv_cache_memory_bytes: int | None = None
    num_gpu_blocks_override: int | None = None
    block_size: int = 16
    disable_hybrid_kv_cache_manager: bool = False
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    enable_prefix_caching: bool = True
    scheduling_policy: str = "priority"
    async_scheduling: bool = True
    batch_invariant: bool = False
    attention_backend: Any = "auto"
    compilation_cache: bool = True
    structured_outputs_config: Any = None
    guided_decoding_backend: str = "auto"
    reasoning_parser: str | None = None
    tool_call_parser: str | None = None
    max_logprobs: int = 20
    logprobs_mode: str = "raw_logprobs"
    logits_processors: Any = None
    enable_prompt_embeds: bool = False
    return_sampling_mask: bool = False

    speculative_config: Any = None
    spec_method: Any = None  # These five are shorthands for its keys, and older names.
    spec_model: Any = None
    spec_tokens: int | None = None
    speculative_model: Any = None
    num_speculative_tokens: int | None = None

    enable_lora: bool = False
    max_loras: int = 8
    max_lora_rank: int = 16
    max_cpu_loras: int | None = None

    runner: str = "auto"
    convert: str = "auto"
    task: str = "auto"  # The older spelling of `runner` and `convert`.
    pooler_config: Any = None
    override_pooler_config: Any = None  # The older name of `pooler_config`.
    disable_log_stats: bool = False  # `LLM` defaults to True.
    otlp_traces_endpoint: str | None = None
    use_tqdm_on_load: bool = True
    log_level: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.model, str | os.PathLike):
            raise invalid("model", self.model, "be a Hugging Face name or a folder")
        self.model = os.path.expanduser(self.model)
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value is None:
                setattr(self, field.name, field.default)
            elif field.name in REFUSED and not is_one_of(value, REFUSED[field.name][1:]):
                raise unsupported(field.name, value, REFUSED[field.name][0])
            elif field.type is bool:
                check_switch(field.name, value)
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise invalid(name, getattr(self, name), f"be one of {choices}")
        self.quantization = _ROUNDINGS.get(str(self.quantization), self.quantization)
        if not is_one_of(self.quantization, (None, *_QUANTIZATIONS)):
            way_out = f"It can be one of {_QUANTIZATIONS}. A quantised checkpoint needs none."
            raise unsupported("quantization", self.quantization, way_out)
        for name in _POSITIVE:
            if getattr(self, name) is not None:
                check_integer(name, getattr(self, name), 1)
        check_integer("seed", self.seed)
        check_length("max_model_len", self.max_model_len, 2)
        if not (isinstance(self.hf_overrides, Mapping | None) or callable(self.hf_overrides)):
            raise invalid("hf_overrides", self.hf_overrides, "be a dict or a function")
        for name in "override_generation_config", "default_chat_template_kwargs":
            if not isinstance(getattr(self, name), Mapping | None):
                raise invalid(name, getattr(self, name), "be a dict")
        if self.gpu_memory_utilization is not None:
            check_number("gpu_memory_utilization", self.gpu_memory_utilization, 0, 1, above=True)
        self.structured_outputs_config = read_config(
            self.structured_outputs_config, self.guided_decoding_backend, self.reasoning_parser
        )
        if not is_one_of(self.tool_call_parser, (None, "", "hf", *CALL_PARSERS)):
            way_out = f"It can be one of {(*CALL_PARSERS, 'hf')}, or unset to follow the template."
            raise unsupported("tool_call_parser", self.tool_call_parser, way_out)
        check_integer("max_logprobs", self.max_logprobs, -1)
        self.logits_processors = as_list("logits_processors", self.logits_processors) or None
        self.pooler_config = _pooler_config(self.override_pooler_config or self.pooler_config)
        self.dtype = _dtype_name(self.dtype)
        self.attention_backend = _backend_name(self.attention_backend)

    def create_model_config(self) -> "ModelConfig":
        """Reads the model's configuration, and no weights."""
        from jaxllm.engine.startup.model_config import describe_model, pinned  # This loads JAX.

        return dataclasses.replace(describe_model(pinned(self))[0], model=self.model)

    @classmethod
    def add_cli_args(cls, parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        """Adds a flag for each setting, such as --max-model-len and --no-enable-prefix-caching."""
        flags.add_flags(parser, dataclasses.fields(cls), _CHOICES)
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        values: dict[str, Any] = {f.name: vars(args).get(f.name) for f in dataclasses.fields(cls)}
        return cls(**values)


@dataclasses.dataclass
class AsyncEngineArgs(EngineArgs):
    """Holds the settings of `AsyncLLM`."""

    _: dataclasses.KW_ONLY
    enable_log_requests: bool = False  # Logs each request's id when it arrives.


def check_keywords(options: Mapping[str, Any]) -> None:
    """Raises for a keyword that is no setting, and names the nearest that are."""
    known = [field.name for field in dataclasses.fields(EngineArgs)]
    for name in sorted(options.keys() - set(known)):
        nearest = " or ".join(difflib.get_close_matches(name, known, 2))
        advice = f"Did you mean {nearest}?" if nearest else "help(LLM) lists the settings."
        raise TypeError(f"LLM() got an unexpected keyword argument {name!r}. {advice}")


def signature_with_settings(function: Callable[..., Any]) -> inspect.Signature:
    """Returns a function's signature with jaxllm's own settings before its `**options`."""
    signature = inspect.signature(function)
    *first, options = signature.parameters.values()
    settings = inspect.signature(EngineArgs).parameters.values()
    own = [
        each for each in settings if each.kind is each.KEYWORD_ONLY and each.name not in DEFAULTS
    ]
    own = [each.replace(default=True) if each.name == "disable_log_stats" else each for each in own]
    return signature.replace(parameters=[*first, *own, options])


def _pooler_config(given: Any) -> PoolerConfig:
    """Returns a new `PoolerConfig`, given one, a dict of its fields or None."""
    if isinstance(given, PoolerConfig):
        return dataclasses.replace(given)
    if not isinstance(given, Mapping | None):
        raise invalid("pooler_config", given, "be a PoolerConfig or a dict")
    known = [field.name for field in dataclasses.fields(PoolerConfig)]
    if not set(given or {}) <= set(known):
        raise invalid("pooler_config", given, f"have no keys but {', '.join(known)}")
    return PoolerConfig(**given or {})


def _dtype_name(dtype: Any) -> str:
    """Returns the standard name of a dtype, given a name or a dtype of torch, NumPy or JAX."""
    name = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.").lower()
    if name not in _DTYPES:
        raise invalid("dtype", dtype, "be 'auto', 'float32', 'bfloat16' or 'float16'")
    return _DTYPES[name]


def _backend_name(backend: Any) -> str:
    """Returns the name of an attention backend. The names of vLLM's backends become "auto"."""
    name = str(getattr(backend, "name", backend))
    if name.lower() in _ATTENTION_BACKENDS:
        return name.lower()
    if name.isupper() or name.lower().startswith(("flash", "triton_", "flex_")):
        return "auto"  # It names one of vLLM's backends.
    raise invalid("attention_backend", backend, f"be one of {_ATTENTION_BACKENDS}")
