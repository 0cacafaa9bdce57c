"""Turns a described model into a loaded one and a model runner, failing as early as it can."""

import dataclasses
import functools
import logging
from pathlib import Path
from typing import Any

import jax

from jaxllm._utils.checks import check_number
from jaxllm._utils.notices import Notices
from jaxllm.engine.arg_utils import EngineArgs
from jaxllm.engine.lock import uninterrupted
from jaxllm.engine.progress import late_bar
from jaxllm.engine.startup.checkpoint import Opened, open_checkpoint
from jaxllm.engine.startup.drafter import Speculation, describe_speculation
from jaxllm.engine.startup.model_config import describe_model, pinned, tasks_of
from jaxllm.engine.startup.refusal import other_engines, plan_or_refuse
from jaxllm.engine.startup.sizing import Sizing
from jaxllm.engine.startup.tower import TowerSource
from jaxllm.engine.startup.vision import NO_ROOM
from jaxllm.errors import invalid
from jaxllm.memory_plan import MemoryPlan, size_text
from jaxllm.models.base import Model
from jaxllm.models.draft_head import DraftHead
from jaxllm.models.loader import loading
from jaxllm.models.loader.config import ModelConfig
from jaxllm.models.loader.sharding import Sharded, shard
from jaxllm.models.parallel.placement import Placement
from jaxllm.models.vision import Vision
from jaxllm.runner.compilation.blueprint import Blueprint
from jaxllm.runner.compilation.compilation_cache import cache_folder, enable_compilation_cache
from jaxllm.runner.compilation.head_blueprint import HeadBlueprint
from jaxllm.runner.compilation.precompiler import Precompiler
from jaxllm.runner.compilation.step_check import StepCheck
from jaxllm.runner.devices import pool
from jaxllm.runner.devices.choice import choose_placement, default_device, replicas_of
from jaxllm.runner.devices.free_memory import free_bytes
from jaxllm.runner.devices.hardware import (
    CARDS,
    SHARE_VARIABLE,
    Hardware,
    allocator_share,
    idle_card_offer,
)
from jaxllm.runner.head_runner import HeadRunner
from jaxllm.runner.kernels.native import NativeKernels, has_compiler
from jaxllm.runner.kernels.ops import ops_with
from jaxllm.runner.kernels.selection import Kernels, choose_kernels, choose_tower_attention
from jaxllm.runner.kv_cache import page_counts
from jaxllm.runner.memory import MemoryFootprint
from jaxllm.runner.model_runner import CacheDoesNotFit, ModelRunner
from jaxllm.runner.vision.encoder import ImageEncoder
from jaxllm.runner.vision.tower import TowerRunner
from jaxllm.runner.weight_copy import WeightCopy
from jaxllm.runner.weights import WeightStore

logger = logging.getLogger(__name__)


def plan_memory(args: EngineArgs, card: str | None) -> MemoryPlan:
    """Plans for an idle card of this name, or else for this machine. It reads no weights."""
    if card is None:
        args, native = pinned(args), _wants_native(args) and has_compiler()
        return _plan(_sizing_here(args, *describe_model(args), native=native)[0])
    if card not in CARDS:
        raise invalid("gpu", card, f"be one of {', '.join(CARDS)}")
    hardware, gibibytes = CARDS[card]
    check_number(SHARE_VARIABLE, allocator_share(), 0, 1, above=True)
    free = idle_card_offer(int(gibibytes * 2**30), allocator_share())
    args, shards = pinned(args), args.tensor_parallel_size
    return _plan(Sizing(args, *describe_model(args, hardware), shards, hardware, free))


def _plan(sizing: Sizing) -> MemoryPlan:
    if speculation := describe_speculation(
        sizing.args, sizing.config, sizing.model, sizing.hardware
    ):
        sizing = speculation.sizing_of_target(sizing)
    return plan_or_refuse(sizing)[1]


