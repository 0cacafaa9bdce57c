"""Steps and kernels with an 8-bit KV cache, compiled for each card."""

import jax
import pytest

from benchmarks.compile_report import MODELS, Forward
from benchmarks.cross_compile import TARGETS, compile_for
from pallas_kernels.attention import AttentionSpec
from pallas_kernels.attention.float8 import E4M3
from pallas_kernels.attention.mma import MmaAttention
from tests.runner.test_builds_for_cards import assert_lean
from tests.support import needs_cuda_plugin, needs_mosaic, slow_case

pytestmark = needs_cuda_plugin


def step_for(target, tokens, setting, depth=1, **settings):
    settings |= {"kv_cache_dtype": setting}
    return Forward.compile(
        target, MODELS[target], tokens, 0, settings, form=2, num_hidden_layers=depth
    )


@pytest.mark.parametrize(
    ("target", "tokens", "setting", "backend"),
    [
        ("a100", 64, "fp8", "auto"),
        slow_case("h100", 64, "fp8", "auto"),
        slow_case("l4", 2048, "fp8_e5m2", "auto"),
        slow_case("h100", 2048, "fp8", "triton"),
        slow_case("t4", 64, "fp8", "auto"),
        slow_case("t4", 2048, "fp8_e5m2", "auto"),
    ],
)
def test_a_step_makes_no_widened_copy_of_the_cache(target, tokens, setting, backend):
    forward = step_for(target, tokens, setting, attention_backend=backend)
    assert_lean(target, forward, None if backend == "auto" else backend)
    [cache] = forward.cache.arrays
    assert cache.dtype.itemsize == 1


@pytest.mark.slow
@needs_mosaic
@pytest.mark.parametrize(
    ("target", "head_dim", "tokens"),
    [("a100", 256, 2048), ("l4", 512, 64), ("h100", 96, 64), ("t4", 256, 64)],
)
def test_mosaic_fits_the_registers_and_shared_memory(target, head_dim, tokens):
    spec = AttentionSpec(
        2, 4, head_dim, 16, 256, "float16" if target == "t4" else "bfloat16", 0.1, cache_dtype=E4M3
    )
    backend, of = (
        MmaAttention(spec, TARGETS[target].sm, TARGETS[target].cores),
        jax.ShapeDtypeStruct,
    )
    kv_cache = backend.kv_cache_type(2**32 // spec.page_bytes + 1)
    q = of((tokens, 2, 4, head_dim), spec.dtype)
    ints = of((256, 512), "int32"), of((backend.work_size(tokens),), "int32")
    build = compile_for(target, backend.attend, q, kv_cache, *ints)
    assert not build.copies_of(kv_cache)
    [name] = [name for name in build.ptx if "paged_attention" in name]
    assert not build.usage(name).spill_bytes
    assert ("cvt.rn.f16x2.e4m3x2" in build.ptx[name]) == (TARGETS[target].sm >= 89)
