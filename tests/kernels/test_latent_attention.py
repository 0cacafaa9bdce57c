"""Attention whose values are the starts of its keys, on each backend that serves it."""

import dataclasses

import jax
import numpy as np
import pytest

from benchmarks.cross_compile import TARGETS, compile_for
from jaxllm.runner.devices.hardware import CARDS
from jaxllm.runner.kernels.attention_check import AttentionCheck
from jaxllm.runner.kernels.backends import candidates, interpreted
from pallas_kernels.attention import AttentionSpec
from pallas_kernels.attention.float8 import E4M3, E5M2
from pallas_kernels.attention.mma import MmaAttention
from pallas_kernels.attention.native import NativeAttention
from pallas_kernels.attention.ordered import xla_attention
from pallas_kernels.attention.reference import TOLERANCE, Case, dense_attention
from pallas_kernels.compiling import jit
from tests.support import NATIVE, needs_cuda_plugin, needs_mosaic, slow_case, this_card

BACKENDS = {
    "native": NativeAttention,
    "xla": lambda spec: xla_attention(spec, on_gpu=False),
    "xla-as-on-a-card": lambda spec: xla_attention(spec, on_gpu=True),
}
MIXED = [(1, 300), (7, 270), (3, 19), (1, 1)]  # Each sequence's (queries, context).
SHARED = [0, 16, 0, 0]  # The second starts with so many of the first's pages.


def spec_of(heads=20, sizes=(576, 512), dtype="float16", page_size=16, **options):
    key, value = sizes
    return AttentionSpec(1, heads, key, page_size, 4, dtype, key**-0.5, latent_dim=value, **options)


def test_the_reference_is_plain_attention_to_the_starts_of_the_keys():
    rng, spec = np.random.default_rng(0), spec_of(3, (7, 5))
    q, k = rng.normal(size=(9, 3, 7)), rng.normal(size=(9, 1, 7))
    with jax.default_matmul_precision("highest"):
        expected = jax.nn.dot_product_attention(q, k, k, is_causal=True)[..., :5]
    found = dense_attention(spec, q[:, None], k[:, None])
    np.testing.assert_allclose(found[:, 0], expected, atol=1e-5)


@pytest.mark.parametrize(
    "spec",
    [
        spec_of(5, (43, 37), "float32", page_size=5),
        slow_case(spec_of(dtype="bfloat16")),
        slow_case(spec_of(128)),
        slow_case(spec_of(16, cache_dtype=E4M3)),
        slow_case(spec_of(3, (80, 64), "bfloat16", cache_dtype=E5M2)),
        slow_case(spec_of(5, (43, 37), "float32", fixed_order=True)),
    ],
)
@pytest.mark.parametrize("name", [NATIVE, "xla", slow_case("xla-as-on-a-card")])
def test_matches_the_reference(name, spec):
    backend, case = BACKENDS[name](spec), Case.random(spec, MIXED, 16, SHARED)
    assert case.error(backend) < TOLERANCE[spec.dtype]
    kv_cache, size = backend.kv_cache_type(1), 1 if spec.cache_dtype else case.q.itemsize
    assert kv_cache.size * kv_cache.dtype.itemsize == spec.page_size * spec.head_dim * size


def assert_a_bad_latent_spares_earlier_tokens(backend):
    """The step writes a whole prompt, of which token 5 is infinite in one number of its value."""
    spec, case = backend.spec, Case.random(backend.spec, [(8, 8)], 9)
    page = case.tables[case.queries.row[0], 0]
    k = np.resize(case.kv_cache[page, 0, 0, :8], (9, 1, spec.head_dim)).astype(np.float32)
    k[5, 0, 2], slots = np.inf, np.int32([*range(page * 16, page * 16 + 8), -1])
    empty = backend.as_kv_cache(np.full_like(case.kv_cache, np.nan))
    kv_cache = jit(backend.write_latents)(empty, k, slots)
    out = jit(backend.attend)(case.q, kv_cache, case.tables, backend.list_work(case.queries, 9))
    earlier = dataclasses.replace(case, expected=case.expected[:5])
    assert earlier.error_of(out) < TOLERANCE[spec.dtype]
    assert np.isnan(np.asarray(out[5:8], np.float32)).all()


@pytest.mark.parametrize(
    "options",
    [{"dtype": "bfloat16"}, slow_case({"dtype": "float32"}), slow_case({"cache_dtype": E4M3})],
)
@pytest.mark.parametrize("name", [NATIVE, slow_case("xla")])
def test_a_bad_latent_spares_earlier_tokens(name, options):
    assert_a_bad_latent_spares_earlier_tokens(BACKENDS[name](spec_of(3, (43, 37), **options)))


