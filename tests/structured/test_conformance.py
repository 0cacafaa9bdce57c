"""Whatever the constraint and the budget, an output conforms, or a warning says that none fits."""

import json
import random
import re

import pytest
from transformers.convert_slow_tokenizer import bytes_to_unicode

from jaxllm.exceptions import VLLMValidationError
from tests.structured.support import (
    conforms,
    constrained,
    random_anchored_regex,
    random_schema,
    samples,
)

ROOMY = 120


def accepted(llm, candidates):
    for params in candidates:
        try:
            llm.llm_engine.add_request("trial", [0], params)
        except VLLMValidationError as error:
            assert re.search("unsatisfiable|The keyword", str(error))
        else:
            llm.llm_engine.abort_request("trial")
            yield params


def check(llm, caplog, kind, sources, judge, **options):
    """Runs each with room to spare, with the tokens that this took, and with a random few."""
    rng = random.Random(0)
    roomy = list(
        accepted(
            llm,
            (constrained(ROOMY, seed, **{kind: s}, **options) for seed, s in enumerate(sources)),
        )
    )
    assert len(roomy) > 0.6 * len(sources)
    sources = [getattr(params.structured_outputs, kind) for params in roomy]
    outputs = samples(llm, roomy)
    for source, output in zip(sources, outputs, strict=True):
        assert judge(source, output.text), (source, output)

    def again(budgets):
        for params, budget in zip(roomy, budgets, strict=True):
            params.max_tokens = budget
        return list(zip(sources, outputs, samples(llm, roomy), strict=True))

    ended = [
        (o, same)
        for _, o, same in again([len(o.token_ids) for o in outputs])
        if o.finish_reason == "stop"
    ]
    assert all((same.token_ids != output.token_ids) == same.force_closed for output, same in ended)
    assert sum(same.force_closed for _, same in ended) < len(ended) / 2
    caplog.clear()
    short = again(budgets := [rng.randint(1, 24) for _ in roomy])
    for budget, (source, longer, output) in zip(budgets, short, strict=True):
        # The roomy output conforms, so failure needs a budget in which that cannot be spelled.
        assert (
            judge(source, output.text) or fewest_tokens(llm.get_tokenizer(), longer.text) > budget
        )
    failed = [output for source, _, output in short if not judge(source, output.text)]
    assert len(failed) < len(short) / 3
    assert all(output.finish_reason == "length" for output in failed)
    counts = re.findall(r"(\d+) do not conform, because no conforming output fits", caplog.text)
    assert sum(map(int, counts)) >= len(failed)
    assert "closed by force" in caplog.text
    assert "dead end" not in caplog.text


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 4))]
)
def test_random_schemas(either, caplog, seed):
    rng = random.Random(seed)
    check(either, caplog, "json", [random_schema(rng) for _ in range(60)], conforms)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 4))]
)
def test_random_regexes(either, caplog, seed):
    rng = random.Random(seed)
    patterns = [f"{random_anchored_regex(rng)}(,[a-z]+){{0,9}}" for _ in range(60)]
    check(either, caplog, "regex", patterns, re.fullmatch)


def fewest_tokens(tokenizer, text):
    """Counts the tokens of the shortest spelling, from the vocabulary's entries alone."""
    entries = tokenizer.get_vocab().keys() - set(tokenizer.all_special_tokens)
    if "Ġ" in entries:
        byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
        pieces = {bytes(map(byte_of.get, entry)) for entry in entries}
    else:
        pieces = {
            bytes.fromhex(e[3:5]) if re.fullmatch("<0x..>", e) else e.replace("▁", " ").encode()
            for e in entries
        }
    data, fewest = text.encode(), [0]  # For each prefix.
    for end in range(1, len(data) + 1):
        fewest.append(1 + min(fewest[start] for start in range(end) if data[start:end] in pieces))
    return fewest[-1]


@pytest.mark.parametrize("budget", range(1, 9))
def test_a_choice_is_met_as_soon_as_the_tokenizer_can_spell_one(either, caplog, budget):
    options = ["yesterday yesterday", "zqxj", " 🙂\ufffd"]
    needed = {option: fewest_tokens(either.get_tokenizer(), option) for option in options}
    assert min(needed.values()) > 1 and max(needed.values()) <= 8  # The budgets cover every case.
    evenly = {"n": 24, "temperature": 50}
    outputs = samples(either, constrained(budget, sampling=evenly, choice=options))
    texts = {output.text for output in outputs}
    if fitting := {option for option in options if needed[option] <= budget}:
        assert texts == fitting
        assert "do not conform" not in caplog.text
    else:
        assert texts.isdisjoint(options)
        assert {output.finish_reason for output in outputs} == {"length"}
        assert "24 do not conform, because no conforming output fits" in caplog.text


def test_the_model_still_chooses_values_while_it_is_closed(llm):
    fields = {"why": {"type": "string", "pattern": "^[ab ]+$"}, "sure": {"enum": [1, 2, 3]}}
    schema = {
        "type": "object",
        "properties": fields,
        "required": [*fields],
        "additionalProperties": False,
    }
    rambling = {"n": 32, "logit_bias": {llm.get_tokenizer().convert_tokens_to_ids("a"): 20}}
    outputs = samples(llm, constrained(40, sampling=rambling, json=schema))
    assert all(conforms(schema, output.text) for output in outputs)
    closed = [output for output in outputs if output.finish_reason == "length"]
    assert {json.loads(output.text)["sure"] for output in closed} == {1, 2, 3}


def test_the_context_is_a_budget_too(llm):
    params = constrained(None, sampling={"n": 8}, regex=r"a{30,}b")
    outputs = samples(llm, params, prompt=[5] * 480)
    assert all(re.fullmatch(r"a{30,}b", output.text) for output in outputs)


def test_close_on_length_false_cuts_the_output_that_a_longer_budget_gives(llm, caplog):
    whole, cut = samples(
        llm, [constrained(n, regex=r"[ab]{60}\.", close_on_length=False) for n in (70, 9)]
    )
    assert (cut.token_ids, cut.finish_reason) == (whole.token_ids[:9], "length")
    assert caplog.messages == [
        "Constrained outputs: 1 were cut off and do not conform. Raise max_tokens or max_model_len."
    ]


def test_a_call_warns_once_with_the_count(llm, caplog):
    outputs = samples(llm, [constrained(8, seed, regex=r"[^!]*!") for seed in range(20)])
    closed = sum(output.finish_reason == "length" for output in outputs)
    [message] = caplog.messages
    assert closed > 10
    assert f"{closed} ran out of tokens and were closed by force" in message
