"""XLA attention for a card's steps of single tokens and drafts, with no loop.

A card reports each test of a loop to the host, which also keeps the step out of a CUDA graph.
Here a bucket has a fixed number of lanes, each of which attends one token to one span of its
context. The host picks the shortest span with which the lanes cover the step, from a few
sizes, and each size is a program.

The products are written as sums, into which XLA fuses the gather. For a matrix product it would
first write out every key and value.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.attention.base import MASKED, Ints, PagedAttention, Queries, expand
from pallas_kernels.attention.prefixes import shared_prefixes
from pallas_kernels.attention.xla import FEW_TOKENS, XlaAttention

_LANES_A_TOKEN = 4
_SPANS = (64, 192, 576, 1728)
_MOST_SCORES = 2**25  # A step that would have more goes through the loop.
_LONGEST_RUN = 16  # Each token of a run reads its context for itself.
_WORTH_A_LOOP = 2**26  # A T4 takes a quarter of a millisecond to read so many bytes.
_FIELDS = 5  # A lane's token, its row, its first position, and the positions [low, high) it sees.


@dataclasses.dataclass(frozen=True)
class CardXlaAttention(XlaAttention):
    """Hands short runs to `DecodeAttention`. Prompts and large shared prefixes get the loop."""

    on_gpu: bool = True

    def forms(self, tokens: int, context: int) -> list[PagedAttention]:
        longest = min(context, (self.spec.window or context) + self.spec.page_size)
        decoders = self._decoders(tokens)
        too_short = sum(_LANES_A_TOKEN * each.span < longest for each in decoders)
        return [self, *decoders[: too_short + 1]]

    def form_for(self, queries: Queries, tokens: int, tables: Ints | None = None) -> PagedAttention:
        spec = self.spec
        if not 0 < queries.length.max(initial=0) <= _LONGEST_RUN:
            return self
        if (shared := shared_prefixes(spec, queries, tables)) and shared.saves_half_of(queries):
            saved = shared.saved_positions * spec.page_bytes // spec.page_size
            if saved >= _WORTH_A_LOOP and shared.groups.length.max() >= FEW_TOKENS:
                return self
        _, low, high = queries.with_context(1, self.spec)
        extent = high - low + low % self.spec.page_size
        lanes = _LANES_A_TOKEN * tokens
        return next(
            (d for d in self._decoders(tokens) if (-(-extent // d.span)).sum() <= lanes), self
        )

    def temporary_bytes(self, tokens: int) -> int:
        spec = self.spec
        rows = _LANES_A_TOKEN * min(tokens, spec.decode_tokens) * spec.kv_heads * spec.group
        decoding = 4 * (3 * min(rows * _SPANS[-1], _MOST_SCORES) + 4 * rows * spec.head_dim)
        return max(super().temporary_bytes(tokens), decoding)

    def _decoders(self, tokens: int) -> list["DecodeAttention"]:
        spec = self.spec
        rows = _LANES_A_TOKEN * tokens * spec.kv_heads * spec.group
        spans = dict.fromkeys(span + -span % spec.page_size for span in _SPANS)
        fitting = (n for n in spans if rows * n <= _MOST_SCORES and spec.may_be_decode(tokens))
        return [DecodeAttention(spec, on_gpu=True, span=span) for span in fitting]


@dataclasses.dataclass(frozen=True)
class DecodeAttention(XlaAttention):
    """Attends a decode step without a loop: each lane takes one span of one token's context."""

    span: int = 64  # Positions per lane, in whole pages.

    def work_size(self, tokens: int) -> int:
        return _FIELDS * _LANES_A_TOKEN * tokens

    def list_work(self, queries: Queries, tokens: int, tables: Ints | None = None) -> Ints:
        """Lists each lane's fields. An unused lane sees nothing, so it adds nothing to token 0."""
        each, low, high = queries.with_context(1, self.spec)
        first = low - low % self.spec.page_size
        run, index = expand(-(-(high - first) // self.span))
        work = np.zeros((_FIELDS, _LANES_A_TOKEN * tokens), np.int32)
        work[:, : len(run)] = np.array([each.start, each.row, first, low, high])[:, run]
        work[2, : len(run)] += index * self.span
        return work.reshape(-1)

    def attend(
        self,
        q: jax.Array,
        kv_cache: jax.Array,
        tables: jax.Array,
        work: jax.Array,
        sinks: jax.Array | None = None,
    ) -> jax.Array:
        spec, (token, row, first, low, high) = self.spec, work.reshape(_FIELDS, -1)
        lanes, size, dim = len(token), spec.page_size, spec.head_dim
        positions = first[:, None] + jnp.arange(self.span)
        seen = (positions >= low[:, None]) & (positions < high[:, None])
        seen = seen.reshape(lanes, 1, 1, -1, size)
        pages = tables.at[row[:, None], positions[:, ::size] // size].get(mode="clip")

        def read(which: int, *shape: int) -> jax.Array:
            """Returns keys or values, as [lanes, kv_heads, 1, pages, *shape]."""
            planes = (pages[:, None] * 2 + which) * spec.kv_heads + jnp.arange(spec.kv_heads)[
                :, None
            ]
            bits = kv_cache.reshape(-1, *shape).at[planes].get(mode="promise_in_bounds")
            # XLA fuses its own conversion. It would write out the result of `float8.widen`.
            stored = lax.bitcast_convert_type(bits, spec.cache_dtype or spec.dtype)
            return stored.astype(jnp.float32)[:, :, None]

        # Every operand keeps its own order of axes, or XLA would write out a transposed copy.
        queries = (q[token].astype(jnp.float32) * spec.scale)[:, :, :, None, :, None]
        scores = (queries * read(0, dim, size)).sum(axis=4)  # [lanes, kv_heads, group, pages, size]
        if spec.soft_cap:
            scores = jnp.tanh(scores / spec.soft_cap) * spec.soft_cap
        scores = jnp.where(seen, scores, -jnp.inf)
        peak = scores.max(axis=(3, 4), initial=MASKED)
        weights = jnp.exp(scores - peak[..., None, None])
        acc = jnp.where(seen[..., None], weights[..., None] * read(1, size, dim), 0).sum(
            axis=(3, 4)
        )
        total = weights.sum(axis=(3, 4))
        return self._merged(len(q), token, acc, peak, total, sinks).astype(q.dtype)

    def _merged(
        self,
        tokens: int,
        token: jax.Array,
        acc: jax.Array,
        peak: jax.Array,
        total: jax.Array,
        sinks: jax.Array | None,
    ) -> jax.Array:
        """Merges the lanes [lanes, kv_heads, group, ...] of each token [lanes].

        A product adds them up, since a card would scatter in an order that varies between runs.
        """
        owns = (token == jnp.arange(tokens)[:, None])[..., None, None]
        highest = jnp.where(owns, peak, MASKED).max(axis=1)
        decay = jnp.exp(peak - highest[token])
        whole = jnp.where(owns, total * decay, 0).sum(axis=1)
        divisor = whole if sinks is None else whole + jnp.exp(sinks - highest)
        shares = acc * (decay / divisor[token])[..., None]
        # Zero times one request's NaN would reach all the others.
        shares = jnp.where(jnp.isfinite(shares), shares, 0).astype(self.spec.dtype)
        out = self._product("tl,lhgd->thgd", owns[..., 0, 0], shares)
        return jnp.where(jnp.isfinite(whole)[..., None], out, jnp.nan)
