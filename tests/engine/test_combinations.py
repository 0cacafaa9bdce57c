"""Random engines run random mixes of requests, and transformers and PEFT judge each result."""

import random
import re

import numpy as np
import pytest
from scipy.special import log_softmax

from jaxllm import LLM, PoolingParams, SamplingParams, SteeringVector
from jaxllm.lora.request import LoRARequest
from jaxllm.sampling_params import StructuredOutputsParams
from tests.lora.support import random_adapter
from tests.steering.support import direction, hooked
from tests.support import assert_idle, drain, random_checkpoint, slow_case

FAMILIES = ["qwen2", "qwen3_5", "gemma3", "mixtral", "qwen2-sliding", "llama3", "gpt_oss"]
EOS = 256
PATTERN = r"[a-f]{2,30}x[0-9]"
CLOSE = {"atol": 1e-3, "rtol": 0}


def save_tokenizer(folder):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: n for n, letter in enumerate(letters)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(folder)


def some(rng, chance, **options):
    return {name: value for name, value in options.items() if rng.random() < chance}


def random_engine(rng, folder, drafts):
    options = some(
        rng,
        0.4,
        enable_prefix_caching=False,
        async_scheduling=False,
        scheduling_policy="priority",
        disable_hybrid_kv_cache_manager=True,
        attention_backend="xla",
    )
    if drafts:
        options["speculative_config"] = {"method": "ngram", "num_speculative_tokens": 3}
    sizes = {"max_num_seqs": 4, "max_num_batched_tokens": 16, "block_size": 16}
    return LLM(
        folder, dtype="float32", enable_lora=True, max_loras=1, max_model_len=128,
        num_gpu_blocks_override=rng.choice([16, 40]), **sizes, **options,
    )  # fmt: skip


def random_params(rng):
    if rng.random() < 0.2:
        return PoolingParams()
    vector = SteeringVector(1, direction(rng.randrange(2)), positions=rng.choice(["all", "prompt"]))
    options = some(
        rng,
        0.25,
        prompt_logprobs=0,
        hidden_states=[-1],
        steering_vectors=[vector],
        repetition_penalty=1.3,
        frequency_penalty=0.5,
        logit_bias={rng.randrange(33, 90): 3.0},
    )
    if rng.random() < 0.25:
        options["structured_outputs"] = StructuredOutputsParams(regex=PATTERN)
    else:
        few = rng.sample(range(250), 3)
        options |= some(rng, 0.25, allowed_token_ids=few, stop_token_ids=few[:1])
    if rng.random() < 0.3:
        options |= {"n": 2, "top_k": 3, "seed": rng.randrange(99)}
    else:
        options["temperature"] = 0
    return SamplingParams(max_tokens=rng.randint(5, 24), logprobs=2, **options)


def forward(model, ids, vectors=None, prompt_length=0):
    """Returns transformers' logits and last states."""
    import torch

    with torch.no_grad(), hooked(model, vectors, prompt_length):
        found = model(torch.tensor([ids]), output_hidden_states=True)
    return found.logits[0].double().numpy(), found.hidden_states[-1][0].numpy()


