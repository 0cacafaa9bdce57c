"""Defines the operations that layers are made of, and computes them with XLA.

A backend with kernels of its own overrides some of them, in `runner/kernels/ops.py`. Whoever runs a
layer does so through `Ops.run`, and the layer finds that object as `self.ops`.
"""

import contextvars
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxllm.models.formats import Joined, Weight, WeightFormat
from jaxllm.models.layers.products import product
from pallas_kernels.experts import Gating, Routes, route, xla

T = TypeVar("T")
Activation = Callable[[jax.Array], jax.Array]
# Maps a matrix's result [tokens, out] and its input to the result that the layer goes on with.
# The experts' matrices pass their routes too.
Edit = Callable[..., jax.Array]
# Maps the name of a layer's part and its activations [tokens, ...] to those that it goes on with.
Probe = Callable[[str, jax.Array], jax.Array]


class Stored(NamedTuple):
    """A matrix [out, in] as the device holds it."""

    weight: Weight
    format: WeightFormat


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Ops:
    """Computes a model's operations for one batch. These forms have gradients."""

    # In an array of `rows` rows, only the first num_tokens [1] need be computed.
    rows: int | None = None
    num_tokens: jax.Array | None = None
    # Adapters edit the results of linear layers, and a prompt's own embeddings those of its table.
    edits: Mapping[Any, Edit] = dataclasses.field(default_factory=dict)
    probe: Probe | None = None  # It reads and steers the sites inside a layer.
    choices: list[jax.Array] | None = None  # If given, experts append their ids [tokens, top_k].

    def run(self, function: Callable[..., T], *args: Any) -> T:
        """Calls `function`, within which every layer computes with these operations."""
        context = contextvars.copy_context()
        context.run(_CURRENT.set, self)
        return context.run(function, *args)

    def dtype_of(self, matrix: Stored) -> Any:
        """Returns the dtype in which a product with this matrix is passed on."""
        return matrix.format.dtype_of(matrix.weight)

    def matmul(self, x: jax.Array, matrix: Stored, dtype: DTypeLike) -> jax.Array:
        """Multiplies x [tokens, in], summing in float32, and returns [tokens, out] of `dtype`."""
        if isinstance(matrix.format, Joined):
            members = map(Stored, matrix.weight.members, matrix.format.formats)
            return jnp.concatenate([self._matmul(x, each, dtype) for each in members], axis=1)
        return self._matmul(x, matrix, dtype)

    def _matmul(self, x: jax.Array, matrix: Stored, dtype: DTypeLike) -> jax.Array:
        return product(x, *matrix, dtype)

    def add(self, x: jax.Array, update: jax.Array) -> jax.Array:
        """Adds an update to the float32 residual x. Both are [tokens, hidden]."""
        return x + update

    def rms_norm(self, x: jax.Array, gain: jax.Array | None, eps: float) -> jax.Array:
        """Normalises x [..., width], and multiplies it by any gain [width]."""
        unit = x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps)
        return unit if gain is None else unit * gain

    def rms_norm_for_product(self, x: jax.Array, gain: jax.Array, eps: float) -> jax.Array:
        """Does `rms_norm` of x [tokens, hidden], and may round that as a product would."""
        return self.rms_norm(x, gain, eps)

    def head_norms(
        self, heads: jax.Array, parts: Sequence[tuple[slice, jax.Array | None]], eps: float
    ) -> list[jax.Array]:
        """Normalises each part of heads [tokens, all, head_dim] with its own gain, in float32."""
        wide = heads.astype(jnp.float32)
        # The barrier keeps XLA from dividing the sums among the parts again, so a card takes one
        # launch for them all. The rest of the work joins the launches that read the results.
        squares = lax.optimization_barrier(jnp.sum(wide * wide, axis=-1, keepdims=True))
        scales = lax.rsqrt(squares / heads.shape[-1] + eps)
        units = [(wide[:, part] * scales[:, part], gain) for part, gain in parts]
        return [unit if gain is None else unit * gain for unit, gain in units]

    def gated(self, x: jax.Array, activate: Activation, routes: Routes | None = None) -> jax.Array:
        """Maps x [rows, 2 * width] to activate(first half) * second half, in float32.

        The rows are tokens, or else those that `routes` laid out.
        """

        def along(axis: int, x: jax.Array) -> jax.Array:
            gate, up = jnp.split(x.astype(jnp.float32), 2, axis=axis)
            return activate(gate) * up

        if x.dtype != jnp.float32:
            return along(1, x)
        # These transposes cancel those of the CPU's product.
        out: jax.Array = lax.platform_dependent(
            x, cpu=lambda x: along(0, x.T).T, default=functools.partial(along, 1)
        )
        return out

    def cos_sin(self, angles: jax.Array) -> jax.Array:
        """Maps float32 angles [tokens, pairs] to their cosines and sines [2, tokens, pairs]."""
        return jnp.stack([jnp.cos(angles), jnp.sin(angles)])

    def rotate(self, x: jax.Array, cos_sin: jax.Array) -> jax.Array:
        """Does what `rope.apply_rotary` describes."""
        if (width := 2 * cos_sin.shape[-1]) < x.shape[-1]:
            return jnp.concatenate([self.rotate(x[..., :width], cos_sin), x[..., width:]], axis=-1)
        cos, sin = cos_sin[:, :, None, None]
        halves, sign = x.reshape(*x.shape[:2], 2, -1), np.array([[-1], [1]], np.float32)
        turned: jax.Array = halves * cos + jnp.flip(halves, 2) * (sin * sign)
        return turned.reshape(x.shape).astype(x.dtype)

    def rotated_qkv(self, heads: jax.Array, cos_sin: jax.Array, kv_heads: int) -> list[jax.Array]:
        """Cuts heads [tokens, all, head_dim] into Q, K and V, and rotates the first two."""
        end = heads.shape[1] - kv_heads
        q, k, v = jnp.split(heads, [end - kv_heads, end], axis=1)
        return [self.rotate(q, cos_sin), self.rotate(k, cos_sin), v]

    def for_experts(self, matrices: Sequence[Stored], experts: int) -> "Ops":
        """Returns the operations that serve experts with these matrices."""
        return self

    def route(
        self, x: jax.Array, logits: jax.Array, top_k: int, dtype: DTypeLike, *, renormalise: bool
    ) -> tuple[jax.Array, Routes]:
        """Copies x [tokens, hidden] to rows, by the router's logits [tokens, experts].

        The rows will be multiplied in `dtype`.
        """
        tile = self._tile(len(logits) * top_k, logits.shape[1])
        return route(x, logits, top_k, tile, renormalise=renormalise, count=self.num_tokens)

    def _tile(self, choices: int, experts: int) -> int:
        return xla.tile(choices, experts)

    def grouped_matmul(
        self, x: jax.Array, matrix: Stored, routes: Routes, dtype: DTypeLike
    ) -> jax.Array:
        """Multiplies each row of x [rows, in] by its expert's part of [experts * out, in]."""
        (x, weights), format = arranged(x, matrix, routes), matrix.format
        copied = format.expert_bytes((weights.shape[0] // routes.experts, x.shape[1]))
        one = functools.partial(product, format=format, dtype=dtype)
        return xla.multiply(one, x, weights, routes, copied)

    # The rest each fuse several operations. They return None where no kernel does that.

    def gated_matmul(self, x: jax.Array, matrix: Stored, activate: Activation) -> jax.Array | None:
        """Multiplies x [tokens, in] by [2 * width, in], and does `gated`: [tokens, width]."""
        return None

    def normed_router(
        self, x: jax.Array, gain: jax.Array, eps: float, router: Stored
    ) -> tuple[jax.Array, jax.Array] | None:
        """Returns `rms_norm` of x [tokens, hidden], and its float32 product with the router."""
        return None

    def grouped_gated_matmul(
        self, x: jax.Array, matrix: Stored, routes: Routes, gating: Gating, bias: jax.Array | None
    ) -> jax.Array | None:
        """Does `grouped_matmul`, adds any bias [experts, out], and gates: [rows, out / 2]."""
        return None


def arranged(x: jax.Array, matrix: Stored, routes: Routes) -> tuple[jax.Array, Weight]:
    """Lines up the columns of each row of x [rows, in] with those of its expert's matrix."""
    return matrix.format.arranged(x, matrix.weight, routes.tile_experts.repeat(routes.tile))


_XLA = Ops()
_CURRENT = contextvars.ContextVar("ops", default=_XLA)
current_ops = _CURRENT.get
