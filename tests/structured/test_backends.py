"""Each backend, and the grammars that choose between them."""

import json
import random
import re
import subprocess
import sys

import pytest

from jaxllm.exceptions import VLLMValidationError
from jaxllm.structured import backends
from tests.structured.support import conforms, constrained, random_schema, samples

BACKENDS = ["llguidance", "xgrammar", "outlines"]
RECORD = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "pattern": "^[a-z]+$", "maxLength": 3},
        "size": {"type": "integer", "minimum": -40, "maximum": 300, "multipleOf": 7},
        "tags": {"type": "array", "items": {"enum": ["a", "b", 1]}, "uniqueItems": True},
    },
    "required": ["name", "size"],
    "additionalProperties": False,
}
SUMS = """
# Left-recursive, and with a rule that could swallow what follows it.
root ::= sum "=" word "s"
sum  ::= sum ("+" | "\\x2d") atom | atom
atom ::= [0-9]{1,2} |
         "(" sum ")"
word ::= [a-s]*
"""


def is_sum(text):
    left, _, word = text.partition("=")
    while (inner := re.sub(r"\(\d\d?([+-]\d\d?)*\)", "0", left)) != left:
        left = inner
    return bool(re.fullmatch(r"\d\d?([+-]\d\d?)*", left) and re.fullmatch("[a-s]*s", word))


@pytest.mark.parametrize("backend", BACKENDS)
def test_each_backend_enforces_schemas_regexes_and_choices(either, backend):
    def texts(**constraint):
        params = constrained(40, sampling={"n": 24}, backend=backend, **constraint)
        return {sample.text for sample in samples(either, params)}

    assert all(conforms(RECORD, text) for text in texts(json=RECORD))
    assert all(
        re.fullmatch(r"(?!a)[a-c日]{2,6}\.[^a]", t) for t in texts(regex=r"(?!a)[a-c日]{2,6}\.[^a]")
    )
    assert texts(choice=["yes", "yesterday", "", "é"]) == {"yes", "yesterday", "", "é"}


def test_xgrammar_and_llguidance_allow_the_same_tokens_so_a_seed_gives_the_same_output(llm):
    # No count is above 4, so neither backend leaves anything to a second draw.
    number = {"type": "integer", "minimum": 5, "maximum": 999}
    schema = {"type": "object", "properties": {"a": number}, "additionalProperties": False}
    compact = {"json": schema, "disable_any_whitespace": True}
    for constraint in (compact, {"regex": r"\w+@[^@]{3}"}, {"grammar": SUMS}):
        first, second = (
            [
                s.token_ids
                for s in samples(llm, constrained(30, 0, {"n": 8}, backend=name, **constraint))
            ]
            for name in BACKENDS[:2]
        )
        assert first == second


@pytest.mark.slow
def test_random_schemas_on_xgrammar(llm):
    rng, ran = random.Random(9), 0
    for _ in range(60):
        schema = random_schema(rng)
        try:
            outputs = samples(llm, constrained(120, 0, {"n": 2}, json=schema, backend="xgrammar"))
        except VLLMValidationError as error:
            assert "xgrammar" not in str(error)
            continue
        ran += 1
        assert all(conforms(schema, output.text) for output in outputs), schema
    assert ran > 40


@pytest.mark.parametrize("backend", BACKENDS[:2])
def test_gbnf_is_closed_in_time(llm, backend):
    eager = {"logit_bias": {llm.get_tokenizer().convert_tokens_to_ids("("): 5}}
    outputs = samples(
        llm, [constrained(n, n, eager, grammar=SUMS, backend=backend) for n in range(3, 40)]
    )
    assert all(is_sum(output.text) for output in outputs)
    assert any("(" in output.text for output in outputs)


@pytest.mark.parametrize(
    "grammar",
    [
        'start: "<" item ("," item)* ">"\nitem: /[ab]/',
        'list: "<" ITEM ("," ITEM)* ">"  // Not ::=\nITEM: /[ab]/',
        'root ::= items ">"\nitems ::= more [ab]\nmore ::= items "," | "<"',
    ],
    ids=["lark", "lark without start", "indirect left recursion"],
)
def test_other_grammars_conform_when_they_stop_and_warn_when_cut(llm, caplog, grammar):
    outputs = samples(llm, constrained(6, sampling={"n": 32}, grammar=grammar))
    wrong = [output for output in outputs if not re.fullmatch("<[ab](,[ab])*>", output.text)]
    assert 0 < len(wrong) < 32
    assert {output.finish_reason for output in wrong} == {"length"}
    assert f"{len(wrong)} were cut off" in caplog.text


