"""The family in docs/models.md, registered from outside the package."""

import re
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from scipy.stats import zscore

from jaxllm import ModelRegistry
from jaxllm.models import registry
from jaxllm.models.layers import LayerNorm
from tests.models.support import assert_adds_olmo2


def test_the_manuals_family_matches_transformers(tmp_path):
    page = Path(__file__).parents[2].joinpath("docs/models.md").read_text()
    assert_adds_olmo2(re.search(r"```python\n(.*?)```", page, re.S)[1], tmp_path)


@pytest.mark.parametrize("family", ["my.module:Class", int, registry.Model])
def test_what_is_no_family_is_refused(family):
    with pytest.raises(ValueError, match="model_cls must"):
        ModelRegistry.register_model("MyForCausalLM", family)


def test_a_layer_may_give_its_heads_norms_of_another_kind(dummy):
    layer, rng = dummy().model.layers[0], np.random.default_rng(0)
    size, count = layer.dims.head_dim, layer.dims.heads + 2 * layer.dims.kv_heads
    norm = LayerNorm("norm", size, 1e-6)
    norm.weight.set_value(np.ones(size, "f4"))
    norm.bias.set_value(np.zeros(size, "f4"))
    layer.q_norm = layer.k_norm = nnx.data(norm)
    heads, unturned = rng.normal(3, 1, (1, count, size)), np.array([1.0, 0.0])[:, None, None]
    q, _, _ = layer.prepare_qkv(jnp.array(heads), jnp.tile(unturned, (1, 1, size // 2)))
    np.testing.assert_allclose(q, zscore(heads[:, : layer.dims.heads], axis=2), atol=1e-4)
