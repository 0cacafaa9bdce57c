"""Routing and the grouped product of experts, against NumPy."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax

from pallas_kernels.experts import padded_rows, reference, route, xla
from pallas_kernels.experts.mma import MmaExpertProduct
from tests.support import greedy, needs_mosaic, random_prompts, run, slow_case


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

    @jax.jit
    def routed(logits, count):
        routes = route(logits, top_k, tile, renormalise=renormalise, count=count)
        return routes.places, routes.sources, routes.weights, routes.tile_experts()

    places, sources, weights, owners = map(np.asarray, routed(logits, np.array([count])))
    best = np.argsort(-logits[:count], axis=1, kind="stable")[:, :top_k]
    np.testing.assert_array_equal(owners[places[:count] // tile], best)
    assert (sources[places[:count]] == np.arange(count)[:, None]).all()
    shares = np.take_along_axis(softmax(logits, axis=1)[:count], best, axis=1)
    shares /= shares.sum(axis=1, keepdims=True) if renormalise else 1
    np.testing.assert_allclose(weights[:count], shares, rtol=1e-5)
    assert (owners < experts).sum() == np.ceil(np.bincount(best.reshape(-1)) / tile).sum()


def test_a_token_whose_logits_are_nan_spoils_only_itself():
    logits = np.array([[np.nan] * 3, [0, 2, 1], [np.nan, 1, np.nan]], np.float32)
    routes = route(jnp.asarray(logits), 2, 1, renormalise=True)
    assert sorted(routes.places.reshape(-1).tolist()) == list(range(6))
    assert np.isnan(routes.weights).all(axis=1).tolist() == [True, False, True]


@given(choices=st.integers(1, 10**5), experts=st.integers(1, 512))
def test_xlas_work_follows_the_chosen_experts(choices, experts):
    assert choices <= padded_rows(choices, experts, xla.tile(choices, experts)) <= 3 * choices


@dataclasses.dataclass
class InXla:
    tile = staticmethod(xla.tile)

    def multiply(self, x, weights, routes, dtype):
        return xla.multiply(lambda x, weight: x @ weight.T, x, weights, routes)


@pytest.mark.parametrize(("tokens", "copied"), [(2, 2**28), (37, 2**28), (37, 4000), (37, 1)])
def test_the_xla_form_at_once_and_in_turns(monkeypatch, tokens, copied):
    monkeypatch.setattr(xla, "COPIED_BYTES", copied)
    with jax.default_matmul_precision("highest"):
        assert reference.error(InXla(), tokens, "float32", 7, 3, 19, 13) < 1e-5


@needs_mosaic
@pytest.mark.parametrize(
    ("tokens", "dtype", "inputs", "outputs"),
    [
        pytest.param(20, "bfloat16", 320, 128, id="short_tiles"),
        slow_case(70, "float16", 256, 128),
        slow_case(40, "bfloat16", 64, 192),
    ],
)
def test_the_mosaic_kernel_has_no_races(tokens, dtype, inputs, outputs, races):
    product = MmaExpertProduct(interpret=True)
    error = reference.error(product, tokens, dtype, inputs=inputs, outputs=outputs)
    assert error < reference.TOLERANCE
    assert races and not any(races)


@pytest.mark.gpu
@needs_mosaic
@pytest.mark.parametrize("tokens", [2, 64, 3000])
def test_the_mosaic_kernel_on_this_card(tokens):
    capability = int(jax.devices()[0].compute_capability.replace(".", ""))
    if capability < 80:
        pytest.skip("needs sm_80")
    error = reference.error(MmaExpertProduct(capability), tokens, "bfloat16", 32, 8, 1024, 512)
    assert error < reference.TOLERANCE


@pytest.mark.slow
@needs_mosaic
def test_an_engine_on_the_mosaic_kernel_gives_what_it_gives_on_xla(dummy):
    experts = {"architectures": ["MixtralForCausalLM"], "num_local_experts": 4}
    options = {"dtype": "float16", "max_num_seqs": 1, "max_num_batched_tokens": 16}
    scores = []
    for backend in "interpret", "xla":
        llm = dummy(hf_overrides=experts, attention_backend=backend, **options)
        assert bool(llm._core.model_runner._structure.expert_product) == (backend == "interpret")
        [output] = run(llm, random_prompts([12]), greedy(1, logprob_token_ids=list(range(50))))
        scores.append([output.outputs[0].logprobs[0][token].logprob for token in range(50)])
    np.testing.assert_allclose(*scores, atol=5e-3)
