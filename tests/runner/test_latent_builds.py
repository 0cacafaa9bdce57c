"""Steps of the models with latent attention, compiled for each card."""

import pytest

from benchmarks.card_costs.launches import launches_between_layers
from benchmarks.compile_report import Forward
from tests.support import needs_cuda_plugin, needs_mosaic

pytestmark = [pytest.mark.slow, needs_cuda_plugin, needs_mosaic]


def lean_step(target, shape, tokens, slots=0, settings=None, **changes):
    forward = Forward.compile(target, shape, tokens, slots, settings, **changes)
    build = forward.build
    assert not (forward.large_copies() or build.sorts or build.sliced_kernels)
    assert build.is_capturable and build.temporary_bytes < forward.plan.temporaries
    usage = forward.usage()
    assert {"paged_attention", "gated_expert_product"} <= usage.keys()
    assert not any(each.spill_bytes for each in usage.values())
    assert all(array.shape == (8191, 1, 1, 16, 576) for array in forward.cache.arrays)
    return forward


@pytest.mark.parametrize(
    ("target", "tokens"), [("h100", 64), ("h100", 8192), ("a100", 2048), ("l4", 64)]
)
def test_glm(target, tokens):
    forward = lean_step(target, "glm-4.7-flash", tokens, num_hidden_layers=3)
    # The fewest are those from the dense first layer to the second.
    assert tokens > 64 or launches_between_layers(forward.build) <= 19


@pytest.mark.parametrize("tokens", [64, 2048])
def test_glm_with_adapters_and_an_8_bit_kv_cache(tokens):
    settings = {"kv_cache_dtype": "fp8", "max_lora_rank": 64}
    lean_step("h100", "glm-4.7-flash", tokens, 11, settings, num_hidden_layers=2)


def test_deepseek_v3_in_fp8_on_eight_cards():
    changes = {"num_hidden_layers": 2, "first_k_dense_replace": 1}
    changes["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    forward = lean_step("h100", "deepseek-v3", 64, 0, {"tensor_parallel_size": 8}, **changes)
    assert not forward.widened_weights()
