"""Each family's logprobs for prompts with pictures, against transformers."""

import pytest

from jaxllm import LLM
from tests import support
from tests.images.support import FAMILIES, picture, scoring, with_pictures
from tests.support import run

_USUAL = "idefics3", "gemma3"


def mixed(own):
    """Two pictures of odd sizes in a prompt, the same two the other way round, and plain text."""
    wide, tall, small = picture(67, 41), picture(29, 53), picture(11, 9)
    both = f"Is\n{own.mark}\n like {own.mark}, or is it not?"
    return [
        with_pictures(both, wide, tall),
        "No picture is in this prompt at all.",
        with_pictures(both, tall, wide),
        with_pictures(f"{own.mark}", small),
        with_pictures(f"Is\n{own.mark}\n a tree?", wide),
    ]


def check_chunked_cached_and_preempted(own, tolerance=2e-4, **options):
    prompts = mixed(own)
    longest = max(len(own.inputs(prompt)[0]) for prompt in prompts)
    pages = (longest + 24) // 16 + 1
    llm = own.llm(num_gpu_blocks_override=pages, max_model_len=16 * pages, **options)
    llm.enqueue(prompts, scoring(8), priority=1)
    for steps in 2, 6:  # An urgent prompt takes all pages: amid a picture, and later after one.
        for _ in range(steps):
            llm._core.lock.run(llm._core.step)
        run(llm, [steps] * (16 * pages - 2), scoring(1))
    own.check(prompts, llm.wait_for_completion(use_tqdm=False), tolerance)
    assert llm._core.scheduler.preemptions >= 2
    run(llm, prompts[0], scoring(1))
    own.check(prompts[:1], again := run(llm, prompts[0], scoring()), tolerance)
    assert again[0].num_cached_tokens >= len(again[0].prompt_token_ids) - 16
    support.assert_idle(llm)


@pytest.mark.parametrize(
    "name", [name if name in _USUAL else support.slow_case(name) for name in FAMILIES]
)
def test_logprobs_match_when_chunked_cached_and_preempted(family, name):
    check_chunked_cached_and_preempted(family(name))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3", "gemma4-moe", "qwen3_vl"])
def test_default_steps_that_end_before_a_picture(family, name):
    own, longer = family(name), {"max_position_embeddings": 1024}
    llm = LLM(own.folder, dtype="float32", max_model_len=1024, hf_overrides=longer)
    long = [with_pictures(f"{letter * 900}{own.mark}?", picture(40, 30)) for letter in "xy"]
    prompts = ["A question", *long]
    own.check(prompts, run(llm, prompts, scoring()), tolerance=1e-3)
