"""RoBERTa and XLM-RoBERTa: BERT with other positions and another classifier."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxllm.errors import invalid
from jaxllm.models.base import ModelDims
from jaxllm.models.bert import Bert, BertInputEmbedding


class RobertaInputEmbedding(BertInputEmbedding):
    """Counts positions from `pad_token_id` + 1. A padding token in a text is not counted."""

    def __init__(self, prefix: str, config: Any, dims: ModelDims, dtype: DTypeLike) -> None:
        super().__init__(prefix, config, dims, dtype)
        self.pad = config.pad_token_id

    def __call__(self, ids: jax.Array, positions: jax.Array) -> tuple[jax.Array, Any]:
        """Embeds ids [tokens], in which each sequence lies whole, as an encoder's always does."""
        is_pad, starts = ids % self.vocab == self.pad, positions == 0
        # A masked token repeats the position before it, and so is left out already.
        skips = is_pad & (starts | (positions != jnp.roll(positions, 1)))
        skipped = skips.cumsum()
        skipped -= lax.cummax(jnp.where(starts, skipped - skips, 0))
        return super().__call__(ids, self.pad + jnp.where(is_pad, 0, 1 + positions - skipped))


class Roberta(Bert):
    """The RoBERTa family."""

    model_type = "roberta"
    base_prefix = "roberta."
    layer_prefix = "roberta.encoder.layer.{}."
    stem_class = RobertaInputEmbedding
    sequence_classifier = "classifier.dense", "classifier.out_proj"

    def __init__(self, config: Any, dtype: DTypeLike) -> None:
        if config.pad_token_id is None:
            raise invalid("pad_token_id", None, "be a token id, since positions start after it")
        super().__init__(config, dtype)
        context = self.dimensions.context - config.pad_token_id - 1
        self.dimensions = dataclasses.replace(self.dimensions, context=context)


class XLMRoberta(Roberta):
    """The XLM-RoBERTa family."""

    model_type = "xlm-roberta"
