"""Closing at the token limit cuts free text, and leaves later values to the model."""

import json
import random
import re
import typing

import pytest

from jaxllm import SamplingParams
from jaxllm.sampling_params import RequestOutputKind
from tests.replies.support import scripted as writing
from tests.structured.support import conforms, constrained, samples
from tests.support import assert_idle

pydantic = pytest.importorskip("pydantic")

LABELS = ["no", "contradiction", "entailment"]
TEXT, LABEL = {"type": "string"}, {"enum": LABELS}


def record(required=True, **properties):
    needed = list(properties) if required else []
    return {"type": "object", "properties": properties, "required": needed}


def scripted(llm, words, budget, **constraint):
    """Runs a model that writes each word in turn, in an output that has run out once already.

    It repeats a word that ends in ~ while it may.
    """
    tokenizer = llm.get_tokenizer()
    params = constrained(budget, **constraint)
    generation = llm._core.input_processor.generation
    rules = generation.factory(params, None, {}).options.rules
    guide, output = rules.guide(budget), []
    guide.place = guide.place._replace(force_closed=True)
    for word in words:
        ids = tokenizer.encode(word.removesuffix("~"), add_special_tokens=False)
        for token in ids * (budget if word.endswith("~") else 1):
            if not guide.take(token, budget - len(output)):
                assert word.endswith("~"), f"{word!r} after {tokenizer.decode(output)!r}"
                break
            output.append(token)
    assert guide.conforms(output) and len(output) <= budget
    return guide.answer_text(output)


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
    text = scripted(llm, words, budget, **constraint)
    assert text.endswith(words[-1]) and text.count(words[-2 - (len(words) > 3)][-2]) > 3


def test_text_that_nothing_follows_may_take_all_the_room(llm):
    words = ['{"answer":"no","why":"', "x~", '"}']
    text = scripted(llm, words, 60, json=record(answer=LABEL, why=TEXT))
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
def test_an_output_that_just_fits_is_left_alone(llm, schema, text):
    length = len(llm.get_tokenizer().encode(text, add_special_tokens=False))
    script = {"temperature": 0, "logits_processors": [writing(llm, text)]}
    exact, ended = samples(llm, [constrained(length + n, 0, script, json=schema) for n in (0, 1)])
    assert (exact.text, exact.force_closed, exact.finish_reason) == (text, False, "length")
    assert (ended.text, ended.force_closed, ended.finish_reason) == (text, False, "stop")


REASONED = record(why=TEXT, answer=LABEL) | {"additionalProperties": False}


def talkative(llm, budget, seed, **sampling):
    """Returns params under which a string goes on for some tens of tokens."""
    quote = llm.get_tokenizer().convert_tokens_to_ids('"')
    return constrained(budget, seed, {"logit_bias": {quote: 2}, **sampling}, json=REASONED)


def test_a_limit_of_the_models_own_length_changes_nothing(llm):
    own = samples(llm, [talkative(llm, 500, seed) for seed in range(12)])
    assert not any(sample.force_closed for sample in own)
    limits = [talkative(llm, len(sample.token_ids), seed) for seed, sample in enumerate(own)]
    assert samples(llm, limits) == own


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"speculative_config": {"method": "ngram"}},
        {"num_gpu_blocks_override": 7, "max_model_len": 64},
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", [RequestOutputKind.DELTA, RequestOutputKind.CUMULATIVE])
def test_a_stream_never_shows_what_is_taken_back(babbler, llm, options, kind):
    reports = {"logprobs": 1, "hidden_states": [-1], "repetition_penalty": 1.5, "n": 2}
    reports["logit_bias"] = {}
    params = [talkative(llm, 20, seed, output_kind=kind, **reports) for seed in range(4)]
    whole, shown = samples(llm, params), {}
    assert sum(sample.force_closed for sample in whole) > 2
    for output in babbler(**options).stream([[0]] * 4, params):
        for sample in output.outputs:
            final = whole[(key := 2 * output.prompt_index + sample.index)]
            text, ids = shown.get(key, ("", [])) if kind is RequestOutputKind.DELTA else ("", [])
            shown[key] = text, ids = text + sample.text, ids + sample.token_ids
            assert final.text.startswith(text) and final.token_ids[: len(ids)] == ids
            states = (sample.hidden_states or {-1: []})[-1]
            assert len(sample.logprobs) == len(states) == len(sample.token_ids)
    assert [shown[n] for n in range(8)] == [(each.text, each.token_ids) for each in whole]
    assert_idle(babbler(**options))


def test_after_the_cut_the_model_and_its_penalties_see_only_what_was_kept(llm):
    ids = llm.get_tokenizer().convert_tokens_to_ids(list("abcdefghijABCDEFGHIJ"))
    options = {"temperature": 0, "repetition_penalty": 9.0, "logprobs": 0}
    options |= {"logit_bias": dict.fromkeys(ids[:10], 50), "allowed_token_ids": ids}
    [cut] = samples(llm, constrained(30, 0, options, regex="[a-j]*[A-J][a-jA-J]{5}"))
    assert cut.force_closed and re.fullmatch("[a-j]{15,}[A-J][a-j]{5}", cut.text)
    kept = re.search("[A-J]", cut.text).end()
    [rest] = samples(
        llm, constrained(9, 0, options, regex="[a-jA-J]{5}"), [0, *cut.token_ids[:kept]]
    )
    assert rest.text == cut.text[kept:]


def test_an_unlisted_key_never_comes_twice(llm):
    def pairs(items):
        assert len(dict(items)) == len(items), items
        counts.append(len(items))

    comma = llm.get_tokenizer().convert_tokens_to_ids(",")
    keys = {"type": "object", "propertyNames": {"pattern": "^[ab]{1,2}$"}}
    schema, counts = keys | {"additionalProperties": {"anyOf": [keys, {"const": 1}]}}, []
    for budget in 24, 90:
        options = {"n": 16, "logit_bias": {comma: 3}}
        for sample in samples(llm, constrained(budget, 0, options, json=schema)):
            json.loads(sample.text, object_pairs_hook=pairs)
    assert max(counts) > 3


def test_an_output_says_that_it_is_cut_or_that_its_class_rejects_it(llm, caplog):
    class Even(pydantic.BaseModel):
        n: typing.Literal[1, 2]

        @pydantic.field_validator("n")
        @classmethod
        def even(cls, n):
            assert n == 2, "it is odd"
            return n

    outputs = samples(llm, constrained(60, sampling={"n": 12}, json=Even))
    found = {(json.loads(each.text)["n"], "it is odd" in str(each.parse_error)) for each in outputs}
    assert found == {(1, True), (2, False)} and "their class rejects them" in caplog.text
    [cut] = samples(llm, constrained(3, grammar="start: /[ab]{99}/"))
    assert "does not conform" in cut.parse_error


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


def test_a_stop_string_in_the_last_token_that_fits_ends_the_output(llm):
    def sample(limit):
        options = {"stop": ["name"], "logits_processors": [writing(llm, "yes. name")]}
        return samples(llm, constrained(limit, 0, options, regex=r"[a-z]+\. ([a-z]+ [a-z]+\.)?"))

    [roomy] = sample(99)
    assert roomy.stop_reason == "name" and sample(len(roomy.token_ids)) == [roomy]
