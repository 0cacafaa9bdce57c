"""The tilings of the `mma` kernel, and the static sizes that follow from one."""

import dataclasses
import functools
import math

from pallas_kernels.attention import worklist as wl
from pallas_kernels.attention.base import AttentionSpec
from pallas_kernels.common import Target, strip_for

SLOTS = wl.ITEM_FIELDS - 1  # An item's spare field says where its tokens' slots are listed.
TALLEST = 128


@dataclasses.dataclass(frozen=True)
class Tiling:
    """Holds the tunable sizes of the `mma` kernel."""

    rows: int  # The fewest rows that a product has: 16, 32, 64 or 128.
    block: int  # Positions read at a time: 32, 64 or 128. With 32 or 64 rows, also 16.
    stages: int  # Blocks of keys and values that are in use or on their way. Only a T4 takes 1.
    waves: int = 4  # Programs for each multiprocessor before contexts stop being split.
    min_span: int = 128  # The fewest positions worth a part of their own.


def _largest_divisor(number: int, most: int) -> int:
    return max(n for n in range(1, most + 1) if number % n == 0)


@dataclasses.dataclass(frozen=True)
class Plan:
    """Derives the static sizes of one token bucket's kernel."""

    spec: AttentionSpec
    tiling: Tiling
    tokens: int
    cores: int
    target: Target
    shares: bool = False  # Sequences read a shared prefix together.
    is_short: bool = False  # It is the first of two `heights`.

    @functools.cached_property
    def members(self) -> int:
        """Counts a program's query heads: the whole group, or as large a divisor as fits.

        Latents allow only 32 rows, of which 20 heads would leave many idle. So a prompt takes a
        divisor that nearly fills them, such as 10 heads of 3 tokens.
        """
        group = self.spec.group
        if self.spec.latent_dim and not self.spec.may_be_decode(self.tokens):
            return max(n for n in range(1, 33) if group % n == 0 and 32 % n <= 2)
        return _largest_divisor(group, 64 if self.spec.head_dim <= 128 else 32)

    @property
    def lanes(self) -> int:
        """Counts a work item's programs: one for each key-value head, unless a group is divided."""
        return self.spec.heads // self.members

    @property
    def rows(self) -> int:
        """Counts the rows of a matrix product, which hold a tile's tokens times `members`."""
        # With 16 rows, each of the four warps needs a multiple of 8 of the head's columns.
        least = max(self.members, 32 if self.spec.head_dim % 32 else 16)
        return max(1 << (least - 1).bit_length(), 0 if self.is_short else self.tiling.rows)

    @property
    def row_warps(self) -> int:
        """Counts the warps that divide the rows. The others of the four divide the columns."""
        return min(self.rows // 16, 4)

    @property
    def tile(self) -> int:
        """Counts the tokens that fit the rows."""
        return self.rows // self.members

    @property
    def heights(self) -> list["Plan"]:
        """Lists the plans among which a program takes the first that its item's tokens fit.

        A token that decodes beside prompts would waste the tallest products, and be slowed by them.
        """
        return [dataclasses.replace(self, is_short=True), self] if self.rows == TALLEST else [self]

    @property
    def held_columns(self) -> int:
        """Counts the first columns of the queries, which stay in registers.

        A T4's registers also hold the next block, so they have room for fewer.
        """
        dim = self.spec.head_dim
        if self.rows == TALLEST:
            return min(dim, 96 if self.target.capability < 90 else 64)
        return dim if dim <= (128 if self.target.is_turing else 256) else 0

    @property
    def shared_columns(self) -> int:
        """Counts the rest of the queries' columns, if shared memory holds them.

        Queries that fit neither, as the widest do not on a T4, are read again for each block.
        Latents leave them room even there, unless a block must also be widened.
        """
        dim = self.spec.head_dim
        has_room = not self.target.is_turing or (self.spec.latent_dim and not self.spec.cache_dtype)
        fits = dim % 64 == 0 and (dim <= 256 or has_room)
        return dim - self.held_columns if fits or self.held_columns else 0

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
        widest = strip_for(self.spec.head_dim, self.chunk)
        # With `cp.async`, the tallest tiles lack the registers for the widest pattern's addresses.
        is_tight = self.tiling.rows == TALLEST and self.target.capability < 90
        return 32 if is_tight and widest == 64 else widest

    @property
    def copied_strip(self) -> int | None:
        """Returns `strip` for the buffers that copies fill. A pattern needs 32 bytes or more."""
        return self.strip if (self.strip or 0) * self.spec.value_bytes >= 32 else None

    @property
    def parts_at_once(self) -> int:
        """Counts the parts whose loads a merge has in flight together, in about 32 registers."""
        return min(max(8192 // (self.rows * self.spec.value_dim), 1), 4)

    @functools.cached_property
    def work_list(self) -> wl.WorkList:
        tiling, tile = self.tiling, dataclasses.replace(self, is_short=False).tile
        programs = tiling.waves * self.cores
        return wl.WorkList(
            self.spec, self.tokens, tile, tiling.block, programs, tiling.min_span, self.shares
        )

    @functools.cached_property
    def slots(self) -> int:
        """Bounds the parts of the tokens that have several. A shared prefix gives a token two."""
        layout = self.work_list
        sharing = min(self.tokens, layout.max_shared_tiles * layout.tile)
        return layout.max_parts * min(layout.tile, self.tokens) + 2 * sharing

    @functools.cached_property
    def first_list(self) -> int:
        """Returns where the work list has each token's first slot. The items come before that."""
        return self.work_list.max_items * wl.ITEM_FIELDS

    @property
    def count_list(self) -> int:
        """Returns where the work list has each token's count of slots."""
        return self.first_list + self.tokens

    @property
    def slot_list(self) -> int:
        """Returns where the work list has the slots of the items' tokens, item after item."""
        return self.count_list + self.tokens

    @property
    def work_size(self) -> int:
        return self.slot_list + self.slots

    @property
    def partial_bytes(self) -> int:
        """Returns the size of the slots."""
        return self.slots * self.spec.heads * (2 * self.spec.value_dim + 4)
