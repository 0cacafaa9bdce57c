"""What every Mosaic kernel relies on, and what only a card, real or simulated, can get wrong."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from pallas_kernels import mosaic
from pallas_kernels.attention import float8
from pallas_kernels.common import Target
from tests.support import needs_mosaic, this_card

pytestmark = [pytest.mark.gpu, needs_mosaic]


def in_a_kernel(function, x, dtype):
    """Applies a function to each element of a vector, inside a kernel."""

    def body(source, target):
        mosaic.store(target, function(mosaic.load(source, mosaic.vector_layout(len(x)))))

    kernel = mosaic.kernel(Target(this_card().capability))
    return kernel(body, out_type=jax.ShapeDtypeStruct(x.shape, dtype))(x)


def test_an_operand_may_be_a_slice_at_any_offset():
    buffer = np.arange(1000, dtype=np.int32)
    found = jax.jit(lambda x: in_a_kernel(jnp.negative, x[3:259], "int32"))(buffer)
    np.testing.assert_array_equal(found, -buffer[3:259])


@pytest.mark.parametrize("cache_dtype", [float8.E4M3, float8.E5M2])
def test_every_byte_is_widened_with_its_sign(cache_dtype):
    bits = np.arange(512).astype(np.uint8)
    found = in_a_kernel(lambda x: float8.widen(x, cache_dtype, "float32"), bits, "float32")
    expected = bits.view(getattr(ml_dtypes, cache_dtype)).astype(np.float32)
    np.testing.assert_array_equal(found, expected)
