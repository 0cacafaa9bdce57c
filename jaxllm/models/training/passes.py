"""The passes of `llm.model` over a padded batch, with no KV cache.

`run` checks a call and runs the layers. `logits`, `token_logprobs` or `hidden_states` then turns
the final states into its result.
"""

import collections
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxllm._utils.checks import as_list
from jaxllm.errors import invalid, unsupported
from jaxllm.models.layers.context import share_of
from jaxllm.models.layers.experts import adaptable, adapter_parts
from jaxllm.models.layers.ops import Ops
from jaxllm.models.training import dense
from jaxllm.models.training.steering import changes_by_layer, steered
from jaxllm.sites import RESIDUAL, Site, site_names
from jaxllm.steering import as_steering_vectors
from jaxllm.training_batch import TrainingBatch

_ROWS_OF_LOGITS = 256  # `token_logprobs` holds so many at once.


class Inputs(NamedTuple):
    """The arrays of one call."""

    tokens: Any
    mask: Any
    embeds: Any
    adapter: Any
    steering: Any
    prompt_lengths: Any
    allowed: Any  # A `TrainingBatch`'s `masks` and `mask_ids`, if it has any.


def run(
    head: Callable[[Any, jax.Array, Inputs], jax.Array],
    model: Any,
    tokens: Any,
    mask: Any,
    *,
    adapter: Any = None,
    remat: bool = False,
    inputs_embeds: Any = None,
    steering_vectors: Any = None,
    prompt_lengths: Any = None,
    output_hidden_states: Any = None,
    output_attentions: Any = None,
) -> Any:
    """Runs a batch through the layers and then through `head`.

    If the arrays lie on a mesh with explicit axes, the compiler shards the pass, and the results
    are sharded as the tokens are.
    """
    allowed = None
    if isinstance(batch := tokens, TrainingBatch):
        tokens, mask = batch.tokens, batch.attention_mask if mask is None else mask
        prompt_lengths = batch.prompt_lengths if prompt_lengths is None else prompt_lengths
        allowed = None if batch.masks is None else (batch.masks, batch.mask_ids)
    if tokens is None and inputs_embeds is not None:
        tokens = jnp.zeros(jnp.shape(inputs_embeds := jnp.asarray(inputs_embeds))[:-1], jnp.int32)
    if tokens is None:
        raise invalid("tokens", None, "be given, unless inputs_embeds is")
    steering = as_steering_vectors(steering_vectors)
    inputs = Inputs(tokens, mask, inputs_embeds, adapter, steering, prompt_lengths, allowed)
    states, patterns = (
        None if w is False else w for w in (output_hidden_states, output_attentions)
    )
    function = functools.partial(_pass, head, remat, states, patterns)
    arrays = (a for a in (jax.tree.leaves(model)[0], tokens) if isinstance(a, jax.Array))
    meshes = (jax.typeof(array).sharding.mesh for array in arrays)
    if (mesh := next((mesh for mesh in meshes if mesh.explicit_axes), None)) is None:
        return function(model, inputs)
    tokens = jnp.asarray(tokens)
    spec = jax.typeof(tokens).sharding.spec
    result = jax.NamedSharding(mesh, jax.P(*spec[: tokens.ndim - 1]) if output_attentions else spec)
    sharded = jax.jit(jax.sharding.auto_axes(function, out_sharding=result))
    return sharded(model, inputs._replace(tokens=tokens))


def _pass(
    head: Any, remat: bool, wanted_states: Any, wanted_patterns: Any, model: Any, inputs: Inputs
) -> Any:
    sites, shape = model.sites(), jnp.shape(jnp.asarray(inputs.tokens))
    name = "output_hidden_states"
    if wanted_states is True:
        wanted_states = range(sites.depth + 1)
    states = {each: sites.locate(name, each, read=True) for each in site_names(name, wanted_states)}
    name = "output_attentions"
    indices = range(len(sites.attending)) if wanted_patterns is True else wanted_patterns
    layers = {index: sites.attention_layer(name, index) for index in as_list(name, indices)}
    patterns = {index: Site(layer, dense.PATTERN) for index, layer in layers.items()}
    reads = {*(each.site for each in states.values()), *patterns.values()}
    found = _activations(model, inputs, reads, remat=remat)

    def shaped(rows: jax.Array) -> jax.Array:
        return rows.reshape(*shape, -1)

    results: list[Any] = [head(model, shaped(found[Site(sites.depth)]), inputs)]
    # JAX sorts the keys of a plain dict, which it cannot do if they are both integers and tuples.
    if wanted_states is not None:
        pairs = ((each, shaped(own.of(found[own.site]))) for each, own in states.items())
        results.append(collections.OrderedDict(pairs))
    if wanted_patterns is not None:
        weights = {index: found[site] for index, site in patterns.items()}
        results.append({n: w.reshape(*shape[:-1], *w.shape[1:]) for n, w in weights.items()})
    return tuple(results) if results[1:] else results[0]


def hidden_states(model: Any, states: jax.Array, inputs: Inputs) -> jax.Array:
    return states


def logits(model: Any, states: jax.Array, inputs: Inputs) -> jax.Array:
    rows: jax.Array = model.head(states.reshape(-1, states.shape[-1]))
    return rows.reshape(*states.shape[:-1], -1)


