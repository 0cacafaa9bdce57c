"""The engine's features through a card's kernels in 16 bits, against transformers in float32."""

import copy
import gc
import itertools
import json
import shutil
import signal

import jax
import jax.numpy as jnp
import jsonschema
import numpy as np
import pytest

from jaxllm import SamplingParams
from jaxllm.engine.speculation.speculator import Acceptance
from jaxllm.lora.request import LoRARequest
from jaxllm.runner.step.packing import Packing
from jaxllm.sampling_params import BeamSearchParams, StructuredOutputsParams
from tests import support
from tests.card.support import (
    PROMPTS,
    TOLERANCE,
    assert_generates,
    assert_logprobs,
    card_checkpoint,
    card_llm,
)
from tests.lora.support import random_adapter
from tests.pooling.test_transformers import encoded, forward, unit
from tests.quantisation.support import quantised_pair
from tests.speculation.support import Oracle, counters, plainly, proposing, speculating
from tests.speculation.test_models import ReferenceHead, with_drafter
from tests.steering.support import hooked, mixed_batch
from tests.steering.test_embeds_and_lens import embedded
from tests.support import greedy, needs_mosaic, random_prompts, reference_logprobs, run, token_ids

pytestmark = pytest.mark.gpu
CLOSE = TOLERANCE["float16"]


@pytest.fixture(scope="module")
def _shared(family):
    folder, model = family("llama3")
    return card_llm(folder, enable_prompt_embeds=True, max_logprobs=-1), model


@pytest.fixture
def shared(_shared):
    yield _shared
    support.assert_idle(_shared[0])


def test_adapters_share_a_batch(family, tmp_path):
    folder, base = family("llama3")
    models = [base, *(random_adapter(base, tmp_path / str(n), n, r=4 * n) for n in (1, 2))]
    requests = [None, *(LoRARequest(str(n), n, tmp_path / str(n)) for n in (1, 2))]
    llm = card_llm(folder, enable_lora=True, max_loras=2)
    outputs = run(llm, PROMPTS, greedy(5, logprobs=5), lora_request=requests)
    for model, output in zip(models, outputs, strict=True):
        assert_logprobs(model, [output])
    with pytest.raises(AssertionError):
        assert_logprobs(base, outputs[1:2])


@pytest.mark.any_card
def test_an_adapter_on_quantised_weights(family, tmp_path):
    folder, base = quantised_pair(family("llama3")[0], tmp_path, "awq")
    model, request = random_adapter(base, tmp_path / "a"), LoRARequest("a", 1, tmp_path / "a")
    assert_generates(card_llm(folder, enable_lora=True), model, 0.1, lora_request=request)


@pytest.mark.parametrize("name", ["llama3", "qwen3_5"])
def test_drafts_that_are_right_and_wrong(family, name):
    folder, model = family(name)
    llm, params = card_llm(folder, **speculating()), greedy(12, logprobs=3)
    with proposing(llm, Oracle(plainly(llm, PROMPTS, params), 0.7)):
        assert_logprobs(model, run(llm, PROMPTS, params))
    _, tokens, accepted, *_ = counters(llm)
    assert 0 < accepted < tokens


@pytest.mark.any_card
@pytest.mark.parametrize("method", ["draft_model", "mtp"])
def test_a_model_or_a_head_drafts(family, method, tmp_path, monkeypatch):
    monkeypatch.setattr(Acceptance, "rate", lambda self, evidence: 1.0)
    folder, model = family("qwen3_5" if method == "mtp" else "llama3")
    if method == "mtp":
        ReferenceHead(model, folder := shutil.copytree(folder, tmp_path / "model"))
    config = {"method": "mtp"} if method == "mtp" else {"model": folder}
    llm = with_drafter(str(folder), config, build=card_llm)
    assert_logprobs(model, run(llm, PROMPTS, greedy(10, logprobs=3)))
    _, tokens, accepted, *_ = counters(llm)
    assert tokens > 0 and (method == "mtp" or accepted > 0.8 * tokens)


@needs_mosaic
def test_a_shared_prefix_is_read_once_in_decoding(shared, monkeypatch):
    (llm, model), forms, pack = shared, [], Packing.pack

    def recording(packing, scheduled):
        forms.append(getattr(packing.backends[0], "shares", False))
        return pack(packing, scheduled)

    monkeypatch.setattr(Packing, "pack", recording)
    assert_logprobs(model, run(llm, random_prompts([1, 9, 4, 2], 3, 160), greedy(6, logprobs=3)))
    assert any(forms)


