"""Defines the base classes that every model family fills in."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxllm._utils.checks import check_number
from jaxllm._utils.flax import nnx
from jaxllm.errors import invalid
from jaxllm.models.formats import Int8
from jaxllm.models.layers.common import (
    Embedding,
    LayerNorm,
    Linear,
    Module,
    Parameter,
    linears,
    modules,
)
from jaxllm.models.layers.context import CacheSpec, KVSpec
from jaxllm.models.layers.experts import ExpertMatrix
from jaxllm.models.names import is_needless
from jaxllm.models.parallel.splits import INPUTS, OUTPUTS, Split
from jaxllm.models.training import dense, passes
from jaxllm.sites import Site, Sites

__all__ = [
    "AttentionFn",
    "InputEmbedding",
    "Model",
    "ModelDims",
    "TransformerLayer",
    "tensor_parallel_splits",
]

# Maps q [tokens, heads, head_dim], and k and v [tokens, kv_heads, head_dim], to the shape of q.
# What a layer is given is a `ForwardContext`.
AttentionFn = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
# Pairs each module whose `weight` is divided among shards with the way in which it is divided.
Splits = Sequence[tuple[Any, Split]]


@dataclasses.dataclass(frozen=True)
class ModelDims:
    """The sizes of a model, which the engine needs before any weight is loaded."""

    vocab: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int  # The width of the MLP's widest activation.
    context: int  # The most positions that the model supports.
    attention_scale: float
    attention_cap: float | None = None  # Scores become cap * tanh(score / cap).
    logit_cap: float | None = None  # Logits are capped in the same way.
    segments: int = 0  # The number of token types. If any, a token id is id + vocab * type.
    logit_scale: float = 1.0  # Multiplies the logits, before any cap.
    projected_width: int | None = None  # Set where the final hidden states are projected.
    per_layer_inputs: int = 0  # The width of all the layers' own embeddings of a token.

    @property
    def final_width(self) -> int:
        """The width of the final hidden states, which the heads read."""
        return self.projected_width or self.hidden


class InputEmbedding(Module):
    """Turns token ids and positions into the first layer's input. A model holds it as `stem`."""

    embedding: Embedding
    short_context: int | None = None  # If set, longer sequences are embedded in another way.

    def __call__(self, ids: jax.Array, positions: jax.Array) -> tuple[jax.Array, Any]:
        """Embeds ids [tokens]. Returns the float32 residual, and what the layers share."""
        raise NotImplementedError

    def as_rows(self, embeds: jax.Array) -> jax.Array:
        """Returns a prompt's own embeds [tokens, width] as `embedding` would hold them."""
        return embeds

    def by_length(
        self, ids: jax.Array, positions: jax.Array, long: jax.Array
    ) -> tuple[jax.Array, Any]:
        """Embeds tokens, where long [tokens] marks those of sequences beyond `short_context`."""
        return self(ids, positions)


class TransformerLayer(Module):
    """One block of attention and MLP. The caller supplies the attention itself, as `attend`."""

    window: int | None = None  # A token attends to this many positions, its own included.
    has_sinks: bool = False  # These two are as in `KVSpec`.
    kv_from: int | None = None
    # A checkpoint's float32 [2]. An 8-bit KV cache holds K divided by one, and V by the other.
    kv_scales: Parameter | None = None
    attention_name: ClassVar[str] = "self_attn"  # The module under which a checkpoint has those.
    lacks: tuple[str, ...] = ()  # The sites of the half that it does not have, if it has only one.

    def __call__(self, x: jax.Array, shared: Any, attend: AttentionFn) -> jax.Array:
        """Updates the float32 residual x [tokens, hidden]. It calls `attend` at most once."""
        raise NotImplementedError

    def cache_spec(self, dims: ModelDims) -> CacheSpec:
        """Describes the layer's attention. `dims` are the model's, or those of one shard of it."""
        sizes = dims.heads, dims.kv_heads, dims.head_dim, dims.attention_scale, dims.attention_cap
        return KVSpec(*sizes, self.window or None, self.has_sinks, self.kv_from)

    def add(self, x: jax.Array, update: jax.Array) -> jax.Array:
        """Adds an update to the residual x. Both are [tokens, hidden]."""
        return self.ops.add(x, update)

    def splits(self) -> Splits:
        """Says how shards divide each matrix. Tensor parallelism needs the class's own method."""
        raise NotImplementedError


def attention_splits(dims: ModelDims, qkv: Linear, output: Linear) -> list[tuple[Linear, Split]]:
    """Divides the heads among shards, so `output` ends in a sum."""
    q, kv = dims.heads * dims.head_dim, dims.kv_heads * dims.head_dim
    return [(qkv, Split(OUTPUTS, (q, kv, kv), dims.head_dim)), (output, Split(INPUTS, (q,)))]


