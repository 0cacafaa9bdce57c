"""The native kernels against NumPy, over odd sizes, with NaN in whatever they must not read."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy.special import expit

from jaxllm import SamplingParams
from jaxllm.sampling import sampler
from jaxllm.sampling.settings import MODE, Mode, SamplingMetadata, to_words
from pallas_kernels.attention import AttentionSpec, Queries
from pallas_kernels.attention.native import NativeAttention
from pallas_kernels.attention.reference import TOLERANCE, Case
from pallas_kernels.cutoff import reference as cutoff_reference
from pallas_kernels.lora import reference as lora_reference
from pallas_kernels.lora.native import NativeProduct
from pallas_kernels.native.calls import RowKernels, call, floats

pytestmark = pytest.mark.usefixtures("kernels")

DTYPES = ["float32", "bfloat16", "float16"]
some = settings(max_examples=25)
sizes = st.integers(1, 70)


def normal(*shape, dtype="float32", seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(jnp.dtype(dtype))


def padded(x, padding=2, **options):
    """Returns the kernels for x with rows of NaN after it, and that longer array."""
    longer = np.concatenate([x, np.full((padding, *x.shape[1:]), np.nan, x.dtype)])
    return RowKernels(len(longer), np.array([len(x)], np.int32), **options), longer


def assert_close(found, expected, tolerance=1e-5):
    found = np.asarray(found)[: len(expected)].astype(float)
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def assert_product(found, x, weights):
    """A sum may cancel, so its rounding is measured against the size of its terms."""
    x, weights = x.astype(float), weights.astype(float)
    errors = np.abs(np.asarray(found)[: len(x)] - x @ weights.T)
    assert (errors <= 1e-5 * np.sqrt(x**2 @ weights.T**2)).all()


@pytest.mark.parametrize("dtype", DTYPES)
@some
@given(rows=st.integers(1, 30), inputs=sizes, outputs=sizes, fixed=st.booleans())
@example(rows=205, inputs=2101, outputs=333, fixed=False)
@example(rows=5, inputs=33001, outputs=37, fixed=False)
def test_a_product(dtype, rows, inputs, outputs, fixed):
    x, weights = normal(rows, inputs), normal(outputs, inputs, dtype=dtype, seed=1)
    native, longer = padded(x, fixed_order=fixed)
    assert_product(native.matmul(longer, weights), x, weights)


@some
@given(rows=st.integers(1, 30), inputs=sizes, outputs=sizes)
@example(rows=40, inputs=4201, outputs=99)
def test_a_product_of_bfloat16_inputs(rows, inputs, outputs):
    x, weights = (normal(n, inputs, dtype="bfloat16", seed=n) for n in (rows, outputs))
    native, longer = padded(x)
    found = native.matmul(longer, weights, bfloat16=True)
    assert_product(found, x, weights)


@some
@given(rows=st.integers(1, 30), inputs=sizes, outputs=sizes)
@example(rows=200, inputs=1101, outputs=333)
def test_a_product_with_int8_weights(rows, inputs, outputs):
    rng, x = np.random.default_rng(1), normal(rows, inputs) * normal(rows, 1, seed=2) ** 5
    weights = rng.integers(-127, 128, (outputs, inputs), np.int8)
    peaks, (native, longer) = rng.random(outputs, np.float32), padded(x)
    matrix, steps = weights * peaks[:, None].astype(float) / 127, np.abs(x).max(1) / (127 * 254)
    errors = np.abs(np.asarray(native.matmul(longer, weights, peaks))[:rows] - x @ matrix.T)
    assert (errors <= 0.52 * np.outer(steps, np.abs(matrix).sum(axis=1))).all()


@some
@given(
    counts=st.lists(st.integers(0, 12), min_size=1, max_size=6),
    inputs=sizes,
    outputs=sizes,
    dtype=st.sampled_from([*DTYPES, "int8"]),
)
@example(counts=[0, 400, 1, 0, 200, 7], inputs=301, outputs=99, dtype="bfloat16")
def test_each_group_of_rows_has_its_own_matrix(counts, inputs, outputs, dtype):
    ends, rng = np.cumsum(counts, dtype=np.int32), np.random.default_rng(1)
    x = np.concatenate([normal(ends[-1], inputs), np.full((2, inputs), np.nan, np.float32)])
    weights = rng.integers(-127, 128, (len(counts), outputs, inputs)).astype(jnp.dtype(dtype))
    peaks = rng.random((len(counts), outputs), np.float32) if dtype == "int8" else None
    found = RowKernels(len(x), ends).matmul(
        x, weights.reshape(-1, inputs), None if peaks is None else peaks.reshape(-1)
    )
    matrices = weights.astype(float) * (1 if peaks is None else peaks[..., None] / 127)
    for row, group in enumerate(np.repeat(np.arange(len(counts)), counts)):
        bound = 2e-5 * np.abs(x[row]).max() * np.abs(matrices[group]).sum(axis=1)
        assert (np.abs(np.asarray(found)[row] - matrices[group] @ x[row]) <= bound).all()


@pytest.mark.parametrize("rows", [3, 20])
def test_int8_sums_do_not_overflow_and_keep_zero_and_nan(rows):
    x, weights = np.ones((rows, 20000), np.float32), np.full((5, 20000), 127, np.int8)
    x[0], x[1, 77] = 0, np.nan
    native, longer = padded(x)
    found = native.matmul(longer, weights, np.ones(5, np.float32))[:3, 0]
    np.testing.assert_allclose(found, [0, np.nan, 20000], rtol=1e-5)


def test_every_float16_value_is_widened_exactly():
    weights = np.arange(2**16, dtype=np.uint16).view(np.float16)[:, None]
    native, one = padded(np.ones((1, 1), np.float32))
    np.testing.assert_array_equal(native.matmul(one, weights)[0], weights[:, 0].astype(np.float32))


@pytest.mark.parametrize("dtype", [*DTYPES, "int8"])
def test_in_a_fixed_order_a_rows_product_has_the_same_bits_in_any_company(dtype):
    x, weights = normal(41, 1300), (20 * normal(50, 1300, seed=1)).astype(jnp.dtype(dtype))
    peaks = np.ones(50, np.float32) if dtype == "int8" else None

    def last_row(count):
        native, longer = padded(x[-count:], 42 - count, fixed_order=True)
        return native.matmul(longer, weights, peaks, bfloat16=dtype == "bfloat16")[count - 1]

    assert len({np.asarray(last_row(count)).tobytes() for count in (*range(1, 15), 41)}) == 1


@some
@given(rows=st.integers(1, 9), heads=st.integers(1, 3), half=sizes, unturned=st.integers(0, 5))
@example(rows=300, heads=3, half=64, unturned=0)
def test_what_a_layer_does_between_its_products(rows, heads, half, unturned):
    dim = 2 * half + unturned
    x, gain, angles = normal(rows, 3 * heads, dim), normal(dim), 500 * normal(rows, half)
    (native, longer), wide = padded(x), x.astype(float)
    normed = wide / np.sqrt((wide**2).mean(axis=2, keepdims=True) + 0.1) * gain
    assert_close(native.rms_norm(longer, gain, 0.1), normed)
    assert_close(native.add(jnp.array(longer[:, 0]), longer[:, 1]), wide[:, 0] + wide[:, 1])

    first, second = wide[..., :half], wide[..., half : 2 * half]
    turned = (first + 1j * second) * np.exp(1j * angles.astype(float))[:, None]
    turned = np.concatenate([turned.real, turned.imag, wide[..., 2 * half :]], axis=2)
    q, k, v = native.rotate_heads(longer, native.cos_sin(padded(angles)[1]), *[heads] * 3)
    assert_close(np.concatenate([q, k], axis=1), turned[:, : 2 * heads])
    assert_close(v, wide[:, 2 * heads :], 0)

    for scale in 1, 100:
        gate, up, both = scale * first[:, 0], scale * second[:, 0], scale * longer[:, 0, : 2 * half]
        tanh = np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3))
        for gelu, share in (False, expit(gate)), (True, (1 + tanh) / 2):
            found = native.gated(both, gelu=gelu)[:rows]
            np.testing.assert_allclose(found, gate * share * up, rtol=1e-5, atol=1e-6)


specs = st.builds(
    AttentionSpec,
    kv_heads=st.integers(1, 3),
    group=st.sampled_from([1, 2, 7, 200]),
    head_dim=st.sampled_from([7, 9, 24, 64, 81]),
    page_size=st.sampled_from([1, 5, 16, 100]),
    max_seqs=st.just(6),
    dtype=st.sampled_from(DTYPES),
    scale=st.just(0.2),
    window=st.none() | st.integers(1, 150),
    soft_cap=st.sampled_from([None, 1.5, 50.0]),
    fixed_order=st.booleans(),
)


@settings(max_examples=60)
@given(specs, st.lists(st.tuples(st.integers(1, 20), st.integers(0, 400)), min_size=1, max_size=6))
def test_attention(spec, runs):
    seqs = [(count, count + before) for count, before in runs]
    common = np.minimum([0, *(before for _, before in runs[:-1])], [before for _, before in runs])
    tokens = sum(count for count, _ in runs) + 3
    case = Case.random(spec, seqs, tokens, shared=(common // spec.page_size).tolist())
    assert case.error(NativeAttention(spec)) < TOLERANCE[spec.dtype]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("window", [None, 70])
def test_in_a_fixed_order_attention_has_the_same_bits_alone_in_a_chunk_and_behind_a_prefix(
    window, dtype
):
    spec = AttentionSpec(2, 3, 40, 16, 4, dtype, 0.2, window, fixed_order=True)
    case, backend = Case.random(spec, [(90, 300), (1, 290)], 91, [0, 13]), NativeAttention(spec)

    def attend(queries, q):
        work = backend.list_work(queries, len(q))
        return np.asarray(backend.attend(q, backend.as_kv_cache(case.kv_cache), case.tables, work))

    together, (each, _, _) = attend(case.queries, case.q), case.queries.with_context(1, spec)
    for token in 0, 45, 46, 89, 90:
        alone = Queries(*np.array([[0], [1], [each.position[token]], [each.row[token]]], np.int32))
        np.testing.assert_array_equal(attend(alone, case.q[token][None])[0], together[token])


@some
@given(specs, st.lists(st.integers(-3, 9), min_size=1, max_size=8, unique=True), st.booleans())
def test_the_cache_write_stores_tokens_drops_padding_and_marks_faults_in_the_key(spec, slots, wide):
    backend, shape = NativeAttention(spec), (len(slots), spec.kv_heads, spec.head_dim)
    k, v = (normal(*shape, dtype="float32" if wide else spec.dtype, seed=seed) for seed in (0, 1))
    v[0, 0, -1] = np.inf
    expected = normal(10, 2, spec.kv_heads, spec.page_size, spec.head_dim, dtype=spec.dtype)
    kv_cache = backend.write_kv_cache(
        jnp.array(backend.as_kv_cache(expected)), k, v, np.array(slots, np.int32)
    )
    k, v = k.copy(), v.copy()
    k[0, 0, -1], v[0, 0, -1] = np.nan, 0
    for slot, key, value in zip(slots, k, v, strict=True):
        if slot >= 0:
            expected[slot // spec.page_size, :, :, slot % spec.page_size] = key, value
    found = np.asarray(kv_cache).view(expected.dtype).reshape(expected.shape)
    np.testing.assert_array_equal(found.astype(np.float32), expected.astype(np.float32))


@some
@given(
    slots=st.lists(st.integers(-1, 3), min_size=1, max_size=50).map(sorted),
    dtype=st.sampled_from(DTYPES),
    rank=st.integers(1, 40),
    inputs=sizes,
    widths=st.lists(st.integers(8, 70), min_size=1, max_size=3).map(tuple),
)
def test_adapters(slots, dtype, rank, inputs, widths):
    error = lora_reference.error(NativeProduct(4), slots, 53, dtype, rank, inputs, widths)
    assert error < lora_reference.TOLERANCE[dtype]


def sample(logits, words, positions):
    native, longer = padded(logits)
    draws = np.pad(np.column_stack([positions, words[:, :MODE]]), ((0, 2), (0, 0)))
    return [np.asarray(x)[: len(logits)] for x in native.sample(longer, draws.astype(np.int32))]


@pytest.mark.optimised
@pytest.mark.parametrize("vocab", [1, 3, 301, 5000])
def test_a_seed_draws_the_tokens_that_it_draws_on_xla(vocab):
    kinds = [{"temperature": 0}, {}, {"top_p": 0.8}, {"top_k": 9, "top_p": 0.9}, {"min_p": 0.1}]
    kinds += [{"temperature": 1e30}, {"temperature": 0.01}, {"top_p": 1e-60}]
    words = [to_words(SamplingParams(**kinds[n % 8]), n, 0, vocab) for n in range(400)]
    words, logits = np.array(words, np.int32), 3 * normal(400, vocab)
    logits[::3], logits[::7, 1::2] = logits[::3].round(), -np.inf
    logits[0, -1], logits[1, 0], logits[2] = np.nan, np.inf, -np.inf
    positions = np.arange(400, dtype=np.int32) * 37
    on_xla = jax.jit(sampler.sample, static_argnums=3)
    expected, _ = on_xla(logits, SamplingMetadata.from_words(words), positions, Mode.TOP_K)
    assert sample(logits, words, positions)[0].tolist() == expected.tolist()
    assert expected[:3].tolist() == [sampler.NO_TOKEN] * 3


@pytest.mark.parametrize("vocab", [7, 1001, 20000])
def test_top_k_and_top_p_keep_what_a_sort_keeps(vocab):
    case = cutoff_reference.CutoffCase.random(30, vocab)
    case = dataclasses.replace(case, floor=np.full(30, -np.inf, np.float32))

    def kernel(logits, floor, peak, sharpness, top_k, top_p):
        values = jnp.stack([0 * top_p] * 3 + [1 / sharpness, top_p, 0 * top_p], axis=1)
        draws = jnp.concatenate([values.view(jnp.int32), top_k[:, None]], axis=1)
        return RowKernels(30, np.array([30], np.int32)).sample(logits, draws)[1]

    assert case.error(kernel) < cutoff_reference.TOLERANCE


def _ints(*values):
    return np.array(values, np.int32)


_X, _Q, _ONE = normal(2, 8), normal(1, 1, 1, 8), _ints(1)
_POOL = np.zeros((3, 2 * 4 * 8), np.uint32)
_A, _B = normal(1, 1, 4, 8), normal(1, 8, 4)
BAD_CALLS = {
    "a narrower matrix": ("matmul", floats(2, 2), _X, _X[:, :7], _ONE),
    "a larger result": ("matmul", floats(2, 3), _X, _X, _ONE),
    "too many rows": ("matmul", floats(2, 2), _X, _X, _ints(3)),
    "groups out of order": ("matmul", floats(2, 1), _X, _X, _ints(2, 1)),
    "more groups than matrices": ("matmul", floats(2, 2), _X, _X, _ints(1, 2)),
    "int8 without peaks": ("matmul", floats(2, 2), _X, _X.astype(np.int8), _ONE),
    "integer weights": ("matmul", floats(2, 2), _X, _X.astype(np.int32), _ONE),
    "a missing array": ("matmul", floats(2, 2), _X, _X),
    "a page beyond the cache": ("attend", _Q, _Q, _POOL, _ints([3]), _ints(0, 0, 1)),
    "a negative page": ("attend", _Q, _Q, _POOL, _ints([-1]), _ints(0, 0, 1)),
    "a row beyond the tables": ("attend", _Q, _Q, _POOL, _ints([0]), _ints(1, 0, 1)),
    "a context beyond the tables": ("attend", _Q, _Q, _POOL, _ints([0]), _ints(0, 0, 5)),
    "another head size": ("attend", _Q, _Q, _POOL[:, 1:], _ints([0]), _ints(0, 0, 1)),
    "a slot beyond the cache": ("write_cache", _POOL, _POOL, _Q[0], _Q[0], _ints(12)),
    "a short gain": ("rms_norm", _Q[0], _Q[0], _ONE, _X[0, :7]),
    "an odd gate": ("gated", floats(2, 3), _X, _ONE),
    "a short addend": ("add", _X, _X, _ONE, _X[:1]),
    "too many turns": ("rotate_heads", _Q[0], _Q[0], _ONE, normal(2, 1, 5)),
    "too few sines": ("cos_sin", floats(1, 2, 8), _X, _ONE),
    "a tile past the end": ("add_adapters", _X, _X, _X, _A, _B, _ints([1], [2], [0]), _ints(8)),
    "an adapter beyond the slots": (
        "add_adapters",
        _X,
        _X,
        _X,
        _A,
        _B,
        _ints([0], [1], [1]),
        _ints(8),
    ),
    "too few settings": ("sample", (_ints(0, 0), floats(2)), _X, np.zeros((2, 6), np.int32), _ONE),
}


@pytest.mark.parametrize("case", BAD_CALLS.values(), ids=BAD_CALLS)
def test_arrays_that_do_not_fit_are_refused(case):
    kernel, like, *arrays = case
    results = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), like)
    updates = kernel in ("write_cache", "add_adapters")
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="fail the check"):
        jax.block_until_ready(call(kernel, results, *arrays, updates=updates))
