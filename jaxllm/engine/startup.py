"""Turns settings into a loaded model and a runner, failing as early as it can."""

import dataclasses
import logging
from typing import Any

from flax import nnx

from jaxllm.engine.arg_utils import EngineArgs
from jaxllm.models import loading
from jaxllm.models.config import ModelConfig, context_length, read_config
from jaxllm.models.decoder import Decoder, Dimensions
from jaxllm.models.layers import Table
from jaxllm.models.source import Source
from jaxllm.runner import memory
from jaxllm.runner.backends import choose_backend
from jaxllm.runner.compilation_cache import cache_folder, enable_compilation_cache
from jaxllm.runner.hardware import Hardware, default_device
from jaxllm.runner.runner import Runner
from jaxllm.scheduler.plan import Limits
from pallas_kernels.attention import AttentionSpec

logger = logging.getLogger(__name__)


def model_source(args: EngineArgs) -> Source:
    return Source(args.model, args.revision, args.download_dir, args.hf_token)


def pinned(args: EngineArgs) -> EngineArgs:
    """Names a Hub model's commit, so that its files match and cached ones need no request."""
    return dataclasses.replace(args, revision=model_source(args).commit() or args.revision)


def describe_model(args: EngineArgs) -> tuple[ModelConfig, Decoder]:
    """Returns the model's description, and the model without its weights."""
    hf_config, family = read_config(model_source(args), args.hf_overrides)
    dtype = args.dtype
    if dtype == "auto":
        stored = str(hf_config.dtype).removeprefix("torch.")
        dtype = Hardware.of(default_device()).fast_dtype(stored)
    model = family(hf_config, dtype)
    return ModelConfig(
        args.model, hf_config, dtype, context_length(args.max_model_len, model)
    ), model


def attention_spec(dims: Dimensions, dtype: str, page_size: int, max_seqs: int) -> AttentionSpec:
    return AttentionSpec(
        kv_heads=dims.kv_heads,
        group=dims.heads // dims.kv_heads,
        head_dim=dims.head_dim,
        page_size=page_size,
        max_seqs=max_seqs,
        dtype=dtype,
        scale=dims.attention_scale,
    )


def start_runner(args: EngineArgs, config: ModelConfig, model: Decoder) -> Runner:
    """Plans the memory, then loads the weights into `model` and allocates the pool."""
    if args.compilation_cache:
        enable_compilation_cache()
    device = default_device()
    hardware = Hardware.of(device)
    max_seqs = args.max_num_seqs or hardware.default_max_seqs
    budget = args.max_num_batched_tokens or max(hardware.default_token_budget, max_seqs)
    max_seqs = min(max_seqs, budget)
    budget = min(budget, max_seqs * config.max_model_len)
    spec = attention_spec(model.dimensions, config.dtype, args.block_size, max_seqs)
    pages = _pool_pages(args, config, model, spec, budget, device)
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
        prefix_caching=args.enable_prefix_caching,
    )
    verdicts = cache_folder() if args.compilation_cache else None
    backend = choose_backend(args.attention_backend, spec, device, budget, verdicts)
    _fill(args, config, model, device)
    logger.info(
        "%s in %s on %s, with %s attention and a cache of %d tokens",
        *(args.model, config.dtype, device.device_kind, backend.name),
        pages * spec.page_size,
    )
    return Runner(model, backend, limits, device)


def _pool_pages(
    args: EngineArgs,
    config: ModelConfig,
    model: Decoder,
    spec: AttentionSpec,
    budget: int,
    device: Any,
) -> int:
    page_bytes = spec.page_bytes * len(model.layers)
    if args.num_gpu_blocks_override:
        return args.num_gpu_blocks_override
    if args.kv_cache_memory_bytes:
        return args.kv_cache_memory_bytes // page_bytes
    one_request = -(-config.max_model_len // spec.page_size)
    reserved = loading.weight_bytes(model) + memory.step_bytes(
        model.dimensions, budget, spec.max_seqs
    )
    room = memory.pool_bytes(
        device, args.gpu_memory_utilization, reserved, one_request * page_bytes
    )
    # The scheduler keeps a page back for each running sequence.
    return min(room // page_bytes, spec.max_seqs * (one_request + 1))


def _fill(args: EngineArgs, config: ModelConfig, model: Decoder, device: Any) -> None:
    if args.load_format == "dummy":
        loading.randomise_weights(model, args.seed, device)
        return
    checkpoint = loading.Checkpoint(model_source(args).weight_files(), model.base_prefix)
    if model.lm_head is None and checkpoint.has_own_head(model):
        logger.warning("config.json ties lm_head to the embedding, but they differ. Using both.")
        dims = model.dimensions
        model.lm_head = nnx.data(Table("lm_head", dims.vocab, dims.hidden, config.dtype))
    loading.load_weights(model, checkpoint, device)
