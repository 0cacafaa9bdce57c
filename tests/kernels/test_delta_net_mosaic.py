"""The delta net on cards: its Mosaic kernel under the interpreter, and its builds."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.cross_compile import TARGETS, compile_for
from pallas_kernels.delta_net import DeltaNetInputs, DeltaNetSpec, reference
from pallas_kernels.delta_net.mosaic import MosaicDeltaNet
from pallas_kernels.delta_net.tiled import TiledDeltaNet
from pallas_kernels.delta_net.xla import XlaDeltaNet
from tests.support import needs_cuda_plugin, needs_mosaic, slow_case, this_card


def spec_of(key_heads, value_heads, conv_width=4):
    return DeltaNetSpec(key_heads, value_heads, 128, 128, conv_width)


def mamba(groups, heads, head_dim, conv_width=4):
    return DeltaNetSpec(groups, heads, 128, head_dim, conv_width, corrects=False)


@needs_mosaic
@pytest.mark.parametrize("spec", [spec_of(2, 4), slow_case(mamba(1, 2, 64))])
def test_singles_write_their_targets_and_no_other_slot(spec, races):
    rng = np.random.default_rng(0)
    net = MosaicDeltaNet(spec, 3, only_singles=True, interpret=True)
    taps = reference.random_taps(rng, spec)
    state = jax.tree.map(lambda t: np.full(t.shape, np.nan, t.dtype), net.state_type(5))
    run, tokens_in = jax.jit(net.run), {-1: []}
    # Each pair is a source and a target. The unused entries of a step name slot 0 as both.
    for step in [(-1, 0)], [(0, 3), (0, 1)], [(3, 3), (0, 4)], [(3, 3)]:
        inputs = reference.random_inputs(rng, spec, 3, "bfloat16")
        segments = np.array([(n, 1, *slots) for n, slots in enumerate(step)], np.int32)
        outputs, after = jax.device_get(run(state, taps, inputs, net.list_work(segments, 3)))
        for n, (source, target) in enumerate(step):
            tokens_in[target] = [*tokens_in[source], [each[n] for each in inputs]]
            expected = reference.whole_sequence(spec, taps, zip(*tokens_in[target], strict=True))
            np.testing.assert_allclose(
                outputs[n], expected[-1], atol=1e-6 if spec.corrects else 1e-4
            )
        others = np.setdiff1d(range(5), segments[:, -1])
        for old, new in zip(state, after, strict=True):
            np.testing.assert_array_equal(new[others], old[others])
        state = after
    assert races and not any(races)


@pytest.mark.slow
@needs_mosaic
@pytest.mark.parametrize(
    ("spec", "tokens", "dtype"),
    [
        (spec_of(2, 2), 4, "float32"),
        (spec_of(2, 6), 8, "bfloat16"),
        (spec_of(2, 8), 70, "float16"),
        (spec_of(1, 2, conv_width=2), 8, "bfloat16"),
        (mamba(2, 8, 16, conv_width=3), 4, "float32"),
    ],
)
def test_steps_of_segments(spec, tokens, dtype, races):
    net = MosaicDeltaNet(spec, 5, decode_tokens=8, interpret=True)
    assert reference.error(net, tokens, dtype) < reference.TOLERANCE
    assert races and not any(races)


@pytest.mark.gpu
@needs_mosaic
@pytest.mark.parametrize(("value_heads", "tokens"), [(16, 2), (48, 32), (32, 200)])
def test_the_kernel_on_this_card(value_heads, tokens):
    net = MosaicDeltaNet(
        spec_of(16, value_heads), 32, decode_tokens=32, capability=this_card().capability
    )
    assert reference.error(net, tokens, this_card().fast_dtype(None)) < reference.TOLERANCE


def test_it_supports_heads_of_128_where_jax_is_new_enough():
    spec = spec_of(16, 32)
    assert MosaicDeltaNet.supports(spec) == (jax.__version_info__ >= (0, 11, 2))
    for side in "key_dim", "value_dim":
        assert not MosaicDeltaNet.supports(dataclasses.replace(spec, **{side: 64}))


@needs_mosaic
def test_it_supports_the_published_shapes_of_mamba():
    for sizes in (8, 64, 64), (8, 96, 80), (8, 128, 80), (1, 48, 32), (1, 128, 64):
        assert MosaicDeltaNet.supports(mamba(*sizes))
    for spec in (
        mamba(1, 12, 80),
        mamba(1, 16, 24),
        dataclasses.replace(mamba(8, 64, 64), key_dim=256),
    ):
        assert not MosaicDeltaNet.supports(spec)


def build_in_place(target, net, tokens, dtype):
    """Compiles a step, and checks that it updates the states where they lie."""
    spec, state, of = net.spec, net.state_type(640), jax.ShapeDtypeStruct
    gate, taps = of((tokens, spec.value_heads), "f4"), of(spec.taps_shape, "f4")
    inputs = DeltaNetInputs(of((tokens, spec.channels), jnp.dtype(dtype)), gate, gate)
    work = of((net.work_size(tokens),), "int32")
    build = compile_for(target, net.run, state, taps, inputs, work, donate_argnums=[0])
    assert not build.copies_of(state.conv) and not build.copies_of(state.matrices)
    assert build.compiled.memory_analysis().alias_size_in_bytes == 640 * spec.state_bytes
    assert build.temporary_bytes <= net.temporary_bytes(tokens) + 2 * 4 * inputs.qkv.size
    assert build.is_capturable == (net.only_singles or isinstance(net, TiledDeltaNet))
    return build


@needs_mosaic
@needs_cuda_plugin
@pytest.mark.parametrize(
    ("target", "spec", "tokens", "dtype"),
    [
        slow_case("h100", spec_of(16, 64), 512, "bfloat16"),
        slow_case("a100", spec_of(16, 48), 256, "float32"),
        slow_case("l4", spec_of(2, 2), 1, "float16"),
    ],
)
def test_a_decode_step_is_one_kernel_without_spills(target, spec, tokens, dtype):
    net = MosaicDeltaNet(spec, 512, only_singles=True, capability=TARGETS[target].sm)
    build = build_in_place(target, net, tokens, dtype)
    [kernel] = [name for name in build.ptx if "delta_net" in name]
    assert not build.usage(kernel).spill_bytes
    assert build.launches <= 2  # XLA takes one to join the inputs.
    assert build.temporary_bytes < spec.state_bytes + 4 * tokens * (spec.channels + 128)


@pytest.mark.slow
@needs_mosaic
@needs_cuda_plugin
@pytest.mark.parametrize(("target", "spec"), [("h100", mamba(8, 96, 80)), ("t4", mamba(1, 64, 64))])
def test_a_decode_step_of_mamba_is_one_kernel_without_spills(target, spec):
    net = MosaicDeltaNet(spec, 64, only_singles=True, capability=TARGETS[target].sm)
    build = build_in_place(target, net, 64, "float16")
    [kernel] = [name for name in build.ptx if "delta_net" in name]
    assert not build.usage(kernel).spill_bytes


@pytest.mark.slow
@needs_mosaic
@needs_cuda_plugin
def test_a_mixed_step_hands_the_states_from_xla_to_the_kernel():
    build_in_place("h100", MosaicDeltaNet(spec_of(16, 32), 512), 2048, "float32")


@pytest.mark.slow
@needs_mosaic
@needs_cuda_plugin
@pytest.mark.parametrize(
    ("target", "spec", "tokens", "dtype"),
    [
        ("h100", spec_of(16, 48), 2048, "bfloat16"),
        ("l4", spec_of(16, 16), 16, "float16"),
        ("a100", mamba(8, 96, 80), 2048, "bfloat16"),
        ("t4", mamba(8, 64, 64), 512, "float16"),
    ],
)
def test_the_kernels_for_prompts_do_not_spill(target, spec, tokens, dtype):
    net = TiledDeltaNet(spec, 64, capability=TARGETS[target].sm)
    build = build_in_place(target, net, tokens, dtype)
    assert build.temporary_bytes <= net.temporary_bytes(tokens)
    assert [build.usage(name).spill_bytes for name in build.ptx if "delta_net" in name] == [0] * 3


@pytest.mark.slow
@needs_cuda_plugin
@pytest.mark.parametrize(
    ("target", "tokens", "only_singles"), [("t4", 64, True), ("a100", 512, False)]
)
def test_xla_copies_no_state_array(target, tokens, only_singles):
    net = XlaDeltaNet(spec_of(16, 32), 64, only_singles=only_singles)
    build_in_place(target, net, tokens, "float16")
