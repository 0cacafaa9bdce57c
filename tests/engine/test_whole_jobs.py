"""A job shares, merges and reorders work, and each output stays what it would be alone."""

import copy
import dataclasses
import json
import pickle
import random

import numpy as np
import pytest

from jaxllm import PoolingParams, SamplingParams, SteeringVector
from jaxllm.engine.metrics.statistics import Statistics
from jaxllm.lora.request import LoRARequest
from jaxllm.runner import model_runner
from jaxllm.sampling_params import RequestOutputKind, StructuredOutputsParams
from tests import support
from tests.lora.support import random_adapter
from tests.support import assert_idle, drain, greedy, random_prompts, run, token_ids


@pytest.fixture
def computed(monkeypatch):
    """Lists the number of tokens of each step."""
    counts = []
    monkeypatch.setattr(Statistics, "record_step", lambda _, step: counts.append(len(step.rows)))
    return counts


def branching_prompts(rng, count):
    """Each prompt is an earlier one, cut anywhere and continued, or else repeated."""
    prompts = [rng.choices(range(300), k=50)]
    while len(prompts) < count:
        earlier = rng.choice(prompts)
        other = earlier[: rng.randint(1, 60)] + rng.choices(range(300), k=rng.randint(1, 12))
        prompts.append(rng.choice([earlier, other, other]))
    return prompts


def facts(output):
    states = {n: rows.tobytes() for n, rows in (output.prompt_hidden_states or {}).items()}
    return output.outputs, output.prompt_logprobs, states


@pytest.mark.parametrize("family", ["qwen2", "gemma3", "qwen3_5"])
def test_a_job_gives_each_request_its_lone_result_bit_for_bit(checkpoint, tmp_path, family):
    folder, model = checkpoint(family)
    options = {"batch_invariant": True, "enable_lora": family == "qwen2"}
    llm, rng = support.tiny_llm(folder, num_gpu_blocks_override=40, **options), random.Random(0)
    adapters = [None, None]
    if family == "qwen2":
        random_adapter(model, tmp_path)
        adapters.append(LoRARequest("a", 1, str(tmp_path)))
    vector = np.random.default_rng(0).normal(size=model.config.hidden_size)
    kinds = [
        greedy(5, logprobs=2),
        greedy(1, prompt_logprobs=1),
        greedy(1, prompt_logprobs=1),
        greedy(2, prompt_logprobs=1, prompt_logprob_start=20),
        greedy(1, prompt_logprobs=3, prompt_hidden_states=[1, -1]),
        greedy(3, prompt_logprobs=1, steering_vectors=[SteeringVector(1, vector)]),
        SamplingParams(seed=1, max_tokens=9, prompt_logprobs=1, repetition_penalty=1.2),
        SamplingParams(seed=2, max_tokens=4, n=3),
    ]
    jobs = [
        ({"prompt_token_ids": ids, "cache_salt": rng.choice([None] * 4 + ["a"])}, params, adapter)
        for ids in branching_prompts(rng, 30)
        for params, adapter in [(rng.choice(kinds), rng.choice(adapters))]
        for _ in range(rng.choice([1, 1, 2]))
    ]
    prompts, params, requests = map(list, zip(*jobs, strict=True))
    together = run(llm, prompts, params, lora_request=requests)
    assert any(output.prompt_logprobs and output.num_cached_tokens > 21 for output in together)
    for output, (prompt, its, adapter) in zip(together, jobs, strict=True):
        its = dataclasses.replace(its, skip_reading_prefix_cache=True)
        assert facts(output) == facts(run(llm, prompt, its, lora_request=adapter)[0])
    assert_idle(llm)


