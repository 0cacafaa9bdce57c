"""Beam search against a plain one over transformers' logits."""

import numpy as np
import pytest

from jaxllm.runner.model_runner import ModelRunner
from jaxllm.sampling_params import BeamSearchParams
from tests.support import (
    COUNT,
    COUNT_TEXT,
    NATIVE,
    assert_idle,
    random_prompts,
    reference_logprobs,
    tiny_llm,
)


def searched(model, prompt, width, steps, eos=None, penalty=1.0):
    beams, ended = [(0.0, prompt)], []
    for _ in range(steps):
        longer = []
        for total, tokens in beams:
            row = reference_logprobs(model, tokens)[-1]
            longer += [
                (total + row[t], [*tokens, t]) for t in np.argsort(-row)[: 2 * width].tolist()
            ]
        ended += [beam for beam in longer if beam[1][-1] == eos]
        beams = sorted((beam for beam in longer if beam[1][-1] != eos), reverse=True)[:width]
    ranked = sorted(ended + beams, key=lambda b: -b[0] / (len(b[1]) - len(prompt)) ** penalty)
    return ranked[:width]


def assert_same(output, expected):
    assert [beam.tokens for beam in output.sequences] == [tokens for _, tokens in expected]
    totals = [beam.cum_logprob for beam in output.sequences]
    assert totals == pytest.approx([total for total, _ in expected], abs=1e-3)


@pytest.mark.parametrize(("width", "limit"), [(3, None), (2, 3), (12, None)])
def test_with_fewer_rows_and_pages_than_beams(paired, width, limit):
    (llm, model), prompts = paired, random_prompts([1, 45, 16], seed=width)
    outputs = llm.beam_search(prompts, BeamSearchParams(width, 8), concurrency_limit=limit)
    for prompt, output in zip(prompts, outputs, strict=True):
        assert_same(output, searched(model, prompt, width, 8))


@pytest.mark.parametrize(
    "backend", [NATIVE, "xla", "interpret", pytest.param("auto", marks=pytest.mark.gpu)]
)
def test_a_step_of_a_beam_computes_one_token(checkpoint, monkeypatch, backend):
    (folder, model), [prompt] = checkpoint("qwen2"), random_prompts([27])
    options = {"enable_prefix_caching": False, "logprobs_mode": "raw_logits"}
    llm, counts, submit = (
        tiny_llm(folder, attention_backend=backend, **options),
        [],
        ModelRunner.execute_model,
    )
    monkeypatch.setattr(
        ModelRunner, "execute_model", lambda s, p: counts.append(len(p.rows)) or submit(s, p)
    )
    [output] = llm.beam_search([prompt], BeamSearchParams(4, 10))
    assert_same(output, searched(model, prompt, 4, 10))
    assert sum(counts) == 27 + 4 * 9
    assert_idle(llm)


def test_eos_the_length_penalty_and_the_end_of_the_context(checkpoint):
    (folder, model), [prompt] = checkpoint("qwen2"), random_prompts([121])
    eos = searched(model, prompt, 3, 2)[0][1][-1]
    llm, reasons = tiny_llm(folder, override_generation_config={"eos_token_id": eos}), []
    for penalty in (0, 1, 3):
        [output] = llm.beam_search([prompt], BeamSearchParams(3, 50, length_penalty=penalty))
        assert_same(output, searched(model, prompt, 3, 7, eos, penalty))
        reasons.append(output.sequences[0].finish_reason)
    assert (reasons[0], reasons[2]) == ("stop", "length")
    [output] = llm.beam_search([prompt], BeamSearchParams(3, 4, ignore_eos=True, length_penalty=0))
    assert_same(output, searched(model, prompt, 3, 4))


def test_the_text_includes_the_prompt(llm):
    [output] = llm.beam_search([{"prompt": COUNT}], BeamSearchParams(2, 8))
    assert output.sequences[0].text == COUNT + COUNT_TEXT
    assert len(output.sequences[0].logprobs) == 8


def test_bad_input(tiny):
    with pytest.raises(ValueError, match="beam_width must"):
        BeamSearchParams(0, 4)
    with pytest.raises(ValueError, match=r"index 1: .*empty"):
        tiny.beam_search([[1], []], BeamSearchParams(2, 2))
    with pytest.raises(TypeError, match="BeamSearchParams"):
        tiny.beam_search([[1]], None)
