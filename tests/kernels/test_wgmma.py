"""The Hopper kernel: its numbers and races under the interpreter, its build for an H100."""

import dataclasses
from typing import Any

import jax
import numpy as np
import pytest

from benchmarks.cross_compile import compile_for
from pallas_kernels.attention import worklist as wl
from pallas_kernels.attention.base import AttentionSpec
from pallas_kernels.attention.reference import TOLERANCE, Case
from pallas_kernels.attention.wgmma import SHARED_BYTES, Tiling, WgmmaAttention
from tests.support import needs_cuda_plugin, needs_mosaic, slow_case

pytestmark = needs_mosaic
needs_interpreter = pytest.mark.skipif(
    jax.__version_info__ < (0, 12, 1), reason="Mosaic's interpreter runs this from JAX 0.12.1"
)

ONE = Tiling(consumers=1, block=64, stages=3, min_span=64)
TWO = Tiling(consumers=2, block=64, stages=2, min_span=64)
MIXED = [(1, 300), (37, 60), (3, 19), (1, 1)]  # Each sequence's (queries, context).


def make_spec(**changes: Any) -> AttentionSpec:
    spec = AttentionSpec(
        kv_heads=2, group=4, head_dim=64, page_size=16, max_seqs=4, dtype="float16", scale=0.125
    )
    return dataclasses.replace(spec, **changes)


def check(backend: WgmmaAttention, case: Case) -> None:
    assert case.error(backend) < TOLERANCE[backend.spec.dtype]


@needs_interpreter
@pytest.mark.parametrize(
    ("spec", "tiling", "seqs"),
    [
        (make_spec(head_dim=128, dtype="bfloat16"), None, [(1, 600), (1, 128), (1, 77)]),
        (make_spec(group=7), TWO, MIXED),
        (make_spec(group=3, head_dim=96, window=40, soft_cap=2.0), None, [(50, 200), (1, 90)]),
        (make_spec(kv_heads=1, window=150, page_size=8), TWO, [(30, 333)]),
        (make_spec(group=1, head_dim=80, page_size=128), ONE, [(1, 203), (9, 9)]),
        (make_spec(kv_heads=1, group=2, head_dim=256), None, MIXED),
        (make_spec(kv_heads=1, group=66), dataclasses.replace(TWO, persistent=False), [(3, 70)]),
    ],
    ids=["decode", "mixed", "window-cap", "split-window", "large-pages", "wide", "large-group"],
)
def test_matches_reference_without_races(
    spec: AttentionSpec, tiling: Tiling | None, seqs: list[tuple[int, int]], races: list[bool]
) -> None:
    case = Case.random(spec, seqs, tokens=sum(queries for queries, _ in seqs) + 1)
    check(WgmmaAttention(spec, cores=3, tiling=tiling, interpret=True), case)
    assert races == [False, False]


@needs_interpreter
def test_merges_more_parts_than_one_batch(races: list[bool]) -> None:
    spec = make_spec(kv_heads=1, group=2)
    backend = WgmmaAttention(spec, cores=3, tiling=ONE, interpret=True)
    case = Case.random(spec, [(1, 700)], tokens=1)
    work = backend.list_work(case.queries, 1)
    items = work[: work[-1] * wl.ITEM_FIELDS].reshape(-1, wl.ITEM_FIELDS)
    assert np.count_nonzero(items[:, wl.IS_PART]) == 11
    check(backend, case)
    assert races == [False, False]


@needs_interpreter
@pytest.mark.parametrize(("group", "tiling"), [(3, ONE), slow_case(8, TWO), slow_case(66, ONE)])
def test_sinks_count_once_whether_or_not_a_context_is_split(
    group: int, tiling: Tiling, races: list[bool]
) -> None:
    spec = make_spec(group=group, sinks=True)
    backend = WgmmaAttention(spec, cores=3, tiling=tiling, interpret=True)
    sinks = np.resize(np.float32([3e38, 4, -3e38, 2, 200, 0, 5]), (2, group))
    seqs = [(1, 128), (10 if tiling == TWO else 2, 12)]
    case = Case.random(spec, seqs, 12, sinks=sinks)
    items = backend.list_work(case.queries, 12)[: 3 * wl.ITEM_FIELDS].reshape(3, -1)
    assert items[:, wl.IS_PART].tolist() == [1, 1, 0]
    check(backend, case)
    assert races == [False, False]


@needs_cuda_plugin
@pytest.mark.parametrize(
    ("changes", "tokens"),
    [
        ({"head_dim": 128, "dtype": "bfloat16"}, 64),
        ({"head_dim": 128, "dtype": "bfloat16"}, 2048),
        ({"head_dim": 256, "group": 2, "window": 4096, "soft_cap": 50.0}, 2048),
        ({"head_dim": 80, "group": 1}, 1),
        slow_case({"group": 8, "sinks": True}, 64),
        slow_case({"group": 8, "window": 128, "sinks": True}, 2048),
    ],
    ids=["decode", "prefill", "wide", "one-token", "sinks-decode", "sinks-prefill"],
)
def test_compiles_for_h100(changes: dict[str, Any], tokens: int) -> None:
    spec = make_spec(kv_heads=8, max_seqs=256, **changes)
    backend = WgmmaAttention(spec)
    kv_cache = backend.kv_cache_type(200_000)
    assert kv_cache.size > 2**31
    build = compile_for(
        "h100",
        backend.attend,
        jax.ShapeDtypeStruct((tokens, spec.kv_heads, spec.group, spec.head_dim), spec.dtype),
        kv_cache,
        jax.ShapeDtypeStruct((spec.max_seqs, 512), "int32"),
        jax.ShapeDtypeStruct((backend.work_size(tokens),), "int32"),
        jax.ShapeDtypeStruct((spec.kv_heads, spec.group), "float32") if spec.sinks else None,
    )
    assert not build.copies_of(kv_cache)
    assert len(build.thunks.strip().splitlines()) == 2
    assert not any(build.usage(name).spill_bytes for name in build.ptx)
    [name] = [name for name in build.ptx if "paged_attention" in name]
    assert "wgmma.mma_async" in build.ptx[name]
    if backend.tiling_for(tokens).consumers == 2:
        # With fewer at launch, the consumers would wait for their registers forever.
        assert build.usage(name).registers == 168


@pytest.mark.parametrize("tokens", [1, 2048])
@pytest.mark.parametrize("head_dim", range(64, 257, 16))
def test_default_tilings_fit_shared_memory(head_dim: int, tokens: int) -> None:
    tiling = WgmmaAttention(make_spec(head_dim=head_dim)).tiling_for(tokens)
    assert tiling.shared_bytes(head_dim) <= SHARED_BYTES


@pytest.mark.parametrize(
    "changes", [{"dtype": "float32"}, {"head_dim": 72}, {"head_dim": 512}, {"page_size": 4}]
)
def test_says_why_a_spec_is_not_served(changes: dict[str, Any]) -> None:
    spec, [value] = make_spec(**changes), changes.values()
    assert str(value) in (WgmmaAttention.why_unsupported(spec) or "")
    with pytest.raises(ValueError, match=str(value)):
        WgmmaAttention(spec)


def test_refuses_a_tiling_that_overflows_shared_memory() -> None:
    with pytest.raises(ValueError, match="shared memory"):
        WgmmaAttention(make_spec(head_dim=256), tiling=TWO)
