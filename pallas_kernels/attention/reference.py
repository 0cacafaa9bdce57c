"""Attention in plain NumPy and float64, and random cases to compare a backend with it."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from pallas_kernels.attention.base import AttentionSpec, Ints, PagedAttention, Queries
from pallas_kernels.compiling import jit

Floats = NDArray[np.floating]

# Bounds on `Case.error`, a few times what rounding the inputs and the result explains. They hold
# for an 8-bit KV cache too, since a case's expected result comes from the rounded keys and values.
TOLERANCE = {"float32": 2e-5, "float16": 3e-3, "bfloat16": 2e-2}


def dense_attention(
    spec: AttentionSpec,
    q: Floats,
    kv: Floats,
    sinks: Floats | None = None,
    bias: Floats | None = None,
) -> Floats:
    """Attends a sequence's last queries [n, kv_heads, group, d] to kv [length, any, kv_heads, d].

    That holds the keys, and then the values, unless each key begins with its value.
    Each of the sinks [kv_heads, group] is one more score of its head, which has no value.
    """
    q, kv = q.astype(np.float64), kv.astype(np.float64)
    scores = np.einsum("nhgd,lhd->hgnl", q, kv[:, 0], optimize=True) * spec.scale
    if spec.soft_cap:
        scores = np.tanh(scores / spec.soft_cap) * spec.soft_cap
    age = np.arange(len(kv) - len(q), len(kv))[:, None] - np.arange(len(kv))
    if bias is not None:
        scores += bias[:, :, spec.bias_reach - age.clip(-spec.bias_reach, spec.bias_reach)]
    seen = ((age >= 0) | (not spec.causal)) & (abs(age) < (spec.window or len(kv)))
    scores = np.where(seen, scores, -np.inf)
    if sinks is not None:
        column = np.broadcast_to(sinks[:, :, None, None], (*scores.shape[:-1], 1))
        scores = np.concatenate([scores, column], axis=-1)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    weights /= weights.sum(-1, keepdims=True)
    values = kv[:, -1, :, : spec.value_dim]
    out: Floats = np.einsum("hgnl,lhd->nhgd", weights[..., : len(kv)], values, optimize=True)
    return out


@dataclasses.dataclass(frozen=True)
class Case:
    """Holds a random step and its expected result. Pages are shuffled, and unused slots are NaN."""

    queries: Queries
    q: Floats  # [tokens, kv_heads, group, head_dim]
    kv_cache: Floats
    tables: Ints
    expected: Floats  # [real tokens, kv_heads, group, value_dim]
    sinks: Floats | None = None  # [kv_heads, group]
    bias: Floats | None = None  # [kv_heads, group, 2 * reach + 1]

    @classmethod
    def random(
        cls,
        spec: AttentionSpec,
        seqs: Sequence[tuple[int, int]],
        tokens: int,
        shared: Sequence[int] = (),
        sinks: Floats | None = None,
    ) -> "Case":
        """Builds a case from `seqs`, each sequence's (queries, context length including them).

        `shared` holds how many leading pages each sequence has in common with the one before it.
        A spec with sinks gets random ones, unless `sinks` [kv_heads, group] is given.
        """
        rng, dtype, size = np.random.default_rng(0), jnp.dtype(spec.dtype), spec.page_size
        counts, lengths = np.array(seqs, np.int32).T
        needed = -(-lengths // size)
        # Page 0 stays NaN, and unused table entries point to it.
        pages = iter(rng.permutation(needed.sum()) + 1)
        shape = needed.sum() + 1, spec.planes, spec.kv_heads, size, spec.head_dim
        kv_cache = np.full(shape, np.nan, jnp.dtype(spec.cache_dtype or dtype))
        tables = np.zeros((spec.max_seqs, needed.max()), np.int32)
        rows = rng.permutation(spec.max_seqs)[: len(seqs)].astype(np.int32)
        starts = np.cumsum(counts, dtype=np.int32) - counts
        q = rng.normal(size=(tokens, spec.kv_heads, spec.group, spec.head_dim)).astype(dtype)
        if spec.sinks and sinks is None:
            # These weigh as much as contexts of one to several hundred positions.
            sinks = rng.uniform(0, 7, (spec.kv_heads, spec.group)).astype(np.float32)
        distances = spec.kv_heads, spec.group, 2 * spec.bias_reach + 1
        bias = rng.normal(size=distances).astype(np.float32) if spec.bias_reach else None
        expected = []
        for i, (row, start, count, length) in enumerate(
            zip(rows, starts, counts, lengths, strict=True)
        ):
            tables[row, : needed[i]] = [next(pages) for _ in range(needed[i])]
            positions = np.arange(length)
            kv = rng.normal(size=(length, spec.planes, spec.kv_heads, spec.head_dim))
            kv_cache[tables[row, positions // size], :, :, positions % size] = kv
            if shared:
                tables[row, : shared[i]] = tables[rows[i - 1], : shared[i]]
            kv = kv_cache[tables[row, positions // size], :, :, positions % size]
            expected.append(dense_attention(spec, q[start : start + count], kv, sinks, bias))
        queries = Queries(starts, counts, lengths - counts, rows)
        return cls(queries, q, kv_cache, tables, np.concatenate(expected), sinks, bias)

    def error(self, backend: PagedAttention) -> float:
        """Runs a backend, and returns its worst token's relative error, or NaN if it is broken."""
        backend = backend.form_for(self.queries, len(self.q), self.tables)
        work = backend.list_work(self.queries, len(self.q), self.tables)
        kv_cache = backend.as_kv_cache(self.kv_cache)
        out = jit(backend.attend)(self.q, kv_cache, self.tables, work, self.sinks, self.bias)
        return self.error_of(out)

    def error_of(self, out: jax.Array) -> float:
        """Returns the worst token's relative error in a result of `attend`."""
        expected = self.expected.reshape(len(self.expected), -1)
        found = np.asarray(out)[: len(expected)].astype(np.float64).reshape(expected.shape)
        return float(
            np.max(np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1))
        )
