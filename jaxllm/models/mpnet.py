"""MPNet: RoBERTa without token types, and with a bias in attention by the distance to a key."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from numpy.typing import NDArray

from jaxllm.errors import unsupported
from jaxllm.models.base import AttentionFn, ModelDims
from jaxllm.models.bert import BertLayer, BertNames, with_fields
from jaxllm.models.layers.common import Parameter
from jaxllm.models.layers.context import CacheSpec, ForwardContext, KVSpec
from jaxllm.models.parallel.placement import AXIS
from jaxllm.models.roberta import Roberta, RobertaInputEmbedding

_BUCKETS, _REACH = 32, 128


def _buckets() -> NDArray[np.intp]:
    """Returns the row of the biases for each key from `_REACH` before a query to as far after it.

    Each direction has 16 rows. Distances under 8 have one each, and the rest share by logarithm.
    """
    ahead = np.arange(-_REACH, _REACH + 1)
    distance = np.abs(ahead)
    far = 8 + (2 * np.log2(np.maximum(distance, 8) / 8)).astype(int)
    return np.asarray(np.where(distance < 8, distance, np.minimum(far, 15)) + 16 * (ahead > 0))


class MPNetInputEmbedding(RobertaInputEmbedding):
    """Also gives all the layers their biases [heads, 2 * reach + 1]."""

    def __init__(self, prefix: str, config: Any, dims: ModelDims, dtype: DTypeLike) -> None:
        super().__init__(prefix, config, dims, dtype)
        name = f"{prefix}encoder.relative_attention_bias.weight"
        self.biases = Parameter(name, _BUCKETS, dims.heads)

    def __call__(self, ids: jax.Array, positions: jax.Array) -> tuple[jax.Array, Any]:
        return super().__call__(ids, positions)[0], jnp.asarray(self.biases())[_buckets()].T


class MPNetLayer(BertLayer):
    """BERT's layer, which adds the shared biases to its attention scores."""

    splits = BertLayer.splits

    def __call__(self, x: jax.Array, shared: Any, attend: AttentionFn) -> jax.Array:
        assert isinstance(attend, ForwardContext)
        if (heads := self.dims.heads) < len(shared):  # This shard has only some of the heads.
            shared = lax.dynamic_slice_in_dim(shared, lax.axis_index(AXIS) * heads, heads)
        return super().__call__(x, None, lambda q, k, v: attend.attention(q, k, v, bias=shared))

    def cache_spec(self, dims: ModelDims) -> CacheSpec:
        spec = super().cache_spec(dims)
        assert isinstance(spec, KVSpec)
        return dataclasses.replace(spec, bias_reach=_REACH)


class MPNet(Roberta):
    """The MPNet family."""

    model_type = "mpnet"
    base_prefix = "mpnet."
    layer_prefix = "mpnet.encoder.layer.{}."
    names = BertNames(
        qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        output="attention.attn.o",
        attention_norm="attention.LayerNorm",
    )
    layer_class = MPNetLayer
    stem_class = MPNetInputEmbedding

    def __init__(self, config: Any, dtype: DTypeLike) -> None:
        if (count := config.relative_attention_num_buckets) != _BUCKETS:
            raise unsupported("relative_attention_num_buckets", count, f"It must be {_BUCKETS}.")
        # transformers' positions take 1 for the padding token, whatever the configuration says.
        super().__init__(with_fields(config, type_vocab_size=0, pad_token_id=1), dtype)
