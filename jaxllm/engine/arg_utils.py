"""Defines and checks the engine's settings, under vLLM's names."""

import argparse
import dataclasses
import difflib
import functools
import inspect
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Self

from jaxllm._utils.checks import (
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
from jaxllm.structured.replies.reply_formats import CALL_PARSERS

if TYPE_CHECKING:
    from jaxllm.models.loader.config import ModelConfig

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


def _setting(
    group: str, default: Any, help: str, *, shapes_results: bool = False, repr: bool = True
) -> Any:
    """Declares a setting. Its flag and its row in the manual are made from `help`, in Markdown.

    A batch job resumes only if the settings that shape results are the same. Sizes and kernels do
    not count, so that it may resume on another card.
    """
    metadata = {"group": group, "help": help, "shapes_results": shapes_results}
    return dataclasses.field(default=default, repr=repr, metadata=metadata)


_model, _generation, _memory, _speed, _adapters, _pooling, _reporting = (
    functools.partial(_setting, group)
    for group in ("model", "generation", "memory", "speed", "adapters", "pooling", "reporting")
)


@dataclasses.dataclass
class EngineArgs(VllmKeywords):  # type: ignore[misc]
    """Holds the engine's settings. None always means the default."""

    model: str = dataclasses.field(
        metadata={"group": "model", "help": "A Hugging Face name, or a folder of safetensors"}
    )
    _: dataclasses.KW_ONLY
    tokenizer: str | None = _model(
        None,
        "A name or a folder with a fast tokenizer, in place of the model's",
        shapes_results=True,
    )
    revision: str | None = _model(None, "The branch, tag or commit on the [Hub](models.md#files)")
    served_model_name: Any = _model(
        None, "What [batch results](batch.md) and the server call the model"
    )
    tokenizer_revision: str | None = _model(
        None, "The tokenizer's branch, tag or commit", shapes_results=True
    )
    tokenizer_mode: str = _model("auto", '`"hf"` is the same')
    skip_tokenizer_init: bool = _model(
        False, "Token ids in and out, with no text", shapes_results=True
    )
    trust_remote_code: bool = _model(False, "Lets a tokenizer run its own Python code")
    code_revision: str | None = _model(None, "The branch, tag or commit of that code")
    download_dir: str | None = _model(None, "Where downloads go, in place of Hugging Face's cache")
    hf_token: str | bool | None = _model(
        None, "A token for gated models, in place of the one that is logged in", repr=False
    )
    hf_overrides: Mapping[str, Any] | Callable[[Any], Any] | None = _model(
        None,
        "A dict that replaces fields of `config.json`, or a function that edits it",
        shapes_results=True,
    )
    chat_template: str | None = _model(
        None,
        "Jinja text, or a file of it, in place of the tokenizer's [template](chat.md)",
        shapes_results=True,
    )
    default_chat_template_kwargs: Mapping[str, Any] | None = _model(
        None, "A dict of defaults for the template's variables", shapes_results=True
    )
    dtype: Any = _model(
        "auto",
        '`"float32"`, `"bfloat16"` or `"float16"`, or that of torch, NumPy or JAX',
        shapes_results=True,
    )
    quantization: str | None = _model(
        None,
        '`"int8"`, `"fp8"`, `"int4"` or `"bitsandbytes"` [rounds the weights](quantisation.md)',
        shapes_results=True,
    )
    kv_cache_dtype: str = _model(
        "auto", '`"fp8"` [halves the KV cache](quantisation.md#the-kv-cache)', shapes_results=True
    )
    load_format: str = _model(
        "auto", '`"dummy"` gives random weights, and the others are the same', shapes_results=True
    )

    seed: int = _generation(
        0,
        "[Seeds](sampling.md#seeds) the requests that have none, and dummy weights",
        shapes_results=True,
    )
    generation_config: str = _generation(
        "auto",
        '`"vllm"` drops the model\'s sampling defaults; a folder supplies others',
        shapes_results=True,
    )
    override_generation_config: Mapping[str, Any] | None = _generation(
        None,
        "A dict that replaces those defaults, `eos_token_id` or `suppress_tokens`",
        shapes_results=True,
    )
    structured_outputs_config: Any = _generation(
        None,
        "The backend and defaults of [constraints](structured-outputs.md#constraints)",
        shapes_results=True,
    )
    guided_decoding_backend: str = _generation("auto", "The older name of that backend")
    reasoning_parser: str | None = _generation(
        None, "How the model [thinks](replies.md), if not as its tokenizer shows"
    )
    tool_call_parser: str | None = _generation(
        None, "How it calls tools, if not as its template shows", shapes_results=True
    )
    max_logprobs: int = _generation(
        20,
        "The most [logprobs](sampling.md#logprobs) a position, or -1 for any number",
        shapes_results=True,
    )
    logprobs_mode: str = _generation(
        "raw_logprobs",
        "Logprobs or logits, before or after the sampling options",
        shapes_results=True,
    )
    logits_processors: Any = _generation(
        None, "[JAX functions](sampling.md#logits-processors) for every request; only from Python"
    )
    enable_prompt_embeds: bool = _generation(
        False, "Takes prompts as [embeddings](steering.md#embeddings-as-input); only from Python"
    )
    return_sampling_mask: bool = _generation(
        False, "Lists the ids that each token was drawn from, in `sampling_mask.token_ids`"
    )

    tensor_parallel_size: int = _memory(1, "[Shards the model](scaling.md) over this many devices")
    mesh: Any = _memory(None, "The JAX mesh of those devices; only from Python")
    max_model_len: int | None = _memory(
        None,
        "Prompt plus output. Unset or -1, the model's context or what the cache holds",
        shapes_results=True,
    )
    gpu_memory_utilization: float | None = _memory(
        None,
        "The share of free memory for [the plan](memory.md#can-i-run-out-of-memory); unset, 0.95",
    )
    kv_cache_memory_bytes: int | None = _memory(
        None, "The [KV cache's size](memory.md#the-size-of-the-kv-cache), in place of what is left"
    )
    num_gpu_blocks_override: int | None = _memory(
        None, "The same in pages of every layer. It wins over the bytes"
    )
    block_size: int = _memory(16, "The tokens of a page")
    disable_hybrid_kv_cache_manager: bool = _memory(
        False, "Makes [sliding-window layers](memory.md#sliding-windows) keep all their pages"
    )

    max_num_seqs: int | None = _speed(
        None, "Sequences that run at once; unset, 256, or 512 from sm_90"
    )
    max_num_batched_tokens: int | None = _speed(
        None, "Tokens of a step; unset, 384 on a CPU, 2,048 on a card, 8,192 from sm_90"
    )
    enable_prefix_caching: bool = _speed(True, "Reuses the full pages of an identical prefix")
    scheduling_policy: str = _speed("priority", '`"fcfs"` ignores priorities, with a warning')
    async_scheduling: bool = _speed(True, "Overlaps the host's work with the device's")
    batch_invariant: bool = _speed(
        False,
        "Gives [the same bits](memory.md#the-same-bits-in-any-batch) in any batch, more slowly",
        shapes_results=True,
    )
    attention_backend: Any = _speed(
        "auto", "Names a [backend](architecture.md#attention) in place of the fastest that works"
    )
    compilation_cache: bool = _speed(
        True, "Keeps compiled programs in JAX's cache folder, or else `~/.cache/jaxllm`"
    )
    speculative_config: Any = _speed(
        None, '[Drafts](speculation.md) that change no token, such as `{"method": "ngram"}`'
    )
    spec_method: Any = _speed(None, "A shorthand for its method")
    spec_model: Any = _speed(None, "A shorthand for its draft model")
    spec_tokens: int | None = _speed(None, "A shorthand for the most tokens of its drafts")
    speculative_model: Any = _speed(None, "The older name of `spec_model`")
    num_speculative_tokens: int | None = _speed(None, "The older name of `spec_tokens`")

    enable_lora: bool = _adapters(False, "Makes room for [adapters](lora.md)")
    max_loras: int = _adapters(8, "The most adapters in a step")
    max_lora_rank: int = _adapters(16, "The highest rank of an adapter")
    max_cpu_loras: int | None = _adapters(
        None, "How many adapters the host keeps; unset, `max_loras`"
    )

    runner: str = _pooling(
        "auto",
        '`"pooling"` loads a model only to [embed, classify or score](pooling.md#options)',
        shapes_results=True,
    )
    convert: str = _pooling("auto", "The head that the model gets", shapes_results=True)
    task: str = _pooling(
        "auto", "The older spelling of `runner` and `convert`", shapes_results=True
    )
    pooler_config: Any = _pooling(None, "How hidden states are pooled", shapes_results=True)
    override_pooler_config: Any = _pooling(None, "The older name of `pooler_config`")

    disable_log_stats: bool = _reporting(
        False, "Collects no [metrics](observability.md). For `LLM`, the default is `True`"
    )
    otlp_traces_endpoint: str | None = _reporting(
        None, "The OpenTelemetry collector that gets a span for each request"
    )
    use_tqdm_on_load: bool = _reporting(
        True, "Prints the [start-up messages](api.md#what-it-prints)"
    )
    log_level: str | None = _reporting(None, '`"WARNING"` or above silences those too')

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
