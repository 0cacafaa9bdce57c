"""Each backend against the NumPy reference: interpreted here, and compiled on a card."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxllm.runner.kernels.backends import candidates
from pallas_kernels.attention import AttentionSpec, Queries
from pallas_kernels.attention import worklist as wl
from pallas_kernels.attention.native import NativeAttention
from pallas_kernels.attention.ordered import OrderedAttention
from pallas_kernels.attention.prefixes import shared_prefixes
from pallas_kernels.attention.reference import TOLERANCE, Case, dense_attention
from pallas_kernels.attention.triton import TritonAttention
from pallas_kernels.attention.xla import XlaAttention
from tests.support import ON_XLA, on_any_card, slow_case, this_card


def spec_of(kv_heads=2, group=2, head_dim=64, dtype="float32", page_size=16, **options):
    return AttentionSpec(kv_heads, group, head_dim, page_size, 16, dtype, head_dim**-0.5, **options)


SPECS = {
    "one-head-each": spec_of(3, 1, dtype="float16"),
    "group-7": spec_of(2, 7, dtype="bfloat16"),
    "group-40": spec_of(1, 40, 32),
    "head-80-page-5": spec_of(head_dim=80, page_size=5),
    "head-96-window": spec_of(head_dim=96, dtype="bfloat16", window=50),
    "head-128": spec_of(2, 4, 128, "bfloat16"),
    "head-256-cap-window": spec_of(1, 2, 256, "bfloat16", soft_cap=1.5, window=400),
    "cap-window-float32": spec_of(soft_cap=1.5, window=300),
}
MODEL_SPECS = {
    "gpt-oss": spec_of(8, 8, dtype="bfloat16", sinks=True),
    "gpt-oss-window": spec_of(8, 8, dtype="float16", window=128, sinks=True),
    "gemma-4": dataclasses.replace(spec_of(2, 8, 512, "bfloat16"), scale=1.0),
    "head-512-float32": spec_of(1, 16, 512),
}
SINKS = np.array([[3e38, 6, -3e38, 0], [2, 200, 4, -np.inf]], np.float32)
STEPS = [
    ([(1, 1), (1, 16), (1, 17), (1, 900), (4, 500)], 16),
    ([(1, 600), (70, 70), (1, 3), (33, 450), (2, 2)], 128),
]
SINGLES = [(1, 1), (1, 16), (1, 65), (1, 900), (1, 4000)]
BACKENDS = {
    **({} if ON_XLA else {"native": NativeAttention}),
    "xla": XlaAttention,
    "xla-as-on-a-card": lambda spec: XlaAttention(spec, on_gpu=True),
    "triton": lambda spec: TritonAttention(spec, cores=4, interpret=True),
}


def on_card(name, spec):
    found = candidates(spec, this_card())
    if name not in found:
        pytest.skip(f"{name} does not serve this shape on this card")
    return found[name]


def assert_pictures_see_themselves(make, spec):
    """Two prompts with three pictures, of which one began in the prefix cache, beside a decode."""
    seqs, blocks = [(1, 90), (83, 200), (40, 40)], np.array([[1, 9], [12, 82], [89, 124]], np.int32)
    case, spec = Case.random(spec, seqs, 128), dataclasses.replace(spec, two_way=True)
    queries, expected = case.queries, case.expected.copy()
    for start, stop in blocks:
        run = np.searchsorted(queries.start, start, side="right") - 1
        shift = queries.position[run] - queries.start[run]
        for token in range(start, stop):
            seen = np.arange(max(token + shift + 1 - (spec.window or 999), 0), stop + shift)
            kv = case.kv_cache[case.tables[queries.row[run], seen // 16], :, :, seen % 16]
            whole = dataclasses.replace(spec, causal=False, window=None)
            expected[token] = dense_attention(whole, case.q[token : token + 1], kv)[0]
    case = dataclasses.replace(case, queries=queries.with_two_way(blocks), expected=expected)
    backend = make(spec).with_extra_runs(8)
    assert case.error(backend) < TOLERANCE[spec.dtype]


@pytest.mark.parametrize("window", [None, 37])
@pytest.mark.parametrize("name", [slow_case(name) for name in BACKENDS])
def test_the_tokens_of_a_picture_see_each_other(name, window):
    assert_pictures_see_themselves(BACKENDS[name], spec_of(window=window))


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 37])
@pytest.mark.parametrize("name", ["mosaic", "wgmma", "triton"])
def test_the_tokens_of_a_picture_see_each_other_on_this_card(name, window):
    spec = spec_of(dtype="float16", window=window)
    assert_pictures_see_themselves(lambda spec: on_card(name, spec), spec)


def test_the_reference_agrees_with_jax_dense_attention():
    rng, spec = np.random.default_rng(0), spec_of(window=5)
    q, kv = rng.normal(size=(12, 2, 2, 64)), rng.normal(size=(12, 2, 2, 64))
    with jax.default_matmul_precision("highest"):
        expected = jax.nn.dot_product_attention(
            q.reshape(12, 4, 64), kv[:, 0], kv[:, 1], is_causal=True, local_window_size=(4, 0)
        )
    found = dense_attention(spec, q[7:], kv).reshape(5, 4, 64)
    np.testing.assert_allclose(found, expected[7:], atol=1e-5)


@pytest.mark.parametrize(
    ("backend", "shape"),
    [
        # The slowest two backends take turns in the quick tests.
        slow_case(backend, shape) if n > len(BACKENDS) - 3 and (n + m) % 2 else (backend, shape)
        for n, backend in enumerate(BACKENDS)
        for m, shape in enumerate(SPECS)
    ],
)
def test_matches_the_reference(backend, shape):
    spec = SPECS[shape]
    for seqs, tokens in STEPS:
        assert (
            Case.random(spec, seqs, tokens).error(BACKENDS[backend](spec)) < TOLERANCE[spec.dtype]
        )


def test_the_reference_weighs_a_sink_as_it_is_beside_scaled_and_capped_scores():
    spec = dataclasses.replace(spec_of(1, 2, 1, soft_cap=2.0, sinks=True), scale=0.5)
    kv = np.array([[1.0, 10.0], [3.0, 20.0]]).reshape(2, 2, 1, 1)
    found = dense_attention(spec, np.ones((1, 1, 2, 1)), kv, np.array([[3.0, -1.0]]))
    weights = np.exp(2 * np.tanh([0.25, 0.75]))
    expected = weights @ [10, 20] / (weights.sum() + np.exp([3, -1]))
    np.testing.assert_allclose(found.reshape(2), expected)


@pytest.mark.parametrize("backend", BACKENDS)
def test_sinks_count_once_in_split_and_shared_contexts_and_may_have_any_size(backend):
    spec = spec_of(2, 4, 32, soft_cap=1.5, sinks=True)
    seqs, shared = [(1, 1), (1, 900), (40, 440), (2, 9)], [0, 0, 20, 0]
    case = Case.random(spec, seqs, 48, shared, SINKS)
    assert case.error(BACKENDS[backend](spec)) < TOLERANCE[spec.dtype]


@pytest.mark.parametrize("backend", [OrderedAttention, *([] if ON_XLA else [NativeAttention])])
def test_in_a_fixed_order_sinks_leave_a_token_the_same_bits_alone_and_in_a_chunk(backend):
    spec = spec_of(2, 4, 32, window=128, fixed_order=True, sinks=True)
    attention, case = backend(spec), Case.random(spec, [(20, 200)], 20, sinks=SINKS)
    alone = Queries(*np.array([[0], [1], [187], case.queries.row], np.int32))
    attend, kv_cache = jax.jit(attention.attend), attention.as_kv_cache(case.kv_cache)
    chunk, single = (
        attend(q, kv_cache, case.tables, attention.list_work(queries, 20), SINKS)
        for q, queries in ((case.q, case.queries), (np.roll(case.q, -7, axis=0), alone))
    )
    assert case.error_of(chunk) < TOLERANCE[spec.dtype]
    np.testing.assert_array_equal(single[0], chunk[7])


@pytest.mark.slow
@pytest.mark.parametrize("shape", MODEL_SPECS)
@pytest.mark.parametrize("backend", BACKENDS)
def test_the_shapes_of_gpt_oss_and_gemma_4(backend, shape):
    spec = MODEL_SPECS[shape]
    for seqs, tokens in [STEPS[1], (SINGLES[:4], 6)]:
        case = Case.random(spec, seqs, tokens)
        assert case.error(BACKENDS[backend](spec)) < TOLERANCE[spec.dtype]


@pytest.mark.parametrize("on_gpu", [False, True])
def test_the_fixed_order_matches_the_reference(on_gpu):
    spec = dataclasses.replace(SPECS["cap-window-float32"], page_size=5, fixed_order=True)
    assert (
        Case.random(spec, *STEPS[1]).error(OrderedAttention(spec, on_gpu)) < TOLERANCE[spec.dtype]
    )


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_encoders_tokens_see_their_whole_sequence(backend):
    spec = spec_of(2, 1, 32, causal=False)
    case = Case.random(spec, [(n, n) for n in (1, 300, 17, 2)], 384)
    assert case.error(BACKENDS[backend](spec)) < TOLERANCE[spec.dtype]


@pytest.mark.gpu
@pytest.mark.parametrize("spec", (SPECS | MODEL_SPECS).values(), ids=SPECS | MODEL_SPECS)
@pytest.mark.parametrize("backend", ["mosaic", "wgmma", "triton", on_any_card("xla")])
def test_matches_the_reference_on_a_card(backend, spec):
    if spec.dtype == "bfloat16":
        spec = dataclasses.replace(spec, dtype=this_card().fast_dtype(None))
    for seqs, tokens in [*STEPS, (SINGLES, 16), ([(1, 9000), (700, 1500), (300, 300)], 1024)]:
        assert Case.random(spec, seqs, tokens).error(on_card(backend, spec)) < TOLERANCE[spec.dtype]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["mosaic", "wgmma", "triton", on_any_card("xla")])
def test_writes_and_reads_past_two_to_the_31_elements(name):
    spec = spec_of(8, 4, 128, "float16")
    backend, pages = on_card(name, spec), 2**16 + 64
    rng = np.random.default_rng(0)
    q, kv = (rng.normal(size=s).astype(np.float16) for s in ((64, 8, 4, 128), (64, 2, 8, 128)))
    tables = np.array([[pages - 1, 3, 2**16 + 1, 2**16 - 1]], np.int32)
    slots = (tables[0, :, None] * 16 + np.arange(16)).reshape(-1)
    kv_cache = jnp.zeros(backend.kv_cache_type(pages).shape, backend.kv_cache_type(pages).dtype)
    assert kv_cache.size > 2**31
    kv_cache = jax.jit(backend.scatter, donate_argnums=0)(kv_cache, kv, slots)
    work = backend.list_work(Queries(*np.array([[0], [64], [0], [0]], np.int32)), 64)
    out = jax.jit(backend.attend)(q, kv_cache, tables, work)
    np.testing.assert_allclose(np.asarray(out, np.float64), dense_attention(spec, q, kv), atol=1e-2)


@pytest.mark.parametrize("backend", BACKENDS)
def test_nan_in_one_sequence_spares_the_others(backend):
    spec = spec_of()
    case = Case.random(spec, [(1, 200), (5, 90), (1, 70), (3, 40)], 16)
    kv_cache = case.kv_cache.copy()
    kv_cache[case.tables[case.queries.row[2:], 0]] = np.nan
    healthy = dataclasses.replace(case, kv_cache=kv_cache, expected=case.expected[:6])
    assert healthy.error(BACKENDS[backend](spec)) < TOLERANCE["float32"]


@pytest.mark.parametrize("backend", ["xla", "triton"])
def test_write_stores_tokens_and_drops_padding(backend):
    attention = BACKENDS[backend](spec_of(dtype="bfloat16"))
    kv = np.random.default_rng(0).normal(size=(3, 2, 2, 64)).astype(jnp.bfloat16)
    empty = attention.kv_cache_type(4)
    kv_cache = attention.scatter(jnp.zeros(empty.shape, empty.dtype), kv, jnp.array([35, -1, 0]))
    expected = np.zeros((4, 2, 2, 16, 64), jnp.bfloat16)
    expected[2, :, :, 3], expected[0, :, :, 0] = kv[0], kv[2]
    np.testing.assert_array_equal(kv_cache, attention.as_kv_cache(expected))


sequences = st.lists(st.tuples(st.integers(1, 8), st.integers(0, 20000)), min_size=1, max_size=16)


def queries_of(seqs):
    counts, before = np.array(seqs, np.int32).T
    rows = np.arange(len(seqs), dtype=np.int32)
    return Queries(np.cumsum(counts, dtype=np.int32) - counts, counts, before, rows)


@settings(max_examples=300)
@given(sequences, st.sampled_from([None, 7, 900]), st.sampled_from([1, 5]), st.integers(1, 600))
def test_the_work_list_covers_each_context_once_and_stays_in_bounds(seqs, window, tile, programs):
    queries = queries_of(seqs)
    layout = wl.WorkList(spec_of(window=window), int(queries.length.sum()), tile, 64, programs)
    items, merges = layout.split(layout.fill(queries))
    assert not items[layout.max_parts :, wl.IS_PART].any()
    assert merges[:, wl.PARTS].max(initial=0) <= wl.MAX_PARTS
    for start, count, before, row in zip(*queries, strict=True):
        for token, position in zip(
            range(start, start + count), range(before, before + count), strict=True
        ):
            first, length = items[:, wl.START], items[:, wl.LENGTH]
            [mine] = np.nonzero((first <= token) & (token < first + length))
            low, high = items[mine, wl.LOW], items[mine, wl.HIGH]
            oldest = max(position + 1 - (window or 10**6), 0)
            assert (items[mine, wl.ROW] == row).all()
            assert (low[1:] == high[:-1]).all()
            assert (low < high).all()
            assert oldest - 16 - tile < low[0] <= oldest <= position < high[-1] <= before + count
            if items[mine[0], wl.IS_PART]:
                assert [first[mine[0]], length[mine[0]], mine[0], len(mine)] in merges.tolist()
            else:
                assert len(mine) == 1


def test_the_xla_loop_follows_the_real_contexts():
    """One long context among short ones adds its own spans, not the batch times as many."""
    backend = XlaAttention(spec_of())
    span = backend._sweeps(16)[0].span

    def items(seqs):
        return backend.list_work(queries_of(seqs), 16).reshape(9, -1)[-1].max()

    assert items([(1, 3)] * 16) == 16
    assert items([(1, 3)] * 15 + [(1, 100 * span - 1)]) == 15 + 100


@pytest.mark.parametrize("name", ["group-7", "head-80-page-5", "cap-window-float32"])
@pytest.mark.parametrize("backend", ["xla", "xla-as-on-a-card"])
def test_sequences_that_share_their_first_pages(backend, name):
    spec = SPECS[name]
    seqs = [(1, 400), (40, 440), (1, 321), (9, 330), (1, 90), *[(1, 500)] * 9, (30, 350), (2, 9)]
    case = Case.random(spec, seqs, 96, shared=[0, 20, 20, 14, 0, 0, *[25] * 8, 21, 0])
    assert case.error(BACKENDS[backend](spec)) < TOLERANCE[spec.dtype]


@pytest.mark.parametrize(
    ("shared", "lengths"),
    [
        ([0, 40, 40, 0, 9, 0], [640, 640, 640, 144, 144, 0]),
        ([0, 40, 40, 5, 30, 30], [640, 640, 640, 480, 480, 480]),  # Questions after one prompt.
        ([0, 30, 30, 31, 30, 30], [480] * 6),
        ([0, 3, 3, 3, 3, 3], None),
    ],
)
def test_the_groups_that_save_the_most_are_found(shared, lengths):
    case = Case.random(spec_of(), [(2, 650)] * 6, 12, shared)
    found = shared_prefixes(spec_of(), case.queries, case.tables)
    assert (found and found.lengths.tolist()) == lengths


def test_the_xla_loop_reads_a_shared_prefix_once():
    backend = XlaAttention(spec_of())
    case = Case.random(backend.spec, [(1, 650)] * 16, 16, shared=[0] + [40] * 15)
    singles, runs = backend._sweeps(16)
    ends = backend.list_work(case.queries, 16, case.tables).reshape(9, -1)[-1]
    assert (ends[singles.max_tiles - 1], ends[-1]) == (16, 640 // runs.span)
