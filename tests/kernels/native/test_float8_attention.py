"""Attention over an 8-bit KV cache, whose conversions differ between instruction sets."""

import numpy as np
import pytest

from pallas_kernels.attention import AttentionSpec
from pallas_kernels.attention.float8 import E4M3, E5M2
from pallas_kernels.attention.native import NativeAttention
from pallas_kernels.attention.reference import TOLERANCE, Case

pytestmark = [pytest.mark.usefixtures("kernels"), pytest.mark.parametrize("dtype", [E4M3, E5M2])]


@pytest.mark.parametrize(("head_dim", "page_size"), [(7, 1), (81, 5)])
def test_heads_that_end_within_a_vector(dtype, head_dim, page_size):
    spec = AttentionSpec(2, 3, head_dim, page_size, 4, "float32", 0.2, cache_dtype=dtype)
    case = Case.random(spec, [(20, 150), (1, 300), (1, 1)], 24)
    assert case.error(NativeAttention(spec)) < TOLERANCE[spec.dtype]


def test_a_token_that_sees_only_itself_gets_each_byte_as_its_value(dtype):
    spec = AttentionSpec(1, 1, 256, 1, 1, "float32", 0.2, cache_dtype=dtype)
    case, backend = Case.random(spec, [(1, 1)], 1), NativeAttention(spec)
    case.kv_cache[1, 1] = values = np.arange(256, dtype=np.uint8).view(case.kv_cache.dtype)
    work = backend.list_work(case.queries, 1)
    out = backend.attend(case.q, backend.as_kv_cache(case.kv_cache), case.tables, work)
    np.testing.assert_array_equal(np.ravel(out), values.astype(np.float32))
