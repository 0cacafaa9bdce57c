"""The logit lens: reads any layer's hidden states through the model's final norm and head."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxllm._utils.arrays import finite_floats
from jaxllm._utils.checks import check_integer, token_ids
from jaxllm.engine.core import EngineCore
from jaxllm.errors import invalid


def logit_lens(core: EngineCore, hidden_states: Any, wanted: Any) -> dict[int, NDArray[np.float32]]:
    """Maps each layer's states [..., hidden] to logprobs [..., vocabulary or wanted ids]."""
    core.check_awake()
    core.input_processor.require_head()
    model = core.model_runner.store.skeleton
    dims, depth = model.dimensions, len(model.layers)
    if not isinstance(hidden_states, Mapping):
        rule = "map layers to states, as an output's hidden_states and prompt_hidden_states do"
        raise invalid("hidden_states", type(hidden_states).__name__, rule)
    columns: Any = slice(None)
    if wanted is not None:
        columns = token_ids("token_ids", wanted)
        check_integer("token_ids", max(columns), 0, dims.vocab - 1)
    found = {}
    for layer, given in hidden_states.items():
        check_integer("hidden_states", layer, -depth - 1, depth)
        is_final = layer in (-1, depth)  # Those have been through the norm.
        states, width = finite_floats("hidden_states", given), dims.hidden
        width = dims.final_width if is_final else width
        if states.shape[-1:] != (width,) or not states.size:
            raise invalid("hidden_states", list(states.shape), f"have the shape [..., {width}]")
        chunks = core.model_runner.logprobs_of_states(states.reshape(-1, width), normed=is_final)
        rows = np.concatenate([chunk[:, columns] for chunk in chunks])
        found[layer] = rows.reshape(*states.shape[:-1], -1)
    return found
