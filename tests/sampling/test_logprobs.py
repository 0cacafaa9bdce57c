"""Logprobs against transformers' logits."""

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

from jaxllm import LLM, SamplingParams
from jaxllm.runner.step import functions
from jaxllm.sampling_params import RequestOutputKind, StructuredOutputsParams
from tests import support
from tests.support import COUNT, drain, greedy, random_prompts, reference_logprobs, run, tiny_llm


def assert_position(position, expected, actual, top, named=()):
    order = np.argsort(-expected, kind="stable")
    wanted = list(dict.fromkeys([actual, *named, *order[:top].tolist()]))
    assert list(position)[:9] == wanted[:9] and set(position) == set(wanted)  # The rest nearly tie.
    for token, score in position.items():
        assert score.logprob == pytest.approx(expected[token], abs=2e-4)
        low, high = ((expected >= expected[token] + margin).sum() for margin in (1e-4, -1e-4))
        assert low <= score.rank <= high


def test_random_requests_chunked_preempted_and_cached(paired):
    (llm, model), rng = paired, np.random.default_rng(0)
    prompts, before = (
        random_prompts(rng.integers(1, 50, 16), shared=35),
        llm._core.scheduler.preemptions,
    )
    params = [
        SamplingParams(
            n=int(rng.integers(1, 3)),
            max_tokens=30,
            temperature=0.8,
            logit_bias={3: 2.0} if number % 3 else None,
            logprobs=[None, 0, 1, 7, -1][number % 5],
            prompt_logprobs=[3, None, 0, 9][number % 4],
            flat_logprobs=number > 12,
        )
        for number in range(16)
    ]
    for prompt, each, output in zip(prompts, params, run(llm, prompts, params), strict=True):
        for sample in output.outputs:
            expected = reference_logprobs(model, prompt + sample.token_ids)
            if each.logprobs is None:
                assert sample.logprobs is sample.cumulative_logprob is None
                continue
            rows = expected[len(prompt) - 1 : -1]
            for position, row, token in zip(sample.logprobs, rows, sample.token_ids, strict=True):
                assert_position(position, row, token, each.logprobs % 302)
            total = rows[np.arange(30), sample.token_ids].sum()
            assert sample.cumulative_logprob == pytest.approx(total, abs=1e-3)
        if each.prompt_logprobs is None:
            assert output.prompt_logprobs is None
            continue
        assert len(output.prompt_logprobs) == len(prompt) and not output.prompt_logprobs[0]
        for index in range(1, len(prompt)):
            position = output.prompt_logprobs[index]
            assert_position(position, expected[index - 1], prompt[index], each.prompt_logprobs)
    assert llm._core.scheduler.preemptions > before


def test_named_tokens_and_a_later_start(paired):
    (llm, model), [prompt] = paired, random_prompts([50], seed=5)
    llm.reset_prefix_cache()
    run(llm, [prompt], greedy(1))
    named = [5, 300, 17]
    params = greedy(1, logprob_token_ids=named, prompt_logprobs=0, prompt_logprob_start=40)
    [output], expected = run(llm, [prompt], params), reference_logprobs(model, prompt)
    [sample] = output.outputs
    assert_position(sample.logprobs[0], expected[-1], sample.token_ids[0], 0, named)
    assert output.num_cached_tokens == 40
    assert [position is None for position in output.prompt_logprobs] == [True] * 41 + [False] * 9
    assert_position(output.prompt_logprobs[41], expected[40], prompt[41], 0)
    assert run(llm, [[7]], greedy(1, prompt_logprobs=1))[0].prompt_logprobs == [None]


@pytest.mark.parametrize("mode", ["raw_logits", "processed_logits", "processed_logprobs"])
def test_modes(checkpoint, mode):
    (folder, model), [prompt] = checkpoint("qwen2"), random_prompts([9])
    options = {"temperature": 0.5, "top_k": 6, "logit_bias": {4: 9.0}, "repetition_penalty": 1.5}
    params = SamplingParams(max_tokens=1, logprobs=5, prompt_logprobs=1, **options)
    [output] = run(tiny_llm(folder, logprobs_mode=mode), [prompt], params)
    *raw, last = support.reference_logits(model, prompt).astype(np.float64)
    if mode.startswith("processed"):
        last[4] += 9
        last[prompt] = np.where(last[prompt] > 0, last[prompt] / 1.5, last[prompt] * 1.5)
        last = np.where(last >= np.sort(last)[-6], last / 0.5, -np.inf)
    finish = log_softmax if mode.endswith("logprobs") else np.asarray
    assert_position(output.outputs[0].logprobs[0], finish(last), output.outputs[0].token_ids[0], 5)
    assert_position(output.prompt_logprobs[-1], finish(raw[-1]), prompt[-1], 1)


