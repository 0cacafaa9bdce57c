"""The kernel that normalises and rotates heads and writes the KV cache, against NumPy."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.cross_compile import TARGETS, compile_for
from jaxllm.runner.kernels.attention_check import AttentionCheck
from pallas_kernels.attention import AttentionSpec, HeadNorms, Projection
from pallas_kernels.attention.float8 import E4M3, E5M2
from pallas_kernels.attention.mma import MmaAttention
from pallas_kernels.attention.reference import TOLERANCE
from pallas_kernels.attention.write_reference import WriteCase
from tests.support import needs_cuda_plugin, needs_mosaic, slow_case, this_card

pytestmark = needs_mosaic

WHERE = ["interpreter", pytest.param("card", marks=pytest.mark.gpu)]


def spec_of(kv_heads=2, group=2, head_dim=64, page_size=16, dtype="float16", **options):
    return AttentionSpec(kv_heads, group, head_dim, page_size, 4, dtype, head_dim**-0.5, **options)


def backend_for(where, spec):
    if where == "interpreter":
        return MmaAttention(spec, interpret=True)
    card = this_card()
    spec = dataclasses.replace(spec, dtype="float16") if card.capability < 80 else spec
    return MmaAttention(spec, card.capability)


CASES = {
    "qwen3": (spec_of(head_dim=128, dtype="bfloat16"), 21, {}),
    "partial-8-bit": (spec_of(3, 7, 128, cache_dtype=E4M3), 5, {"pairs": 48}),
    "llama": (spec_of(8, 4, 128, dtype="bfloat16"), 1, {"norms": False}),
    "head-80": (spec_of(1, 1, 80, 48), 70, {}),
    "gemma": (spec_of(1, 4, 256, dtype="bfloat16", cache_dtype=E5M2), 3, {}),
}


@pytest.mark.parametrize(
    ("where", "name"),
    [
        *(("interpreter", name) for name in [*CASES][:2]),
        *(slow_case("interpreter", name) for name in [*CASES][2:]),
        *(pytest.param("card", name, marks=pytest.mark.gpu) for name in CASES),
    ],
)
def test_matches_the_reference(where, name):
    spec, tokens, options = CASES[name]
    backend = backend_for(where, spec)
    case = WriteCase.random(backend.spec, tokens, **options)
    assert case.error_of(case.run(backend)) < TOLERANCE[backend.spec.dtype]


@pytest.mark.parametrize("cache_dtype", [None, E4M3, slow_case(E5M2)])
@pytest.mark.parametrize("where", WHERE)
def test_every_float16_is_rounded_saturated_or_marked_in_the_key(where, cache_dtype):
    backend = backend_for(where, spec_of(8, 1, 256, cache_dtype=cache_dtype))
    v = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(32, 8, 256)
    k, slots = np.ones_like(v), np.arange(32, dtype=np.int32)
    k[0, 0, 5] = np.inf
    unturned = np.stack([np.ones((32, 8), np.float32), np.zeros((32, 8), np.float32)])
    projection = Projection(np.concatenate([v, k, v], axis=1), unturned)
    empty = backend.kv_cache_type(2)
    written = jax.jit(backend.write_projection)(
        jnp.zeros(empty.shape, empty.dtype), projection, slots
    )

    sound = np.isfinite(k) & np.isfinite(v)
    sound[0, 0, 5 + 8] = False  # The rotation multiplies the infinite number by a sine of zero.
    stored = jnp.dtype(cache_dtype or "float16")
    largest = float(jnp.finfo(stored).max)
    kv = np.float32([np.where(sound, k, np.nan), np.where(sound, v, 0)]).clip(-largest, largest)
    expected = kv.reshape(2, 2, 16, 8, 256).transpose(1, 0, 3, 2, 4).astype(stored)
    found = np.asarray(written.kv_cache).view(stored)
    np.testing.assert_array_equal(np.float32(found), np.float32(expected))


@pytest.mark.gpu
def test_writes_past_two_to_the_31_elements():
    backend, pages = backend_for("card", spec_of(8, 1, 128)), 2**16 + 64
    empty = backend.kv_cache_type(pages)
    heads = np.random.default_rng(0).normal(size=(1, 24, 128)).astype(np.float16)
    projection = Projection(heads, np.float32([np.ones((1, 64)), np.zeros((1, 64))]))
    write = jax.jit(backend.write_projection, donate_argnums=0)
    written = write(jnp.zeros(empty.shape, empty.dtype), projection, np.int32([pages * 16 - 1]))
    assert empty.size > 2**31
    np.testing.assert_array_equal(written.kv_cache[-1, :, :, -1], heads[0, 8:].reshape(2, 8, 128))


@pytest.mark.parametrize(
    ("spec", "options"), [(spec_of(head_dim=512), {}), (spec_of(), {"pairs": 10})]
)
def test_declines_what_it_has_no_layout_for(spec, options):
    assert WriteCase.random(spec, 2, **options).run(backend_for("interpreter", spec)) is None


@dataclasses.dataclass(frozen=True)
class WithoutNorms(MmaAttention):
    def write_projection(self, kv_cache, projection, slots):
        return super().write_projection(kv_cache, projection._replace(norms=None), slots)


def test_the_check_on_first_use_notices_a_wrong_write():
    with pytest.raises(ArithmeticError, match="off by"):
        AttentionCheck(WithoutNorms(spec_of(1, 1), interpret=True), 1, 2**16).run()


@pytest.mark.slow
@needs_cuda_plugin
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("target", TARGETS)
def test_compiles_to_one_launch_without_spills_or_copies(target, name):
    (spec, _, options), of = CASES[name], jax.ShapeDtypeStruct
    spec = dataclasses.replace(spec, dtype="float16") if target == "t4" else spec
    backend, dim = MmaAttention(spec, TARGETS[target].sm), spec.head_dim

    def write(kv_cache, heads, turns, weight, scales, slots):
        projection = Projection(heads, turns, HeadNorms(weight, weight, 1e-6), scales)
        return backend.write_projection(kv_cache, projection, slots)

    build = compile_for(
        target,
        write,
        backend.kv_cache_type(8191),
        of((64, spec.heads + 2 * spec.kv_heads, dim), spec.dtype),
        of((2, 64, options.get("pairs", dim // 2)), "float32"),
        of((dim,), "float32"),
        of((2,), "float32") if spec.cache_dtype else None,
        of((64,), "int32"),
        donate_argnums=(0,),
    )
    assert build.launches == 1
    assert [build.usage(kernel).spill_bytes for kernel in build.ptx] == [0]
