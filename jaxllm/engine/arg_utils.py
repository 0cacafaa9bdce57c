"""The engine's settings, under vLLM's names."""

import argparse
import dataclasses
import json
import os
import typing
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from jaxllm._checks import (
    as_list,
    check_integer,
    check_length,
    check_number,
    check_switch,
    is_one_of,
)
from jaxllm.errors import invalid, unsupported
from jaxllm.pooling_params import PoolerConfig
from jaxllm.structured.config import read_config

if TYPE_CHECKING:
    from jaxllm.models.config import ModelConfig

__all__ = ["EngineArgs"]

_DTYPES = {"half": "float16", "float": "float32"} | {
    name: name for name in ("auto", "float32", "bfloat16", "float16")
}
_ATTENTION_BACKENDS = ("auto", "native", "xla", "mosaic", "wgmma", "triton", "interpret")
_CHOICES = {
    "load_format": ("auto", "safetensors", "hf", "dummy"),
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


def _refused(default: Any = None, *also: Any) -> Any:
    """A field that would change results and is not implemented: only these values pass."""
    return dataclasses.field(default=default, repr=False, metadata={"accepts": (default, *also)})


def _ignored(default: Any = None) -> Any:
    """A field that changes no result here."""
    return dataclasses.field(default=default, repr=False, metadata={"ignored": True})


@dataclasses.dataclass
class EngineArgs:
    """`docs/api.md` describes each setting. None always means the default."""

    model: str
    _: dataclasses.KW_ONLY
    tokenizer: str | None = None
    revision: str | None = None
    tokenizer_revision: str | None = None
    tokenizer_mode: str = "auto"
    skip_tokenizer_init: bool = False
    trust_remote_code: bool = False
    download_dir: str | None = None
    hf_token: str | bool | None = dataclasses.field(default=None, repr=False)
    hf_overrides: Mapping[str, Any] | Callable[[Any], Any] | None = None
    chat_template: str | None = None
    dtype: Any = "auto"
    quantization: str | None = None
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
    max_logprobs: int = 20
    logprobs_mode: str = "raw_logprobs"
    logits_processors: Any = None

    enable_lora: bool = False
    max_loras: int = 8
    max_lora_rank: int = 16
    max_cpu_loras: int | None = None

    runner: str = "auto"
    convert: str = "auto"
    task: str = "auto"  # The older spelling of those two.
    pooler_config: Any = None
    override_pooler_config: Any = None  # Its older name.
    disable_log_stats: bool = False  # `LLM` has True.
    otlp_traces_endpoint: str | None = None

    enable_lora_embedding_modules: bool = _refused(False)
    lora_dtype: Any = _refused("auto")
    kv_cache_dtype: str = _refused("auto")
    pipeline_parallel_size: int = _refused(1)
    data_parallel_size: int = _refused(1)
    masked_token_ids: Any = _refused(None, [])
    reasoning_parser: str | None = _refused(None, "")
    enable_prompt_embeds: bool = _refused(False)
    return_sampling_mask: bool = _refused(False)

    enable_sleep_mode: bool = _ignored(False)  # `sleep` is always there.
    enable_chunked_prefill: bool = _ignored(True)
    enforce_eager: bool = _ignored(False)
    compilation_config: Any = _ignored()
    disable_custom_all_reduce: bool = _ignored(False)
    distributed_executor_backend: Any = _ignored()
    attention_config: Any = _ignored()
    enable_extensible_kv_cache: bool = _ignored(False)
    model_impl: str = _ignored("auto")
    cpu_offload_gb: float = _ignored(0)
    fully_sharded_loras: bool = _ignored(False)
    use_tqdm_on_load: bool = _ignored(True)  # It only hides a bar.
    language_model_only: bool = _ignored(False)
    limit_mm_per_prompt: Any = _ignored()
    additional_config: Any = _ignored()
    speculative_config: Any = _ignored()
    speculative_model: str | None = _ignored()
    num_speculative_tokens: int | None = _ignored()
    swap_space: float = _ignored(0)
    device: Any = _ignored()
    max_seq_len_to_capture: int | None = _ignored()
    disable_async_output_proc: bool = _ignored(False)

    def __post_init__(self) -> None:
        if not isinstance(self.model, str | os.PathLike):
            raise invalid("model", self.model, "be a Hugging Face name or a folder")
        self.model = os.path.expanduser(self.model)
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value is None:
                setattr(self, field.name, field.default)
            elif "accepts" in field.metadata and not is_one_of(value, field.metadata["accepts"]):
                raise unsupported(field.name, value)
            elif field.type is bool and not field.metadata:
                check_switch(field.name, value)
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise invalid(name, getattr(self, name), f"be one of {choices}")
        if not is_one_of(self.quantization, (None, "int8")):
            way_out = "Pass quantization='int8' with an unquantised checkpoint."
            raise unsupported("quantization", self.quantization, way_out)
        for name in _POSITIVE:
            if getattr(self, name) is not None:
                check_integer(name, getattr(self, name), 1)
        check_integer("seed", self.seed)
        check_length("max_model_len", self.max_model_len, 2)
        if not (isinstance(self.hf_overrides, Mapping | None) or callable(self.hf_overrides)):
            raise invalid("hf_overrides", self.hf_overrides, "be a dict or a function")
        if not isinstance(overrides := self.override_generation_config, Mapping | None):
            raise invalid("override_generation_config", overrides, "be a dict")
        if self.gpu_memory_utilization is not None:
            check_number("gpu_memory_utilization", self.gpu_memory_utilization, 0, 1, above=True)
        self.structured_outputs_config = read_config(
            self.structured_outputs_config, self.guided_decoding_backend
        )
        check_integer("max_logprobs", self.max_logprobs, -1)
        self.logits_processors = as_list("logits_processors", self.logits_processors) or None
        self.pooler_config = _pooler_config(self.override_pooler_config or self.pooler_config)
        self.dtype = _dtype_name(self.dtype)
        self.attention_backend = _backend_name(self.attention_backend)

    def create_model_config(self) -> "ModelConfig":
        """Reads the model's configuration, and no weights."""
        from jaxllm.engine.description import describe_model, pinned  # It brings JAX.

        return dataclasses.replace(describe_model(pinned(self))[0], model=self.model)

    @classmethod
    def add_cli_args(cls, parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        """Adds a flag for each setting, such as --max-model-len and --no-enable-prefix-caching."""
        for field in dataclasses.fields(cls):
            kinds = typing.get_args(field.type) or (field.type,)
            options: dict[str, Any] = {
                "type": kinds[0] if kinds[0] in (int, float, str) else _parse
            }
            if kinds[0] is bool:
                options = {"action": argparse.BooleanOptionalAction}
            if field.metadata or field.name == "mesh":
                options["help"] = argparse.SUPPRESS
            parser.add_argument("--" + field.name.replace("_", "-"), **options)
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> "EngineArgs":
        values: dict[str, Any] = {f.name: vars(args).get(f.name) for f in dataclasses.fields(cls)}
        return cls(**values)


def _parse(text: str) -> Any:
    return json.loads(text) if text.startswith(("{", "[")) else text


def _pooler_config(given: Any) -> PoolerConfig:
    if isinstance(given, PoolerConfig):
        return dataclasses.replace(given)
    if not isinstance(given, Mapping | None):
        raise invalid("pooler_config", given, "be a PoolerConfig or a dict")
    known = [field.name for field in dataclasses.fields(PoolerConfig)]
    if not set(given or {}) <= set(known):
        raise invalid("pooler_config", given, f"have no keys but {', '.join(known)}")
    return PoolerConfig(**given or {})


def _dtype_name(dtype: Any) -> str:
    """Accepts names, and the dtypes of torch, NumPy and JAX."""
    name = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.").lower()
    if name not in _DTYPES:
        raise invalid("dtype", dtype, "be 'auto', 'float32', 'bfloat16' or 'float16'")
    return _DTYPES[name]


def _backend_name(backend: Any) -> str:
    name = str(getattr(backend, "name", backend))
    if name.lower() in _ATTENTION_BACKENDS:
        return name.lower()
    if name.isupper() or name.lower().startswith(("flash", "triton_", "flex_")):
        return "auto"  # One of vLLM's.
    raise invalid("attention_backend", backend, f"be one of {_ATTENTION_BACKENDS}")
