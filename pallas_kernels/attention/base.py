"""The interface that every attention backend implements, and the layout of the KV cache.

A step's queries are one flat vector of tokens, sequence after sequence. The host first describes
the step in a work list (`list_work`). Each layer then writes its keys and values to the KV cache
(`write_kv_cache`) before it attends (`attend`), so a query reads the KV cache alone. A backend may
also offer `write_projection` and `attend_written`, which take in the head norms and the rotation.

A page is what vLLM calls a block. In the default layout, position `p` of the sequence in row `r` of
the block tables lives at `kv_cache[tables[r, p // page_size], :, :, p % page_size]`.

With latent attention, a value is the first `latent_dim` numbers of its key. So a page holds only
keys, which `write_latents` stores.

A bucket is a token count that steps are padded to, so that they share a compiled program. An
argument named `tokens` is the bucket.
"""

import abc
import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import NDArray

from pallas_kernels.attention import float8

Ints = NDArray[np.int32]

# Stands for minus infinity in a running maximum, where a real one would give inf - inf.
MASKED = -1e30
# A run whose tokens all see each other, as a picture's may, has this added to its position. No key
# then lies ahead of it. A kernel adds the same to its window, which so begins where it would have.
TWO_WAY = 2**29


@dataclasses.dataclass(frozen=True)
class AttentionSpec:
    """Holds everything about a layer's attention that is fixed at compile time."""

    kv_heads: int
    group: int  # Query heads for each key-value head.
    head_dim: int
    page_size: int
    max_seqs: int
    dtype: str
    scale: float
    # A query sees this many positions, its own included. Unless `causal`, it sees as far ahead.
    window: int | None = None
    soft_cap: float | None = None
    causal: bool = True  # Otherwise a run ends its sequence, and a token also sees later ones.
    fixed_order: bool = False  # A token's rounding does not depend on the rest of its step.
    decode_bucket: int = 0  # The bucket of a decode step of `max_seqs` tokens, if that is larger.
    sinks: bool = False  # Each query head has a learnt logit in its softmax's denominator.
    cache_dtype: str | None = None  # The 8-bit type of the KV cache. With None, it has `dtype`.
    two_way: bool = False  # The tokens of a picture see each other in this layer.
    extra_runs: int = 0  # A step with such pictures is cut into so many more runs at most.
    # Each head adds a learnt bias to a score, by the key's distance from the query up to this one.
    bias_reach: int = 0
    latent_dim: int | None = None  # A value is so many of its key's first numbers, but not all.

    @property
    def heads(self) -> int:
        return self.kv_heads * self.group

    @property
    def value_dim(self) -> int:
        """Returns the size of a value, and so of each head's result."""
        return self.latent_dim or self.head_dim

    @property
    def planes(self) -> int:
        """Counts what a page holds for each head and position: a key, and any value of its own."""
        return 1 if self.latent_dim else 2

    @property
    def precision(self) -> lax.Precision | None:
        """Returns the matmul precision. A card rounds float32 to TF32 unless asked not to."""
        return lax.Precision.HIGHEST if self.dtype == "float32" else None

    @property
    def value_bytes(self) -> int:
        """Returns the size of one number in the KV cache."""
        return jnp.dtype(self.cache_dtype or self.dtype).itemsize

    @property
    def page_bytes(self) -> int:
        """Returns the size of one page's keys and values in one layer."""
        return self.planes * self.kv_heads * self.page_size * self.head_dim * self.value_bytes

    @property
    def decode_tokens(self) -> int:
        """Returns the largest bucket that a decode step, with one token a sequence, can have."""
        return max(self.max_seqs, self.decode_bucket)

    def most_runs(self, tokens: int) -> int:
        return min(tokens, self.max_seqs + self.extra_runs)

    @property
    def lead(self) -> int:
        """Returns how far ahead a token sees. A tile's position has this added to it."""
        return 0 if self.causal else self.window - 1 if self.window else TWO_WAY

    def window_at(self, position: Any) -> Any:
        """Returns how far back the window reaches from a tile's position, which may be marked."""
        if self.window and not self.causal:
            return self.window + self.lead
        is_marked = self.window and self.extra_runs
        return self.window + (position & TWO_WAY) if is_marked else self.window

    def may_be_decode(self, tokens: int) -> bool:
        """Returns whether a bucket serves decode steps. Such buckets get short query tiles."""
        return tokens <= self.decode_tokens

    def stored(self, x: jax.Array) -> jax.Array:
        """Rounds keys or values for the KV cache. Those of 8 bits come back as uint8."""
        return float8.narrow(x, self.cache_dtype) if self.cache_dtype else x.astype(self.dtype)


