"""The delta net's kernels for prompts under the interpreter, and their work list."""

import itertools

import jax
import numpy as np
import pytest

from pallas_kernels.delta_net import DeltaNetSpec, reference, tiled_work
from pallas_kernels.delta_net.tiled import TiledDeltaNet
from tests.support import needs_mosaic, slow_case, this_card

SPEC, TOKENS, SLOTS = DeltaNetSpec(1, 1, 128, 128, 4), 100, 7
NET = TiledDeltaNet(SPEC, 1, interpret=True)
MAMBA = TiledDeltaNet(DeltaNetSpec(1, 1, 128, 128, 4, corrects=False), 1, interpret=True)
TAPS = {net: reference.random_taps(np.random.default_rng(0), net.spec) for net in (NET, MAMBA)}
_run = jax.jit(TiledDeltaNet.run, static_argnums=0)


def one_step(inputs, segments, net=NET):
    state = jax.tree.map(lambda t: np.full(t.shape, np.nan, t.dtype), net.state_type(SLOTS))
    work = net.list_work(np.array(segments, np.int32), TOKENS)
    return jax.device_get(_run(net, state, TAPS[net], inputs, work))


def assert_close(outputs, inputs, tokens, net=NET):
    """Compares the outputs of some tokens, which make up a sequence, with the reference."""
    expected = reference.whole_sequence(net.spec, TAPS[net], [each[tokens] for each in inputs])
    allowed = reference.tolerance(NET, "bfloat16") * np.abs(expected).max()
    np.testing.assert_allclose(outputs[tokens], expected, atol=allowed, rtol=0)


@needs_mosaic
@pytest.mark.parametrize(
    ("net", "field", "place", "value"),
    [
        (NET, 0, (50, slice(None)), np.nan),
        slow_case(NET, 0, (50, 130), np.inf),  # One channel of K.
        slow_case(NET, 0, (50, 300), np.nan),  # One channel of V.
        slow_case(NET, 2, 50, np.nan),
        slow_case(MAMBA, 0, (50, 130), np.inf),
        slow_case(MAMBA, 0, (50, 300), np.nan),
        slow_case(MAMBA, 2, 50, np.nan),
    ],
)
def test_a_saved_state_serves_its_own_step_and_a_nan_only_later_tokens(net, field, place, value):
    inputs = reference.random_inputs(np.random.default_rng(1), SPEC, TOKENS, "bfloat16")
    inputs[field][place] = value
    inputs.qkv[90:] = np.nan
    # Tokens 56 to 73 are continued by 74 and 75. Those are continued twice: from 76 and from 40.
    segments = [(56, 18, -1, 0), (74, 2, 0, 1), (76, 14, 1, 2), (40, 16, 1, 3), (0, 40, -1, 4)]
    outputs, state = one_step(inputs, segments, net)
    for tokens in np.r_[56:90], np.r_[56:76, 40:50], np.r_[:40]:
        assert_close(outputs, inputs, tokens, net)
    assert np.isnan(outputs[50:56]).all()
    assert np.isfinite(state.matrices).all(axis=1).tolist() == [1, 1, 1, 0, 1, 0, 0]
    np.testing.assert_array_equal(state.conv[1], inputs.qkv[73:76].astype("f4").reshape(-1))


@needs_mosaic
@pytest.mark.parametrize(
    ("beta", "log_decay"), [(0.99, -1e-3), slow_case(0.6, 0), slow_case(1, -60)]
)
def test_a_token_that_repeats(beta, log_decay):
    inputs = reference.random_inputs(np.random.default_rng(2), SPEC, TOKENS, "bfloat16")
    inputs.qkv[:], inputs.beta[:], inputs.log_decay[:] = inputs.qkv[0], beta, log_decay
    assert_close(one_step(inputs, [(0, TOKENS, -1, 0)])[0], inputs, np.r_[:TOKENS])


@pytest.mark.slow
@needs_mosaic
@pytest.mark.parametrize(
    ("spec", "tokens", "dtype"),
    [
        (DeltaNetSpec(2, 4, 128, 128, 4), 80, "float16"),
        (DeltaNetSpec(1, 1, 128, 128, 2), 9, "bfloat16"),
        (DeltaNetSpec(2, 2, 128, 64, 4, corrects=False), 80, "float16"),
    ],
)
def test_steps_of_segments(spec, tokens, dtype, races):
    net = TiledDeltaNet(spec, 3, interpret=True)
    assert reference.error(net, tokens, dtype) < reference.tolerance(net, dtype)
    assert races and not any(races)


@pytest.mark.gpu
@needs_mosaic
@pytest.mark.parametrize(("value_heads", "tokens"), [(16, 16), (48, 200), (32, 1024)])
def test_the_kernels_on_this_card(value_heads, tokens):
    capability, dtype = this_card().capability, this_card().fast_dtype(None)
    net = TiledDeltaNet(DeltaNetSpec(16, value_heads, 128, 128, 4), 32, capability=capability)
    assert reference.error(net, tokens, dtype) < reference.tolerance(net, dtype)


@pytest.mark.gpu
@needs_mosaic
@pytest.mark.parametrize(
    ("groups", "heads", "head_dim", "tokens"), [(2, 16, 64, 200), (2, 24, 80, 300), (1, 12, 32, 16)]
)
def test_mamba_on_this_card(groups, heads, head_dim, tokens):
    capability, dtype = this_card().capability, this_card().fast_dtype(None)
    spec = DeltaNetSpec(groups, heads, 128, head_dim, 4, corrects=False)
    net = TiledDeltaNet(spec, 8, decode_tokens=16, capability=capability)
    assert reference.error(net, tokens, dtype) < reference.tolerance(net, dtype)


def listed(segments):
    buffer = np.zeros(tiled_work.size(200, 4), np.int32)
    tiled_work.fill(work := tiled_work.unpack(buffer, 200, 4), np.array(segments, np.int32))
    return work, [work.segments[low:high] for low, high in itertools.pairwise(work.edges)]


@pytest.mark.parametrize("seed", range(5))
def test_no_queue_writes_a_slot_that_another_uses(seed):
    """The interpreter runs the programs in turn, so it would not show a race between queues."""
    slots = np.random.default_rng(seed).integers([-1, 0], 60, (30, 2))
    segments = [(2 * n, 2, *pair) for n, pair in enumerate(slots)]
    queues = listed(segments)[1]
    assert sorted(map(tuple, np.concatenate(queues))) == segments
    assert all(len(queue) and (np.diff(queue[:, 0]) > 0).all() for queue in queues)
    for one, other in itertools.permutations(queues, 2):
        assert not np.isin(one[:, 3], other[:, 2:]).any()


def test_sequences_that_only_read_one_saved_state_run_side_by_side():
    work, queues = listed([(64 + 5 * n, 5, 9, n) for n in range(tiled_work.QUEUES)])
    assert [len(queue) for queue in queues] == [1] * tiled_work.QUEUES
    assert work.used.tolist() == [0, 1, 0, 0]
