"""The 8-bit KV cache in each backend, against NumPy and its conversions from ml_dtypes."""

import dataclasses

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from jaxllm.runner.devices.hardware import CARDS
from jaxllm.runner.kernels.attention_check import AttentionCheck
from jaxllm.runner.kernels.backends import candidates
from pallas_kernels.attention import AttentionSpec, float8
from pallas_kernels.attention.float8 import E4M3, E5M2
from pallas_kernels.attention.mma import MmaAttention
from pallas_kernels.attention.ordered import OrderedAttention
from pallas_kernels.attention.reference import TOLERANCE, Case
from pallas_kernels.attention.xla import XlaAttention
from tests.kernels.test_attention import BACKENDS as PLAIN_BACKENDS
from tests.kernels.test_attention import SINGLES, on_card
from tests.support import NATIVE, needs_mosaic, on_any_card, slow_case

BYTES = np.arange(256, dtype=np.uint8)
MIXED = [(1, 150), (21, 70), (3, 19), (1, 1)]  # Each sequence's (queries, context).
BACKENDS = PLAIN_BACKENDS | {
    "ordered": OrderedAttention,
    "mosaic": lambda spec: MmaAttention(spec, cores=2, interpret=True),
}
EACH = [pytest.param(name, marks=[needs_mosaic] * (name == "mosaic")) for name in BACKENDS]
both_types = pytest.mark.parametrize("cache_dtype", [E4M3, E5M2])


def spec_of(cache_dtype, dtype="float16", kv_heads=1, group=2, head_dim=64, page_size=16, **more):
    sizes = kv_heads, group, head_dim, page_size, 8
    return AttentionSpec(*sizes, dtype, head_dim**-0.5, cache_dtype=cache_dtype, **more)


def numbers_of(bits, cache_dtype):
    return np.asarray(bits).view(getattr(ml_dtypes, cache_dtype)).astype(np.float32)


@both_types
@pytest.mark.parametrize("has_float8", [False, True])
def test_every_byte_is_widened_exactly(cache_dtype, has_float8):
    @jax.jit
    def widened(bits):
        dtypes = "float16", "bfloat16", "float32"
        return [float8.widen(bits, cache_dtype, each, has_float8=has_float8) for each in dtypes]

    for found in widened(BYTES):
        np.testing.assert_array_equal(np.float32(found), numbers_of(BYTES, cache_dtype))


