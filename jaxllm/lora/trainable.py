"""Defines a LoRA adapter as a pytree, which `llm.model` computes with and `jax.grad` trains."""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxllm._utils.checks import as_list, check_integer, check_number
from jaxllm.errors import invalid, unsupported
from jaxllm.lora.adapter import Adapter, Targets
from jaxllm.lora.factors import Factors, peft_form
from jaxllm.lora.request import LoRARequest

__all__ = ["TrainableAdapter"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class TrainableAdapter:
    """Adds alpha / rank * lora_B @ lora_A to some linear layers. Its leaves are those factors."""

    # By the module's name in the checkpoint: "lora_A" [rank, in] and "lora_B" [out, rank].
    # Those of experts have the name of transformers' stack, and a first axis for the expert.
    factors: dict[str, dict[str, Any]]
    alphas: tuple[tuple[str, float], ...] = dataclasses.field(metadata={"static": True})

    def request(self, lora_int_id: int = 1, lora_name: str = "trained") -> LoRARequest:
        """Returns a `LoRARequest` for the present values. It replaces any adapter with that id."""
        arrays, factors = jax.device_get(self.factors), {}
        for name, alpha in self.alphas:
            a, b = (np.array(arrays[name][side]) for side in ("lora_A", "lora_B"))
            factors[name] = Factors(a, b, alpha / b.shape[-1])
        tensors, config = peft_form(factors)
        return LoRARequest(
            lora_name, lora_int_id, load_inplace=True, lora_tensors=tensors, peft_config=config
        )

    def without_arrays(self) -> LoRARequest:
        """Returns what outputs hold of an adapter that was passed as it is, and so has no id."""
        return LoRARequest("trained", 0)

    def updates(self) -> dict[str, tuple[jax.Array, jax.Array]]:
        """Returns each module's factors a and b, with the scale in b."""
        pairs = ((name, self.factors[name], alpha) for name, alpha in self.alphas)
        return {
            name: (pair["lora_A"], pair["lora_B"] * (alpha / pair["lora_B"].shape[-1]))
            for name, pair, alpha in pairs
        }

    def __repr__(self) -> str:
        count = sum(np.size(leaf) for leaf in jax.tree.leaves(self))
        return f"TrainableAdapter({len(self.factors)} modules, {count:,} parameters)"


def create_adapter(
    targets: Targets, rank: int, alpha: float | None, target_modules: Any, seed: int
) -> TrainableAdapter:
    """Returns an adapter that changes nothing yet, initialised as PEFT does."""
    check_integer("rank", rank, 1)
    if rank > targets.max_rank:
        raise invalid("rank", rank, f"be at most the engine's max_lora_rank={targets.max_rank}")
    check_number("alpha", alpha := rank if alpha is None else alpha, -math.inf)
    check_integer("seed", seed, 0)
    rng, factors, alphas, experts = np.random.default_rng(seed), {}, {}, targets.experts
    for name in _matching(targets, target_modules):
        if stack := experts.stacks.get(name):
            (*lead, outputs, inputs), own = stack.shape, min(rank, experts.max_rank or 0)
        else:
            lead, (outputs, inputs), own = (
                [],
                targets.linears.get(name) or experts.routers[name],
                rank,
            )
        a = rng.uniform(-(inputs**-0.5), inputs**-0.5, (*lead, own, inputs)).astype(np.float32)
        factors[name] = {"lora_A": a, "lora_B": np.zeros((*lead, outputs, own), np.float32)}
        alphas[name] = float(alpha * own / rank)
    return TrainableAdapter(factors, tuple(alphas.items()))


def _matching(targets: Targets, wanted: Any) -> list[str]:
    """Returns the modules that PEFT's `target_modules` means: a list of endings, or one regex."""
    names = [name for name in targets.linears if f"{name}.weight" not in targets.heads]
    if (experts := targets.experts).max_rank:
        names += [*experts.stacks, *(() if wanted == "all-linear" else experts.routers)]
    if isinstance(wanted, str):
        patterns = {wanted: ".*" if wanted == "all-linear" else wanted}
    else:
        listed = as_list("target_modules", wanted)
        patterns = {each: rf"(.*\.)?{re.escape(str(each))}" for each in listed}
    endings = sorted({name.rpartition(".")[2] for name in names})
    rule = f"name linear layers, in a list of endings such as {endings} or as one whole regex"
    if experts.stacks and not experts.max_rank:
        rule += " (experts and routers need an engine with max_expert_lora_rank)"
    try:
        found = {key: {n for n in names if re.fullmatch(its, n)} for key, its in patterns.items()}
    except re.error:
        raise invalid("target_modules", wanted, rule) from None
    if (unmatched := [key for key, its in found.items() if not its]) or not found:
        raise invalid("target_modules", unmatched, rule)
    return [name for name in names if any(name in its for its in found.values())]


def as_trainable(adapter: Adapter, heads: Mapping[str, Any]) -> TrainableAdapter:
    """Returns a loaded adapter's factors in float32. `heads` are the classifier's tensors."""
    if adapter.heads or any(f"{name}.weight" in heads for name in adapter.factors):
        raise unsupported("lora_request", "…", "It changes a classifier, which only PEFT trains.")
    factors = {
        name: {"lora_A": a.astype(np.float32), "lora_B": b.astype(np.float32)}
        for name, (a, b, _) in adapter.factors.items()
    }
    alphas = tuple((name, float(each.scale * each.rank)) for name, each in adapter.factors.items())
    return TrainableAdapter(factors, alphas)