@pytest.mark.parametrize("seed", range(3))
def test_shared_scores_and_states_are_those_of_transformers(paired, seed):
    (llm, model), rng = paired, random.Random(seed)
    prompts = branching_prompts(rng, 12)
    pairs = [
        (ids[: (edge := rng.randint(1, len(ids) - 1))], [*ids[edge:-1], last])
        for ids in prompts
        for last in ids[-1:] + rng.choices(range(300), k=2)
    ]
    pairs += [(prompts[0], [label]) for label in range(140)]
    reference = {}
    for (context, rest), output in zip(
        pairs, llm.loglikelihood(pairs, use_tqdm=False), strict=True
    ):
        if (ids := (*context, *rest[:-1])) not in reference:
            reference[ids] = support.reference_logprobs(model, [*ids])
        rows = reference[ids][len(context) - 1 :]
        assert output.token_logprobs == pytest.approx(rows[range(len(rest)), rest], abs=2e-4)
        assert output.is_greedy == (rows.argmax(axis=1) == rest).all()
    for ids, output in zip(prompts, run(llm, prompts, greedy(1, prompt_logprobs=0)), strict=True):
        expected = support.reference_logprobs(model, ids)[range(len(ids) - 1), ids[1:]]
        found = [
            at[token].logprob for at, token in zip(output.prompt_logprobs[1:], ids[1:], strict=True)
        ]
        assert found == pytest.approx(expected, abs=2e-4)
    shared, alone = (
        llm.encode(prompts, params, pooling_task="token_embed", use_tqdm=False)
        for params in (PoolingParams(), PoolingParams(skip_reading_prefix_cache=True))
    )
    assert any(output.num_cached_tokens for output in shared)
    for one, other in zip(shared, alone, strict=True):
        np.testing.assert_allclose(one.outputs.data, other.outputs.data, atol=1e-5)


def test_documents_that_outgrow_the_cache_are_each_read_once(dummy, computed):
    llm, documents = dummy(num_gpu_blocks_override=17), random_prompts([70] * 8)
    prompts = [[*document, 300 + n, 7] for n in range(5) for document in documents]
    outputs = run(llm, prompts, greedy(1))
    assert [output.prompt_token_ids for output in outputs] == prompts
    assert sum(computed) == 8 * 70 + 40 * 2


@pytest.mark.usefixtures("no_drafts")
def test_identical_requests_run_once_and_random_ones_do_not(dummy, computed):
    llm, prompts = dummy(), random_prompts([3]) * 20
    outputs = run(llm, prompts, greedy(6, ignore_eos=True, logprobs=1))
    assert sum(computed) == 3 + 5
    assert all(output.outputs == outputs[0].outputs for output in outputs)
    assert len({id(output.outputs[0].token_ids) for output in outputs}) == 20
    computed.clear()
    llm.embed(prompts, use_tqdm=False)
    assert sum(computed) == 3
    sampled = run(llm, prompts, SamplingParams(max_tokens=6, ignore_eos=True))
    assert len(set(map(tuple, token_ids(sampled)))) == 20


@pytest.mark.parametrize("steps", range(6))
@pytest.mark.parametrize("gone", ["a", "b", "ab"])
def test_a_twin_outlives_the_request_that_it_follows(paired, steps, gone):
    (llm, _), [prompt] = paired, random_prompts([50], seed=steps)
    params = greedy(8, ignore_eos=True, prompt_logprobs=0, output_kind=RequestOutputKind.FINAL_ONLY)
    llm.reset_prefix_cache()
    for name in "abcd":
        llm.llm_engine.add_request(name, prompt, params)
    outputs = [output for _ in range(steps) for output in llm.llm_engine.step()]
    llm.llm_engine.abort_request([*gone])
    outputs = [each for each in outputs + drain(llm.llm_engine) if each.request_id not in gone]
    [alone] = run(llm, [prompt], dataclasses.replace(params, skip_reading_prefix_cache=True))
    assert token_ids(outputs) == token_ids([alone]) * (4 - len(gone))
    for output in outputs:
        scores = [
            [s.logprob for at in o.prompt_logprobs[1:] for s in at.values()]
            for o in (output, alone)
        ]
        assert scores[0] == pytest.approx(scores[1], abs=1e-4)


@pytest.mark.usefixtures("no_drafts")
def test_text_that_a_constraint_has_decided_takes_no_step(gpt2, computed):
    labels = ["yes, without any doubt at all", "no, and that is quite certain"]
    params = greedy(20, structured_outputs=StructuredOutputsParams(choice=labels))
    [output] = run(gpt2, "Is it so?", params)
    assert output.outputs[0].text in labels and len(computed) == 2  # The second overlaps.
    [sampled] = run(gpt2, "Is it so?", dataclasses.replace(params, logprobs=0))
    assert token_ids([output]) == token_ids([sampled]) and len(computed) > 8


