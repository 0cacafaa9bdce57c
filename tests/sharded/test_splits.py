"""Dividing weights, and choosing devices."""

import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxllm.models.parallel.splits import INPUTS, OUTPUTS, Split


def test_heads_stay_whole_and_repeat_and_the_rest_is_padded():
    qkv, column = Split(OUTPUTS, (8, 4, 4), head_dim=2), np.arange(16)
    assert [qkv.part(column, shard, 4).tolist() for shard in (1, 2)] == [
        [2, 3, 8, 9, 12, 13],
        [4, 5, 10, 11, 14, 15],
    ]
    vocabulary = Split(OUTPUTS, (5,))
    parts = [vocabulary.part(np.arange(1, 6), shard, 4).tolist() for shard in range(4)]
    assert parts == [[1, 2], [3, 4], [5, 0], [0, 0]]


@given(
    st.sampled_from([OUTPUTS, INPUTS]),
    st.lists(st.integers(1, 20), min_size=1, max_size=3),
    st.integers(1, 8),
)
def test_parts_make_the_whole_again(axis, sections, shards):
    whole = np.arange(1.0, 3 * sum(sections) + 1).reshape(-1, 3)
    whole, split = whole.T if axis == INPUTS else whole, Split(axis, tuple(sections))
    parts = [split.part(whole, shard, shards) for shard in range(shards)]
    assert np.sum(parts) == whole.sum()
    assert np.array_equal(split.whole(parts), whole)


@pytest.mark.parametrize(
    ("variables", "advice"), [({}, 'pip install "jax[cuda12]'), ({"JAX_PLATFORMS": "cpu"}, None)]
)
def test_a_card_that_jax_cannot_see_gets_a_warning(tmp_path, variables, advice):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'Tesla T4, 550.54.15'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    script = (
        "import jax; cpus = jax.devices('cpu'); jax.local_devices = lambda **_: cpus\n"
        "from jaxllm.runner.devices.choice import default_device; default_device()"
    )
    env = {
        k: v for k, v in os.environ.items() if k not in ("JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES")
    }
    env |= {"PATH": f"{tmp_path}{os.pathsep}{env['PATH']}", **variables}
    shown = subprocess.run(
        [sys.executable, "-c", script], env=env, capture_output=True, text=True, check=True
    ).stderr
    assert ("Tesla T4" in shown and advice in shown) if advice else "Tesla T4" not in shown
