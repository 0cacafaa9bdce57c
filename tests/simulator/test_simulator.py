"""Kernels that are right on real cards must be right on the simulator, and wrong ones be caught.

python tests/simulator/run.py h100 python -m pytest tests/simulator
"""

import ctypes
import functools
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from numpy.typing import NDArray

from tests.simulator import building, run
from tests.simulator.by_hand import mosaic_copy, run_ptx
from tests.simulator.counters import counts

CARD = os.environ.get("SIMULATOR_CARD")
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not CARD, reason="needs the simulator")]
needs_mosaic = pytest.mark.skipif(
    jax.__version_info__ < (0, 11, 2) or CARD == "t4", reason="needs JAX 0.11.2 and sm_80"
)
needs_hopper = pytest.mark.skipif(CARD != "h100", reason="needs sm_90")
Array = NDArray[Any]
CUBLAS = {"xla_gpu_enable_triton_gemm": False}


def normal(*shape: int, dtype: DTypeLike = np.float16, seed: int = 0) -> Array:
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)


def distance(found: Any, expected: Any) -> float:
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def error(
    function: Callable[..., Any], *arrays: Array, reference: Callable[..., Any] | None = None
) -> float:
    """Returns how far the card's result is from the CPU's in float32."""
    found = jax.jit(function)(*arrays)
    with jax.default_device(jax.devices("cpu")[0]):
        return distance(found, (reference or function)(*(a.astype(np.float32) for a in arrays)))


def output_of(*command: str | Path, **variables: str) -> str:
    """Returns all that another Python prints. A fault spoils its process, so it needs its own."""
    done = subprocess.run(
        [sys.executable, *command], capture_output=True, text=True, env=os.environ | variables
    )
    return done.stdout + done.stderr


def output_by_hand(call: str) -> str:
    return output_of("-c", f"from tests.simulator.by_hand import *; {call}")


# XLA's kernels


@pytest.mark.parametrize(
    "function", [jnp.exp, jnp.tanh, jax.nn.softmax, jax.nn.gelu, jnp.sort, jnp.argmax]
)
def test_functions_match_the_cpu(function: Callable[..., Any]) -> None:
    assert error(function, normal(37, 300, dtype=np.float32)) < 1e-5


@pytest.mark.parametrize("k", [1, 8, 13])
def test_xlas_precompiled_top_k_matches_a_stable_sort(k: int) -> None:
    x = normal(5, 2000, dtype=np.float32).round(1)
    program = jax.jit(lambda x: jax.lax.top_k(x, k)).lower(x).compile()
    values, indices = program(x)
    assert k == 1 or "TopK" in program.as_text()
    assert np.array_equal(indices, np.argsort(-x, kind="stable")[:, :k])
    assert np.array_equal(values, -np.sort(-x)[:, :k])


def test_the_sine_of_a_large_number_matches_the_cpu() -> None:
    assert error(lambda x: jnp.sin(x * 2**17), normal(37, 300, dtype=np.float32)) < 1e-5


def test_random_numbers_match_the_cpu() -> None:
    assert error(lambda: jax.random.gumbel(jax.random.key(1), (999,))) < 1e-5


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "int8"])
def test_conversions_round_as_on_the_cpu(dtype: str) -> None:
    assert error(lambda x: (x * 8).astype(dtype), normal(37, 300, dtype=np.float32)) == 0


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_16_bit_products_round_as_in_numpy(dtype: DTypeLike) -> None:
    a, b = normal(4096, dtype=dtype), normal(4096, dtype=dtype, seed=1)
    assert np.array_equal(jax.jit(jnp.multiply)(a, b), a * b)


def test_blackwells_forms_of_float_instructions() -> None:
    x = normal(32, 8, dtype=np.float32)
    body = """ld.global.v8.b32 {%r1, %r2, %r3, %r4, %r5, %r6, %r7, %r8}, [%mine];
        mov.b64 %rd0, {%r1, %r2};
        mov.b64 %rd1, {%r3, %r4};
        mul.rn.f32x2 %rd2, %rd0, %rd1;
        mov.b64 {%r9, %r10}, %rd2;
        sub.f32x2 %rd2, %rd0, %rd1;
        mov.b64 {%r11, %r12}, %rd2;
        max.NaN.f32 %r13, %r5, %r6, %r7;
        redux.sync.min.abs.f32 %r14, %r8, 0xffffffff;
        cvt.rn.f16.f32 %r0, %r1;
        add.rn.f32.f16 %r15, %r0, %r2;
        fma.rn.f32.f16 %r0, %r0, %r0, %r2;
        st.global.v8.b32 [%mine], {%r9, %r10, %r11, %r12, %r13, %r14, %r15, %r0};"""
    half, least = x[:, 0].astype(np.float16).astype(np.float32), np.abs(x[:, 7]).min()
    pairs = x[:, :2] * x[:, 2:4], x[:, :2] - x[:, 2:4]
    singles = x[:, 4:7].max(axis=1), np.full(32, least), half + x[:, 1], half * half + x[:, 1]
    assert np.array_equal(run_ptx(body, x), np.column_stack([*pairs, *singles]))


