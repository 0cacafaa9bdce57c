"""One attention backend for the buckets of decode steps, and another for the larger ones."""

import dataclasses

import jax

from pallas_kernels.attention.base import Ints, PagedAttention, Projection, Queries, Written


@dataclasses.dataclass(frozen=True)
class PhasedAttention(PagedAttention):
    """Sends each step to the `decode` or the `prefill` backend, according to its bucket.

    Both must keep the KV cache in the default layout of `PagedAttention`.
    """

    decode: PagedAttention
    prefill: PagedAttention
    # Its special forms serve the decode steps that they suit. With None, those of `decode` do.
    sharing: PagedAttention | None = None

    def _for(self, tokens: int) -> PagedAttention:
        return self.decode if self.spec.may_be_decode(tokens) else self.prefill

    def forms(self, tokens: int) -> list[PagedAttention]:
        return [self, *(self.sharing or self._for(tokens)).forms(tokens)[1:]]

    def form_for(self, queries: Queries, tokens: int, tables: Ints | None = None) -> PagedAttention:
        usual = self.sharing or self._for(tokens)
        return self if (form := usual.form_for(queries, tokens, tables)) is usual else form

    def with_extra_runs(self, count: int) -> PagedAttention:
        decode, prefill = (each.with_extra_runs(count) for each in (self.decode, self.prefill))
        return PhasedAttention(decode.spec, decode, prefill)

    def temporary_bytes(self, tokens: int) -> int:
        return self._for(tokens).temporary_bytes(tokens)

    def work_size(self, tokens: int) -> int:
        return self._for(tokens).work_size(tokens)

    def list_work(self, queries: Queries, tokens: int, tables: Ints | None = None) -> Ints:
        return self._for(tokens).list_work(queries, tokens, tables)

    def write_projection(
        self, kv_cache: jax.Array, projection: Projection, slots: jax.Array
    ) -> Written | None:
        return self._for(len(slots)).write_projection(kv_cache, projection, slots)

    def attend_written(
        self, written: Written, tables: jax.Array, work: jax.Array, sinks: jax.Array | None = None
    ) -> jax.Array:
        return self._for(len(written.q)).attend_written(written, tables, work, sinks)

    def attend(
        self,
        q: jax.Array,
        kv_cache: jax.Array,
        tables: jax.Array,
        work: jax.Array,
        sinks: jax.Array | None = None,
        bias: jax.Array | None = None,
    ) -> jax.Array:
        return self._for(len(q)).attend(q, kv_cache, tables, work, sinks, bias)
