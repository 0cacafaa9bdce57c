"""Ragged paged attention on Pallas's Mosaic GPU backend, for every card from the T4 on.

Pallas takes a second to import, so that waits until a kernel is traced.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.attention import worklist as wl
from pallas_kernels.attention.base import (
    AttentionSpec,
    Ints,
    PagedAttention,
    Projection,
    Queries,
    Written,
    expand,
)
from pallas_kernels.attention.mma.plan import SLOTS, TALLEST, Plan, Tiling
from pallas_kernels.attention.prefixes import can_share
from pallas_kernels.common import Target

__all__ = ["MmaAttention", "Tiling"]

_MIN_SHARED_SPAN = 256
_TALL = {"waves": 2, "min_span": 1024}  # Tall tiles are slow to merge, so they are split less.
_LATENT = 576, 512  # The sizes of a key and of its value in every published latent attention.
_CHECKED_TOKENS = (
    2048  # Larger buckets keep the tilings of this one, which is checked on first use.
)


@dataclasses.dataclass(frozen=True)
class MmaAttention(PagedAttention):
    """Runs attention with the tensor cores' `mma` instruction. This is the "mosaic" backend."""

    capability: int = 90
    cores: int = 132  # The card's multiprocessors.
    choice: int = 0  # An index into each bucket's `tilings`.
    tiling: Tiling | None = None  # Overrides the choice.
    interpret: bool = False  # Runs on the CPU, looking for races.
    # This marks the form for decode steps that mostly read shared prefixes. Its tiles are tall, as
    # those of larger buckets are, so that many sequences fit one.
    shares: bool = False

    def __post_init__(self) -> None:
        if reason := self.why_unsupported(self.spec, self.capability):
            raise ValueError(reason)

    @staticmethod
    def why_unsupported(spec: AttentionSpec, capability: int = 90) -> str | None:
        """Returns why this backend cannot serve `spec` on such a card, or None if it can."""
        if lack := Target(capability).why_no_products(spec.dtype):
            return f"Mosaic attention needs {lack}"
        dim = spec.head_dim
        if spec.latent_dim and (dim, spec.latent_dim) != _LATENT:
            sizes = f"{spec.latent_dim} + {dim - spec.latent_dim}"
            return f"Mosaic attention needs latents of 512 + 64, not {sizes}"
        if not spec.latent_dim and dim not in (*range(16, 257, 16), 512):
            return f"Mosaic attention needs a head size of 16, 32, ... 256, or 512, not {dim}"
        if spec.page_size % (16 if spec.head_dim % 32 else 8):
            return f"Mosaic attention needs a page size that 16 divides, not {spec.page_size}"
        # Each of 128 threads copies a multiple of 4 bytes, and the shortest blocks limit a copy.
        if spec.cache_dtype and math.gcd(spec.page_size, 32 if dim <= 128 else 16) * dim % 512:
            return f"Mosaic attention cannot copy 8-bit pages of {spec.page_size} by {dim}"
        return None

    @property
    def target(self) -> Target:
        return Target(self.capability, self.interpret)

    def tilings(self, tokens: int) -> list[Tiling]:
        """Lists a bucket's default tiling, then the others that are worth timing."""
        if self.target.is_turing:
            return self._turing_tilings(tokens)
        if self.spec.latent_dim:
            return self._latent_tilings(tokens)
        if self.spec.head_dim == 512:
            return self._widest_tilings(tokens)
        narrow = self.spec.head_dim <= 128
        block = 64 if narrow else 32
        if not self.spec.may_be_decode(tokens):
            tall = Tiling(64 if narrow else 32, block, 2, **_TALL)
            if self._fills_tallest_tiles(_CHECKED_TOKENS):
                fills = self._fills_tallest_tiles(min(tokens, _CHECKED_TOKENS))
                return [Tiling(TALLEST, 32, 3, **_TALL) if fills else tall, tall]
            short_blocks = dataclasses.replace(tall, block=block // 2, stages=3)
            if not narrow and self.capability < 89:  # There, whole blocks would spill registers.
                return [short_blocks, dataclasses.replace(short_blocks, stages=4)]
            return [tall, short_blocks]
        # Short tiles only wait for memory, so they vary in how many bytes are on their way.
        return [Tiling(16, block, 2), Tiling(16, 32, 4 if narrow else 3)]

    def _fills_tallest_tiles(self, tokens: int) -> bool:
        """Twice the rows halve the reads of shared memory, but also the number of programs."""
        spec = self.spec
        is_plain = not (spec.window or spec.soft_cap or 32 % spec.page_size)
        if spec.bias_reach:
            return False
        # Wide heads leave hardly a register free, and Blackwell's assembler needs more.
        if spec.cache_dtype or spec.head_dim > (128 if is_plain and self.capability < 100 else 64):
            return False
        # In a fixed order, a token must not be summed in another way when its tile is short.
        return not (spec.fixed_order or self.shares) and tokens * spec.heads >= TALLEST * self.cores

    def _turing_tilings(self, tokens: int) -> list[Tiling]:
        """Lists the tilings for a T4, whose registers hold the next block if they have room."""
        dim, decodes = self.spec.head_dim, self.spec.may_be_decode(tokens)
        if dim > 256:
            shapes = [(32, 16, 1)]
        elif dim > 128:
            shapes = [(16, 32, 2) if decodes and self.spec.group <= 16 else (32, 16, 2)]
        elif dim <= 64:
            shapes = [(16 if decodes else 64, block, 2) for block in (64, 32)]
        elif decodes and self.spec.group <= 16:
            shapes = [(16, 32, 2), (16, 64, 2)]
        else:
            shapes = [(32 if decodes else 64, block, 2) for block in (32, 16)]
        return [Tiling(*each, **({} if decodes else _TALL)) for each in shapes]

    def _widest_tilings(self, tokens: int) -> list[Tiling]:
        """Lists the tilings for a head size of 512, which shared memory limits."""
        decodes = self.spec.may_be_decode(tokens)
        least = Tiling(32, 16, 2) if decodes else Tiling(32, 16, 2, **_TALL)
        if self.capability not in (80, 90):  # Most other cards give a program only 99 KiB.
            return [least]
        if decodes and self.spec.group <= 16:
            return [Tiling(16, 32, 2), least]
        return [least, dataclasses.replace(least, stages=3)]

    def _latent_tilings(self, tokens: int) -> list[Tiling]:
        """Lists the tilings for latents, whose results fill the registers with 32 rows."""
        decodes = self.spec.may_be_decode(tokens)
        shapes = [(32, 16, 2), (32, 16, 3)]
        if decodes and self.spec.group <= 16:
            shapes = [(16, 32, 2), (32, 16, 3)]
        return [Tiling(*each, **({} if decodes else _TALL)) for each in shapes]

    def variants(self) -> list[PagedAttention]:
        if self.tiling or self.choice or self.spec.fixed_order or len(self.tilings(1)) == 1:
            return [self]
        return [self, dataclasses.replace(self, choice=1)]

    def plan(self, tokens: int) -> Plan:
        tiling = self.tiling or self.tilings(tokens)[self.choice]
        if self.shares:
            tall = self.tiling or self.tilings(self.spec.decode_tokens + 1)[0]
            tiling = dataclasses.replace(tall, min_span=min(tall.min_span, _MIN_SHARED_SPAN))
        shares = can_share(self.spec) and (self.shares or not self.spec.may_be_decode(tokens))
        return Plan(self.spec, tiling, tokens, self.cores, self.target, shares)

    def forms(self, tokens: int) -> list[PagedAttention]:
        return [self, *filter(None, [self._sharing_form(tokens)])]

    def form_for(self, queries: Queries, tokens: int, tables: Ints | None = None) -> PagedAttention:
        if form := self._sharing_form(tokens):
            shared = form.plan(tokens).work_list.shared_prefixes(queries, tables)
            if shared and shared.saves_half_of(queries):
                return form
        return self

    @functools.cache  # noqa: B019 - backends are few and small
    def _sharing_form(self, tokens: int) -> "MmaAttention | None":
        spec = self.spec
        if self.shares or not (
            can_share(spec) and spec.may_be_decode(tokens) and spec.max_seqs > 1
        ):
            return None
        if spec.latent_dim and spec.group > 16:  # One token's heads already fill a tile.
            return None
        return dataclasses.replace(self, shares=True, choice=0)

    def temporary_bytes(self, tokens: int) -> int:
        forms = filter(None, [self, self._sharing_form(tokens)])
        return max(form.plan(tokens).partial_bytes for form in forms)

    def work_size(self, tokens: int) -> int:
        return self.plan(tokens).work_size

    def list_work(self, queries: Queries, tokens: int, tables: Ints | None = None) -> Ints:
        """Lists the work items, and then where the parts of each token that has several go.

        A token's parts have neighbouring slots. `Plan` says where each of the lists starts.
        """
        plan = self.plan(tokens)
        work, listed = np.zeros(plan.work_size, np.int32), plan.work_list.fill(queries, tables)
        work[: plan.first_list] = listed[: plan.first_list]
        items = work[: plan.first_list].reshape(-1, wl.ITEM_FIELDS)
        starts, lengths = items[:, wl.START], items[:, wl.LENGTH]
        if lengths.sum() == queries.length.sum():  # Every token has one part.
            items[:, wl.IS_PART] = 0
            return work
        item, index = expand(lengths)
        owners = starts[item] + index
        parts = np.bincount(owners, minlength=tokens)
        parts[parts == 1] = 0
        # Either all of an item's tokens have several parts, or none has.
        lengths = lengths * (parts[starts] > 0)
        items[:, wl.IS_PART] = lengths > 0
        items[:, SLOTS] = np.cumsum(lengths) - lengths
        work[plan.first_list : plan.count_list] = np.cumsum(parts) - parts
        work[plan.count_list : plan.slot_list] = parts
        order = np.argsort(owners[parts[owners] > 0], kind="stable")
        work[plan.slot_list + order] = np.arange(len(order))
        return work

    def write_projection(
        self, kv_cache: jax.Array, projection: Projection, slots: jax.Array
    ) -> Written | None:
        from pallas_kernels.attention.write_kernel import write_projection

        return write_projection(self.spec, self.target, kv_cache, projection, slots)

    def attend(
        self,
        q: jax.Array,
        kv_cache: jax.Array,
        tables: jax.Array,
        work: jax.Array,
        sinks: jax.Array | None = None,
        bias: jax.Array | None = None,
    ) -> jax.Array:
        from pallas_kernels.attention.mma.kernels import attend

        zeros = jnp.zeros(len(q) * self.spec.heads, jnp.int32)
        return attend(self.plan(len(q)), Written(q, kv_cache, zeros), tables, work, sinks, bias)

    def attend_written(
        self, written: Written, tables: jax.Array, work: jax.Array, sinks: jax.Array | None = None
    ) -> jax.Array:
        from pallas_kernels.attention.mma.kernels import attend

        return attend(self.plan(len(written.q)), written, tables, work, sinks)