def test_xlas_product_matches_the_cpu() -> None:
    assert error(jnp.dot, normal(48, 128), normal(128, 80)) < 2e-3


# cuBLAS


@pytest.mark.parametrize("axes", ["ik,kj->ij", "ki,jk->ij", "bik,bjk->bij"])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float32", 1e-6), ("float16", 1e-3), ("bfloat16", 1e-2)]
)
def test_cublas_multiplies(axes: str, dtype: str, tolerance: float) -> None:
    sizes = {"b": 3, "i": 67, "j": 45, "k": 301}
    a, b = (
        normal(*map(sizes.get, each), dtype=jnp.dtype(dtype))
        for each in axes.split("->")[0].split(",")
    )
    found = jax.jit(functools.partial(jnp.einsum, axes), compiler_options=CUBLAS)(a, b)
    assert distance(found, np.einsum(axes, a.astype(float), b.astype(float))) < tolerance


@pytest.mark.parametrize("activation", [jax.nn.relu, jax.nn.gelu])
def test_cublas_adds_a_bias_and_activates(activation: Callable[..., Any]) -> None:
    x, w, bias = (normal(*shape, dtype=np.float32) for shape in [(72, 96), (96, 80), (80,)])
    layer = jax.jit(lambda x, w, bias: activation(x @ w + bias), compiler_options=CUBLAS)
    assert distance(layer(x, w, bias), activation(x @ w + bias)) < 1e-5


def triangle(*batch: int) -> Array:
    """Both triangles are filled, so reading the wrong one shows."""
    return normal(*batch, 24, 24, dtype=np.float32) / 8 + 2 * np.eye(24, dtype=np.float32)


def scipy_solve(a: Array, b: Array, **options: Any) -> Array:
    solve = functools.partial(scipy.linalg.solve_triangular, **options)
    return np.vectorize(solve, signature="(n,n),(n,m)->(n,m)")(a, b)


@pytest.mark.parametrize("batch", [(), (2, 3)], ids=["single", "batched"])
@pytest.mark.parametrize("left", [True, False], ids=["left", "right"])
@pytest.mark.parametrize(
    ("lower", "transposed", "unit"),
    [(True, False, True), (False, False, False), (True, True, False), (False, True, True)],
)
def test_a_triangular_solve_matches_scipy(
    batch: tuple[int, ...], left: bool, lower: bool, transposed: bool, unit: bool
) -> None:
    a, b = triangle(*batch), normal(*batch, 24, 7, dtype=np.float32)
    expected = scipy_solve(a, b, lower=lower, trans=int(transposed == left), unit_diagonal=unit)
    found = jax.lax.linalg.triangular_solve(
        a,
        b if left else b.mT,
        left_side=left,
        lower=lower,
        transpose_a=transposed,
        unit_diagonal=unit,
    )
    assert distance(found, expected if left else expected.mT) < 1e-6


@pytest.mark.parametrize("batch", [(), (3,)], ids=["single", "batched"])
def test_the_gradient_of_a_triangular_solve_matches_scipy(batch: tuple[int, ...]) -> None:
    def loss(a: jax.Array, b: jax.Array) -> jax.Array:
        return (jax.lax.linalg.triangular_solve(a, b, left_side=True, lower=True) ** 2).sum() / 2

    a, b = triangle(*batch), normal(*batch, 24, 7, dtype=np.float32)
    by_a, by_b = jax.jit(jax.grad(loss, (0, 1)))(a, b)
    x = scipy_solve(a, b, lower=True)
    expected = scipy_solve(a, x, lower=True, trans=1)
    assert distance(by_b, expected) < 1e-5
    assert distance(by_a, -np.tril(expected @ x.mT)) < 2e-3  # Its product may be in TF32.


# Tensor cores


def test_mma_m16n8k8_multiplies() -> None:
    a, b, c = normal(16, 8), normal(8, 8), normal(16, 8, dtype=np.float32)
    # Lane n holds the nth pair of each 8 x 8 tile, and b's tile is stored by columns.
    tiles = c[:8], c[8:], a[:8], a[8:], b.T, b
    rows = np.hstack([tile.copy().view(np.uint32).reshape(32, -1) for tile in tiles])
    body = """ld.global.v4.b32 {%r1, %r2, %r3, %r4}, [%mine];
        ld.global.v4.b32 {%r5, %r6, %r7, %r8}, [%mine + 16];
        mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32
            {%r1, %r2, %r3, %r4}, {%r5, %r6}, {%r7}, {%r1, %r2, %r3, %r4};
        st.global.v4.b32 [%mine], {%r1, %r2, %r3, %r4};"""
    out = run_ptx(body, rows).view(np.float32)
    found = np.vstack([out[:, :2].reshape(8, 8), out[:, 2:4].reshape(8, 8)])
    assert distance(found, a.astype(float) @ b.astype(float) + c) < 1e-6


