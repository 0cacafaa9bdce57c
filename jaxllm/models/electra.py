"""ELECTRA: BERT whose embeddings may be narrower than its layers."""

from typing import Any

import jax
from jax.typing import DTypeLike

from jaxllm.models.base import ModelDims
from jaxllm.models.bert import Bert, BertInputEmbedding
from jaxllm.models.layers import Linear


class ElectraInputEmbedding(BertInputEmbedding):
    """Projects the embeddings to the hidden size, if they have another."""

    def __init__(self, prefix: str, config: Any, dims: ModelDims, dtype: DTypeLike) -> None:
        super().__init__(prefix, config, dims, dtype)
        width, name = self.width(config), f"{prefix}embeddings_project"
        differs = width != dims.hidden
        self.project = Linear(width, {name: dims.hidden}, dtype, bias=True) if differs else None

    def width(self, config: Any) -> int:
        return int(config.embedding_size)

    def __call__(self, ids: jax.Array, positions: jax.Array) -> tuple[jax.Array, Any]:
        x, shared = super().__call__(ids, positions)
        return self.project(x, wide=True) if self.project else x, shared


class Electra(Bert):
    """The ELECTRA family, both its discriminators and its generators."""

    model_type = "electra"
    base_prefix = "electra."
    layer_prefix = "electra.encoder.layer.{}."
    stem_class = ElectraInputEmbedding
    pretraining_heads = r"(discriminator|generator)_(predictions|lm_head)\."
    sequence_classifier = "classifier.dense", "classifier.out_proj"
    classifier_activation = "gelu"
