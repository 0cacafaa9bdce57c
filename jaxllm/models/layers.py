"""Defines the layers that the model families share.

A layer is built empty: each weight holds only its shape, its dtype and the checkpoint tensors
that it is made of. `loader/loading.py` fills them in.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxllm._flax import nnx
from jaxllm.errors import unsupported
from jaxllm.models.formats import Dense, Weight, WeightFormat
from jaxllm.models.placement import AXIS
from jaxllm.models.splits import INPUTS, OUTPUTS, Split
from pallas_kernels.experts import ExpertProduct
from pallas_kernels.native.calls import Rows

__all__ = ["Embedding", "LayerNorm", "Linear", "RMSNorm", "Table", "activation", "gated"]

M = TypeVar("M")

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
    """Declares an empty weight, made of the named tensors [rows, *trailing] joined by rows."""
    dense = Dense(jnp.dtype(dtype))
    empty: Any = dense.empty((sum(parts.values()), *trailing))
    return nnx.Param(empty, parts=tuple(parts.items()), transposed=transposed, format=dense)


def gated(
    x: jax.Array, activate: Callable[[jax.Array], jax.Array], native: Rows | None = None
) -> jax.Array:
    """Maps x [tokens, 2 * width] to activate(first half) * second half, in float32."""
    if native and activate in (jax.nn.silu, _gelu_tanh):
        return native.gated(x.astype(jnp.float32), gelu=activate is _gelu_tanh)

    def along(axis: int, x: jax.Array) -> jax.Array:
        gate, up = jnp.split(x.astype(jnp.float32), 2, axis=axis)
        return activate(gate) * up

    if x.dtype != jnp.float32:
        return along(1, x)
    # These transposes cancel those of `Dense.matmul`.
    out: jax.Array = lax.platform_dependent(
        x, cpu=lambda x: along(0, x.T).T, default=functools.partial(along, 1)
    )
    return out


class Module(nnx.Module):
    """A module that can compute with the native CPU kernels."""

    native: Rows | None = None

    def use_native(self, native: Rows) -> None:
        """Switches to the native kernels. A step calls this on a copy that lasts for one trace."""
        self.native = native


def modules(root: nnx.Module | None, kind: type[M]) -> list[M]:
    """Lists the modules of this kind within `root`, itself included."""
    return [node for _, node in nnx.iter_graph(root) if isinstance(node, kind)]


class Matrix(Module):
    """A layer whose `weight` is multiplied or looked up through its `WeightFormat`."""

    weight: nnx.Param[Any]
    _card: ExpertProduct | None = None  # A card's kernels, which a step sets for one trace.
    _stored: Weight | None = None  # The weight as the native kernels read it.

    @property
    def format(self) -> WeightFormat:
        return self.weight.format  # type: ignore[no-any-return]

    def set_format(self, format: WeightFormat) -> None:
        """Changes how a layer that is still empty will store its weight."""
        self.weight.set_value(format.empty(self.weight.get_value().shape))
        self.weight.set_metadata("format", format)

    def use_native(self, native: Rows) -> None:
        """Hands the weight, as it is stored, to the native kernels.

        A family that reads `weight` itself still finds its usual dtype there. Otherwise the
        compiler drops that conversion.
        """
        super().use_native(native)
        self._stored = nnx.data(self.weight.get_value())
        self.weight.set_value(self.format.widened(self._stored))

    def use_kernel(self, kernel: ExpertProduct) -> None:
        self._card = kernel

    @property
    def _operand(self) -> Weight:
        return self._stored if self.native else self.weight.get_value()

    def matmul(self, x: jax.Array, dtype: DTypeLike) -> jax.Array:
        """Multiplies x [tokens, in], and returns [tokens, out] of `dtype`."""
        if self._card:
            return self.format.matmul_on_card(x, self._operand, dtype, self._card)
        return self.format.matmul(x, self._operand, dtype, self.native)

    def rows(self, ids: jax.Array) -> jax.Array:
        """Looks up ids [tokens], and returns float32 [tokens, in]."""
        return self.format.rows(self._operand, ids)


class Linear(Matrix):
    """One or more of a checkpoint's linear layers, fused: `parts` gives their names and widths."""

    # `PagedContext` binds this for one trace. It maps (y, x) to y with the adapters' updates.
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
        tensors = {f"{name}.weight": rows for name, rows in parts.items()}
        self.weight = weight(tensors, inputs, dtype=dtype, transposed=transposed)
        self.widths = tuple(parts.values())
        biases = {f"{name}.bias": rows for name, rows in parts.items()}
        self.bias = weight(biases, dtype=jnp.float32) if bias else None

    def __call__(self, x: jax.Array, *, wide: bool = False) -> jax.Array:
        """Maps [tokens, in] to [tokens, out], in float32 if `wide` and else the weight's dtype."""
        dtype = self.format.dtype_of(self.weight.get_value())
        y = self.matmul(x, jnp.float32 if wide else dtype)
        if self.adapt is not None:
            y = self.adapt(y, x)
        if self.total is not None:
            y = self.total(y, dtype)
        return y if self.bias is None else (y + self.bias[...]).astype(y.dtype)


