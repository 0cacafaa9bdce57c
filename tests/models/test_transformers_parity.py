"""The engine against transformers, which runs each sequence whole, with no cache."""

import numpy as np
import pytest

from jaxllm import LLM
from jaxllm.runner.model_runner import ModelRunner
from tests import support
from tests.support import (
    TIGHT,
    assert_greedy,
    assert_idle,
    greedy,
    random_prompts,
    run,
    tiny_llm,
    token_ids,
)

BACKENDS = [support.NATIVE, "xla", "interpret", pytest.param("auto", marks=pytest.mark.gpu)]
SLOWLY_INTERPRETED = [support.NATIVE, "xla", support.slow_case("interpret"), BACKENDS[-1]]


@pytest.fixture
def logits_seen(monkeypatch, no_drafts):
    """The first row of the logits that each step samples from."""
    seen, draw = [], ModelRunner._draw

    def recording(runner, logits, started):
        seen.append(np.asarray(logits[0]))
        return draw(runner, logits, started)

    monkeypatch.setattr(ModelRunner, "_draw", recording)
    return seen


def logits_error(llm, model, seen, length=100):
    [prompt] = random_prompts([length])
    [tokens] = token_ids(run(llm, [prompt], greedy(6)))
    expected = support.reference_logits(model, prompt + tokens)[length - 1 : -1]
    return np.linalg.norm(np.array(seen) - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *(pytest.param(name, "native", marks=support.needs_compiler) for name in support.TINY),
        *(
            (name, backend) if name == "llama3" else support.slow_case(name, backend)
            for backend in ("xla", "interpret")
            for name in support.TINY
            # No card's kernel takes latents in float32.
            if backend == "xla" or "kv_lora_rank" not in support.TINY[name][1]
        ),
        *(support.on_any_card(name, "auto") for name in support.TINY),
    ],
)
def test_float32_logits(checkpoint, logits_seen, name, backend):
    folder, model = checkpoint(name)
    assert logits_error(tiny_llm(folder, attention_backend=backend), model, logits_seen) < 5e-5


@pytest.mark.parametrize("backend", SLOWLY_INTERPRETED)
@pytest.mark.parametrize(("dtype", "bound"), [("bfloat16", 0.06), ("float16", 0.008)])
def test_16_bit_logits(checkpoint, logits_seen, dtype, bound, backend):
    folder, model = checkpoint("llama3")
    llm = tiny_llm(folder, dtype=dtype, attention_backend=backend)
    assert 1e-4 < logits_error(llm, model, logits_seen) < bound


@pytest.mark.parametrize("options", [{}, {"num_gpu_blocks_override": 9, "async_scheduling": False}])
def test_longrope_takes_the_factors_that_each_sequences_length_calls_for(checkpoint, options):
    folder, model = checkpoint("phi3-longrope")  # Its short context is 64.
    llm, prompts = (
        tiny_llm(folder, **options),
        support.random_prompts([1, 20, 23, 24, 25, 50], 0, 40),
    )
    for output in support.run(llm, prompts, support.greedy(8, logprobs=0)):
        ids, [sample] = output.prompt_token_ids, output.outputs
        for count, (token, position) in enumerate(
            zip(sample.token_ids, sample.logprobs, strict=True)
        ):
            expected = support.reference_logprobs(model, ids + sample.token_ids[:count])[-1, token]
            assert position[token].logprob == pytest.approx(expected, abs=2e-4)
    for ids in prompts[3:5]:
        np.testing.assert_allclose(llm.model(ids), support.reference_logits(model, ids), atol=2e-4)
    support.assert_idle(llm)


def test_float16_holds_a_residual_beyond_its_range(checkpoint, logits_seen, tmp_path):
    model = support.random_checkpoint("llama3", tmp_path)
    model.model.layers[0].mlp.down_proj.weight.data *= 4e4
    model.save_pretrained(tmp_path / "large")
    [prompt] = random_prompts([100])
    import torch

    assert model(torch.tensor([prompt]), output_hidden_states=True).hidden_states[1].max() > 65504
    assert logits_error(tiny_llm(tmp_path / "large", dtype="float16"), model, logits_seen) < 0.008


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["llama3", pytest.param("gemma3", marks=pytest.mark.slow)])
def test_greedy_when_chunked_preempted_and_cached(checkpoint, name, backend):
    folder, model = checkpoint(name)
    prompts, results = random_prompts([1, 30, 7, 16, 45, 2, 12], shared=35), []
    for overlapped in (True, False):
        options = {"attention_backend": backend, "async_scheduling": overlapped}
        llm = tiny_llm(folder, num_gpu_blocks_override=11, **options)
        outputs = run(llm, prompts, greedy(40))
        assert_greedy(model, outputs, 40)
        assert llm._core.scheduler.preemptions > 0
        assert sorted(output.num_cached_tokens for output in outputs) == [0] + [32] * 6
        assert_idle(llm)
        results.append(token_ids(outputs))
    assert results[0] == results[1]


@pytest.mark.gpu
@pytest.mark.any_card
def test_greedy_with_the_default_limits_of_a_card(checkpoint):
    folder, model = checkpoint("llama3")
    llm = LLM(folder, dtype="float32", skip_tokenizer_init=True, gpu_memory_utilization=0.1)
    prompts = random_prompts(np.random.default_rng(0).integers(1, 200, 600), shared=20)
    assert_greedy(model, run(llm, prompts, greedy(12)), 12, slack=1e-3)


@pytest.mark.optimised
@pytest.mark.parametrize("name", [support.GPT2, pytest.param(support.SMOL, marks=pytest.mark.slow)])
def test_real_checkpoints_give_the_text_of_transformers(name):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    llm = LLM(name, dtype="float32", num_gpu_blocks_override=8, **TIGHT)
    intro = "The following notes were written in the spring of 1851, aboard a small ship bound for"
    prompts = [f"{intro} {place}" for place in ("Lisbon.", "the Azores, where", "home")]
    prompts += ["def fibonacci(n):", "日本の首都は", "A"]
    outputs = run(llm, prompts, greedy(40))
    assert llm._core.scheduler.preemptions > 0
    assert sorted(output.num_cached_tokens >= 16 for output in outputs[:3]) == [False, True, True]
    tokenizer = llm.get_tokenizer()
    for prompt, output in zip(prompts, outputs, strict=True):
        inputs = tokenizer(prompt, return_tensors="pt")
        expected = model.generate(**inputs, do_sample=False, max_new_tokens=40)[0].tolist()
        assert output.prompt_token_ids + output.outputs[0].token_ids == expected
        text = tokenizer.decode(expected, skip_special_tokens=True).rstrip("\ufffd")
        assert prompt + output.outputs[0].text == text
