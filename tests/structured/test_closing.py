"""Closing at the token limit cuts free text, and leaves later values to the model."""

import json
import random
import re

import pytest

from jaxllm import SamplingParams
from tests.structured.support import conforms, constrained, samples

pydantic = pytest.importorskip("pydantic")

LABELS = ["no", "contradiction", "entailment"]
TEXT, LABEL = {"type": "string"}, {"enum": LABELS}


def record(required=True, **properties):
    needed = list(properties) if required else []
    return {"type": "object", "properties": properties, "required": needed}


def scripted(llm, words, budget, **constraint):
    """Runs a model that writes each word in turn. It repeats a word that ends in ~ while it may."""
    tokenizer = llm.get_tokenizer()
    params = constrained(budget, **constraint)
    generation = llm._core.input_processor.generation
    rules = generation.factory(params, None, {}).options.rules
    guide, output = rules.guide(budget), []
    pieces = guide.constraint.vocabulary.pieces
    for word in words:
        ids = tokenizer.encode(word.removesuffix("~"), add_special_tokens=False)
        for token in ids * (budget if word.endswith("~") else 1):
            offered, _ = guide.offer(output, left := budget - len(output))
            assert left and offered[token // 8] >> token % 8 & 1
            if not guide.take(token, left):
                assert word.endswith("~"), (
                    f"{word!r} was refused after {tokenizer.decode(output)!r}"
                )
                break
            output.append(token)
    assert guide.conforms(output)
    return b"".join(pieces[token] for token in output).decode(), guide.place.steered


RAMBLE = ['{"why": "', "x~", '", "answer": ']


@pytest.mark.parametrize("budget", [70, 71, 200])
@pytest.mark.parametrize(
    ("constraint", "words"),
    [
        ({"json": record(why=TEXT, answer={"type": "integer"})}, [*RAMBLE, "-9876543210}"]),
        ({"json": record(why=TEXT, answer={"type": "number"})}, [*RAMBLE, "3.14159265}"]),
        ({"json": record(why=TEXT, answer=LABEL)}, [*RAMBLE, '"contradiction"}']),
        ({"json": record(why=TEXT, answer=TEXT)}, [*RAMBLE, '"Ouagadougou"}']),
        ({"json": record(False, why=TEXT, answer=LABEL)}, [*RAMBLE, '"contradiction"}']),
        ({"json": record(why=TEXT, answer={"type": ["null", "string"]})}, [*RAMBLE, '"Ulm"}']),
        ({"json": record(why=TEXT | {"maxLength": 999}, answer=LABEL)}, [*RAMBLE, '"entailment"}']),
        ({"json": record(why=TEXT, answer=record(n=LABEL))}, [*RAMBLE, '{"n": "entailment"}}']),
        (
            {"json": record(why={"type": "array", "items": {"const": 7}}, answer=LABEL)},
            ['{"why": [7', ",7~", '], "answer": "contradiction"}'],
        ),
        (
            {"json": record(why=TEXT, answer={"type": "array", "items": record(n=LABEL, s=TEXT)})},
            [*RAMBLE, '[{"n": "entailment", "s": "Ulm"}]}'],
        ),
        (
            {"json": record(why=TEXT, answer={"type": "array", "items": {"type": "integer"}})},
            [*RAMBLE, "[12, 345, 6789]}"],
        ),
        ({"grammar": 'root ::= t "=" [0-9]+\nt ::= [a-z] t | ""'}, ["x~", "=1234567"]),
        ({"regex": r"[^\n]*\nAnswer: -?\d+"}, ["x~", "\nAnswer: -1234567"]),
        ({"regex": r"(?s).*=> (no|contradiction)"}, ["x~", "=> contradiction"]),
        ({"grammar": 'root ::= [a-z]* ":" ("no" | "contradiction")'}, ["x~", ":contradiction"]),
    ],
)
def test_free_text_is_cut_while_the_later_value_still_fits(llm, constraint, words, budget):
    text, steered = scripted(llm, words, budget, **constraint)
    assert steered and text.endswith(words[-1]) and text.count(words[-2 - (len(words) > 3)][-2]) > 3


def test_text_that_nothing_follows_may_take_all_the_room(llm):
    words = ['{"answer":"no","why":"', "x~", '"}']
    text, _ = scripted(llm, words, 60, json=record(answer=LABEL, why=TEXT))
    assert len(llm.get_tokenizer().encode(text, add_special_tokens=False)) >= 59


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        (record(a={"type": "integer"}, b=LABEL), '{"a": 123456, "b": "no"}'),
        ({"type": "array", "items": {"type": "integer"}}, "[1, 2, 3]"),
        ({"type": "object"}, '{"a": 1, "b": 2}'),
        (
            {"type": "array", "items": record(name=TEXT, a={"type": "integer"})},
            '[{"name": "Al", "a": 30}, {"name": "Bo", "a": 25}]',
        ),
    ],
)
def test_a_short_output_that_fits_is_left_alone(llm, schema, text):
    budget = len(llm.get_tokenizer().encode(text, add_special_tokens=False)) + 6
    assert scripted(llm, [text], budget, json=schema) == (text, False)


