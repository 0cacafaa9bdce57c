"""The logit lens: reads any layer's hidden states through the model's final norm and head."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxllm._utils.arrays import finite_floats
from jaxllm._utils.checks import check_integer, token_ids
from jaxllm.engine.core import EngineCore
from jaxllm.errors import invalid
from jaxllm.sites import HEADS, Site


def logit_lens(core: EngineCore, hidden_states: Any, wanted: Any) -> dict[Any, NDArray[np.float32]]:
    """Maps each layer's states [..., hidden] to logprobs [..., vocabulary or wanted ids]."""
    core.check_awake()
    core.input_processor.require_head()
    dims, sites = core.model_runner.store.skeleton.dimensions, core.input_processor.sites.sites
    if not isinstance(hidden_states, Mapping):
        rule = "map layers to states, as an output's hidden_states and prompt_hidden_states do"
        raise invalid("hidden_states", type(hidden_states).__name__, rule)
    columns: Any = slice(None)
    if wanted is not None:
        columns = token_ids("token_ids", wanted)
        check_integer("token_ids", max(columns), 0, dims.vocab - 1)
    found = {}
    for layer, given in hidden_states.items():
        located = sites.locate("hidden_states", layer, read=True)
        if located.site.part == HEADS:
            raise invalid("hidden_states", layer, "lie in the residual stream, as heads do not")
        is_final = located.site == Site(sites.depth)  # Those have been through the norm.
        states, width = finite_floats("hidden_states", given), located.width
        if states.shape[-1:] != (width,) or not states.size:
            raise invalid("hidden_states", list(states.shape), f"have the shape [..., {width}]")
        chunks = core.model_runner.logprobs_of_states(states.reshape(-1, width), normed=is_final)
        rows = np.concatenate([chunk[:, columns] for chunk in chunks])
        found[layer] = rows.reshape(*states.shape[:-1], -1)
    return found