def test_steering(shared):
    (llm, model), (prompts, settings) = shared, mixed_batch(width=256)
    params = [greedy(4, logprobs=3, steering_vectors=each) for each in settings]
    for vectors, output in zip(settings, run(llm, prompts, params), strict=True):
        with hooked(model, vectors, len(output.prompt_token_ids)):
            assert_logprobs(model, [output])


def test_a_prompt_given_as_embeddings(shared):
    llm, model = shared
    prompt = {"prompt_embeds": embedded(model, PROMPTS[1]).numpy()}
    [output] = run(llm, [prompt], greedy(4, logprobs=3))
    output.prompt_token_ids = PROMPTS[1]
    assert_logprobs(model, [output])


@pytest.mark.any_card
def test_a_constraint(tmp_path):
    from transformers import AutoTokenizer

    model = card_checkpoint("llama3", tmp_path, vocab_size=49152, eos_token_id=2)
    AutoTokenizer.from_pretrained(support.SMOL).save_pretrained(tmp_path)
    schema = {"type": "object", "properties": {"n": {"enum": [1, 22]}}, "required": ["n"]}
    held = StructuredOutputsParams(json=schema | {"additionalProperties": False})
    params = [SamplingParams(seed=0, max_tokens=20, structured_outputs=held), greedy(3, logprobs=2)]
    constrained, free = run(card_llm(tmp_path, skip_tokenizer_init=False), ["A", "B"], params)
    jsonschema.validate(json.loads(constrained.outputs[0].text), schema)
    assert_logprobs(model, [free])


@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 3},
        {"top_p": 0.2},
        {"min_p": 0.5, "top_k": 50, "top_p": 0.9},
        {"allowed_token_ids": [5, 9, 200]},
    ],
    ids=str,
)
def test_samples_stay_within_their_filters(shared, options):
    llm, model = shared
    [output] = run(llm, PROMPTS[:1], SamplingParams(seed=1, n=4, max_tokens=6, **options))
    assert len({tuple(sample.token_ids) for sample in output.outputs}) > 1
    for sample in output.outputs:
        rows = reference_logprobs(model, PROMPTS[0] + sample.token_ids)[-7:-1]
        for token, row in zip(sample.token_ids, rows, strict=True):
            better = row > row[token] + CLOSE
            assert better.sum() < options.get("top_k", 320)
            assert np.exp(row[better]).sum() < options.get("top_p", 1) + CLOSE
            assert np.exp(row[token] - row.max()) > options.get("min_p", 0) - CLOSE
            assert token in options.get("allowed_token_ids", [token])


def test_penalties_and_a_bias(shared):
    llm, model = shared
    params = greedy(8, frequency_penalty=1.5, presence_penalty=0.5, logit_bias={7: 6.0})
    [tokens] = token_ids(run(llm, PROMPTS[:1], params))
    rows = reference_logprobs(model, PROMPTS[0] + tokens)[-9:-1]
    for step, row in enumerate(rows):
        counts = np.bincount(tokens[:step], minlength=320)
        row = row + 6.0 * (np.arange(320) == 7) - 1.5 * counts - 0.5 * (counts > 0)
        assert row[tokens[step]] > row.max() - CLOSE
    assert 0 < tokens.count(7) < 8


@pytest.mark.parametrize("top", [1, 20, -1])
def test_logprobs_of_prompts_and_of_the_whole_vocabulary(shared, top):
    llm, model = shared
    [output] = run(llm, PROMPTS[1:2], greedy(2, logprobs=top, prompt_logprobs=top))
    assert_logprobs(model, [output])
    rows = reference_logprobs(model, PROMPTS[1])
    for position, row in zip(output.prompt_logprobs[1:], rows[:-1], strict=True):
        found = [score.logprob for score in position.values()]
        np.testing.assert_allclose(found, row[list(position)], atol=CLOSE)


