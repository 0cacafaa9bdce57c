"""Checks each attention backend against the reference, and times it."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax
import numpy as np

from benchmarks.timing import Ceilings, normal, seconds
from jaxllm.runner.backends import candidates
from jaxllm.runner.hardware import Hardware
from pallas_kernels.attention import AttentionSpec, PagedAttention, Queries
from pallas_kernels.attention.reference import TOLERANCE, Case

Seqs = Sequence[tuple[int, int]]  # Each sequence's queries, and its context including them.

# Key-value heads, group and head size.
HEADS = {"llama-3.1-8b": (8, 4, 128), "qwen2.5-0.5b": (2, 7, 64)}
STEPS: Mapping[str, Seqs] = {
    "decode 256 x 1k": [(1, 1024)] * 256,
    "decode 256 x 0.1-2k": [(1, 100 + 7 * i) for i in range(256)],
    "decode 64 x 4k": [(1, 4096)] * 64,
    "decode 1 x 32k": [(1, 32768)],
    "decode 1 x 1k": [(1, 1024)],
    "prefill 16 x 512": [(512, 512)] * 16,
    "prefill 1 x 8k": [(8192, 8192)],
    "mixed 256 x 1k + 3 x 256": [(1, 1024)] * 256 + [(256, 256)] * 3,
}
SMALL_STEPS: Mapping[str, Seqs] = {"decode": [(1, 64)] * 4, "prefill": [(32, 32)]}
_LAYERS = 8  # Calls in one program, each on its own pool, as in a model.


def make_spec(shape: str, dtype: str) -> AttentionSpec:
    heads, group, dim = HEADS[shape]
    return AttentionSpec(heads, group, dim, 16, 512, dtype, dim**-0.5)


@dataclasses.dataclass(frozen=True)
class Problem:
    spec: AttentionSpec
    seqs: Seqs
    tokens: int

    @property
    def kv_bytes(self) -> int:
        return sum(n for _, n in self.seqs) * self.spec.page_bytes // self.spec.page_size

    @property
    def operations(self) -> float:
        pairs = sum(q * (n - (q - 1) / 2) for q, n in self.seqs)
        return 4 * pairs * self.spec.kv_heads * self.spec.group * self.spec.head_dim

    def paged(self, backend: PagedAttention) -> Callable[[], jax.Array]:
        """`_LAYERS` calls of the backend over shuffled pages."""
        spec = self.spec
        counts, lengths = np.array(self.seqs, np.int32).T
        rows = np.arange(len(counts), dtype=np.int32)
        queries = Queries(
            np.cumsum(counts, dtype=np.int32) - counts, counts, lengths - counts, rows
        )
        shape = (len(rows), -(-int(lengths.max()) // spec.page_size))
        tables = np.random.default_rng(0).permutation(np.prod(shape)).reshape(shape)
        pool = backend.pool_type(tables.size)
        pools = [normal(pool.shape, spec.dtype, i).view(pool.dtype) for i in range(_LAYERS)]
        q = normal((self.tokens, spec.kv_heads, spec.group, spec.head_dim), spec.dtype)

        @jax.jit
        def layers(q: jax.Array, pools: list[jax.Array], *step: jax.Array) -> jax.Array:
            return functools.reduce(lambda q, p: jax.jit(backend.attend)(q, p, *step), pools, q)

        step = jax.device_put((tables.astype(np.int32), backend.list_work(queries, self.tokens)))
        return functools.partial(layers, q, pools, *step)

    def cudnn(self) -> Callable[[], jax.Array]:
        """The same calls of cuDNN's attention on dense arrays. All sequences must be alike."""
        spec, [(count, length)] = self.spec, set(self.seqs)
        batch, heads, dim = len(self.seqs), spec.kv_heads, spec.head_dim
        kv = [normal((batch, length, heads, dim), spec.dtype, i) for i in range(2 * _LAYERS)]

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


def check(hardware: Hardware, dtype: str) -> Iterator[str]:
    seqs = [(1, 1500), (1, 1), (70, 70), (37, 900), (1, 16), (1, 17)]
    for shape in HEADS:
        spec = make_spec(shape, dtype)
        cases = Case.random(spec, seqs, 128), Case.random(spec, [*seqs, (600, 700)], 1024)
        for name, backend in candidates(spec, hardware).items():
            error = float(np.max([case.error(backend.attention) for case in cases]))
            if not error < TOLERANCE[dtype]:
                raise AssertionError(f"{name} is wrong at {shape}'s heads: error {error}")
            yield f"{shape:13} {name:7} worst relative error {error:.1e}"


def time_all(hardware: Hardware, dtype: str, ceilings: Ceilings, *, small: bool) -> Iterator[str]:
    for shape in HEADS:
        spec = make_spec(shape, dtype)
        for label, seqs in (SMALL_STEPS if small else STEPS).items():
            problem = Problem(spec, seqs, max(16, sum(q for q, _ in seqs)))
            makers: dict[str, Callable[[], Callable[[], jax.Array]]] = {
                name: functools.partial(problem.paged, backend.attention)
                for name, backend in candidates(spec, hardware).items()
            }
            if (hardware.capability or 0) >= 80 and len(set(seqs)) == 1:
                makers["cudnn"] = problem.cudnn
            floor, cells = ceilings.floor(problem.kv_bytes, problem.operations), []
            for name, make in makers.items():
                taken = seconds(make(), repeats=3) / _LAYERS
                cells.append(f"{name} {taken * 1e6:6.0f} us ({floor / taken:3.0%})")
            yield f"{shape:13} {label:24} " + "  ".join(cells)
