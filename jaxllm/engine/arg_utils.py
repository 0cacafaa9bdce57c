"""Defines and checks the engine's settings, under vLLM's names."""

import argparse
import dataclasses
import difflib
import functools
import inspect
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Self

from jaxllm._utils import request_limits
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

_BACKGROUND = "rgba_background_color"
_DTYPES = {"half": "float16", "float": "float32"} | {
    name: name for name in ("auto", "float32", "bfloat16", "float16")
}
_ATTENTION_BACKENDS = ("auto", "native", "xla", "mosaic", "wgmma", "triton", "interpret")
# The readers that give these a meaning need JAX, which this module must not import.
_QUANTIZATIONS = (
    "int8", "int4", "fp8", "bitsandbytes", "awq", "awq_marlin", "auto_awq", "gptq", "gptq_marlin",
    "auto_gptq", "moe_wna16", "compressed-tensors", "mxfp4", "gpt_oss_mxfp4", "auto-round", "inc",
    "modelopt", "modelopt_fp4", "modelopt_mixed",
)  # fmt: skip
_MOST_SCHEDULER_STEPS = 64  # The memory plan has room for the results of two such bursts.
_DICTS = (
    *("override_generation_config", "default_chat_template_kwargs"),
    *("limit_mm_per_prompt", "mm_processor_kwargs", "media_io_kwargs"),
)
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


def _setting(default: Any, help: str, *, repr: bool = True, **more: Any) -> Any:
    """Declares a setting. Its flag and its row in the manual are made from `help`, in Markdown.

    With a `group`, it begins a section of `--help`. With `least`, it is an integer.
    """
    return dataclasses.field(default=default, repr=repr, metadata={"help": help, **more})


# A batch job resumes only if the settings that shape results are the same. Sizes and kernels do
# not count, so that it may resume on another card.
_shaping = functools.partial(_setting, shapes_results=True)


