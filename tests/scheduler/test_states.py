"""What saved recurrent states spare. The simulation checks that they are the right ones."""

import random

import pytest

from jaxllm.scheduler.output import SequenceUpdates
from tests.scheduler.simulation import Simulation, limits


def _simulation(**changes):
    sizes = {"max_model_len": 160, "pages_per_group": 400, "max_seqs": 8, "state_slots": 12}
    return Simulation(limits(**sizes | changes), overlapped=True)


def _computed(simulation):
    total = 0
    while simulation.live:
        total += len(scheduled.rows) if (scheduled := simulation.step()) else 0
    return total


def _text(seed, length):
    return random.Random(seed).choices(range(256), k=length)


@pytest.mark.parametrize("budget", [16, 64, 1024])
def test_a_thousand_prompts_compute_their_system_prompt_once(budget):
    simulation = _simulation(token_buckets=(budget,))
    for n in range(1000):
        simulation.add(_text(-1, 100) + _text(n + 2, 9), 3)
    assert _computed(simulation) == 100 + 1000 * (9 + 2)


def test_system_prompts_that_take_turns_are_each_computed_twice():
    simulation = _simulation()
    for n in range(300):
        simulation.add(_text(n % 3, 100) + _text(n + 3, 9), 3)
    assert _computed(simulation) == 3 * 2 * 100 + 300 * (9 + 2)


def test_a_later_call_finds_the_end_of_a_prompt():
    simulation = _simulation()
    simulation.add(_text(0, 50), 4)
    simulation.drain()
    later = simulation.add(_text(0, 50) + _text(1, 30), 4)
    simulation.drain()
    assert later.cached_tokens == 48


def test_a_beam_goes_on_from_its_parent_even_without_prefix_caching():
    simulation = _simulation(prefix_caching=False)
    for length in range(21, 30):
        beams = [
            simulation.add([*_text(0, length), last], is_beam=True)
            for last in (_text(0, length + 1)[-1], 7)
        ]
        simulation.drain()
        assert length == 21 or [beam.cached_tokens for beam in beams] == [length] * 2


def test_only_the_first_rejected_token_restarts_a_sequence():
    simulation, verdicts = _simulation(prefix_caching=False), iter([True, False] * 20)
    simulation.rejects = lambda: next(verdicts)
    simulation.add(_text(0, 100), 20)
    # Each rejection wastes the token in flight, if any, and runs the one before again.
    assert _computed(simulation) == 2 * 100 + 19 + 19 + 19


def test_a_refused_token_restarts_a_sequence_even_if_its_constraint_chose_it():
    simulation = _simulation()
    seq = simulation.add(_text(0, 10), 20)
    for _ in range(4):
        simulation.step()
    simulation.scheduler.update_from_output(SequenceUpdates([], {seq}, advanced={seq}))
    assert seq.steps_back and seq.row is None