@both_types
@pytest.mark.parametrize("name", [NATIVE, "xla", "triton"])
def test_a_write_rounds_saturates_and_marks_faults_in_the_key(name, cache_dtype):
    exact = np.unique(numbers_of(BYTES, cache_dtype))
    exact = exact[np.isfinite(exact)]
    ties, largest = (exact[1:] + exact[:-1]) / 2, exact[-1]
    large = np.float32([1.04 * largest, 1.2 * largest, 7e4, 3e38])
    k = np.concatenate([large, -large, exact, ties, ties * 1.01, ties * 0.99])
    k = np.resize(k, (18, 1, 64))
    v = -k
    k[17, 0, :2], v[17, 0, 2:4] = (np.inf, np.nan), (-np.inf, np.nan)
    backend, slots = BACKENDS[name](spec_of(cache_dtype)), np.arange(18, dtype=np.int32) + 20
    slots[16] = -1
    empty = backend.kv_cache_type(3)
    assert empty.size * empty.dtype.itemsize == 3 * 2 * 16 * 64
    found = jax.jit(backend.write_kv_cache)(jnp.zeros(empty.shape, empty.dtype), k, v, slots)

    kv = np.stack([k, v], axis=1).clip(-largest, largest)
    kv[17, 0, 0, :4], kv[17, 1, 0, :4] = np.nan, 0
    expected = np.zeros((3, 2, 1, 16, 64), getattr(ml_dtypes, cache_dtype))
    expected[slots[slots > 0] // 16, :, :, slots[slots > 0] % 16] = kv[slots > 0]
    np.testing.assert_array_equal(
        numbers_of(found, cache_dtype), numbers_of(backend.as_kv_cache(expected), cache_dtype)
    )


@pytest.mark.parametrize(
    "spec",
    [
        spec_of(E4M3, "bfloat16", kv_heads=2, window=60, soft_cap=1.5, sinks=True),
        slow_case(spec_of(E5M2, group=3, head_dim=96)),
    ],
    ids=["e4m3", "e5m2"],
)
@pytest.mark.parametrize("name", EACH)
def test_matches_the_reference(name, spec):
    assert Case.random(spec, MIXED, 27).error(BACKENDS[name](spec)) < TOLERANCE[spec.dtype]


@pytest.mark.slow
@pytest.mark.parametrize(("cache_dtype", "dtype"), [(E4M3, "float16"), (E5M2, "bfloat16")])
@pytest.mark.parametrize("name", EACH)
def test_every_finite_byte_is_read_and_only_a_key_of_nan_gives_nan(name, cache_dtype, dtype):
    """A token that sees only itself gets its own value, however large its key is."""
    spec = spec_of(cache_dtype, dtype)
    case = Case.random(spec, [(1, 1)] * 5, 5)
    finite = np.where(np.isfinite(numbers_of(BYTES, cache_dtype)), BYTES, 0).reshape(4, 1, 1, 64)
    pages = case.tables[case.queries.row, 0]
    case.kv_cache.view(np.uint8)[pages[:4], :, :, 0] = finite
    case.kv_cache[pages[4], 0, 0, 0, 9] = np.nan
    backend = BACKENDS[name](spec).form_for(case.queries, 5)
    work = backend.list_work(case.queries, 5)
    out = jax.jit(backend.attend)(case.q, backend.as_kv_cache(case.kv_cache), case.tables, work)
    expected = numbers_of(finite, cache_dtype).repeat(2, axis=2)
    np.testing.assert_array_equal(np.float32(out[:4]), expected)
    assert np.isnan(np.float32(out[4])).all()


@needs_mosaic
@pytest.mark.parametrize(
    ("spec", "choice", "seqs"),
    [
        slow_case(spec_of(E4M3, head_dim=128), 1, [(1, 170), (1, 3)]),
        slow_case(spec_of(E4M3, head_dim=32, causal=False), 0, [(70, 70), (1, 1)]),
        slow_case(spec_of(E5M2, page_size=8, fixed_order=True), 0, [(2, 140)]),
        slow_case(spec_of(E4M3, "bfloat16", group=8, head_dim=512), 0, [(1, 70)]),
    ],
    ids=["four-stages", "encoder", "fixed-small-pages", "head-512"],
)
def test_mosaic_widens_without_races(spec, choice, seqs, races):
    backend = MmaAttention(spec, cores=1, choice=choice, interpret=True)
    case = Case.random(spec, seqs, sum(count for count, _ in seqs))
    assert case.error(backend) < TOLERANCE[spec.dtype]
    assert races == [False]


@needs_mosaic
def test_the_kernels_that_cannot_copy_such_pages_decline():
    h100, spec = CARDS["h100"][0], spec_of(E4M3, head_dim=80)
    assert {"mosaic", "wgmma"} <= set(candidates(dataclasses.replace(spec, cache_dtype=None), h100))
    assert not {"mosaic", "wgmma"} & set(candidates(spec, h100))
    assert "mosaic" in candidates(dataclasses.replace(spec, page_size=32), h100)


def test_the_check_on_first_use_notices_a_kernel_that_reads_the_wrong_type(monkeypatch):
    check = AttentionCheck(XlaAttention(spec_of(E5M2)), 8, kv_cache_bytes=2**16)
    widen = float8.widen
    monkeypatch.setattr(float8, "widen", lambda bits, _, dtype: widen(bits, E4M3, dtype))
    with pytest.raises(ArithmeticError, match="off by"):
        check.run()
    monkeypatch.undo()
    [[seconds]] = dataclasses.replace(check, attention=XlaAttention(spec_of(E4M3))).run()
    assert seconds > 0


@pytest.mark.gpu
@both_types
@pytest.mark.parametrize("head_dim", [64, 96, 128, 256, 512])
@pytest.mark.parametrize("name", ["mosaic", "triton", on_any_card("xla")])
def test_matches_the_reference_on_a_card(name, head_dim, cache_dtype):
    spec = spec_of(cache_dtype, kv_heads=2, group=4, head_dim=head_dim)
    for seqs, tokens in (SINGLES, 8), ([*MIXED, (300, 1500)], 512):
        assert Case.random(spec, seqs, tokens).error(on_card(name, spec)) < TOLERANCE[spec.dtype]
