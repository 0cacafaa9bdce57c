"""Describes and sizes the model that drafts for speculation: a smaller one, or a head."""

import dataclasses
import os
from typing import Any

from jaxllm.engine.arg_utils import EngineArgs
from jaxllm.engine.speculative_config import (
    SpeculativeConfig,
    read_speculative_config,
    warn_of_no_speculation,
)
from jaxllm.engine.startup.model_config import cache_dtype, describe_model, pinned
from jaxllm.engine.startup.sizing import Sizing
from jaxllm.errors import invalid, unsupported
from jaxllm.memory_plan import size_text
from jaxllm.models.base import Model
from jaxllm.models.draft_head import DraftHead
from jaxllm.models.loader import head_config
from jaxllm.models.loader.checkpoints import Checkpoint
from jaxllm.models.loader.config import ModelConfig
from jaxllm.models.loader.head_config import HEADS, VOCABULARY_PADDING
from jaxllm.models.loader.quantisation.methods import method_for
from jaxllm.models.loader.quantisation.planning import plan_formats
from jaxllm.models.loader.sharding import check_size
from jaxllm.models.loader.source import Source
from jaxllm.models.mtp import MultiTokenPredictor
from jaxllm.runner.devices.choice import choose_placement
from jaxllm.runner.devices.hardware import Hardware
from jaxllm.runner.memory import bytes_of
from jaxllm.scheduler.config import SchedulerConfig

# A drafter that cannot be found, read or understood raises one of these.
DRAFTER_ERRORS = ValueError, OSError
_CACHE_SHARE = 4  # A draft model's KV cache has at most one part in so many of the target's bytes.
_PACKED_STEP = 2**22  # This bounds the bytes of the buffers that describe a step or a draft.
# A draft model takes these from the target. Its other settings are its own, or the defaults.
_INHERITED = (
    *("download_dir", "hf_token", "load_format", "seed", "tensor_parallel_size", "mesh"),
    *("block_size", "attention_backend", "compilation_cache"),
)


