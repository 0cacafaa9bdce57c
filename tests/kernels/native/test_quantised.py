"""The native product with quantised matrices, against NumPy."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from pallas_kernels.native.calls import RowKernels
from pallas_kernels.quantised import Code
from pallas_kernels.quantised.reference import random_matrix
from tests.kernels.native.test_kernels import normal, padded

pytestmark = pytest.mark.usefixtures("kernels")


@pytest.mark.parametrize("code", Code)
@settings(max_examples=8)
@given(
    counts=st.lists(st.integers(0, 14), min_size=1, max_size=3),
    outputs=st.integers(1, 70),
    groups=st.integers(1, 20),
    group=st.sampled_from([8, 24, 32, 64, 96, 128]),
    scale_dtype=st.sampled_from(["float32", "float16", "bfloat16"]),
    bfloat16=st.booleans(),
)
@example(counts=[200, 1, 5], outputs=99, groups=53, group=88, scale_dtype="float16", bfloat16=False)
@example(counts=[4, 9], outputs=33, groups=1, group=4104, scale_dtype="float32", bfloat16=True)
@example(counts=[2, 7], outputs=17, groups=300, group=8, scale_dtype="bfloat16", bfloat16=True)
def test_a_product(code, counts, outputs, groups, group, scale_dtype, bfloat16):
    ends, inputs = np.cumsum(counts, dtype=np.int32), groups * group
    matrix, values = random_matrix(code, (len(counts) * outputs, inputs), group, scale_dtype)
    x = np.concatenate([normal(ends[-1], inputs), np.full((2, inputs), np.nan, np.float32)])
    found = np.asarray(RowKernels(len(x), ends).quantised_matmul(x, matrix, bfloat16=bfloat16))
    for row, own in enumerate(np.repeat(np.arange(len(counts)), counts)):
        weights = values[own * outputs : (own + 1) * outputs]
        # A few rows are rounded to 16 bits, as are the values of NF4 for them.
        size = np.linalg.norm(x[row]) * np.abs(values).max()
        assert np.abs(found[row] - weights @ x[row]).max() <= (2e-2 if bfloat16 else 1e-4) * size


@pytest.mark.parametrize("code", Code)
@pytest.mark.parametrize("rows", [1, 6, 192])
def test_every_code_in_every_place(code, rows):
    matrix, values = random_matrix(code, (70, 192), 64, "float16")
    found = []
    for start in range(0, 192, rows):
        native, x = padded(np.eye(192, dtype=np.float32)[start : start + rows])
        found += [np.asarray(native.quantised_matmul(x, matrix))[:rows]]
    exact = rows == 192
    slack = 0 if exact or code is not Code.NF4 else 2**-14 * np.abs(values).max()
    expected = values.T.astype(np.float32)
    np.testing.assert_allclose(np.concatenate(found), expected, 0 if exact else 3e-7, slack)


@pytest.mark.parametrize("bfloat16", [False, True])
@pytest.mark.parametrize(
    ("counts", "outputs", "groups", "group"),
    [([1, 9, 0, 5], 37, 5, 16), ([2, 200], 70, 1100, 16), ([3], 3, 2100, 16), ([1, 8], 9, 11, 8)],
)
def test_nvfp4_is_exact_even_beside_bfloat16_inputs(counts, outputs, groups, group, bfloat16):
    """Inputs of 1, 0 and -1 are not rounded. A shard's edge may cut the groups of 16 in two."""
    ends, inputs = np.cumsum(counts, dtype=np.int32), groups * group
    matrix, values = random_matrix(Code.E2M1, (len(counts) * outputs, inputs), group, "uint8")
    x = np.random.default_rng(0).integers(-1, 2, (ends[-1] + 2, inputs)).astype(np.float32)
    found = np.asarray(RowKernels(len(x), ends).quantised_matmul(x, matrix, bfloat16=bfloat16))
    for row, own in enumerate(np.repeat(np.arange(len(counts)), counts)):
        weights = values[own * outputs : (own + 1) * outputs]
        error = np.abs(found[row] - weights @ x[row])
        assert (error <= 3e-5 * np.linalg.norm(weights, axis=1)).all()


@pytest.mark.parametrize("code", Code)
def test_an_outlier_or_a_nan_spares_the_other_inputs_and_rows(code):
    (matrix, values), x = random_matrix(code, (9, 256), 128, "float32"), normal(3, 256)
    matrix.scales[:, 0] = values[:, :128] = 0
    x[0, 5], x[1, 200], x[2] = 1e30, np.nan, 0
    native, longer = padded(x)
    found = np.asarray(native.quantised_matmul(longer, matrix))
    np.testing.assert_allclose(found[0], values @ x[0], atol=1e-2)
    assert np.isnan(found[1]).all() and not found[2].any()


@pytest.mark.parametrize("bfloat16", [False, True])
def test_in_a_fixed_order_a_rows_product_has_the_same_bits_in_any_company(bfloat16):
    x, (matrix, _) = normal(41, 1280), random_matrix(Code.UINT4, (50, 1280), 64, "float16")

    def last_row(count):
        native, longer = padded(x[-count:], 42 - count, fixed_order=True)
        return native.quantised_matmul(longer, matrix, bfloat16=bfloat16)[count - 1]

    assert len({np.asarray(last_row(count)).tobytes() for count in (1, 2, 6, 7, 13, 41)}) == 1
