"""Random traffic. The simulation checks each step's reads, writes, budget and pages."""

import dataclasses
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.scheduler.simulation import Simulation, continued, limits


@st.composite
def tight_limits(draw):
    size, length = draw(st.sampled_from([1, 2, 3, 4, 8])), draw(st.integers(2, 32))
    seqs = draw(st.integers(1, 6))
    budget = seqs + draw(st.sampled_from([0, 1, 3, 8, 20, 60]))
    return limits(
        max_seqs=seqs,
        max_model_len=length,
        page_size=size,
        pages_per_group=-(-length // size) + draw(st.sampled_from([0, 1, 3, 8, 30])),
        token_buckets=tuple(sorted(draw(st.sets(st.integers(1, budget), max_size=3)) | {budget})),
        fewest_shared=draw(st.sampled_from([1, 1, 2, 4])),
        cheap_padding=draw(st.sampled_from([0, 2])),
        prefix_caching=draw(st.sampled_from([True, True, True, False])),
    )


@st.composite
def windowed_limits(draw):
    """KV cache groups with windows, and often the fewest pages with which one sequence can run."""
    windows = draw(st.lists(st.sampled_from([None, 1, 2, 4, 5, 9]), min_size=1, max_size=3))
    config = dataclasses.replace(draw(tight_limits()), windows=tuple(windows))
    spare = draw(st.sampled_from([0, 0, 1, 3, 20]))
    return dataclasses.replace(
        config, pages_per_group=config.pages_for_one(config.max_model_len) + spare
    )


@st.composite
def recurrent_limits(draw):
    config = draw(tight_limits())
    return dataclasses.replace(
        config, state_slots=config.max_seqs + draw(st.sampled_from([3, 4, 12]))
    )


def arrive(simulation, rng):
    """Prompts are cut from two texts that the model would write, so most share a prefix."""
    longest = simulation.limits.max_model_len
    prompt = list(continued(rng.choice([[0], [1, 1, 0]]), longest)[: rng.randrange(1, longest)])
    if rng.random() < 0.3:
        prompt[rng.randrange(len(prompt))] = 2
    is_beam = rng.random() < 0.15
    first = rng.choice([0, rng.randrange(len(prompt)), len(prompt), len(prompt)])
    simulation.add(
        prompt,
        1 if is_beam else rng.randint(1, longest - len(prompt)),
        is_beam=is_beam,
        priority=rng.choice([0, 0, 0, -1, 1, 2]),
        stops_after=rng.choice([None, None, 1, 2, 5]),
        cache_salt=rng.choice([None, None, None, "", "None", "a"]),
        wanted_positions=range(first, rng.choice([len(prompt), max(len(prompt) - 1, first)])),
        query_kinds=rng.choice(["a", "a", "a", "b", None]),
        reads_cache=rng.random() < 0.9,
    )


@pytest.mark.parametrize("overlapped", [False, True])
@pytest.mark.parametrize("configs", [tight_limits, windowed_limits, recurrent_limits])
@settings(max_examples=150)
@given(st.data(), st.integers(0, 2**32))
def test_every_request_finishes_with_the_right_tokens_and_no_page_leaks(
    overlapped, configs, data, seed
):
    limits = data.draw(configs())
    simulation, rng = Simulation(limits, overlapped=overlapped), random.Random(seed)
    simulation.rejects = lambda: seed % 2 and rng.random() < 0.2
    assert_traffic_finishes(simulation, rng, [4, 8, 1], 60)


def assert_traffic_finishes(simulation, rng, weights, actions):
    """Adds, steps and aborts at random by these weights. All that were not aborted must finish."""
    added = aborted = 0
    for action in rng.choices(["add", "step", "abort"], weights, k=actions):
        if action == "add":
            arrive(simulation, rng)
            added += 1
        elif action == "step":
            simulation.step()
        elif simulation.live:
            simulation.abort(rng.choice(simulation.live))
            aborted += 1
    simulation.drain()
    assert len(simulation.finished) == added - aborted


def with_bursts(config, most):
    return dataclasses.replace(config, max_burst=min(most, config.token_buckets[-1]))


@pytest.mark.parametrize("configs", [tight_limits, windowed_limits, recurrent_limits])
@settings(max_examples=30)
@given(st.data(), st.integers(0, 2**32), st.sampled_from([2, 5, 8]))
def test_bursts_change_no_token_and_leak_no_page(configs, data, seed, most):
    limits = with_bursts(data.draw(configs()), most)
    simulation, rng = Simulation(limits, overlapped=seed % 4 > 0), random.Random(seed)
    assert_traffic_finishes(simulation, rng, [3, 12, 1], 50)


@settings(max_examples=20)
@given(st.lists(st.integers(1, 40), min_size=1, max_size=9), st.booleans())
def test_bursts_admit_every_sequence_in_the_step_that_single_steps_do(lengths, overlapped):
    def admissions(most):
        config = limits(max_seqs=3, token_buckets=(1, 2, 64), max_burst=most)
        simulation, found, calls = Simulation(config, overlapped=overlapped), [], 0
        for number, length in enumerate(lengths):
            simulation.add([3 + number], length)
        while simulation.live:
            step, calls = simulation.steps, calls + 1
            if scheduled := simulation.step():
                found += [step] * len(scheduled.new_sequences)
        return found, calls

    (single, single_calls), (burst, burst_calls) = admissions(1), admissions(8)
    assert burst == single
    assert burst_calls < single_calls or max(lengths) < 12


@pytest.mark.parametrize("stops_after", range(9, 26))
def test_a_window_stays_cached_at_the_end_of_a_sequence_that_stops_inside_a_burst(stops_after):
    simulation = Simulation(limits(windows=(None, 5), max_burst=8), overlapped=True)
    first = simulation.add([1, 1, 0], 60, stops_after=stops_after)
    simulation.drain()
    second = simulation.add([*first.prompt, *first.output, 2])
    simulation.drain()
    assert second.cached_tokens >= len(first) // 4 * 4


class RandomDrafter:
    """Drafts the right token with some chance, in drafts of any length."""

    def __init__(self, simulation, rng, chance):
        self._simulation, self._rng, self._chance = simulation, rng, chance

    def draft_lengths(self, sequences, tokens, room):
        lengths = {}
        for seq in sequences:
            lengths[seq] = self._rng.randint(0, min(room, 9))
            room -= lengths[seq]
        return lengths

    def draft(self, lengths, scheduler):
        rng, drafts = self._rng, {}
        for seq, most in lengths.items():
            right = self._simulation.truth(seq)[len(seq) :][
                : rng.choice([most, rng.randint(0, most)])
            ]
            drafts[seq] = [token ^ (rng.random() >= self._chance) for token in right]
        return drafts


@pytest.mark.parametrize("configs", [tight_limits, windowed_limits, recurrent_limits])
@settings(max_examples=150)
@given(st.data(), st.integers(0, 2**32), st.sampled_from([0, 0.7, 1]))
def test_drafts_change_no_token_and_leave_nothing_in_the_prefix_cache(configs, data, seed, chance):
    limits = dataclasses.replace(data.draw(configs()), extra_draws=seed % 12)
    simulation, rng = Simulation(limits, overlapped=True), random.Random(seed)
    simulation.rejects = lambda: seed % 2 and rng.random() < 0.2
    drafter, added = RandomDrafter(simulation, rng, chance), 0
    for action in rng.choices(["add", "step"], [1, 4], k=60):
        if action == "add":
            arrive(simulation, rng)
            added += 1
        else:
            simulation.drafter = rng.choice([drafter, drafter, None])
            simulation.step()
    simulation.drain()
    assert len(simulation.finished) == added


@pytest.mark.parametrize("overlapped", [False, True])
@given(tight_limits(), st.lists(st.integers(-2, 2), min_size=2, max_size=8))
def test_equal_requests_finish_by_priority_then_arrival(overlapped, limits, priorities):
    simulation = Simulation(limits, overlapped=overlapped)
    half = limits.max_model_len // 2
    seqs = [
        simulation.add([3 + index] * half, half, priority=priority)
        for index, priority in enumerate(priorities)
    ]
    ended = {}
    for step in range(2000):
        simulation.step()
        ended = dict.fromkeys(simulation.finished, step) | ended
        if not simulation.live:
            break
    steps = [ended[seqs[index]] for index in sorted(range(len(seqs)), key=priorities.__getitem__)]
    assert steps == sorted(steps)
