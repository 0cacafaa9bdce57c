"""Layers that the families share.

A layer is built empty: each weight holds only its shape, its dtype and the checkpoint tensors
that it is made of. `loading.py` fills them in.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxllm._flax import nnx
from jaxllm.errors import unsupported
from jaxllm.models.int8 import Quantised
from jaxllm.models.placement import AXIS

__all__ = ["LayerNorm", "Linear", "RMSNorm", "Table", "activation", "gated"]

_gelu_tanh = functools.partial(jax.nn.gelu, approximate=True)
_ACTIVATIONS: Mapping[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_new": _gelu_tanh,
    "gelu_fast": _gelu_tanh,
    "gelu_pytorch_tanh": _gelu_tanh,
}


def activation(field: str, name: str) -> Callable[[jax.Array], jax.Array]:
    if name not in _ACTIVATIONS:
        raise unsupported(field, name, f"The supported ones are {', '.join(_ACTIVATIONS)}.")
    return _ACTIVATIONS[name]


def weight(
    parts: Mapping[str, int], *trailing: int, dtype: DTypeLike, transposed: bool = False
) -> nnx.Param[jax.Array]:
    """Checkpoint tensors [rows, *trailing], by name, joined along their rows."""
    empty = jax.ShapeDtypeStruct((sum(parts.values()), *trailing), dtype)
    return nnx.Param(empty, parts=tuple(parts.items()), transposed=transposed)  # type: ignore[arg-type]


def project(x: jax.Array, matrix: jax.Array | Quantised, dtype: DTypeLike) -> jax.Array:
    """x [tokens, in] times matrix [out, in], accumulated in float32: [tokens, out] of dtype."""
    if isinstance(matrix, Quantised):
        return matrix.project(x).astype(dtype)

    def product(left: jax.Array, right: jax.Array, result: DTypeLike, axis: int = 1) -> jax.Array:
        precision = lax.Precision.HIGHEST if matrix.dtype == jnp.float32 else None
        return lax.dot_general(left, right, (((1,), (axis,)), ((), ())), precision, result)

    def on_cpu(x: jax.Array) -> jax.Array:
        if matrix.dtype != jnp.float32:
            # The 16-bit kernels only give float32; asking for less widens the matrix first.
            return product(x, matrix, jnp.float32).astype(dtype)
        # The right operand is repacked at every call, which for a matrix doubles the time of a
        # small batch. The barriers keep XLA from swapping the operands back.
        columns = product(matrix, lax.optimization_barrier(x.T), jnp.float32, axis=0)
        return jnp.transpose(lax.optimization_barrier(columns)).astype(dtype)

    out: jax.Array = lax.platform_dependent(
        x.astype(matrix.dtype), cpu=on_cpu, default=lambda x: product(x, matrix, dtype)
    )
    return out


def gated(x: jax.Array, activate: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """x [tokens, 2 * width] to activate(first half) * second half, in float32."""

    def along(axis: int, x: jax.Array) -> jax.Array:
        gate, up = jnp.split(x.astype(jnp.float32), 2, axis=axis)
        return activate(gate) * up

    if x.dtype != jnp.float32:
        return along(1, x)
    # These transposes cancel those of `project`.
    out: jax.Array = lax.platform_dependent(
        x, cpu=lambda x: along(0, x.T).T, default=functools.partial(along, 1)
    )
    return out


class Linear(nnx.Module):
    """One or more of a checkpoint's linear layers, fused: `parts` gives their names and widths."""

    # The engine sets this inside its step. It maps (y, x) to y with the adapters' updates.
    adapt: Callable[[jax.Array, jax.Array], jax.Array] | None = None
    # Where each shard has some of the inputs, this adds up their results, given the weight's dtype.
    total: Callable[[jax.Array, Any], jax.Array] | None = None

    def __init__(
        self,
        inputs: int,
        parts: Mapping[str, int],
        dtype: DTypeLike,
        *,
        bias: bool = False,
        transposed: bool = False,
    ) -> None:
        matrices = {f"{name}.weight": rows for name, rows in parts.items()}
        self.weight = weight(matrices, inputs, dtype=dtype, transposed=transposed)
        self.widths = tuple(parts.values())
        biases = {f"{name}.bias": rows for name, rows in parts.items()}
        self.bias = weight(biases, dtype=jnp.float32) if bias else None

    def __call__(self, x: jax.Array, *, wide: bool = False) -> jax.Array:
        """[tokens, in] to [tokens, out], in float32 if `wide` and else in the weight's dtype."""
        matrix = self.weight.get_value()
        y = project(x, matrix, jnp.float32 if wide else matrix.dtype)
        if self.adapt is not None:
            y = self.adapt(y, x)
        if self.total is not None:
            y = self.total(y, matrix.dtype)
        return y if self.bias is None else (y + self.bias[...]).astype(y.dtype)


def linears(module: nnx.Module) -> list[Linear]:
    return [node for _, node in nnx.iter_graph(module) if isinstance(node, Linear)]


class RMSNorm(nnx.Module):
    def __init__(self, name: str, width: int, eps: float, *, offset: float = 0.0) -> None:
        """`offset` is added to the stored weight."""
        self.weight = weight({f"{name}.weight": width}, dtype=jnp.float32)
        self.eps, self.offset = eps, offset

    def __call__(self, x: jax.Array) -> jax.Array:
        """[..., width], in float32."""
        gain = self.weight[...] + self.offset if self.offset else self.weight[...]
        return x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + self.eps) * gain


class LayerNorm(RMSNorm):
    def __init__(self, name: str, width: int, eps: float) -> None:
        super().__init__(name, width, eps)
        self.bias = weight({f"{name}.bias": width}, dtype=jnp.float32)

    def __call__(self, x: jax.Array) -> jax.Array:
        return super().__call__(x - jnp.mean(x, axis=-1, keepdims=True)) + self.bias[...]


class Table(nnx.Module):
    """A vector for each id: an embedding, an output projection, or both."""

    all_ids: int | None = None  # Their number, where each shard has only some.

    def __init__(self, name: str, ids: int, width: int, dtype: DTypeLike) -> None:
        self.weight = weight({f"{name}.weight": ids}, width, dtype=dtype)

    def __call__(self, ids: jax.Array) -> jax.Array:
        """ids [tokens] to float32 [tokens, width]."""
        if self.all_ids is None:
            return self._rows(ids)
        count = self.weight.get_value().shape[0]
        own = ids - lax.axis_index(AXIS) * count
        rows = jnp.where(((own >= 0) & (own < count))[:, None], self._rows(own), 0)
        return lax.psum(rows, AXIS)  # type: ignore[no-any-return]

    def _rows(self, ids: jax.Array) -> jax.Array:
        table: jax.Array | Quantised = self.weight.get_value()
        if isinstance(table, Quantised):
            return table.rows(ids)
        return table.at[ids].get(mode="clip").astype(jnp.float32)

    def scores(self, x: jax.Array) -> jax.Array:
        """x [rows, width] to float32 [rows, ids]."""
        scores = project(x, self.weight.get_value(), jnp.float32)
        if self.all_ids is not None:
            scores = lax.all_gather(scores, AXIS, axis=1, tiled=True)[:, : self.all_ids]
        return scores
