"""`batch_invariant=True`: the same bits, whatever else the engine is doing."""

import dataclasses

import numpy as np
import pytest

from benchmarks.lora import random_adapter
from jaxllm import LLM, SamplingParams
from tests import support
from tests.support import assert_greedy, greedy, random_prompts, run, slow_case, tiny_llm

pytestmark = pytest.mark.optimised  # Vectorising is what could change the bits.


def _favour_the_last(history, logits):
    return logits.at[history.tokens[history.length - 1]].add(0.5) * 1.1


KINDS = [
    {"temperature": 0, "logprobs": 1, "prompt_logprobs": 2},
    {"temperature": 0.8, "logprobs": 9},
    {"top_p": 0.8, "logprobs": 0, "n": 2, "repetition_penalty": 1.2},
    {"top_k": 20, "logprob_token_ids": [3, 4], "hidden_states": [1]},
    {"min_p": 0.01, "logprobs": 3, "logits_processors": [_favour_the_last]},
]


def bits(output):
    samples = [(sample.token_ids, sample.logprobs) for sample in output.outputs]
    return samples, output.prompt_logprobs


def assert_invariant(llm, adapters=(None,), count=15):
    rng = np.random.default_rng(0)
    prompts = random_prompts(rng.integers(1, 90, count - 6)) + random_prompts(
        [1, 2, 5, 9, 17, 20], shared=70
    )
    params = [SamplingParams(seed=n, max_tokens=12, **KINDS[n % 5]) for n in range(count)]
    chosen = [adapters[n % len(adapters)] for n in range(count)]
    alone = []
    for prompt, its_params, adapter in zip(prompts, params, chosen, strict=True):
        llm.reset_prefix_cache()
        alone += map(bits, run(llm, [prompt], its_params, lora_request=adapter))
    for _ in range(2):
        order = rng.permutation(count)
        prompts_, params_, chosen_ = (
            [items[n] for n in order] for items in (prompts, params, chosen)
        )
        outputs = run(llm, prompts_, params_, lora_request=chosen_)
        assert list(map(bits, outputs)) == [alone[n] for n in order]
    assert llm._core.scheduler.preemptions and any(o.num_cached_tokens for o in outputs)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen2-sliding", {"enable_lora": True, "max_loras": 2}),
        slow_case("gemma2", {"dtype": "bfloat16"}),
        slow_case("mixtral", {}),
        slow_case("qwen3_5", {"enable_lora": True}),
        slow_case("qwen3_next", {"attention_backend": "xla"}),
        slow_case("gemma4", {"dtype": "bfloat16"}),
        slow_case("gpt_oss", {"quantization": "int8"}),
        slow_case("gpt2", {"quantization": "int8", "logprobs_mode": "processed_logprobs"}),
        slow_case("llama3", {"dtype": "float16", "max_num_batched_tokens": 37, "max_num_seqs": 7}),
        slow_case("mistral", {"attention_backend": "interpret", "enable_lora": True}),
    ],
)
def test_company_chunks_preemption_and_the_cache_change_no_bit(checkpoint, name, settings):
    llm = tiny_llm(
        checkpoint(name)[0], batch_invariant=True, num_gpu_blocks_override=10, **settings
    )
    numbers = (1, 2, 3) if settings.get("enable_lora") else ()
    assert_invariant(llm, [None, *(random_adapter(llm, number) for number in numbers)])
    if "dtype" not in settings and "quantization" not in settings:
        assert_greedy(checkpoint(name)[1], run(llm, random_prompts([3, 100]), greedy(6)), 6, 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["auto", support.on_any_card("xla")])
def test_on_a_card(dummy, backend):
    """A simulated card's cuBLAS always adds in one order, so there this tests only the kernels."""
    sizes = {"num_gpu_blocks_override": 10, "max_model_len": 128}
    assert_invariant(dummy(batch_invariant=True, dtype="auto", attention_backend=backend, **sizes))


@pytest.mark.slow
def test_a_real_model_with_the_default_batch():
    sizes = {"num_gpu_blocks_override": 10, "max_model_len": 128}
    assert_invariant(LLM(support.SMOL, batch_invariant=True, **sizes), count=10)


def test_a_mean_does_not_depend_on_the_chunks(dummy):
    llm, prompts = (
        dummy(batch_invariant=True, pooler_config={"pooling_type": "MEAN"}),
        random_prompts([7, 50, 21]),
    )
    together = llm.embed(prompts, use_tqdm=False)
    for prompt, output in zip(prompts, together, strict=True):
        assert dataclasses.astuple(
            llm.embed([prompt], use_tqdm=False)[0].outputs
        ) == dataclasses.astuple(output.outputs)
