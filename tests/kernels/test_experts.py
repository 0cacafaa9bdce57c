"""Routing and the grouped product of experts, against NumPy."""

import dataclasses
import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax

from jaxllm.models.gemma4 import Gemma4Experts
from jaxllm.models.gpt_oss import ClampedExperts
from jaxllm.models.layers import RMSNorm, activation
from jaxllm.models.layers.experts import QWEN_EXPERTS, Experts, ExpertSizes
from jaxllm.models.layers.ops import Ops
from jaxllm.runner.kernels.ops import MosaicOps
from pallas_kernels.experts import padded_rows, reference, route, xla
from pallas_kernels.experts.mma import GroupedMatmul
from tests.support import greedy, needs_mosaic, random_prompts, run, slow_case, this_card

SILU, GELU, CLAMPED = reference.GATINGS


def assert_routes(send, logits, top_k, tile, count, renormalise, width=1):
    """Checks that each real token has a row of its own in a tile of each of its best experts."""
    tokens, experts = logits.shape
    x = np.arange(tokens * width, dtype="f4").reshape(tokens, width)
    routed = jax.jit(functools.partial(send, top_k=top_k, tile=tile, renormalise=renormalise))
    rows, routes = jax.tree.map(np.asarray, routed(x, logits, count=np.array([count], "i4")))
    places, owners, logits = routes.places[:count], routes.tile_experts, logits[:count]
    best = np.argsort(-np.where(np.isnan(logits), np.inf, logits), axis=1, kind="stable")[:, :top_k]
    np.testing.assert_array_equal(routes.choices[:count], best)
    np.testing.assert_array_equal(owners[places // tile], best)
    assert (rows[places] == x[:count, None]).all()
    assert (routes.places[count:] == len(rows)).all()
    with np.errstate(invalid="ignore"):
        shares = np.take_along_axis(softmax(logits, axis=1), best, axis=1)
    shares /= shares.sum(axis=1, keepdims=True) if renormalise else 1
    np.testing.assert_allclose(routes.weights[:count], shares, rtol=1e-5)
    used = int(np.ceil(np.bincount(best.reshape(-1)) / tile).sum())
    assert (owners[:used] < experts).all() and (owners[used:] == experts).all()


@settings(max_examples=10)
@given(
    tokens=st.integers(1, 40),
    experts=st.integers(1, 9),
    tile=st.sampled_from([1, 4, 16]),
    renormalise=st.booleans(),
    data=st.data(),
)
def test_each_token_gets_a_row_in_a_tile_of_each_of_its_best_experts(
    tokens, experts, tile, renormalise, data
):
    top_k, count = data.draw(st.integers(1, experts)), data.draw(st.integers(0, tokens))
    logits = np.random.default_rng(tokens).integers(-2, 3, (tokens, experts)).astype("f4")  # Ties.
    assert_routes(route, logits, top_k, tile, count, renormalise)


def test_a_token_whose_logits_are_nan_spoils_only_itself():
    logits = np.array([[np.nan] * 3, [0, 2, 1], [np.nan, 1, np.nan]], np.float32)
    _, routes = route(jnp.zeros((3, 1)), jnp.asarray(logits), 2, 1, renormalise=True)
    assert sorted(routes.places.reshape(-1).tolist()) == list(range(6))
    assert np.isnan(routes.weights).all(axis=1).tolist() == [True, False, True]


@needs_mosaic
@pytest.mark.parametrize(
    ("tokens", "count", "experts", "top_k", "tile", "renormalise", "width"),
    [
        pytest.param(12, 10, 32, 3, 2, True, 192, id="three_blocks"),
        slow_case(32, 19, 8, 8, 16, False, 64),
        slow_case(16, 16, 40, 1, 1, False, 1088),
        slow_case(16, 9, 512, 10, 16, True, 128),
        slow_case(4, 0, 32, 2, 16, True, 128),
    ],
)
def test_the_routing_kernel_with_ties_and_logits_that_are_not_finite(
    tokens, count, experts, top_k, tile, renormalise, width, races
):
    logits = np.random.default_rng(0).integers(-3, 2, (tokens, experts)).astype("f4")
    logits[0], logits[1, 2::3], logits[2, 1:], logits[count:] = -1, np.nan, -np.inf, np.nan
    logits[0, :6], logits[3, 5] = [-0.0, 0.0] * 3, np.inf
    send = GroupedMatmul(interpret=True).route
    assert_routes(send, logits, top_k, tile, count, renormalise, width)
    assert races == [False]


@needs_mosaic
@pytest.mark.parametrize(
    ("tokens", "dtype", "experts", "hidden"),
    [(8, "bfloat16", 16, 512), slow_case(4, "float16", 8, 768)],
)
def test_the_kernel_for_the_norm_and_the_router(tokens, dtype, experts, hidden, races):
    error = reference.score_error(GroupedMatmul(interpret=True), tokens, dtype, experts, hidden)
    assert error < reference.TOLERANCE
    assert races == [False]


@given(choices=st.integers(1, 10**5), experts=st.integers(1, 512))
def test_xlas_work_follows_the_chosen_experts(choices, experts):
    assert choices <= padded_rows(choices, experts, xla.tile(choices, experts)) <= 3 * choices


@dataclasses.dataclass
class InXla:
    tile, route = staticmethod(xla.tile), staticmethod(route)

    def multiply(self, x, weights, routes, dtype):
        return xla.multiply(lambda x, weight: x @ weight.T, x, weights, routes, 1000)


@pytest.mark.parametrize(("tokens", "copied"), [(2, 2**28), (37, 2**28), (37, 4000), (37, 1)])
def test_the_xla_form_at_once_and_in_turns(monkeypatch, tokens, copied):
    monkeypatch.setattr(xla, "COPIED_BYTES", copied)
    with jax.default_matmul_precision("highest"):
        assert reference.error(InXla(), tokens, "float32", 7, 3, 19, 13) < 1e-5


@needs_mosaic
@pytest.mark.parametrize(
    ("tokens", "dtype", "inputs", "outputs", "gating"),
    [
        pytest.param(20, "bfloat16", 320, 128, None, id="short_tiles"),
        pytest.param(5, "bfloat16", 128, 128, CLAMPED, id="interleaved"),
        slow_case(70, "float16", 256, 128, None),
        slow_case(40, "bfloat16", 64, 192, None),
        slow_case(20, "float16", 320, 128, SILU),
        slow_case(40, "bfloat16", 128, 256, GELU),
        slow_case(40, "float16", 64, 256, CLAMPED),
    ],
)
def test_the_mosaic_kernel_has_no_races(tokens, dtype, inputs, outputs, gating, races):
    product = GroupedMatmul(interpret=True)
    error = reference.error(product, tokens, dtype, inputs=inputs, outputs=outputs, gating=gating)
    assert error < reference.TOLERANCE
    assert races and not any(races)


def this_cards_kernels():
    return GroupedMatmul(this_card().capability, cores=this_card().cores)


@pytest.mark.gpu
@needs_mosaic
def test_a_plain_matrix_is_gated_on_this_card():
    errors = reference.gated_errors(this_cards_kernels(), this_card().fast_dtype(None))
    assert all(error < reference.TOLERANCE for _, error in errors)


@pytest.mark.gpu
@needs_mosaic
@pytest.mark.parametrize("gating", [None, *reference.GATINGS])
@pytest.mark.parametrize("tokens", [2, 64, 3000])
def test_the_mosaic_kernel_on_this_card(tokens, gating):
    dtype = this_card().fast_dtype(None)
    error = reference.error(this_cards_kernels(), tokens, dtype, 32, 8, 1024, 512, gating)
    assert error < reference.TOLERANCE


@pytest.mark.gpu
@needs_mosaic
def test_the_routers_kernel_on_this_card():
    error = reference.score_error(this_cards_kernels(), 64, this_card().fast_dtype(None), 128, 2048)
    assert error < reference.TOLERANCE


def experts_of(family):
    """Returns a family's experts with a norm, and a function that applies both to a residual."""
    config = types.SimpleNamespace(
        hidden_size=256, intermediate_size=64, moe_intermediate_size=64, num_experts=32,
        num_local_experts=32, num_experts_per_tok=2, top_k_experts=2, swiglu_limit=1.0,
        hidden_activation="gelu_pytorch_tanh", rms_norm_eps=1e-6,
    )  # fmt: skip
    norm = RMSNorm("norm", 256, 0.1, offset=1.0)
    if family == "gemma4":
        return (Gemma4Experts(config, "float16"), norm), lambda e, norm, x: e.beside(x, norm(x))
    if family == "gpt_oss":
        return (ClampedExperts(config, "float16"), norm), Experts.after
    sizes, activate = ExpertSizes(32, 2, 256, 64), activation("hidden_act", family)
    experts = Experts(QWEN_EXPERTS, sizes, activate, "float16", renormalise=False)
    return (experts, norm), Experts.after


@pytest.mark.slow
@needs_mosaic
@pytest.mark.parametrize(("family", "launches"), [("relu", 4), ("gpt_oss", 4), ("gemma4", 3)])
def test_a_familys_experts_give_on_the_kernels_what_they_give_on_xla(family, launches, races):
    rng, (empty, apply) = np.random.default_rng(0), experts_of(family)

    def filled(leaf):
        is_matrix = leaf.dtype == "float16"
        return rng.normal(0, leaf.shape[1] ** -0.5 if is_matrix else 1, leaf.shape).astype(
            leaf.dtype
        )

    @functools.partial(jax.jit, static_argnums=0)
    def applied(kernel, modules, x):
        return (MosaicOps(kernel=kernel) if kernel else Ops()).run(apply, *modules, x)

    arguments = jax.tree.map(filled, empty), rng.normal(size=(4, 256)).astype("f4")
    found = np.asarray(applied(GroupedMatmul(interpret=True), *arguments))
    expected = np.asarray(applied(None, *arguments))
    assert np.linalg.norm(found - expected) < 2e-3 * np.linalg.norm(expected)
    assert races == [False] * launches


@pytest.mark.slow
@needs_mosaic
def test_an_engine_on_the_mosaic_kernel_gives_what_it_gives_on_xla(dummy):
    experts = {"architectures": ["MixtralForCausalLM"], "num_local_experts": 8, "hidden_size": 256}
    options = {"dtype": "float16", "max_num_seqs": 1, "max_num_batched_tokens": 16}
    scores = []
    for backend in "interpret", "xla":
        llm = dummy(hf_overrides=experts, attention_backend=backend, **options)
        ops = llm._core.model_runner._structure.ops
        assert isinstance(ops, MosaicOps) == (backend == "interpret")
        [output] = run(llm, random_prompts([12]), greedy(1, logprob_token_ids=list(range(50))))
        scores.append([output.outputs[0].logprobs[0][token].logprob for token in range(50)])
    np.testing.assert_allclose(*scores, atol=5e-3)
