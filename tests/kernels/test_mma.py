"""The Mosaic kernel on `mma`: its numbers and races under the interpreter, and its builds."""

import dataclasses

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.cross_compile import TARGETS, compile_for
from pallas_kernels.attention import AttentionSpec, Queries
from pallas_kernels.attention import worklist as wl
from pallas_kernels.attention.mma import MmaAttention, Tiling, kernels
from pallas_kernels.attention.mma.plan import SLOTS, TALLEST
from pallas_kernels.attention.reference import TOLERANCE, Case, dense_attention
from pallas_kernels.compiling import jit
from pallas_kernels.mosaic.copies import Copies
from tests.support import SIMULATED, needs_cuda_plugin, needs_mosaic, slow_case, this_card

pytestmark = needs_mosaic

MIXED = [(1, 300), (37, 60), (3, 19), (1, 1)]  # Each sequence's (queries, context).


def spec_of(kv_heads=1, group=4, head_dim=64, page_size=16, dtype="float16", **options):
    return AttentionSpec(kv_heads, group, head_dim, page_size, 4, dtype, head_dim**-0.5, **options)


def part_counts(backend, case):
    plan = backend.plan(tokens := len(case.q))
    work = backend.list_work(case.queries, tokens, case.tables)
    return work[plan.count_list : plan.slot_list].clip(min=1).tolist()


def case_of(spec, seqs):
    return Case.random(spec, seqs, tokens=sum(queries for queries, _ in seqs) + 1)


@pytest.mark.parametrize(
    ("spec", "choice", "seqs"),
    [
        (spec_of(2, 2, 128, dtype="bfloat16"), 0, [(1, 400), (1, 128), (1, 77)]),
        (spec_of(group=7), 1, MIXED),
        (spec_of(group=3, head_dim=96, window=40, soft_cap=2.0), 0, [(30, 200), (1, 90)]),
        (spec_of(group=1, head_dim=32, causal=False), 0, [(70, 70), (1, 1), (17, 17)]),
        slow_case(spec_of(window=150, page_size=8), 1, [(2, 333)]),
        slow_case(spec_of(group=1, head_dim=80, page_size=128), 0, [(1, 203), (9, 9)]),
        slow_case(spec_of(group=2, head_dim=256, page_size=48), 1, MIXED),
        slow_case(spec_of(2, 66, 16), 0, [(3, 70)]),
        slow_case(spec_of(window=70, fixed_order=True), 0, MIXED),
    ],
    ids=[
        "decode",
        "mixed",
        "window-cap",
        "encoder",
        "split-window",
        "large-pages",
        "wide",
        "large-group",
        "fixed",
    ],
)
def test_matches_the_reference_without_races(spec, choice, seqs, races):
    backend = MmaAttention(spec, cores=3, choice=choice, interpret=True)
    assert case_of(spec, seqs).error(backend) < TOLERANCE[spec.dtype]
    assert races == [False]


@pytest.mark.parametrize(
    ("kv_heads", "group", "capability", "seqs"),
    [
        (1, 16, 89, [(1, 21)]),
        slow_case(1, 8, 90, [(1, 300), (1, 33)]),
        slow_case(4, 8, 89, [(1, 200), (1, 1)]),
        slow_case(2, 4, 80, [(11, 50), (1, 17)]),
        slow_case(2, 8, 90, [(6, 70)]),
    ],
)
def test_a_head_of_512_matches_the_reference_without_races(
    kv_heads, group, capability, seqs, races
):
    spec = dataclasses.replace(spec_of(kv_heads, group, 512, dtype="bfloat16"), scale=1.0)
    backend = MmaAttention(spec, capability, cores=3, interpret=True)
    assert case_of(spec, seqs).error(backend) < TOLERANCE[spec.dtype]
    assert races == [False]


def test_a_long_context_is_split_into_more_parts_than_the_merge_takes_at_once(races):
    spec = spec_of(group=2)
    backend = MmaAttention(spec, cores=3, tiling=Tiling(16, 32, 2, min_span=32), interpret=True)
    case = Case.random(spec, [(1, 350)], tokens=1)
    assert part_counts(backend, case) == [11]
    assert case.error(backend) < TOLERANCE[spec.dtype]
    assert races == [False]