class HeadNorms(NamedTuple):
    """Describes the RMS norms of each head of Q and of K."""

    q_weight: jax.Array  # float32 [head_dim]
    k_weight: jax.Array
    eps: float
    offset: float = 0.0  # A gain is the weight plus this.


class Projection(NamedTuple):
    """Holds a layer's Q, K and V as their product leaves them, and what is still to be done."""

    heads: jax.Array  # [tokens, heads + 2 * kv_heads, head_dim]
    # The float32 cosines and sines [2, tokens, pairs] rotate the first 2 * pairs dimensions of Q
    # and K, after any norms. Each dimension is paired with the one that is `pairs` away.
    turns: jax.Array
    norms: HeadNorms | None = None
    # An 8-bit KV cache holds K and V divided by these [2]. Q is multiplied by the first.
    scales: jax.Array | None = None


class Written(NamedTuple):
    """Holds what `write_projection` leaves for `attend_written`."""

    q: jax.Array  # [tokens, kv_heads, group, head_dim]
    kv_cache: jax.Array
    zeros: jax.Array  # int32 [tokens * heads], in which a kernel may count. They save it a launch.


class Queries(NamedTuple):
    """Describes a step's runs of consecutive query tokens, on the host. Each field is [runs].

    A run is one sequence's tokens in the step. A tile is a piece of a run that a kernel attends at
    once, and is described in the same way.
    """

    start: Ints  # Index of the run's first token in the flat vector.
    length: Ints  # Number of tokens, at least 1.
    position: Ints  # Position of the first token within its sequence.
    row: Ints  # The sequence's row in the block tables.

    def tiled(self, size: int) -> "Queries":
        """Cuts the runs into tiles of at most `size` tokens."""
        if self.length.max(initial=0) <= size:
            return self
        run, index = expand(-(-self.length // size))
        offset = index * size
        length = np.minimum(self.length[run] - offset, size)
        return Queries(self.start[run] + offset, length, self.position[run] + offset, self.row[run])

    def with_two_way(self, blocks: Ints) -> "Queries":
        """Makes runs of their own from blocks [n, 2] of the step's tokens, each [start, stop)."""
        end = self.start[-1] + self.length[-1]
        start = np.setdiff1d(np.union1d(self.start, blocks), end)
        run = np.searchsorted(self.start, start, side="right") - 1
        position = self.position[run] + start - self.start[run]
        position[np.isin(start, blocks[:, 0])] += TWO_WAY
        return Queries(start, np.diff(start, append=end), position, self.row[run])

    def with_context(self, size: int, spec: AttentionSpec) -> tuple["Queries", Ints, Ints]:
        """Returns the tiles, and the positions [low, high) that any token of each can see."""
        tiles = self.tiled(size)
        first, high = tiles.position, tiles.position + tiles.length
        if spec.extra_runs or not spec.causal:
            ends = np.repeat(self.position + self.length, -(-self.length // size))
            if spec.causal:
                first, high = first % TWO_WAY, np.where(first < TWO_WAY, high, ends - TWO_WAY)
            else:  # A kernel masks what lies ahead of a position, so the tile is moved forward.
                high = np.minimum(high + spec.lead, ends)
                tiles = tiles._replace(position=first + spec.lead)
        if spec.window:
            return tiles, np.maximum(first + 1 - spec.window, 0), high
        return tiles, np.zeros_like(high), high


def expand(counts: Ints) -> tuple[Ints, Ints]:
    """Returns (owner, index within owner) of each member, for owners with `counts` members.

    For example, [2, 1] gives [0, 0, 1] and [0, 1, 0].
    """
    owner = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    first = np.cumsum(counts, dtype=np.int32) - counts
    return owner, np.arange(len(owner), dtype=np.int32) - first[owner]


def marked(k: jax.Array, v: jax.Array) -> list[jax.Array]:
    """Makes an element NaN in the key and zero in the value, unless it is finite in both."""
    sound = float8.is_finite(k) & float8.is_finite(v)
    return [jnp.where(sound, k, jnp.nan), jnp.where(sound, v, 0)]


def bias_rows(bias: jax.Array, width: int) -> jax.Array:
    """Lists each head's biases for `width` neighbouring keys, at every distance that can differ.

    It maps bias [..., 2 * reach + 1] to [..., 2 * reach + width + 1, width]. `bias_row` picks one.
    """
    count = bias.shape[-1]
    columns = jnp.arange(-width, count)[:, None] + jnp.arange(width)
    return bias.at[..., columns.clip(0, count - 1)].get(mode="promise_in_bounds")


def bias_row(spec: AttentionSpec, distance: jax.Array, width: int) -> jax.Array:
    """Returns the row of `bias_rows`, given the first key's position less a tile's token's."""
    row = distance + (spec.lead + spec.bias_reach + width)
    return jnp.minimum(jnp.maximum(row, 0), 2 * spec.bias_reach + width)


def sink_weight(sink: jax.Array, peak: jax.Array) -> jax.Array:
    """Returns what a sink adds to the total of a softmax whose `peak` is in the units of exp2.

    It may overflow. Dividing by the infinite total then gives zero, which is the right result.
    """
    return jnp.exp2(sink * (1 / math.log(2)) - peak)


@dataclasses.dataclass(frozen=True)
class PagedAttention(abc.ABC):
    """The base class of attention backends, which lay out, write and read the KV cache.

    A backend holds no arrays and is hashable, so that it can be a static argument of `jax.jit`.
    """

    spec: AttentionSpec

    def kv_cache_type(self, pages: int) -> jax.ShapeDtypeStruct:
        """Returns the shape and dtype of one layer's KV cache.

        The default layout is [pages, planes, kv_heads, page_size, head_dim], keys before values. An
        8-bit cache holds its floats' bits as uint8.
        """
        spec = self.spec
        shape = (pages, spec.planes, spec.kv_heads, spec.page_size, spec.head_dim)
        return jax.ShapeDtypeStruct(shape, "uint8" if spec.cache_dtype else spec.dtype)

    def as_kv_cache(self, pages: NDArray[Any]) -> NDArray[Any]:
        """Converts host pages from the default layout to the one that this backend stores."""
        return pages.view(np.uint8) if self.spec.cache_dtype else pages

    def scatter(self, kv_cache: jax.Array, kv: jax.Array, slots: jax.Array) -> jax.Array:
        """Returns the KV cache with kv [tokens, planes, kv_heads, head_dim] at slots [tokens].

        A slot is page * page_size + offset. Tokens with a negative slot are dropped.
        """
        _, planes, heads, page_size, dim = kv_cache.shape
        # Scattering whole rows of a 2-D view keeps XLA from transposing the KV cache.
        flat = kv_cache.reshape(-1, dim)
        plane = (slots // page_size)[:, None] * planes * heads + jnp.arange(planes * heads)
        rows = plane * page_size + (slots % page_size)[:, None]
        rows = jnp.where(slots[:, None] < 0, len(flat), rows).reshape(-1)
        new = self.spec.stored(kv)
        return flat.at[rows].set(new.reshape(-1, dim), mode="drop").reshape(kv_cache.shape)

    def write_kv_cache(
        self, kv_cache: jax.Array, k: jax.Array, v: jax.Array, slots: jax.Array
    ) -> jax.Array:
        """Returns the KV cache with a step's k and v [tokens, kv_heads, head_dim] stored at slots.

        They need not be finite. Attention gives a masked position a weight of zero, but zero times
        an infinite or NaN value is NaN. That would spoil earlier tokens, whose pages other requests
        may share. So such an element is stored as zero in the value and NaN in the key, where it
        reaches exactly the tokens that attend to it. A finite element that is too large for an
        8-bit cache is stored as the largest number of its sign.
        """
        return self.scatter(kv_cache, jnp.stack(marked(k, v), axis=1), slots)

    def write_latents(self, kv_cache: jax.Array, k: jax.Array, slots: jax.Array) -> jax.Array:
        """Does `write_kv_cache` for keys [tokens, kv_heads, head_dim] that begin with their values.

        A key that is not finite is stored with a value of zeros, and NaN in the rest.
        """
        spec = self.spec
        k = k if spec.cache_dtype else k.astype(spec.dtype)
        mark = np.where(np.arange(spec.head_dim) < spec.value_dim, 0, np.nan).astype(k.dtype)
        sound = float8.is_finite(k).all(axis=2, keepdims=True)
        return self.scatter(kv_cache, jnp.where(sound, k, mark)[:, None], slots)

    def write_projection(
        self, kv_cache: jax.Array, projection: Projection, slots: jax.Array
    ) -> Written | None:
        """Normalises and rotates Q and K, and does `write_kv_cache`, all in one launch.

        It returns None if the backend has no kernel for this projection.
        """
        return None

    def attend_written(
        self, written: Written, tables: jax.Array, work: jax.Array, sinks: jax.Array | None = None
    ) -> jax.Array:
        """Does `attend` with the result of `write_projection`."""
        return self.attend(written.q, written.kv_cache, tables, work, sinks)

    def with_extra_runs(self, count: int) -> "PagedAttention":
        """Returns the form for steps that `Queries.with_two_way` has cut into so many more runs."""
        return dataclasses.replace(self, spec=dataclasses.replace(self.spec, extra_runs=count))

    def variants(self) -> list["PagedAttention"]:
        """Lists this backend, then copies with other tilings that are worth timing on a card."""
        return [self]

    def forms(self, tokens: int) -> list["PagedAttention"]:
        """Lists this backend, then any special form for some of a bucket's steps.

        They share one KV cache, and each needs its own compiled program.
        """
        return [self]

    def form_for(
        self, queries: Queries, tokens: int, tables: Ints | None = None
    ) -> "PagedAttention":
        """Returns the backend among `forms` that runs this step."""
        return self

    def temporary_bytes(self, tokens: int) -> int:
        """Bounds the memory that `attend` uses, beyond a few arrays shaped like q and 128 MiB."""
        return 0

    @abc.abstractmethod
    def work_size(self, tokens: int) -> int:
        """Returns the length of the work list for a step padded to `tokens`."""

    @abc.abstractmethod
    def list_work(self, queries: Queries, tokens: int, tables: Ints | None = None) -> Ints:
        """Builds on the host the work list [work_size(tokens)] that describes a step to `attend`.

        Given the host's copy of the block tables, a backend may arrange to read a shared page once
        for all the sequences that share it.
        """

    @abc.abstractmethod
    def attend(
        self,
        q: jax.Array,
        kv_cache: jax.Array,
        tables: jax.Array,
        work: jax.Array,
        sinks: jax.Array | None = None,
        bias: jax.Array | None = None,
    ) -> jax.Array:
        """Computes the attention of q [tokens, kv_heads, group, head_dim] over the KV cache.

        `tables` holds the block tables [rows, pages per row], and `work` comes from `list_work`.
        The result is [tokens, kv_heads, group, value_dim]. Its rows for padding tokens are
        undefined. Slots outside the listed contexts may hold anything, NaN included.

        `sinks` is float32 [kv_heads, group], and is given exactly when `spec.sinks` is set. The
        weight of a score s is then exp(s) / (sum(exp(s)) + exp(sink)). A sink has no value, and is
        neither scaled nor capped.

        `bias` is float32 [kv_heads, group, 2 * reach + 1], and is given exactly when
        `spec.bias_reach` is set. A score gains the entry for the key's position less the query's,
        which is limited to the reach on either side.
        """
