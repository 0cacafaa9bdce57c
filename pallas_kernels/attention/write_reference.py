"""`write_projection` in plain NumPy and float64, and random cases to compare a backend with it."""

import dataclasses
import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from pallas_kernels.attention.base import (
    AttentionSpec,
    HeadNorms,
    Ints,
    PagedAttention,
    Projection,
    Written,
)
from pallas_kernels.attention.reference import Floats
from pallas_kernels.compiling import jit

_EPS, _OFFSET = 0.25, 1.0  # Both are large enough to show in a result.


def rotated(x: Floats, turns: Floats, gain: Floats | None) -> Floats:
    """Normalises x [tokens, heads, head_dim] if it has a gain, and rotates it."""
    if gain is not None:
        x = x / np.sqrt(np.mean(x**2, axis=2, keepdims=True) + _EPS) * gain
    first, second, rest = np.split(x, [turns.shape[2], 2 * turns.shape[2]], axis=2)
    turned = (first + 1j * second) * (turns[0] + 1j * turns[1])[:, None]
    return np.concatenate([turned.real, turned.imag, rest], axis=2)


@dataclasses.dataclass(frozen=True)
class WriteCase:
    """Holds a random projection, of which every fourth token is padding."""

    spec: AttentionSpec
    heads: Floats  # [tokens, heads + 2 * kv_heads, head_dim]
    turns: Floats  # [2, tokens, pairs]
    weights: tuple[Floats, Floats] | None  # Those of the norms of Q and K.
    scales: Floats | None  # [2]
    kv_cache: Floats  # What it holds beforehand.
    slots: Ints

    @classmethod
    def random(
        cls, spec: AttentionSpec, tokens: int, *, norms: bool = True, pairs: int | None = None
    ) -> "WriteCase":
        rng, dim = np.random.default_rng(0), spec.head_dim
        heads = rng.normal(size=(tokens, spec.heads + 2 * spec.kv_heads, dim))
        angles = rng.uniform(0, 2 * math.pi, (tokens, pairs or dim // 2))
        q_weight, k_weight = rng.uniform(-0.5, 0.5, (2, dim)).astype(np.float32)
        pages = tokens // spec.page_size + 2
        kv_cache = rng.normal(size=(pages, 2, spec.kv_heads, spec.page_size, dim))
        slots = rng.permutation(pages * spec.page_size)[:tokens].astype(np.int32)
        slots[1::4] = -1
        return cls(
            spec,
            heads.astype(jnp.dtype(spec.dtype)),
            np.array([np.cos(angles), np.sin(angles)], np.float32),
            (q_weight, k_weight) if norms else None,
            np.array([0.7, 1.6], np.float32) if spec.cache_dtype else None,
            kv_cache.astype(jnp.dtype(spec.cache_dtype or spec.dtype)),
            slots,
        )

    def run(self, backend: PagedAttention) -> Written | None:
        """Returns what the backend's `write_projection` makes of the case."""
        arrays = self.heads, self.turns, self.weights, self.scales
        write = jit(functools.partial(_write, backend))
        return write(backend.as_kv_cache(self.kv_cache), self.slots, *arrays)  # type: ignore[no-any-return]

    def error_of(self, written: Written) -> float:
        """Returns the worst number's relative error, beyond what its storage must round away."""
        spec, kept = self.spec, self.slots >= 0
        q, k, v = np.split(self.heads.astype(np.float64), [spec.heads, -spec.kv_heads], axis=1)
        q_gain, k_gain = (w + _OFFSET for w in self.weights) if self.weights else (None, None)
        k_scale, v_scale = (1, 1) if self.scales is None else self.scales
        kv = np.stack([rotated(k, self.turns, k_gain) / k_scale, v / v_scale], axis=1)
        kv_cache = self.kv_cache.astype(np.float64)
        page, offset = divmod(self.slots[kept], spec.page_size)
        kv_cache[page, :, :, offset] = kv[kept]
        errors = [
            _error(np.asarray(written.q), rotated(q, self.turns, q_gain) * k_scale),
            _error(np.asarray(written.kv_cache).view(self.kv_cache.dtype), kv_cache),
            float(np.count_nonzero(written.zeros)),
        ]
        return float(np.max(errors))


def _write(backend: PagedAttention, kv_cache: Any, slots: Any, *arrays: Any) -> Written | None:
    heads, turns, weights, scales = arrays
    norms = weights and HeadNorms(weights[0], weights[1], _EPS, _OFFSET)
    return backend.write_projection(kv_cache, Projection(heads, turns, norms, scales), slots)


def _error(found: Floats, exact: Floats) -> float:
    rounding = float(jnp.finfo(found.dtype).eps) / 2 * np.abs(exact)
    beyond = np.abs(found.astype(np.float64).reshape(exact.shape) - exact) - rounding
    return float(np.max(beyond / np.maximum(np.abs(exact), 1)))