def test_force_closed_is_true_exactly_when_the_limit_changed_the_output(llm):
    rng, kinds = random.Random(0), set()
    schema = record(a=TEXT | {"maxLength": 6}, b={"type": "boolean"}) | {"maxProperties": 2}
    for backend in "llguidance", "xgrammar":
        pytest.importorskip(backend)
        budgets = [rng.randint(8, 20) for _ in range(24)]
        options = {"json": schema, "backend": backend}
        free = samples(llm, [constrained(400, seed, **options) for seed in range(24)])
        tight = samples(llm, [constrained(n, seed, **options) for seed, n in enumerate(budgets)])
        for roomy, cut in zip(free, tight, strict=True):
            assert conforms(schema, cut.text) and not roomy.force_closed
            assert cut.force_closed == (cut.token_ids != roomy.token_ids[: len(cut.token_ids)])
            kinds.add(cut.force_closed)
    assert kinds == {True, False}
    assert not samples(llm, SamplingParams(max_tokens=2))[0].force_closed


def test_a_second_draw_is_as_fair_as_the_first(llm):
    ids = llm.get_tokenizer().convert_tokens_to_ids(list("Aab"))
    [report] = samples(llm, SamplingParams(max_tokens=1, logprob_token_ids=ids))
    bias = {token: -report.logprobs[0][token].logprob for token in ids}
    bias[ids[2]] += 3  # It is drawn first nearly always, and has no room.
    options = {"n": 600, "logit_bias": bias, "allowed_token_ids": ids}
    texts = [s.text for s in samples(llm, constrained(1, 0, options, choice=["A", "a", "bbbb"]))]
    assert abs(texts.count("a") - 300) < 45 and texts.count("a") + texts.count("A") == 600


def test_classes_and_tools_get_only_the_keys_that_they_list(llm):
    class Closed(pydantic.BaseModel):
        a: bool | None = None

    class Open(pydantic.BaseModel, extra="allow"):
        a: bool

    def keys(**constraint):
        outputs = samples(llm, constrained(40, sampling={"n": 16}, **constraint))
        return {key for output in outputs for key in json.loads(re.sub("^<|>$", "", output.text))}

    def tool(schema):
        content = {"type": "json_schema", "json_schema": schema}
        return {"format": {"type": "tag", "begin": "<", "content": content, "end": ">"}}

    schema = record(a={"type": "boolean"})
    assert keys(json=Closed) == keys(structural_tag=tool(schema)) == {"a"}
    assert keys(json=Open) > {"a"}
    assert keys(structural_tag=tool(schema | {"additionalProperties": True})) > {"a"}
