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

from jaxllm._utils.flax import nnx
from jaxllm.errors import unsupported
from jaxllm.models.formats import Dense, WeightFormat
from jaxllm.models.layers.ops import Activation, Ops, Stored, current_ops
from jaxllm.models.parallel.placement import AXIS
from jaxllm.models.parallel.splits import INPUTS, OUTPUTS, Split
from jaxllm.sites import ATTENTION, HEADS

M = TypeVar("M")


def _gelu(x: jax.Array) -> jax.Array:
    """Computes the exact GELU as torch does. JAX's own form takes a CPU three times as long."""
    return 0.5 * x * (1 + lax.erf(x * 0.5**0.5))


gelu_tanh = functools.partial(jax.nn.gelu, approximate=True)
_ACTIVATIONS: Mapping[str, Activation] = {
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "relu": jax.nn.relu,
    "relu2": lambda x: jnp.square(jax.nn.relu(x)),
    "gelu": _gelu,
    "quick_gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
    "gelu_new": gelu_tanh,
    "gelu_fast": gelu_tanh,
    "gelu_pytorch_tanh": gelu_tanh,
}


def activation(field: str, name: str) -> Activation:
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


class Module(nnx.Module):
    """A part of a model."""

    @property
    def ops(self) -> Ops:
        """The operations of whoever is running the module. Outside a step, they are XLA's."""
        return current_ops()

    def site(self, part: str, x: jax.Array) -> jax.Array:
        """Offers activations [tokens, ...] for reading and steering. `sites.py` lists the parts."""
        return x if (probe := self.ops.probe) is None else probe(part, x)

    def merge_heads(self, heads: jax.Array, output: "Linear") -> jax.Array:
        """Projects heads [tokens, heads, head_dim] to float32 [tokens, hidden], past both sites."""
        joined = self.site(HEADS, heads.reshape(len(heads), -1))
        return self.site(ATTENTION, output(joined, wide=True))


def modules(root: nnx.Module | None, kind: type[M]) -> list[M]:
    """Lists the modules of this kind within `root`, itself included."""
    return [node for _, node in nnx.iter_graph(root) if isinstance(node, kind)]


class Matrix(Module):
    """A layer whose `weight` is multiplied or looked up through its `WeightFormat`."""

    weight: nnx.Param[Any]
    is_quantisable = True  # Otherwise it is held in the model's dtype, whatever a checkpoint has.

    @property
    def format(self) -> WeightFormat:
        return self.weight.format  # type: ignore[no-any-return]

    def set_format(self, format: WeightFormat) -> None:
        """Changes how a layer that is still empty will store its weight."""
        self.weight.set_value(format.empty(self.weight.get_value().shape))
        self.weight.set_metadata("format", format)

    @property
    def stored(self) -> Stored:
        return Stored(self.weight.get_value(), self.format)

    def matmul(self, x: jax.Array, dtype: DTypeLike) -> jax.Array:
        """Multiplies x [tokens, in], and returns [tokens, out] of `dtype`."""
        return self.ops.matmul(x, self.stored, dtype)

    def rows(self, ids: jax.Array) -> jax.Array:
        """Looks up ids [tokens], and returns float32 [tokens, in]."""
        return self.format.rows(self.weight.get_value(), ids)

    def _edited(self, y: jax.Array, x: jax.Array) -> jax.Array:
        edit = self.ops.edits.get(self)
        return edit(y, x) if edit else y


class Linear(Matrix):
    """One or more of a checkpoint's linear layers, fused: `parts` gives their names and widths."""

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
        """Maps [tokens, in] to [tokens, out], in float32 if `wide`, and else as suits `ops`."""
        dtype = self.ops.dtype_of(self.stored)
        y = self._edited(self.matmul(x, jnp.float32 if wide else dtype), x)
        if self.total is not None:
            y = self.total(y, dtype)
        return y if self.bias is None else (y + self.bias[...]).astype(y.dtype)

    def gated(self, x: jax.Array, activate: Activation) -> jax.Array:
        """Maps [tokens, in] to [tokens, out / 2]: activate(first half) times the second half."""
        is_plain = self.bias is None and self.total is None and self not in self.ops.edits
        fused = self.ops.gated_matmul(x, self.stored, activate) if is_plain else None
        return self.ops.gated(self(x), activate) if fused is None else fused


