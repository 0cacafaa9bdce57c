"""Wraps the C++ kernels as JAX functions, without gradients. `build.register` must run first."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.quantised import QuantisedMatrix

# Tests register builds for other instruction sets under other prefixes.
PREFIX = "jaxllm"


def call(
    kernel: str, results: Any, *arrays: Any, updates: bool = False, **attributes: float
) -> Any:
    """Runs a kernel. With `updates`, its first result reuses the buffer of its first array."""
    function = jax.ffi.ffi_call(
        f"{PREFIX}_{kernel}",
        results,
        input_output_aliases={0: 0} if updates else None,
        vmap_method="sequential",
    )
    return function(*arrays, **{name: np.float64(value) for name, value in attributes.items()})


def floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


@dataclasses.dataclass(frozen=True)
class RowKernels:
    """Runs the kernels that work row by row, for a batch that is padded to `padded` rows.

    The kernels skip the padding, whose results may hold anything. An array with another number of
    rows is computed whole.
    """

    padded: int | None
    count: Any  # int32 [1]: how many of the first rows are real. See also `matmul`.
    fixed_order: bool = False  # A row's rounding does not depend on how many there are.

    def _count(self, x: jax.Array) -> Any:
        return self.count if len(x) == self.padded else np.array([len(x)], np.int32)

    def matmul(
        self,
        x: jax.Array,
        weights: jax.Array,
        peaks: jax.Array | None = None,
        *,
        bfloat16: bool = False,
    ) -> jax.Array:
        """Multiplies x [rows, in] by weights [out, in], and returns float32 [rows, out].

        The weights are float32, bfloat16 or float16, or else int8 that stand for 1/127 of their
        row's entry in peaks [out]. Against int8, each row of x is rounded to 16-bit integers.
        With `bfloat16`, x is rounded to bfloat16 on processors that multiply it faster.

        If `count` is [groups], it holds the row at which each group of x ends. The weights are then
        [groups * out, in], and each group has a matrix of its own.
        """
        ends = self._count(x)
        y: jax.Array = call(
            "matmul",
            floats(len(x), len(weights) // len(ends)),
            x.astype(jnp.float32),
            weights,
            ends,
            *([] if peaks is None else [peaks]),
            bfloat16_inputs=bfloat16,
            fixed_order=self.fixed_order,
        )
        return y

    def quantised_matmul(
        self, x: jax.Array, weights: QuantisedMatrix, *, bfloat16: bool = False
    ) -> jax.Array:
        """Does what `matmul` does, for a quantised matrix and x that `weights.arranged` gave."""
        ends, code = self._count(x), weights.code
        # The kernel takes an integer code's zeros, or else the value of each code.
        last = weights.zeros if code.is_integer else code.values
        more = [] if weights.global_scales is None else [weights.global_scales]
        y: jax.Array = call(
            "quantised_matmul",
            floats(len(x), len(weights.codes) // len(ends)),
            *(x.astype(jnp.float32), weights.codes, ends, weights.scales, last, *more),
            bfloat16_inputs=bfloat16,
            fixed_order=self.fixed_order,
        )
        return y

    def add(self, a: jax.Array, b: jax.Array) -> jax.Array:
        """Adds two float32 arrays [rows, width]."""
        y: jax.Array = call("add", floats(*a.shape), a, self._count(a), b, updates=True)
        return y

    def rms_norm(self, x: jax.Array, gain: jax.Array, eps: float) -> jax.Array:
        """Normalises float32 x [rows, ..., width], and multiplies it by gain [width]."""
        groups = x.reshape(len(x), -1, x.shape[-1])
        y: jax.Array = call(
            "rms_norm", floats(*groups.shape), groups, self._count(x), gain, eps=eps
        )
        return y.reshape(x.shape)

    def gated(self, x: jax.Array, *, gelu: bool) -> jax.Array:
        """Maps float32 x [rows, 2 * width] to SiLU or tanh GELU of one half, times the other."""
        y: jax.Array = call("gated", floats(len(x), x.shape[1] // 2), x, self._count(x), gelu=gelu)
        return y

    def cos_sin(self, angles: jax.Array) -> jax.Array:
        """Maps float32 angles [rows, pairs] to their cosines and sines [2, rows, pairs]."""
        y: jax.Array = call("cos_sin", floats(2, *angles.shape), angles, self._count(angles))
        return y

    def rotate_heads(self, x: jax.Array, turns: jax.Array, *heads: int) -> list[jax.Array]:
        """Cuts float32 x [rows, all heads, head_dim] into parts, such as Q, K and V.

        `heads` gives each part's number of heads. The first two parts are rotated by the cosines
        and sines in turns [2, rows, pairs].
        """
        results = [floats(len(x), count, x.shape[2]) for count in heads]
        return list(call("rotate_heads", results, x, self._count(x), turns))

    def sample(self, logits: jax.Array, draws: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Samples tokens [rows] from logits [rows, vocabulary], with the lowest logit kept [rows].

        Each row of `draws`, int32 [rows, 7], holds the position, two words of the random key, the
        bits of the temperature, of top-p and of min-p, and top-k.
        """
        results = jax.ShapeDtypeStruct((len(logits),), jnp.int32), floats(len(logits))
        tokens, floors = call("sample", results, logits, draws, self._count(logits))
        return tokens, floors
