"""BERT encoders."""

import copy
import functools
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxllm._utils.flax import nnx
from jaxllm.errors import unsupported
from jaxllm.models.base import (
    AttentionFn,
    Classifier,
    InputEmbedding,
    Model,
    ModelDims,
    TransformerLayer,
    tensor_parallel_splits,
)
from jaxllm.models.layers import Embedding, LayerNorm, Linear, activation
from jaxllm.models.parallel.splits import Split


class BertNames(NamedTuple):
    """Names a family's modules within a layer."""

    qkv: tuple[str, ...] = "attention.self.query", "attention.self.key", "attention.self.value"
    output: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    up: str = "intermediate.dense"
    down: str = "output.dense"
    mlp_norm: str = "output.LayerNorm"


def with_fields(config: Any, **fields: Any) -> Any:
    """Returns a copy of a configuration, with fields that BERT's has and its own lacks."""
    config = copy.copy(config)
    vars(config).update(fields)
    return config


class BertInputEmbedding(InputEmbedding):
    """Sums the word, position and token type embeddings, and normalises the sum.

    A token's type arrives inside its id, as id + vocab * type.
    """

    def __init__(self, prefix: str, config: Any, dims: ModelDims, dtype: DTypeLike) -> None:
        width = self.width(config)

        def table(name: str, ids: int) -> Embedding:
            return Embedding(f"{prefix}embeddings.{name}_embeddings", ids, width, dtype)

        self.vocab = dims.vocab
        self.embedding = table("word", dims.vocab)
        self.places = table("position", dims.context)
        self.segments = table("token_type", dims.segments) if dims.segments else None
        self.norm = LayerNorm(f"{prefix}embeddings.LayerNorm", width, config.layer_norm_eps)

    def width(self, config: Any) -> int:
        """Returns the width of the three tables."""
        return int(config.hidden_size)

    def __call__(self, ids: jax.Array, positions: jax.Array) -> tuple[jax.Array, Any]:
        segments, ids = divmod(ids, self.vocab)
        x = self.embedding(ids) + (self.segments(segments) if self.segments else 0)
        return self.norm(x + self.places(positions)), None


class BertLayer(TransformerLayer):
    """An encoder layer, which normalises after each residual addition."""

    def __init__(self, config: Any, dims: ModelDims, names: BertNames, dtype: DTypeLike) -> None:
        hidden, eps = dims.hidden, config.layer_norm_eps
        linear = functools.partial(Linear, dtype=dtype, bias=True)
        self.dims = dims
        self.qkv = linear(hidden, dict.fromkeys(names.qkv, hidden))
        self.output = linear(hidden, {names.output: hidden})
        self.attention_norm = LayerNorm(names.attention_norm, hidden, eps)
        self.up = linear(hidden, {names.up: dims.mlp_width})
        self.down = linear(dims.mlp_width, {names.down: hidden})
        self.mlp_norm = LayerNorm(names.mlp_norm, hidden, eps)
        self.activation = activation("hidden_act", config.hidden_act)

    def __call__(self, x: jax.Array, shared: Any, attend: AttentionFn) -> jax.Array:
        heads = self.qkv(x).reshape(len(x), -1, self.dims.head_dim)
        attended = attend(*jnp.split(heads, 3, axis=1))
        x = self.attention_norm(x + self.merge_heads(attended, self.output))
        inner = self.activation(self.up(x).astype(jnp.float32))
        return self.mlp_norm(x + self.site("mlp", self.down(inner, wide=True)))

    def splits(self) -> list[tuple[Linear, Split]]:
        return tensor_parallel_splits(self.dims, self.qkv, self.output, self.up, self.down)


class Bert(Model):
    """The BERT family: bidirectional encoders for pooling tasks, with no language head."""

    model_type = "bert"
    base_prefix = "bert."
    layer_prefix = "bert.encoder.layer.{}."
    causal = False
    names: ClassVar[BertNames] = BertNames()
    layer_class: ClassVar[type[BertLayer]] = BertLayer
    stem_class: ClassVar[type[BertInputEmbedding]] = BertInputEmbedding
    # The names of the two linear layers that classify a whole sequence, and their activation.
    sequence_classifier: ClassVar[tuple[str, str]] = "bert.pooler.dense", "classifier"
    classifier_activation: ClassVar[str] = "tanh"

    def __init__(self, config: Any, dtype: DTypeLike) -> None:
        if (kind := getattr(config, "position_embedding_type", "absolute")) != "absolute":
            raise unsupported("position_embedding_type", kind, "It must be absolute.")
        if getattr(config, "is_decoder", False):
            raise unsupported("is_decoder", True, "BERT runs as an encoder.")
        heads = config.num_attention_heads
        self.dimensions = dims = ModelDims(
            vocab=config.vocab_size,
            hidden=config.hidden_size,
            heads=heads,
            kv_heads=heads,
            head_dim=config.hidden_size // heads,
            mlp_width=config.intermediate_size,
            context=config.max_position_embeddings,
            attention_scale=(config.hidden_size // heads) ** -0.5,
            segments=config.type_vocab_size,
        )
        self.stem = self.stem_class(self.base_prefix, config, dims, dtype)
        depth = range(config.num_hidden_layers)
        self.layers = nnx.List([self.layer_class(config, dims, self.names, dtype) for _ in depth])
        self.norm = None
        self.drop_head()

    def build_classifier(self, config: Any, *, per_token: bool) -> Classifier:
        hidden, labels = self.dimensions.hidden, config.num_labels
        pooler, last = self.sequence_classifier
        widths = {"classifier": labels} if per_token else {pooler: hidden, last: labels}
        stages = (Linear(hidden, {name: n}, jnp.float32, bias=True) for name, n in widths.items())
        return Classifier(*stages, per_token=per_token, activation=self.classifier_activation)
