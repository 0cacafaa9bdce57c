"""Who runs, who waits and what is cached, in cases small enough to work out by hand."""

import pytest

from tests.scheduler.simulation import Simulation, limits

TEXT = list(range(10, 60))


def test_a_long_prompt_is_cut_to_the_budget_that_decodes_leave():
    simulation = Simulation(limits(token_buckets=(8,)))
    simulation.add([1], 10)
    simulation.step()
    simulation.add(TEXT[:17])
    assert [simulation.step().run_lengths.tolist() for _ in range(3)] == [[1, 7], [1, 7], [1, 3]]


@pytest.mark.parametrize(("cheap_padding", "lengths"), [(0, [8, 2]), (22, [10, 1])])
def test_a_step_ends_on_a_bucket_edge_unless_padding_is_cheap(cheap_padding, lengths):
    simulation = Simulation(limits(token_buckets=(8, 32), cheap_padding=cheap_padding))
    simulation.add(TEXT[:10], 2)
    assert [len(simulation.step().rows) for _ in range(2)] == lengths


def test_prompts_of_one_step_share_their_prefix():
    simulation = Simulation(limits())
    seqs = [simulation.add([*TEXT[:9], tail]) for tail in (1, 2)]
    assert simulation.step().run_lengths.tolist() == [10, 2]
    assert [seq.cached_tokens for seq in seqs] == [0, 8]


@pytest.mark.parametrize(("writer_aborts", "cached"), [(False, 12), (True, 8)])
def test_pages_that_the_trim_leaves_unwritten_are_not_shared(writer_aborts, cached):
    simulation = Simulation(limits(token_buckets=(8, 64)))
    first, second = (simulation.add([*TEXT[:12], tail]) for tail in (1, 2))
    assert simulation.step().run_lengths.tolist() == [8]
    if writer_aborts:
        simulation.abort(first)
    simulation.drain()
    assert second.cached_tokens == cached


@pytest.mark.parametrize("overlapped", [False, True])
def test_an_abort_leaves_only_computed_pages_in_the_cache(overlapped):
    simulation = Simulation(limits(token_buckets=(10,)), overlapped=overlapped)
    first = simulation.add(TEXT[:30])
    simulation.step()
    simulation.abort(first)
    second = simulation.add(TEXT[:30])
    simulation.drain()
    assert second.cached_tokens == 8


@pytest.mark.parametrize(
    ("fields", "caching", "cached"),
    [
        ({}, True, 8),  # The last token is computed even when its page is cached.
        ({"cache_salt": "other"}, True, 0),
        ({"reads_cache": False}, True, 0),
        ({}, False, 0),
    ],
)
def test_what_a_repeated_prompt_takes_from_the_cache(fields, caching, cached):
    simulation = Simulation(limits(prefix_caching=caching))
    simulation.add(TEXT[:12])
    simulation.drain()
    again = simulation.add(TEXT[:12], **fields)
    simulation.drain()
    assert again.cached_tokens == cached


def test_generated_tokens_are_cached_for_the_next_turn():
    simulation = Simulation(limits())
    first = simulation.add(TEXT[:3], 10)
    simulation.drain()
    second = simulation.add([*TEXT[:3], *first.output, 5])
    simulation.drain()
    assert second.cached_tokens == 12


def test_the_cache_gives_up_the_tail_of_its_oldest_prefix_first():
    simulation = Simulation(limits(pages_per_group=6, max_model_len=24))
    for prompt in (TEXT[:9], TEXT[10:19], TEXT[20:29]):
        simulation.add(prompt)
        simulation.drain()
    newer, older = simulation.add(TEXT[10:19]), simulation.add(TEXT[:5])
    simulation.drain()
    assert (newer.cached_tokens, older.cached_tokens) == (8, 4)


