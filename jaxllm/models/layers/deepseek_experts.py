"""DeepSeek's mixture of experts, which GLM and Nemotron have too.

Its router chooses by one set of numbers and weighs by another. Every token also goes through a
shared MLP.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxllm.errors import invalid, unsupported
from jaxllm.models.layers.common import Constant, GatedMLP, Linear, Module, activation
from jaxllm.models.layers.experts import QWEN_EXPERTS, ExpertNames, Experts, ExpertSizes, Router
from jaxllm.models.layers.ops import Activation
from jaxllm.models.parallel.splits import INPUTS, OUTPUTS, Split
from pallas_kernels.experts import Routes
from pallas_kernels.experts.routing import ranked

_NEMOTRON_EXPERTS = ExpertNames(
    router="mixer.gate.weight",
    gate_up=("mixer.experts.{}.up_proj.weight",),
    down="mixer.experts.{}.down_proj.weight",
    module="mixer.experts",
    gated=False,
)


class _GroupedExperts(Experts):
    """Experts of which a token may choose only those in its best groups.

    In DeepSeek-V3's form, each score is a sigmoid, and a bias evens out the experts' load. In V2's,
    the scores are a softmax, and there is no bias.
    """

    shared: "GatedMLP | UngatedMLP | None"

    def __init__(
        self,
        config: Any,
        names: ExpertNames,
        hidden: int,
        activate: Activation,
        dtype: DTypeLike,
        *,
        softmax: bool,
    ) -> None:
        count, top_k = config.n_routed_experts, config.num_experts_per_tok
        sizes = ExpertSizes(count, top_k or 0, hidden, config.moe_intermediate_size)
        super().__init__(names, sizes, activate, dtype, renormalise=bool(config.norm_topk_prob))
        _check_router(config, softmax=softmax)
        self.groups, self.kept_groups = _groups(config, softmax=softmax)
        self.scale = float(config.routed_scaling_factor)
        bias = names.router.removesuffix("weight") + "e_score_correction_bias"
        self.correction = None if softmax else Constant(bias, count)

    def route(self, x: jax.Array, logits: jax.Array) -> tuple[jax.Array, Routes]:
        if not self.correction and (self.groups, self.scale) == (1, 1):
            return super().route(x, logits)
        scores = jax.nn.sigmoid(logits) if self.correction else jax.nn.softmax(logits)
        keys = scores + self.correction() if self.correction else logits
        rows, routes = super().route(x, self._in_best_groups(lax.stop_gradient(keys)))
        is_chosen = routes.choices[..., None] == jnp.arange(scores.shape[1])
        weights = jnp.where(is_chosen, scores[:, None], 0).sum(axis=2)
        if self.renormalise:
            weights /= weights.sum(axis=1, keepdims=True) + 1e-20
        # Without the barrier, XLA computes each column that `combine` takes in a launch of its own.
        weights = lax.optimization_barrier(weights * self.scale)
        return rows, dataclasses.replace(routes, weights=weights)

    def _in_best_groups(self, keys: jax.Array) -> jax.Array:
        """Lowers keys [tokens, experts] to minus infinity outside each token's best groups."""
        if self.groups == 1:
            return keys
        grouped = keys.reshape(len(keys), self.groups, -1)
        if self.correction:  # A group is as good as its two best experts together.
            merits = jnp.where(ranked(grouped) < 2, grouped, 0).sum(axis=2)
        else:
            merits = grouped.max(axis=2)
        is_kept = ranked(merits) < self.kept_groups
        return jnp.where(is_kept[..., None], grouped, -jnp.inf).reshape(keys.shape)

    def mix(self, x: jax.Array, logits: jax.Array) -> jax.Array:
        routed = self.routed(x, logits)
        return self.ops.add(routed, self.shared(x)) if self.shared else routed

    def routed(self, x: jax.Array, logits: jax.Array) -> jax.Array:
        """Does `mix` without the shared MLP."""
        return super().mix(x, logits)

    def splits(self) -> list[tuple[Any, Split]]:
        return [*super().splits(), *(self.shared.splits() if self.shared else ())]


