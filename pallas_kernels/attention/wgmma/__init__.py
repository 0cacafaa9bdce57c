"""Ragged paged attention with Hopper's wgmma (sm_90), on Pallas's Mosaic GPU backend."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import mosaic
from pallas_kernels.attention import worklist as wl
from pallas_kernels.attention.base import (
    AttentionSpec,
    Ints,
    PagedAttention,
    Projection,
    Queries,
    Written,
)
from pallas_kernels.attention.wgmma.kernels import attend_kernel, merge_kernel
from pallas_kernels.attention.wgmma.plan import ROWS, SHARED_BYTES, Plan, Tiling
from pallas_kernels.attention.write_kernel import write_projection
from pallas_kernels.common import Target

__all__ = ["SHARED_BYTES", "Tiling", "WgmmaAttention"]


@dataclasses.dataclass(frozen=True)
class WgmmaAttention(PagedAttention):
    """Runs attention with Hopper's warpgroup products and TMA copies: the "wgmma" backend."""

    cores: int = 132  # The card's multiprocessors.
    tiling: Tiling | None = None  # Overrides the choice by bucket.
    interpret: bool = False  # Runs on the CPU, looking for races.

    def __post_init__(self) -> None:
        if reason := self.why_unsupported(self.spec):
            raise ValueError(reason)
        if self.tiling and self.tiling.shared_bytes(self.spec.head_dim) > SHARED_BYTES:
            raise ValueError(f"{self.tiling} overflows shared memory")

    @staticmethod
    def why_unsupported(spec: AttentionSpec) -> str | None:
        """Returns why this backend cannot serve `spec`, or None if it can."""
        if jax.__version_info__ < (0, 11, 2):
            return f"wgmma attention needs JAX 0.11.2 or newer, not {jax.__version__}"
        if spec.dtype not in ("bfloat16", "float16"):
            return f"wgmma attention needs bfloat16 or float16, not {spec.dtype}"
        if spec.latent_dim:
            return "wgmma attention needs keys and values of their own, not latents"
        if spec.cache_dtype:
            return f"wgmma attention needs a 16-bit KV cache, not {spec.cache_dtype}"
        if spec.head_dim % 16 or not 64 <= spec.head_dim <= 256:
            return f"wgmma attention needs a head size of 64, 80, ... 256, not {spec.head_dim}"
        if spec.page_size % 8:
            return f"wgmma attention needs a page size that 8 divides, not {spec.page_size}"
        if spec.fixed_order:
            return "wgmma attention does not keep a fixed order"
        if not spec.causal:
            return "wgmma attention needs a causal model"
        if spec.scale <= 0:
            return f"wgmma attention needs a positive scale, not {spec.scale}"
        return None

    def tiling_for(self, tokens: int) -> Tiling:
        """Picks short tiles for a bucket that a decode step can fill, and tall tiles otherwise."""
        if self.tiling:
            return self.tiling
        narrow = self.spec.head_dim <= 128
        tiling = Tiling(consumers=1, block=128 if narrow else 64, stages=2)
        if not self.spec.may_be_decode(tokens):
            # Tall tiles are slow to merge, so they are split less eagerly.
            return dataclasses.replace(tiling, consumers=2 if narrow else 1, waves=2, min_span=1024)
        return dataclasses.replace(tiling, stages=4 if self.spec.head_dim <= 80 else 2)

    def _plan(self, tokens: int) -> Plan:
        return Plan(self.spec, self.tiling_for(tokens), tokens, self.cores, not self.interpret)

    def work_size(self, tokens: int) -> int:
        return self._plan(tokens).work_list.size + 1

    def list_work(self, queries: Queries, tokens: int, tables: Ints | None = None) -> Ints:
        """Returns the work list, followed by the number of its items that are not padding."""
        layout = self._plan(tokens).work_list
        work = layout.fill(queries)
        return np.append(work, np.int32(np.count_nonzero(layout.split(work)[0][:, wl.LENGTH])))

    def write_projection(
        self, kv_cache: jax.Array, projection: Projection, slots: jax.Array
    ) -> Written | None:
        target = Target(interpret=self.interpret)
        return write_projection(self.spec, target, kv_cache, projection, slots)

    def attend(
        self,
        q: jax.Array,
        kv_cache: jax.Array,
        tables: jax.Array,
        work: jax.Array,
        sinks: jax.Array | None = None,
        bias: jax.Array | None = None,
    ) -> jax.Array:
        spec, plan = self.spec, self._plan(len(q))
        layout, consumers = plan.work_list, plan.tiling.consumers
        kernel = mosaic.kernel(Target(interpret=self.interpret))
        out, partial, log_total = kernel(
            functools.partial(attend_kernel, plan),
            out_type=(
                jax.ShapeDtypeStruct(q.shape, q.dtype),
                jax.ShapeDtypeStruct((layout.max_parts * layout.tile, *q.shape[1:]), q.dtype),
                jax.ShapeDtypeStruct((layout.max_parts, plan.lanes, consumers, ROWS), jnp.float32),
            ),
            scratch_types=plan.shared_types(),
            grid=(plan.programs,),
            grid_names=("program",),
            num_threads=consumers + 1,
            thread_name="warpgroup",
            kernel_name="paged_attention",
            # TMA addresses by row and column, so only the count of rows must fit 32 bits.
        )(work, tables, q, kv_cache.reshape(-1, spec.head_dim), sinks)
        out_ref = jax.new_ref(out)
        kernel(
            functools.partial(merge_kernel, plan, out_ref=out_ref),
            out_type=(),
            grid=(layout.max_merges, spec.kv_heads, spec.group),
            grid_names=("merge", "head", "member"),
            kernel_name="merge_attention",
        )(work, partial, log_total, sinks)
        merged: jax.Array = jax.freeze(out_ref)
        return merged
