"""Layers with a sliding window free their pages, and every feature still gives the same answers."""

import dataclasses
import itertools

import numpy as np
import pytest

from jaxllm.engine.requests.sequence import GenerationSequence
from jaxllm.models.llama import Llama, LlamaLayer
from jaxllm.sampling_params import BeamSearchParams
from tests import support
from tests.support import greedy, random_prompts, run, slow_case, tiny_llm, token_ids

# With every layer's pages kept, this would hold only 96 tokens.
SMALL_CACHE = {"block_size": 4, "num_gpu_blocks_override": 24}


@pytest.fixture(scope="module")
def _gemma(checkpoint):
    folder, model = checkpoint("gemma3")
    return tiny_llm(folder, block_size=4, num_gpu_blocks_override=48), model


@pytest.fixture
def gemma(_gemma):
    _gemma[0].reset_prefix_cache()
    yield _gemma
    support.assert_idle(_gemma[0])


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("gemma3", "auto"),
        ("mistral", "auto"),
        slow_case("gemma3", "xla"),
        slow_case("gemma2", "xla"),
    ],
)
def test_contexts_longer_than_the_cache_match_transformers(checkpoint, name, backend):
    folder, model = checkpoint(name)
    llm = tiny_llm(folder, attention_backend=backend, **SMALL_CACHE)
    assert llm.memory_plan.cached_tokens == 96 < llm.model_config.max_model_len
    prompts = random_prompts([97, 3, 60, 30]) + random_prompts([1, 9, 20], seed=1, shared=70)
    support.assert_greedy(model, run(llm, prompts, greedy(30)), 30, slack=1e-4)
    support.assert_idle(llm)


def test_the_setting_that_keeps_all_pages_is_refused_the_same_cache(checkpoint):
    with pytest.raises(ValueError, match="at most 96"):
        tiny_llm(checkpoint("gemma3")[0], disable_hybrid_kv_cache_manager=True, **SMALL_CACHE)


def test_a_refusal_names_the_longest_context_that_the_windows_allow(checkpoint):
    # 3 groups of 18 pages. Two hold 5 for the window and 5 for a chunk, which leaves 34.
    with pytest.raises(ValueError, match="at most 136,"):
        tiny_llm(
            checkpoint("gemma3")[0], block_size=4, num_gpu_blocks_override=18, max_model_len=200
        )


def test_prefixes_far_behind_the_window_and_whole_turns_are_served_from_the_cache(gemma):
    llm, model = gemma
    first, second = random_prompts([50, 6], shared=41)
    [earlier] = run(llm, [first], greedy(20))
    next_turn = first + earlier.outputs[0].token_ids + [5]
    outputs = run(llm, [second, next_turn], greedy(8))
    assert [output.num_cached_tokens for output in outputs] == [40, 108]
    support.assert_greedy(model, outputs, 8, slack=1e-4)


def test_beams_copy_their_last_page_in_every_group(gemma):
    llm, model = gemma
    [prompt] = random_prompts([42])
    [output] = llm.beam_search([prompt], BeamSearchParams(3, 9))
    for beam in output.sequences:
        logprobs = support.reference_logprobs(model, beam.tokens)[41:-1]
        expected = logprobs[np.arange(9), beam.tokens[42:]].sum()
        assert beam.cum_logprob == pytest.approx(expected, abs=1e-3)


def test_a_rejected_token_finds_its_window_still_there(gemma, monkeypatch):
    (llm, model), verdicts = gemma, itertools.cycle([True, False, True, False, False])
    monkeypatch.setattr(GenerationSequence, "accepts", lambda *_: next(verdicts))
    outputs = run(llm, random_prompts([30, 17, 64]), greedy(30, logprobs=0))
    support.assert_greedy(model, outputs, 30, slack=1e-4)


@pytest.mark.parametrize("backend", [support.NATIVE, slow_case("xla")])
def test_batch_invariance_holds_while_pages_are_freed(checkpoint, backend):
    options = {"batch_invariant": True, "attention_backend": backend, "max_model_len": 600}
    longer = {"max_position_embeddings": 600}
    llm = tiny_llm(
        checkpoint("gemma3")[0], hf_overrides=longer, num_gpu_blocks_override=32, **options
    )
    assert llm.memory_plan.cached_tokens < 600
    prompts, params = random_prompts([200, 30, 90], shared=350), greedy(20, logprobs=2)
    together = run(llm, prompts, params)
    for prompt, expected in zip(prompts, together, strict=True):
        llm.reset_prefix_cache()
        assert run(llm, [prompt], params)[0].outputs[0].logprobs == expected.outputs[0].logprobs


class OwnHeads(LlamaLayer):
    def cache_spec(self, dims):
        return super().cache_spec(self.dims)


def test_layers_may_differ_in_the_shape_of_their_pages(dummy, monkeypatch):
    build = Llama.__init__

    def mixed(self, config, dtype):
        build(self, config, dtype)
        dims = dataclasses.replace(self.dimensions, heads=6, kv_heads=3, attention_scale=0.5)
        self.layers[1] = OwnHeads(config, dims, self.layout(config), 9, dtype)

    monkeypatch.setattr(Llama, "__init__", mixed)
    llm, [prompt] = dummy(), random_prompts([50])
    [tokens] = token_ids(run(llm, [prompt], greedy(20)))
    assert llm.model(np.array(prompt + tokens))[49:-1].argmax(axis=1).tolist() == tokens
