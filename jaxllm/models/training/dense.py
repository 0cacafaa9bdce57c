"""Runs layers over whole sequences, with no KV cache. Gradients go through this pass."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxllm.errors import invalid
from jaxllm.models.formats import Dense
from jaxllm.models.layers.context import ForwardContext
from jaxllm.models.layers.experts import ExpertMatrix, adaptable, adapter_parts
from jaxllm.models.layers.ops import Edit, Ops, Stored
from jaxllm.models.training.steering import Change, steered
from pallas_kernels.delta_net import DeltaNetInputs, chunked

# An adapter's a [rank, in] and scaled b [out, rank] for some of a layer's modules, by name.
# Those of experts have a first axis for the expert.
Updates = dict[str, tuple[jax.Array, jax.Array]]
PATTERN = "pattern"


def _adapted(parts: list[tuple[Any, int]], y: jax.Array, x: jax.Array) -> jax.Array:
    """Adds to y [tokens, out] each fused part's update, if it has one, for x [tokens, in]."""
    product = functools.partial(jnp.einsum, "ti,oi->to", precision=lax.Precision.HIGHEST)
    updates = [
        product(product(x.astype(jnp.float32), pair[0]), pair[1])
        if pair
        else jnp.zeros((len(x), n))
        for pair, n in parts
    ]
    return (y + jnp.concatenate(updates, axis=1)).astype(y.dtype)


def _adapted_rows(pair: Any, y: jax.Array, x: jax.Array, routes: Any) -> jax.Array:
    """Adds to y [rows, out] the update of each row of x [rows, in] by its expert's factors."""
    for factor in pair:
        stack = Stored(factor.reshape(-1, factor.shape[2]), Dense(jnp.dtype(jnp.float32)))
        x = Ops().grouped_matmul(x.astype(jnp.float32), stack, routes, jnp.float32)
    return (y + x).astype(y.dtype)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class DenseContext(ForwardContext):
    """Attends within each row of a padded batch, whose rows are laid end to end as the tokens."""

    mask: jax.Array  # [batch, length]: False for padding.
    spec: Any = dataclasses.field(metadata={"static": True})
    causal: bool = dataclasses.field(metadata={"static": True})

    kv: Any = None  # The keys and values that the layer has made, or that it shares.
    updates: Updates = dataclasses.field(default_factory=dict)
    changes: tuple[Change, ...] = ()  # Those of the sites inside the layer.
    # The parts that are read. `PATTERN` among them asks for the attention weights.
    reads: tuple[str, ...] = dataclasses.field(default=(), metadata={"static": True})
    found: dict[str, jax.Array] = dataclasses.field(default_factory=dict)  # What they hold.

    def probe(self, part: str, x: jax.Array) -> jax.Array:
        """Steers and keeps the activations x [tokens, width] of one part."""
        if any(change.part == part for change in self.changes):
            x = self.found[part] = steered(x.astype(jnp.float32), self.changes, part).astype(
                x.dtype
            )
        if part in self.reads:
            self.found[part] = x.astype(jnp.float32)
        return x

    def adapters(self, layer: Any) -> dict[Any, Edit]:
        """Returns how the updates edit the results of the layer's matrices."""
        edits: dict[Any, Edit] = {}
        for matrix in adaptable(layer) if self.updates else ():
            parts = [(self.updates.get(name), rows) for name, rows in adapter_parts(matrix).items()]
            if isinstance(matrix, ExpertMatrix) and parts[0][0]:
                edits[matrix] = functools.partial(_adapted_rows, parts[0][0])
            elif any(pair for pair, _ in parts):
                edits[matrix] = functools.partial(_adapted, parts)
        return edits

    def shared_attention(self, q: jax.Array) -> jax.Array:
        return self.attention(q, *self.kv)

    def delta_net(self, taps: jax.Array, inputs: DeltaNetInputs) -> jax.Array:
        def of_row(mask: jax.Array, row: DeltaNetInputs) -> jax.Array:
            order = jnp.argsort(~mask, stable=True)  # Padding goes last, where nothing sees it.
            row = jax.tree.map(lambda each: each[order], row)
            return chunked.whole_sequence(self.spec, taps, row)[jnp.argsort(order)]

        rows = jax.tree.map(lambda each: each.reshape(*self.mask.shape, -1), inputs)
        outputs = jax.vmap(of_row)(self.mask, rows)
        return outputs.reshape(-1, *outputs.shape[2:])

    def attention(
        self,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        sinks: jax.Array | None = None,
        bias: jax.Array | None = None,
    ) -> jax.Array:
        self.kv = k, v
        spec, mask, positions = self.spec, self.mask, self.positions.reshape(self.mask.shape)
        age = positions[:, :, None] - positions[:, None, :]
        seen = mask[:, None, :] & (age >= 0 if self.causal else True)
        if spec.window:
            seen &= abs(age) < spec.window
        precision = lax.Precision.HIGHEST if v.dtype == jnp.float32 else None
        product = functools.partial(
            jnp.einsum, precision=precision, preferred_element_type=jnp.float32
        )
        queries = q.reshape(*mask.shape, k.shape[1], -1, q.shape[2])
        k, v = (part.reshape(*mask.shape, *part.shape[1:]) for part in (k, v))
        scores = product("bqhgd,bkhd->bhgqk", queries, k) * spec.scale
        if spec.soft_cap:
            scores = jnp.tanh(scores / spec.soft_cap) * spec.soft_cap
        if bias is not None:
            reach = spec.bias_reach
            scores += bias[:, reach - age.clip(-reach, reach)].swapaxes(0, 1).reshape(scores.shape)
        # The masked score is finite, because a padding token may see nothing.
        weights = jax.nn.softmax(scores := jnp.where(seen[:, None, None], scores, -1e30))
        if sinks is not None:
            total = jax.nn.logsumexp(scores, axis=-1, keepdims=True)
            weights *= jax.nn.sigmoid(total - sinks.reshape(*scores.shape[1:3], 1, 1))
        if PATTERN in self.reads:
            self.found[PATTERN] = weights.reshape(len(mask), -1, *weights.shape[3:])
        attended = product("bhgqk,bkhd->bqhgd", weights.astype(v.dtype), v)
        return attended.reshape(*q.shape[:2], -1).astype(q.dtype)


