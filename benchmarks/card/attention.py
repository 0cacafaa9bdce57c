"""Times an attention backend's tilings and its write, or cuDNN, against the roofline."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.card.machine import HEADS, SPECIAL_LAYERS, Machine, attention_spec
from benchmarks.card.report import Result
from benchmarks.timing import normal, seconds
from jaxllm.runner.kernels.backends import candidates
from pallas_kernels.attention import AttentionSpec, HeadNorms, PagedAttention, Projection, Queries
from pallas_kernels.attention.float8 import E4M3

Seqs = Sequence[tuple[int, int]]  # Each sequence's queries, and its context including them.

# The most telling come first, in case the time runs out.
STEPS: Mapping[str, Seqs] = {
    "decode 256 x 1k": [(1, 1024)] * 256,
    "prefill 16 x 512": [(512, 512)] * 16,
    "decode 1 x 32k": [(1, 32768)],
    "decode 256 x 0.1-2k": [(1, 100 + 7 * i) for i in range(256)],
    "decode 64 x 4k, shared": [(1, 4096)] * 64,
    "drafts 8 x 8 x 2k": [(8, 2048)] * 8,
    "prefill 1 x 8k": [(8192, 8192)],
    "mixed 256 x 1k + 3 x 256": [(1, 1024)] * 256 + [(256, 256)] * 3,
    "decode 64 x 4k": [(1, 4096)] * 64,
    "decode 1 x 1k": [(1, 1024)],
}
SMALL_STEPS: Mapping[str, Seqs] = {"decode": [(1, 64)] * 4, "prefill": [(32, 32)]}
_SHARED_POSITIONS = {"decode 64 x 4k, shared": 4000}  # All of such a step's sequences have these.
SPECIAL_STEPS = "decode 256 x 1k", "prefill 16 x 512"  # For special layers and 8-bit caches.
_WRITTEN_TOKENS = 1, 256, 8192
_MOST_LAYERS = 8


@dataclasses.dataclass(frozen=True)
class Problem:
    """Describes one attention step to time, and builds the functions that run it."""

    spec: AttentionSpec
    seqs: Seqs
    free: int  # Bytes of the device's memory.
    shared: int = 0  # The first positions that all the sequences have in common.

    @property
    def tokens(self) -> int:
        return max(16, sum(count for count, _ in self.seqs))

    @property
    def layers(self) -> int:
        """Counts the calls in one program, each of which has its own KV cache.

        Filling a KV cache with random numbers takes room for several.
        """
        longest = max(length for _, length in self.seqs)
        kv_cache = len(self.seqs) * -(-longest // self.spec.page_size) * self.spec.page_bytes
        return min(max(self.free // (4 * kv_cache), 1), _MOST_LAYERS)

    @property
    def kv_bytes(self) -> int:
        read = sum(min(n, q - 1 + (self.spec.window or n)) for q, n in self.seqs)
        read -= (len(self.seqs) - 1) * self.shared
        return read * self.spec.page_bytes // self.spec.page_size

    @property
    def operations(self) -> float:
        seen = (np.arange(n - q, n).clip(max=(self.spec.window or n) - 1) + 1 for q, n in self.seqs)
        pairs = sum(int(each.sum()) for each in seen)
        return 2 * pairs * self.spec.heads * (self.spec.head_dim + self.spec.value_dim)

    def paged(self, backend: PagedAttention) -> Callable[[], jax.Array]:
        """Returns a function that makes the calls of the backend, over shuffled pages."""
        spec = self.spec
        counts, lengths = np.array(self.seqs, np.int32).T
        rows = np.arange(len(counts), dtype=np.int32)
        queries = Queries(
            np.cumsum(counts, dtype=np.int32) - counts, counts, lengths - counts, rows
        )
        shape = (len(rows), -(-int(lengths.max()) // spec.page_size))
        tables = (
            np.random.default_rng(0).permutation(np.prod(shape)).reshape(shape).astype(np.int32)
        )
        tables[:, : self.shared // spec.page_size] = tables[0, : self.shared // spec.page_size]
        backend = backend.form_for(queries, self.tokens, tables)
        kv_cache, stored = backend.kv_cache_type(tables.size), jax.jit(spec.stored)
        kv_caches = [
            stored(normal(kv_cache.shape, spec.dtype, i)).view(kv_cache.dtype)
            for i in range(self.layers)
        ]
        q = normal((self.tokens, spec.kv_heads, spec.group, spec.head_dim), spec.dtype)
        sinks = normal((spec.kv_heads, spec.group), "float32") if spec.sinks else None

        @jax.jit
        def layers(q: jax.Array, kv_caches: list[jax.Array], *step: jax.Array | None) -> jax.Array:
            for kv_cache in kv_caches:  # Each result becomes the start of the next queries.
                out = jax.jit(backend.attend)(q, kv_cache, *step)
                q = q.at[..., : spec.latent_dim].set(out) if spec.latent_dim else out
            return q

        step = jax.device_put((tables, backend.list_work(queries, self.tokens, tables)))
        return functools.partial(layers, q, kv_caches, *step, sinks)

    def cudnn(self) -> Callable[[], jax.Array]:
        """Returns a function that makes the calls with cuDNN, on dense arrays.

        All sequences must have the same lengths.
        """
        spec, [(count, length)] = self.spec, set(self.seqs)
        batch, heads, dim = len(self.seqs), spec.kv_heads, spec.head_dim
        kv = [normal((batch, length, heads, dim), spec.dtype, i) for i in range(2 * self.layers)]

        @jax.jit
        def layers(q: jax.Array, kv: list[jax.Array]) -> jax.Array:
            for k, v in zip(kv[::2], kv[1::2], strict=True):
                q = jax.nn.dot_product_attention(
                    q, k, v, is_causal=count > 1, implementation="cudnn"
                )
            return q

        return functools.partial(
            layers, normal((batch, count, heads * spec.group, dim), spec.dtype), kv
        )


def _time_writes(machine: Machine, shape: str, backend: PagedAttention) -> Iterator[Result]:
    """Yields the times of the kernel for head norms, rotation and the write, if there is one."""
    for tokens in _WRITTEN_TOKENS[: 1 if machine.small else None]:
        spec = backend.spec
        heads = normal((tokens, spec.heads + 2 * spec.kv_heads, spec.head_dim), spec.dtype)
        turns = normal((2, tokens, spec.head_dim // 2), "float32")
        if not (write := _writes(backend, heads, turns)):
            return
        taken = seconds(write, repeats=3) / _MOST_LAYERS
        floor = machine.ceilings.floor(2 * heads.nbytes + turns.nbytes, 0)
        case = {"heads": shape, "cache": spec.dtype, "step": f"write {tokens}", "tiling": 0}
        yield case | {"us": taken * 1e6, "share_of_roofline": floor / taken}


def _writes(
    backend: PagedAttention, heads: jax.Array, turns: jax.Array
) -> Callable[[], object] | None:
    """Returns a function that writes a projection for each layer, in place, to shuffled pages."""
    size, weight = backend.spec.page_size, normal(heads.shape[2:], "float32")
    pages = np.random.default_rng(0).permutation(-(-len(heads) // size)).astype(np.int32)
    slots = (pages[:, None] * size + np.arange(size, dtype=np.int32)).reshape(-1)[: len(heads)]
    empty = backend.kv_cache_type(len(pages))
    kv_caches = [jnp.zeros(empty.shape, empty.dtype) for _ in range(_MOST_LAYERS)]
    # Each layer has heads of its own, so that the card's L2 cache cannot serve them all.
    inputs = [heads + n for n in range(_MOST_LAYERS)], turns, weight, jax.device_put(slots)

    @functools.partial(jax.jit, donate_argnums=0)
    def layers(kv_caches: list[jax.Array], *inputs: Any) -> list[Any]:
        all_heads, turns, weight, slots = inputs
        norms = HeadNorms(weight, weight, 1e-6)
        return [
            backend.write_projection(kv_cache, Projection(heads, turns, norms), slots)
            for kv_cache, heads in zip(kv_caches, all_heads, strict=True)
        ]

    def call() -> jax.Array:
        written = layers(kv_caches, *inputs)
        kv_caches[:] = (each.kv_cache for each in written)
        return written[-1].q  # type: ignore[no-any-return]

    return call if jax.eval_shape(layers, kv_caches, *inputs)[0] else None


def time_tilings(machine: Machine, name: str) -> Iterator[Result]:
    """Yields one layer's time for each step and tiling. Tiling 0 is the backend's default.

    cuDNN runs only the steps whose sequences are all alike, and no special layer or 8-bit cache.
    """
    usual = machine.shape if machine.shape in HEADS else "qwen2.5-0.5b"
    steps = SMALL_STEPS if machine.small else STEPS
    cases: list[tuple[str, str, str | None]] = [(usual, label, None) for label in steps]
    cases += [(usual, label, E4M3) for label in (["decode"] if machine.small else SPECIAL_STEPS)]
    if not machine.small:
        cases += [(shape, label, None) for shape in SPECIAL_LAYERS for label in SPECIAL_STEPS]
    if backend := candidates(attention_spec(usual, machine.dtype), machine.hardware).get(name):
        yield from _time_writes(machine, usual, backend)
    for shape, label, cache_dtype in cases:
        spec = dataclasses.replace(attention_spec(shape, machine.dtype), cache_dtype=cache_dtype)
        seqs = steps[label]
        problem = Problem(spec, seqs, machine.free, _SHARED_POSITIONS.get(label, 0))
        makers: list[Callable[[], Callable[[], jax.Array]]]
        if name == "cudnn":
            alike = len(set(seqs)) == 1 and seqs[0][0] in (1, seqs[0][1]) and not problem.shared
            serves = alike and shape == usual and not cache_dtype
            makers = [problem.cudnn] if serves else []
        else:
            backend = candidates(spec, machine.hardware).get(name)
            variants = backend.variants() if backend else []
            makers = [functools.partial(problem.paged, variant) for variant in variants]
        floor = machine.ceilings.floor(problem.kv_bytes, problem.operations)
        for tiling, make in enumerate(makers):
            taken = seconds(make(), repeats=3) / problem.layers
            case = {
                "heads": shape,
                "cache": cache_dtype or spec.dtype,
                "step": label,
                "tiling": tiling,
            }
            yield case | {"us": taken * 1e6, "share_of_roofline": floor / taken}
