"""Defines the base class of vision towers, and the layers that they share.

A tower takes a flat vector of patches, from any number of views of any size. The patches that merge
into one token lie side by side, row by row, so merging is a reshape.
"""

import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxllm._utils.flax import nnx
from jaxllm.models.base import Model, ModelDims, TransformerLayer
from jaxllm.models.layers.common import Linear, Module, RMSNorm, weight
from jaxllm.models.layers.ops import Activation, Stored, current_ops
from jaxllm.models.names import VISION, usual_name


class Geometry(NamedTuple):
    """Says how a view is cut up."""

    patch: int  # The side of a patch, in pixels.
    merge: int = 1  # The side of a token, in patches.
    window: int | None = None  # The side of the windows that some layers attend within, in tokens.
    has_class_token: bool = False  # It comes before a view's patches, in row -1.

    @property
    def unit(self) -> int:
        """The side of a token, in pixels."""
        return self.patch * self.merge


class Coordinates(NamedTuple):
    """Locates each patch. Each field is int32 [patches], and counts in patches."""

    row: jax.Array
    column: jax.Array
    rows: jax.Array  # The size of the patch's view.
    columns: jax.Array


class Tensor(Module):
    """A tensor of any shape, which a tower uses in its own way."""

    def __init__(self, name: str, *shape: int, dtype: DTypeLike = jnp.float32) -> None:
        rows, *rest = (math.prod(shape[:-1]), shape[-1]) if shape[1:] else shape or (1,)
        self.weight, self.shape = weight({name: rows}, *rest, dtype=dtype), shape
        self.weight.set_metadata("stored_shape", shape)

    def __call__(self) -> jax.Array:
        return self.weight[...].reshape(self.shape)


class PatchConvolution(Module):
    """A convolution whose stride is its size, which is one product for each patch."""

    def __init__(
        self, name: str, hidden: int, *kernel: int, dtype: DTypeLike, bias: bool = True
    ) -> None:
        """`kernel` has the patch's sides, after the frames if the tower also takes video."""
        self.kernel = Tensor(f"{name}.weight", hidden, 3, *kernel, dtype=dtype)
        self.bias = Tensor(f"{name}.bias", hidden) if bias else None

    def __call__(self, pixels: jax.Array) -> jax.Array:
        """Maps pixels [patches, side, side, 3] to float32 [patches, hidden]."""
        kernel, frame = self.kernel(), pixels.transpose(0, 3, 1, 2)
        frames = frame[:, :, None].repeat(kernel.shape[2], 2) if kernel.ndim == 5 else frame
        matrix = Stored(kernel.reshape(len(kernel), -1), self.kernel.weight.format)
        x = self.ops.matmul(frames.reshape(len(pixels), -1), matrix, jnp.float32)
        return x + self.bias() if self.bias else x


class MLP(Module):
    """Two linear layers with an activation between them."""

    def __init__(
        self,
        names: tuple[str, ...],
        widths: tuple[int, int, int],
        activate: Activation,
        dtype: DTypeLike,
        *,
        bias: bool = True,
    ) -> None:
        """Takes the widths of the input, the middle and the output. Three names add a gate."""
        *up, down = names
        self.up = Linear(widths[0], dict.fromkeys(up, widths[1]), dtype, bias=bias)
        self.down = Linear(widths[1], {down: widths[2]}, dtype, bias=bias)
        self.activation = activate

    def __call__(self, x: jax.Array) -> jax.Array:
        """Maps [rows, input] to float32 [rows, output]."""
        if self.up.widths[1:]:
            return self.down(self.up.gated(x, self.activation), wide=True)
        return self.down(self.activation(self.up(x).astype(jnp.float32)), wide=True)


class LayerNames(NamedTuple):
    """Names a layer's modules in a checkpoint."""

    norms: tuple[str, str]
    qkv: tuple[str, ...]  # Three, or one for them all.
    output: str
    mlp: tuple[str, ...]


