"""Adds an adapter's updates to a model's own weights."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxllm.errors import unsupported
from jaxllm.lora.adapter import Adapter
from jaxllm.models.base import Model
from jaxllm.models.layers.common import linears
from jaxllm.models.layers.experts import adaptable


def merged(adapter: Adapter, model: Model, tensor: Callable[[str], NDArray[Any]]) -> dict[str, Any]:
    """Returns the tensors that an adapter changes, as `update_weights` takes them.

    `tensor` gives one of the model's own, laid out as in a checkpoint.
    """
    matrices = linears(model.layers)
    of_experts = {
        (prefix := model.layer_prefix.format(n)) + each.adapter_name: (prefix, each.weight)
        for n, layer in enumerate(model.layers)
        for each in adaptable(layer)[len(linears(layer)) :]
    }
    weights = [each.weight for each in matrices]
    weights += [weight for name, (_, weight) in of_experts.items() if name in adapter.factors]
    if adapter.changes_tower or not all(each.format.trainable for each in weights):
        why = "It changes the vision tower" if adapter.changes_tower else "Quantising would undo it"
        raise unsupported("adapter", "…", f"{why}. Merge it into the unquantised model, with PEFT.")
    # GPT-2's checkpoint holds the layers' matrices as [in, out].
    transposed = tuple(
        f".{name}" for each in matrices if each.weight.transposed for name, _ in each.weight.parts
    )
    tensors = dict(adapter.heads)
    for module, (a, b, scale) in adapter.factors.items():
        name, update = f"{module}.weight", scale * b.astype(np.float32) @ a.astype(np.float32)
        if module in of_experts:
            prefix, weight = of_experts[module]
            name = module if weight.parts[1:] else prefix + weight.parts[0][0]
            update = update.swapaxes(-1, -2) if weight.transposed else update
            # Experts are most of a model, so the host keeps them in no wider type than it must.
            tensors[name] = (tensor(name).astype(np.float32) + update).astype(weight.format.dtype)
            continue
        own = tensors[name] if name in tensors else tensor(name)
        tensors[name] = own.astype(np.float32) + (update.T if name.endswith(transposed) else update)
    return tensors
