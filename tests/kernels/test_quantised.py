"""The products with quantised matrices on XLA and on Mosaic GPU, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.card.quantised import LAYOUTS
from benchmarks.shapes import write_config
from jaxllm import LLM
from jaxllm.models.formats import Quantised
from jaxllm.models.layers.products import product
from pallas_kernels.experts import reference
from pallas_kernels.experts.mma import GroupedMatmul
from pallas_kernels.quantised import Code, float8_inputs, xla
from pallas_kernels.quantised.reference import Layout, random_matrix
from tests.kernels.test_experts import CLAMPED, SILU, this_cards_kernels
from tests.quantisation.support import E2M1, FORMATS, NF4, rounded_to_float8, scores
from tests.support import TIGHT, needs_mosaic, slow_case, this_card


def test_the_values_of_the_codes():
    np.testing.assert_array_equal(Code.NF4.values, NF4)
    np.testing.assert_array_equal(Code.E2M1.values, E2M1)
    assert Code.E4M3.values[[1, 8, 0x38, 0x7E, 0xB8]].tolist() == [2**-9, 2**-6, 1, 448, -1]


@pytest.mark.parametrize("code", Code)
def test_xla_decodes_one_block_at_a_time(code, monkeypatch):
    monkeypatch.setattr(xla, "_VALUES_A_BLOCK", 2**16)
    (matrix, values), x = (
        random_matrix(code, (1000, 512), 32, "float16"),
        np.eye(512, dtype="f4")[:3],
    )
    format = Quantised(jnp.dtype("float32"), code, 32, "float16")
    program = jax.jit(product, static_argnums=(2, 3)).lower(x, matrix, format, "float32").compile()
    np.testing.assert_allclose(program(x, matrix), values.T[:3], rtol=1e-6)
    planned = format.temporary_bytes(matrix.shape, on_gpu=False)
    assert program.memory_analysis().temp_size_in_bytes < planned < 2 * values.size


@pytest.mark.parametrize("group", [32, 256])
def test_inputs_are_rounded_to_8_bit_floats_by_group(group):
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(4, 256)) * np.array([[0], [1e-6], [1], [1e4]])).astype(np.float32)
    units, scales = map(np.asarray, float8_inputs.rounded(x, group))
    found = units * scales.repeat(group, axis=1)
    np.testing.assert_allclose(found, rounded_to_float8(x, group), rtol=1e-6)


@needs_mosaic
@pytest.mark.parametrize(
    ("code", "group", "tokens", "inputs", "dtype"),
    [
        (Code.UINT4, 128, 5, 1024, "bfloat16"),
        (Code.E4M3, 64, 16, 192, "float16"),
        slow_case(Code.UINT4, 96, 70, 576, "float16"),
        slow_case(Code.UINT8, 384, 16, 384, "bfloat16"),
        slow_case(Code.E2M1, 32, 16, 896, "bfloat16"),
        slow_case(Code.NF4, 64, 64, 320, "float16"),
    ],
)
def test_the_mosaic_kernel_has_no_races(code, group, tokens, inputs, dtype, races):
    product, layout = GroupedMatmul(interpret=True), Layout(code, group, "float16")
    assert reference.quantised_error(product, layout, tokens, dtype, inputs, 64) < 1e-5
    assert races == [False]


@needs_mosaic
@pytest.mark.parametrize(
    ("name", "tokens", "gating"),
    [
        ("mxfp4", 5, CLAMPED),
        slow_case("awq and gptq", 40, SILU),
        slow_case("fp8", 20, None),
        slow_case("nvfp4", 5, CLAMPED),
    ],
)
def test_the_mosaic_kernel_for_quantised_experts(name, tokens, gating, races):
    product, layout = GroupedMatmul(interpret=True), LAYOUTS[name]
    assert (
        reference.error(product, tokens, "bfloat16", inputs=128, gating=gating, layout=layout)
        < 1e-5
    )
    assert races and not any(races)


@pytest.mark.slow
@needs_mosaic
@pytest.mark.parametrize("shape", ["tiny", "granite-3.1-1b-a400m"])
def test_an_engine_gives_on_the_kernel_what_it_gives_on_xla(shape, tmp_path, races):
    sizes = {"vocab_size": 320, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    sizes |= {"num_local_experts": 4, "num_experts_per_tok": 2} if shape != "tiny" else {}
    folder = write_config(shape, tmp_path, quantization_config=FORMATS["awq"][1], **sizes)
    options = {"dtype": "float16", "load_format": "dummy", "skip_tokenizer_init": True, **TIGHT}
    found, expected = (
        scores(LLM(folder, attention_backend=name, **options), [5, 9, 200, 31, 7])
        for name in ("interpret", "xla")
    )
    np.testing.assert_allclose(found, expected, atol=1e-2)
    assert len(races) >= 6 and not any(races)  # Attention has two kernels.


@pytest.mark.gpu
@needs_mosaic
@pytest.mark.parametrize("name", LAYOUTS)
def test_the_mosaic_kernel_on_this_card(name):
    kernels, dtype = this_cards_kernels(), this_card().fast_dtype(None)
    errors = reference.quantised_errors(kernels, LAYOUTS[name], dtype, experts=name == "nvfp4")
    assert all(error < reference.TOLERANCE for _, error in errors)


@pytest.mark.gpu
@needs_mosaic
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    ("code", "scales"), [*((code, (32, "float32")) for code in Code), (Code.E2M1, (16, "uint8"))]
)
def test_every_code_is_decoded_exactly(code, scales, dtype):
    """Each token picks out one column. Only the 16 numbers of NF4 are rounded."""
    if not (kernels := this_cards_kernels()).supports(dtype):
        pytest.skip(f"this card does not multiply {dtype}")
    matrix, values = random_matrix(code, (128, 64), *scales)
    found = jax.jit(lambda x: kernels.multiply(x, matrix, None, "float32"))(np.eye(64, dtype=dtype))
    rounding = float(jnp.finfo(dtype).eps) / 2 if code is Code.NF4 else 1e-7
    np.testing.assert_allclose(found, values.T, rtol=rounding)