def _wants_native(args: EngineArgs) -> bool:
    if args.attention_backend not in ("auto", "native"):
        return False
    has_mesh = isinstance(args.mesh, jax.sharding.Mesh) and not args.mesh.empty
    return bool((args.mesh.devices.flat[0] if has_mesh else default_device()).platform == "cpu")


def _sizing_here(
    args: EngineArgs, config: ModelConfig, model: Model, *, native: bool
) -> tuple[Sizing, list[Placement]]:
    """Returns the sizing that fits each device, and the devices of each replica."""
    first = choose_placement(model, args.tensor_parallel_size, args.mesh)
    placements = replicas_of(first, args.data_parallel_size)
    devices = [device for each in placements for device in each.devices]
    hardware, free = Hardware.of(devices[0], native=native), free_bytes(devices)
    last = page_counts.read_count(_count_file(args, hardware))
    piece = pool.largest_piece(devices)
    return Sizing(args, config, model, first.shards, hardware, free, last, piece), placements


def _count_file(args: EngineArgs, hardware: Hardware) -> Path | None:
    """Names the file that remembers the page count of engines with these settings, any seed."""
    plain = {k: v for k, v in vars(args).items() if isinstance(v, str | int | float)}
    return page_counts.count_file(_cache_folder(args), (plain | {"seed": 0}, hardware))


def _cache_folder(args: EngineArgs) -> Path | None:
    return cache_folder() if args.compilation_cache else None


def prepare_kernels(args: EngineArgs) -> NativeKernels | None:
    """Turns on the compilation cache, and on a CPU starts to build the native kernels.

    It comes first, so that the build runs beside the reading of the tokenizer and the weights.
    """
    if args.compilation_cache:
        enable_compilation_cache()
    if not _wants_native(args):
        return None
    return NativeKernels(_cache_folder(args), required=args.attention_backend == "native")


