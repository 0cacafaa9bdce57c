"""Real models' shapes with default limits, on a simulated card of its real size that skips kernels.

Every program is compiled and launched, and every array is allocated.
"""

import json
import os
import re
import subprocess
import sys

import jax
import pytest

from benchmarks.compile_report import QUANTISED
from jaxllm.runner.devices.hardware import CARD_RESERVE
from tests.support import SIMULATED

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not SIMULATED, reason="needs the simulator")]

CARD = os.environ.get("SIMULATOR_CARD")
TWO = {"num_hidden_layers": 2}
SMALL_STEPS = {"max_num_batched_tokens": 256, "max_num_seqs": 256}
_IN_TURN = 2 * ["sliding_attention", "full_attention"]
_GEMMA_4 = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": _IN_TURN}
_MTP = {"method": "mtp", "num_speculative_tokens": 2}
_NGRAM = {"method": "ngram", "num_speculative_tokens": 4}
# Each case has the cards that run it, a shape, changes to that, and the engine's options. With few
# layers, the KV cache is a few huge arrays, which is the hardest case for the allocator.
CASES = {
    "qwen3-0.6b": ("t4 l4 a100 h100", "qwen3-0.6b", TWO, {}),
    "qwen3-0.6b-whole": ("l4", "qwen3-0.6b", {}, {}),
    "llama": ("t4 l4 a100 h100", "llama-3.1-8b", TWO, {}),
    "llama-adapters-drafts": (
        "t4 h100", "llama-3.1-8b", TWO, {"enable_lora": True, "speculative_config": _NGRAM},
    ),
    "awq-8-bit-cache": (
        "t4 a100", "qwen2.5-14b", TWO | {"quantization_config": QUANTISED["awq"]},
        {"kv_cache_dtype": "fp8"},
    ),
    "qwen3.5": ("t4 a100", "qwen3.5-9b", {"num_hidden_layers": 4}, {}),
    "qwen3.5-head": ("l4", "qwen3.5-9b", {"num_hidden_layers": 4}, {"speculative_config": _MTP}),
    "gemma-4": ("t4 l4", "gemma-4-e2b", _GEMMA_4, {}),
    "gpt-oss": ("t4 h100", "gpt-oss-20b", TWO | {"quantization_config": QUANTISED["mxfp4"]}, {}),
    "experts": ("l4 h100", "qwen3-30b-a3b", TWO, {}),
    "latent": ("l4 h100", "glm-4.7-flash", TWO, {}),
    "encoder": ("t4 a100", "minilm", {}, {}),
}  # fmt: skip


def dry_run(shape, changes, options, *script):
    """Returns what `dry_run.py` found, and its log."""
    unset = "XLA_PYTHON_CLIENT_PREALLOCATE", "SIMULATOR_MIB"
    variables = {name: value for name, value in os.environ.items() if name not in unset}
    command = [sys.executable, *(script or ["-m", "tests.card.dry_run"]), shape]
    command += map(json.dumps, (changes, options))
    done = subprocess.run(
        command, env=variables | {"SIMULATOR_DRY": "1"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-4000:]
    print(done.stdout)
    return json.loads(done.stdout), done.stderr


@pytest.mark.parametrize("name", CASES)
def test_every_bucket_runs_within_the_memory_plan(name):
    cards, *case = CASES[name]
    if CARD not in cards.split():
        pytest.skip("other cards run this case")
    found, log = dry_run(*case)
    assert not re.search("their check|in a step|ran out of memory", log), log
    assert found["peak"] <= found["planned"] <= found["limit"]
    assert found["left_to_cuda"] >= CARD_RESERVE


@pytest.mark.parametrize(("name", "tokens"), [("qwen2_5_vl", 16000), ("gemma3", 256)])
def test_the_largest_picture_runs_within_the_memory_plan(name, tokens):
    found, log = dry_run(name, {}, {}, "-m", "tests.card.dry_pictures")
    assert not re.search("their check|in a step|ran out of memory", log), log
    assert found["tokens"] > tokens and found["peak"] <= found["planned"] <= found["limit"]


@pytest.mark.skipif(CARD != "h100", reason="one card is enough")
def test_a_lower_utilization_leaves_the_rest_of_the_card_to_others():
    found, _ = dry_run("qwen3-0.6b", TWO, SMALL_STEPS | {"gpu_memory_utilization": 0.8})
    assert found["left_to_cuda"] > 0.17 * 79 * 2**30


@pytest.mark.skipif(CARD != "t4" or jax.__version_info__ < (0, 12), reason="is sized for that pool")
@pytest.mark.parametrize(("mebibytes", "retries"), [([1, 1], False), (4 * [2560, 8], True)])
def test_memory_that_a_users_arrays_divide_gets_a_smaller_cache(mebibytes, retries):
    """The plan allows for two pieces. With more, the first try fails."""
    script = f"""
import sys, jax.numpy as jnp
from tests.card import dry_run
arrays = [jnp.zeros((size, 2**18), "float32").block_until_ready() for size in {mebibytes}]
del arrays[::2]
dry_run.main(*sys.argv[1:])
"""
    found, log = dry_run("qwen3-0.6b", TWO, SMALL_STEPS, "-c", script)
    assert ("trying a smaller KV cache" in log) == retries
    assert found["cache"] > (4 if retries else 7.5) * 2**30
