"""Steps of a model with recurrent layers, compiled for each card that has kernels for them."""

import pytest

from benchmarks.compile_report import Forward
from tests.support import needs_cuda_plugin, needs_mosaic

pytestmark = [pytest.mark.slow, needs_cuda_plugin, needs_mosaic]


def lean_step(target, shape, tokens, kinds, form):
    """`kinds` lists Qwen's layers, or is Nemotron's pattern."""
    layers = {"num_hidden_layers": len(kinds), "layer_types": [f"{k}_attention" for k in kinds]}
    layers = {"hybrid_override_pattern": kinds} if isinstance(kinds, str) else layers
    forward = Forward.compile(target, shape, tokens, form=form, **layers)
    build = forward.build
    assert not (forward.large_copies() or build.sorts)
    assert build.is_capturable and build.temporary_bytes < forward.plan.temporaries
    assert not any(usage.spill_bytes for usage in forward.usage().values())
    return forward


@pytest.mark.parametrize("target", ["a100", "t4"])
def test_a_step_with_prompts_has_no_loop(target):
    forward = lean_step(target, "qwen3.5-9b", 2048, ["linear", "full"], form=0)
    assert {"delta_net", "delta_net_solve", "delta_net_walk"} <= forward.usage().keys()


def test_a_decode_step_has_at_most_13_launches_a_layer():
    forward = lean_step("l4", "qwen3.5-0.8b", 64, [*3 * ["linear"], "full"], form=2)
    assert forward.build.launches <= 4 * 13 + 5  # Five come before or after the layers.


@pytest.mark.parametrize(
    ("target", "shape", "pattern"),
    [("h100", "nemotron-3-nano-30b-a3b", "ME*"), ("t4", "nemotron-3-nano-4b", "M-*")],
)
def test_nemotrons_step_with_prompts_has_no_loop(target, shape, pattern):
    usage = lean_step(target, shape, 2048, pattern, form=0).usage()
    assert {"delta_net", "delta_net_solve", "delta_net_walk"} <= usage.keys()
    assert ("expert_product" in usage) == ("E" in pattern)


def test_mamba_and_its_mlp_decode_in_at_most_13_launches():
    one, three = (lean_step("l4", "nemotron-3-nano-4b", 64, "M-" * n + "*", form=2) for n in (1, 3))
    assert three.build.launches - one.build.launches <= 2 * 13
