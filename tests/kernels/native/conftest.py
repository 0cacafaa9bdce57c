"""Runs each test on a build for every instruction set that this machine has."""

import functools
import os
import platform
from pathlib import Path

import pytest

from jaxllm.runner.compilation.compilation_cache import cache_folder
from pallas_kernels.native import build, calls
from tests.support import needs_compiler

_CPU = Path("/proc/cpuinfo")
_FEATURES = set(_CPU.read_text().split()) if _CPU.exists() else set()
# Each with its flags, and the features that it needs.
BUILDS = {
    "this-processor": ([build.THIS_PROCESSOR], set()),
    # AVX-512's shapes and bfloat16 pairs, from instructions that any processor has.
    "16-lanes": ([build.THIS_PROCESSOR, "-DLANES=16"], set()),
    "baseline": ([], set()),
}
if platform.machine() == "x86_64":
    _AVX512 = {"avx512f", "avx512bw", "avx512vl", "avx512dq"}
    BUILDS |= {
        "avx": (["-march=sandybridge"], {"avx"}),
        "avx2": (["-march=haswell"], {"avx2", "fma"}),
        "avx512": (["-march=skylake-avx512"], _AVX512),
        "avx512-vnni": (["-march=cascadelake"], _AVX512 | {"avx512_vnni"}),
        "avx512-bf16": (["-march=cooperlake"], _AVX512 | {"avx512_vnni", "avx512_bf16"}),
    }


@functools.cache
def _registered(name):
    flags = BUILDS[name][0] + os.environ.get("KERNEL_TEST_FLAGS", "").split()
    build.register(build.load(cache_folder(), flags), name)
    return name


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(name, marks=[needs_compiler] + [pytest.mark.slow] * (name != "this-processor"))
        for name, (_, needed) in BUILDS.items()
        if needed <= _FEATURES
    ],
)
def kernels(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(calls, "PREFIX", _registered(request.param))
        yield
