"""Runs a layer in which some sites are read or steered.

It is a program of its own, so a step that has no use for those sites runs the plain layer.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxllm.models.parallel.placement import AXIS
from jaxllm.runner.step.context import PagedContext
from jaxllm.runner.step.functions import Arrays, ModelStructure, run_layer
from jaxllm.runner.step.interventions import SteeringInputs, steer
from jaxllm.sites import HEADS, KEYS, QUERIES


def run_probed_layer(
    structure: ModelStructure,
    kind: int,
    parts: tuple[tuple[str, ...], tuple[str, ...]],
    arrays: Arrays,
    x: jax.Array,
    kv_cache: Any,
    context: PagedContext,
    steering: SteeringInputs | None,
    layer: jax.Array,
) -> tuple[jax.Array, Any, Arrays, dict[str, jax.Array]]:
    """Does `run_layer`, and also returns float32 [tokens, width] for each part that is read.

    `parts` holds those that are read, and those that are steered. layer [] is the layer's number.
    """
    (read, steered), found = parts, {}

    def probe(part: str, own: jax.Array) -> jax.Array:
        if part not in read + steered:
            return own
        is_divided = part in (HEADS, QUERIES, KEYS) and structure.placement.shards > 1
        whole = lax.all_gather(own, AXIS, axis=1, tiled=True) if is_divided else own
        whole = whole.astype(jnp.float32)
        if steering and part in steered:
            whole = steer(whole, steering, layer, part)
            width = own.shape[1]
            start = lax.axis_index(AXIS) * width if is_divided else 0
            own = lax.dynamic_slice_in_dim(whole, start, width, axis=1).astype(own.dtype)
        if part in read:
            found[part] = whole
        return own

    shown = tuple(part for part in read if part in (QUERIES, KEYS))
    context = dataclasses.replace(context, shows=shown)
    return *run_layer(structure, kind, arrays, x, kv_cache, context, probe), found
