"""Rollouts as a training batch, and adapters that are passed as they are or merged."""

import pickle

import jax
import numpy as np
import pytest

from jaxllm import SamplingParams, SteeringVector
from jaxllm.sampling_params import RequestOutputKind, StructuredOutputsParams
from tests.steering.support import direction
from tests.support import (
    compilations,
    greedy,
    random_prompts,
    reference_logprobs,
    run,
    slow_case,
    tiny_llm,
    token_ids,
)


def test_a_batch_lines_up_with_the_models_logprobs_and_compiles_once(paired):
    llm, reference = paired
    score, model = jax.jit(lambda model, batch: model.token_logprobs(batch)), llm.model
    for seed, lengths in enumerate(([3, 20], [25, 1])):
        prompts = [*random_prompts(lengths, seed), None]
        params = SamplingParams(n=2, max_tokens=7 - seed, logprobs=0, seed=seed)
        outputs = run(llm, prompts, params, on_error="skip")
        batch = llm.training_batch(outputs)
        with compilations() as compiled:
            found = np.asarray(score(model, batch))
        assert batch.tokens.shape == (5, 32) and batch.masks is None and len(compiled) == 1 - seed
        rows = [(o.prompt_token_ids, s.token_ids) for o in outputs[:2] for s in o.outputs]
        for n, (prompt, sample) in enumerate(rows):
            assert batch.tokens[n, batch.attention_mask[n]].tolist() == prompt + sample
            scores = reference_logprobs(reference, prompt + sample)[len(prompt) - 1 : -1]
            expected = scores[np.arange(len(sample)), sample]
            for each in batch.logprobs, found:
                np.testing.assert_allclose(each[n, batch.completion_mask[n]], expected, atol=3e-4)
        assert not batch.attention_mask[4].any() and np.isfinite(found).all()
    assert llm.training_batch(outputs, 40).logprobs.shape == (5, 39)
    with pytest.raises(ValueError, match="length must be an integer of at least 31"):
        llm.training_batch(outputs, 30)
    pieces = llm.stream(prompts[:1], greedy(4, logprobs=0, output_kind=RequestOutputKind.DELTA))
    with pytest.raises(ValueError, match="only a part of its sample"):
        llm.training_batch([*pieces][-1:])
    with pytest.raises(ValueError, match=r"index 0 has no logprobs.*logprobs=0"):
        llm.training_batch(run(llm, prompts[:1], greedy(1)))


def test_steered_rollouts_are_scored_as_they_were_sampled(paired):
    llm, vector = paired[0], SteeringVector((0, "mlp"), direction(0), positions="generated")
    params = SamplingParams(max_tokens=6, logprobs=0, steering_vectors=vector)
    batch = llm.training_batch(run(llm, random_prompts([4, 9]), params))
    found = llm.model.token_logprobs(batch, steering_vectors=vector) * batch.completion_mask
    np.testing.assert_allclose(found, batch.logprobs, atol=3e-4)


@pytest.mark.slow
def test_constrained_rollouts_bring_their_masks(gpt2):
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    kinds = (
        StructuredOutputsParams(json=schema),
        StructuredOutputsParams(choice=["yes", "no"]),
        None,
    )
    params = [
        SamplingParams(max_tokens=10, logprobs=0, seed=1, structured_outputs=k) for k in kinds
    ]
    outputs = pickle.loads(pickle.dumps(run(gpt2, ["Answer:"] * 3, params)))
    batch, model = gpt2.training_batch(outputs, 12), gpt2.model
    found = model.token_logprobs(batch) * batch.completion_mask
    np.testing.assert_allclose(found, batch.logprobs, atol=2e-3)
    free = model.token_logprobs(batch.tokens, batch.attention_mask) * batch.completion_mask
    assert (abs(free - batch.logprobs).max(axis=1) > 1).tolist() == [True, True, False]
    first = np.unpackbits(batch.masks[batch.mask_ids[1, 1]], bitorder="little")
    spelled = gpt2.get_tokenizer().batch_decode(np.flatnonzero(first)[:, None].tolist())
    assert {"yes", "no"} <= set(spelled) <= {"y", "ye", "yes", "n", "no"}


@pytest.mark.slow
def test_processed_logprobs_come_with_the_samplers_own_mask(checkpoint):
    options = {"logprobs_mode": "processed_logprobs", "return_sampling_mask": True}
    llm = tiny_llm(checkpoint("qwen2")[0], **options)
    params = SamplingParams(max_tokens=6, logprobs=0, top_k=5, temperature=0.7)
    batch = llm.training_batch(run(llm, random_prompts([4, 9]), params))
    found = llm.model.token_logprobs(batch, temperature=0.7) * batch.completion_mask
    np.testing.assert_allclose(found, batch.logprobs, atol=5e-4)


@pytest.mark.parametrize("name", ["gpt2", slow_case("qwen2"), slow_case("qwen3_5")])
def test_an_adapter_is_passed_as_it_is_exported_again_and_merged(checkpoint, tmp_path, name):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    folder, prompts = checkpoint(name)[0], random_prompts([9])
    llm, rng = tiny_llm(folder, enable_lora=True, max_loras=2), np.random.default_rng(0)
    blank = llm.create_adapter(rank=4, alpha=6)
    adapter = jax.tree.map(lambda w: rng.normal(0, 0.1, w.shape).astype("f4"), blank)
    llm.llm_engine.add_lora(blank.request())
    for each in blank, adapter:
        llm.export_lora(each, tmp_path)
    base = AutoModelForCausalLM.from_pretrained(folder)
    tuned = PeftModel.from_pretrained(base, tmp_path).merge_and_unload()
    params = greedy(1, logprobs=0)
    outputs = run(llm, prompts * 3, params, lora_request=[adapter, blank, None])
    assert token_ids(outputs[1:2]) == token_ids(outputs[2:]) and llm.llm_engine.list_loras() == {1}
    llm.merge_adapter(adapter)
    expected = reference_logprobs(tuned, prompts[0])[-1].max()
    for output in outputs[0], *run(llm, prompts, params):
        assert output.outputs[0].cumulative_logprob == pytest.approx(expected, abs=3e-4)
    assert outputs[1].outputs[0].cumulative_logprob != pytest.approx(expected, abs=1e-2)
