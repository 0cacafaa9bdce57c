"""What every attention backend shares: the problem's shape, the pool and the interface.

A step's queries are one flat vector of tokens, sequence after sequence. Their keys and
values are written to the pool first, so a query attends to the pool alone. Position `p` of
the sequence in table row `r` lives at `pool[tables[r, p // page_size], :, :, p % page_size]`.
"""

import abc
import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import NDArray

Ints = NDArray[np.int32]

# Stands for minus infinity in a running maximum, where a real one would give inf - inf.
MASKED = -1e30


@dataclasses.dataclass(frozen=True)
class AttentionSpec:
    """Everything about the problem that is fixed at compile time."""

    kv_heads: int
    group: int  # Query heads for each key-value head.
    head_dim: int
    page_size: int
    max_seqs: int
    dtype: str
    scale: float
    window: int | None = None  # A query sees this many positions, its own included.
    soft_cap: float | None = None
    causal: bool = True  # Otherwise a run is a whole sequence, and each token sees all of it.
    fixed_order: bool = False  # A token's rounding does not depend on the rest of its step.
    decode_bucket: int = 0  # What `max_seqs` single tokens are padded to, if that is more.

    @property
    def precision(self) -> lax.Precision | None:
        """A card rounds float32 products to TF32 unless asked not to."""
        return lax.Precision.HIGHEST if self.dtype == "float32" else None

    @property
    def page_bytes(self) -> int:
        return 2 * self.kv_heads * self.page_size * self.head_dim * jnp.dtype(self.dtype).itemsize

    @property
    def decode_tokens(self) -> int:
        """The largest bucket that a step of single tokens can have."""
        return max(self.max_seqs, self.decode_bucket)

    def may_be_decode(self, tokens: int) -> bool:
        """Returns whether a bucket serves steps of single tokens. Those get short tiles."""
        return tokens <= self.decode_tokens


class Queries(NamedTuple):
    """Runs of consecutive query tokens, on the host. Each field is [runs]."""

    start: Ints  # Index of the run's first token in the flat vector.
    length: Ints  # At least 1.
    position: Ints  # Of its first token, within its sequence.
    row: Ints  # Of the block table.

    def tiled(self, size: int) -> "Queries":
        """Cuts the runs into tiles of at most `size` tokens."""
        if self.length.max(initial=0) <= size:
            return self
        run, index = expand(-(-self.length // size))
        offset = index * size
        length = np.minimum(self.length[run] - offset, size)
        return Queries(self.start[run] + offset, length, self.position[run] + offset, self.row[run])

    def with_context(self, size: int, spec: AttentionSpec) -> tuple["Queries", Ints, Ints]:
        """Returns the tiles, and the positions [low, high) that any token of each can see."""
        tiles = self.tiled(size)
        high = tiles.position + tiles.length
        if not spec.causal:
            # Placed past the end of its sequence, a tile has nothing ahead of it to mask.
            high = np.repeat(self.position + self.length, -(-self.length // size))
            tiles = tiles._replace(position=high)
        if spec.window:
            return tiles, np.maximum(tiles.position + 1 - spec.window, 0), high
        return tiles, np.zeros_like(high), high


def expand(counts: Ints) -> tuple[Ints, Ints]:
    """Lists (owner, index within owner) for owners with `counts` members each."""
    owner = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    first = np.cumsum(counts, dtype=np.int32) - counts
    return owner, np.arange(len(owner), dtype=np.int32) - first[owner]


@dataclasses.dataclass(frozen=True)
class PagedAttention(abc.ABC):
    """A backend. It is hashable, so that it can be a static argument of `jax.jit`."""

    spec: AttentionSpec

    def kv_cache_type(self, pages: int) -> jax.ShapeDtypeStruct:
        """One layer's pool: [pages, 2, kv_heads, page_size, head_dim], keys before values."""
        spec = self.spec
        shape = (pages, 2, spec.kv_heads, spec.page_size, spec.head_dim)
        return jax.ShapeDtypeStruct(shape, spec.dtype)

    def as_kv_cache(self, pages: NDArray[Any]) -> NDArray[Any]:
        """Rearranges pages that are laid out as above, if this backend stores them otherwise."""
        return pages

    def write(self, kv_cache: jax.Array, kv: jax.Array, slots: jax.Array) -> jax.Array:
        """Stores kv [tokens, 2, kv_heads, head_dim] at slots [tokens].

        A slot is page * page_size + offset. Tokens with a negative slot are dropped.
        """
        _, _, heads, page_size, dim = kv_cache.shape
        # Scattering whole rows of a 2-D view keeps XLA from transposing the pool.
        flat = kv_cache.reshape(-1, dim)
        plane = (slots // page_size)[:, None] * 2 * heads + jnp.arange(2 * heads)
        rows = plane * page_size + (slots % page_size)[:, None]
        rows = jnp.where(slots[:, None] < 0, len(flat), rows).reshape(-1)
        new = kv.astype(kv_cache.dtype)
        return flat.at[rows].set(new.reshape(-1, dim), mode="drop").reshape(kv_cache.shape)

    def update(
        self, kv_cache: jax.Array, k: jax.Array, v: jax.Array, slots: jax.Array
    ) -> jax.Array:
        """Writes a step's k and v [tokens, kv_heads, head_dim], which need not be finite.

        Zero times a value that is not finite would reach the tokens before it, whose pages other
        requests may share. As NaN in the key, it reaches exactly the tokens that attend to it.
        """
        sound = jnp.isfinite(k) & jnp.isfinite(v)
        kv = jnp.stack([jnp.where(sound, k, jnp.nan), jnp.where(sound, v, 0)], axis=1)
        return self.write(kv_cache, kv, slots)

    def variants(self) -> list["PagedAttention"]:
        """Itself, then the other tilings that are worth timing on a card."""
        return [self]

    def forms(self, tokens: int, context: int) -> list["PagedAttention"]:
        """Lists itself, then any forms that suit only some of a bucket's steps, smallest first.

        No sequence is longer than `context`. They share its pool, and each needs its own program.
        """
        return [self]

    def form_for(self, queries: Queries, tokens: int) -> "PagedAttention":
        """Picks the one of `forms` that runs a step."""
        return self

    def temporary_bytes(self, tokens: int) -> int:
        """Bounds what `attend` holds, beside a few arrays shaped like q and 128 MiB."""
        return 0

    @abc.abstractmethod
    def work_size(self, tokens: int) -> int:
        """The length of the work list for a step padded to `tokens`."""

    @abc.abstractmethod
    def list_work(self, queries: Queries, tokens: int, tables: Ints | None = None) -> Ints:
        """Describes a step to `attend`, on the host: [work_size(tokens)].

        With the host's copy of the tables, a backend may read shared pages once for all.
        """

    @abc.abstractmethod
    def attend(
        self, q: jax.Array, kv_cache: jax.Array, tables: jax.Array, work: jax.Array
    ) -> jax.Array:
        """Attends q [tokens, kv_heads, group, head_dim] through tables [rows, pages a row].

        The result is shaped like q. Its rows for padding tokens are undefined. Slots outside
        the listed contexts may hold anything, NaN included.
        """
