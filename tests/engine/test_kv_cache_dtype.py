"""Engines with an 8-bit KV cache, against transformers with its keys and values rounded alike."""

import contextlib
import sys

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from benchmarks.shapes import write_config
from jaxllm import EngineArgs
from jaxllm.engine.startup.build import plan_memory
from jaxllm.runner.step.context import PagedContext
from jaxllm.sampling_params import BeamSearchParams
from pallas_kernels.attention import AttentionSpec, Queries
from pallas_kernels.attention.xla import XlaAttention
from tests.quantisation.support import read_tensors, scores, write_folder
from tests.support import (
    NATIVE,
    assert_idle,
    greedy,
    random_checkpoint,
    random_prompts,
    reference_logprobs,
    run,
    slow_case,
    tiny_llm,
    token_ids,
)

TYPES = {"fp8": ml_dtypes.float8_e4m3fn, "fp8_e5m2": ml_dtypes.float8_e5m2}


@contextlib.contextmanager
def rounding(model, setting, scales=(1, 1)):
    """Has a model of transformers attend to keys and values that were stored in 8 bits."""
    import torch

    module, largest = sys.modules[type(model).__module__], ml_dtypes.finfo(TYPES[setting]).max
    attend = module.eager_attention_forward

    def stored(x, scale):
        within = (x.numpy() / np.float32(scale)).clip(-float(largest), float(largest))
        return torch.from_numpy(within.astype(TYPES[setting]).astype(np.float32)) * scale

    def rounded(layer, q, k, v, *args, **options):
        return attend(layer, q, stored(k, scales[0]), stored(v, scales[1]), *args, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "eager_attention_forward", rounded)
        yield


def assert_rounded_alike(found, expected, other):
    """A last bit can tip a key to the next 8-bit number, so this compares average errors."""
    assert np.abs(found - expected).mean() < 0.1 * np.abs(other - expected).mean()


def generated(llm):
    """Returns the tokens of requests that share a prefix, and the logprobs [18, vocabulary]."""
    outputs = run(llm, random_prompts([3, 30, 11], shared=33), greedy(6, logprobs=-1))
    assert_idle(llm)
    steps = [step for output in outputs for step in output.outputs[0].logprobs]
    texts = [output.prompt_token_ids + output.outputs[0].token_ids for output in outputs]
    return texts, np.array([[step[n].logprob for n in range(len(step))] for step in steps])


def logprobs_of(model, texts):
    return np.concatenate([reference_logprobs(model, ids)[-7:-1] for ids in texts])


def with_scales(source, target, scales, spelling="{}_scale"):
    """Copies a checkpoint, and gives these scales to every layer that has keys of its own."""
    tensors = read_tensors(source)
    for name in [name for name in tensors if name.endswith("k_proj.weight")]:
        for part, scale in zip("kv", scales, strict=False):
            tensors[name.removesuffix("k_proj.weight") + spelling.format(part)] = np.float32(scale)
    return write_folder(source, target, tensors)


def assert_scaled(folder, model, scales, **options):
    """Compares an engine with transformers, for a checkpoint that has these scales."""
    with tiny_llm(folder, kv_cache_dtype="fp8", max_logprobs=-1, **options) as llm:
        texts, found = generated(llm)
    with rounding(model, "fp8", scales):
        expected = logprobs_of(model, texts)
    with rounding(model, "fp8"):
        assert_rounded_alike(found, expected, logprobs_of(model, texts))


@pytest.mark.parametrize(
    ("family", "setting", "options"),
    [
        slow_case("gemma4_unified", "fp8", {}),  # Its groups share arrays, and divide their pages.
        slow_case("gpt_oss", "fp8_e5m2", {}),  # It has sinks.
        slow_case("gemma2", "fp8", {}),  # It has a soft cap.
        slow_case("qwen3_5", "fp8", {}),  # It has recurrent layers.
        slow_case("qwen2", "fp8_e5m2", {"attention_backend": "xla", "batch_invariant": True}),
        slow_case("qwen2", "fp8", {"attention_backend": "interpret"}),
    ],
)
def test_logprobs_match_transformers(checkpoint, family, setting, options):
    folder, model = checkpoint(family)
    texts, found = generated(tiny_llm(folder, kv_cache_dtype=setting, max_logprobs=-1, **options))
    with rounding(model, setting):
        expected = logprobs_of(model, texts)
    assert_rounded_alike(found, expected, logprobs_of(model, texts))


@pytest.mark.parametrize(
    ("family", "backend", "scales", "spelling"),
    [
        ("gemma4", "auto", (0.013, 0.7), "{}_scale"),  # Two layers read other layers' pages.
        # These scales push many numbers past 448.
        slow_case("qwen2", "xla", (0.003, 0.005), "{0}_proj.{0}_scale"),
        slow_case("qwen2", "auto", (0.013, 0.013), "kv_scale"),
    ],
)
def test_scales_divide_what_is_stored(checkpoint, tmp_path, family, backend, scales, spelling):
    source, model = checkpoint(family)
    folder = with_scales(source, tmp_path, scales, spelling)
    assert_scaled(folder, model, scales, attention_backend=backend)


@pytest.mark.parametrize("scales", [(0, 1), (1, np.nan), ([1, 2], [1, 2]), (1,)])
def test_bad_scales_are_named_and_matter_only_to_an_8_bit_cache(
    checkpoint, tmp_path, scales, caplog
):
    folder = with_scales(checkpoint("qwen2")[0], tmp_path, scales)
    with pytest.raises(ValueError, match=r"Tensor model.layers.0.self_attn.[kv]_scale"):
        tiny_llm(folder, kv_cache_dtype="fp8")
    tiny_llm(folder, attention_backend="xla").close()
    assert "no use for" not in caplog.text


