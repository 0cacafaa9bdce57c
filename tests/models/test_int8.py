"""int8 weights, against transformers with the same rounding done in NumPy."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxllm.models.formats import Int8, base
from jaxllm.models.layers.ops import Ops, Stored
from jaxllm.models.loader import loading
from jaxllm.runner.kernels.ops import NativeOps
from tests.support import NATIVE, greedy, random_prompts, reference_logprobs, run, tiny_llm


def rounded(matrix):
    step = np.abs(matrix).max(axis=1, keepdims=True).astype(np.float64) / 127
    return np.round(matrix / np.where(step, step, 1)) * step


def rounded_model(model):
    model = copy.deepcopy(model)
    for name, tensor in model.named_parameters():
        if tensor.ndim == 2 and "wpe" not in name:
            matrix = tensor.detach().numpy()
            matrix = matrix.T if ".c_" in name else matrix
            matrix[...] = rounded(matrix)
    return model


def scores(llm, prompt):
    [output] = run(llm, [prompt], greedy(1, prompt_logprobs=0, skip_reading_prefix_cache=True))
    return [
        p[token].logprob for p, token in zip(output.prompt_logprobs[1:], prompt[1:], strict=True)
    ]


def assert_matches(llm, model):
    [prompt] = random_prompts([40])
    exact, coarse = (
        reference_logprobs(m, prompt)[np.arange(39), prompt[1:]]
        for m in (model, rounded_model(model))
    )
    np.testing.assert_allclose(scores(llm, prompt), coarse, atol=np.abs(exact - coarse).max() / 8)


@pytest.mark.parametrize("name", ["gpt2", pytest.param("gemma3", marks=pytest.mark.slow)])
def test_it_equals_the_rounded_model(checkpoint, name, monkeypatch):
    for module in loading, base:
        monkeypatch.setattr(module, "BYTES_AHEAD", 60000)  # The embedding goes in blocks.
    folder, model = checkpoint(name)
    assert_matches(tiny_llm(folder, quantization="int8"), model)


def test_updates_sleep_and_checkpoints(checkpoint, tmp_path):
    folder, model = checkpoint("llama3")
    llm, [prompt] = tiny_llm(folder, quantization="int8", load_format="dummy"), random_prompts([20])
    llm.update_weights(model.state_dict())
    assert_matches(llm, model)
    expected, name = scores(llm, prompt), "model.layers.0.self_attn.k_proj.weight"
    llm.update_weights({name: model.state_dict()[name]})
    llm.sleep()
    llm.save(tmp_path)
    llm.wake_up()
    assert (
        scores(llm, prompt) == expected == scores(tiny_llm(tmp_path, quantization="int8"), prompt)
    )
    llm.sleep(2)
    llm.wake_up()
    llm.update_weights(tiny_llm(folder).model)
    assert scores(llm, prompt) == expected
    with pytest.raises(TypeError, match="int8"):
        jax.grad(lambda model: model(np.array([[1, 2]])).sum())(llm.model)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_widening_loses_nothing(dtype):
    matrix = np.random.default_rng(0).standard_t(3, size=(300, 200)).astype(np.float32)
    matrix[5] = 0
    int8 = Int8(jnp.dtype(dtype))
    first = int8.encode(matrix)
    second = int8.encode(int8.dequantize(first))
    assert np.array_equal(first.values, second.values) and np.array_equal(first.peaks, second.peaks)


@pytest.mark.parametrize("tokens", [1, 16])
@pytest.mark.parametrize("backend", [NATIVE, "xla"])
def test_a_product_survives_outliers_and_copies_no_weight(tokens, backend):
    rng = np.random.default_rng(0)
    matrix, x = (rng.normal(size=(n, 1024)).astype(np.float32) for n in (2048, tokens))
    x[:, 3] *= 1000
    int8, ops = Int8(jnp.dtype("float32")), NativeOps() if backend == "native" else Ops()
    weight = int8.encode(matrix)
    program = (
        jax.jit(lambda w, x: ops.matmul(x, Stored(w, int8), "float32")).lower(weight, x).compile()
    )
    coarse = x @ rounded(matrix).T
    assert np.linalg.norm(program(weight, x) - coarse) < np.linalg.norm(x @ matrix.T - coarse) / 10
    assert program.memory_analysis().temp_size_in_bytes < matrix.size / 4