def start_runners(
    args: EngineArgs,
    config: ModelConfig,
    model: Model,
    kernels: NativeKernels | None,
    notices: Notices,
    tower: TowerSource,
    speculation: Speculation | None = None,
    lost: int = 0,
) -> tuple[list[ModelRunner], ModelConfig]:
    """Plans the memory, then loads the weights and allocates the KV cache, for each replica.

    The configuration that it returns has what the memory and the checkpoint turned out to allow.
    `lost` is the free memory that an earlier try found to be in pieces too small to use.
    """
    # JAX imports some of itself for its first program, and cannot repeat that after a Ctrl-C.
    uninterrupted(jax.jit(lambda: 0).lower)
    native = kernels is not None and kernels.expected()
    sizing, placements = _sizing_here(args, config, model, native=native)
    if lost and sizing.free:
        sizing = dataclasses.replace(sizing, free=max(sizing.free - lost, 0))
    sizing = speculation.sizing_of_target(sizing) if speculation else sizing
    footprint, plan = plan_or_refuse(sizing)
    opened = None if args.load_format == "dummy" else open_checkpoint(args, config, model)
    if opened and opened.changed_model:
        footprint, plan = plan_or_refuse(dataclasses.replace(sizing))
    if not sizing.sets_cache:
        page_counts.write_count(
            _count_file(args, sizing.hardware), footprint.limits.pages_per_group
        )
    if sizing.hardware.widens(config.dtype):
        message = "%s has no bfloat16 products, so they run as float32. dtype='float16' is faster."
        logger.warning(message, plan.device)
    if plan.max_model_len < config.max_model_len:
        lengths = plan.max_model_len, config.max_model_len
        message = f"max_model_len is %d, not %d: the cache holds no more. {other_engines()}"
        logger.warning(message.strip(), *lengths)
    if isinstance(config._vision, Vision) and not footprint.encoder:
        logger.warning("%s language_model_only=True silences this.", NO_ROOM)
        config = dataclasses.replace(config, _vision=NO_ROOM)
    model.fit_context(plan.max_model_len)
    notices.say(
        f"Planned {size_text(plan.weights)} of weights and {size_text(plan.cache)} of KV cache on "
        f"{plan.device}, with max_model_len={plan.max_model_len}"
    )
    chosen, sharded = _design(args, model, footprint, placements[0], notices)
    blueprint = Blueprint(sharded.part, placements[0], chosen, footprint)
    if speculation and speculation.head and plan.drafter:
        blueprint.head_layers = tuple(sorted({*speculation.head.target_layers}))
    blueprints = [blueprint.on(each) for each in placements]
    for device in (d for each in placements for d in each.devices if sizing.hardware.is_gpu):
        uninterrupted(functools.partial(pool.grow_once, device, plan.total, plan.limit or 0))
    weights, precompiler = _load(args, config, sharded, opened, blueprints, kernels, notices)
    with notices.if_slow("Building the CPU kernels, once for this machine"):
        failed = kernels and native and not kernels.wait()
    if failed:
        precompiler.stop()
        del weights  # The native build failed, so plan and load again for XLA.
        config = dataclasses.replace(config, max_model_len=plan.max_model_len)
        return start_runners(args, config, model, None, notices, tower, speculation)
    stores, runners = _stores(sharded, weights, placements), []
    shared = precompiler, plan, args.logprobs_mode, notices
    encoders = _encoders(args, tower, footprint, placements, notices)
    try:
        for own, store, images in zip(blueprints, stores, encoders, strict=True):
            runners.append(ModelRunner(own, store, *shared, images=images))
    except CacheDoesNotFit:
        precompiler.stop()
        for runner in runners:
            runner.close()
        for store in stores:
            store.close()
        if sizing.sets_cache:
            raise
        runners = []
    if not runners:  # Outside the handler, no traceback keeps the first try's arrays alive.
        del weights
        notices.say("The card's free memory is in small pieces, so trying a smaller KV cache")
        lost = lost + (sizing.limit or 0) - plan.total + plan.cache // 4
        return start_runners(args, config, model, kernels, notices, tower, speculation, lost)
    names = " and ".join(chosen.names)
    notices.say(
        f"{args.model} in {config.dtype} on {plan.device}, with {names} "
        f"{'kernels' if native else 'attention'} and a cache of {plan.cached_tokens} tokens"
        + (f", in each of {len(runners)} replicas" if runners[1:] else "")
    )
    config = dataclasses.replace(
        config,
        max_model_len=plan.max_model_len,
        runner_type=config.runner_type if model.generates else "pooling",
        supported_tasks=tasks_of(model),
    )
    return runners, config


def _stores(model: Sharded, weights: list[Any], placements: list[Placement]) -> list[WeightStore]:
    """Returns each replica's store. The first has the weights that were read."""
    first = WeightStore(model, weights, placements[0])
    return [first, *(WeightCopy(first, each) for each in placements[1:])]


def _encoders(
    args: EngineArgs,
    tower: TowerSource,
    footprint: MemoryFootprint,
    placements: list[Placement],
    notices: Notices,
) -> list[ImageEncoder | None]:
    """Returns what encodes each replica's pictures. The tower loads and is checked on first use."""
    if not (sizes := footprint.encoder):
        return [None] * len(placements)
    placement = placements[0]

    def load() -> WeightStore:
        notices.say("Loading the vision tower")
        return tower.load(placement, narrow=sizes.hardware.native)

    @functools.cache
    def build_runner() -> TowerRunner:
        with notices.if_slow("Checking the vision tower's attention kernel, once for this card"):
            where = placement.devices[0], _cache_folder(args)
            attention = choose_tower_attention(args.attention_backend, sizes, *where)
        # A tower's products are large and unquantised, so on a card they all go to cuBLAS.
        return TowerRunner(sizes, attention, ops_with(None, footprint), placement)

    def replica(own: Placement) -> ImageEncoder:
        return ImageEncoder(
            sizes, own, lambda: WeightCopy(first.weights(), own), lambda: build_runner().on(own)
        )

    first = ImageEncoder(sizes, placement, load, build_runner)
    return [first, *map(replica, placements[1:])]