def linears(module: nnx.Module) -> list[Linear]:
    return modules(module, Linear)


class Parameter(Module):
    """A small float32 tensor that a family uses in its own way."""

    def __init__(self, name: str, rows: int, *trailing: int) -> None:
        self.weight = weight({name: rows}, *trailing, dtype=jnp.float32)

    def __call__(self) -> jax.Array:
        return self.weight[...]


class Constant(Parameter):
    """Numbers [rows] that training must leave alone. In a trainer's model they are no leaf."""

    _values: tuple[float, ...] | None = None

    def __init__(self, name: str, rows: int = 1) -> None:
        super().__init__(name, rows)

    def __call__(self) -> jax.Array:
        return super().__call__() if self._values is None else jnp.array(self._values, jnp.float32)

    def fix(self) -> None:
        self._values = tuple(np.asarray(self.weight.get_value()).tolist())
        del self.weight


class GatedMLP(Module):
    """The MLP whose tensors are `gate_proj`, `up_proj` and `down_proj` under `name`."""

    def __init__(
        self,
        name: str,
        hidden: int,
        inner: int,
        activate: Activation,
        dtype: DTypeLike,
    ) -> None:
        self.gate_up = Linear(hidden, {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}, dtype)
        self.down = Linear(inner, {f"{name}.down_proj": hidden}, dtype)
        self.activation = activate

    def __call__(self, x: jax.Array) -> jax.Array:
        """Maps float32 x [tokens, hidden] to the same."""
        return self.down(self.gate_up.gated(x, self.activation), wide=True)

    def splits(self) -> list[tuple[Linear, Split]]:
        widths = self.gate_up.widths
        return [(self.gate_up, Split(OUTPUTS, widths)), (self.down, Split(INPUTS, widths[:1]))]


class RMSNorm(Module):
    # Where each shard has some of the width, this adds up their sums, as `Linear.total` does.
    total: Callable[[jax.Array, Any], jax.Array] | None = None

    def __init__(self, name: str, width: int, eps: float, *, offset: float = 0.0) -> None:
        """Declares the gain. `offset` is added to its stored value, as Gemma needs."""
        self.weight = weight({f"{name}.weight": width}, dtype=jnp.float32)
        self.eps, self.offset = eps, offset

    @property
    def is_plain(self) -> bool:
        """Whether `gain` and `eps` say all that it does, so that an operation may take it in."""
        return type(self) is RMSNorm and not self.total

    @property
    def gain(self) -> jax.Array:
        return self.weight[...] + self.offset if self.offset else self.weight[...]

    def __call__(self, x: jax.Array) -> jax.Array:
        """Normalises x [..., width], in float32."""
        if not self.total:
            return self.ops.rms_norm(x, self.gain, self.eps)
        square = self.total(jnp.mean(x * x, axis=-1, keepdims=True), jnp.float32)
        return x * lax.rsqrt(square / lax.axis_size(AXIS) + self.eps) * self.gain


class LayerNorm(RMSNorm):
    def __init__(self, name: str, width: int, eps: float, *, bias: bool = True) -> None:
        super().__init__(name, width, eps)
        self.bias = weight({f"{name}.bias": width}, dtype=jnp.float32) if bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        y = super().__call__(x - jnp.mean(x, axis=-1, keepdims=True))
        return y if self.bias is None else y + self.bias[...]


class Embedding(Matrix):
    """Holds a vector for each id. It serves as an embedding, an output projection, or both."""

    all_ids: int | None = None  # The whole vocabulary's size, where each shard has only a part.

    def __init__(self, name: str, ids: int, width: int, dtype: DTypeLike) -> None:
        self.weight = weight({f"{name}.weight": ids}, width, dtype=dtype)

    def __call__(self, ids: jax.Array) -> jax.Array:
        """Maps ids [tokens] to float32 [tokens, width]."""
        return self._edited(self._look_up(ids), ids)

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
