"""The real step, compiled for each card on a machine that needs none."""

import functools
import importlib.util

import jax
import pytest

from benchmarks.compile_report import MODELS, Forward, Sampler, hardware_of
from benchmarks.cross_compile import compile_for
from jaxllm.runner import memory, step
from jaxllm.sampling.settings import Mode

pytestmark = pytest.mark.skipif(
    not any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13)),
    reason="compiling for a card needs JAX's CUDA plugin",
)


def assert_lean(target, forward, tokens):
    build, pools = forward.build, forward.cache.pools
    assert not forward.large_copies()
    assert not build.sorts
    aliased = build.compiled.memory_analysis().alias_size_in_bytes
    assert aliased >= sum(pool.size * pool.dtype.itemsize for pool in pools)
    assert build.temporary_bytes < memory.step_bytes(forward.dimensions, tokens, 0)
    if target != "t4":
        usage = forward.usage()
        assert usage.keys() == {"paged_attention", "merge_attention"}
        assert not any(kernel.spill_bytes for kernel in usage.values())
        assert build.is_capturable


@pytest.mark.parametrize("target", MODELS)
def test_a_decode_step(target):
    two, three = (Forward.compile(target, MODELS[target], 64, num_hidden_layers=n) for n in (2, 3))
    assert_lean(target, three, 64)
    if target != "t4":
        assert 4 < three.build.launches - two.build.launches <= 13


@pytest.mark.parametrize("target", MODELS)
def test_a_prefill_step(target):
    tokens = hardware_of(target).default_token_budget
    forward = Forward.compile(target, MODELS[target], tokens, num_hidden_layers=2)
    assert_lean(target, forward, tokens)


@pytest.mark.parametrize("target", ["l4", "t4"])
def test_a_single_key_value_head_does_not_copy_the_pool(target):
    forward = Forward.compile(
        target, MODELS[target], 64, num_hidden_layers=2, num_key_value_heads=1
    )
    assert not forward.large_copies()


@pytest.mark.parametrize("shape", ["gemma-2-2b", "minilm"])
@pytest.mark.parametrize("target", ["l4", "t4"])
def test_windows_caps_and_encoders(target, shape):
    forward = Forward.compile(target, shape, 128, num_hidden_layers=2)
    assert not forward.large_copies()
    assert forward.build.is_capturable == (target != "t4")


@pytest.mark.parametrize(
    ("target", "tokens"), [("h100", 64), ("h100", 8192), ("a100", 64), ("l4", 2048), ("t4", 64)]
)
def test_a_step_with_adapters(target, tokens):
    forward = Forward.compile(target, MODELS[target], tokens, slots=11, num_hidden_layers=1)
    assert not forward.large_copies()
    assert not any(map(forward.build.copies_of, jax.tree.leaves(forward.weights.adapters)))
    if target != "t4":
        assert forward.build.is_capturable
        kernels = [forward.build.usage(name) for name in forward.build.ptx if "lora" in name]
        assert len(kernels) >= 2 and not any(kernel.spill_bytes for kernel in kernels)


def test_logprobs_and_page_copies_need_little_memory():
    logits, ids = (
        jax.ShapeDtypeStruct((256, 151936), "float32"),
        jax.ShapeDtypeStruct((256,), "int32"),
    )
    named = jax.ShapeDtypeStruct((256, 8), "int32")
    build = compile_for("l4", functools.partial(step.report, 32), logits, ids, named)
    assert build.temporary_bytes < 4 * logits.size
    pool = jax.ShapeDtypeStruct((8191, 2, 8, 16, 128), "bfloat16")
    pages = jax.ShapeDtypeStruct((256, pool.size // 8191), pool.dtype)
    read = compile_for("l4", functools.partial(step.read_pages, 8191), pool, ids)
    write = compile_for("l4", step.write_pages, pool, ids, pages, donate_argnums=(0,))
    assert not read.copies_of(pool) and not write.copies_of(pool)


@pytest.mark.parametrize("target", MODELS)
def test_the_costliest_sampler(target):
    sampler = Sampler.compile(target, 256, 151936, max(Mode))
    assert not sampler.build.sorts
    assert sampler.build.is_capturable
    if target != "t4":
        assert 2 < sampler.passes <= 8
        assert not sampler.build.usage("cutoff").spill_bytes


def test_the_report_sees_a_copy_a_sort_and_a_loop():
    def wasteful(x, n):
        return x.T, jax.lax.fori_loop(0, n, lambda _, row: (row * row).sort(), x[0])

    x = jax.ShapeDtypeStruct((512, 256), "float32")
    build = compile_for("l4", wasteful, x, jax.ShapeDtypeStruct((), "int32"))
    assert build.copies_of(x)
    assert build.sorts
    assert not build.is_capturable
