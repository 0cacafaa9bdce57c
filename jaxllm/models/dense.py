"""A model's pass over whole sequences, with no cache. It is what gradients go through."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxllm.errors import invalid

if TYPE_CHECKING:
    from jaxllm.models.base import Model, ModelDims, TransformerLayer


def run(
    function: Callable[..., jax.Array], model: "Model", tokens: Any, mask: Any, remat: bool
) -> jax.Array:
    """With explicit mesh axes, the compiler shards the pass. Its result lies as the tokens do."""
    function = functools.partial(function, remat=remat)
    arrays = (a for a in (jax.tree.leaves(model)[0], tokens) if isinstance(a, jax.Array))
    meshes = (jax.typeof(array).sharding.mesh for array in arrays)
    if (mesh := next((mesh for mesh in meshes if mesh.explicit_axes), None)) is None:
        return function(model, tokens, mask)
    tokens = jnp.asarray(tokens)
    result = jax.NamedSharding(mesh, jax.typeof(tokens).sharding.spec)
    return jax.jit(jax.sharding.auto_axes(function, out_sharding=result))(model, tokens, mask)  # type: ignore[no-any-return]


def logits(model: "Model", tokens: Any, mask: Any, remat: bool) -> jax.Array:
    """Maps tokens [..., length] to [..., length, vocabulary]."""
    states = hidden_states(model, tokens, mask, remat)
    return model.head(states.reshape(-1, states.shape[-1])).reshape(*states.shape[:-1], -1)


def hidden_states(model: "Model", tokens: Any, mask: Any, remat: bool) -> jax.Array:
    """Maps tokens [..., length] to the final states [..., length, hidden]."""
    tokens = jnp.asarray(tokens)
    if not (tokens.ndim and tokens.size and jnp.issubdtype(tokens.dtype, jnp.integer)):
        raise invalid("tokens", jax.typeof(tokens), "be integers of shape [..., length]")
    if tokens.shape[-1] > model.dimensions.context:
        raise invalid("tokens", tokens.shape, f"be at most {model.dimensions.context} long")
    mask = jnp.ones(tokens.shape, bool) if mask is None else jnp.asarray(mask).astype(bool)
    if mask.shape != tokens.shape:
        raise invalid("attention_mask", mask.shape, f"have the tokens' shape, {tokens.shape}")
    if not isinstance(used := jnp.where(mask, tokens, 0), jax.core.Tracer):
        low, high, vocab = int(used.min()), int(used.max()), model.dimensions.vocab
        if low < 0 or high >= vocab:
            raise invalid(
                "tokens", low if low < 0 else high, f"be from 0 to {vocab - 1}, or masked"
            )
    mask = mask.reshape(-1, tokens.shape[-1])
    positions = jnp.maximum(mask.cumsum(axis=1) - 1, 0)
    long = mask.sum(axis=1) > (model.stem.short_context or model.dimensions.context)
    x, shared = model.stem.by_length(
        tokens.reshape(-1), positions.reshape(-1), jnp.repeat(long, mask.shape[1])
    )
    apply = _rematerialised_layer if remat else _layer
    for layer in model.layers:
        x = apply(model.dimensions, model.causal, layer, x, shared, mask, positions)
    return (x if model.norm is None else model.norm(x)).reshape(*tokens.shape, -1)


@functools.partial(jax.jit, static_argnums=(0, 1))  # So that a kind of layer is traced once.
def _layer(
    dims: "ModelDims",
    causal: bool,
    layer: "TransformerLayer",
    x: jax.Array,
    shared: Any,
    mask: jax.Array,
    positions: jax.Array,
) -> jax.Array:
    """x is [batch * length, hidden], and mask and positions [batch, length]."""
    age = positions[:, :, None] - positions[:, None, :]
    seen = mask[:, None, :] & (age >= 0 if causal else True)
    if layer.window:
        seen &= age < layer.window

    def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        precision = lax.Precision.HIGHEST if v.dtype == jnp.float32 else None
        product = functools.partial(
            jnp.einsum, precision=precision, preferred_element_type=jnp.float32
        )
        queries = q.reshape(*mask.shape, k.shape[1], -1, q.shape[2])
        k, v = (part.reshape(*mask.shape, *part.shape[1:]) for part in (k, v))
        scores = product("bqhgd,bkhd->bhgqk", queries, k) * dims.attention_scale
        if dims.attention_cap:
            scores = jnp.tanh(scores / dims.attention_cap) * dims.attention_cap
        # Finite, because a padding token may see nothing.
        weights = jax.nn.softmax(jnp.where(seen[:, None, None], scores, -1e30))
        attended = product("bhgqk,bkhd->bqhgd", weights.astype(v.dtype), v)
        return attended.reshape(q.shape).astype(q.dtype)

    return layer(x, shared, attend)


_rematerialised_layer = jax.checkpoint(_layer, static_argnums=(0, 1))
