"""A request whose numbers overflow fails alone."""

import numpy as np
import pytest

from jaxllm import SamplingParams
from jaxllm.sampling_params import BeamSearchParams
from tests.support import NATIVE, assert_idle, greedy, random_prompts, run, token_ids

POISON = 400


@pytest.fixture(params=[NATIVE, "xla", pytest.param("interpret", marks=pytest.mark.slow)])
def poisoned(dummy, request):
    """One token's embedding is infinite."""
    llm = dummy(
        attention_backend=request.param, block_size=4, num_gpu_blocks_override=24, max_model_len=64
    )
    table = np.array(llm.model.stem.embedding.weight[...])
    table[POISON] = np.inf
    llm.update_weights({"model.embed_tokens.weight": table})
    yield llm
    assert_idle(llm)


def test_it_ends_in_an_error_and_spoils_no_page(poisoned, caplog):
    prefix, other = random_prompts([16, 30])
    bad, good = [*prefix, POISON, 1], [*prefix, 2, 3]
    expected = token_ids(run(poisoned, [good, other], greedy(4)))
    poisoned.reset_prefix_cache()
    for params in greedy(4), SamplingParams(n=2, top_p=0.9, logprobs=1, prompt_logprobs=1):
        failed, *rest = run(poisoned, [bad, good, other], [params, greedy(4), greedy(4)])
        assert token_ids(rest) == expected and rest[0].num_cached_tokens == 16
        assert "dtype=" in failed.error
        assert {(s.finish_reason, len(s.token_ids)) for s in failed.outputs} == {("error", 0)}
    assert "not finite" in caplog.text

    scores = poisoned.loglikelihood([(bad, [1]), (good, [1])], use_tqdm=False)
    vectors = poisoned.embed([bad, good], use_tqdm=False)
    for failed, sound in scores, vectors:
        assert "dtype=" in failed.error and sound.error is None
    failed, sound = poisoned.beam_search([bad, good], BeamSearchParams(2, 2))
    assert [beam.finish_reason for beam in (*failed.sequences, *sound.sequences)] == [
        "error",
        "length",
        "length",
    ]


def test_tokens_before_it_in_its_tile_keep_sound_pages(poisoned):
    llm, [prefix] = poisoned, random_prompts([8])
    expected = token_ids(run(llm, [[*prefix, 2]], greedy(4)))
    llm.reset_prefix_cache()
    failed, sharer = run(llm, [[*prefix, POISON], [*prefix, 2]], greedy(4))
    assert failed.error and sharer.num_cached_tokens == 8 and token_ids([sharer]) == expected