@pytest.mark.parametrize("overlapped", [False, True])
@pytest.mark.parametrize(
    "scarce",
    [
        {"max_seqs": 1},
        {"max_seqs": 1, "token_buckets": (1,)},
        {"pages_per_group": 5, "max_model_len": 20},
    ],
)
@pytest.mark.parametrize(("priority", "overtakes"), [(0, True), (1, False), (2, False)])
def test_only_a_more_urgent_priority_displaces(overlapped, scarce, priority, overtakes):
    simulation = Simulation(limits(**scarce), overlapped=overlapped)
    running = simulation.add(TEXT[:5], 15, priority=1)
    while len(running.output) < 2:
        simulation.step()
    late = simulation.add(TEXT[20:33], 2, priority=priority)
    simulation.drain()
    assert simulation.finished == ([late, running] if overtakes else [running, late])
    assert simulation.scheduler.preemptions == overtakes


def test_a_full_pool_evicts_the_least_urgent():
    simulation = Simulation(limits(pages_per_group=6, max_model_len=24))
    casual, urgent = simulation.add([1], 20, priority=1), simulation.add([2], 20)
    while not simulation.scheduler.preemptions:
        simulation.step()
    assert casual.row is None and urgent.row is not None


@pytest.mark.parametrize("overlapped", [False, True])
def test_a_request_that_needs_the_whole_pool_runs_after_cached_ones(overlapped):
    simulation = Simulation(limits(pages_per_group=4, max_model_len=16), overlapped=overlapped)
    seqs = [simulation.add(prompt) for prompt in (TEXT[:15], TEXT[:15], TEXT[1:16])]
    simulation.drain()
    assert [seq.cached_tokens for seq in seqs] == [0, 12, 0]


def test_a_group_with_a_window_holds_only_that_and_the_next_page():
    simulation = Simulation(limits(windows=(None, 8), token_buckets=(8,)))
    seq = simulation.add(TEXT[:40], 10)
    while len(seq.output) < 3:
        simulation.step()
    assert 2 * 64 - simulation.scheduler.kv_cache_manager.allocator.available == 11 + 3


@pytest.mark.parametrize(("lost", "cached"), [(None, 40), (0, 40), (7, 40), (8, 32), (9, 36)])
def test_a_prefix_hit_needs_only_the_pages_inside_a_window(lost, cached):
    simulation = Simulation(limits(windows=(None, 8), token_buckets=(8,)))
    hashes = simulation.add(TEXT[:41]).page_names(10, 4)
    simulation.drain()
    if lost is not None:
        allocator = simulation.scheduler.kv_cache_manager.allocator
        allocator.retract([allocator.cached[1, hashes[lost]]])
    again = simulation.add(TEXT[:41])
    simulation.step()
    assert again.cached_tokens == cached


@pytest.mark.parametrize(("first_length", "cached"), [(13, [12] * 4), (60, [0, 12, 12, 12])])
def test_long_requests_do_not_push_out_the_window_of_the_prefix_they_share(first_length, cached):
    config = limits(windows=(None, 4), token_buckets=(4,), pages_per_group=10, max_seqs=1)
    simulation = Simulation(config)
    prompts = [(TEXT[:12] + [n] * 48)[: 60 if n else first_length] for n in range(5)]
    _, *later = (simulation.add(prompt) for prompt in prompts)
    simulation.drain()
    assert [seq.cached_tokens for seq in later] == cached


@pytest.mark.parametrize("pages", range(14, 22))
def test_a_full_cache_preempts_and_keeps_the_window_of_a_shared_prefix(pages):
    config = limits(windows=(None, 5, 5), token_buckets=(8,), pages_per_group=pages, max_seqs=8)
    simulation = Simulation(config, overlapped=True)
    _, *later = (simulation.add(TEXT[:16] + [n] * (1 + n % 7), 30) for n in range(20))
    simulation.drain()
    assert simulation.scheduler.preemptions
    assert {seq.cached_tokens for seq in later} == {16}


def test_sequences_with_the_same_first_pages_are_neighbours_in_a_step():
    simulation = Simulation(limits(max_seqs=6))
    prefixes = [[5] * 4 + [6] * 4, [7] * 8, [5] * 4 + [8] * 4]
    for n in range(6):
        simulation.add([*prefixes[n % 3], 10 + n], 9)
    simulation.step()
    kinds = [prefixes.index(seq.prompt[:8].tolist()) for seq in simulation.step().sampled]
    assert kinds[::2] == kinds[1::2] and kinds[2] != 1
