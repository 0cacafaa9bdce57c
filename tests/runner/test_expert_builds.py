"""Steps with adapters on experts or with DeepSeek's router, compiled for cards without one."""

import pytest

from benchmarks.compile_report import Forward
from tests.support import needs_cuda_plugin, needs_mosaic

pytestmark = [needs_cuda_plugin, needs_mosaic, pytest.mark.slow]

GLM = {"architectures": ["Glm4MoeForCausalLM"], "model_type": "glm4_moe"}
GLM |= {"n_routed_experts": 128, "moe_intermediate_size": 768, "n_group": 8, "topk_group": 4}


@pytest.mark.parametrize(("target", "tokens"), [("t4", 16), ("h100", 2048)])
def test_such_a_step_is_one_graph_within_the_plan(target, tokens):
    settings = {"max_expert_lora_rank": 16, "enable_return_routed_experts": True}
    shape = GLM | {"num_hidden_layers": 2}
    forward = Forward.compile(target, "qwen3-30b-a3b", tokens, 4, settings, **shape)
    assert forward.build.is_capturable and not forward.build.sorts and not forward.large_copies()
    assert forward.build.temporary_bytes < forward.plan.temporaries
    kernels = {kind: usage for kind, usage in forward.usage().items() if "attention" not in kind}
    assert kernels.keys() >= {"expert_product", "lora_shrink", "lora_expand"}
    assert ("expert_routing" in kernels) == (tokens == 16)
    assert not any(usage.spill_bytes for usage in kernels.values())