def test_drafts_are_on_by_default_and_one_setting_turns_them_off(dummy, computed):
    params, steps, tokens = greedy(60, ignore_eos=True, allowed_token_ids=[5]), [], []
    for llm in dummy(), dummy(spec_method="none"):
        computed.clear()
        tokens += token_ids(run(llm, [5] * 8, params))
        steps.append(len(computed))
    assert tokens == [[5] * 60] * 2 and steps[0] < 20 and steps[1] == 60


@pytest.mark.parametrize(
    "copied",
    [
        lambda output: output,
        copy.copy,
        copy.deepcopy,
        dataclasses.replace,
        lambda output: pickle.loads(pickle.dumps(output)),
    ],
)
@pytest.mark.usefixtures("no_drafts")
def test_unread_logprobs_are_plain_lists_however_they_are_reached(gpt2, copied):
    params = greedy(3, logprobs=2, prompt_logprobs=1, skip_reading_prefix_cache=True)
    first, second = run(gpt2, ["One two"], params) + run(gpt2, ["One two"], params)
    as_json, output = json.loads(json.dumps(first, default=vars)), copied(second)
    assert type(output.prompt_logprobs) is type(output.outputs[0].logprobs) is list
    assert as_json["outputs"][0]["logprobs"] == [
        {str(token): vars(score) for token, score in position.items()}
        for position in output.outputs[0].logprobs
    ]


@pytest.mark.parametrize("family", ["qwen2", "gemma3", "gemma4", "qwen3_5", "mixtral", "gpt2"])
def test_the_last_layer_runs_only_for_tokens_that_are_read(
    checkpoint, tmp_path, monkeypatch, family
):
    folder, model = checkpoint(family)
    if family == "qwen3_5":  # The published ones end in a layer that attends.
        model = copy.deepcopy(model)
        del model.model.layers[2], model.config.layer_types[2]
        model.config.num_hidden_layers = 2
        model.save_pretrained(folder := str(tmp_path))
    llm, narrowed, pack = (
        support.tiny_llm(folder, max_num_batched_tokens=384),
        [],
        model_runner.last_layer,
    )
    monkeypatch.setattr(
        model_runner, "last_layer", lambda *a, **k: narrowed.append(pack(*a, **k)) or narrowed[-1]
    )
    prompts = random_prompts([114, 100, 100, 70])
    params = [greedy(3), greedy(3, prompt_logprobs=0, prompt_logprob_start=80)] * 2
    outputs = run(llm, prompts, params)
    assert narrowed[0].indices[narrowed[0].indices < 384].size == 3 + 20
    support.assert_greedy(model, outputs, 3, 1e-4)
    expected = support.reference_logprobs(model, prompts[1])[range(80, 99), prompts[1][81:]]
    found = [score.logprob for at in outputs[1].prompt_logprobs[81:] for score in at.values()]
    assert found == pytest.approx(expected, abs=3e-4)


def test_a_window_that_is_computed_again_is_not_copied_before_it_is_written(checkpoint):
    folder, model = checkpoint("gemma3")
    sizes = {"max_num_batched_tokens": 128, "max_model_len": 256, "num_gpu_blocks_override": 20}
    llm, [prompt] = support.tiny_llm(folder, spec_method="none", **sizes), random_prompts([44])
    llm.llm_engine.add_request("holder", prompt, greedy(200, ignore_eos=True))
    for _ in range(50):
        llm.llm_engine.step()
    for other in random_prompts([100] * 5, seed=5):  # These evict the pages of the holder's window.
        run(llm, other, greedy(1))
    [output] = run(llm, prompt, SamplingParams(n=2, seed=0, max_tokens=1, logprobs=0))
    expected = support.reference_logprobs(model, prompt)[-1]
    for each in output.outputs:
        assert each.cumulative_logprob == pytest.approx(expected[each.token_ids[0]], abs=2e-4)


def test_a_prompts_logprobs_come_before_any_samples_token(dummy):
    engine, [lead] = dummy(max_num_batched_tokens=128).llm_engine, random_prompts([32])
    engine.add_request("a", [*lead, 1, 2], greedy(2, prompt_logprobs=0))
    engine.add_request("b", [*lead, 3, 4], SamplingParams(n=2, max_tokens=3, prompt_logprobs=0))
    assert {len(output.prompt_logprobs) for output in drain(engine)} == {34}