def edited(logits, params, prompt, earlier):
    """Applies a request's options to one row of logits, as vLLM defines them."""
    logits = logits.copy()
    for token, bias in (params.logit_bias or {}).items():
        logits[token] += bias
    seen, penalty = list({*prompt, *earlier}), params.repetition_penalty
    logits[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
    logits -= params.frequency_penalty * np.bincount(np.array(earlier, int), minlength=len(logits))
    if params.allowed_token_ids:
        logits[~np.isin(np.arange(len(logits)), params.allowed_token_ids)] = -np.inf
    return logits


def check_generation(model, prompt, params, output):
    assert len(output.outputs) == params.n
    for sample in output.outputs:
        tokens = list(sample.token_ids)
        logits, states = forward(model, prompt + tokens, params.steering_vectors, len(prompt))
        logprobs, first = log_softmax(logits, axis=-1), len(prompt) - 1
        if params.prompt_logprobs is not None:
            found = [
                p[t].logprob for p, t in zip(output.prompt_logprobs[1:], prompt[1:], strict=True)
            ]
            np.testing.assert_allclose(found, logprobs[np.arange(first), prompt[1:]], **CLOSE)
        if params.hidden_states:
            np.testing.assert_allclose(sample.hidden_states[-1], states[first:-1], atol=2e-3)
        if params.structured_outputs:
            assert re.fullmatch(PATTERN, sample.text) and len(tokens) <= params.max_tokens
        else:
            stops = {EOS, *params.stop_token_ids}
            assert stops.isdisjoint(tokens[:-1])
            assert tokens[-1] in stops or len(tokens) == params.max_tokens
        for at, (token, scores) in enumerate(zip(tokens, sample.logprobs, strict=True)):
            shown = [t for t, score in scores.items() if np.isfinite(score.logprob)]
            gaps = np.array([scores[t].logprob for t in shown]) - logprobs[first + at, shown]
            # A constraint's logprobs are normalised over the tokens that it allows.
            np.testing.assert_allclose(gaps, gaps[0] if params.structured_outputs else 0, **CLOSE)
            if not params.structured_outputs:
                row = edited(logits[first + at], params, prompt, tokens[:at])
                assert (row > row[token] + 1e-3).sum() < (3 if params.temperature else 1)


@pytest.mark.parametrize("seed", [0, 1, *map(slow_case, range(2, 14))])
def test_features_work_together(tmp_path, seed):
    rng, name = random.Random(seed), FAMILIES[seed % len(FAMILIES)]
    base = random_checkpoint(name, tmp_path, eos_token_id=EOS)
    save_tokenizer(tmp_path)
    adapters = [(None, base)]
    for number in 1, 2:
        targets, folder = ["q_proj", "v_proj", "o_proj"], tmp_path / str(number)
        tuned = random_adapter(base, folder, number, target_modules=targets).merge_and_unload()
        adapters.append((LoRARequest(str(number), number, str(folder)), tuned))
    llm = random_engine(rng, str(tmp_path), drafts=seed % 2 == 0)
    engine, stems = llm.llm_engine, [rng.choices(range(250), k=9) * 5 for _ in range(2)]

    def random_prompt():
        return rng.choice(stems)[: rng.randint(1, 45)] + rng.choices(
            range(250), k=rng.randint(0, 3)
        )

    asked, outputs = {}, []
    for number in map(str, range(36)):
        prompt, params, (request, model) = random_prompt(), random_params(rng), rng.choice(adapters)
        engine.add_request(number, prompt, params, lora_request=request)
        asked[number] = model, prompt, params
        for _ in range(rng.randrange(3)):
            outputs += engine.step()
        if rng.random() < 0.1:
            engine.abort_request(number)
            del asked[number]
    finished = {each.request_id: each for each in outputs + drain(engine) if each.finished}
    for number, (model, prompt, params) in asked.items():
        if isinstance(params, SamplingParams):
            check_generation(model, prompt, params, finished[number])
        else:
            last = forward(model, prompt)[1][-1]
            expected = last / np.linalg.norm(last)
            np.testing.assert_allclose(finished[number].outputs.data, expected, **CLOSE)

    pairs = [(random_prompt(), rng.choices(range(250), k=rng.randint(1, 5))) for _ in range(12)]
    requests, models = zip(*rng.choices(adapters, k=len(pairs)), strict=True)
    scored = llm.loglikelihood(pairs, lora_request=list(requests), use_tqdm=False)
    for (context, ending), model, output in zip(pairs, models, scored, strict=True):
        rows = log_softmax(forward(model, context + ending)[0], axis=-1)[len(context) - 1 :]
        np.testing.assert_allclose(output.token_logprobs, rows[range(len(ending)), ending], **CLOSE)
    assert_idle(llm)
