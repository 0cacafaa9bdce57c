"""A burst's work lists are mostly extrapolated, and must still be those of its single steps."""

import functools
import random

import numpy as np
import pytest

from jaxllm.runner.step.packing import Packing
from jaxllm.sampling.settings import WORDS
from jaxllm.scheduler.scheduler import Scheduler
from jaxllm.scheduler.sequence import Sequence
from pallas_kernels.attention import AttentionSpec
from pallas_kernels.attention.mma import MmaAttention
from pallas_kernels.attention.native import NativeAttention
from pallas_kernels.attention.xla import XlaAttention
from tests.scheduler.simulation import limits
from tests.support import needs_mosaic

MOSAIC = functools.partial(MmaAttention, capability=80, cores=108)


@pytest.mark.parametrize(
    "backend",
    [
        NativeAttention,
        XlaAttention,
        pytest.param(MOSAIC, marks=needs_mosaic, id="mosaic"),
        pytest.param(functools.partial(MOSAIC, shares=True), marks=needs_mosaic, id="sharing"),
    ],
)
def test_a_bursts_buffers_are_those_of_its_single_steps(backend):
    for rng in map(random.Random, range(12)):
        window, size = rng.choice([None, None, 100, 700]), rng.choice([8, 16])
        spec = AttentionSpec(2, 2, 64, size, 4, "float16", 1.0, window)
        packing = Packing((backend(spec),), None, 16, 1, 4, 4)
        sizes = {"max_model_len": 2200, "pages_per_group": 1200, "token_buckets": (9000,)}
        scheduler = Scheduler(limits(page_size=size, **sizes), WORDS)
        for number in range(rng.randint(1, 4)):
            prompt = np.full(rng.choice([95, 190, rng.randrange(1, 2000)]), number % 2, np.int32)
            limit = len(prompt) + rng.randint(20, 70)
            scheduler.add(Sequence(prompt=prompt, limit=limit, queue_order=(0, 0, number)))
        while first := scheduler.schedule():
            if first.only_decodes:
                count = scheduler.room_for_steps(first, 8)
                steps = [first, *scheduler.schedule_ahead(first, count - 1)]
                packing.pack_burst(steps, buffers := np.empty((count, packing.size), np.int32))
                np.testing.assert_array_equal(buffers, [*map(packing.pack, steps)])
