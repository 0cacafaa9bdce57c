"""Turns settings into a loaded model and a runner, failing as early as it can."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

from flax import nnx

from jaxllm.engine.arg_utils import EngineArgs
from jaxllm.errors import invalid
from jaxllm.models import loading, pooling, snapshots
from jaxllm.models.base import Model
from jaxllm.models.config import ModelConfig, context_length, read_config
from jaxllm.models.layers import Table
from jaxllm.models.source import Source
from jaxllm.runner import memory
from jaxllm.runner.adapters import SlotLayout
from jaxllm.runner.backends import choose_backend, choose_product
from jaxllm.runner.compilation_cache import cache_folder, enable_compilation_cache
from jaxllm.runner.hardware import Hardware, default_device
from jaxllm.runner.runner import Runner, chunk_rows
from jaxllm.scheduler.plan import Limits
from pallas_kernels.attention import AttentionSpec

logger = logging.getLogger(__name__)


def model_source(args: EngineArgs) -> Source:
    return Source(args.model, args.revision, args.download_dir, args.hf_token)


def pinned(args: EngineArgs) -> EngineArgs:
    """Names a saved folder's snapshot, or a Hub model's commit, so that its files match.

    Cached files then need no request.
    """
    if snapshot := snapshots.current(Path(args.model).resolve()):
        tokenizer = None if args.tokenizer == args.model else args.tokenizer
        return dataclasses.replace(args, model=str(snapshot), tokenizer=tokenizer)
    return dataclasses.replace(args, revision=model_source(args).commit() or args.revision)


def describe_model(args: EngineArgs) -> tuple[ModelConfig, Model]:
    """Returns the model's description, and the model without its weights."""
    hf_config, family, suffix = read_config(model_source(args), args.hf_overrides)
    dtype = args.dtype
    if dtype == "auto":
        stored = str(hf_config.dtype).removeprefix("torch.")
        saved = snapshots.has_weights(Path(args.model))  # Training must resume unrounded.
        dtype = stored if saved else Hardware.of(default_device()).fast_dtype(stored)
    model = family(hf_config, dtype)
    _fit_heads(args, model, hf_config, suffix)
    pools = args.runner == "pooling" or _convert(args) != "none" or not model.generates
    length = context_length(args.max_model_len, model)
    if pools and args.max_model_len in (None, -1):
        length = min(
            length, pooling.text_settings(model_source(args)).get("max_seq_length") or length
        )
    config = ModelConfig(
        args.model,
        hf_config,
        dtype,
        length,
        "pooling" if pools else "generate",
        _tasks(model),
        args.max_logprobs,
        args.logprobs_mode,
    )
    return config, model


def _convert(args: EngineArgs) -> str:
    if args.convert != "auto":
        return args.convert
    by_task = {"embed": "embed", "embedding": "embed", "reward": "embed", "classify": "classify"}
    return by_task.get(args.task, "none")


def _fit_heads(args: EngineArgs, model: Model, hf_config: Any, suffix: str) -> None:
    """Leaves the model with the heads that its architecture's suffix and the settings ask for."""
    convert, classifies = _convert(args), suffix.endswith("Classification")
    if classifies or convert == "classify" or (suffix == "Model" and model.lm_head is not None):
        model.drop_head()
    if convert == "classify" or (classifies and convert != "embed"):
        classifier = model.build_classifier(hf_config, per_token="Token" in suffix)
        model.classifier = nnx.data(classifier)
    if "generate" in (args.runner, args.task) and not model.generates:
        raise invalid("runner", "generate", "be 'auto' or 'pooling' for a model that only pools")


def _tasks(model: Model) -> tuple[str, ...]:
    if model.classifier:
        return ("token_classify",) if model.classifier.per_token else ("classify", "token_classify")
    return (*(["generate"] if model.generates else []), "embed", "token_embed")


def attention_spec(model: Model, dtype: str, page_size: int, max_seqs: int) -> AttentionSpec:
    """Of a layer without a window."""
    dims = model.dimensions
    return AttentionSpec(
        kv_heads=dims.kv_heads,
        group=dims.heads // dims.kv_heads,
        head_dim=dims.head_dim,
        page_size=page_size,
        max_seqs=max_seqs,
        dtype=dtype,
        scale=dims.attention_scale,
        soft_cap=dims.attention_cap,
        causal=model.causal,
    )


