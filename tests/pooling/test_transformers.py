"""Pooling against transformers, on small random checkpoints."""

import numpy as np
import pytest
from scipy.special import expit, softmax

from jaxllm import PoolingParams, PoolingRequestOutput, RequestOutput
from jaxllm.config import PoolerConfig
from jaxllm.sampling_params import BeamSearchParams
from tests.support import (
    NATIVE,
    assert_greedy,
    assert_idle,
    drain,
    greedy,
    random_checkpoint,
    random_prompts,
    run,
    tiny_llm,
)

PROMPTS = random_prompts([1, 128, 17, 50, 2, 90, 33]) + random_prompts([5, 9], shared=40)


def forward(model, ids, **inputs):
    import torch

    with torch.no_grad():
        return model(torch.tensor([ids]), **{k: torch.tensor([v]) for k, v in inputs.items()})[0][
            0
        ].numpy()


def encoded(llm, task, prompts=PROMPTS, **options):
    outputs = llm.encode(prompts, PoolingParams(**options), pooling_task=task, use_tqdm=False)
    return [output.outputs.data for output in outputs]


def assert_close(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def test_a_decoder_generates_and_embeds_in_one_batch(paired):
    (llm, model), engine = paired, paired[0].llm_engine
    for number, prompt in enumerate(PROMPTS):
        engine.add_request(f"g{number}", prompt[:80], greedy(30), priority=1)
        engine.step()
        engine.add_request(f"p{number}", prompt, PoolingParams(), priority=number % 3)
    outputs = sorted((o for o in drain(engine) if o.finished), key=lambda o: o.request_id)
    assert_greedy(model, [o for o in outputs if isinstance(o, RequestOutput)], 30, slack=1e-4)
    for output in (o for o in outputs if isinstance(o, PoolingRequestOutput)):
        assert_close(
            [output.outputs.data], [unit(forward(model.model, output.prompt_token_ids)[-1])]
        )
    outputs = llm.embed(PROMPTS, use_tqdm=False)
    expected = [unit(forward(model.model, prompt)[-1]) for prompt in PROMPTS]
    assert_close([np.array(output.outputs.embedding) for output in outputs], expected)
    assert max(output.num_cached_tokens for output in outputs) >= 32


def test_a_mean_survives_chunks_preemption_and_the_cache(checkpoint):
    folder, model = checkpoint("qwen2")
    llm = tiny_llm(folder, pooler_config={"pooling_type": "MEAN"}, num_gpu_blocks_override=9)
    states, engine = [forward(model.model, prompt) for prompt in PROMPTS], llm.llm_engine
    assert_close(encoded(llm, "embed", use_activation=False), [x.mean(axis=0) for x in states])
    assert_close(encoded(llm, "token_embed"), map(unit, states))
    engine.add_request("slow", PROMPTS[1], PoolingParams(), priority=1)
    assert not [output for _ in range(4) for output in engine.step()]
    run(llm, PROMPTS[5], greedy(2))
    assert llm._core.scheduler.preemptions
    assert_close([drain(engine)[0].outputs.data], [unit(states[1].mean(axis=0))])
    assert_idle(llm)


@pytest.mark.parametrize(
    "backend",
    [
        NATIVE,
        "xla",
        pytest.param("interpret", marks=pytest.mark.slow),
        pytest.param("auto", marks=pytest.mark.gpu),
    ],
)
def test_bert(tmp_path, backend):
    model = random_checkpoint("bert", tmp_path, "")
    llm = tiny_llm(tmp_path, attention_backend=backend)
    states = [forward(model, prompt) for prompt in PROMPTS]
    assert_close(encoded(llm, "token_embed", use_activation=False), states)
    assert_close(encoded(llm, "embed"), [unit(x[0]) for x in states])
    typed = {"prompt_token_ids": [4, 5, 6], "token_type_ids": [0, 1, 1]}
    expected = forward(model, [4, 5, 6], token_type_ids=[0, 1, 1])
    assert_close(encoded(llm, "token_embed", typed), [unit(expected)])
    assert_idle(llm)


@pytest.mark.parametrize(
    ("name", "fields", "activate"),
    [
        ("bert", {"num_labels": 3}, softmax),
        ("qwen2", {"num_labels": 1}, expit),
        ("gpt2", {"num_labels": 3, "problem_type": "multi_label_classification"}, expit),
    ],
)
def test_sequence_classifiers(tmp_path, name, fields, activate):
    model = random_checkpoint(name, tmp_path, "ForSequenceClassification", **fields)
    llm, logits = tiny_llm(tmp_path), [forward(model, prompt) for prompt in PROMPTS]
    outputs = llm.classify(PROMPTS, use_tqdm=False)
    assert_close([np.array(o.outputs.probs) for o in outputs], map(activate, logits))
    assert outputs[0].outputs.num_classes == fields["num_labels"]
    assert_close(encoded(llm, "classify", use_activation=False), logits)
    with pytest.raises(ValueError, match=r"task must be one of \['classify'"):
        llm.embed(PROMPTS)


@pytest.mark.parametrize("name", ["bert", "qwen2", "gpt2"])
def test_token_classifiers_and_steps(tmp_path, name):
    model = random_checkpoint(name, tmp_path, "ForTokenClassification", num_labels=4)
    llm, prompt = tiny_llm(tmp_path, pooler_config=PoolerConfig(pooling_type="STEP")), [9, 3, 5] * 8
    logits = forward(model, prompt)
    assert_close(encoded(llm, "token_classify", prompt), [softmax(logits, axis=1)])
    steps = encoded(llm, "token_classify", prompt, step_tag_id=5, returned_token_ids=[3, 0])
    assert_close(steps, [softmax(logits[2::3, [3, 0]], axis=1)])


def test_a_pooling_type_for_tokens_is_not_ignored(dummy):
    with pytest.raises(ValueError, match=r"pooling_type must .*token_embed"):
        dummy(runner="pooling", pooler_config={"pooling_type": "ALL"}).embed([1])


def test_matryoshka_dimensions(checkpoint):
    folder, model = checkpoint("qwen2")
    llm = tiny_llm(folder, runner="pooling", hf_overrides={"matryoshka_dimensions": [8, 32]})
    expected = unit(forward(model.model, PROMPTS[2])[-1, :8])
    assert_close(encoded(llm, "embed", PROMPTS[2], dimensions=8), [expected])
    with pytest.raises(ValueError, match=r"dimensions must be one of \[8, 32\]"):
        encoded(llm, "embed", dimensions=9)
    assert_greedy(model, run(llm, [1], greedy(2)), 2)


@pytest.mark.parametrize("name", ["bert", "llama3"])
def test_a_model_without_a_head_names_its_runner_type(tmp_path, name):
    random_checkpoint(name, tmp_path, "")
    llm = tiny_llm(tmp_path)
    assert (llm.model_config.runner_type, llm.supported_tasks) == (
        "pooling",
        ("embed", "token_embed"),
    )
    for call in (
        lambda: llm.generate([1], on_error="skip"),
        lambda: llm.chat([{"role": "user", "content": "Hi"}]),
        lambda: llm.stream([[1]]),
        lambda: llm.beam_search([[1]], BeamSearchParams(2, 2)),
        lambda: llm.loglikelihood([([1], [2])]),
        lambda: llm.llm_engine.add_request("a", [1], greedy(1)),
    ):
        with pytest.raises(RuntimeError, match="runner_type='pooling'"):
            call()
    with pytest.raises(ValueError, match="runner must"):
        tiny_llm(tmp_path, runner="generate")


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda llm: llm.encode([1]), "pooling_task must"),
        (lambda llm: llm.classify([1]), "task must be one of"),
        (lambda llm: llm.embed([1] * 129), "129 tokens"),
        (lambda llm: llm.embed([1], PoolingParams(dimensions=8)), "Matryoshka"),
        (lambda llm: llm.embed([1], PoolingParams(step_tag_id=8)), "STEP"),
        (lambda llm: llm.embed([1], PoolingParams(task="classify")), "task must be unset"),
        (lambda llm: llm.embed([1], greedy(1)), "PoolingParams"),
        (lambda llm: llm.embed([[1]], [PoolingParams()] * 2), "pooling_params has 2 entries"),
        (lambda llm: llm.embed({"prompt_token_ids": [1], "token_type_ids": [1]}), "no token types"),
        (lambda llm: llm.generate([1], PoolingParams()), "takes SamplingParams"),
        (lambda llm: llm.score([[1], [2]], [[1], [2], [3]]), "2 queries for 3"),
        (lambda llm: PoolerConfig(pooling_type="MAX"), "pooling_type must"),
    ],
)
def test_bad_input(paired, call, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        call(paired[0])
