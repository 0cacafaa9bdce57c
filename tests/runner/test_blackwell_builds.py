"""Real models' steps compile for Blackwell cards on the `mma` kernels, each card in a process."""

import subprocess
import sys

import pytest

from benchmarks.compile_report import QUANTISED, Forward, Sampler, hardware_of
from benchmarks.cross_compile import BLACKWELL
from jaxllm.sampling.settings import Mode
from tests.support import needs_cuda_plugin, needs_mosaic

pytestmark = [needs_cuda_plugin, needs_mosaic, pytest.mark.slow]

ONE = {"num_hidden_layers": 1}
# Each has a shape, the options of `Forward.compile`, and a kernel that its decode step must hold.
STEPS = {
    "dense": ("llama-3.1-8b", ONE, "paged_attention"),
    "adapters": ("llama-3.1-8b", ONE | {"slots": 8, "settings": {"kv_cache_dtype": "fp8"}}, "lora"),
    "awq": ("llama-3.1-8b", ONE | {"quantization_config": QUANTISED["awq"]}, "product"),
    "fp8": ("llama-3.1-8b", ONE | {"quantization_config": QUANTISED["fp8"]}, "product"),
    "experts": ("gpt-oss-20b", ONE | {"quantization_config": QUANTISED["mxfp4"]}, "expert"),
    "recurrent": ("qwen3.5-9b", {"num_hidden_layers": 4}, "delta_net"),
    "wide heads": ("gemma-4-26b-a4b", {"num_hidden_layers": 6}, "expert"),
}


def check_builds(target, names):
    """Compiling raises if a kernel needs more shared memory than the card has."""
    hardware = hardware_of(target)
    for name in names:
        shape, options, kernel = STEPS[name]
        for tokens in 64, hardware.default_token_budget:
            forward = Forward.compile(target, shape, tokens, form=2, **options)
            usage, build = forward.usage(), forward.build
            print(name, tokens, usage, flush=True)
            assert "paged_attention" in usage
            assert tokens > 64 or any(kernel in each for each in usage)
            assert {each.arch for each in usage.values()} == {f"sm_{hardware.capability}a"}
            assert not any(each.spill_bytes for each in usage.values())
            assert build.is_capturable and not build.sliced_kernels
            # A long prefill decodes quantised matrices for cuBLAS, on purpose.
            assert (name == "awq" and tokens > 64) or not forward.large_copies()
            assert build.temporary_bytes < forward.plan.temporaries
    sampler = Sampler.compile(target, 256, 151936, max(Mode))
    assert not sampler.build.usage("cutoff_mosaic_gpu_kernel").spill_bytes


@pytest.mark.parametrize("target", BLACKWELL)
@pytest.mark.parametrize(
    "names",
    [["dense"], pytest.param(list(STEPS)[1:], marks=pytest.mark.release)],
    ids=["dense", "others"],
)
def test_steps_fit_shared_memory_and_spill_nothing(target, names):
    command = [sys.executable, "-m", "tests.runner.test_blackwell_builds", target, *names]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-4000:]


if __name__ == "__main__":
    check_builds(sys.argv[1], sys.argv[2:])
