"""Each size that a user controls has a limit, which docs/memory.md states."""

import itertools

import pytest

from jaxllm import SamplingParams
from jaxllm.engine.text.prompts import plainly_longer
from jaxllm.sampling_params import BeamSearchParams
from tests.support import greedy, run


@pytest.mark.parametrize(
    ("name", "entry", "most"),
    [
        ("stop", "x", 1024),
        ("bad_words", "x", 65536),
        ("stop_token_ids", 1, 2**20),
        ("allowed_token_ids", 1, 2**20),
        ("logprob_token_ids", 1, 2048),
        ("logits_processors", print, 64),
        ("hidden_states", 0, 1024),
        ("prompt_hidden_states", 0, 1024),
    ],
)
def test_a_list_may_reach_its_limit_and_is_read_no_further(name, entry, most):
    assert len(getattr(SamplingParams(**{name: [entry] * most}), name)) == most
    with pytest.raises(ValueError, match=f"{name} is past its limit of {most:,}"):
        SamplingParams(**{name: itertools.repeat(entry)})


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: SamplingParams(n=16385), "16384"),
        (lambda: BeamSearchParams(1025, 1), "1024"),
        (lambda: SamplingParams(stop="x" * 4097), "4,096 characters"),
        (lambda: SamplingParams(bad_words=["x" * 4097]), "4,096 characters"),
        (lambda: SamplingParams(logit_bias=dict.fromkeys(range(2**20 + 1), 1)), "1,048,576"),
        (lambda: SamplingParams(stop=[*"x" * 1000, 3]), "strings"),
    ],
)
def test_other_sizes_are_refused_in_few_words(make, cause):
    with pytest.raises(ValueError, match=cause) as refusal:
        make()
    assert len(str(refusal.value)) < 300


@pytest.mark.parametrize(("unit", "kind"), [("é", "bytes"), ([1, 2], "tokens")])
def test_a_huge_prompt_is_refused_before_it_is_tokenised(tiny, unit, kind):
    with pytest.raises(ValueError, match=f"index 1.*16,777,216 {kind}"):
        run(tiny, [[1], unit * (2**23 + 1)], greedy(1, truncate_prompt_tokens=5))


def test_a_long_text_is_refused_from_its_start_unless_it_is_to_be_cut(llm):
    text = "Hello world. " * 2**15
    with pytest.raises(ValueError, match=r"index 1.*more than 1024 tokens.*truncate_prompt_tokens"):
        run(llm, ["Hi", text], greedy(1))
    [output] = run(llm, text, greedy(1, truncate_prompt_tokens=4))
    assert output.prompt_token_ids == llm.get_tokenizer().encode(" Hello world. ")


def test_a_long_text_of_few_tokens_is_not_refused(llm):
    tokenizer, text = llm.get_tokenizer(), (" " + "-" * 64) * 2**13
    assert not plainly_longer(tokenizer, text, len(tokenizer.encode(text)))
