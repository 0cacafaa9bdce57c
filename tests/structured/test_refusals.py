"""Bad constraints are refused at submission. The `llm` fixture checks that nothing is left."""

import functools
import json
import socket

import pytest

from jaxllm import EngineArgs, SamplingParams
from jaxllm.exceptions import VLLMValidationError
from jaxllm.sampling_params import StructuredOutputsParams
from tests.structured.support import conforms, constrained, samples


def nested(depth):
    def wrap(inner, _):
        return {"type": "object", "properties": {"a": inner}, "required": ["a"]}

    return functools.reduce(wrap, range(depth), {"type": "null"})


def at_a(schema):
    return {"json": {"type": "object", "properties": {"a": schema}}}


@pytest.mark.parametrize(
    ("constraint", "cause"),
    [
        ({"json": "{"}, "malformed"),
        ({"json": '{"maximum": NaN}'}, "NaN is not JSON"),
        ({"json": [1]}, "A schema is a JSON object"),
        ({"json": dict}, "no Pydantic model"),
        ({"json": {"enum": {1}}}, "malformed"),
        (at_a({"type": "text"}), "not valid at #/properties/a/type"),
        (at_a({"required": True}), "not valid at #/properties/a/required"),
        (
            at_a({"$ref": "https://schemas.invalid/a.json"}),
            r"'\$ref' at #/properties/a .*Nothing is fetched",
        ),
        (at_a({"$ref": "#/$defs/none"}), r"'\$ref' at #/properties/a "),
        ({"json": {"anyOf": [{"$ref": "#"}]}}, "leads back to itself"),
        ({"json": {"not": {"$ref": "#"}}}, "leads back to itself"),
        (at_a({"uniqueItems": True}), "'uniqueItems' at #/properties/a "),
        (at_a({"unevaluatedProperties": False}), "'unevaluatedProperties' at #/properties/a "),
        (at_a({"contains": {}, "maxContains": 1}), "'maxContains' at #/properties/a "),
        (at_a({"minProperties": 3}), "'minProperties' at #/properties/a "),
        (at_a({"pattern": r"(a)\1"}), "'pattern' at #/properties/a .*back-reference"),
        (at_a({"oneOf": [{"type": "integer"}, {"multipleOf": 2}]}), "'oneOf' at #/properties/a "),
        ({"json": False}, "unsatisfiable"),
        ({"json": {"type": "integer", "minimum": 1.2, "maximum": 1.8}}, "unsatisfiable"),
        ({"json": {"type": "string", "pattern": "^a{5}$", "maxLength": 3}}, "unsatisfiable"),
        ({"json": {"type": "array", "minItems": 1, "items": {"$ref": "#"}}}, "unsatisfiable"),
        ({"json": nested(65)}, "nested over 128 deep"),
        ({"json": "[" * 100_000}, "nested too deeply"),
        ({"json": {"description": "a" * 2**20}}, "over 1048576 characters"),
        ({"json": {"allOf": [{"anyOf": [{"minimum": 1}, {"minimum": 2}]}] * 40}}, "multiplies out"),
        ({"json": {}, "whitespace_pattern": "x?"}, "whitespace_pattern may match only"),
        ({"regex": "[a"}, "not valid in Python"),
        ({"regex": r"[^\s\S]"}, "unsatisfiable"),
        ({"regex": "(?=a)b"}, "unsatisfiable"),
        ({"regex": "a" * 20_001}, "over 20000 characters"),
        ({"choice": ["\ud800"]}, "malformed"),
        ({"grammar": 'top ::= "a"'}, "no rule named root"),
        ({"grammar": "root ::= other"}, "no rule defines on line 1"),
        ({"grammar": 'root ::= ("a"'}, "unclosed bracket"),
        ({"grammar": 'root ::= "a" root'}, "unsatisfiable"),
        ({"grammar": "start: missing"}, "llguidance says"),
        ({"grammar": ""}, "llguidance says"),
        ({"grammar": 'start: "a"', "backend": "xgrammar"}, "takes no Lark grammar"),
        ({"json_object": True, "backend": "outlines"}, "nothing recursive"),
        ({"regex": "a", "backend": "other"}, "backend must be one of"),
        ({"structural_tag": "{}"}, "lacks the field 'structures'"),
        ({"structural_tag": json.dumps({"format": {"type": "xml"}})}, "'xml' is not supported"),
        ({"structural_tag": {"structures": [], "triggers": ["<s>"]}}, "special token"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_constraint_fails_the_call_by_index(llm, monkeypatch, constraint, cause):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("It used the network."))
    with pytest.raises(VLLMValidationError, match=f"index 1: .*{cause}"):
        samples(llm, [constrained(regex="a"), constrained(**constraint)])


def test_a_schema_at_the_greatest_depth_runs(llm):
    [output] = samples(llm, constrained(400, json=nested(63)))
    assert conforms(nested(63), output.text)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({}, "exactly one"),
        ({"json_object": False}, "exactly one"),
        ({"regex": "a", "choice": ["a"]}, "exactly one"),
        *[({"choice": value}, "choice must") for value in ([], "ab", [1], 3)],
        ({"regex": 1}, "regex must"),
        ({"regex": "a", "close_on_length": "no"}, "close_on_length must"),
        (
            {"json": {}, "disable_any_whitespace": True, "whitespace_pattern": " "},
            "whitespace_pattern must",
        ),
    ],
)
def test_bad_fields_are_refused_when_built_and_when_assigned(llm, fields, cause):
    with pytest.raises(VLLMValidationError, match=cause):
        StructuredOutputsParams(**fields)
    params = constrained(regex="a")
    vars(params.structured_outputs).update({"regex": None} | fields)
    with pytest.raises(VLLMValidationError, match=cause):
        samples(llm, params)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("allowed_token_ids", value) for value in ([], [-1], [0.5], [1001], 3)],
        *[
            ("logit_bias", value)
            for value in ([1], {1001: 1}, {"a": 1}, {1: float("nan")}, {1: "2"})
        ],
        *[("min_tokens", 17), ("structured_outputs", {"regex": "a"})],
    ],
    ids=str,
)
def test_bad_token_options(llm, name, value):
    with pytest.raises(VLLMValidationError, match=f"{name} must"):
        samples(llm, SamplingParams(**{name: value}))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"structured_outputs_config": {"reasoning_parser": "granite"}}, "reasoning_parser"),
        ({"structured_outputs_config": "xgrammar"}, "must be a dict"),
        ({"guided_decoding_backend": "lm-format-enforcer"}, "must be one of"),
    ],
)
def test_bad_settings(settings, cause):
    with pytest.raises(VLLMValidationError, match=cause):
        EngineArgs("model", **settings)


def test_a_constraint_needs_a_tokenizer(dummy):
    with pytest.raises(VLLMValidationError, match="needs a tokenizer"):
        samples(dummy(), constrained(regex="a"))
