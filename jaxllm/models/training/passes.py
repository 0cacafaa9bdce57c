"""The passes of `llm.model` over a padded batch, with no KV cache and perhaps an adapter."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxllm.errors import invalid
from jaxllm.models.layers.common import linears
from jaxllm.models.layers.context import share_of
from jaxllm.models.training import dense

_ROWS_OF_LOGITS = 256  # `token_logprobs` holds so many at once.


def logits(model: Any, tokens: Any, mask: Any, adapter: Any, *, remat: bool) -> jax.Array:
    states = hidden_states(model, tokens, mask, adapter, remat=remat)
    rows: jax.Array = model.head(states.reshape(-1, states.shape[-1]))
    return rows.reshape(*states.shape[:-1], -1)


def token_logprobs(
    model: Any, tokens: Any, mask: Any, adapter: Any, *, temperature: float, remat: bool
) -> jax.Array:
    """Scores a chunk of tokens at a time. The backward pass computes each one's logits again."""
    states = hidden_states(model, tokens, mask, adapter, remat=remat)[..., :-1, :]
    targets, (head, structure) = jnp.asarray(tokens)[..., 1:], jax.tree.flatten(model.head)
    if not targets.size:
        raise invalid("tokens", jnp.shape(tokens), "be at least 2 long")
    chunks = -(-targets.size // _ROWS_OF_LOGITS)
    size = -(-targets.size // chunks)

    def in_chunks(rows: jax.Array) -> jax.Array:
        padding = [(0, chunks * size - len(rows))] + [(0, 0)] * (rows.ndim - 1)
        return jnp.pad(rows, padding).reshape(chunks, size, *rows.shape[1:])

    @jax.checkpoint
    def of_chunk(chunk: tuple[jax.Array, jax.Array]) -> jax.Array:
        scores = jax.tree.unflatten(structure, head)(chunk[0]) / temperature
        chosen = jnp.take_along_axis(scores, chunk[1][:, None], axis=1, mode="clip")
        return chosen[:, 0] - jax.nn.logsumexp(scores, axis=1)

    rows = states.reshape(targets.size, -1), targets.reshape(-1)
    found: jax.Array = lax.map(of_chunk, (in_chunks(rows[0]), in_chunks(rows[1])))
    found = found.reshape(-1)[: targets.size].reshape(targets.shape)
    if mask is None:
        return found
    real = jnp.asarray(mask).astype(bool)
    return jnp.where(real[..., 1:] & real[..., :-1], found, 0)


def _updates_by_layer(model: Any, adapter: Any) -> list[dense.Updates]:
    """Checks an adapter against the model, and divides its factors among the layers."""
    if adapter is None:
        return [{}] * len(model.layers)
    if not hasattr(adapter, "updates"):
        raise TypeError(
            f"adapter comes from create_adapter() or load_adapter(), not {type(adapter)}."
        )
    updates, found = adapter.updates(), []
    for n, layer in enumerate(model.layers):
        prefix, own = model.layer_prefix.format(n), {}
        for linear in linears(layer):
            for name, outputs in linear.weight.parts:
                pair = updates.get(module := prefix + name.removesuffix(".weight"))
                if pair and (len(pair[1]), pair[0].shape[1]) == (
                    outputs,
                    linear.weight.get_value().shape[1],
                ):
                    own[name] = updates.pop(module)
        found.append(own)
    if updates:
        raise invalid("adapter", [*updates][:4], "have been made for this model's layers")
    return found


def hidden_states(model: Any, tokens: Any, mask: Any, adapter: Any, *, remat: bool) -> jax.Array:
    """Maps tokens [..., length] to the final states [..., length, hidden]."""
    dims = model.dimensions
    tokens, mask = dense.checked_batch(tokens, mask, dims.vocab, dims.context)
    positions = jnp.maximum(mask.cumsum(axis=1) - 1, 0).reshape(-1)
    long = mask.sum(axis=1) > (model.stem.short_context or dims.context)
    x, shared = model.stem.by_length(tokens.reshape(-1), positions, jnp.repeat(long, mask.shape[1]))
    run_layer = dense.run_layer_with_remat if remat else dense.run_layer
    specs, updates = model.cache_specs(), _updates_by_layer(model, adapter)
    sources = [getattr(spec, "kv_from", None) for spec in specs]
    kept: dict[int | None, Any] = {}
    for n, (layer, spec, source) in enumerate(zip(model.layers, specs, sources, strict=True)):
        own = share_of(shared, n), mask, spec, model.causal, kept.get(source), updates[n]
        x, kv = run_layer(dense.DenseContext(positions, *own), layer, x)
        if n in sources:
            kept[n] = kv
    states: jax.Array = x if model.norm is None else model.norm(x)
    return states.reshape(*tokens.shape, -1)