@needs_mosaic
def test_only_mosaic_and_xla_offer_themselves_on_a_card():
    assert [*candidates(spec_of(), CARDS["h100"][0])] == ["mosaic", "xla"]
    assert [*candidates(small := spec_of(sizes=(128, 64)), CARDS["h100"][0])] == ["xla"]
    assert interpreted(small) is None


@pytest.mark.slow
@needs_mosaic
@pytest.mark.parametrize(("heads", "seqs"), [(16, [(1, 70), (1, 3)]), (20, [(5, 21), (1, 18)])])
def test_mosaic_has_no_races(heads, seqs, races):
    case = Case.random(spec := spec_of(heads), seqs, sum(count for count, _ in seqs))
    assert case.error(MmaAttention(spec, cores=1, interpret=True)) < TOLERANCE[spec.dtype]
    assert races == [False]


def on_this_card(spec):
    if spec.dtype == "bfloat16" and this_card().capability < 80:
        spec = dataclasses.replace(spec, dtype="float16")
    return candidates(spec, this_card())["mosaic"]


@pytest.mark.gpu
@needs_mosaic
@pytest.mark.parametrize(
    "spec",
    [
        spec_of(20, dtype="bfloat16"),
        spec_of(16, page_size=64),
        spec_of(128, page_size=8),
        spec_of(5, cache_dtype=E4M3, dtype="bfloat16"),
    ],
    ids=["20", "16", "128", "5-in-8-bits"],
)
def test_each_tiling_on_a_card(spec):
    for backend in on_this_card(spec).variants():
        for seqs, tokens in ([(1, 300), (1, 17), (1, 1)], 4), (MIXED, 16):
            case = Case.random(backend.spec, seqs, tokens)
            assert case.error(backend) < TOLERANCE[backend.spec.dtype]


@pytest.mark.gpu
@needs_mosaic
@pytest.mark.parametrize(("heads", "tokens"), [(16, 4), (20, 8)])
def test_a_card_reads_a_shared_prefix_together(heads, tokens):
    backend = on_this_card(spec_of(heads))
    case = Case.random(backend.spec, [(1, 100), (1, 97), (1, 115), (1, 20)], tokens, [0, 6, 6, 0])
    form = backend.form_for(case.queries, tokens, case.tables)
    assert form.plan(tokens).work_list.shared_prefixes(case.queries, case.tables)
    assert case.error(backend) < TOLERANCE["float16"]


@pytest.mark.gpu
@needs_mosaic
def test_on_a_card_a_token_has_the_same_bits_alone_and_in_a_chunk():
    backend = on_this_card(spec_of(fixed_order=True))
    case = Case.random(backend.spec, [(8, 70)], 8)
    alone = case.queries._replace(length=np.int32([1]), position=np.int32([67]))
    chunk, single = (
        jit(backend.attend)(q, case.kv_cache, case.tables, backend.list_work(queries, 8))
        for q, queries in ((case.q, case.queries), (np.roll(case.q, -5, axis=0), alone))
    )
    assert case.error_of(chunk) < TOLERANCE["float16"]
    np.testing.assert_array_equal(single[0], chunk[5])


@pytest.mark.gpu
@needs_mosaic
def test_on_a_card_a_bad_latent_spares_earlier_tokens():
    assert_a_bad_latent_spares_earlier_tokens(on_this_card(spec_of(4)))


@pytest.mark.gpu
@pytest.mark.any_card
@needs_mosaic
def test_the_check_on_first_use_passes():
    [timings] = AttentionCheck(on_this_card(spec_of()), 4, kv_cache_bytes=2**20).run()
    assert None not in timings


@pytest.mark.slow
@needs_mosaic
@needs_cuda_plugin
@pytest.mark.parametrize(("heads", "cache_dtype"), [(20, None), (16, None), (128, E4M3)])
@pytest.mark.parametrize("target", TARGETS)
def test_every_tiling_compiles_without_spills(target, heads, cache_dtype):
    dtype, of = "float16" if target == "t4" else "bfloat16", jax.ShapeDtypeStruct
    spec = dataclasses.replace(spec_of(heads, dtype=dtype, cache_dtype=cache_dtype), max_seqs=256)
    for backend in MmaAttention(spec, TARGETS[target].sm, TARGETS[target].cores).variants():
        kv_cache = backend.kv_cache_type(2**33 // spec.page_bytes + 1)
        for tokens in 64, 2048:
            ints = of((256, 512), "int32"), of((backend.work_size(tokens),), "int32")
            q = of((tokens, 1, heads, 576), dtype)
            build = compile_for(target, backend.attend, q, kv_cache, *ints)
            assert not build.copies_of(kv_cache)
            assert not any(build.usage(name).spill_bytes for name in build.ptx)
