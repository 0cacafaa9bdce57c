"""Constraints with speculation: forced text is drafted, and no draft changes an output."""

import json

import jsonschema
import pytest

from jaxllm import LLM, SamplingParams
from jaxllm.engine.speculation.forced import forced_guess
from jaxllm.sampling_params import StructuredOutputsParams
from tests.speculation.support import (
    assert_any_draft_gives_plain_outputs,
    assert_same,
    counters,
    plainly,
    speculating,
)
from tests.support import SMOL, greedy, run, slow_case

FIELDS = {"first_name": "string", "year_of_birth": "integer", "is_married": "boolean"}
PERSON = {
    "type": "object",
    "properties": {name: {"type": kind} for name, kind in FIELDS.items()},
    "required": list(FIELDS),
    "additionalProperties": False,
}
LARK = 'start: pair+ "."\npair: "(" start? ")" | /[ab]{1,3}/'


def asking(seed, max_tokens, **constraint):
    spec = StructuredOutputsParams(**constraint)
    return SamplingParams(seed=seed, max_tokens=max_tokens, logprobs=1, structured_outputs=spec)


@pytest.mark.parametrize(
    ("style", "backend"),
    [
        ("byte-level", "auto"),
        slow_case("sentence-piece", "auto"),
        slow_case("byte-level", "xgrammar"),
        slow_case("byte-level", "outlines"),
    ],
)
def test_drafts_change_no_constrained_output(babbler, style, backend):
    """Short budgets make the constraints refuse tokens, in the middle of drafts too."""
    options = {"max_num_batched_tokens": 32, "structured_outputs_config": {"backend": backend}}
    llm = babbler(style, **speculating(**options))
    params = [
        *(asking(n, 55 + 9 * n, json=PERSON) for n in range(4)),
        *(asking(n, 12, regex=r"[a-z ]+ yesterday: (yes|no)") for n in range(3)),
        *(asking(n, 25, grammar=LARK) for n in range(2) if backend == "auto"),
        SamplingParams(seed=0, max_tokens=60, stop=["a", "es"], min_tokens=8, bad_words=["a b"]),
    ]
    prompts = [[5, 6, 7 + n] for n in range(len(params))]
    expected = assert_any_draft_gives_plain_outputs(llm, prompts, params)
    assert any(output.outputs[0].force_closed for output in expected)
    for output in expected[:4]:
        jsonschema.validate(json.loads(output.outputs[0].text), PERSON)


@pytest.fixture(scope="module")
def smol():
    sizes = {"max_num_seqs": 8, "max_num_batched_tokens": 32, "max_model_len": 512}
    return LLM(SMOL, dtype="float32", **speculating({"method": "ngram"}), **sizes)


@pytest.mark.parametrize(
    ("written", "forced"),
    [
        ('{"', 'first_name": "'),
        ('{"first_name": "Ada",', ' "year_of_birth": '),
        ('{"first_name":"Ada","year_of_birth":1815,', '"is_married":'),
        ('{\n  "first_name": "Ada",', '\n  "year_of_birth": '),
        ('{\n  "first_name": "Ada",\n ', ' "year_of_birth": '),
        ('{"first_name": "Ada", "year_of_birth": 1815, "is_married": t', "rue"),
        ('{"first_name": "Ada,', None),
        ('{"first_name": "Ada", "year_of_birth": 18', None),
    ],
)
def test_forced_text_is_guessed_with_the_outputs_own_whitespace(smol, written, forced):
    smol.llm_engine.add_request("a", [1], asking(0, 200, json=PERSON))
    guide, tokenizer = smol._core.requests["a"].sequences[0].guide, smol.get_tokenizer()
    smol.llm_engine.abort_request(["a"])
    output = tokenizer.encode(written)
    assert all(guide.take(token, 200 - n) for n, token in enumerate(output))
    guess = forced_guess(guide, output, tokenizer.backend_tokenizer, 15)
    assert (guess and guess.tokens) == (forced and tokenizer.encode(forced))


def test_a_real_model_accepts_most_of_a_schemas_keys(smol):
    prompts = ["Ada Lovelace, who was married, was born in 1815. As JSON: "]
    params = greedy(80, structured_outputs=StructuredOutputsParams(json=PERSON))
    expected, before = plainly(smol, prompts, params), counters(smol)
    assert_same(run(smol, prompts, params), expected)
    keys = sum(len(smol.get_tokenizer().encode(name)) for name in FIELDS)
    assert (counters(smol) - before)[2] >= keys - 2


def test_the_models_own_white_space_is_drafted_the_next_time(smol):
    spec, tokenizer = StructuredOutputsParams(regex=r"(1,[ \t]){10}!"), smol.get_tokenizer()
    letters = [tokenizer.encode(letter)[0] for letter in "1,\t" * 10 + "!"]
    params = greedy(40, structured_outputs=spec, logit_bias=dict.fromkeys(letters, 100))
    accepted = []
    for prompt in "One", "Two":
        before = counters(smol)
        assert run(smol, [prompt], params)[0].outputs[0].token_ids[:-1] == letters
        accepted.append((counters(smol) - before)[2])
    assert accepted[1] > accepted[0] + 6
