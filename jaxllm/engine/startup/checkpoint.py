"""Opens a model's checkpoint, and fits the empty model to the tensors that it turns out to have."""

import dataclasses
import functools
import logging
from pathlib import Path
from typing import NamedTuple

from jaxllm._utils.flax import nnx
from jaxllm.engine.arg_utils import EngineArgs
from jaxllm.engine.startup.model_config import model_source
from jaxllm.engine.text.tokenizer import load_tokenizer
from jaxllm.models.base import Model
from jaxllm.models.draft_head import DraftHead
from jaxllm.models.layers import Embedding
from jaxllm.models.loader import label_tokens, snapshots
from jaxllm.models.loader.checkpoints import Checkpoint
from jaxllm.models.loader.config import ModelConfig
from jaxllm.models.loader.kv_scales import attach_kv_scales
from jaxllm.models.loader.orbax_weights import OrbaxCheckpoint
from jaxllm.models.loader.places import places_in
from jaxllm.models.loader.quantisation.base import Method, PackedTensor
from jaxllm.models.loader.quantisation.checkpoint import QuantisedCheckpoint
from jaxllm.models.loader.quantisation.matching import match_formats
from jaxllm.models.loader.quantisation.planning import plan_formats

logger = logging.getLogger(__name__)


class Opened(NamedTuple):
    checkpoint: Checkpoint
    packed: dict[str, PackedTensor]  # Its quantised matrices.
    changed_model: bool  # If so, the memory must be planned again.


def open_checkpoint(args: EngineArgs, config: ModelConfig, model: Model) -> Opened:
    """Downloads the weights, reads their headers, and changes the model to suit them."""
    checkpoint, packed = checkpoint_of(args, model, config._method), {}
    checkpoint.is_overridden = bool(args.hf_overrides)
    changed = not isinstance(model, DraftHead) and _match_head(args, config, model, checkpoint)
    changed |= attach_kv_scales(model, checkpoint, needed=bool(config._cache_dtype))
    if isinstance(checkpoint, QuantisedCheckpoint):
        places = places_in(model, checkpoint)
        packed = checkpoint.open_packed(places, config.dtype)
        changed |= match_formats(model, places, packed)
    return Opened(checkpoint, packed, changed)


def checkpoint_of(args: EngineArgs, model: Model, method: Method | None = None) -> Checkpoint:
    if snapshots.has_weights(Path(args.model)):
        return OrbaxCheckpoint(Path(args.model), model.base_prefix)
    files = model_source(args).weight_files()
    if method:
        return QuantisedCheckpoint(files, model.base_prefix, method)
    return Checkpoint(files, model.base_prefix)


def _match_head(
    args: EngineArgs, config: ModelConfig, model: Model, checkpoint: Checkpoint
) -> bool:
    """Gives the model the heads that the checkpoint has. Returns whether that changed any."""
    before, borrows = model.lm_head, False
    if getattr(config.hf_config, "tie_word_embeddings", False):
        checkpoint.tie(model.stem.embedding.weight.parts[0][0])
    if label_tokens.are_named(config.hf_config):
        tokenizer = functools.partial(
            load_tokenizer, dataclasses.replace(args, skip_tokenizer_init=False), config
        )
        label_tokens.make_classifier(config.hf_config, model, checkpoint, tokenizer)
    if model.classifier and args.enable_lora:
        borrows = f"{model.classifier.specs()[-1].name}.weight" not in checkpoint
        if borrows:  # PEFT keeps a new head in the adapter.
            model.classifier.borrow_last()
    if model.lm_head is not None and "lm_head.weight" not in checkpoint:
        if config.runner_type == "pooling" or model_source(args).find("modules.json"):
            model.drop_head()  # Embedding models are often published without it.
    elif model.generates and model.lm_head is None and checkpoint.has_own_head(model):
        logger.warning("config.json ties lm_head to the embedding, but they differ. Using both.")
        dims = model.dimensions
        model.lm_head = nnx.data(Embedding("lm_head", dims.vocab, dims.final_width, config.dtype))
        plan_formats(model, config._method, args.quantization)
    return borrows or model.lm_head is not before
