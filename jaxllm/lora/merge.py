"""Adds an adapter's updates to a model's own weights."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxllm.errors import unsupported
from jaxllm.lora.adapter import Adapter
from jaxllm.models.base import Model
from jaxllm.models.layers.common import linears


def merged(adapter: Adapter, model: Model, tensor: Callable[[str], NDArray[Any]]) -> dict[str, Any]:
    """Returns the tensors that an adapter changes, as `update_weights` takes them.

    `tensor` gives one of the model's own, laid out as in a checkpoint.
    """
    matrices = linears(model.layers)
    if adapter.changes_tower or not all(each.format.trainable for each in matrices):
        why = "It changes the vision tower" if adapter.changes_tower else "Quantising would undo it"
        raise unsupported("adapter", "…", f"{why}. Merge it into the unquantised model, with PEFT.")
    # GPT-2's checkpoint holds the layers' matrices as [in, out].
    transposed = tuple(
        f".{name}" for each in matrices if each.weight.transposed for name, _ in each.weight.parts
    )
    tensors = dict(adapter.heads)
    for module, (a, b, scale) in adapter.factors.items():
        name, update = f"{module}.weight", scale * b.astype(np.float32) @ a.astype(np.float32)
        own = tensors[name] if name in tensors else tensor(name)
        tensors[name] = own.astype(np.float32) + (update.T if name.endswith(transposed) else update)
    return tensors
