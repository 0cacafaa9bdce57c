"""Runs every program of a real shape with default limits, on a simulated card that skips kernels.

    SIMULATOR_DRY=1 python tests/simulator/run.py l4 \
        python -m tests.card.dry_run SHAPE CHANGES OPTIONS

CHANGES go to config.json and OPTIONS to the engine, both as JSON. It prints what it finds as JSON.
"""

import json
import math
import sys
import tempfile

import jax

from benchmarks.shapes import write_config
from jaxllm import LLM
from jaxllm.runner.devices import driver
from jaxllm.runner.kernels import autotune
from jaxllm.runner.kernels.attention_check import AttentionCheck


def passed(check):
    if not isinstance(check, AttentionCheck):
        return autotune.Verdict()
    return autotune.Verdict([[math.inf] * len(check.attention.variants())] * len(check._steps))


def main(shape, changes, options):
    # Kernels that are skipped cannot pass their comparisons with NumPy. Their step is still tried.
    autotune.verdicts = lambda checks, *_: list(map(passed, checks))
    with tempfile.TemporaryDirectory() as folder:
        folder = write_config(shape, folder, **json.loads(changes))
        defaults = {"load_format": "dummy", "skip_tokenizer_init": True}
        llm = LLM(folder, **defaults | json.loads(options))
    llm.warmup(use_tqdm=False)
    plan, stats = llm.memory_plan, jax.devices()[0].memory_stats()
    found = {
        "planned": plan.total,
        "limit": plan.limit,
        "cache": plan.cache,
        "peak": stats["peak_bytes_in_use"],
        "left_to_cuda": driver.free_on_card(0),
        "buckets": llm._core.model_runner.limits.token_buckets,
    }
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
