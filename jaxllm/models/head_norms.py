"""Normalises the heads of Q, K and V together, which on a card takes one launch for all."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxllm.models.layers import RMSNorm, rms_normalised


def normalised_heads(
    heads: jax.Array, parts: Sequence[tuple[slice, RMSNorm | None]]
) -> list[jax.Array]:
    """Normalises each part of heads [tokens, all, head_dim] by its norm, in float32.

    A part whose norm is None is normalised as the first is, but has no gain.
    """
    wide, first = heads.astype(jnp.float32), parts[0][1]
    assert first is not None
    norms = [norm for _, norm in parts if norm]
    alike = all(type(norm) is RMSNorm and norm.eps == first.eps for norm in norms)
    if first.native or first.total or not alike:
        return [
            norm(wide[:, part]) if norm else rms_normalised(wide[:, part], first.eps, first.native)
            for part, norm in parts
        ]
    # The barrier keeps XLA from dividing the sums among the parts again. The rest of the work
    # joins the launches that read the results.
    squares = lax.optimization_barrier(jnp.sum(wide * wide, axis=-1, keepdims=True))
    scales = lax.rsqrt(squares / heads.shape[-1] + first.eps)
    units = [wide[:, part] * scales[:, part] for part, _ in parts]
    return [
        unit * (norm.weight[...] + norm.offset) if norm else unit
        for unit, (_, norm) in zip(units, parts, strict=True)
    ]
