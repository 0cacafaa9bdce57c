"""Turns `EngineArgs` into a `ModelConfig`, and a model whose weights are only shapes."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxllm._utils.flax import nnx
from jaxllm.engine.arg_utils import EngineArgs
from jaxllm.engine.startup.vision import describe_vision
from jaxllm.engine.text.embeds import check_takes_embeds
from jaxllm.errors import invalid
from jaxllm.models.base import Model
from jaxllm.models.loader import label_tokens, snapshots
from jaxllm.models.loader.config import SETTINGS_FIELD, ModelConfig, context_length, read_config
from jaxllm.models.loader.head_config import HEADS, target_of_head
from jaxllm.models.loader.pooling import read_label_ids
from jaxllm.models.loader.quantisation.methods import method_for
from jaxllm.models.loader.quantisation.planning import plan_formats
from jaxllm.models.loader.sentence_transformers import TextSettings
from jaxllm.models.loader.source import Source
from jaxllm.runner.devices.choice import default_device
from jaxllm.runner.devices.hardware import Hardware

SAVED_SETTINGS = "pooler_config", "default_chat_template_kwargs"
_FLOAT8 = {"fp8": "float8_e4m3fn", "fp8_e4m3": "float8_e4m3fn", "fp8_e5m2": "float8_e5m2"}


def model_source(args: EngineArgs) -> Source:
    return Source(args.model, args.revision, args.download_dir, args.hf_token)


def pinned(args: EngineArgs) -> EngineArgs:
    """Pins a saved folder to its snapshot, or a Hub model to its commit, so that its files match.

    Cached files then need no request. A head that names its target gives way to that.
    """
    return pinned_with_name(args)[0]


def pinned_with_name(args: EngineArgs) -> tuple[EngineArgs, str]:
    """Does `pinned`, and also returns the name that the user or the head has for the model."""
    own = _pinned(args)
    if target := target_of_head(model_source(own).read_json("config.json")):
        return _pinned(_with_head(own, target)), target
    return own, args.model


def _with_head(args: EngineArgs, target: str) -> EngineArgs:
    """Makes `target` the model, and the present one its head, unless another drafter is named."""
    config = args.speculative_config or {}
    if isinstance(config, Mapping) and not (args.spec_model or args.speculative_model):
        method = config.get("method") or args.spec_method
        if not config.get("model") and method in (None, *HEADS):
            config = {**config, "model": args.model, "revision": args.revision}
    tokenizer = None if args.tokenizer == args.model else args.tokenizer
    return dataclasses.replace(
        args, model=target, revision=None, tokenizer=tokenizer, speculative_config=config
    )


def _pinned(args: EngineArgs) -> EngineArgs:
    if snapshot := snapshots.current(Path(args.model).resolve()):
        tokenizer = None if args.tokenizer == args.model else args.tokenizer
        return dataclasses.replace(args, model=str(snapshot), tokenizer=tokenizer)
    return dataclasses.replace(args, revision=model_source(args).commit() or args.revision)


def describe_model(args: EngineArgs, hardware: Hardware | None = None) -> tuple[ModelConfig, Model]:
    """Reads config.json and builds the empty model. `hardware` is this machine's unless given."""
    hf_config, family, suffix, wrapper = read_config(model_source(args), args.hf_overrides)
    dtype = args.dtype
    if dtype == "auto":
        stored = str(hf_config.dtype).removeprefix("torch.")
        saved = snapshots.is_snapshot(Path(args.model))  # Training must resume unrounded.
        dtype = stored if saved else (hardware or Hardware.of(default_device())).fast_dtype(stored)
    model = family(hf_config, dtype)
    if args.runner == "pooling" or _convert(args) == "classify":
        label_tokens.name_by_default(hf_config, read_label_ids(model_source(args)))
    if label_tokens.are_named(hf_config):
        label_tokens.check(hf_config, model, suffix, _convert(args))
        suffix = "ForSequenceClassification"
    _fit_heads(args, model, hf_config, suffix)
    if args.enable_prompt_embeds:
        check_takes_embeds(model)
    plan_formats(model, method := method_for(hf_config, args.quantization), args.quantization)
    pools = args.runner == "pooling" or _convert(args) != "none" or not model.generates
    length = context_length(args.max_model_len, model)
    if pools and args.max_model_len in (None, -1):
        length = min(length, TextSettings.read(model_source(args)).max_seq_length or length)
    config = ModelConfig(
        args.model,
        hf_config,
        dtype,
        length,
        "pooling" if pools else "generate",
        tasks_of(model),
        args.max_logprobs,
        args.logprobs_mode,
        wrapper,
        cache_dtype(args, dtype),
        method,
    )
    if wrapper:
        vision = describe_vision(args, model_source(args), config, model)
        config = dataclasses.replace(config, _vision=vision)
    return config, model


def cache_dtype(args: EngineArgs, dtype: str) -> str | None:
    if args.kv_cache_dtype in ("auto", dtype):
        return None
    if args.kv_cache_dtype not in _FLOAT8:
        rule = f"be 'auto', the model's dtype {dtype!r}, or one of {list(_FLOAT8)}"
        raise invalid("kv_cache_dtype", args.kv_cache_dtype, rule)
    return _FLOAT8[args.kv_cache_dtype]


def _convert(args: EngineArgs) -> str:
    if args.convert != "auto":
        return args.convert
    by_task = {"embed": "embed", "embedding": "embed", "reward": "embed", "classify": "classify"}
    return by_task.get(args.task, "none")


def keeps_heads(args: EngineArgs) -> bool:
    return _convert(args) == "none"


def with_saved_settings(args: EngineArgs, config: ModelConfig) -> EngineArgs:
    """Fills in the settings that `save` or `export` wrote, where the user gives none."""
    saved, usual = getattr(config.hf_config, SETTINGS_FIELD, None) or {}, EngineArgs(args.model)
    unset = (name for name in SAVED_SETTINGS if getattr(args, name) == getattr(usual, name))
    return dataclasses.replace(args, **{name: saved[name] for name in unset if name in saved})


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


def tasks_of(model: Model) -> tuple[str, ...]:
    if model.classifier:
        return ("token_classify",) if model.classifier.per_token else ("classify", "token_classify")
    return (*(["generate"] if model.generates else []), "embed", "token_embed")