@dataclasses.dataclass(frozen=True)
class Speculation:
    """An engine's checked `speculative_config`, with the description of any model that drafts."""

    config: SpeculativeConfig
    drafter: tuple[EngineArgs, ModelConfig, Model] | None = None

    @property
    def head(self) -> DraftHead | None:
        model = self.drafter and self.drafter[2]
        return model if isinstance(model, DraftHead) else None

    def sizing_of_target(self, alone: Sizing) -> Sizing:
        """Adds drafts and their model to an engine's sizes. If that cannot fit, it only warns."""
        sizing = dataclasses.replace(alone, draft_tokens=self.config.num_speculative_tokens)
        if self.config.is_default or not alone.fits(alone.footprint()):
            return alone
        if self.drafter:
            sizing = self._with_drafter(sizing)
        if sizing.fits(footprint := sizing.footprint()):
            return sizing
        size = (
            f"Its drafter needs {size_text(footprint.drafter)}"
            if self.drafter
            else "Its drafts need memory"
        )
        warn_of_no_speculation(f"{size}, which the model leaves no room for. Lower max_model_len.")
        return alone

    def _with_drafter(self, sizing: Sizing) -> Sizing:
        """Makes room for the drafter. That only lowers the limits, and its needs with them."""
        target = sizing.footprint()
        if self.head and target.limits.windows[0]:  # A head needs a group that keeps every page.
            args = dataclasses.replace(sizing.args, disable_hybrid_kv_cache_manager=True)
            target = (sizing := dataclasses.replace(sizing, args=args)).footprint()
        sizes = sizing.hardware, sizing.shards, target.limits, target.cache
        own = self.sizing_of_drafter(*sizes).footprint()
        needed, steps, temporaries, page = own.weights + own.cache, own.steps, own.temporaries, 0
        if head := self.head:
            needed -= bytes_of(head.borrowed_tables()) // sizing.shards
            needed -= (page := own.page) * own.limits.total_pages
            # A step keeps only the residuals that the head reads, and the head's for each draw.
            width = len(head.target_layers) * sizing.model.dimensions.hidden
            states = 4 * own.limits.token_buckets[-1] * width
            steps = 2 * (states + 4 * own.limits.max_draws * head.dimensions.hidden + _PACKED_STEP)
            temporaries += 2 * states  # It normalises and joins them.
        # The two never run a program at the same time.
        needed += steps + max(temporaries - target.temporaries, 0)
        return dataclasses.replace(sizing, drafter_bytes=needed, drafter_page=page)

    def sizing_of_drafter(
        self, hardware: Hardware, shards: int, limits: SchedulerConfig, cache: int
    ) -> Sizing:
        """Sizes the drafter for a target with these shards, limits and bytes of KV cache."""
        assert self.drafter
        args, config, model = self.drafter
        tokens = self.config.num_speculative_tokens
        context = min(config.max_model_len, limits.max_model_len)
        config = dataclasses.replace(
            config, max_model_len=min(context, model.stem.short_context or context)
        )

        def sized(seqs: int, pages: int, **more: int) -> Sizing:
            own = dataclasses.replace(
                args,
                max_model_len=None,
                max_num_seqs=seqs,
                max_num_batched_tokens=limits.token_buckets[-1],
                num_gpu_blocks_override=pages,
            )
            count = shards if args.mesh else args.tensor_parallel_size
            return Sizing(own, config, model, count, hardware, None, **more)

        if self.head:  # It follows the target's steps, in pages of the same numbers.
            return sized(limits.max_seqs, limits.total_pages, draft_tokens=tokens)
        is_plain = not model.is_recurrent
        # In larger batches drafts do not pay, and recurrent states are large.
        seqs = min(limits.max_seqs, 64 if hardware.is_gpu and is_plain else 8)
        one = sized(seqs, 1).footprint()
        most = seqs * (limits.pages_of(config.max_model_len) + 1)
        pages = min(most, limits.pages_per_group, cache // _CACHE_SHARE // one.page)
        # A sequence may return to the state before its last token, or after any of its draft.
        return sized(seqs, max(pages, min(most, limits.pages_of(512))), state_history=tokens + 2)


def describe_speculation(
    args: EngineArgs, target: ModelConfig, model: Model, hardware: Hardware | None = None
) -> Speculation | None:
    """Returns the speculation that the settings ask for, if any.

    With `hardware` it is for a plan, and reads only configurations. An engine also fetches a head's
    weights here, since their names say which tables it borrows.
    """
    config = read_speculative_config(args)
    if config is None or (config.is_default and not model.generates):
        return None
    try:
        if not model.generates:
            raise invalid("speculative_config", config.method, "be unset for a model that pools")
        if config.method == "ngram":
            return Speculation(config)
        if config.method == "mtp":
            head = MultiTokenPredictor.of(model, target.hf_config, target.dtype)
            return _with_head(config, args, target, head, model)
        name, revision = config.model_args["model"], config.model_args.get("revision")
        if not isinstance(name, str | os.PathLike):
            raise invalid("model", name, "be a name or a folder in speculative_config")
        source = Source(os.path.expanduser(name), revision, args.download_dir, args.hf_token)
        source = dataclasses.replace(source, revision=source.commit() or revision)
        if (method := _method_of(config, source)) == "draft_model":
            return Speculation(config, _draft_model(args, target, model, config, hardware))
        config = dataclasses.replace(config, method=method)
        has_weights = hardware is None and args.load_format != "dummy"
        return _separate_head(config, args, target, model, source, has_weights=has_weights)
    except DRAFTER_ERRORS as error:
        warn_of_no_speculation(error)
        return None


def _method_of(config: SpeculativeConfig, source: Source) -> str:
    """Finds the method from a drafter's config.json, the setting or its name, in that order."""
    shown = head_config.kind_of_head(source.read_json("config.json", required=True))
    if shown not in (None, *HEADS):
        raise unsupported("method", shown, f"A head can be {' or '.join(HEADS)}.")
    if config.method == "draft_model":
        return shown or head_config.kind_by_name(source.name) or "draft_model"
    if shown not in (None, config.method):
        raise invalid("method", config.method, f"be {shown!r} for {source.name!r}")
    return config.method


def _separate_head(
    config: SpeculativeConfig,
    args: EngineArgs,
    target: ModelConfig,
    model: Model,
    source: Source,
    *,
    has_weights: bool,
) -> Speculation:
    """Describes a head that has a checkpoint of its own."""
    family, fields = HEADS[config.method], source.read_json("config.json")
    given = {k: v for k, v in config.model_args.items() if k in ("quantization", "kv_cache_dtype")}
    own: dict[str, Any] = {"model": source.name, "revision": source.revision, "quantization": None}
    args = dataclasses.replace(args, hf_overrides=None, **own | given)
    checkpoint = Checkpoint(source.weight_files(), family.base_prefix) if has_weights else None
    described, head = head_config.build_head(config.method, fields, model, target.dtype, checkpoint)
    if not config.sets_length:
        length = described.num_speculative_tokens
        config = dataclasses.replace(config, num_speculative_tokens=length)
    shards = choose_placement(model, 1, args.mesh).shards if args.mesh else None
    check_size(head, shards or args.tensor_parallel_size)
    its = dataclasses.replace(
        target,
        model=source.name,
        hf_config=described.hf_config,
        _cache_dtype=cache_dtype(args, target.dtype),
        _method=method_for(described.hf_config, args.quantization),
    )
    return _with_head(config, args, its, head, model)


def _with_head(
    config: SpeculativeConfig, args: EngineArgs, its: ModelConfig, head: DraftHead, target: Model
) -> Speculation:
    plan_formats(head, its._method, args.quantization)
    head.match_tables(target)
    args = dataclasses.replace(
        args,
        enable_lora=False,
        enable_return_routed_experts=False,
        enable_prompt_embeds=False,
        kv_cache_memory_bytes=None,
        disable_hybrid_kv_cache_manager=True,
    )
    return Speculation(config, (args, dataclasses.replace(its, _vision=""), head))


def _draft_model(
    args: EngineArgs,
    target: ModelConfig,
    target_model: Model,
    config: SpeculativeConfig,
    hardware: Hardware | None,
) -> tuple[EngineArgs, ModelConfig, Model]:
    settings = {name: getattr(args, name) for name in _INHERITED}
    settings |= {"dtype": target.dtype, "language_model_only": True}
    if "tensor_parallel_size" in config.model_args:
        settings["mesh"] = None
    elif args.mesh is not None:
        settings["tensor_parallel_size"] = choose_placement(target_model, 1, args.mesh).shards
    own = pinned(EngineArgs(**settings | dict(config.model_args)))
    described, model = describe_model(own, hardware)
    sizes = described.get_vocab_size(), target.get_vocab_size()
    if not model.generates or abs(sizes[0] - sizes[1]) > VOCABULARY_PADDING:
        rule = "generate with the target's tokenizer (it has {} tokens, and the target {})"
        raise invalid("The draft model", config.model_args["model"], rule.format(*sizes))
    check_size(model, shards := own.tensor_parallel_size)
    if args.data_parallel_size > 1 and shards > args.tensor_parallel_size:
        rule = f"be at most tensor_parallel_size={args.tensor_parallel_size}, with replicas"
        raise invalid("draft_tensor_parallel_size", shards, rule)
    return own, described, model