@pytest.mark.usefixtures("no_drafts")
def test_deltas_join_to_the_whole_and_give_the_prompts_once(paired):
    (llm, _), [prompt] = paired, random_prompts([20], seed=8)
    options = {"n": 2, "seed": 1, "max_tokens": 5, "logprobs": 1, "prompt_logprobs": 1}
    [whole] = run(llm, [prompt], SamplingParams(**options))
    params = SamplingParams(**options, output_kind=RequestOutputKind.DELTA)
    llm.llm_engine.add_request("a", prompt, params)
    deltas = drain(llm.llm_engine)
    assert [len(delta.prompt_logprobs) for delta in deltas] == [20] + [0] * 9
    for sample in whole.outputs:
        own = [d.outputs[0] for d in deltas if d.outputs[0].index == sample.index]
        assert [list(p) for part in own for p in part.logprobs] == list(map(list, sample.logprobs))
        assert own[-1].cumulative_logprob == pytest.approx(sample.cumulative_logprob, abs=1e-4)


@pytest.mark.parametrize("top", [1, 8])
def test_the_best_of_a_large_vocabulary_with_ties_and_masks(top):
    logits = np.random.default_rng(0).integers(900, size=(6, 5003)).astype(np.float32)
    logits[0, :5000] = -np.inf
    report = functions.report(top, logits, np.arange(6), np.zeros((6, 0), np.int32))
    assert (report.top_ids == np.argsort(-logits, axis=1, kind="stable")[:, :top]).all()


def test_a_decoded_token_has_its_space(gpt2):
    [sample] = run(gpt2, COUNT, greedy(1, logprobs=1))[0].outputs
    assert sample.text == sample.logprobs[0][1440].decoded_token == " four"
    [sample] = run(gpt2, COUNT, greedy(1, logprobs=1, detokenize=False))[0].outputs
    assert sample.logprobs[0][1440].decoded_token is None


def test_decoded_tokens_join_to_the_text(gpt2):
    text = "Tokyo 東京は日本の首都です🙂, naïve <|endoftext|> café"
    [output] = run(gpt2, "A\n" + text, greedy(1, prompt_logprobs=2))
    pieces = [next(iter(p.values())).decoded_token for p in output.prompt_logprobs[2:]]
    assert "".join(pieces) == text and "" in pieces


def test_raw_logprobs_reflect_a_constraint_but_not_a_bias(gpt2):
    spec, ids = StructuredOutputsParams(regex="[0-9]{2}"), gpt2.get_tokenizer().encode("42")
    params = greedy(9, logprobs=3, structured_outputs=spec)
    biased = greedy(9, logprobs=3, structured_outputs=spec, logit_bias={ids[0]: 50})
    plain, pushed = (o.outputs[0] for o in run(gpt2, [COUNT] * 2, [params, biased]))
    assert pushed.text == "42" and len(pushed.logprobs) == len(pushed.token_ids)
    assert all(score.decoded_token.isdigit() for score in plain.logprobs[0].values())
    for token, score in plain.logprobs[0].items():
        assert pushed.logprobs[0][token].logprob == pytest.approx(score.logprob, abs=1e-4)
    assert pushed.logprobs[-1][50256].logprob == pytest.approx(0, abs=1e-6)


def test_prompt_logprobs_of_a_cached_prefix(gpt2):
    first, second = (run(gpt2, list(range(33)), greedy(1, prompt_logprobs=1))[0] for _ in "12")
    assert len(first.prompt_logprobs) == 33 and first.prompt_logprobs[0] is None
    assert second.num_cached_tokens == 31
    assert first.prompt_logprobs[:32] == second.prompt_logprobs[:32]
    last = [output.prompt_logprobs[32][32].logprob for output in (first, second)]
    assert last[0] == pytest.approx(last[1], abs=1e-3)


@pytest.mark.optimised
@pytest.mark.slow
def test_long_prompts_never_have_all_their_logits_at_once(monkeypatch):
    # GPT-2's vocabulary and context, which are what count, without its depth.
    options = {"hf_overrides": {"n_layer": 1, "n_embd": 48}, "load_format": "dummy"}
    llm = LLM(support.GPT2, dtype="float32", max_num_batched_tokens=8192, **options)
    programs, alive = llm._core.model_runner._programs, []
    project = programs.logits

    def watched(*arguments):
        logits = project(*arguments)
        alive.append(sum(a.nbytes for a in jax.live_arrays() if a.shape[-1:] == (50257,)))
        return logits

    monkeypatch.setattr(programs, "logits", watched)
    outputs = run(llm, random_prompts([1000] * 8), greedy(1, prompt_logprobs=1))
    assert [len(output.prompt_logprobs) for output in outputs] == [1000] * 8
    assert 0 < max(alive) < 8000 * 50257 * 4 / 10