def start_drafters(
    speculation: Speculation,
    targets: list[ModelRunner],
    kernels: NativeKernels | None,
    notices: Notices,
) -> list[ModelRunner]:
    """Loads the model that drafts for each replica, in the memory that the plan has left for it."""
    target = targets[0]
    sizes = target.placement.shards, target.limits, target.memory_plan.cache
    sizing = speculation.sizing_of_drafter(target.hardware, *sizes)
    args, config, model = sizing.args, sizing.config, sizing.model
    notices.say(f"Loading the drafter from {args.model}")
    opened = None if args.load_format == "dummy" else open_checkpoint(args, config, model)
    if speculation.head:  # The two checkpoints may have changed the formats that were planned.
        speculation.head.match_tables(target.store.skeleton)
    footprint, plan = plan_or_refuse(dataclasses.replace(sizing))
    model.fit_context(plan.max_model_len)
    placement = choose_placement(model, args.tensor_parallel_size, args.mesh)
    shards = placement.shards  # A draft model may take fewer devices than its target.
    others = (Placement(each.placement.devices[:shards], shards) for each in targets[1:])
    placements = [placement, *others]
    chosen, sharded = _design(args, model, footprint, placement, notices)
    blueprint: Blueprint
    if isinstance(part := sharded.part, DraftHead):
        about = target.store.skeleton, speculation.config.num_speculative_tokens
        blueprint = HeadBlueprint(*about, part, placement, chosen, footprint)
    else:
        blueprint = Blueprint(part, placement, chosen, footprint)
    blueprints = [blueprint.on(each) for each in placements]
    weights, precompiler = _load(args, config, sharded, opened, blueprints, kernels, notices)

    def runner(target: ModelRunner, own: Blueprint, store: WeightStore) -> ModelRunner:
        parts = store, precompiler, plan, args.logprobs_mode, notices, True
        if isinstance(own, HeadBlueprint):
            return HeadRunner(target, own, *parts)
        return ModelRunner(own, *parts)

    return list(map(runner, targets, blueprints, _stores(sharded, weights, placements)))


def _design(
    args: EngineArgs,
    model: Model,
    footprint: MemoryFootprint,
    placement: Placement,
    notices: Notices,
) -> tuple[Kernels, Sharded]:
    """Chooses the kernels, and divides the model among its devices."""
    sharded = shard(model, placement.shards, fixed_order=args.batch_invariant)
    step_check = functools.partial(StepCheck, sharded.part, placement, footprint)
    with notices.if_slow("Checking and timing the attention kernels, once for this card"):
        backend, device, folder = args.attention_backend, placement.devices[0], _cache_folder(args)
        chosen = choose_kernels(backend, footprint.specs, footprint, device, folder, step_check)
    return chosen, sharded


def _load(
    args: EngineArgs,
    config: ModelConfig,
    model: Sharded,
    opened: Opened | None,
    blueprints: list[Blueprint],
    kernels: NativeKernels | None,
    notices: Notices,
) -> tuple[list[Any], Precompiler]:
    """Loads the weights while threads compile. They go on with what is left after that.

    On a CPU the steps need every core, so only a few programs are compiled ahead.
    """
    placement, hardware = blueprints[0].placement, blueprints[0].hardware
    native = hardware.native
    # If config.json misstates the stored dtype, steps compile their programs again.
    stored = str(config.hf_config.dtype).removeprefix("torch.") if opened and native else None
    types = loading.expected_types(model.part, stored)
    # On cards, the later replicas then find the first one's programs in the compilation cache.
    lowerings = [each for own in blueprints for each in own.lowerings(types, every=hardware.is_gpu)]
    precompiler = Precompiler(kernels.build if kernels and native else None)
    with late_bar(notices.shown, len(lowerings), "Loading and compiling") as bar:
        try:
            precompiler.start(lowerings, bar.update)
            if opened:
                checkpoint, packed, _ = opened
                weights = loading.load_weights(model, checkpoint, placement, packed, narrow=native)
            else:
                weights = loading.random_weights(model, args.seed, placement)
        except BaseException:
            precompiler.stop()
            raise
    return weights, precompiler
