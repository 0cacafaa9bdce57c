"""Two-way windows and biases by distance, in each backend, against the NumPy reference."""

import pytest

from pallas_kernels.attention.mma import MmaAttention
from pallas_kernels.attention.ordered import OrderedAttention
from pallas_kernels.attention.reference import TOLERANCE, Case
from tests.kernels.test_attention import BACKENDS, on_card, spec_of
from tests.support import needs_mosaic, slow_case

OPTIONS = {"window": {"window": 33}, "bias": {"bias_reach": 20}}
SEQS = [(150, 150), (1, 1), (17, 17), (5, 300), (70, 70)]


def error(make, kind, dtype="float32", **sizes):
    spec = spec_of(dtype=dtype, causal=False, **OPTIONS[kind], **sizes)
    return Case.random(spec, SEQS, 256).error(make(spec)) / TOLERANCE[dtype]


@pytest.mark.parametrize("kind", OPTIONS)
@pytest.mark.parametrize("name", [n if n == "native" else slow_case(n) for n in BACKENDS])
def test_each_backend(name, kind):
    if (name, kind) == ("triton", "bias"):
        pytest.skip("Triton's kernel is not offered for a bias")
    assert error(BACKENDS[name], kind) < 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", OPTIONS)
def test_in_a_fixed_order(kind):
    assert error(OrderedAttention, kind, fixed_order=True) < 1


@needs_mosaic
@pytest.mark.slow
@pytest.mark.parametrize("kind", OPTIONS)
def test_mosaic_interpreted(kind):
    assert error(lambda spec: MmaAttention(spec, cores=1, interpret=True), kind, "float16") < 1


@pytest.mark.gpu
@pytest.mark.parametrize("kind", OPTIONS)
@pytest.mark.parametrize(("group", "head_dim"), [(1, 64), (3, 32)])
def test_on_this_card(kind, group, head_dim):
    sizes = {"group": group, "head_dim": head_dim}
    assert error(lambda spec: on_card("mosaic", spec), kind, "float16", **sizes) < 1