def token_logprobs(
    model: Any, states: jax.Array, inputs: Inputs, *, temperature: float
) -> jax.Array:
    """Scores a chunk of tokens at a time. The backward pass computes each one's logits again."""
    targets, (head, structure) = jnp.asarray(inputs.tokens)[..., 1:], jax.tree.flatten(model.head)
    if not targets.size:
        raise invalid("tokens", states.shape[:-1], "be at least 2 long")
    chunks = -(-targets.size // _ROWS_OF_LOGITS)
    size = -(-targets.size // chunks)
    masks, mask_ids = inputs.allowed or (None, jnp.zeros_like(targets))

    def in_chunks(rows: jax.Array) -> jax.Array:
        padding = [(0, chunks * size - len(rows))] + [(0, 0)] * (rows.ndim - 1)
        return jnp.pad(rows, padding).reshape(chunks, size, *rows.shape[1:])

    @jax.checkpoint
    def of_chunk(chunk: tuple[jax.Array, ...]) -> jax.Array:
        scores = jax.tree.unflatten(structure, head)(chunk[0]) / temperature
        if masks is not None:
            bits = jnp.unpackbits(jnp.asarray(masks)[chunk[2]], axis=1, bitorder="little")
            scores = jnp.where(bits[:, : scores.shape[1]], scores, -jnp.inf)
        chosen = jnp.take_along_axis(scores, chunk[1][:, None], axis=1, mode="clip")
        return chosen[:, 0] - jax.nn.logsumexp(scores, axis=1)

    rows = states[..., :-1, :].reshape(targets.size, -1), targets.ravel(), jnp.ravel(mask_ids)
    found: jax.Array = lax.map(of_chunk, tuple(map(in_chunks, rows)))
    found = found.reshape(-1)[: targets.size].reshape(targets.shape)
    if inputs.mask is None:
        return found
    real = jnp.asarray(inputs.mask).astype(bool)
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
        for matrix in adaptable(layer):
            for name, rows in adapter_parts(matrix).items():
                pair, shape = updates.get(prefix + name), (rows, matrix.weight.get_value().shape[1])
                if pair and (math.prod(pair[1].shape[:-1]), pair[0].shape[-1]) == shape:
                    own[name] = updates.pop(prefix + name)
        found.append(own)
    if updates:
        raise invalid("adapter", [*updates][:4], "have been made for this model's layers")
    return found


def _embedding_ops(model: Any, embeds: Any, shape: tuple[int, ...]) -> Ops:
    """Returns operations under which the model's embedding gives a caller's `inputs_embeds`."""
    if embeds is None:
        return Ops()
    if model.dimensions.per_layer_inputs:
        raise unsupported("inputs_embeds", "…", "This model needs the ids in every layer.")
    embeds, expected = jnp.asarray(embeds, jnp.float32), (*shape, model.stem.embedding.width)
    if embeds.shape != expected:
        raise invalid("inputs_embeds", list(embeds.shape), f"have the shape {list(expected)}")
    rows = model.stem.as_rows(embeds.reshape(-1, expected[-1]))
    return Ops(edits={model.stem.embedding: lambda *_: rows})


def _activations(
    model: Any, inputs: Inputs, reads: set[Site], *, remat: bool
) -> dict[Site, jax.Array]:
    """Runs the layers. Returns [batch * length, width] at these sites, and after the final norm."""
    dims = model.dimensions
    tokens, mask = dense.checked_batch(inputs.tokens, inputs.mask, dims.vocab, dims.context)
    positions = jnp.maximum(mask.cumsum(axis=1) - 1, 0).reshape(-1)
    long = jnp.repeat(mask.sum(axis=1) > (model.stem.short_context or dims.context), mask.shape[1])
    ops = _embedding_ops(model, inputs.embeds, tokens.shape)
    x, shared = ops.run(model.stem.by_length, tokens.reshape(-1), positions, long)
    run_layer = dense.run_layer_with_remat if remat else dense.run_layer
    specs, updates = model.cache_specs(), _updates_by_layer(model, inputs.adapter)
    changes = changes_by_layer(inputs.steering, model.sites(), mask, inputs.prompt_lengths)
    sources = [getattr(spec, "kv_from", None) for spec in specs]
    kept: dict[int | None, Any] = {}
    found = {}
    for n, (layer, spec, source) in enumerate(zip(model.layers, specs, sources, strict=True)):
        x = steered(x, changes[n], RESIDUAL)
        if Site(n) in reads:
            found[Site(n)] = x
        inside = tuple(change for change in changes[n] if change.part != RESIDUAL)
        parts = tuple(sorted(part for its, part in reads if its == n and part != RESIDUAL))
        own = share_of(shared, n), mask, spec, model.causal, kept.get(source), updates[n]
        x, kv, seen = run_layer(dense.DenseContext(positions, *own, inside, parts), layer, x)
        for part in {*parts, *(change.part for change in inside)} - seen.keys():
            way_out = f"{type(layer).__name__} does not offer it. See 'Adding a family'."
            raise unsupported("site", (n, part), way_out)
        found |= {Site(n, part): seen[part] for part in parts}
        if n in sources:
            kept[n] = kv
    x = steered(x, changes[len(specs)], RESIDUAL)
    return found | {Site(len(specs)): x if model.norm is None else model.norm(x)}
