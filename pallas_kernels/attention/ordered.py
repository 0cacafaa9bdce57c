"""XLA attention whose rounding for a token does not depend on the rest of its step."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.attention.base import MASKED, AttentionSpec, Ints, Queries
from pallas_kernels.attention.xla import FIELDS, Sweep, XlaAttention, with_items
from pallas_kernels.common import Softmax


@dataclasses.dataclass(frozen=True)
class OrderedAttention(XlaAttention):
    """Attends in a fixed order: a lane keeps its tile, and takes its spans one after another.

    It serves specs with `fixed_order`. Spans start at fixed positions, and a span that a token
    cannot see changes no bit of that token's result.
    """

    def _sweeps(self, tokens: int) -> list[Sweep]:
        tile, span, lanes = (4, 256, 32) if self.on_gpu else (4, 64, 4)
        seqs = self.spec.most_runs(tokens)
        tiles = seqs + (tokens - seqs) // tile
        return [Sweep(tiles + -tiles % lanes, tile, span + -span % self.spec.page_size, lanes)]

    def list_work(self, queries: Queries, tokens: int, tables: Ints | None = None) -> Ints:
        [sweep] = self._sweeps(tokens)
        tiles, low, high = queries.with_context(sweep.tile, self.spec)
        low = low // sweep.span * sweep.span
        listed = np.array([*tiles, low, high, tiles.start])
        return with_items(listed[:, np.argsort(low - high)], sweep).reshape(-1)  # Longest first.

    def attend(
        self,
        q: jax.Array,
        kv_cache: jax.Array,
        tables: jax.Array,
        work: jax.Array,
        sinks: jax.Array | None = None,
        bias: jax.Array | None = None,
    ) -> jax.Array:
        [sweep], spec = self._sweeps(len(q)), self.spec
        groups, offsets = work.reshape(FIELDS, -1, sweep.lanes), jnp.arange(sweep.tile)

        def attend_group(number: jax.Array, out: jax.Array) -> jax.Array:
            start, length, position, row, low, high, _, first_item, end_item = groups[:, number]

            def add_span(span: jax.Array, state: Softmax) -> Softmax:
                acc, peak, total = state
                wanted = (low + span * sweep.span)[:, None] + jnp.arange(sweep.span)
                scores, v = self._scores(
                    sweep.tile, q, kv_cache, tables, bias, start, position, row, wanted, high
                )
                new_peak = jnp.maximum(peak, scores.max(axis=-1))
                weights, decay = jnp.exp(scores - new_peak[..., None]), jnp.exp(peak - new_peak)
                acc = acc * decay[..., None] + self._weighted(weights, v)
                return acc, new_peak, total * decay + weights.sum(axis=-1)

            rows = sweep.lanes, spec.kv_heads, sweep.tile * spec.group
            acc = jnp.zeros((*rows, spec.value_dim), jnp.float32)
            empty = acc, acc[..., 0] + MASKED, acc[..., 0]
            acc, peak, total = lax.fori_loop(0, (end_item - first_item)[0], add_span, empty)
            if sinks is not None:
                total += jnp.exp(jnp.tile(sinks, (1, sweep.tile)) - peak)
            by_token = (acc / total[..., None]).reshape(*rows[:2], sweep.tile, *out.shape[2:])
            places = jnp.where(offsets < length[:, None], start[:, None] + offsets, len(q))
            return out.at[places].set(by_token.swapaxes(1, 2), mode="drop")

        used = (groups[1, :, 0] > 0).sum()
        zeros = jnp.zeros((*q.shape[:3], spec.value_dim), jnp.float32)
        out: jax.Array = lax.fori_loop(0, used, attend_group, zeros)
        return out.astype(q.dtype)


def xla_attention(spec: AttentionSpec, on_gpu: bool) -> XlaAttention:
    """Returns the XLA backend that suits the spec and the device."""
    return (OrderedAttention if spec.fixed_order else XlaAttention)(spec, on_gpu)
