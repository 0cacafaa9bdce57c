"""Quantising while loading, against plain NumPy and transformers."""

import copy

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from jaxllm.models.formats import Quantised, base
from jaxllm.models.loader import loading
from pallas_kernels.quantised import Code
from tests.quantisation.support import E2M1, NF4, assert_scores
from tests.support import slow_case, tiny_llm

MATRIX = np.random.default_rng(0).standard_t(4, size=(40, 150)).astype(np.float32)
MATRIX[5], MATRIX[6], MATRIX[7] = 0, np.abs(MATRIX[6]), 1e-20 * MATRIX[7]


def rounded(code, group, scale_dtype="float32", matrix=MATRIX):
    format = Quantised(jnp.dtype("float32"), code, group, scale_dtype)
    return format.dequantize(jax.device_get(format.encode(jnp.asarray(matrix))))


@pytest.mark.parametrize(("code", "values"), [(Code.NF4, NF4), (Code.E2M1, E2M1)])
def test_each_weight_gets_the_nearest_value(code, values):
    found = rounded(code, 60)
    for start in 0, 60, 120:
        own = MATRIX[:, start : start + 60, None]
        options = values / values.max() * np.abs(own).max(axis=1, keepdims=True)
        errors = np.abs(found[:, start : start + 60] - own[..., 0])
        assert (errors <= np.abs(options - own).min(axis=2) + 1e-6 * options.max(axis=2)).all()


def test_fp8_rounds_as_ml_dtypes_does():
    scales = np.maximum(np.abs(MATRIX).max(axis=1, keepdims=True), 1e-30) / 448
    expected = (MATRIX / scales).clip(-448, 448).astype(ml_dtypes.float8_e4m3fn) * scales
    np.testing.assert_allclose(rounded(Code.E4M3, 150), expected, rtol=1e-6)


def test_nvfp4_has_an_e4m3_scale_for_each_group_and_a_global_one_for_each_row():
    groups = MATRIX[:, :144].reshape(40, 9, 16) * np.logspace(-5, 0, 9, dtype="f4")[:, None]
    outer = np.maximum(np.abs(groups).max(axis=(1, 2), keepdims=True), 1e-30) / (6 * 448)
    inner = np.abs(groups).max(axis=2, keepdims=True) / 6 / outer
    options = (inner.astype(ml_dtypes.float8_e4m3fn) * outer)[..., None] * E2M1
    found = rounded(Code.E2M1, 16, "uint8", groups.reshape(40, -1)).reshape(groups.shape)
    least = np.abs(options - groups[..., None]).min(axis=3)
    assert (abs(abs(found - groups) - least) <= 1e-6 * options.max(axis=3)).all()


def test_int4_is_closer_than_rounding_over_the_whole_range():
    groups = MATRIX.reshape(40, 3, 50).astype(np.float64)
    low, high = groups.min(2, keepdims=True).clip(max=0), groups.max(2, keepdims=True).clip(min=0)
    step = np.maximum(high - low, 1e-30) / 15
    zero = np.round(-low / step)
    plain = ((np.round(groups / step) + zero).clip(0, 15) - zero) * step
    found = rounded(Code.UINT4, 50).reshape(groups.shape)
    ours, theirs = (np.square(each - groups).sum(axis=2) for each in (found, plain))
    assert (np.delete(ours <= 1.001 * theirs, 7, axis=0)).all() and ours.sum() < theirs.sum()
    assert np.abs(found[7] - groups[7]).max() < 0.2 * np.abs(groups[7]).max()
    assert all(len(set(group)) <= 16 for group in found.reshape(-1, 50))


@pytest.mark.parametrize("code", [Code.UINT4, Code.E4M3, Code.NF4, Code.E2M1])
def test_a_weight_that_is_not_finite_is_not_hidden(code):
    matrix = MATRIX.copy()
    matrix[0, 3], matrix[1, 3] = np.nan, np.inf
    with np.errstate(invalid="ignore"):
        scale_dtype = "uint8" if code is Code.E2M1 else "float32"
        finite = np.isfinite(rounded(code, 60, scale_dtype, matrix)).all(axis=1)
    assert finite.tolist() == [False] * 2 + [True] * 38


@pytest.mark.parametrize(
    ("family", "name", "error"),
    [
        ("qwen3_5_moe", "int4", 0.12),
        slow_case("gpt_oss", "fp8", 0.04),
        slow_case("gpt2", "bitsandbytes", 0.12),
    ],
)
def test_an_engine_computes_with_the_rounded_weights(
    checkpoint, family, name, error, monkeypatch, tmp_path
):
    import transformers

    for module in loading, base:
        monkeypatch.setattr(module, "BYTES_AHEAD", 60000)  # The larger matrices go in blocks.
    folder, model = checkpoint(family)
    (llm := tiny_llm(folder, quantization=name)).export(tmp_path)
    plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
    coarse = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **plain)
    assert_scores(llm, coarse, tolerance=2e-3)  # The int8 head rounds its inputs.
    for key, old in copy.deepcopy(model).state_dict().items():
        change = (coarse.state_dict()[key] - old).norm() / old.norm()
        is_kept = old.ndim == 1 or any(word in key for word in _KEPT)
        assert change == 0 if is_kept else change < error, key
        assert change > error / 4 or is_kept or "layers" not in key, key


_KEPT = "bias", "conv1d", "gate.weight", "router", "in_proj_a", "in_proj_b", "wpe"


@pytest.mark.parametrize("size", [3e-3, 1e-4])
def test_small_weights_survive_float16_scales(size):
    matrix = size * MATRIX[:4]
    error = rounded(Code.UINT8, 50, "float16", matrix) - matrix
    assert np.linalg.norm(error) < 0.02 * np.linalg.norm(matrix)
