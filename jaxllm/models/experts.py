"""A mixture of experts, which stands in a layer in place of the gated MLP."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxllm.errors import invalid
from jaxllm.models.layers import Matrix, Module, RMSNorm, gated, weight
from jaxllm.models.layers import activation as activation_named
from jaxllm.models.splits import INPUTS, OUTPUTS, Split
from pallas_kernels.experts import ExpertProduct, Gating, GeluGating, Routes, route, xla
from pallas_kernels.experts.mma import BLOCK
from pallas_kernels.native.calls import Rows


class ExpertNames(NamedTuple):
    """Names a family's tensors within a layer of its published checkpoints.

    A name with {} is that of each expert's own tensor. One without holds all the experts'.
    """

    router: str
    gate_up: tuple[str, ...]
    down: str
    transposed: bool = False  # An expert's matrix is stored as [in, out].


QWEN_EXPERTS = ExpertNames(
    router="mlp.gate.weight",
    gate_up=("mlp.experts.{}.gate_proj.weight", "mlp.experts.{}.up_proj.weight"),
    down="mlp.experts.{}.down_proj.weight",
)

# A kernel applies these activations as part of its product. Any other takes a launch of its own.
_GATINGS: Mapping[Any, Gating] = {
    activation_named("hidden_act", "silu"): Gating(),
    activation_named("hidden_act", "gelu_pytorch_tanh"): GeluGating(),
}


class ExpertSizes(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    inner: int  # The width of one expert's MLP, or of one shard's part of it.


class Router(Matrix):
    """Scores the experts. It is never rounded on loading, as errors would change the choice."""

    def __init__(self, name: str, experts: int, hidden: int, dtype: DTypeLike) -> None:
        self.weight = weight({name: experts}, hidden, dtype=dtype)


class ExpertMatrix(Matrix):
    """Holds one matrix [out, in] for each expert, end to end, as a weight [experts * out, in].

    Weight formats and sharding therefore treat it like any other matrix.
    """

    total: Callable[[jax.Array, Any], jax.Array] | None = None  # As in `Linear`.
    bias: Any = None  # [experts, out], in a family that adds one.

    def __init__(
        self,
        parts: Mapping[str, int],
        stacked: str,
        experts: int,
        inputs: int,
        dtype: DTypeLike,
        transposed: bool,
    ) -> None:
        """Takes each tensor's rows for one expert, and transformers' name for them all in one."""
        if any("{}" in name for name in parts):
            tensors = {name.format(n): rows for n in range(experts) for name, rows in parts.items()}
        else:
            tensors = {name: experts * rows for name, rows in parts.items()}
        self.weight = weight(tensors, inputs, dtype=dtype, transposed=transposed)
        self.weight.set_metadata("stacked", (stacked, experts))

    def __call__(
        self,
        x: jax.Array,
        routes: Routes,
        dtype: DTypeLike,
        kernel: ExpertProduct | None,
    ) -> jax.Array:
        """Multiplies each row of x [rows, in] by its expert's matrix, and returns [rows, out]."""
        x, weights = self._arranged(x, routes)
        if self.native:
            assert routes.ends is not None
            groups = dataclasses.replace(self.native, padded=len(x), count=routes.ends)
            return self.format.matmul(x, weights, jnp.float32, groups)
        if kernel:
            return kernel.multiply(x.astype(self.format.dtype), weights, routes, dtype)
        matmul = functools.partial(self.format.matmul, dtype=dtype)
        copied = self.format.expert_bytes((weights.shape[0] // routes.experts, x.shape[1]))
        return xla.multiply(matmul, x, weights, routes, copied)

    def _arranged(self, x: jax.Array, routes: Routes) -> tuple[jax.Array, Any]:
        return self.format.arranged(x, self._operand, routes.tile_experts.repeat(routes.tile))

    def gated(
        self, x: jax.Array, routes: Routes, dtype: DTypeLike, kernel: ExpertProduct, gating: Gating
    ) -> jax.Array:
        """Multiplies x [rows, in], adds any bias and applies the gating: [rows, out / 2]."""
        bias = None if self.bias is None else self.bias[...]
        return kernel.multiply_gated(*self._arranged(x, routes), routes, dtype, gating, bias)


class Experts(Module):
    """Sends each token through the gated MLPs of the `top_k` experts that a router picks."""

    # A step sets these on a copy that lasts for one trace.
    kernel: ExpertProduct | None = None  # A card's kernel, if one serves these weights.
    num_tokens: jax.Array | None = None  # [1]: how many of the tokens are not padding.

    def __init__(
        self,
        names: ExpertNames,
        sizes: ExpertSizes,
        activation: Callable[[jax.Array], jax.Array],
        dtype: DTypeLike,
        *,
        renormalise: bool,
    ) -> None:
        """Declares the weights. With `renormalise`, the chosen experts' weights add up to 1."""
        experts, top_k, hidden, inner = sizes
        if not 0 < top_k <= experts:
            raise invalid("num_experts_per_tok", top_k, f"be from 1 to the {experts} experts")
        self.top_k, self.renormalise, self.activation = top_k, renormalise, activation
        self.router = Router(names.router, experts, hidden, dtype)
        gate_up = dict.fromkeys(names.gate_up, 2 * inner // len(names.gate_up))
        matrix = functools.partial(ExpertMatrix, dtype=dtype, transposed=names.transposed)
        self.gate_up = matrix(gate_up, "mlp.experts.gate_up_proj", experts, hidden)
        self.down = matrix({names.down: hidden}, "mlp.experts.down_proj", experts, inner)

    def use_kernel(self, kernel: ExpertProduct) -> None:
        """Switches to a card's kernels, if they serve these weights."""
        weights = self.gate_up.weight.get_value(), self.down.weight.get_value()
        if all(kernel.can_multiply(each, self.sizes.experts) for each in weights):
            self.kernel = kernel

    @property
    def sizes(self) -> ExpertSizes:
        experts, hidden = self.router.weight.get_value().shape
        return ExpertSizes(experts, self.top_k, hidden, self.down.weight.get_value().shape[1])

    @property
    def gating(self) -> Gating | None:
        """What `activate` does, apart from any bias, in the form that a kernel takes."""
        return _GATINGS.get(self.activation)

    @property
    def _dtype(self) -> Any:
        return self.down.format.dtype_of(self.down.weight.get_value())

    def __call__(self, x: jax.Array) -> jax.Array:
        """Maps float32 x [tokens, hidden] to the same."""
        return self.mix(x, self.router.matmul(x, jnp.float32))

    def after(self, norm: RMSNorm, x: jax.Array) -> jax.Array:
        """Returns `self(norm(x))`. On a card, the norm may share the router's launch."""
        kernel, router = self.kernel, self.router.weight.get_value()
        is_plain = type(norm) is RMSNorm and isinstance(router, jax.Array)
        if not (kernel and is_plain and kernel.can_score(len(x), *router.shape)):
            return self(norm(x))
        return self.mix(*kernel.score(x, norm.weight[...] + norm.offset, norm.eps, router))

    def mix(self, x: jax.Array, logits: jax.Array) -> jax.Array:
        """Maps x [tokens, hidden] to float32, given its product with the router."""
        return self.compute(*self.route(x, logits))

    def route(self, x: jax.Array, logits: jax.Array) -> tuple[jax.Array, Routes]:
        """Copies x [tokens, hidden] to rows, by the router's logits [tokens, experts]."""
        choices = len(logits) * self.top_k, self.sizes.experts
        if kernel := self.kernel:
            send, tile, x = kernel.route, kernel.tile(*choices), x.astype(self._dtype)
        else:
            send, tile = route, 1 if self.native else xla.tile(*choices)
        return send(
            x, logits, self.top_k, tile, renormalise=self.renormalise, count=self.num_tokens
        )

    def compute(self, rows: jax.Array, routes: Routes) -> jax.Array:
        """Maps rows [rows, hidden] to the weighted sums of their results [tokens, hidden]."""
        kernel, dtype = self.kernel, self._dtype
        if kernel and (gating := self.gating):
            inner = self.gate_up.gated(rows, routes, dtype, kernel, gating)
        else:
            inner = self.activate(self.gate_up(rows, routes, dtype, kernel), routes)
        y = routes.combine(self.down(inner, routes, jnp.float32, kernel))
        return self.down.total(y, dtype) if self.down.total else y

    def activate(self, gate_up: jax.Array, routes: Routes) -> jax.Array:
        """Maps the first product's result [rows, 2 * inner] to float32 [rows, inner]."""
        ends = routes.ends
        native = Rows(len(gate_up), ends[-1:]) if self.native and ends is not None else None
        return gated(gate_up, self.activation, native)

    def splits(self) -> list[tuple[ExpertMatrix, Split]]:
        """Gives each shard a part of every expert's MLP, so that all have the same work."""
        experts, _, _, inner = self.sizes
        multiple = 1 if inner % BLOCK else BLOCK  # A card's kernel then serves the parts too.
        return [
            (self.gate_up, Split(OUTPUTS, (inner,) * (2 * experts), multiple=multiple)),
            (self.down, Split(INPUTS, (inner,), multiple=multiple)),
        ]