def linears(module: nnx.Module) -> list[Linear]:
    return modules(module, Linear)


class Parameter(Module):
    """A small float32 tensor that a family uses in its own way."""

    def __init__(self, name: str, rows: int, *trailing: int) -> None:
        self.weight = weight({name: rows}, *trailing, dtype=jnp.float32)

    def __call__(self) -> jax.Array:
        return self.weight[...]


class Constant(Parameter):
    """A number that training must leave alone. In a trainer's model it is no leaf."""

    _value: float | None = None

    def __init__(self, name: str) -> None:
        super().__init__(name, 1)

    def __call__(self) -> jax.Array:
        return super().__call__() if self._value is None else jnp.full(1, self._value, jnp.float32)

    def fix(self) -> None:
        self._value = float(np.asarray(self.weight.get_value())[0])
        del self.weight


class GatedMLP(Module):
    """The MLP whose tensors are `gate_proj`, `up_proj` and `down_proj` under `name`."""

    def __init__(
        self,
        name: str,
        hidden: int,
        inner: int,
        activate: Callable[[jax.Array], jax.Array],
        dtype: DTypeLike,
    ) -> None:
        self.gate_up = Linear(hidden, {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}, dtype)
        self.down = Linear(inner, {f"{name}.down_proj": hidden}, dtype)
        self.activation = activate

    def __call__(self, x: jax.Array) -> jax.Array:
        """Maps float32 x [tokens, hidden] to the same."""
        inner = gated(self.gate_up(x, wide=bool(self.native)), self.activation, self.native)
        return self.down(inner, wide=True)

    def splits(self) -> list[tuple[Linear, Split]]:
        widths = self.gate_up.widths
        return [(self.gate_up, Split(OUTPUTS, widths)), (self.down, Split(INPUTS, widths[:1]))]


def rms_normalised(x: jax.Array, eps: float, native: Rows | None = None) -> jax.Array:
    """Normalises float32 x [tokens, ..., width], with no gain."""
    if native:
        return native.rms_norm(x, jnp.ones(x.shape[-1], jnp.float32), eps)
    return x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps)


class RMSNorm(Module):
    # Where each shard has some of the width, this adds up their sums, as `Linear.total` does.
    total: Callable[[jax.Array, Any], jax.Array] | None = None

    def __init__(self, name: str, width: int, eps: float, *, offset: float = 0.0) -> None:
        """Declares the gain. `offset` is added to its stored value, as Gemma needs."""
        self.weight = weight({f"{name}.weight": width}, dtype=jnp.float32)
        self.eps, self.offset = eps, offset

    def __call__(self, x: jax.Array) -> jax.Array:
        """Normalises x [..., width], in float32."""
        gain = self.weight[...] + self.offset if self.offset else self.weight[...]
        if self.native and x.ndim > 1 and x.dtype == jnp.float32 and not self.total:
            return self.native.rms_norm(x, gain, self.eps)
        square = jnp.mean(x * x, axis=-1, keepdims=True)
        if self.total:
            square = self.total(square, jnp.float32) / lax.axis_size(AXIS)
        return x * lax.rsqrt(square + self.eps) * gain


class LayerNorm(RMSNorm):
    def __init__(self, name: str, width: int, eps: float) -> None:
        super().__init__(name, width, eps)
        self.bias = weight({f"{name}.bias": width}, dtype=jnp.float32)

    def __call__(self, x: jax.Array) -> jax.Array:
        return super().__call__(x - jnp.mean(x, axis=-1, keepdims=True)) + self.bias[...]


class Embedding(Matrix):
    """Holds a vector for each id. It serves as an embedding, an output projection, or both."""

    all_ids: int | None = None  # The whole vocabulary's size, where each shard has only a part.
    # A step binds this for one trace. It puts a prompt's own embeddings in place of some rows.
    substitute: Callable[[jax.Array], jax.Array] | None = None

    def __init__(self, name: str, ids: int, width: int, dtype: DTypeLike) -> None:
        self.weight = weight({f"{name}.weight": ids}, width, dtype=dtype)

    def __call__(self, ids: jax.Array) -> jax.Array:
        """Maps ids [tokens] to float32 [tokens, width]."""
        rows = self._look_up(ids)
        return rows if self.substitute is None else self.substitute(rows)

    @property
    def width(self) -> int:
        return int(self.weight.get_value().shape[1])

    def _look_up(self, ids: jax.Array) -> jax.Array:
        if self.all_ids is None:
            return self.rows(ids)
        count = self.weight.get_value().shape[0]
        own = ids - lax.axis_index(AXIS) * count
        rows = jnp.where(((own >= 0) & (own < count))[:, None], self.rows(own), 0)
        return lax.psum(rows, AXIS)  # type: ignore[no-any-return]

    def scores(self, x: jax.Array) -> jax.Array:
        """Maps x [rows, width] to float32 [rows, ids]."""
        scores = self.matmul(x, jnp.float32)
        if self.all_ids is not None:
            scores = lax.all_gather(scores, AXIS, axis=1, tiled=True)[:, : self.all_ids]
        return scores


# The first release had these names, and families that use them keep working.
Table = Embedding
