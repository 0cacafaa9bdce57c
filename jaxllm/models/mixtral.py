"""Mixtral: Mistral with experts."""

from typing import Any

from jax.typing import DTypeLike

from jaxllm.models.layers.experts import ExpertNames
from jaxllm.models.mistral import Mistral

_EXPERT = "block_sparse_moe.experts.{}."
_NAMES = ExpertNames(
    router="block_sparse_moe.gate.weight",
    gate_up=(_EXPERT + "w1.weight", _EXPERT + "w3.weight"),
    down=_EXPERT + "w2.weight",
    router_module="mlp.gate",
)


class Mixtral(Mistral):
    """The Mixtral family."""

    model_type = "mixtral"
    has_experts = True

    def __init__(self, config: Any, dtype: DTypeLike) -> None:
        super().__init__(config, dtype)
        for layer in self.layers:
            layer.use_experts(_NAMES, config, config.intermediate_size, dtype, renormalise=True)