@pytest.mark.parametrize(("kv_heads", "group", "head_dim"), [(2, 3, 64), slow_case(1, 66, 16)])
def test_sinks_count_once_whether_or_not_a_context_is_split(kv_heads, group, head_dim, races):
    spec = spec_of(kv_heads, group, head_dim, sinks=True)
    backend = MmaAttention(spec, cores=3, tiling=Tiling(16, 32, 2, min_span=32), interpret=True)
    sinks = np.resize(np.float32([3e38, 4, -3e38, 2, 200, 0, 5]), (kv_heads, group))
    case = Case.random(spec, [(1, 90), (1, 9)], 2, sinks=sinks)
    assert part_counts(backend, case) == [3, 1]
    assert case.error(backend) < TOLERANCE[spec.dtype]
    assert races == [False]


@pytest.mark.parametrize(("tokens", "changes"), [(4, {"sinks": True}), slow_case(16, {"group": 7})])
def test_sequences_read_a_shared_prefix_together(tokens, changes, races):
    spec = spec_of(**changes)
    seqs = [(1, 200), (1, 193), (1, 215), (1, 20)] if tokens == 4 else [(4, 200), (3, 199)] * 2
    case = Case.random(spec, seqs, tokens, [0, 12, 12, 0])
    backend = MmaAttention(spec, cores=1, interpret=True)
    form = backend.form_for(case.queries, tokens, case.tables)
    assert form in backend.forms(tokens) and form.shares == (tokens == 4)
    assert min(part_counts(form, case)[:3]) == 2
    assert case.error(backend) < TOLERANCE[spec.dtype]
    assert races == [False]


def test_nan_in_one_sequence_spares_its_neighbour_in_the_same_rows():
    spec = spec_of()
    case = case_of(spec, [(2, 40), (3, 20)])
    kv_cache, q = case.kv_cache.copy(), case.q.copy()
    kv_cache[case.tables[case.queries.row[1], 0]] = q[2:] = np.nan
    healthy = dataclasses.replace(case, kv_cache=kv_cache, q=q, expected=case.expected[:2])
    assert healthy.error(MmaAttention(spec, cores=1, interpret=True)) < TOLERANCE[spec.dtype]


def test_in_a_fixed_order_a_token_has_the_same_bits_alone_and_in_a_chunk():
    spec = spec_of(group=2, window=100, fixed_order=True)
    backend, case = MmaAttention(spec, interpret=True), Case.random(spec, [(20, 200)], 20)
    alone = Queries(*np.array([[3], [1], [187], case.queries.row], np.int32))
    chunk, single = (
        jax.jit(backend.attend)(q, case.kv_cache, case.tables, backend.list_work(queries, 20))
        for q, queries in ((case.q, case.queries), (np.roll(case.q, -4, axis=0), alone))
    )
    assert case.error_of(chunk) < TOLERANCE[spec.dtype]
    np.testing.assert_array_equal(single[3], chunk[7])


def error_on_this_card(stages):
    """The contexts end in the first block, within one turn of the ring, and after it."""
    spec, card = spec_of(), this_card()
    backend = MmaAttention(spec, card.capability, tiling=Tiling(16, 32, stages, min_span=1024))
    return Case.random(spec, [(1, 170), (1, 40), (1, 3)], 3).error(backend)


@pytest.mark.gpu
@pytest.mark.parametrize("stages", [2, 3, 4])
def test_a_block_is_read_only_once_it_has_arrived(stages):
    assert error_on_this_card(stages) < TOLERANCE["float16"]


@pytest.mark.gpu
@pytest.mark.skipif(not SIMULATED, reason="a real card may finish a copy that nothing awaits")
def test_one_copy_too_many_in_flight_is_noticed(monkeypatch):
    if this_card().capability not in (80, 89):
        pytest.skip("only cp.async is awaited by a count")
    monkeypatch.setattr(kernels, "copies_for", lambda _, stages, count: Copies(stages, count + 1))
    assert np.isnan(error_on_this_card(5))


