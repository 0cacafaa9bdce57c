"""The tilings of the wgmma kernels, and the static sizes that follow from one."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention import worklist as wl
from pallas_kernels.attention.base import AttentionSpec
from pallas_kernels.common import Ref, div_rem

ROWS = 64  # The rows of one wgmma instruction.
SHARED_BYTES = 226 * 1024  # What a program may have, less 1 KiB for its barriers.


@dataclasses.dataclass(frozen=True)
class Tiling:
    """Holds the tunable sizes of the wgmma kernel."""

    consumers: int  # Warpgroups of 64 rows: 1, or 2 that take turns on the tensor cores.
    block: int  # Positions read at a time: 64, 128, 192 or 256; 2 consumers spill past 128.
    stages: int  # Blocks of keys and values in shared memory, at least 2.
    waves: int = 4  # Jobs for each multiprocessor before contexts stop being split.
    min_span: int = 256  # The fewest positions worth a part of their own.
    persistent: bool = True  # Else each job is a program, and the card deals them out.

    def __post_init__(self) -> None:
        if self.consumers not in (1, 2) or self.block not in (64, 128, 192, 256):
            raise ValueError(f"{self} needs 1 or 2 consumers and a block of 64, 128, 192 or 256")
        if not 2 <= self.stages <= 16:
            raise ValueError(f"{self} needs 2 to 16 stages")

    def shared_bytes(self, head_dim: int) -> int:
        rows = self.consumers * ROWS
        return 2 * ((2 * self.stages * self.block + rows) * head_dim + 2 * rows * padded(head_dim))


class Shared(NamedTuple):
    """Holds a program's buffers and barriers in shared memory."""

    kv: Ref  # [2 * stages, block, head_dim], swizzled; the keys' stages come first.
    q: Ref  # [consumers, ROWS, head_dim], swizzled.
    # TMA can fill a swizzled buffer only from aligned groups of 8 evenly spaced rows, which
    # a tile's rows are not. They pass through these plain ones: [consumers, ROWS, padded].
    inbox: Ref
    outbox: Ref
    kv_full: Ref  # [2 * stages] barriers.
    kv_free: Ref
    inbox_full: Ref  # [consumers] barriers.
    inbox_free: Ref
    turn: Ref  # The barrier at which two consumers swap turns.


@dataclasses.dataclass(frozen=True)
class Plan:
    """Derives the static sizes of one token bucket's kernels."""

    spec: AttentionSpec
    tiling: Tiling
    tokens: int
    cores: int
    whole_tiles: bool  # Else tokens are copied singly: the interpreter cannot reshape a ref.

    @property
    def members(self) -> int:
        """Counts a job's query heads: the whole group, or as large a divisor of it as fits."""
        return max(n for n in range(1, ROWS + 1) if self.spec.group % n == 0)

    @property
    def lanes(self) -> int:
        """Counts a work item's jobs: one for each key-value head, unless a group is divided."""
        return self.spec.kv_heads * self.spec.group // self.members

    @property
    def share(self) -> int:
        """Counts the tokens that one consumer takes of a tile."""
        return min(ROWS // self.members, self.tokens)

    @property
    def chunk(self) -> int:
        """Counts the positions of one copy, which never straddles pages or groups of 64 rows."""
        return math.gcd(self.spec.page_size, ROWS)

    @property
    def strip(self) -> int:
        """Counts the columns of the widest swizzle pattern that tiles a head."""
        return math.gcd(self.spec.head_dim, 64)

    @property
    def work_list(self) -> wl.WorkList:
        tiling = self.tiling
        tile, programs = self.share * tiling.consumers, tiling.waves * self.cores
        return wl.WorkList(self.spec, self.tokens, tile, tiling.block, programs, tiling.min_span)

    @property
    def programs(self) -> int:
        jobs = self.work_list.max_items * self.lanes
        return min(jobs, self.cores) if self.tiling.persistent else jobs

    def shared_types(self) -> Shared:
        dim, dtype = self.spec.head_dim, jnp.dtype(self.spec.dtype)
        consumers, block, slots = self.tiling.consumers, self.tiling.block, 2 * self.tiling.stages
        swizzled = (plgpu.TilingTransform((8, self.strip)), plgpu.SwizzleTransform(2 * self.strip))
        copies = 1 if self.whole_tiles else self.share
        return Shared(
            kv=plgpu.SMEM((slots, block, dim), dtype, transforms=swizzled),
            q=plgpu.SMEM((consumers, ROWS, dim), dtype, transforms=swizzled),
            inbox=plgpu.SMEM((consumers, ROWS, padded(dim)), dtype),
            outbox=plgpu.SMEM((consumers, ROWS, padded(dim)), dtype),
            kv_full=plgpu.Barrier(num_arrivals=block // self.chunk, num_barriers=slots),
            kv_free=plgpu.Barrier(num_arrivals=consumers, num_barriers=slots),
            inbox_full=plgpu.Barrier(num_arrivals=copies, num_barriers=consumers),
            inbox_free=plgpu.Barrier(num_barriers=consumers),
            turn=plgpu.Barrier(num_arrivals=consumers),
        )

    def by_token(self, box: Ref) -> Ref:
        """Views [ROWS, padded] as [share, members, padded]."""
        return box.at[: self.share * self.members].reshape(self.share, self.members, box.shape[1])

    def one_token(self, box: Ref, token: jax.Array) -> Ref:
        """Picks [members, padded] out of [ROWS, padded]."""
        return box.at[pl.ds(token * self.members, self.members)]

    def slot(self, which: int | jax.Array, block: jax.Array) -> jax.Array:
        """Returns where in `Shared.kv` the keys or values of a program's `block`-th block go."""
        return which * self.tiling.stages + div_rem(block, self.tiling.stages)[1]


def padded(head_dim: int) -> int:
    """Rounds a head up to a multiple of 128 bytes, where TMA copies must start in shared memory."""
    return -(-head_dim // 64) * 64
