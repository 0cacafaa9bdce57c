"""The gated delta net's backends against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.delta_net import DeltaNetSpec, chunked, reference
from pallas_kernels.delta_net.native import NativeDeltaNet
from pallas_kernels.delta_net.xla import XlaDeltaNet
from tests.support import needs_compiler, slow_case

ODD, WIDE = DeltaNetSpec(2, 6, 11, 75, 3), DeltaNetSpec(1, 2, 128, 128, 4)
MAMBA = DeltaNetSpec(2, 6, 11, 75, 3, corrects=False)
NETS = {
    "native": NativeDeltaNet(ODD, 5),
    "xla": XlaDeltaNet(ODD, 5),
    "xla-card": XlaDeltaNet(ODD, 5, decode_tokens=8),
    "xla-fixed": XlaDeltaNet(ODD, 5, fixed_order=True),
    "native-wide": NativeDeltaNet(WIDE, 9),
    "native-mamba": NativeDeltaNet(MAMBA, 5),
    "xla-mamba": XlaDeltaNet(MAMBA, 5),
    "xla-card-mamba": XlaDeltaNet(MAMBA, 5, decode_tokens=8),
    "xla-fixed-mamba": XlaDeltaNet(MAMBA, 5, fixed_order=True),
}


@pytest.mark.parametrize(
    ("name", "tokens"),
    [
        *(pytest.param(name, 150, marks=needs_compiler) for name in ("native", "native-wide")),
        pytest.param("native-mamba", 150, marks=needs_compiler),
        ("xla", 150),
        ("xla-mamba", 150),
        ("xla-card", 8),
        slow_case("xla", 1),
        slow_case("xla-fixed", 40),
        slow_case("xla-card-mamba", 8),
        slow_case("xla-fixed-mamba", 40),
    ],
)
def test_steps_of_segments(name, tokens):
    assert reference.error(NETS[name], tokens, "bfloat16") < reference.TOLERANCE


def _one_step(net, taps, inputs, segments):
    tokens, segments = len(inputs.qkv), np.array(segments, np.int32)
    state = jax.tree.map(lambda t: jnp.full(t.shape, jnp.nan, t.dtype), net.state_type(4))
    return np.asarray(jax.jit(net.run)(state, taps, inputs, net.list_work(segments, tokens))[0])


@pytest.mark.parametrize(
    "name", [pytest.param("native", marks=needs_compiler), "xla", slow_case("xla-mamba")]
)
def test_a_saved_state_serves_its_own_step_and_a_nan_only_later_tokens(name):
    rng, spec = np.random.default_rng(0), NETS[name].spec
    taps, inputs = reference.random_taps(rng, spec), reference.random_inputs(rng, spec, 12, "f4")
    inputs.qkv[9] = np.nan
    # Tokens 0 and 1 are both continued by token 11, and by the tokens from 2 to 10.
    found = _one_step(
        NETS[name], taps, inputs, [(0, 1, -1, 0), (1, 1, 0, 1), (11, 1, 1, 3), (2, 9, 1, 2)]
    )
    for tokens in [0, 1, 11], list(range(9)):
        expected = reference.whole_sequence(spec, taps, [each[tokens] for each in inputs])
        np.testing.assert_allclose(found[tokens], expected, atol=1e-5)
    assert np.isnan(found[9:11]).all()


def test_a_token_that_repeats_without_decay_stays_exact():
    rng = np.random.default_rng(0)
    one = reference.random_inputs(rng, ODD, 1, "float32")
    inputs = jax.tree.map(
        lambda each: each.repeat(70, axis=0),
        one._replace(log_decay=0 * one.beta, beta=1 + 0 * one.beta),
    )
    taps = rng.normal(size=(ODD.channels, 3)).astype("f4")
    found = jax.jit(chunked.whole_sequence, static_argnums=0)(ODD, taps, inputs)
    np.testing.assert_allclose(found, reference.whole_sequence(ODD, taps, inputs), atol=1e-5)
