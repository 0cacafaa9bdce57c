"""Turns a described model into a loaded one and a runner, failing as early as it can."""

import dataclasses
import logging
from pathlib import Path

import jax
from flax import nnx

from jaxllm.engine.arg_utils import EngineArgs
from jaxllm.engine.description import describe_model, model_source, pinned, tasks_of
from jaxllm.engine.sizing import Sizing
from jaxllm.errors import invalid
from jaxllm.memory_plan import MemoryPlan
from jaxllm.models import loading, snapshots
from jaxllm.models.base import Model
from jaxllm.models.config import ModelConfig
from jaxllm.models.layers import Table
from jaxllm.runner.backends import Backend, choose_backend, choose_product
from jaxllm.runner.compilation_cache import cache_folder, enable_compilation_cache
from jaxllm.runner.free_memory import free_bytes
from jaxllm.runner.hardware import CARDS, Hardware, allocator_share, default_device
from jaxllm.runner.memory import Footprint
from jaxllm.runner.runner import Runner

logger = logging.getLogger(__name__)


def plan_memory(args: EngineArgs, card: str | None) -> MemoryPlan:
    """For an idle card of this name, or else for this machine as it is. It reads no weights."""
    free: int | None
    if card is None:
        hardware, free = Hardware.of(default_device()), free_bytes(default_device())
    elif card in CARDS:
        hardware, gibibytes = CARDS[card]
        free = int(gibibytes * 2**30 * allocator_share())
    else:
        raise invalid("gpu", card, f"be one of {', '.join(CARDS)}")
    return Sizing(args, *describe_model(pinned(args), hardware), hardware, free).settle()[1]


def start_runner(args: EngineArgs, config: ModelConfig, model: Model) -> tuple[Runner, ModelConfig]:
    """Plans the memory, then loads the weights into `model` and allocates the pool.

    The description that it returns has what the memory and the checkpoint turned out to allow.
    """
    if args.compilation_cache:
        enable_compilation_cache()
    device = default_device()
    sizing = Sizing(args, config, model, Hardware.of(device), free_bytes(device))
    footprint, plan = sizing.settle()
    checkpoint = None if args.load_format == "dummy" else _checkpoint(args, model)
    if checkpoint and _match_head(args, config, model, checkpoint):
        footprint, plan = dataclasses.replace(sizing).settle()
    if plan.max_model_len < config.max_model_len:
        lengths = plan.max_model_len, config.max_model_len
        logger.warning("max_model_len is %d, not %d: the cache holds no more.", *lengths)
    model.fit_context(plan.max_model_len)
    backends, adapters = _backends(args, model, footprint, device), None
    names = sorted({backend.name for backend in backends.values()})
    if layout := footprint.layout:
        adapters = (
            layout,
            choose_product(names[-1], layout.slots, layout.rank, config.dtype, device),
        )
    if checkpoint:
        loading.load_weights(model, checkpoint, device)
    else:
        loading.randomise_weights(model, args.seed, device)
    logger.info(
        "%s in %s on %s, with %s attention and a cache of %d tokens",
        *(args.model, config.dtype, device.device_kind, " and ".join(names), plan.cached_tokens),
    )
    config = dataclasses.replace(
        config,
        max_model_len=plan.max_model_len,
        runner_type=config.runner_type if model.generates else "pooling",
        supported_tasks=tasks_of(model),
    )
    runner = Runner(model, backends, footprint.limits, plan, device, args.logprobs_mode, adapters)
    return runner, config


def _backends(
    args: EngineArgs, model: Model, footprint: Footprint, device: jax.Device
) -> dict[int | None, Backend]:
    """For each of the layers' windows."""
    spec, limits = footprint.spec, footprint.limits
    verdicts = cache_folder() if args.compilation_cache else None
    # A window that holds the whole context needs no work list of its own.
    specs = {
        window: dataclasses.replace(spec, window=window)
        if 0 < (window or 0) < limits.max_model_len
        else spec
        for window in dict.fromkeys(layer.window for layer in model.layers)
    }
    budget = limits.token_buckets[-1]
    chosen = {
        each: choose_backend(args.attention_backend, each, device, budget, verdicts)
        for each in dict.fromkeys(specs.values())
    }
    return {window: chosen[each] for window, each in specs.items()}


def _checkpoint(args: EngineArgs, model: Model) -> loading.Checkpoint:
    if snapshots.has_weights(Path(args.model)):
        return snapshots.OrbaxCheckpoint(Path(args.model), model.base_prefix)
    return loading.Checkpoint(model_source(args).weight_files(), model.base_prefix)


def _match_head(
    args: EngineArgs, config: ModelConfig, model: Model, checkpoint: loading.Checkpoint
) -> bool:
    """Gives the model the language head that the checkpoint has. Returns whether that changed."""
    before = model.lm_head
    if model.lm_head is not None and "lm_head.weight" not in checkpoint:
        if config.runner_type == "pooling" or model_source(args).find("modules.json"):
            model.drop_head()  # Embedding models are often published without it.
    elif model.generates and model.lm_head is None and checkpoint.has_own_head(model):
        logger.warning("config.json ties lm_head to the embedding, but they differ. Using both.")
        dims = model.dimensions
        model.lm_head = nnx.data(Table("lm_head", dims.vocab, dims.hidden, config.dtype))
        if args.quantization:
            model.quantise()
    return model.lm_head is not before