class DeepseekExperts(_GroupedExperts):
    """The gated experts of DeepSeek and GLM, whose tensors are under `mlp`."""

    def __init__(self, config: Any, dtype: DTypeLike, *, softmax: bool = False) -> None:
        """Reads the configuration. `softmax` selects DeepSeek-V2's router."""
        hidden, activate = config.hidden_size, activation("hidden_act", config.hidden_act)
        super().__init__(config, QWEN_EXPERTS, hidden, activate, dtype, softmax=softmax)
        if getattr(config, "mlp_bias", False):
            raise unsupported("mlp_bias", True, "This family's shared experts have no biases.")
        inner = config.moe_intermediate_size * (config.n_shared_experts or 0)
        name = "mlp.shared_experts"
        self.shared = GatedMLP(name, hidden, inner, activate, dtype) if inner else None


class UngatedMLP(Module):
    """The MLP whose tensors are `up_proj` and `down_proj` under `name`."""

    def __init__(
        self,
        name: str,
        hidden: int,
        inner: int,
        activate: Activation,
        dtype: DTypeLike,
        *,
        bias: bool = False,
    ) -> None:
        self.up = Linear(hidden, {f"{name}.up_proj": inner}, dtype, bias=bias)
        self.down = Linear(inner, {f"{name}.down_proj": hidden}, dtype, bias=bias)
        self.activation = activate

    def __call__(self, x: jax.Array) -> jax.Array:
        """Maps x [tokens, hidden] to float32 of the same shape."""
        return self.down(self.activation(self.up(x).astype(jnp.float32)), wide=True)

    def splits(self) -> list[tuple[Linear, Split]]:
        widths = self.up.widths
        return [(self.up, Split(OUTPUTS, widths)), (self.down, Split(INPUTS, widths))]


class NemotronExperts(_GroupedExperts):
    """Nemotron's ungated experts, whose tensors are under `mixer`.

    With `moe_latent_size`, the routed ones work in a narrower space, between two projections.
    """

    def __init__(self, config: Any, dtype: DTypeLike) -> None:
        hidden, latent, bias = config.hidden_size, config.moe_latent_size, config.mlp_bias
        names, activate = _NEMOTRON_EXPERTS, activation("mlp_hidden_act", config.mlp_hidden_act)
        super().__init__(config, names, latent or hidden, activate, dtype, softmax=False)
        self.router = Router(names, config.n_routed_experts, hidden, dtype)
        inner = config.moe_shared_expert_intermediate_size
        self.shared = UngatedMLP("mixer.shared_experts", hidden, inner, activate, dtype, bias=bias)
        self.to_latent, self.from_latent = (
            Linear(inputs, {f"mixer.{name}_latent_proj": outputs}, dtype, bias=bias)
            if latent
            else None
            for name, inputs, outputs in (("fc1", hidden, latent), ("fc2", latent, hidden))
        )

    def routed(self, x: jax.Array, logits: jax.Array) -> jax.Array:
        if not (self.to_latent and self.from_latent):
            return super().routed(x, logits)
        return self.from_latent(super().routed(self.to_latent(x), logits), wide=True)


def _check_router(config: Any, *, softmax: bool) -> None:
    """Refuses the fields of published configurations that ask for another family's router."""
    allowed: dict[str, list[Any]] = {
        "scoring_func": ["softmax" if softmax else "sigmoid"],
        "topk_method": ["greedy", "group_limited_greedy"] if softmax else ["noaux_tc"],
        "moe_layer_freq": [1],
        # DeepSeek's own code for V2 and that of transformers disagree about what True means.
        "norm_topk_prob": [False] if softmax else [False, True],
    }
    for name, values in allowed.items():
        if (value := getattr(config, name, None)) not in (None, *values):
            raise unsupported(name, value, f"This family has {' or '.join(map(repr, values))}.")


def _groups(config: Any, *, softmax: bool) -> tuple[int, int]:
    """Returns the number of groups, and how many a token keeps. It is (1, 1) if it keeps all."""
    experts, groups = config.n_routed_experts, config.n_group or 1
    kept = config.topk_group or groups
    if kept == groups or (softmax and config.topk_method != "group_limited_greedy"):
        return 1, 1
    if groups < 1 or experts % groups:
        raise invalid("n_group", groups, f"divide the {experts} experts")
    least = -(-config.num_experts_per_tok * groups // experts)
    if not least <= kept <= groups:
        raise invalid("topk_group", kept, f"be from {least} to the {groups} groups")
    return groups, kept