@pytest.mark.parametrize("quantization", [None, slow_case("int4")])
def test_a_save_and_sleep_keep_the_scales(checkpoint, tmp_path, quantization):
    source, model = checkpoint("qwen2")
    folder = with_scales(source, tmp_path / "source", (0.003, 0.005))
    llm = tiny_llm(folder, kv_cache_dtype="fp8", quantization=quantization)
    tiny_llm(folder, quantization=quantization).save(tmp_path / "saved")
    expected = scores(llm)
    assert expected == scores(tiny_llm(tmp_path / "saved", kv_cache_dtype="fp8"))
    for weights in model.state_dict(), tiny_llm(source).model:
        llm.sleep(2)
        llm.update_weights(weights)
        llm.wake_up()
        assert scores(llm) == expected


def attended(cache_dtype, scales, q, k, v):
    """Returns the attention of a sequence of two tokens in float16. Each argument is [2]."""
    backend = XlaAttention(AttentionSpec(1, 1, 1, 2, 1, "float16", 1.0, cache_dtype=cache_dtype))
    work = backend.list_work(Queries(*np.array([[0], [2], [0], [0]], np.int32)), 2)
    empty, slots, table = backend.kv_cache_type(1), jnp.arange(2), jnp.zeros((1, 1), jnp.int32)

    @jax.jit
    def attend(scales, *qkv):
        context = PagedContext(slots, None, None, slots, table, jnp.array(work), None, [])
        context.kv_cache, context.backend = jnp.zeros(empty.shape, empty.dtype), backend
        context.kv_scales = scales
        return context.attention(*qkv)

    return np.ravel(attend(np.float32(scales), *np.float32([q, k, v]).reshape(3, 2, 1, 1)))


@pytest.mark.parametrize(
    ("scales", "q", "k", "v", "expected"),
    [
        ((1e-3, 1e-3), (1, 1), (-3e38, 3e38), (-3e38, 3e38), (-0.448, -0.448 * np.tanh(-0.448))),
        ((64, 1024), (6e4, 6e4), (64, 128), (1024, 2**18), (1024, 2**18)),
        ((2, 2), (1, 1), (1, 1), (3, np.inf), (3, np.nan)),
    ],
    ids=["beyond-float32", "beyond-float16", "not-finite"],
)
def test_scaling_turns_nothing_finite_into_nan(scales, q, k, v, expected):
    np.testing.assert_allclose(attended("float8_e4m3fn", scales, q, k, v), expected, rtol=2e-3)


def test_a_16_bit_cache_ignores_scales():
    assert attended(None, (1e-6, 1e-6), (0, 0), (1, 1), (3, 5)).tolist() == [3, 4]


@pytest.mark.parametrize("backend", [NATIVE, slow_case("xla")])
def test_cached_pages_copied_pages_and_sleep_change_no_bit(dummy, backend):
    llm = dummy(kv_cache_dtype="fp8", attention_backend=backend, batch_invariant=True)
    [prompt] = random_prompts([37])

    def sample(ids, count):
        [output] = run(llm, [ids], greedy(count, logprobs=0))
        return token_ids([output]), output.outputs[0].cumulative_logprob, output.num_cached_tokens

    *first, cached = sample(prompt, 4)
    assert cached == 0 and sample(prompt, 4) == (*first, 36)
    # Beams part in the middle of a page, which is then copied.
    [beams] = llm.beam_search([prompt], BeamSearchParams(3, 4))
    llm.sleep()
    llm.wake_up()
    assert sample(prompt, 4) == (*first, 0)
    pairs = [(prompt, beam.tokens[len(prompt) :]) for beam in beams.sequences]
    totals = [each.logprob for each in llm.loglikelihood(pairs, use_tqdm=False)]
    np.testing.assert_allclose([beam.cum_logprob for beam in beams.sequences], totals, atol=1e-5)


@pytest.mark.slow
def test_an_encoder_matches_transformers(tmp_path):
    import torch

    model, [ids] = random_checkpoint("bert", tmp_path, head=""), random_prompts([40])
    llm = tiny_llm(str(tmp_path), kv_cache_dtype="fp8", max_num_batched_tokens=128)
    [output] = llm.encode([ids], pooling_task="token_embed", use_tqdm=False)

    @torch.no_grad()
    def vectors():
        return torch.nn.functional.normalize(model(torch.tensor([ids]))[0][0]).numpy()

    with rounding(model, "fp8"):
        expected = vectors()
    assert_rounded_alike(np.asarray(output.outputs.data), expected, vectors())


@pytest.mark.parametrize(
    ("card", "shape"), [("h100", "llama-3.1-8b"), slow_case("l4", "gemma-3-4b")]
)
def test_the_plan_holds_nearly_twice_the_tokens(tmp_path, card, shape):
    folder = write_config(shape, tmp_path)
    sizes = {"max_model_len": 8192, "max_num_seqs": 256, "max_num_batched_tokens": 2048}
    wide, narrow = (
        plan_memory(EngineArgs(folder, kv_cache_dtype=setting, **sizes), card).cached_tokens
        for setting in ("auto", "fp8")
    )
    assert 1.9 * wide < narrow < 2.1 * wide