@pytest.mark.skipif(CARD in ("t4", "b200"), reason="Triton needs sm_80, and uses tcgen05 on a B200")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "int8"])
def test_tritons_product_matches_the_cpu(dtype: str) -> None:
    triton = pytest.importorskip("jax.experimental.pallas.triton")
    out = jax.ShapeDtypeStruct((64, 128), jnp.int32 if dtype == "int8" else jnp.float32)

    def body(a: Any, b: Any, result: Any) -> None:
        result[...] = jnp.dot(a[...], b[...], preferred_element_type=out.dtype)

    product = pl.pallas_call(body, out, compiler_params=triton.CompilerParams())
    a, b = ((8 * normal(64, n)).astype(jnp.dtype(dtype)) for n in (64, 128))
    assert error(product, a, b, reference=jnp.dot) < 2e-3


@needs_mosaic
@needs_hopper
def test_jaxs_flash_attention_3_matches_the_cpu() -> None:
    from jax.experimental.pallas.ops.gpu import attention_mgpu

    flash = functools.partial(
        attention_mgpu.attention, config=attention_mgpu.TuningConfig(64, 64, 2)
    )
    plain = functools.partial(jax.nn.dot_product_attention, scale=1)
    qkv = (normal(1, 256, 2, 128, seed=seed) for seed in range(3))
    assert error(flash, *qkv, reference=plain) < 2e-3


# What it catches


@needs_mosaic
def test_an_awaited_copy_lands() -> None:
    assert np.array_equal(mosaic_copy(normal(64, 64)), normal(64, 64))


@needs_mosaic
def test_a_copy_that_is_not_awaited_leaves_nan() -> None:
    assert np.isnan(mosaic_copy(normal(64, 64), waits=0)).all()


@needs_mosaic
@needs_hopper
def test_waiting_twice_for_one_copy_is_a_deadlock() -> None:
    assert "deadlock" in output_by_hand("mosaic_copy(np.ones((64, 64), 'f2'), waits=2)")


@needs_mosaic
@pytest.mark.skipif(CARD not in ("t4", "l4", "a100"), reason="TMA reads zeros outside its tensor")
def test_a_copy_from_outside_the_pool_is_a_fault() -> None:
    assert "illegal address" in output_by_hand("mosaic_copy(np.ones((64, 64), 'f2'), offset=2**25)")


def test_fresh_shared_memory_holds_nan() -> None:
    body = "ld.shared.b32 %r1, [tile + 508]; st.global.b32 [%mine], %r1;"
    assert np.isnan(run_ptx(body, np.zeros((32, 1), np.float32))).all()


def test_fresh_global_memory_holds_nan() -> None:
    driver, start, size = ctypes.CDLL(building.LIBRARY), ctypes.c_void_p(), (9 << 20) + 4
    assert driver.cuMemAlloc_v2(ctypes.byref(start), ctypes.c_size_t(size)) == 0
    assert np.isnan(np.frombuffer(ctypes.string_at(start, size), np.float32)).all()
    driver.cuMemFree_v2(start)


FAULTS = {
    "the last lane reads too far": ("ld.global.b32 %r1, [%mine + 16];", "illegal address"),
    "the first lane writes too soon": ("st.global.b32 [%mine + -4], %r0;", "illegal address"),
    "misaligned": ("ld.global.v2.b32 {%r1, %r2}, [%mine + 4];", "misaligned"),
    "after shared memory": ("ld.shared.b32 %r1, [tile + 512];", "shared byte 512 of 512"),
    "before shared memory": ("st.shared.b32 [tile + -4], %r0;", "shared byte -4 of 512"),
    "warps at two barriers": ("shr.u32 %r1, %r0, 5; bar.sync %r1;", "deadlock"),
    "an unknown instruction": ("sad.u32 %r1, %r0, %r0, %r0;", "lacks this instruction"),
}


@pytest.mark.parametrize(("body", "message"), FAULTS.values(), ids=FAULTS)
def test_a_fault_names_its_kernel_and_instruction(body: str, message: str) -> None:
    output = output_by_hand(f"run_ptx({body!r}, np.zeros((64, 4), 'f4'))")
    assert message in output
    assert f"`{body.split(';')[-2].strip()}`, in block 0 of by_hand" in output


