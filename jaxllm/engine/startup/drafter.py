"""Describes and sizes the model that drafts for speculation: a smaller one, or Qwen's own head."""

import dataclasses

from jaxllm.engine.arg_utils import EngineArgs
from jaxllm.engine.speculative_config import (
    SpeculativeConfig,
    read_speculative_config,
    warn_of_no_speculation,
)
from jaxllm.engine.startup.model_config import describe_model, pinned
from jaxllm.engine.startup.sizing import Sizing
from jaxllm.errors import invalid
from jaxllm.memory_plan import size_text
from jaxllm.models.base import Model
from jaxllm.models.layers.context import KVSpec
from jaxllm.models.loader.config import ModelConfig
from jaxllm.models.loader.quantisation.planning import plan_formats
from jaxllm.models.loader.sharding import check_size
from jaxllm.models.mtp import MultiTokenPredictor
from jaxllm.runner.devices.choice import choose_placement
from jaxllm.runner.devices.hardware import Hardware
from jaxllm.runner.memory import bytes_of
from jaxllm.scheduler.config import SchedulerConfig

# A drafter that cannot be found, read or understood raises one of these.
DRAFTER_ERRORS = ValueError, OSError
_VOCABULARY_PADDING = 1024  # Models of one tokenizer differ by up to so many unused ids.
_CACHE_SHARE = 4  # A draft model's KV cache has at most one part in so many of the target's bytes.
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

    def sizing_of_target(self, alone: Sizing) -> Sizing:
        """Adds drafts and their model to an engine's sizes. If that cannot fit, it only warns."""
        sizing = dataclasses.replace(alone, draft_tokens=self.config.num_speculative_tokens)
        if self.config.is_default or not alone.fits(alone.footprint()):
            return alone
        if self.drafter:
            # Making room only lowers the target's limits, and the drafter's needs with them.
            target = sizing.footprint()
            own = self.sizing_of_drafter(
                sizing.hardware, sizing.shards, target.limits, target.cache
            )
            footprint, model = own.footprint(), own.model
            lent = bytes_of(model.vocab_tables()) // own.shards if model.borrows_tables else 0
            # The two never run a program at the same time.
            needed = footprint.weights - lent + footprint.cache + footprint.steps
            needed += max(footprint.temporaries - target.temporaries, 0)
            sizing = dataclasses.replace(sizing, drafter_bytes=needed)
        if sizing.fits(sizing.footprint()):
            return sizing
        size = (
            f"Its drafter needs {size_text(sizing.drafter_bytes)}"
            if self.drafter
            else "Its drafts need memory"
        )
        warn_of_no_speculation(f"{size}, which the model leaves no room for. Lower max_model_len.")
        return alone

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

        if model.borrows_tables:  # It follows the target's steps, in pages of the same numbers.
            return sized(limits.max_seqs, limits.pages_per_group, draft_tokens=tokens)
        is_plain = all(isinstance(spec, KVSpec) for spec in model.cache_specs())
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
    """Returns the speculation that the settings ask for, if any. It reads no weights."""
    config = read_speculative_config(args)
    if config is None or (config.is_default and not model.generates):
        return None
    try:
        if not model.generates:
            raise invalid("speculative_config", config.method, "be unset for a model that pools")
        if config.method == "ngram":
            return Speculation(config)
        if config.method == "mtp":
            return Speculation(config, _head(args, target, model))
        return Speculation(config, _draft_model(args, target, model, config, hardware))
    except DRAFTER_ERRORS as error:
        warn_of_no_speculation(error)
        return None


def _head(
    args: EngineArgs, target: ModelConfig, model: Model
) -> tuple[EngineArgs, ModelConfig, Model]:
    head = MultiTokenPredictor.of(model, target.hf_config, target.dtype)
    plan_formats(head, target._method, args.quantization)
    return (
        dataclasses.replace(
            args, enable_lora=False, enable_prompt_embeds=False, kv_cache_memory_bytes=None
        ),
        target,
        head,
    )


def _draft_model(
    args: EngineArgs,
    target: ModelConfig,
    target_model: Model,
    config: SpeculativeConfig,
    hardware: Hardware | None,
) -> tuple[EngineArgs, ModelConfig, Model]:
    settings = {name: getattr(args, name) for name in _INHERITED}
    settings["dtype"] = target.dtype
    if "tensor_parallel_size" in config.model_args:
        settings["mesh"] = None
    elif args.mesh is not None:
        settings["tensor_parallel_size"] = choose_placement(target_model, 1, args.mesh).shards
    own = pinned(EngineArgs(**settings | dict(config.model_args)))
    described, model = describe_model(own, hardware)
    sizes = described.get_vocab_size(), target.get_vocab_size()
    if not model.generates or abs(sizes[0] - sizes[1]) > _VOCABULARY_PADDING:
        rule = "generate with the target's tokenizer (it has {} tokens, and the target {})"
        raise invalid("The draft model", config.model_args["model"], rule.format(*sizes))
    check_size(model, own.tensor_parallel_size)
    return own, described, model