@dataclasses.dataclass
class EngineArgs(VllmKeywords):  # type: ignore[misc]
    """Holds the engine's settings. None always means the default."""

    model: str = dataclasses.field(
        metadata={"group": "model", "help": "A Hugging Face name, or a folder of safetensors"}
    )
    _: dataclasses.KW_ONLY
    tokenizer: str | None = _shaping(None, "A name or a folder, in place of the model's")
    revision: str | None = _setting(None, "The branch, tag or commit on the [Hub](models.md#files)")
    served_model_name: Any = _setting(None, "What batch results and the server call the model")
    tokenizer_revision: str | None = _shaping(None, "The tokenizer's branch, tag or commit")
    tokenizer_mode: str = _setting("auto", '`"hf"` is the same')
    skip_tokenizer_init: bool = _shaping(False, "Token ids in and out, with no text")
    trust_remote_code: bool = _setting(False, "Lets a tokenizer run its own Python code")
    code_revision: str | None = _setting(None, "The branch, tag or commit of that code")
    download_dir: str | None = _setting(None, "Where downloads go, if not to the usual cache")
    hf_token: str | bool | None = _setting(
        None, "A token for gated models, in place of the one that is logged in", repr=False
    )
    hf_overrides: Mapping[str, Any] | Callable[[Any], Any] | None = _shaping(
        None, "A dict that replaces fields of `config.json`, or a function that edits it"
    )
    chat_template: str | None = _shaping(
        None, "Jinja text, or a file of it, in place of the tokenizer's [template](chat.md)"
    )
    default_chat_template_kwargs: Mapping[str, Any] | None = _shaping(
        None, "A dict of defaults for the template's variables"
    )
    dtype: Any = _shaping("auto", '`"float32"`, `"bfloat16"` or `"float16"`, or such a dtype')
    quantization: str | None = _shaping(
        None, '`"int8"`, `"fp8"` or `"int4"` [rounds the weights](quantisation.md) as they load'
    )
    kv_cache_dtype: str = _shaping("auto", '`"fp8"` halves the [KV cache](quantisation.md)')
    load_format: str = _shaping("auto", '`"dummy"` gives random weights; the others are alike')

    seed: int = _shaping(
        0, "[Seeds](sampling.md#seeds) requests that have none", group="generation"
    )
    generation_config: str = _shaping("auto", '`"vllm"` or a folder replaces the sampling defaults')
    override_generation_config: Mapping[str, Any] | None = _shaping(
        None, "A dict that replaces those defaults, `eos_token_id` or `suppress_tokens`"
    )
    structured_outputs_config: Any = _shaping(
        None, "The backend and defaults of [constraints](structured-outputs.md#constraints)"
    )
    guided_decoding_backend: str = _setting("auto", "The older name of that backend")
    reasoning_parser: str | None = _setting(None, "How the model [thinks](replies.md), if known")
    tool_call_parser: str | None = _shaping(None, "How it calls tools, if not as its template does")
    max_logprobs: int = _shaping(
        20, "The most [logprobs](sampling.md#logprobs) a position, or -1 for any number", least=-1
    )
    logprobs_mode: str = _shaping("raw_logprobs", "Logprobs or logits, before or after edits")
    logits_processors: Any = _setting(
        None, "[JAX functions](sampling.md#logits-processors) for every request; only from Python"
    )
    enable_prompt_embeds: bool = _setting(
        False, "Takes prompts as [embeddings](steering.md#embeddings-as-input); only from Python"
    )
    return_sampling_mask: bool = _setting(
        False, "Lists the ids that each token was drawn from, in `sampling_mask.token_ids`"
    )
    enable_return_routed_experts: bool = _setting(
        False, "Gives the [experts that each token chose](training.md#routed-experts)"
    )

    tensor_parallel_size: int = _setting(
        1, "[Shards the model](scaling.md) over this many devices", group="memory", least=1
    )
    mesh: Any = _setting(None, "The JAX mesh of those devices; only from Python")
    data_parallel_size: int = _setting(
        1,
        "Runs this many [replicas](scaling.md#replicas), which share the prompts",
        group="memory",
        least=1,
    )
    max_model_len: int | None = _shaping(
        None, "Prompt plus output. Unset or -1, the model's context or what the cache holds"
    )
    gpu_memory_utilization: float | None = _setting(
        None, "The share of free memory for [the plan](memory.md); unset, 0.95"
    )
    kv_cache_memory_bytes: int | None = _setting(
        None, "The [KV cache's size](memory.md#the-size-of-the-kv-cache)", least=1
    )
    num_gpu_blocks_override: int | None = _setting(None, "The same in pages; it wins", least=1)
    block_size: int = _setting(16, "The tokens of a page", least=1)
    disable_hybrid_kv_cache_manager: bool = _setting(
        False, "Makes [sliding-window layers](memory.md#sliding-windows) keep all their pages"
    )

    max_num_seqs: int | None = _setting(
        None, "Sequences that run at once; unset, 256, or 512 from sm_90", group="speed", least=1
    )
    max_num_batched_tokens: int | None = _setting(
        None, "Tokens of a step; unset, 384 on a CPU, 2,048 on a card, 8,192 from sm_90", least=1
    )
    enable_prefix_caching: bool = _setting(True, "[Shares work](jobs.md) among prompts")
    scheduling_policy: str = _setting("priority", '`"fcfs"` ignores priorities, with a warning')
    async_scheduling: bool = _setting(True, "Overlaps the host's work with the device's")
    num_scheduler_steps: int = _setting(
        8, "The most decode steps in [one dispatch](#bursts); 1 turns bursts off", least=1
    )
    batch_invariant: bool = _shaping(
        False, "Gives [the same bits](memory.md#the-same-bits-in-any-batch) in any batch"
    )
    attention_backend: Any = _setting(
        "auto", "Names a [backend](architecture.md#attention) in place of the fastest that works"
    )
    compilation_cache: bool = _setting(True, "Keeps compiled programs between runs")
    speculative_config: Any = _setting(
        None, '[Drafts](speculation.md), from n-grams unless set. `{"method": "none"}` has none'
    )
    spec_method: Any = _setting(None, "A shorthand for its method")
    spec_model: Any = _setting(None, "A shorthand for its draft model")
    spec_tokens: int | None = _setting(None, "A shorthand for the most tokens of its drafts")
    speculative_model: Any = _setting(None, "The older name of `spec_model`")
    num_speculative_tokens: int | None = _setting(None, "The older name of `spec_tokens`")

    enable_lora: bool = _setting(False, "Makes room for [adapters](lora.md)", group="adapters")
    max_loras: int = _setting(8, "The most adapters in a step", least=1)
    max_lora_rank: int = _setting(16, "The highest rank of an adapter", least=1)
    max_expert_lora_rank: int | None = _setting(
        None, "The highest rank [on experts](lora.md#experts); unset, they take no adapter", least=1
    )
    max_cpu_loras: int | None = _setting(None, "How many adapters the host keeps", least=1)

    language_model_only: bool = _setting(
        False,
        "Takes no [pictures](images.md), and gives their memory to the cache",
        group="pictures",
    )
    limit_mm_per_prompt: Any = _setting(
        None, 'The most of one prompt, as `{"image": 2}`; unset, 999'
    )
    mm_processor_kwargs: Any = _shaping(None, "A dict that [sizes them](images.md#size-and-cost)")
    media_io_kwargs: Any = _shaping(None, "Sets the colour behind [transparency](images.md#files)")
    interleave_mm_strings: bool = _shaping(
        False, "Keeps them in place among the texts, for a template that takes no parts"
    )
    enable_mm_embeds: bool = _setting(False, "Takes them as [embeddings](images.md#embeddings)")
    allowed_local_media_path: str | None = _setting(
        None, "The one folder whose [files](images.md#files-and-hosts) a prompt may name"
    )
    allowed_media_domains: list[str] | None = _setting(None, "The only hosts that it may name")

    runner: str = _shaping(
        "auto", '`"pooling"` loads a model only to [pool](pooling.md#options)', group="pooling"
    )
    convert: str = _shaping("auto", "The head that the model gets")
    task: str = _shaping("auto", "The older spelling of `runner` and `convert`")
    pooler_config: Any = _shaping(None, "How hidden states are pooled")
    override_pooler_config: Any = _setting(None, "The older name of `pooler_config`")

    disable_log_stats: bool = _setting(
        False, "No [metrics](observability.md); `True` for `LLM`", group="reporting"
    )
    otlp_traces_endpoint: str | None = _setting(None, "The OpenTelemetry collector for traces")
    use_tqdm_on_load: bool = _setting(True, "Prints the [start-up messages](api.md#what-it-prints)")
    log_level: str | None = _setting(None, '`"WARNING"` or above silences those too')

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
            elif "least" in field.metadata:
                check_integer(field.name, value, field.metadata["least"])
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise invalid(name, getattr(self, name), f"be one of {choices}")
        self.quantization = _ROUNDINGS.get(str(self.quantization), self.quantization)
        if not is_one_of(self.quantization, (None, *_QUANTIZATIONS)):
            way_out = f"It can be one of {_QUANTIZATIONS}. A quantised checkpoint needs none."
            raise unsupported("quantization", self.quantization, way_out)
        check_integer("seed", self.seed)
        check_integer("num_scheduler_steps", self.num_scheduler_steps, 1, _MOST_SCHEDULER_STEPS)
        check_length("max_model_len", self.max_model_len, 2)
        if not (isinstance(self.hf_overrides, Mapping | None) or callable(self.hf_overrides)):
            raise invalid("hf_overrides", self.hf_overrides, "be a dict or a function")
        for name in _DICTS:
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
        self.logits_processors = as_list("logits_processors", self.logits_processors) or None
        self.pooler_config = _pooler_config(self.override_pooler_config or self.pooler_config)
        self.dtype = _dtype_name(self.dtype)
        self.attention_backend = _backend_name(self.attention_backend)
        self._check_picture_settings()

    @property
    def picture_limit(self) -> int:
        """The most pictures of one prompt. vLLM's `width` and `height` only guide its profiling."""
        limit = (self.limit_mm_per_prompt or {}).get("image", {})
        return limit.get("count", request_limits.PICTURES) if isinstance(limit, Mapping) else limit  # type: ignore[no-any-return]

    @property
    def picture_background(self) -> Any:
        options = (self.media_io_kwargs or {}).get("image") or {}
        return tuple(as_list(_BACKGROUND, options.get(_BACKGROUND, (255,) * 3)))

    def _check_picture_settings(self) -> None:
        check_integer("limit_mm_per_prompt", self.picture_limit, 0)
        options = (self.media_io_kwargs or {}).get("image") or {}
        if not isinstance(options, Mapping) or options.keys() - {_BACKGROUND}:
            raise invalid("media_io_kwargs", options, f"have only {_BACKGROUND} under 'image'")
        if len(colour := self.picture_background) != 3:
            raise invalid(_BACKGROUND, colour, "be three integers")
        for value in colour:
            check_integer(_BACKGROUND, value, 0, 255)
        if folder := self.allowed_local_media_path:
            self.allowed_local_media_path = os.path.abspath(os.path.expanduser(folder))
        hosts = self.allowed_media_domains
        hosts = [hosts] if isinstance(hosts, str) else as_list("allowed_media_domains", hosts)
        if not all(isinstance(host, str) and host and "/" not in host for host in hosts):
            raise invalid("allowed_media_domains", hosts, "list names such as 'example.org'")
        self.allowed_media_domains = hosts or None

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