def test_a_function_has_its_own_registers_and_may_return_early() -> None:
    call = """{ .param .b32 given; .param .b32 back; st.param.b32 [given], %r0;
        call.uni (back), twice_if_odd, (given); ld.param.b32 %r2, [back]; }
        add.u32 %r1, %r1, %r2;"""
    body = f"mov.u32 %r1, 100; {call} {call} st.global.b32 [%mine], %r1;"
    found = run_ptx(body, np.zeros((32, 1), np.int32))
    assert found.ravel().tolist() == [100 + 2 * n * (1 + n % 2) for n in range(32)]


def test_an_inactive_lane_may_have_an_illegal_address() -> None:
    body = """setp.lt.u32 %p1, %r0, 31;
        @%p1 ld.global.b32 %r1, [%mine + 4];
        @%p1 st.global.b32 [%mine], %r1;"""
    found = run_ptx(body, np.arange(32, dtype=np.int32)[:, None])
    assert found.ravel().tolist() == [*range(1, 32), 31]


def test_too_much_shared_memory_is_a_fault() -> None:
    assert "invalid launch" in output_by_hand("run_ptx('', np.zeros((32, 1)), 49 << 10)")


@pytest.mark.parametrize("name", ["cublasDtrsm_v2", "cuMemAllocManaged", "cudaLaunchKernel"])
def test_a_missing_function_is_a_fault_that_names_it(name: str) -> None:
    output = output_by_hand(f"ctypes.CDLL(LIBRARY).{name}(); run_ptx('', np.zeros((32, 1)))")
    assert f"lacks the function {name}" in output
    assert "RuntimeError" in output


def test_the_real_ptxas_judges_each_program(tmp_path: Path) -> None:
    (tmp_path / "in.ptx").write_text(
        ".version 8.0\n.target sm_75\n.address_size 64\n.entry k() { cp.async.wait_all; }"
    )
    command = "ptxas", "-arch=sm_75", tmp_path / "in.ptx", "-o", tmp_path / "out"
    done = subprocess.run(command, capture_output=True, env=os.environ | {"SIMULATOR_QUICK": "0"})
    assert done.returncode
    assert b"sm_80" in done.stderr


# Counts


def test_counts_start_again_at_each_call() -> None:
    counts()
    run_ptx("", np.zeros((32, 1)))
    once = "modules loaded", "uploads", "launches outside graphs", "downloads"
    assert counts().items() >= dict.fromkeys(once, 1).items()
    assert "uploads" not in counts()


@pytest.mark.parametrize("flags", ["", "--xla_gpu_autotune_level=4"])
def test_autotuning_is_counted_if_the_caller_turns_it_on(flags: str) -> None:
    code = """import jax, numpy as np
from tests.simulator.counters import counts
x = np.ones((32, 32), np.float16)
print("sum", float(np.asarray(jax.jit(jax.numpy.dot)(x, x)).sum()), counts())"""
    output = output_of(run.__file__, "t4", sys.executable, "-c", code, XLA_FLAGS=flags)
    assert "sum 32768.0" in output
    assert ("timed events" in output) == bool(flags)


# run.py


def test_a_simulated_process_can_start_another_card() -> None:
    other = "a100" if CARD == "l4" else "l4"
    code = "import jax; print(jax.devices()[0].device_kind, jax.numpy.arange(4).sum())"
    output = output_of(run.__file__, other, sys.executable, "-c", code)
    assert f"NVIDIA {other.upper()}" in output
    assert " 6\n" in output
    assert "Building" not in output


def test_what_it_compiles_stays_out_of_the_users_caches() -> None:
    given = {"XDG_CACHE_HOME": "/mine", "JAX_COMPILATION_CACHE_DIR": "/mine/jax"}
    variables = run.environment("t4", Path("/mine/jaxllm-simulator/build"), given)
    assert variables["XDG_CACHE_HOME"] == "/mine/jaxllm-simulator/cache"
    assert "JAX_COMPILATION_CACHE_DIR" not in variables


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["v100", "true"], "t4|l4|a100|h100"),
        (["t4"], "Give a command"),
        (["t4", "no-such-program"], "Cannot run 'no-such-program'"),
    ],
)
def test_a_bad_command_line_is_explained(arguments: list[str], message: str) -> None:
    assert message in output_of(run.__file__, *arguments)


def test_a_missing_compiler_is_explained(tmp_path: Path) -> None:
    empty = str(tmp_path)
    output = output_of(run.__file__, "t4", "true", PATH=empty, SIMULATOR_USER_CACHE=empty)
    assert "needs g++" in output


def test_missing_wheels_are_explained() -> None:
    assert "pip install" in output_of("-S", run.__file__, "t4", "true")
