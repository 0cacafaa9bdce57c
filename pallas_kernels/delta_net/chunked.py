"""Takes one sequence's state through a chunk of tokens at once, with matrix products.

Each token writes outer(k, u) to the state, and its u depends linearly on those of the earlier
tokens. So one triangular system gives all of a chunk's. Without the correction, u is just beta * v.
Gradients go through this form.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.delta_net.base import BIAS, EPSILON, SKIP, DeltaNetInputs, DeltaNetSpec

CHUNK = 64

_product = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)


def convolve(spec: DeltaNetSpec, taps: jax.Array, inputs: Sequence[jax.Array]) -> jax.Array:
    """Convolves each tap's inputs [tokens, channels] into float32 activations of that shape."""
    terms = (each * taps[:, n] for n, each in enumerate(inputs))
    total = functools.reduce(jnp.add, terms)
    return jax.nn.silu(total if spec.corrects else total + taps[:, BIAS])


def with_skip(spec: DeltaNetSpec, taps: jax.Array, v: jax.Array, outputs: jax.Array) -> jax.Array:
    """Adds Mamba-2's share of v [tokens, ...] to outputs [tokens, value_heads, value_dim]."""
    if spec.corrects:
        return outputs
    shape = outputs.shape
    return outputs + v.reshape(shape) * taps[spec.first_value :, SKIP].reshape(shape[1:])


def heads(
    spec: DeltaNetSpec, taps: jax.Array, inputs: Sequence[jax.Array]
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Convolves each tap's inputs [tokens, channels] into Q, K and V [tokens, value_heads, dim].

    Q includes any scale of the output.
    """
    mixed = convolve(spec, taps, inputs)
    qk, v = jnp.split(mixed, [spec.first_value], axis=1)
    qk = qk.reshape(len(mixed), -1, spec.key_dim)
    if spec.corrects:
        qk *= lax.rsqrt((qk * qk).sum(axis=2, keepdims=True) + EPSILON)
    q, k = jnp.split(jnp.repeat(qk, spec.value_heads // spec.key_heads, axis=1), 2, axis=1)
    return (
        q * spec.key_dim**-0.5 if spec.corrects else q,
        k,
        v.reshape(len(mixed), -1, spec.value_dim),
    )


def advance(
    spec: DeltaNetSpec,
    taps: jax.Array,
    state: tuple[jax.Array, jax.Array],
    inputs: DeltaNetInputs,
    length: jax.Array | int,
) -> tuple[tuple[jax.Array, jax.Array], jax.Array]:
    """Returns the state after the first `length` tokens, and outputs [chunk, heads, value_dim].

    The state is the last inputs [conv_width - 1, channels] and matrices [heads, key_dim,
    value_dim].
    """
    (history, matrices), size = state, len(inputs.qkv)
    real = jnp.arange(size) < length
    # A masked product multiplies by zero, so a NaN would reach earlier tokens. It is taken out
    # here, and put back from its own token on.
    finite = jnp.isfinite(jnp.concatenate(inputs, axis=1)).all(axis=1)
    qkv, log_decay, beta = (jnp.where((real & finite)[:, None], each, 0) for each in inputs)
    spoiled = jnp.arange(size) >= jnp.where(real & ~finite, jnp.arange(size), size).min()

    window = jnp.concatenate([history, qkv])
    q, k, v = heads(spec, taps, [window[n : n + size] for n in range(spec.conv_width)])
    matrices, outputs = _delta_rule(spec, matrices, q, k, v, log_decay, beta)
    outputs = with_skip(spec, taps, v, outputs)
    history = lax.dynamic_slice_in_dim(window, length, len(history))
    matrices = jnp.where(spoiled[-1], jnp.nan, matrices)
    return (history, matrices), jnp.where(spoiled[:, None, None], jnp.nan, outputs)


def _delta_rule(
    spec: DeltaNetSpec,
    matrices: jax.Array,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    log_decay: jax.Array,
    beta: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    q, k, v, log_decay, beta = (each.swapaxes(0, 1) for each in (q, k, v, log_decay, beta))
    total, beta = log_decay.cumsum(axis=1), beta[..., None]
    # What is left of token j's write at token i, and of the first state: [heads, i, j or 1].
    causal = jnp.tri(total.shape[1], dtype=bool)
    kept = jnp.exp(jnp.where(causal, total[:, :, None] - total[:, None], -jnp.inf))
    first_kept = jnp.exp(total)[..., None]
    if spec.corrects:
        overlaps = beta * kept * _product("hik,hjk->hij", k, k)
        wanted = beta * (v - first_kept * _product("hik,hkv->hiv", k, matrices))
        u = lax.linalg.triangular_solve(
            overlaps, wanted, left_side=True, lower=True, unit_diagonal=True
        )
    else:
        u = beta * v
    outputs = first_kept * _product("hik,hkv->hiv", q, matrices)
    outputs += _product("hij,hjv->hiv", kept * _product("hik,hjk->hij", q, k), u)
    written = _product("hik,hiv->hkv", k * kept[:, -1, :, None], u)
    return first_kept[:, -1:] * matrices + written, outputs.swapaxes(0, 1)


def whole_sequence(spec: DeltaNetSpec, taps: jax.Array, inputs: DeltaNetInputs) -> jax.Array:
    """Computes a sequence from its start, and returns outputs [tokens, value_heads, value_dim]."""
    tokens = len(inputs.qkv)
    size = min(tokens, CHUNK)

    def chunks(x: jax.Array) -> jax.Array:
        return jnp.pad(x, ((0, -tokens % size), (0, 0))).reshape(-1, size, x.shape[1])

    shapes = (spec.conv_width - 1, spec.channels), (spec.value_heads, spec.key_dim, spec.value_dim)
    state = jnp.zeros(shapes[0], jnp.float32), jnp.zeros(shapes[1], jnp.float32)
    # The backward pass keeps only the state between chunks, and computes the rest again.
    step = jax.checkpoint(functools.partial(advance, spec, taps, length=size))
    outputs: jax.Array = lax.scan(step, state, jax.tree.map(chunks, inputs))[1]
    return outputs.reshape(-1, *outputs.shape[2:])[:tokens]
