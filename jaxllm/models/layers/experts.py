"""A mixture of experts, which stands in a layer in place of the gated MLP."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxllm.errors import invalid
from jaxllm.models.layers.common import Matrix, Module, RMSNorm, linears, modules, weight
from jaxllm.models.layers.common import activation as activation_named
from jaxllm.models.layers.ops import Ops
from jaxllm.models.parallel.splits import INPUTS, OUTPUTS, Split
from pallas_kernels.experts import Gating, GeluGating, Routes
from pallas_kernels.experts.card import BLOCK


class ExpertNames(NamedTuple):
    """Names a family's tensors within a layer of its published checkpoints.

    A name with {} is that of each expert's own tensor. One without holds all the experts'.
    """

    router: str
    gate_up: tuple[str, ...]
    down: str
    transposed: bool = False  # An expert's matrix is stored as [in, out].
    module: str = "mlp.experts"  # The module in which transformers holds them all.
    gated: bool = True  # Otherwise `gate_up` is only an up projection, whose result is activated.
    router_module: str | None = None  # transformers' name for the router, where that differs.


QWEN_EXPERTS = ExpertNames(
    router="mlp.gate.weight",
    gate_up=("mlp.experts.{}.gate_proj.weight", "mlp.experts.{}.up_proj.weight"),
    down="mlp.experts.{}.down_proj.weight",
)

# A kernel applies these activations as part of its product. Any other takes a launch of its own.
GATINGS: Mapping[Any, Gating] = {
    activation_named("hidden_act", "silu"): Gating(),
    activation_named("hidden_act", "gelu_pytorch_tanh"): GeluGating(),
}


class ExpertSizes(NamedTuple):
    experts: int
    top_k: int
    hidden: int  # The width of an expert's input and of its output.
    inner: int  # The width of one expert's MLP, or of one shard's part of it.


class Router(Matrix):
    """Scores the experts. It is never rounded on loading, as errors would change the choice."""

    def __init__(self, names: ExpertNames, experts: int, hidden: int, dtype: DTypeLike) -> None:
        self.weight = weight({names.router: experts}, hidden, dtype=dtype)
        self.adapter_name = names.router_module or names.router.removesuffix(".weight")

    def __call__(self, x: jax.Array) -> jax.Array:
        """Maps x [tokens, hidden] to float32 logits [tokens, experts]."""
        return self._edited(self.matmul(x, jnp.float32), x)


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
        self.adapter_name = stacked

    def grouped(self, ops: Ops, x: jax.Array, routes: Routes, dtype: DTypeLike) -> jax.Array:
        """Multiplies each row of x [rows, in] by its expert's matrix, with any adapter's update."""
        y, edit = ops.grouped_matmul(x, self.stored, routes, dtype), self.ops.edits.get(self)
        return edit(y, x, routes) if edit else y


class Experts(Module):
    """Sends each token through the MLPs of the `top_k` experts that a router picks."""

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
        self.router = Router(names, experts, hidden, dtype)
        self.gated = names.gated
        first, width = ("gate_up_proj", 2 * inner) if names.gated else ("up_proj", inner)
        gate_up = dict.fromkeys(names.gate_up, width // len(names.gate_up))
        matrix = functools.partial(ExpertMatrix, dtype=dtype, transposed=names.transposed)
        self.gate_up = matrix(gate_up, f"{names.module}.{first}", experts, hidden)
        self.down = matrix({names.down: hidden}, f"{names.module}.down_proj", experts, inner)

    @property
    def _expert_ops(self) -> Ops:
        return self.ops.for_experts([self.gate_up.stored, self.down.stored], self.sizes.experts)

    @property
    def sizes(self) -> ExpertSizes:
        hidden, inner = (each.weight.get_value().shape[1] for each in (self.gate_up, self.down))
        return ExpertSizes(self.router.weight.get_value().shape[0], self.top_k, hidden, inner)

    @property
    def gating(self) -> Gating | None:
        """What `activate` does, apart from any bias, in the form that a kernel takes."""
        return GATINGS.get(self.activation) if self.gated else None

    def __call__(self, x: jax.Array) -> jax.Array:
        """Maps float32 x [tokens, hidden] to the same."""
        return self.mix(x, self.router(x))

    def after(self, norm: RMSNorm, x: jax.Array) -> jax.Array:
        """Returns `self(norm(x))`. On a card, the norm may share the router's launch."""
        ops, router = self._expert_ops, self.router.stored
        is_plain = norm.is_plain and self.router not in self.ops.edits
        fused = ops.normed_router(x, norm.gain, norm.eps, router) if is_plain else None
        return self.mix(*fused) if fused else self(norm(x))

    def mix(self, x: jax.Array, logits: jax.Array) -> jax.Array:
        """Maps x [tokens, hidden] to float32, given its product with the router."""
        return self.compute(*self.route(x, logits))

    def route(self, x: jax.Array, logits: jax.Array) -> tuple[jax.Array, Routes]:
        """Copies x [tokens, hidden] to rows, by the router's logits [tokens, experts]."""
        ops = self._expert_ops
        dtype = ops.dtype_of(self.down.stored)
        rows, routes = ops.route(x, logits, self.top_k, dtype, renormalise=self.renormalise)
        if (choices := self.ops.choices) is not None:
            choices.append(routes.choices)
        return rows, routes

    def compute(self, rows: jax.Array, routes: Routes) -> jax.Array:
        """Maps rows [rows, hidden] to the weighted sums of their results [tokens, hidden]."""
        ops, gate_up, inner = self._expert_ops, self.gate_up.stored, None
        dtype = ops.dtype_of(self.down.stored)
        if (gating := self.gating) and self.gate_up not in self.ops.edits:
            bias = None if self.gate_up.bias is None else self.gate_up.bias[...]
            inner = ops.grouped_gated_matmul(rows, gate_up, routes, gating, bias)
        if inner is None:
            inner = self.activate(self.gate_up.grouped(ops, rows, routes, dtype), routes)
        y = routes.combine(self.down.grouped(ops, inner, routes, jnp.float32))
        return self.down.total(y, dtype) if self.down.total else y

    def activate(self, gate_up: jax.Array, routes: Routes) -> jax.Array:
        """Maps the first product's result [rows, 2 * inner or inner] to float32 [rows, inner]."""
        if not self.gated:
            return self.activation(gate_up.astype(jnp.float32))
        return self.ops.gated(gate_up, self.activation, routes)

    def splits(self) -> list[tuple[Any, Split]]:
        """Gives each shard a part of every expert's MLP, so that all have the same work."""
        experts, _, _, inner = self.sizes
        multiple = 1 if inner % BLOCK else BLOCK  # A card's kernel then serves the parts too.
        sections = (inner,) * (2 * experts if self.gated else experts)
        return [
            (self.gate_up, Split(OUTPUTS, sections, multiple=multiple)),
            (self.down, Split(INPUTS, (inner,), multiple=multiple)),
        ]


def adaptable(layer: Any) -> list[Any]:
    """Lists what an adapter may change: the linear layers, then any router and its experts."""
    own = ((each.router, each.gate_up, each.down) for each in modules(layer, Experts))
    return [*linears(layer), *(matrix for matrices in own for matrix in matrices)]


def adapter_parts(matrix: Any) -> dict[str, int]:
    """Maps an adapter's name for each fused part of an `adaptable` matrix to the part's rows."""
    if isinstance(matrix, Router | ExpertMatrix):
        return {matrix.adapter_name: sum(rows for _, rows in matrix.weight.parts)}
    return {name.removesuffix(".weight"): rows for name, rows in matrix.weight.parts}
