"""The gated delta net in NumPy, and a comparison of any backend with it."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from pallas_kernels.compiling import jit
from pallas_kernels.delta_net.base import (
    BIAS,
    EPSILON,
    SKIP,
    DeltaNet,
    DeltaNetInputs,
    DeltaNetSpec,
)
from pallas_kernels.delta_net.tiled import TiledDeltaNet

TOLERANCE = 1e-4
_ROUNDED_TOLERANCE = {"bfloat16": 2e-2, "float16": 3e-3}


def tolerance(net: DeltaNet, dtype: str) -> float:
    """Returns the `error` that a backend may have. Only one rounds its operands to `dtype`."""
    return _ROUNDED_TOLERANCE[dtype] if isinstance(net, TiledDeltaNet) else TOLERANCE


def whole_sequence(spec: DeltaNetSpec, taps: NDArray[Any], inputs: Any) -> NDArray[np.float64]:
    """Computes a sequence token by token, and returns outputs [tokens, value_heads, value_dim]."""
    qkv, log_decay, beta = (np.asarray(each, np.float64) for each in inputs)
    padded = np.pad(qkv, ((spec.conv_width - 1, 0), (0, 0)))
    matrices, outputs = np.zeros((spec.value_heads, spec.key_dim, spec.value_dim)), []
    for token in range(len(qkv)):
        mixed = (padded[token : token + spec.conv_width] * taps.T[: spec.conv_width]).sum(axis=0)
        mixed += 0 if spec.corrects else taps[:, BIAS]
        qk, v = np.split(mixed / (1 + np.exp(-mixed)), [2 * spec.key_heads * spec.key_dim])
        qk, v = qk.reshape(2, spec.key_heads, spec.key_dim), v.reshape(spec.value_heads, -1)
        if spec.corrects:
            qk = qk / np.sqrt((qk**2).sum(axis=2, keepdims=True) + EPSILON)
        q, k = qk.repeat(spec.value_heads // spec.key_heads, axis=1)
        matrices *= np.exp(log_decay[token])[:, None, None]
        missing = v - np.einsum("hk,hkv->hv", k, matrices) if spec.corrects else v
        matrices += np.einsum("hk,hv->hkv", k, beta[token][:, None] * missing)
        seen = np.einsum("hk,hkv->hv", q, matrices)
        if spec.corrects:
            outputs.append(seen / np.sqrt(spec.key_dim))
        else:
            outputs.append(seen + taps[spec.first_value :, SKIP].reshape(v.shape) * v)
    return np.array(outputs)


def random_taps(rng: np.random.Generator, spec: DeltaNetSpec) -> Any:
    taps = rng.standard_normal(spec.taps_shape, np.float32) / 2
    if not spec.corrects:  # The skips are so large that they show beside a state's share.
        skips = rng.uniform(0.1, 0.4, spec.value_heads) * spec.key_dim
        taps[spec.first_value :, SKIP] = skips.repeat(spec.value_dim)
    return taps


def random_inputs(rng: np.random.Generator, spec: DeltaNetSpec, tokens: int, dtype: str) -> Any:
    log_decay, beta = rng.random((2, tokens, spec.value_heads), np.float32)
    qkv = rng.standard_normal((tokens, spec.channels), np.float32).astype(jnp.dtype(dtype))
    return DeltaNetInputs._make([qkv, -(log_decay**4), beta])


def error(net: DeltaNet, tokens: int, dtype: str, seed: int = 0) -> float:
    """Returns the largest error over three steps of a bucket, relative to the largest output.

    The first step starts the sequences, the second goes on from them, and the third decodes. Some
    move to a spare slot in mid-step. Every unused slot and token holds NaN.
    """
    rng, spec = np.random.default_rng(seed), net.spec
    seqs = max(min(net.max_seqs, tokens) - 1, 1)
    taps = random_taps(rng, spec)
    state = jax.tree.map(lambda t: jnp.full(t.shape, jnp.nan, t.dtype), net.state_type(2 * seqs))
    run = jit(lambda form, *rest: form.run(*rest), static_argnums=0, donate_argnums=1)
    slots, given, found = [-1] * seqs, [[] for _ in range(seqs)], [[] for _ in range(seqs)]  # type: ignore[var-annotated]
    for spare in (tokens - seqs, (tokens - seqs) // 2, 0):
        ends = np.cumsum(1 + rng.multinomial(spare, rng.dirichlet([0.3] * seqs)))
        runs = dict(zip(rng.permutation(seqs), itertools.pairwise([0, *ends]), strict=True))
        inputs, segments = random_inputs(rng, spec, tokens, dtype), []
        for each in inputs:
            each[ends[-1] :] = np.nan
        for seq, (start, end) in runs.items():
            edges = sorted({start, int(rng.integers(start, end + 1)), end})
            for low, high in itertools.pairwise(edges):
                moves = slots[seq] >= 0 and (edges[2:] or rng.integers(2))
                target = slots[seq] ^ 1 if moves else max(slots[seq], 2 * seq)
                segments.append((low, high - low, slots[seq], target))
                slots[seq] = target
        listed = np.array(segments, np.int32)
        form = net.form_for(listed, tokens)
        outputs, state = run(form, state, taps, inputs, form.list_work(listed, tokens))
        for seq, (start, end) in runs.items():
            given[seq].append([each[start:end] for each in inputs])
            found[seq].append(np.asarray(outputs)[start:end])
    joined = (map(np.concatenate, zip(*parts, strict=True)) for parts in given)
    expected = np.concatenate([whole_sequence(spec, taps, each) for each in joined])
    gaps = np.concatenate([part for parts in found for part in parts]) - expected
    return float(np.abs(gaps).max() / np.abs(expected).max())
