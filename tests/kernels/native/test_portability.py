"""The native kernels under AddressSanitizer, and built for processors that may not be here."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from pallas_kernels.native import build
from tests.support import needs_compiler

pytestmark = [pytest.mark.slow, needs_compiler]


def need(*programs):
    if not all(map(shutil.which, programs)):
        pytest.skip(f"needs {' and '.join(programs)}")


def run_kernel_tests(builds, **variables):
    tests = Path(__file__).with_name("test_kernels.py")
    command = [sys.executable, "-m", "pytest", "-qx", "--capture=sys", "-k", builds, tests]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == 0, (result.stdout + result.stderr)[-8000:]


def test_no_kernel_goes_outside_a_buffer():
    need("g++")
    queries = (["g++", f"-print-file-name={name}"] for name in ("libasan.so", "libstdc++.so"))
    run_kernel_tests(
        "this-processor or 16-lanes",
        CXX="g++",
        KERNEL_TEST_FLAGS="-O1 -fsanitize=address",
        LD_PRELOAD=" ".join(subprocess.check_output(q, text=True).strip() for q in queries),
        ASAN_OPTIONS="detect_leaks=0:detect_container_overflow=0",
    )


def test_clang_builds_the_same_kernels():
    need("clang++")
    run_kernel_tests("this-processor", CXX="clang++")


def compile_with(compiler, *arguments):
    source, headers = build.SOURCE / "kernels.cc", jax.ffi.include_dir()
    subprocess.run([compiler, *build.FLAGS, "-I", headers, source, *arguments], check=True)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86")
@pytest.mark.parametrize(
    ("processor", "instruction"),
    [("skylake-avx512", "vpmaddwd"), ("cascadelake", "vpdpwssd"), ("cooperlake", "vdpbf16ps")],
)
def test_avx512_builds_use_its_instructions(tmp_path, processor, instruction):
    need("g++", "objdump")
    compile_with("g++", f"-march={processor}", "-c", "-o", tmp_path / "kernels.o")
    code = subprocess.check_output(["objdump", "-d", tmp_path / "kernels.o"], text=True)
    assert any(instruction in line and "zmm" in line for line in code.splitlines())


@pytest.mark.parametrize("architecture", ["armv8-a", "armv8.6-a+bf16"])
def test_the_products_are_right_on_an_emulated_arm(tmp_path, architecture):
    need(compiler := "aarch64-linux-gnu-g++", "qemu-aarch64")
    main, program = tmp_path / "main.cc", tmp_path / "check"
    main.write_text(
        'extern "C" int jaxllm_self_check(); int main() { return !jaxllm_self_check(); }'
    )
    compile_with(compiler, f"-march={architecture}", "-static", main, "-o", program)
    assert subprocess.run(["qemu-aarch64", "-cpu", "max", program]).returncode == 0
