"""Text that a constraint fixes has the tokenizer's spelling."""

import random

import jax.numpy as jnp
import pytest

from tests.structured.support import constrained, samples
from tests.support import run

LEVELS = {"enum": ["very_uncertain", "moderate", "confident"]}
VERDICT = {
    "properties": {"verdict": {"enum": ["positive", "negative"]}, "confidence_level": LEVELS},
    "required": ["verdict", "confidence_level"],
    "additionalProperties": False,
    "type": "object",
}


@pytest.mark.parametrize(
    "constraint",
    [
        {"json": VERDICT, "disable_any_whitespace": True},
        {"json": VERDICT, "disable_any_whitespace": True, "backend": "xgrammar"},
        {"choice": ["Antidisestablishmentarian", "Neutral", "naïveté"]},
        {"regex": "Confidence level: (high|uncertain)"},
        {"grammar": 'start: "Confidence level: uncertain."'},
    ],
    ids=["json", "xgrammar", "choice", "regex", "lark"],
)
def test_even_random_draws_spell_as_the_tokenizer_does(smol, constraint):
    pytest.importorskip(constraint.get("backend", "llguidance"))
    params = constrained(40, 0, {"n": 6, "temperature": 50}, **constraint)
    for sample in run(smol, "Give the sentiment as JSON.\n", params)[0].outputs:
        usual = smol.get_tokenizer().encode(sample.text, add_special_tokens=False)
        assert sample.token_ids[:-1] == usual, sample.text


def test_the_tokenizers_spelling_of_a_conforming_text_is_never_masked(llm, gpt2):
    rng, words = random.Random(0), ["a", "ab", " yes", "yesterday", "name", '":', "é", "-", "12"]
    for engine in [llm, gpt2] * 100:
        options = ["".join(rng.choices(words, k=3)) for _ in range(3)]
        ending = rng.choice(["", "day", "s 1"])
        regex = f"({'|'.join(options)})[a-z 0-9]*" if ending else "|".join(options)
        factory = engine._core.input_processor.factory(constrained(regex=regex))
        guide = factory.options.rules.guide(64)
        ids = engine.get_tokenizer().encode(options[0] + ending, add_special_tokens=False)
        for count, token in enumerate(ids):
            mask, _ = guide.offer(ids[:count], 64)
            assert mask[token // 8] >> token % 8 & 1 and guide.take(token, 64), (regex, ending)


def test_a_request_that_forbids_the_usual_tokens_gets_another_spelling(llm):
    tokenizer = llm.get_tokenizer()
    [usual, *_] = tokenizer.encode("yesterday", add_special_tokens=False)
    assert len(tokenizer.decode([usual])) > 1
    for forbidding in (
        {"allowed_token_ids": tokenizer.convert_tokens_to_ids(list("yesterday"))},
        {"logit_bias": {usual: -100}},
        {"bad_words": [tokenizer.decode([usual])]},
        {"logits_processors": [lambda _, logits: logits.at[usual].set(-jnp.inf)]},
    ):
        [sample] = samples(llm, constrained(20, 0, forbidding, choice=["yesterday"]))
        assert sample.text == "yesterday" and usual not in sample.token_ids
