"""The choices of transformers' routers."""

import numpy as np


def reference_choices(model, ids):
    """Returns the experts [tokens, layers with experts, top_k] that a model picks for these ids."""
    import torch

    found = []
    experts = (each for name, each in model.named_modules() if name.endswith(".experts"))
    hooks = [
        each.register_forward_pre_hook(lambda _, args: found.append(args[1])) for each in experts
    ]
    with torch.no_grad():
        model(torch.tensor([ids]))
    for hook in hooks:
        hook.remove()
    return torch.stack(found, dim=1).numpy()


def assert_routed(model, output, start=0):
    """Each sample has transformers' experts. Some of its routers give them in no order."""
    for sample in output.outputs:
        expected = reference_choices(model, output.prompt_token_ids + sample.token_ids)[start:-1]
        assert sample.routed_experts.shape == expected.shape
        np.testing.assert_array_equal(np.sort(sample.routed_experts), np.sort(expected))
