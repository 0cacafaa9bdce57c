"""Seeded generators of constraints, and the judges of their outputs."""

import json

import pytest

from jaxllm import SamplingParams
from jaxllm.sampling_params import GuidedDecodingParams, StructuredOutputsParams
from jaxllm.structured.grammar.language import Language
from jaxllm.structured.readers import regex
from jaxllm.structured.readers.json import values
from tests.support import run

jsonschema = pytest.importorskip("jsonschema")

NAMES = ["a", "b", "name", 'q"', "日"]
SCALARS = [None, True, False, 0, 1, -3, 7, 2.5, -0.25, "", "a", "ab", "日\n", "yes"]


def constrained(max_tokens=64, seed=0, sampling=None, **constraint):
    kind = GuidedDecodingParams if "backend" in constraint else StructuredOutputsParams
    return SamplingParams(
        structured_outputs=kind(**constraint), max_tokens=max_tokens, seed=seed, **sampling or {}
    )


def samples(llm, params, prompt=(0,)):
    """The completions of one or several params."""
    listed = params if isinstance(params, list) else [params]
    return [c for output in run(llm, [list(prompt)] * len(listed), listed) for c in output.outputs]


def is_valid(schema, value):
    validator = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    return validator(schema).is_valid(value)


def conforms(schema, text):
    try:
        return is_valid(schema, json.loads(text))
    except json.JSONDecodeError:
        return False


def writable(schema):
    """Returns whether the schema's term holds a text."""
    language = Language()
    term = values.translate(schema, values.Style(regex.full_match(" ?")), language)
    language.settle(term)
    return lambda text: language.matches(term, text)


def random_regex(rng, depth=3):
    atoms = [
        "a",
        "b",
        "ab",
        "1",
        "é",
        "日",
        ".",
        "[ab]",
        "[^a]",
        r"\d",
        r"\w",
        r"\s",
        r"\W",
        r"\n",
        "",
    ]
    if not depth or rng.random() < 0.2:
        return rng.choice(atoms)
    a, b = random_regex(rng, depth - 1), random_regex(rng, depth - 1)
    count = rng.choice(["*", "+", "?", "{2}", "{1,3}", "{,2}", "{2,}", "+?"])
    return rng.choice(
        [a + b, a + b, f"(?:{a}|{b})", f"({a}){count}", f"(?i:{a.replace('a', 'A')})"]
    )


def random_anchored_regex(rng):
    a, b, c = (random_regex(rng, 2) for _ in range(3))
    shapes = [f"^{a}$", f"^{a}|{b}$", f"(?={a}){b}", f"{c}(?!{a}$){b}", f"(^|b){a}({b}|$){c}"]
    return rng.choice(
        [*shapes, rf"\A{a}\Z", f"(?s){a}{b}", f"(?a){a}{b}", f"(?m){a}${b}", a + b + c]
    )


def random_value(rng, depth=2):
    kind = rng.choice(["scalar", "scalar", "array", "object"]) if depth else "scalar"
    if kind == "array":
        return [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    if kind == "object":
        return {name: random_value(rng, depth - 1) for name in NAMES if rng.random() < 0.4}
    return rng.choice(SCALARS)


def random_schema(rng, depth=3):
    def inner():
        return random_schema(rng, depth - 1)

    def some(**options):
        return {key: make() for key, make in options.items() if rng.random() < 0.4}

    def count(low, high):
        return lambda: rng.randint(low, high)

    def bound():
        return rng.choice([-10, -1.5, 0, 0.1, 1, 7, 99.99, 1000])

    def names():
        return rng.sample(NAMES, rng.randint(1, 3))

    kinds = ["string", "number", "integer", "enum", "plain"]
    kind = rng.choice(
        kinds + ["array", "object", "object", "object", "logic", "logic"] * (depth > 0)
    )
    if kind == "string":
        return {"type": kind} | some(
            minLength=count(0, 4), maxLength=count(2, 9), pattern=lambda: random_anchored_regex(rng)
        )
    if kind in ("number", "integer"):
        sides = (
            rng.choice(["minimum", "exclusiveMinimum"]),
            rng.choice(["maximum", "exclusiveMaximum"]),
        )
        step = rng.choice([2, 7, 0.5, 0.01, 1.5])
        return {"type": kind} | some(**dict.fromkeys(sides, bound), multipleOf=lambda: step)
    if kind == "enum":
        return {"enum": [random_value(rng, 1) for _ in range(rng.randint(1, 4))]}
    if kind == "plain":
        return rng.choice([{}, {"type": "boolean"}, {"type": ["null", "string"]}, {"minimum": 1}])
    if kind == "array":
        sizes = some(minItems=count(0, 2), maxItems=count(1, 4))
        if rng.random() < 0.2:
            items = {"enum": rng.sample(SCALARS, rng.choice([3, 10]))}
            return {"type": kind, "uniqueItems": True, "items": items} | sizes
        return (
            {"type": kind}
            | sizes
            | some(items=inner, prefixItems=lambda: [inner(), inner()], contains=inner)
        )
    if kind == "object":
        return {"type": kind, "properties": {name: inner() for name in names()}} | some(
            required=names,
            additionalProperties=lambda: rng.choice([False, inner()]),
            **rng.choice(
                [
                    {"minProperties": count(0, 2), "maxProperties": count(1, 3)},
                    {"patternProperties": lambda: {"^a": inner(), "e$": inner()}},
                    {"propertyNames": lambda: {"maxLength": 2}},
                    {"dependentRequired": lambda: {"a": names()}},
                ]
            ),
        )
    keyword = rng.choice(["anyOf", "oneOf", "allOf", "not", "if"])
    if keyword == "if":
        return {"if": inner(), "then": inner(), "else": inner()}
    return {keyword: inner() if keyword == "not" else [inner(), inner()]}