def test_a_lark_grammar_can_name_a_special_token(llm):
    params = constrained(sampling={"skip_special_tokens": False}, grammar='start: "a" <s> "b"')
    assert samples(llm, params)[0].text == "a<s>b"


@pytest.mark.parametrize("style", ["old", "new"])
def test_a_structural_tag_constrains_only_what_follows_a_trigger(llm, style):
    tag = {"begin": "@f(", "end": ")"}
    spec = {"structures": [tag | {"schema": RECORD}], "triggers": ["@"]}
    if style == "new":
        tags = [tag | {"type": "tag", "content": {"type": "json_schema", "json_schema": RECORD}}]
        spec = {
            "type": "structural_tag",
            "format": {"type": "triggered_tags", "triggers": ["@"], "tags": tags},
        }
    eager = {"n": 16, "logit_bias": {llm.get_tokenizer().convert_tokens_to_ids("@"): 4}}
    texts = [
        s.text
        for s in samples(llm, constrained(100, sampling=eager, structural_tag=json.dumps(spec)))
    ]
    calls = [call for text in texts for call in text.split("@")[1:]]
    assert len(calls) > 10
    assert not all(text.startswith("@") for text in texts)
    assert all(conforms(RECORD, re.match(r"f\((.*?)\)", call, re.S)[1]) for call in calls)


def test_a_structural_tag_made_of_parts(llm):
    thought = {"type": "tag", "begin": "<t>", "content": {"type": "any_text"}, "end": "</t>"}
    answers = [{"type": "const_string", "value": "no"}, {"type": "regex", "pattern": "[0-9]+"}]
    parts = [thought, {"type": "or", "elements": answers}, {"type": "const_string", "value": "1"}]
    spec = {"type": "structural_tag", "format": {"type": "sequence", "elements": parts}}
    for sample in samples(llm, constrained(20, sampling={"n": 8}, structural_tag=spec)):
        assert re.fullmatch("(?s)<t>.+</t>(no|[0-9]+)1", sample.text)


@pytest.mark.parametrize(
    ("installed", "kind", "recursive", "chosen"),
    [
        ("llguidance xgrammar outlines_core", "grammar", True, "llguidance"),
        ("xgrammar outlines_core", "json", False, "xgrammar"),
        ("outlines_core", "regex", False, "outlines"),
        ("outlines_core", "json", True, "llguidance"),  # Whose loading then says to install it.
        ("xgrammar", "structural_tag", False, "llguidance"),
    ],
)
def test_auto_picks_by_constraint_among_those_installed(
    monkeypatch, installed, kind, recursive, chosen
):
    monkeypatch.setattr("importlib.util.find_spec", installed.split().__contains__)
    assert backends.choose("auto", kind, recursive=recursive) == chosen


def test_long_chains_of_rules_do_not_overflow_a_stack(llm):
    names = [f"field{n}" for n in range(3000)]
    schema = {"type": "object", "properties": {name: {"type": "null"} for name in names}}
    chain = "\n".join(f'r{n} ::= "a" r{n + 1} | "b"' for n in range(3000))
    gbnf_chain = f'root ::= r0\n{chain}\nr3000 ::= "b"'
    lark_chain = gbnf_chain.replace(" ::=", ":")
    params = [
        constrained(9, json=schema),
        *(constrained(99, grammar=g) for g in (gbnf_chain, lark_chain)),
    ]
    first, *others = samples(llm, params)
    assert conforms(schema, first.text)
    assert all(re.fullmatch("a*b", other.text) for other in others)


def test_the_engine_imports_no_backend_and_no_validator_until_a_constraint_needs_one():
    names = {"llguidance", "xgrammar", "outlines_core", "jsonschema"}
    code = f"import sys, jaxllm.llm; print({names} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_a_missing_backend_names_its_package(babbler, monkeypatch):
    monkeypatch.setitem(sys.modules, "outlines_core", None)
    monkeypatch.delitem(sys.modules, "jaxllm.structured.backends.outlines", raising=False)
    with pytest.raises(VLLMValidationError, match="pip install outlines-core"):
        samples(babbler(guided_decoding_backend="outlines"), constrained(regex="a"))