def test_loglikelihood(shared):
    llm, model = shared
    pairs = [(PROMPTS[2][:50], PROMPTS[2][50:]), (PROMPTS[2][:50], [3, 4])]
    for (context, rest), found in zip(pairs, llm.loglikelihood(pairs, use_tqdm=False), strict=True):
        rows = reference_logprobs(model, context + rest)[len(context) - 1 : -1]
        assert found.logprob == pytest.approx(rows[range(len(rest)), rest].sum(), abs=3 * CLOSE)


@pytest.mark.parametrize("pooling", ["LAST", "MEAN"])
def test_pooling(family, pooling):
    folder, model = family("llama3")
    llm = card_llm(folder, pooler_config={"pooling_type": pooling})
    for prompt, found in zip(PROMPTS, encoded(llm, "embed", PROMPTS), strict=True):
        states = forward(model.model, prompt)
        expected = unit(states[-1] if pooling == "LAST" else states.mean(axis=0))
        np.testing.assert_allclose(found, expected, atol=CLOSE / 10)


@pytest.mark.parametrize("name", ["llama3", "qwen3_5"])
def test_beams(family, name):
    folder, model = family(name)
    outputs = card_llm(folder).beam_search(PROMPTS[::2], BeamSearchParams(3, 4))
    for prompt, output in zip(PROMPTS[::2], outputs, strict=True):
        assert len({tuple(beam.tokens) for beam in output.sequences}) == 3
        for beam in output.sequences:
            rows = reference_logprobs(model, beam.tokens)[len(prompt) - 1 : -1]
            total = rows[range(4), beam.tokens[len(prompt) :]].sum()
            assert beam.cum_logprob == pytest.approx(total, abs=2 * CLOSE)


def test_sleep_frees_the_card_and_new_weights_take_effect(family):
    folder, model = family("llama3")
    other = support.perturb(copy.deepcopy(model))
    for tensor in (each for each in other.parameters() if each.ndim > 1):
        tensor.data *= 0.4

    def in_use():
        gc.collect()
        return jax.devices()[0].memory_stats()["bytes_in_use"]

    empty = in_use()
    assert_generates(llm := card_llm(folder), model)
    for level, weights in (1, model), (2, other):
        awake = in_use() - empty
        llm.sleep(level)
        assert in_use() - empty < awake / 20
        llm.wake_up()
        if level == 2:
            llm.update_weights(other.state_dict())
        assert_generates(llm, weights)


@pytest.mark.any_card
@pytest.mark.parametrize("name", ["llama3", "qwen3_5_moe"])
def test_a_gradient_through_llm_model_is_torchs(family, name):
    import torch

    folder, reference = family(name)
    reference, tokens = copy.deepcopy(reference), np.array(PROMPTS[1][:70])
    reference(torch.tensor(tokens[None]), labels=torch.tensor(tokens[None])).loss.backward()

    def loss(model):
        rows = jax.nn.log_softmax(model(tokens[:-1]))
        return -jnp.take_along_axis(rows, tokens[1:, None], axis=1).mean()

    llm = card_llm(folder)
    gradient = jax.jit(jax.grad(loss))(llm.model)
    expected = reference.model.embed_tokens.weight.grad.numpy()
    [found, *_] = (each for each in jax.tree.leaves(gradient.stem) if each.shape == expected.shape)
    assert np.linalg.norm(np.float32(found) - expected) < 0.02 * np.linalg.norm(expected)
    assert_generates(llm, family(name)[1])


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_inside_a_step(shared, monkeypatch, presses):
    llm, model = shared
    programs, calls = llm._core.model_runner._programs, itertools.count()
    usual = programs.forward

    def pressed(*args):
        result = usual(*args)  # The KV cache is consumed, and its successor not yet stored.
        for _ in range(presses if next(calls) == 5 else 0):
            signal.raise_signal(signal.SIGINT)
        return result

    monkeypatch.setattr(programs, "forward", pressed)
    with pytest.raises(KeyboardInterrupt):
        run(llm, PROMPTS[:2], [greedy(1, logprobs=1), greedy(40)])
    assert_logprobs(model, [llm.partial_outputs[0]])
    assert_generates(llm, model)


@pytest.mark.any_card
def test_a_saved_engine_loads_again(family, tmp_path):
    folder, model = family("llama3")
    card_llm(folder).save(tmp_path / "saved")
    assert_generates(card_llm(tmp_path / "saved"), model)
