"""The RMS norm before a product, for a T4. On later cards XLA does it in one launch too."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import mosaic
from pallas_kernels.common import Ref, Target


def normalise(x: jax.Array, gain: jax.Array, eps: float, target: Target) -> jax.Array:
    """Launches the kernel, which implements `GroupedMatmul.normalise`. A program takes a token."""
    tokens, hidden = x.shape
    layout = mosaic.plgpu.Layout.WG_STRIDED((hidden,), vec_size=math.gcd(hidden // 128, 4))

    def body(x: Ref, gain: Ref, y: Ref) -> None:
        token = lax.axis_index("token")
        values, gains = mosaic.load(x.at[token], layout), mosaic.load(gain, layout)
        scale = lax.rsqrt((values * values).sum() * (1 / hidden) + eps)
        mosaic.store(y.at[token], (values * scale * gains).astype(y.dtype))

    y: jax.Array = mosaic.kernel(target, reduction_bytes=1024)(
        body,
        out_type=jax.ShapeDtypeStruct(x.shape, jnp.float16),
        grid=(tokens,),
        grid_names=("token",),
        kernel_name="norm_for_product",
    )(x, gain)
    return y
