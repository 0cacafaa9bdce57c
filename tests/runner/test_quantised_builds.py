"""Steps with quantised weights, compiled for each card on a machine that needs none."""

import jax
import pytest

from benchmarks.compile_report import QUANTISED, Forward
from tests.support import needs_cuda_plugin, needs_mosaic, slow_case

pytestmark = needs_cuda_plugin

BY_ROW = {"quant_method": "fp8", "activation_scheme": "dynamic"}
CONFIGS = QUANTISED | {"fp8": QUANTISED["fp8"] | BY_ROW, "fp8-by-row": BY_ROW}


def compiled(target, shape, tokens, name, depth=2, **settings):
    fields = {"quantization_config": CONFIGS[name], "num_hidden_layers": depth}
    forward = Forward.compile(target, shape, tokens, 0, settings, form=2, **fields)
    assert forward.build.temporary_bytes < forward.plan.temporaries and not forward.build.sorts
    return forward


@pytest.mark.slow
@needs_mosaic
@pytest.mark.parametrize(
    ("target", "shape", "tokens", "name", "settings"),
    [
        ("t4", "qwen2.5-14b", 16, "awq", {}),
        ("t4", "qwen2.5-14b", 64, "nf4", {}),
        ("t4", "qwen2.5-14b", 384, "fp8", {}),
        ("t4", "qwen2.5-14b", 384, "awq", {}),
        ("t4", "gpt-oss-20b", 1024, "mxfp4", {}),
        ("t4", "gpt-oss-20b", 16, "mxfp4", {}),
        ("t4", "qwen2.5-14b", 16, "nvfp4", {}),
        ("t4", "qwen3-30b-a3b", 384, "nvfp4", {}),
        ("a100", "llama-3.1-8b", 384, "nvfp4", {}),
        ("a100", "llama-3.1-8b", 64, "awq", {}),
        ("a100", "llama-3.1-8b", 384, "nf4", {}),
        ("l4", "llama-3.1-8b", 2048, "fp8", {}),
        ("h100", "llama-3.1-8b", 16, "fp8", {}),
        ("l4", "qwen2.5-14b", 16, "nf4", {"kv_cache_dtype": "fp8"}),
        ("l4", "gpt-oss-20b", 16, "mxfp4", {}),
        ("l4", "gpt-oss-20b", 16, "mxfp4", {"tensor_parallel_size": 2}),
        ("h100", "qwen3-30b-a3b", 384, "awq", {}),
        ("h100", "qwen3-30b-a3b", 16, "nvfp4", {"tensor_parallel_size": 2}),
        ("h100", "llama-3.1-70b", 64, "awq", {"tensor_parallel_size": 2}),
    ],
)
def test_the_kernel_reads_the_weights_as_they_are(target, shape, tokens, name, settings):
    forward = compiled(target, shape, tokens, name, **settings)
    assert not forward.large_copies() and not forward.widened_weights()
    assert forward.build.is_capturable
    kernels = [usage for kind, usage in forward.usage().items() if "product" in kind]
    assert kernels and not any(usage.spill_bytes for usage in kernels)


@pytest.mark.slow
@needs_mosaic
@pytest.mark.parametrize(
    ("target", "shape", "name"),
    [
        ("t4", "qwen2.5-14b", "awq"),
        ("a100", "llama-3.1-8b", "nf4"),
        ("h100", "llama-3.1-8b", "fp8"),
        ("h100", "llama-3.1-8b", "nvfp4"),
    ],
)
def test_a_long_prefill_decodes_each_matrix_once_for_cublas(target, shape, name):
    forward = compiled(target, shape, 2048, name)
    assert forward.widened_weights() and forward.build.is_capturable
    assert not any("matrix_product" in kind for kind in forward.usage())


@pytest.mark.slow
@needs_mosaic
@pytest.mark.parametrize(("target", "tokens"), [("l4", 16), ("h100", 2048)])
def test_cublas_multiplies_8_bit_floats_with_a_scale_for_each_row(target, tokens):
    forward = compiled(target, "llama-3.1-8b", tokens, "fp8-by-row")
    assert forward.build.hlo.count('custom_call_target="__cublas$lt$matmul$f8"') == 2 * 4
    assert not forward.large_copies() and not forward.widened_weights()


@pytest.mark.parametrize(
    ("tokens", "name"), [(16, "awq"), slow_case(64, "nf4"), slow_case(2048, "fp8")]
)
def test_xla_decodes_a_block_at_a_time(tokens, name):
    forward = compiled("t4", "qwen2.5-14b", tokens, name, attention_backend="xla")
    assert forward.widened_weights()
    if tokens <= 64:
        layer = jax.tree.leaves(forward.weights.layers[0])
        assert forward.build.temporary_bytes < 1.5 * sum(a.size * a.dtype.itemsize for a in layer)