def tensor_parallel_splits(
    dims: ModelDims, qkv: Linear, output: Linear, up: Linear, down: Linear
) -> list[tuple[Linear, Split]]:
    """Divides the heads and the MLP among shards, so `output` and `down` each end in a sum."""
    inner = down.weight.get_value().shape[1]
    return [
        *attention_splits(dims, qkv, output),
        (up, Split(OUTPUTS, (inner,) * (sum(up.widths) // inner))),  # It may hold the gate too.
        (down, Split(INPUTS, (inner,))),
    ]


def _heads(spec: CacheSpec) -> tuple[int, int]:
    """Returns the number of a layer's heads, and the size of their results."""
    if isinstance(spec, KVSpec):
        return spec.heads, spec.result_dim or spec.head_dim
    return (spec.value_heads, spec.value_dim) if spec else (0, 0)


class Head(nnx.Module):
    """The language-model head, which projects hidden states onto the vocabulary."""

    def __init__(self, table: Embedding, cap: float | None, scale: float = 1.0) -> None:
        self.table, self.cap, self.scale = table, cap, scale

    def __call__(self, x: jax.Array) -> jax.Array:
        """Maps x [rows, hidden] to float32 logits [rows, vocabulary]."""
        logits = self.table.scores(x if self.scale == 1 else x * self.scale)
        return jnp.tanh(logits / self.cap) * self.cap if self.cap else logits


class StageSpec(NamedTuple):
    """Describes one linear layer of a classifier."""

    name: str
    outputs: int
    inputs: int
    bias: bool


class Classifier(nnx.Module):
    """One linear layer, or two with an activation between them. The host applies them."""

    borrowed: StageSpec | None = None  # A last layer that each adapter must bring.

    def __init__(
        self,
        *stages: Linear,
        per_token: bool,
        activation: str = "tanh",
        norm: LayerNorm | None = None,
        pooling: str | None = None,
    ) -> None:
        """Takes the layers. `norm` follows the activation, and `pooling` is a default type."""
        self.stages, self.per_token = nnx.List(stages), per_token
        self.activation, self.norm, self.pooling = activation, norm, pooling

    def borrow_last(self) -> None:
        """Leaves the last layer of an empty classifier for each adapter to bring."""
        self.borrowed = self.specs()[-1]
        self.stages = nnx.List(list(self.stages)[:-1])

    def specs(self) -> list[StageSpec]:
        own = []
        for stage in self.stages:
            name = stage.weight.parts[0][0].removesuffix(".weight")
            own.append(StageSpec(name, *stage.weight.get_value().shape, stage.bias is not None))  # type: ignore[call-arg,arg-type]
        return [*own, self.borrowed] if self.borrowed else own


class Model(nnx.Module):
    """A whole model: an input embedding, layers, a final norm and heads.

    Weights within a layer are named without `layer_prefix`, so that layers of one kind have the
    same structure and are traced once.
    """

    model_type: ClassVar[str]  # This names the class of transformers that reads config.json.
    base_prefix: ClassVar[str]  # The prefix of tensor names that a bare model's checkpoint lacks.
    layer_prefix: ClassVar[str]  # The prefix of a layer's tensor names, with {} for its index.
    token_classifier: ClassVar[str] = "score"  # That head's name in a checkpoint.
    # Matches the tensors of heads for pretraining, which are left out in silence.
    pretraining_heads: ClassVar[str | None] = None
    has_experts: ClassVar[bool] = False  # Whether it reads the fields of config.json for those.
    # Whether row n of each array of tokens is token n's, so that kernels may skip the padding at
    # its end. That holds for the built-in families. Others may sort tokens, and so must say.
    keeps_token_order: ClassVar[bool] = False

    dimensions: ModelDims
    stem: InputEmbedding
    layers: nnx.List[TransformerLayer]
    norm: Callable[[jax.Array], jax.Array] | None  # A module that makes the final hidden states.
    lm_head: Embedding | None  # None where it is tied to the embedding, or absent.
    causal: bool = True  # False for an encoder.
    generates: bool = True
    classifier: Classifier | None = None

    def __init__(self, config: Any, dtype: DTypeLike) -> None:
        """Builds the model empty, from transformers' configuration."""
        raise NotImplementedError

    def __repr__(self) -> str:
        """Returns one line. Flax's own has thousands, which `nnx.display(model)` still shows."""
        size = sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(self))
        return (
            f"{type(self).__name__}({len(self.layers)} layers, {size / 2**20:,.0f} MiB of weights)"
        )

    __str__ = __repr__

    def __call__(self, tokens: Any = None, attention_mask: Any = None, **options: Any) -> Any:
        """Maps tokens [..., length] to float32 logits [..., length, vocabulary].

        It takes the keywords of `hidden_states`.
        """
        self._require_head()
        return passes.run(passes.logits, self, tokens, attention_mask, **options)

    def token_logprobs(
        self, tokens: Any, attention_mask: Any = None, *, temperature: float = 1.0, **options: Any
    ) -> Any:
        """Maps tokens [..., length] to the logprob of each but the first: [..., length - 1].

        It is 0 where a token or the one before it is masked. Neither pass holds all the logits.
        Those of a `TrainingBatch` are normalised over the tokens that its constraints allowed.
        It takes the keywords of `hidden_states`.
        """
        self._require_head()
        check_number("temperature", temperature, 0, above=True)
        if tokens is None:
            raise invalid("tokens", None, "be given beside inputs_embeds, as the targets")
        head = functools.partial(passes.token_logprobs, temperature=temperature)
        return passes.run(head, self, tokens, attention_mask, **options)

    def _require_head(self) -> None:
        if not self.generates:
            raise RuntimeError("This model has no language head. Use its hidden_states().")

    def hidden_states(self, tokens: Any = None, attention_mask: Any = None, **options: Any) -> Any:
        """Maps tokens [..., length] to the final float32 states [..., length, hidden].

        The mask, shaped like the tokens, is 0 for padding on either side. A `TrainingBatch` may
        stand for both. `docs/training.md` describes the keywords: `adapter`, `remat`,
        `inputs_embeds`, `steering_vectors`, `prompt_lengths`, `output_hidden_states` and
        `output_attentions`. Each of the last two adds a dict to the result, which is then a tuple.
        """
        return passes.run(passes.hidden_states, self, tokens, attention_mask, **options)

    def embeddings(self, tokens: Any) -> jax.Array:
        """Maps tokens [..., length] to the `inputs_embeds` [..., length, width] that equal them."""
        tokens, _ = dense.checked_batch(tokens, None, self.dimensions.vocab, math.inf)
        rows = self.stem.embedding(tokens.reshape(-1))
        return (rows / self.stem.as_rows(jnp.ones_like(rows))).reshape(*tokens.shape, -1)

    def sites(self) -> Sites:
        """Returns the sizes of the places that can be read and steered."""
        specs, dims = self.cache_specs(), self.dimensions
        attending = (n for n, spec in enumerate(specs) if isinstance(spec, KVSpec))
        sinks = any(layer.has_sinks for layer in self.layers)
        latent = max(
            (s.head_dim for s in specs if isinstance(s, KVSpec) and s.latent_dim), default=0
        )
        absent = frozenset(Site(n, part) for n, its in enumerate(self.layers) for part in its.lacks)
        heads = tuple(map(_heads, specs))
        return Sites(dims.hidden, dims.final_width, heads, tuple(attending), sinks, latent, absent)

    def cache_specs(self) -> tuple[CacheSpec, ...]:
        return tuple(layer.cache_spec(self.dimensions) for layer in self.layers)

    @property
    def is_recurrent(self) -> bool:
        """Whether any layer keeps a state in place of keys and values."""
        return any(spec and not isinstance(spec, KVSpec) for spec in self.cache_specs())

    def attends_causally(self, spec: KVSpec) -> bool:
        """Returns whether such a layer hides from each token the later ones of its run."""
        return self.causal

    @property
    def head(self) -> Head:
        table = self.stem.embedding if self.lm_head is None else self.lm_head
        return Head(table, self.dimensions.logit_cap, self.dimensions.logit_scale)

    def vocab_tables(self) -> list[Embedding]:
        """Lists the weights that have a row for each token id. Shards divide those rows."""
        return [*filter(None, (self.stem.embedding, self.lm_head))]

    def borrowed_tables(self) -> list[Embedding]:
        """Lists those of `vocab_tables` that a head which drafts takes from its target."""
        return []

    def is_needless(self, name: str) -> bool:
        """Returns whether a tensor that the model has no place for may be left out in silence."""
        is_head = self.pretraining_heads and re.match(self.pretraining_heads, name)
        return bool(is_head) or is_needless(name, causal=self.causal)

    def drop_head(self) -> None:
        self.lm_head, self.generates = nnx.data(None), False

    def quantise(self) -> None:
        """Makes the large matrices of an empty model load as int8."""
        tables = self.vocab_tables()
        for matrix in (*tables, *linears(self.layers), *modules(self.layers, ExpertMatrix)):
            if matrix.is_quantisable:
                matrix.set_format(Int8(matrix.format.dtype))

    def build_classifier(self, config: Any, *, per_token: bool) -> Classifier:
        """Builds the head of a ForSequenceClassification or ForTokenClassification checkpoint."""
        labels = {self.token_classifier if per_token else "score": config.num_labels}
        score = Linear(self.dimensions.final_width, labels, jnp.float32, bias=per_token)
        return Classifier(score, per_token=per_token)

    def fit_context(self, max_model_len: int) -> None:
        """Tells the model the engine's longest context, in case its arithmetic depends on that."""
