import itertools
import random

import numpy as np
import pytest

from jaxllm.scheduler import job_order
from jaxllm.scheduler.sequence import Sequence
from tests.scheduler.simulation import Simulation, limits


def planned(jobs, page_size=2):
    """Takes (prompt, new tokens, priority) triples, and returns their indices in running order."""
    seqs = [
        Sequence(prompt=np.array(ids, np.int32), limit=len(ids) + new, queue_order=(rank, 0.0, n))
        for n, (ids, new, rank) in enumerate(jobs)
    ]
    job_order.plan([[seq] for seq in seqs], page_size)
    return sorted(range(len(seqs)), key=lambda n: seqs[n].queue_order)


def test_the_longest_work_starts_first_and_brings_its_prefix_along():
    jobs = [([1, 1, 5], 2, 0), ([2, 2], 5, 0), ([1, 1, 6], 9, 0), ([3], 1, -1), ([2, 3], 5, 0)]
    assert planned(jobs) == [3, 2, 0, 1, 4]


@pytest.mark.parametrize("seed", range(20))
def test_prompts_with_the_same_first_pages_are_neighbours(seed):
    rng = random.Random(seed)
    jobs = [(rng.choices([0, 256], k=rng.randint(1, 9)), rng.randint(1, 9), 0) for _ in range(60)]
    order = planned(jobs)
    assert sorted(order) == list(range(60))
    assert jobs[order[0]][1] == max(new for _, new, _ in jobs)
    for length in 2, 4, 6, 8:
        prefixes = [tuple(jobs[n][0][:length]) if len(jobs[n][0]) >= length else n for n in order]
        runs = [prefix for prefix, _ in itertools.groupby(prefixes)]
        assert len(runs) == len(set(runs))


@pytest.mark.parametrize("overlapped", [False, True])
@pytest.mark.parametrize("scores", [False, True])
@pytest.mark.parametrize("common", range(1, 18))
def test_a_common_prefix_is_computed_once_wherever_it_ends(overlapped, scores, common):
    simulation = Simulation(limits(page_size=8, fewest_shared=1), overlapped=overlapped)
    wanted = {"wanted_positions": range(common + 1), "query_kinds": "a"} if scores else {}
    for n in range(4):
        simulation.add([2] * common + [3 + n] * 2, **wanted)
    computed = 0
    while simulation.live:
        computed += len(step.rows) if (step := simulation.step()) else 0
    # The last common token has another target in each prompt.
    assert computed == common + 4 * 2 + 3 * scores
