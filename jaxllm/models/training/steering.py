"""Applies steering vectors in the passes of `llm.model`, where they have gradients."""

import collections
import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm._utils.checks import check_integer
from jaxllm.errors import invalid
from jaxllm.sites import Sites
from jaxllm.steering import SteeringVector


def _unchecked(static: tuple[Any, ...], leaves: tuple[Any, Any]) -> SteeringVector:
    """Rebuilds a steering vector around any leaves, which may be gradients or placeholders."""
    steering = object.__new__(SteeringVector)
    names = "layer", "positions", "mode", "vector", "scale"
    vars(steering).update(zip(names, (*static, *leaves), strict=True))
    return steering


jax.tree_util.register_pytree_node(
    SteeringVector, lambda v: ((v.vector, v.scale), (v.layer, v.positions, v.mode)), _unchecked
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Change:
    """One steering vector, placed in a batch whose rows lie end to end."""

    vector: jax.Array  # [rows, width]
    scale: Any
    rows: jax.Array  # [tokens]: the row of `vector` that each token takes, or -1 for none.
    mode: str = dataclasses.field(metadata={"static": True})
    part: str = dataclasses.field(metadata={"static": True})
    start: int = dataclasses.field(metadata={"static": True})  # The first column that it changes.


def steered(x: jax.Array, changes: Iterable[Change], part: str) -> jax.Array:
    """Applies, in order, those changes that are for this part to float32 x [tokens, width]."""
    for change in (each for each in changes if each.part == part):
        vectors = change.vector[change.rows]
        columns = slice(change.start, change.start + vectors.shape[1])
        old, amount = x[:, columns], change.scale
        if change.mode == "ablate":
            amount = -amount * ((old * vectors).sum(1) / (vectors * vectors).sum(1))[:, None]
        new = amount * vectors + (0 if change.mode == "replace" else old)
        x = x.at[:, columns].set(jnp.where(change.rows[:, None] >= 0, new, old))
    return x


def changes_by_layer(
    vectors: list[SteeringVector], sites: Sites, mask: jax.Array, prompt_lengths: Any
) -> dict[int, list[Change]]:
    """Places steering vectors in a batch with mask [batch, length]. Padding has no position."""
    found = collections.defaultdict(list)
    for each in vectors:
        located = each.locate(sites)
        rows = jnp.where(mask, _rows(each, mask, prompt_lengths), -1).reshape(-1)
        vector = jnp.atleast_2d(each.vector).astype(jnp.float32)
        change = Change(vector, each.scale, rows, each.mode, located.site.part, located.start)
        found[located.site.layer].append(change)
    return found


def _rows(steering: SteeringVector, mask: jax.Array, prompt_lengths: Any) -> jax.Array:
    """Returns the row of the vector that each token takes, or -1: [batch, length]."""
    (batch, length), given = mask.shape, steering.positions
    positions = mask.cumsum(axis=1) - 1
    if prompt_lengths is None and given in ("prompt", "generated"):
        raise invalid("prompt_lengths", None, f"be given to steer the positions {given!r}")
    lengths = mask.sum(axis=1) if prompt_lengths is None else jnp.ravel(jnp.asarray(prompt_lengths))
    if len(lengths) not in (1, batch):
        raise invalid("prompt_lengths", len(lengths), f"be one number, or one for each of {batch}")
    if isinstance(given, str):
        in_prompt = positions < lengths[:, None]
        return jnp.where({"all": mask, "prompt": in_prompt, "generated": ~in_prompt}[given], 0, -1)
    for index in given:
        check_integer("positions", index, -length, length - 1)
    if len(set(given)) < len(given):
        raise invalid("positions", given, "name each position once")
    places = np.array(given) + lengths[:, None] * (np.array(given) < 0)
    places = jnp.where(places < 0, length, places)  # A row that is too short has no such position.
    own = np.arange(len(given)) * (steering.vector.ndim == 2)
    by_position = (
        jnp.full(mask.shape, -1).at[np.arange(batch)[:, None], places].set(own, mode="drop")
    )
    return jnp.take_along_axis(by_position, jnp.maximum(positions, 0), axis=1)
