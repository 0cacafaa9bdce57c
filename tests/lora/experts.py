"""Adapters on experts, in both of PEFT's layouts."""

import copy

import numpy as np
import pytest

from jaxllm.lora.request import LoRARequest
from tests.lora.support import assert_scores, random_adapter
from tests.support import greedy, random_prompts, run

PROMPTS = random_prompts([1, 30, 7, 45, 12, 3], shared=20)
SCORED = greedy(5, logprobs=5)


def stacked_adapter(base, folder, seed=0, *, router=True, stacks=("up_proj", "down_proj"), **more):
    """Has PEFT adapt the experts' stacks, the routers and one linear layer. Returns its model."""
    names = [name for name, _ in base.named_parameters()]
    wanted = [n for n in names if ".experts." in n and n.endswith(stacks)]
    ends = ".gate.weight", ".router.weight", ".router.proj.weight"
    wanted += [name for name in names if router and name.endswith(ends)]
    options = {"r": 3, "target_modules": ["o_proj"], "target_parameters": wanted} | more
    return random_adapter(base, folder, seed, **options)


def paired_adapter(base, number, spelling="mlp.experts.{}.{}", parts=None, rank=2):
    """Returns a request with a pair for most experts' projections, and the model with them merged.

    One expert has none, and one has another rank and scale.
    """
    import torch

    parts = parts or ("gate_proj", "up_proj", "down_proj")
    model, rng, tensors = copy.deepcopy(base), np.random.default_rng(number), {}
    for n, layer in enumerate(model.model.layers):
        if (experts := getattr(layer.mlp, "experts", None)) is None:
            continue
        weights = *experts.gate_up_proj.data.chunk(2, dim=1), experts.down_proj.data
        for part, stack in zip(parts, weights, strict=True):
            for expert in range(1, len(stack)):
                own, (outputs, inputs) = 1 if expert == 2 else rank, stack.shape[1:]
                a, b = rng.normal(0, 0.1, (own, inputs)), rng.normal(0, 0.1, (outputs, own))
                stack[expert] += torch.tensor(3 / own * b @ a)
                name = f"base_model.model.model.layers.{n}.{spelling.format(expert, part)}"
                tensors |= {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}
    config = {"r": rank, "lora_alpha": 3, "rank_pattern": {r"experts\.2\.\w+": 1}}
    return LoRARequest(str(number), number, lora_tensors=tensors, peft_config=config), model


def assert_a_mixed_batch(llm, base, folder, *more, tolerance=3e-4):
    """It has more adapters than slots, one that leaves the experts alone, and a plain request."""
    options = [{}, {"stacks": "down_proj", "router": False}, {"stacks": (), "router": False}]
    cases = [(None, base), *more]
    for n, own in enumerate(options, 1):
        model = stacked_adapter(base, folder / str(n), n, **own)
        cases.append((LoRARequest(str(folder), n, str(folder / str(n)), load_inplace=True), model))
    cases = [cases[n % len(cases)] for n in range(len(PROMPTS))]
    outputs = run(llm, PROMPTS, SCORED, lora_request=[request for request, _ in cases])
    for output, (request, model) in zip(outputs, cases, strict=True):
        assert_scores(model, output, tolerance)
        if request:
            with pytest.raises(AssertionError):
                assert_scores(base, output, tolerance)
    return outputs, [model for _, model in cases]