@jax.jit
def run_layer(context: DenseContext, layer: Any, x: jax.Array) -> tuple[jax.Array, Any, Any]:
    """Runs a layer on x [batch * length, hidden]. Returns it, and the context's `kv` and `found`.

    Layers of one kind are traced only once.
    """
    ops = Ops(edits=context.adapters(layer), probe=context.probe)
    return ops.run(layer, x, context.shared, context), context.kv, context.found


run_layer_with_remat = jax.checkpoint(run_layer)


def checked_batch(
    tokens: Any, mask: Any, vocab: int, longest: float
) -> tuple[jax.Array, jax.Array]:
    """Checks a caller's tokens and mask [..., length]. The mask comes back as [batch, length]."""
    tokens = jnp.asarray(tokens)
    if not (tokens.ndim and tokens.size and jnp.issubdtype(tokens.dtype, jnp.integer)):
        raise invalid("tokens", jax.typeof(tokens), "be integers of shape [..., length]")
    if tokens.shape[-1] > longest:
        raise invalid("tokens", tokens.shape, f"be at most {longest} long")
    mask = jnp.ones(tokens.shape, bool) if mask is None else jnp.asarray(mask).astype(bool)
    if mask.shape != tokens.shape:
        raise invalid("attention_mask", mask.shape, f"have the tokens' shape, {tokens.shape}")
    if not isinstance(used := jnp.where(mask, tokens, 0), jax.core.Tracer):
        low, high = int(used.min()), int(used.max())
        if low < 0 or high >= vocab:
            rule = f"be from 0 to {vocab - 1}, or masked"
            raise invalid("tokens", low if low < 0 else high, rule)
    return tokens, mask.reshape(-1, tokens.shape[-1])
