"""Prompts given as embeddings, and the logit lens, against transformers."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

from jaxllm.sampling_params import BeamSearchParams
from tests import support
from tests.steering.support import direction
from tests.support import greedy, random_prompts, run, slow_case, tiny_llm, token_ids


def embedded(model, ids):
    import torch

    return model.get_input_embeddings()(torch.tensor(ids)).detach()


def assert_continues(model, embeds, sample):
    import torch

    inputs = torch.cat([torch.tensor(np.array(embeds)), embedded(model, sample.token_ids)])
    with torch.no_grad():
        logits = model(inputs_embeds=inputs[None]).logits[0, len(embeds) - 1 : -1]
    for position, row in zip(sample.logprobs, log_softmax(logits.numpy(), axis=1), strict=True):
        found = [score.logprob for score in position.values()]
        np.testing.assert_allclose(found, row[list(position)], atol=5e-4)


@pytest.fixture(scope="module")
def engine(checkpoint):
    folder, model = checkpoint("qwen2")
    return tiny_llm(folder, enable_prompt_embeds=True, num_gpu_blocks_override=9), model


def assert_embeds_agree(llm, model):
    import torch

    width = model.get_input_embeddings().embedding_dim
    soft, other = (0.2 * direction(n, 50, width) for n in (0, 1))
    ids, is_token = random_prompts([50])[0], np.arange(50) >= 20
    mixed = np.where(is_token[:, None], embedded(model, ids), soft)
    expected = [
        soft,
        np.concatenate([soft[:40], other[:3]]),
        other[:1],
        mixed,
        embedded(model, ids),
    ]
    prompts = [
        {"prompt_embeds": soft},
        {"prompt_embeds": torch.tensor(expected[1])[None]},
        {"prompt_embeds": jnp.asarray(expected[2])},
        {"prompt_embeds": soft, "prompt_token_ids": ids, "prompt_is_token_ids": is_token.tolist()},
        ids,
    ]
    outputs = run(llm, prompts, greedy(20, logprobs=2))
    for embeds, output in zip(expected, outputs, strict=True):
        assert_continues(model, embeds, output.outputs[0])
    return [output.num_cached_tokens for output in outputs]


def test_embeddings_in_chunks_beside_tokens_share_only_equal_pages(engine):
    assert assert_embeds_agree(*engine) == [0, 32, 0, 16, 0]
    assert engine[0]._core.scheduler.preemptions


@pytest.mark.parametrize(
    "name",
    [
        "gemma3",
        *map(slow_case, ["gemma2", "gemma4_unified", "granite", "gpt2", "opt-narrow", "qwen3_5"]),
    ],
)
def test_each_family_takes_what_transformers_takes_as_inputs_embeds(checkpoint, name):
    folder, model = checkpoint(name)
    assert_embeds_agree(tiny_llm(folder, enable_prompt_embeds=True), model)


def test_an_embedding_is_no_token_to_a_penalty_and_can_be_truncated_and_pooled(engine):
    llm, model = engine
    ids = random_prompts([12])[0]
    prompt = {"prompt_embeds": embedded(model, ids)}
    options = {"logit_bias": {0: 20.0}}
    assert token_ids(run(llm, prompt, greedy(1, repetition_penalty=1e3, **options))) == [[0]]
    cut = greedy(5, truncate_prompt_tokens=4)
    assert token_ids(run(llm, prompt, cut)) == token_ids(run(llm, [ids[-4:]], greedy(5)))
    found, expected = llm.embed([prompt, ids], use_tqdm=False)
    np.testing.assert_allclose(found.outputs.embedding, expected.outputs.embedding, atol=1e-5)


ONES = np.ones((2, 96))


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ({"prompt_embeds": np.ones((2, 95))}, r"\[tokens, 96\], got \[2, 95\]"),
        ({"prompt_embeds": np.ones((0, 96))}, "empty"),
        ({"prompt_embeds": ONES * np.inf}, "finite"),
        ({"prompt_embeds": ONES, "prompt_token_ids": [1, 2]}, "prompt_is_token_ids"),
        (
            {"prompt_embeds": ONES, "prompt_token_ids": [1], "prompt_is_token_ids": [True]},
            "each of the 2",
        ),
        ({"prompt_embeds": np.ones((128, 96))}, "max_model_len"),
    ],
)
def test_bad_embeddings_are_refused(engine, prompt, message):
    with pytest.raises(ValueError, match=message):
        run(engine[0], prompt, greedy(1))


def test_what_needs_token_ids_refuses_embeddings(engine, checkpoint):
    llm, prompt = engine[0], {"prompt_embeds": ONES}
    with pytest.raises(ValueError, match="prompt_logprobs"):
        run(llm, prompt, greedy(1, prompt_logprobs=0))
    with pytest.raises(ValueError, match="beam_search"):
        llm.beam_search([prompt], BeamSearchParams(2, 2))
    with pytest.raises(ValueError, match="loglikelihood"):
        llm.loglikelihood([(prompt, [1])], use_tqdm=False)
    with pytest.raises(ValueError, match="needs the ids"):
        tiny_llm(checkpoint("gemma4")[0], enable_prompt_embeds=True)


def assert_lens_agrees(llm, model):
    import torch

    [prompt], layers = random_prompts([70]), [0, 1, -1]
    [output] = run(llm, [prompt], greedy(1, prompt_hidden_states=layers))
    found = llm.logit_lens(output.prompt_hidden_states)
    with torch.no_grad():
        states = model(torch.tensor([prompt]), output_hidden_states=True).hidden_states
        for layer in 0, 1:
            logits = model.lm_head(model.model.norm(states[layer]))[0]
            if cap := getattr(model.config, "final_logit_softcapping", None):
                logits = torch.tanh(logits / cap) * cap
            np.testing.assert_allclose(found[layer], logits.log_softmax(-1), atol=5e-4)
    np.testing.assert_allclose(found[-1], support.reference_logprobs(model, prompt), atol=5e-4)
    [few] = llm.logit_lens({1: output.prompt_hidden_states[1][-1]}, token_ids=[7, 2]).values()
    np.testing.assert_allclose(few, found[1][-1, [7, 2]], atol=1e-4)


def test_the_logit_lens(engine):
    assert_lens_agrees(*engine)
    for states, ids, message in (
        (ONES, None, "map layers"),
        ({3: ONES}, None, "from -3 to 2"),
        ({1: ONES.T}, None, r"\[\.\.\., 96\]"),
        ({1: ONES}, [301], "token_ids.*to 300"),
    ):
        with pytest.raises(ValueError, match=message):
            engine[0].logit_lens(states, ids)


@pytest.mark.slow
def test_the_logit_lens_caps_logits_as_the_model_does(checkpoint):
    folder, model = checkpoint("gemma2")
    assert_lens_agrees(tiny_llm(folder, attention_backend="xla"), model)