def tallest_case(spec):
    """A long tile and a lone token are each split. Late keys score far above the early ones."""
    case = Case.random(spec, [(33, 270), (1, 200), (9, 9)], 44)
    kv_cache, table = case.kv_cache.copy(), case.tables[case.queries.row[0]]
    kv_cache[table[[3, 7, 15]], 0] *= 6
    kv = kv_cache[table[np.arange(270) // 16], :, :, np.arange(270) % 16]
    expected = [dense_attention(spec, case.q[:33], kv, case.sinks), case.expected[33:]]
    return dataclasses.replace(case, kv_cache=kv_cache, expected=np.concatenate(expected))


TALLEST_TILING = Tiling(TALLEST, 32, 3, min_span=96)


@pytest.mark.slow
def test_the_tallest_tiles_match_the_reference_without_races(races):
    spec = spec_of(head_dim=128, sinks=True)
    backend = MmaAttention(spec, 80, cores=2, tiling=TALLEST_TILING, interpret=True)
    assert set(part_counts(backend, case := tallest_case(spec))[:34]) == {2, 3}
    assert case.error(backend) < TOLERANCE[spec.dtype]
    assert races == [False]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "changes",
    [
        {"head_dim": 128, "sinks": True},
        {"head_dim": 128, "group": 7, "window": 150, "soft_cap": 30.0, "dtype": "bfloat16"},
        {"group": 48},
        {"head_dim": 112, "group": 1},
    ],
)
def test_the_tallest_tiles_on_a_card(changes):
    if (capability := this_card().capability) < 80:
        pytest.skip("a T4's registers have no room for them")
    spec = spec_of(**changes)
    backend = MmaAttention(spec, capability, tiling=TALLEST_TILING)
    assert tallest_case(spec).error(backend) < TOLERANCE[spec.dtype]


@pytest.mark.parametrize(
    ("heads", "tokens", "changes", "rows"),
    [
        (32, 8192, {}, 128),
        (32, 256, {}, 64),  # There would be fewer programs than multiprocessors.
        (4, 8192, {}, 64),  # The check on first use would not have seen taller ones.
        (32, 8192, {"fixed_order": True}, 64),
    ],
)
def test_only_steps_that_fill_the_card_with_them_get_the_tallest_tiles(
    heads, tokens, changes, rows
):
    assert MmaAttention(spec_of(heads // 4, **changes)).plan(tokens).rows == rows


@pytest.mark.parametrize("on_card", [slow_case(False), pytest.param(True, marks=pytest.mark.gpu)])
def test_no_bit_depends_on_which_program_merges(on_card):
    spec, where = spec_of(2), {"capability": this_card().capability} if on_card else {}
    tiling = Tiling(32, 32, 2, min_span=32)
    backend = MmaAttention(spec, cores=6, tiling=tiling, interpret=not on_card, **where)
    case = Case.random(spec, [(2, 200), (1, 193), (3, 290)], 6, [0, 8, 8])
    work = backend.list_work(case.queries, 6, case.tables)
    assert min(part_counts(backend, case)) > 2

    @jit
    def attend(*works):  # Calls in one program must not share their counters.
        return [backend.attend(case.q, case.kv_cache, case.tables, each) for each in works]

    shuffled = work.copy()
    items = shuffled[: backend.plan(6).first_list].reshape(-1, wl.ITEM_FIELDS)
    np.random.default_rng(0).shuffle(items)
    first, second = attend(work, shuffled)
    assert case.error_of(first) < TOLERANCE[spec.dtype]
    np.testing.assert_array_equal(first, second)


def test_a_t4s_copies_and_maxima_under_the_interpreter(races):
    spec = spec_of(group=7, sinks=True)
    backend = MmaAttention(spec, 75, cores=3, interpret=True)
    assert case_of(spec, MIXED).error(backend) < TOLERANCE[spec.dtype]
    assert races == [False]


sequences = st.lists(st.tuples(st.integers(1, 40), st.integers(0, 9000)), min_size=1, max_size=4)


@settings(max_examples=100)
@given(
    sequences,
    st.sampled_from([1, 7, 66]),
    st.sampled_from([None, 900]),
    st.integers(1, 132),
    st.lists(st.integers(0, 600), min_size=4, max_size=4),
)
def test_each_token_has_a_slot_for_each_part_of_its_whole_context(
    seqs, group, window, cores, shared
):
    counts, before = np.array(seqs, np.int32).T
    starts, tokens = np.cumsum(counts, dtype=np.int32) - counts, int(counts.sum()) + 1
    backend = MmaAttention(spec_of(group=group, window=window), cores=cores)
    tables = np.arange(4 * 600).reshape(4, -1)
    for row in 1, 2, 3:
        tables[row, : shared[row]] = tables[row - 1, : shared[row]]
    work = backend.list_work(Queries(starts, counts, before, np.arange(len(seqs))), tokens, tables)
    plan = backend.plan(tokens)
    assert work.shape == (backend.work_size(tokens),) and work.dtype == np.int32
    items = work[: plan.first_list].reshape(-1, wl.ITEM_FIELDS)
    firsts, parts = work[plan.first_list : plan.slot_list].reshape(2, -1)
    positions = np.concatenate([b + np.arange(n) for n, b in seqs])
    assert parts.sum() <= plan.slots and (firsts == np.cumsum(parts) - parts).all()
    assert items[:, wl.LENGTH].max() <= plan.tile
    for token, position in enumerate(positions):
        index = token - items[:, wl.START]
        [item] = np.nonzero((index >= 0) & (index < items[:, wl.LENGTH]))
        assert (items[item, wl.IS_PART] == (len(item) > 1)).all()
        if len(item) > 1:
            slots = work[plan.slot_list + items[item, SLOTS] + index[item]]
            assert sorted(slots - firsts[token]) == [*range(parts[token])]
        mine, own = (
            items[item[np.argsort(items[item, wl.LOW])]],
            np.searchsorted(starts, token, "right") - 1,
        )
        for low, high, its in mine[:, [wl.LOW, wl.HIGH, wl.ROW]]:
            assert (tables[its] == tables[own])[low // 16 : -(-high // 16)].all()
        assert (mine[1:, wl.LOW] == mine[:-1, wl.HIGH]).all() and not mine[0, wl.LOW] % plan.chunk
        assert mine[0, wl.LOW] <= max(position + 1 - (window or 10**6), 0)
        assert position < mine[-1, wl.HIGH]
    assert parts[-1] == 0


SHAPES = {
    "llama": {"head_dim": 128, "dtype": "bfloat16"},
    "qwen3": {"head_dim": 128, "group": 2, "dtype": "bfloat16"},
    "mistral": {"head_dim": 128, "window": 4096},
    "qwen-0.5b": {"group": 7},
    "gemma": {"head_dim": 256, "group": 2, "window": 4096, "soft_cap": 50.0},
    "encoder": {"head_dim": 32, "group": 1, "causal": False},
    "head-160": {"head_dim": 160},
    "head-80": {"head_dim": 80, "group": 1},
    "head-96-page-8": {"head_dim": 96, "page_size": 8},
    "group-48": {"head_dim": 128, "group": 48},
    "gpt-oss": {"group": 8, "dtype": "bfloat16", "window": 128, "sinks": True},
    "gemma-4": {"head_dim": 512, "group": 8, "dtype": "bfloat16"},
}


@pytest.mark.slow  # The quick builds are those of whole steps.
@needs_cuda_plugin
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("target", TARGETS)
def test_every_tiling_compiles_without_spills(target, shape):
    spec, of = dataclasses.replace(spec_of(8, **SHAPES[shape]), max_seqs=256), jax.ShapeDtypeStruct
    spec = dataclasses.replace(spec, dtype="float16") if target == "t4" else spec
    for backend in MmaAttention(spec, TARGETS[target].sm, TARGETS[target].cores).variants():
        kv_cache = backend.kv_cache_type(2**32 // spec.page_bytes + 1)
        assert kv_cache.size > 2**31
        for tokens in 64, *([] if backend.choice else [257]), 2048:
            q = of((tokens, spec.kv_heads, spec.group, spec.head_dim), spec.dtype)
            ints = of((256, 512), "int32"), of((backend.work_size(tokens),), "int32")
            sinks = of(q.shape[1:3], "float32") if spec.sinks else None
            build = compile_for(target, backend.attend, q, kv_cache, *ints, sinks)
            assert build.launches == 2  # The other makes the zeros.
            assert not build.copies_of(kv_cache)
            assert not any(build.usage(name).spill_bytes for name in build.ptx)
            [ptx] = [text for name, text in build.ptx.items() if "paged_attention" in name]
            copy = {"h100": "cp.async.bulk.tensor", "t4": "ld.global.v"}.get(
                target, "cp.async.wait"
            )
            assert "mma.sync" in ptx and copy in ptx


@pytest.mark.parametrize(
    "changes", [{"dtype": "float32"}, {"head_dim": 72}, {"head_dim": 384}, {"page_size": 4}]
)
def test_says_why_a_spec_is_not_served(changes):
    [value] = changes.values()
    with pytest.raises(ValueError, match=str(value)):
        MmaAttention(spec_of(**changes))
