"""The tilings of the `mma` kernel, and the static sizes that follow from one."""

import dataclasses
import functools
import math

from pallas_kernels.attention import worklist as wl
from pallas_kernels.attention.base import AttentionSpec
from pallas_kernels.common import Target, strip_for


@dataclasses.dataclass(frozen=True)
class Tiling:
    """Holds the tunable sizes of the `mma` kernel."""

    rows: int  # The fewest rows that a product has: 16, 32 or 64.
    block: int  # Positions read at a time: 32, 64 or 128. With more than 16 rows, also 16.
    stages: int  # Blocks of keys and values that are in use or on their way. Only a T4 takes 1.
    waves: int = 4  # Programs for each multiprocessor before contexts stop being split.
    min_span: int = 128  # The fewest positions worth a part of their own.


def _largest_divisor(number: int, most: int) -> int:
    return max(n for n in range(1, most + 1) if number % n == 0)


@dataclasses.dataclass(frozen=True)
class Plan:
    """Derives the static sizes of one token bucket's kernels."""

    spec: AttentionSpec
    tiling: Tiling
    tokens: int
    cores: int
    target: Target
    shares: bool = False  # Sequences read a shared prefix together.

    @functools.cached_property
    def members(self) -> int:
        """Counts a program's query heads: the whole group, or as large a divisor as fits."""
        return _largest_divisor(self.spec.group, 64 if self.spec.head_dim <= 128 else 32)

    @property
    def lanes(self) -> int:
        """Counts a work item's programs: one for each key-value head, unless a group is divided."""
        return self.spec.kv_heads * self.spec.group // self.members

    @property
    def rows(self) -> int:
        """Counts the rows of a matrix product, which hold a tile's tokens times `members`."""
        # With 16 rows, each of the four warps needs a multiple of 8 of the head's columns.
        least = max(self.tiling.rows, self.members, 32 if self.spec.head_dim % 32 else 16)
        return 1 << (least - 1).bit_length()

    @property
    def queries_in_registers(self) -> bool:
        """A T4's registers also hold the next block, so they have room for fewer."""
        return self.spec.head_dim <= (128 if self.target.is_turing else 256)

    @property
    def queries_in_shared_memory(self) -> bool:
        """Queries that fit neither, as the widest do not on a T4, are read again for each block."""
        dim = self.spec.head_dim
        fits = dim <= 256 or not self.target.is_turing
        return fits and not self.queries_in_registers and dim % 64 == 0

    @property
    def total_shape(self) -> tuple[int, ...]:
        """Returns the shape in which the softmax's total is carried from block to block.

        Where warps share out the columns, a sum over them takes two barriers, so it waits until the
        end. A tiling with one stage has no registers to spare for that.
        """
        waits = self.rows < 64 and self.tiling.stages > 1
        return (self.rows, self.tiling.block) if waits else (self.rows,)

    @property
    def chunk(self) -> int:
        """Counts the positions of one copy, which never straddles two pages."""
        return math.gcd(self.spec.page_size, self.tiling.block)

    @property
    def strip(self) -> int | None:
        """Counts the columns of the swizzle pattern of the keys and values in shared memory."""
        return strip_for(self.spec.head_dim, self.chunk)

    @property
    def copied_strip(self) -> int | None:
        """Returns `strip` for the buffers that copies fill. A pattern needs 32 bytes or more."""
        return self.strip if (self.strip or 0) * self.spec.value_bytes >= 32 else None

    @property
    def merged_heads(self) -> int:
        """Counts the query heads that one program of the second kernel merges."""
        return _largest_divisor(self.members, 2 if self.spec.head_dim % 64 else 8)

    @functools.cached_property
    def work_list(self) -> wl.WorkList:
        tiling, tile = self.tiling, self.rows // self.members
        programs = tiling.waves * self.cores
        return wl.WorkList(
            self.spec, self.tokens, tile, tiling.block, programs, tiling.min_span, self.shares
        )

    @property
    def token_list(self) -> int:
        """Returns where the tokens' entries start in the work list."""
        return self.work_list.max_items * wl.ITEM_FIELDS

    @property
    def part_list(self) -> int:
        """Returns where the rows of the tokens' partial results start in the work list."""
        return self.token_list + 2 * self.tokens

    @property
    def work_size(self) -> int:
        return self.part_list + self.work_list.max_items * self.work_list.tile

    @property
    def partial_bytes(self) -> int:
        """Returns the size of the partial results that pass from the first kernel to the second."""
        return self.lanes * self.work_list.max_items * self.rows * (2 * self.spec.head_dim + 4)
