"""More adapters than slots, on the pretend device."""

import collections
import random

import pytest

from tests.scheduler.simulation import Simulation, limits

Adapter = collections.namedtuple("Adapter", "digest")
A, B, C = (Adapter(name) for name in (b"a", b"b", b"c"))


@pytest.mark.parametrize("seed", range(40))
def test_random_traffic_always_gets_its_own_adapter_and_finishes(seed):
    rng = random.Random(seed)
    sizes = {
        "pages_per_group": rng.choice([8, 12, 64]),
        "token_buckets": rng.choice([(4, 8), (4, 32)]),
    }
    sim = Simulation(
        limits(adapter_slots=rng.randint(1, 3), max_model_len=32, **sizes), overlapped=seed % 2
    )
    adapters = [None, *(Adapter(bytes([n])) for n in range(5))]
    for _ in range(120):
        if rng.random() < 0.4:
            prompt = [rng.randrange(8) // 7 for _ in range(rng.randint(1, 18))]
            sim.add(
                prompt,
                rng.randint(1, 12),
                adapter=rng.choice(adapters),
                priority=rng.randrange(4) // 3 * seed % 3,
            )
        if sim.live and rng.random() < 0.05:
            sim.abort(rng.choice(sim.live))
        sim.step()
    sim.drain()
    assert not sim.scheduler.waiting._by_adapter  # No adapter is kept alive.


def test_those_that_have_a_slot_fill_the_batch():
    sim = Simulation(limits(adapter_slots=1))
    for adapter in (A, B, A, C, None, A):
        sim.add([0], 5, adapter=adapter)
    assert collections.Counter(seq.adapter for seq in sim.step().sampled) == {A: 3, None: 1}


def test_an_endless_supply_for_one_adapter_starves_no_other():
    sim = Simulation(limits(adapter_slots=1))
    sim.add([0], 3, adapter=A)
    waiting = sim.add([1], 1, adapter=B)
    for _ in range(12):
        sim.add([0], 3, adapter=A)
        sim.step()
    assert waiting in sim.finished


def test_an_urgent_request_takes_a_slot():
    sim = Simulation(limits(adapter_slots=1))
    for _ in range(2):
        sim.add([0], 30, adapter=A, priority=1)
    sim.step()
    urgent = sim.add([1], 2, adapter=B)
    sim.drain()
    assert sim.finished[0] is urgent


@pytest.mark.parametrize(("pinned", "loaded"), [((), [A, B, C, A]), ({A}, [A, B, C])])
def test_the_least_recently_used_slot_goes_first_unless_it_is_pinned(pinned, loaded):
    sim, loads = Simulation(limits(adapter_slots=2)), []
    sim.scheduler.batch.adapters.pinned = pinned
    for adapter in (A, B, C, A):
        sim.add([0], 1, adapter=adapter)
        loads += sim.step().adapter_loads.values()
    assert loads == loaded
