"""The base classes of the heads that draft: small models that read their target's hidden states."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxllm._utils.flax import nnx
from jaxllm.models.base import Head, Model, ModelDims
from jaxllm.models.layers import Embedding
from jaxllm.models.layers.common import Parameter
from jaxllm.models.llama import Llama, LlamaVariant, RotaryInputEmbedding
from jaxllm.models.rope import RotaryEmbedding


class HeadInput(RotaryInputEmbedding):
    """A head's input embedding, which also takes in hidden states."""

    def read(self, states: list[jax.Array]) -> jax.Array:
        """Maps the target's states, each [tokens, its hidden], to the head's [tokens, hidden]."""
        raise NotImplementedError

    def join(self, x: jax.Array, shared: Any, states: jax.Array) -> tuple[jax.Array, Any]:
        """Changes what `__call__` gave, for tokens that come with states [tokens, hidden]."""
        raise NotImplementedError


class DraftHead(Model):
    """A head follows each of its target's steps, and so has keys and values for every position.

    Most heads draft a chain. At each position they read a state and the next token, and predict the
    token after that. The state is the target's where that has run, and beyond it the head's own.
    A head with a `mask_token` drafts a whole block in one pass.
    """

    keeps_token_order = True
    # Whether it reads the target's states after the final norm, and not its residuals.
    reads_final_states: ClassVar[bool] = False

    stem: HeadInput
    lm_head: Embedding
    target_layers: tuple[int, ...]  # It reads the target's states after so many layers.
    borrows: tuple[bool, bool]  # Whether its embedding and its `lm_head` are the target's.
    feeds_normed = False  # Whether a chain passes on its states after the final norm.
    mask_token: int | None = None  # This fills a block after its first token.
    predicts_next = False  # Whether each token of a block predicts the next one, and not itself.

    def borrowed_tables(self) -> list[Embedding]:
        tables = zip(self.vocab_tables(), self.borrows, strict=True)
        return [table for table, borrowed in tables if borrowed]

    def lent_tables(self, target: Model) -> list[Embedding]:
        """Lists the target's table for each of `borrowed_tables`."""
        tables = zip((target.stem.embedding, target.head.table), self.borrows, strict=True)
        return [table for table, borrowed in tables if borrowed]

    def match_tables(self, target: Model) -> None:
        """Gives the tables that an empty head borrows the formats that its target has for them."""
        for own, its in zip(self.borrowed_tables(), self.lent_tables(target), strict=True):
            own.set_format(its.format)


@dataclasses.dataclass(frozen=True, kw_only=True)
class HeadConfig:
    """Describes a head that has a checkpoint of its own, in whichever layout."""

    hf_config: Any  # transformers' configuration of its layers.
    target_layers: tuple[int, ...]
    windows: tuple[int | None, ...]  # For each of its layers.
    head_norms: bool
    draft_vocab_size: int
    borrows: tuple[bool, bool]
    num_speculative_tokens: int  # The length of draft that it is meant for.
    # These are EAGLE-3's.
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False
    # These are DFlash's.
    mask_token_id: int | None = None
    sample_from_anchor: bool = False
    embedding_scale: float = 1.0
    causal_layers: tuple[bool, bool] = (True, True)  # For full attention, then for windows.


class MappedHead(Head):
    """Scores only some of the target's tokens. Row i of its table is token i + offsets[i]."""

    def __init__(self, table: Embedding, dims: ModelDims, offsets: Parameter | None) -> None:
        super().__init__(table, dims.logit_cap, dims.logit_scale)
        self.offsets, self.vocab = offsets, dims.vocab

    def __call__(self, x: jax.Array) -> jax.Array:
        """Returns logits [rows, the target's vocabulary], so that a draw has the target's noise."""
        logits = super().__call__(x)
        ids = rows = jnp.arange(count := logits.shape[1])
        if self.offsets is not None:
            ids += self.offsets().astype(jnp.int32)
        row_of = jnp.full(self.vocab, count).at[ids].set(rows, mode="drop")
        return jnp.take(logits, row_of, axis=1, mode="fill", fill_value=-jnp.inf)


class SeparateHead(DraftHead, Llama):  # type: ignore[misc]
    """A head of Llama's or Qwen3's layers, with a checkpoint of its own."""

    def __init__(self, own: HeadConfig, dtype: DTypeLike, target: ModelDims) -> None:
        config = own.hf_config
        self.borrows, self.target_layers = own.borrows, own.target_layers
        self._head_norms = own.head_norms
        Llama.__init__(self, config, dtype)
        for layer, window in zip(self.layers, own.windows, strict=True):
            layer.window = window
        self.dimensions = dataclasses.replace(
            self.dimensions,
            vocab=target.vocab,
            logit_cap=getattr(config, "final_logit_softcapping", None),
            logit_scale=getattr(config, "logit_scale", None) or 1.0,
        )
        hidden, sizes = config.hidden_size, (config.vocab_size, own.draft_vocab_size)
        ids, outputs = (target.vocab if b else n for b, n in zip(own.borrows, sizes, strict=True))
        self.stem.embedding = Embedding("model.embed_tokens", ids, hidden, dtype)
        self.lm_head = nnx.data(Embedding("lm_head", outputs, hidden, dtype))
        self.offsets = Parameter("model.d2t", outputs) if sizes[0] != sizes[1] else None
        self.extend(own, dtype, target)

    def extend(self, own: HeadConfig, dtype: DTypeLike, target: ModelDims) -> None:
        """Replaces the input embedding with a `HeadInput`, and adds what else the head has."""
        raise NotImplementedError

    def layout(self, config: Any) -> LlamaVariant:
        bias, mlp_bias = config.attention_bias, getattr(config, "mlp_bias", False)
        return LlamaVariant(
            qkv_bias=bias, output_bias=bias, mlp_bias=mlp_bias, head_norms=self._head_norms
        )

    def build_stem(self, config: Any, embedding: Embedding, head_dim: int) -> RotaryInputEmbedding:
        settings = config.rope_parameters, config.max_position_embeddings, head_dim
        return RotaryInputEmbedding(embedding, RotaryEmbedding.read_partial(*settings))

    @property
    def head(self) -> Head:
        if self.borrows[1]:
            return super().head
        return MappedHead(self.lm_head, self.dimensions, self.offsets)

    def is_needless(self, name: str) -> bool:
        own = name.removeprefix("model.")
        copies = "t2d", "d2t", "embed_tokens.", "verifier_"
        return own.startswith(copies) or super().is_needless(name)
