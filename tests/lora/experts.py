"""Adapters on experts, in both of PEFT's layouts."""

import copy

import numpy as np

from jaxllm.lora.request import LoRARequest
from tests.lora.support import random_adapter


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
