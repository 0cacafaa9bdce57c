"""Computes a model's operations with the CPU's native kernels, or with a card's Mosaic kernels."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxllm.models.formats import Int8, Quantised
from jaxllm.models.layers.common import gelu_tanh
from jaxllm.models.layers.experts import GATINGS
from jaxllm.models.layers.ops import Activation, Ops, Stored, arranged
from jaxllm.runner.memory import MemoryFootprint
from pallas_kernels.experts import Gating, GroupedMatmul, Routes
from pallas_kernels.native.calls import RowKernels
from pallas_kernels.quantised import float8_inputs


def ops_with(kernel: GroupedMatmul | None, footprint: MemoryFootprint) -> Ops:
    """Returns an engine's operations, given the card's kernel for matrices, if it has one."""
    if footprint.hardware.native:
        return NativeOps(fixed_order=footprint.spec.fixed_order)
    return MosaicOps(kernel=kernel) if kernel else Ops()


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class NativeOps(Ops):
    """Runs the C++ kernels, which skip padding and pass float32 on in every dtype."""

    fixed_order: bool = False

    @property
    def _kernels(self) -> RowKernels:
        return RowKernels(self.rows, self.num_tokens, self.fixed_order)

    def dtype_of(self, matrix: Stored) -> Any:
        return jnp.dtype(jnp.float32)

    def _matmul(self, x: jax.Array, matrix: Stored, dtype: DTypeLike) -> jax.Array:
        return _multiply(self._kernels, x, matrix).astype(dtype)

    def add(self, x: jax.Array, update: jax.Array) -> jax.Array:
        return self._kernels.add(x, update.astype(x.dtype))

    def rms_norm(self, x: jax.Array, gain: jax.Array | None, eps: float) -> jax.Array:
        if x.ndim < 2 or x.dtype != jnp.float32:
            return super().rms_norm(x, gain, eps)
        gain = jnp.ones(x.shape[-1], jnp.float32) if gain is None else gain
        return self._kernels.rms_norm(x, gain, eps)

    def head_norms(
        self, heads: jax.Array, parts: Sequence[tuple[slice, jax.Array | None]], eps: float
    ) -> list[jax.Array]:
        return [self.rms_norm(heads[:, part], gain, eps) for part, gain in parts]

    def gated(self, x: jax.Array, activate: Activation, routes: Routes | None = None) -> jax.Array:
        if activate not in (jax.nn.silu, gelu_tanh):
            return super().gated(x, activate)
        ends = routes.ends if routes else None
        kernels = self._kernels if ends is None else RowKernels(len(x), ends[-1:])
        return kernels.gated(x.astype(jnp.float32), gelu=activate is gelu_tanh)

    def cos_sin(self, angles: jax.Array) -> jax.Array:
        return self._kernels.cos_sin(angles)  # XLA takes up to half a second to compile its own.

    def rotate(self, x: jax.Array, cos_sin: jax.Array) -> jax.Array:
        [rotated] = self._kernels.rotate_heads(x.astype(jnp.float32), cos_sin, x.shape[1])
        return rotated.astype(x.dtype)

    def rotated_qkv(self, heads: jax.Array, cos_sin: jax.Array, kv_heads: int) -> list[jax.Array]:
        counts = heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads
        return self._kernels.rotate_heads(heads, cos_sin, *counts)

    def _tile(self, choices: int, experts: int) -> int:
        return 1

    def grouped_matmul(
        self, x: jax.Array, matrix: Stored, routes: Routes, dtype: DTypeLike
    ) -> jax.Array:
        x, weights = arranged(x, matrix, routes)
        groups = RowKernels(len(x), routes.ends, self.fixed_order)
        return _multiply(groups, x, Stored(weights, matrix.format))


def _multiply(kernels: RowKernels, x: jax.Array, matrix: Stored) -> jax.Array:
    weight, format = matrix
    bfloat16 = format.dtype == jnp.bfloat16
    if isinstance(format, Int8):
        return kernels.matmul(x, weight.values, weight.peaks)
    if isinstance(format, Quantised):
        return kernels.quantised_matmul(*format.arranged(x, weight), bfloat16=bfloat16)
    return kernels.matmul(x, weight, bfloat16=bfloat16)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class MosaicOps(Ops):
    """Runs a card's kernels for experts, gated products and quantised matrices, beside XLA."""

    kernel: GroupedMatmul

    def _matmul(self, x: jax.Array, matrix: Stored, dtype: DTypeLike) -> jax.Array:
        if isinstance(matrix.format, Quantised) and self.kernel.can_multiply(matrix.weight):
            own, weight = matrix.format.arranged(x.astype(matrix.format.dtype), matrix.weight)
            if self.kernel.beats_cublas(len(x), weight):
                return self.kernel.multiply(own, weight, None, dtype)
            if self.kernel.is_for_cublas_in_float8(weight):
                return float8_inputs.multiply(own, weight).astype(dtype)
        return super()._matmul(x, matrix, dtype)

    def rms_norm_for_product(self, x: jax.Array, gain: jax.Array, eps: float) -> jax.Array:
        if not self.kernel.can_normalise(x.shape[1]):
            return self.rms_norm(x, gain, eps)
        # XLA drops this conversion together with the product's, which undoes it.
        return self.kernel.normalise(x, gain, eps).astype(x.dtype)

    def gated_matmul(self, x: jax.Array, matrix: Stored, activate: Activation) -> jax.Array | None:
        (weight, format), gating = matrix, GATINGS.get(activate)
        if not (gating and self.kernel.can_multiply(weight)):
            return None
        x, weight = format.arranged(x.astype(format.dtype), weight)
        serves = self.kernel.beats_cublas(len(x), weight)
        return self.kernel.multiply(x, weight, None, format.dtype, gating) if serves else None

    def for_experts(self, matrices: Sequence[Stored], experts: int) -> Ops:
        serves = all(self.kernel.can_multiply(each.weight, experts) for each in matrices)
        return self if serves else Ops(rows=self.rows, num_tokens=self.num_tokens)

    def route(
        self, x: jax.Array, logits: jax.Array, top_k: int, dtype: DTypeLike, *, renormalise: bool
    ) -> tuple[jax.Array, Routes]:
        tile = self.kernel.tile(len(logits) * top_k, logits.shape[1])
        return self.kernel.route(
            x.astype(dtype), logits, top_k, tile, renormalise=renormalise, count=self.num_tokens
        )

    def grouped_matmul(
        self, x: jax.Array, matrix: Stored, routes: Routes, dtype: DTypeLike
    ) -> jax.Array:
        x, weights = arranged(x, matrix, routes)
        return self.kernel.multiply(x.astype(matrix.format.dtype), weights, routes, dtype)

    def normed_router(
        self, x: jax.Array, gain: jax.Array, eps: float, router: Stored
    ) -> tuple[jax.Array, jax.Array] | None:
        weight = router.weight
        serves = isinstance(weight, jax.Array) and self.kernel.can_score(len(x), *weight.shape)
        return self.kernel.score(x, gain, eps, weight) if serves else None

    def grouped_gated_matmul(
        self, x: jax.Array, matrix: Stored, routes: Routes, gating: Gating, bias: jax.Array | None
    ) -> jax.Array:
        x, weights = arranged(x, matrix, routes)
        return self.kernel.multiply(x, weights, routes, self.dtype_of(matrix), gating, bias)
