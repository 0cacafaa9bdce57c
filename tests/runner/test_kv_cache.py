"""How layers are grouped, and what that saves."""

import collections

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.shapes import write_config
from jaxllm import EngineArgs
from jaxllm.engine.startup.build import plan_memory
from jaxllm.models.layers.context import KVSpec
from jaxllm.runner.kv_cache.groups import KVCacheLayout

SPECS = st.builds(
    KVSpec,
    heads=st.just(4),
    kv_heads=st.sampled_from([2, 2, 2, 3, 4, 6]),
    head_dim=st.just(64),
    scale=st.just(1.0),
    window=st.sampled_from([None, 128, 128, 1024]),
)


@given(st.lists(SPECS, min_size=1, max_size=40), st.sampled_from([100, 2000, 32768]))
def test_no_layer_loses_pages_that_it_needs_or_shares_bytes_with_another(specs, context):
    layout = KVCacheLayout.choose(tuple(specs), context)
    columns = collections.Counter()
    for layer, (spec, place) in enumerate(zip(specs, layout.places, strict=True)):
        group = layout.groups[place.group]
        assert layer in group.layers and group.window in (None, spec.window)
        assert layout.array_specs[place.array].kv_heads == place.parts * spec.kv_heads
        assert place.part < place.parts
        first = place.part * spec.kv_heads
        columns.update((place.group, place.array, first + n) for n in range(spec.kv_heads))
    assert max(columns.values()) == 1


def test_gemma_3_holds_over_three_times_the_long_requests_and_nearly_as_many_short_ones(tmp_path):
    settings = {"max_model_len": 32768, "kv_cache_memory_bytes": 2**33}
    folder = write_config("gemma-3-4b", tmp_path)
    freed, kept = (
        plan_memory(EngineArgs(folder, disable_hybrid_kv_cache_manager=off, **settings), "a100")
        for off in (False, True)
    )
    token_in_a_layer = 2 * 4 * 256 * 2
    assert kept.max_concurrency == pytest.approx(2**33 / token_in_a_layer / 34 / 32768, rel=0.01)
    ideal = 2**33 / token_in_a_layer / (5 * 32768 + 29 * 1024)
    assert ideal > freed.max_concurrency > 0.95 * ideal > 3 * kept.max_concurrency
    assert freed.cached_tokens > 0.95 * kept.cached_tokens


@pytest.mark.parametrize(
    ("shape", "sliding", "window", "full"),
    [("gemma-4-26b-a4b", 25 * 8 * 256, 1024, 5 * 2 * 512), ("gemma-4-e2b", 12 * 256, 512, 3 * 512)],
)
def test_gemma_4_wastes_little_though_its_pages_differ(tmp_path, shape, sliding, window, full):
    settings = {"max_model_len": 32768, "kv_cache_memory_bytes": 2**33}
    plan = plan_memory(EngineArgs(write_config(shape, tmp_path), **settings), "h100")
    assert 0.8 < plan.max_concurrency * 4 * (sliding * window + full * 32768) / 2**33 < 1
    assert 0.9 < plan.cached_tokens * 4 * (sliding + full) / 2**33 <= 1


def test_recurrent_states_are_planned_and_shrink_the_batch_on_a_small_card(tmp_path):
    args = EngineArgs(write_config("qwen3.5-9b", tmp_path), max_model_len=4096, quantization="int8")
    large, small = (plan_memory(args, card) for card in ("h100", "l4"))
    state = 24 * 4 * (32 * 128 * 128 + 3 * 8192)
    for plan in large, small:
        pages = plan.cached_tokens * 8 * 2 * 4 * 256 * 2
        assert plan.cache - pages == pytest.approx(1.25 * plan.max_num_seqs * state, rel=0.01)
    assert small.max_num_seqs < 64 < large.max_num_seqs


@pytest.mark.parametrize(
    ("shape", "card", "tokens"), [("nemotron-3-nano-4b", "l4", 2048), ("qwen3.5-9b", "h100", 8192)]
)
def test_states_that_shrink_the_batch_leave_a_step_its_tokens(tmp_path, shape, card, tokens):
    plan = plan_memory(EngineArgs(write_config(shape, tmp_path), max_model_len=32768), card)
    assert plan.max_num_seqs <= 256 and plan.max_num_batched_tokens == tokens
    assert plan.total <= plan.limit


def test_recurrent_states_count_against_the_bytes_that_the_cache_is_given(tmp_path):
    folder, sizes = write_config("qwen3.5-0.8b", tmp_path), {"kv_cache_memory_bytes": 2**28}
    plan = plan_memory(EngineArgs(folder, max_model_len=2048, **sizes), "h100")
    assert plan.cache == pytest.approx(2**28, rel=0.001) and plan.max_num_seqs == 2
    with pytest.raises(ValueError, match="recurrent states of max_num_seqs=64 1"):
        plan_memory(EngineArgs(folder, max_num_seqs=64, **sizes), "h100")


@pytest.mark.parametrize(("context", "size"), [(2048, 2048), (None, 131072)])
def test_a_cache_that_just_holds_one_request_in_every_layer_is_enough(tmp_path, context, size):
    exact = {"max_model_len": context, "kv_cache_memory_bytes": size * 34 * 2 * 4 * 256 * 2}
    plan = plan_memory(EngineArgs(write_config("gemma-3-4b", tmp_path), **exact), "h100")
    assert plan.max_model_len == size


@pytest.mark.parametrize("context", [None, 1920])
def test_groups_cost_a_small_cache_neither_context_nor_batch_size(tmp_path, context):
    args = EngineArgs(
        write_config("gemma-3-4b", tmp_path), max_model_len=context, kv_cache_memory_bytes=2**28
    )
    plan = plan_memory(args, "l4")
    assert plan.max_model_len == 2**28 // (34 * 2 * 4 * 256 * 2) // 16 * 16 == 1920
    assert (plan.max_num_seqs, plan.max_num_batched_tokens) == (256, 2048)


def test_a_refusal_speaks_of_the_request_that_was_asked_for(tmp_path):
    args = EngineArgs(
        write_config("gemma-3-4b", tmp_path), max_model_len=131072, gpu_memory_utilization=0.41
    )
    with pytest.raises(ValueError, match="a cache for a request of 131072 tokens"):
        plan_memory(args, "l4")