class VisionLayer(TransformerLayer):
    """A pre-norm layer, in two halves: all of a view's keys must be known before attention."""

    def __init__(
        self,
        dims: ModelDims,
        names: LayerNames,
        norm: Callable[[str], RMSNorm],
        activate: Activation,
        dtype: DTypeLike,
        *,
        bias: bool = True,
    ) -> None:
        self.dims, hidden = dims, dims.hidden
        self.attention_norm, self.mlp_norm = map(norm, names.norms)
        widths = dict.fromkeys(names.qkv, 3 * hidden // len(names.qkv))
        self.qkv = Linear(hidden, widths, dtype, bias=bias)
        self.output = Linear(hidden, {names.output: hidden}, dtype, bias=bias)
        self.mlp = MLP(names.mlp, (hidden, dims.mlp_width, hidden), activate, dtype, bias=bias)

    def project(self, x: jax.Array, turns: Any) -> list[jax.Array]:
        """Maps the residual x [patches, hidden] to Q, K and V, each [patches, heads, head_dim]."""
        heads = self.qkv(self.attention_norm(x)).reshape(len(x), -1, self.dims.head_dim)
        if turns is None:
            return jnp.split(heads, 3, axis=1)
        return self.ops.rotated_qkv(heads, turns, self.dims.kv_heads)

    def finish(self, x: jax.Array, attended: jax.Array) -> jax.Array:
        """Updates x [patches, hidden], given attention's result [patches, heads * head_dim]."""
        x = x + self.output(attended, wide=True)
        return x + self.mlp(self.mlp_norm(x))


def tower_dims(hidden: int, heads: int, mlp_width: int) -> ModelDims:
    """Returns the sizes of a tower whose heads divide its width. It has no vocabulary."""
    head_dim = hidden // heads
    return ModelDims(0, hidden, heads, heads, head_dim, mlp_width, 0, head_dim**-0.5)


def axial_turns(first: jax.Array, second: jax.Array, frequencies: tuple[float, ...]) -> jax.Array:
    """Returns cosines and sines [2, patches, pairs], of which each axis [patches] has one half."""
    axes = jnp.stack([first, second], axis=1).repeat(len(frequencies) // 2, axis=1)
    return current_ops().cos_sin(axes.astype(jnp.float32) * np.array(frequencies, np.float32))


def axial_frequencies(config: Any, head_dim: int) -> tuple[float, ...]:
    """Returns the rotary frequencies of a tower whose rows and columns have the same ones."""
    exponents = np.arange(0, head_dim // 2, 2) / (head_dim // 2)
    return 2 * tuple((float(config.rope_parameters["rope_theta"]) ** -exponents).tolist())


class Tower(Model):
    """Turns patches into tokens of the text model's width. It is built from the outer config."""

    base_prefix = "model."
    causal = generates = False
    # The tensors that the checkpoint's tower has for other uses, by how their usual names begin.
    spare: tuple[str, ...] = ()
    # Which of the text model's layers let a view's tokens see each other: "all" or "sliding".
    two_way: str | None = None
    # Qwen's M-RoPE: the usual share of the rotary frequencies that each axis has.
    mrope_section: ClassVar[tuple[int, int, int] | None] = None
    interleaves_axes: ClassVar[bool] = False

    geometry: Geometry
    # It maps normalised pixels [patches, side, side, 3] and their `Coordinates` to the float32
    # residual [patches, hidden], and to the layers' rotary cosines and sines or None.
    stem: Any
    layers: nnx.List[Any]  # They have the methods of `VisionLayer`.
    windowed: frozenset[int] = frozenset()  # The layers that attend only within windows.
    # Each maps the residual to float32 [tokens, text width], for one of `ImageInputs.rows`.
    mergers: nnx.List[Any]
    taps: tuple[int, ...] = ()  # Each merger but the first reads the residual after so many layers.

    def vocab_tables(self) -> list[Any]:
        return []

    def is_needless(self, name: str) -> bool:
        is_own = VISION.match(name) and not usual_name(name).startswith(self.spare)
        return not is_own or super().is_needless(name)