def start_runner(args: EngineArgs, config: ModelConfig, model: Model) -> tuple[Runner, ModelConfig]:
    """Plans the memory, then loads the weights into `model` and allocates the pool.

    The description that it returns has what the memory and the checkpoint turned out to allow.
    """
    if args.compilation_cache:
        enable_compilation_cache()
    device = default_device()
    hardware = Hardware.of(device)
    max_seqs = args.max_num_seqs or hardware.default_max_seqs
    budget = args.max_num_batched_tokens or max(hardware.default_token_budget, max_seqs)
    if not model.causal:
        budget = max(budget, config.max_model_len)
    max_seqs = min(max_seqs, budget)
    budget = min(budget, max_seqs * config.max_model_len)
    spec = attention_spec(model, config.dtype, args.block_size, max_seqs)
    slots = min(args.max_loras, max_seqs) if args.enable_lora else 0
    layout = SlotLayout.of(model, slots, args.max_lora_rank, config.dtype) if slots else None
    fixed = loading.weight_bytes((model, layout and layout.types()))
    pages = _pool_pages(args, config, model, spec, budget, fixed, device)
    limits = Limits(
        max_seqs=max_seqs,
        max_model_len=memory.fit_context(
            config.max_model_len,
            pages * spec.page_size,
            may_shrink=args.max_model_len in (None, -1),
        ),
        pages=pages,
        page_size=spec.page_size,
        token_buckets=hardware.buckets(budget, config.dtype),
        cheap_padding=hardware.cheap_padding,
        prefix_caching=args.enable_prefix_caching and model.causal,
        whole_prompts=not model.causal,
        adapter_slots=slots,
    )
    model.fit_context(limits.max_model_len)
    verdicts = cache_folder() if args.compilation_cache else None
    # A window that holds the whole context needs no work list of its own.
    specs = {
        window: dataclasses.replace(spec, window=window)
        if 0 < (window or 0) < limits.max_model_len
        else spec
        for window in dict.fromkeys(layer.window for layer in model.layers)
    }
    chosen = {
        each: choose_backend(args.attention_backend, each, device, budget, verdicts)
        for each in dict.fromkeys(specs.values())
    }
    backends = {window: chosen[each] for window, each in specs.items()}
    adapters = None
    if layout:
        name = next(iter(backends.values())).name
        adapters = layout, choose_product(name, slots, layout.rank, config.dtype, device)
    _fill(args, config, model, device)
    logger.info(
        "%s in %s on %s, with %s attention and a cache of %d tokens",
        *(args.model, config.dtype, device.device_kind),
        " and ".join(sorted({backend.name for backend in backends.values()})),
        pages * spec.page_size,
    )
    config = dataclasses.replace(
        config,
        max_model_len=limits.max_model_len,
        runner_type=config.runner_type if model.generates else "pooling",
        supported_tasks=_tasks(model),
    )
    return Runner(model, backends, limits, device, args.logprobs_mode, adapters), config


def _pool_pages(
    args: EngineArgs,
    config: ModelConfig,
    model: Model,
    spec: AttentionSpec,
    budget: int,
    fixed_bytes: int,
    device: Any,
) -> int:
    page_bytes = spec.page_bytes * len(model.layers)
    if args.num_gpu_blocks_override:
        return args.num_gpu_blocks_override
    if args.kv_cache_memory_bytes:
        return args.kv_cache_memory_bytes // page_bytes
    one_request = -(-config.max_model_len // spec.page_size)
    reserved = fixed_bytes + memory.step_bytes(model.dimensions, budget, chunk_rows(spec.max_seqs))
    room = memory.pool_bytes(
        device, args.gpu_memory_utilization, reserved, one_request * page_bytes
    )
    # The scheduler keeps a page back for each running sequence.
    usable = spec.max_seqs * (one_request + 1)
    if not model.causal:  # Its pages last for two steps.
        usable = min(usable, 2 * (-(-budget // spec.page_size) + spec.max_seqs))
    return min(room // page_bytes, usable)


def _fill(args: EngineArgs, config: ModelConfig, model: Model, device: Any) -> None:
    if args.load_format == "dummy":
        loading.randomise_weights(model, args.seed, device)
        return
    source = model_source(args)
    checkpoint: loading.Checkpoint
    if snapshots.has_weights(Path(args.model)):
        checkpoint = snapshots.OrbaxCheckpoint(Path(args.model), model.base_prefix)
    else:
        checkpoint = loading.Checkpoint(source.weight_files(), model.base_prefix)
    if model.lm_head is not None and "lm_head.weight" not in checkpoint:
        if config.runner_type == "pooling" or source.find("modules.json"):
            model.drop_head()  # Embedding models are often published without it.
    elif model.generates and model.lm_head is None and checkpoint.has_own_head(model):
        logger.warning("config.json ties lm_head to the embedding, but they differ. Using both.")
        dims = model.dimensions
        model.lm_head = nnx.data(Table("lm_head", dims.vocab, dims.hidden, config.dtype))
    loading.load_weights(model, checkpoint, device)
