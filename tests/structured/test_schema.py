"""A schema's term against jsonschema: it holds no invalid value, and loses no valid one."""

import contextlib
import datetime
import ipaddress
import itertools
import json
import random
import uuid

import pytest

from jaxllm.structured.refusal import Refusal
from tests.structured.support import (
    constrained,
    is_valid,
    random_schema,
    random_value,
    samples,
    writable,
)

DRAFT4, DRAFT7 = (f"http://json-schema.org/draft-0{n}/schema#" for n in (4, 7))


def spellings(value):
    """With its keys in every order."""
    if isinstance(value, dict):
        for keys in itertools.permutations(value):
            for parts in itertools.product(*(spellings(value[key]) for key in keys)):
                pairs = zip(keys, parts, strict=True)
                yield "{" + ",".join(f"{next(spellings(key))}:{part}" for key, part in pairs) + "}"
    elif isinstance(value, list):
        for parts in itertools.product(*map(spellings, value)):
            yield "[" + ",".join(parts) + "]"
    else:
        yield json.dumps(value, ensure_ascii=False)


def test_random_schemas_hold_exactly_the_valid_values_unless_they_say_they_were_narrowed(caplog):
    rng, checked = random.Random(1), {True: 0, False: 0}
    pool = [(v, list(spellings(v))) for v in (random_value(rng, 1) for _ in range(60))]
    for _ in range(250):
        schema = random_schema(rng)
        caplog.clear()
        with contextlib.suppress(Refusal):
            holds = writable(schema)
            for value, texts in pool:
                valid, held = is_valid(schema, value), any(map(holds, texts))
                # Python alone allows this string's final newline after `$`.
                unportable = "attern" in str(schema) and '\\n"' in texts[0]
                excused = valid and ("narrowed" in caplog.text or unportable)
                assert held == valid or excused, (schema, value)
                checked[held] += 1
    assert min(checked.values()) > 2000


@pytest.mark.parametrize("kind", ["number", "integer"])
def test_numerals_near_their_bounds(kind):
    rng, bounds = random.Random(0), [-120.5, -1, -0.07, 0, 1e-5, 0.3, 1, 9.99, 10, 255, 2**63 - 1]
    texts = {
        f"{b + step:.{places}f}"
        for b in bounds
        for step in (-1, -0.01, 0, 0.001, 1)
        for places in (0, 2, 6)
    }
    texts = [text for text in sorted(texts) if float(text) or text[0] != "-"]
    risky = [
        "0.99999999999999999999",
        "0.29999999999999999999",
        "1.00000000000000000001",
        "9223372036854775807",
    ]
    for _ in range(60):
        low, high = sorted(rng.sample(bounds, 2))
        schema = {"type": kind, rng.choice(["minimum", "exclusiveMinimum"]): low}
        schema[rng.choice(["maximum", "exclusiveMaximum"])] = high
        schema |= rng.choice([{}, {}, {"multipleOf": 3}, {"multipleOf": 0.25}])
        holds = writable(schema)
        for text in texts + risky:
            valid = is_valid(schema, json.loads(text))
            plain = text in texts and abs(float(text)) < 1e15
            if "." in text and (kind == "integer" or "multipleOf" in schema):
                plain = False  # Such a term has no needless places.
            assert holds(text) == valid or (valid and not plain), (schema, text)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"$schema": DRAFT4, "minimum": 1, "exclusiveMinimum": True}, "2", "1"),
        ({"minimum": 1, "exclusiveMinimum": True}, "2", "1"),
        ({"$schema": DRAFT7, "items": [{"const": 1}], "additionalItems": False}, "[1]", "[1,1]"),
        ({"$schema": DRAFT7, "dependencies": {"a": ["b"]}}, '{"a":1,"b":2}', '{"a":1}'),
        ({"$schema": DRAFT4, "const": 3}, "3", "4"),
        ({"$schema": DRAFT4, "not": {"type": "string", "const": "a"}}, "1", '"b"'),
        (
            {"$defs": {"n": {"$anchor": "n", "type": "null"}}, "items": {"$ref": "#n"}},
            "[null]",
            "[1]",
        ),
        ({"$id": "urn:a", "$defs": {"b": {"$id": "urn:b", "const": 1}}, "$ref": "urn:b"}, "1", "2"),
        ({"type": "array", "items": {"$ref": "#"}}, "[[],[[]]]", "[[1]]"),
        ({"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, '{"b":1}', '{"a":1,"b":1}'),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "1.5", "1.0"),
        ({"oneOf": [{"format": "date"}, {"type": "string"}]}, "1", '"x"'),
        ({"enum": [1, True, "a"], "type": "integer"}, "1", "true"),
        ({"type": "string", "format": "made-up", "maxLength": 1}, '"\\n"', '"ab"'),
        ({"type": "string", "pattern": "^a$"}, '"a"', '"a\\n"'),
        ({"properties": {"a": {"type": "null"}}}, '{"a":null,"ab":1}', '{"a":null,"a":1}'),
        ({"properties": {"$ref": {"const": 1}, "pattern": True}}, '{"$ref":1}', '{"$ref":2}'),
        ({"pattern": r"^\d\w$"}, '"1a"', '"٣é"'),
        ({"not": {"pattern": r"^\d$"}}, '"a"', '"٣"'),
        ({"pattern": "^[a-z]{2,}$", "minLength": 1, "maxLength": 3}, '"abc"', '"a"'),
        ({"multipleOf": 0.01}, "0.25", "0.07"),
    ],
)
def test_drafts_references_and_corners(schema, good, bad):
    holds = writable(schema)
    assert holds(good)
    assert not holds(bad)


def test_many_conditions_and_untagged_branches_keep_every_case():
    kinds = [f"k{n}" for n in range(12)]
    conditions = [
        {"if": {"properties": {"k": {"const": k}}}, "then": {"required": [k]}} for k in kinds
    ]
    fields = {"k": {"enum": kinds}} | {k: {"type": "integer"} for k in kinds}
    holds = writable({"type": "object", "properties": fields, "allOf": conditions})
    assert all(holds(f'{{"k":"{k}","{k}":1}}') and not holds(f'{{"k":"{k}"}}') for k in kinds)

    def branch(k):
        return {
            "type": "object",
            "properties": {k: fields[k], k * 2: fields[k]},
            "required": [k, k * 2],
        }

    holds = writable({"oneOf": list(map(branch, kinds))})
    assert all(holds(f'{{"{k}":1,"{k}{k}":2}}') for k in kinds)
    assert not holds('{"k0":1,"k0k0":1,"k1":1,"k1k1":1}')


def test_a_narrowed_one_of_is_logged_and_keeps_each_branch(caplog):
    branches = [
        {"type": "object", "properties": {name: {}}, "additionalProperties": False} for name in "ab"
    ]
    holds = writable({"oneOf": branches})
    assert [holds(text) for text in ('{"a":1}', '{"b":"x"}', "{}")] == [True, True, False]
    assert "additionalProperties at '#/oneOf/1'" in caplog.text


@pytest.mark.parametrize(
    ("name", "parse"),
    [
        ("date", datetime.date.fromisoformat),
        ("time", datetime.time.fromisoformat),
        ("date-time", datetime.datetime.fromisoformat),
        ("uuid", uuid.UUID),
        ("ipv4", ipaddress.IPv4Address),
        ("ipv6", ipaddress.IPv6Address),
    ],
)
def test_formats_parse(llm, name, parse):
    params = constrained(48, sampling={"n": 16}, json={"type": "string", "format": name})
    assert len({parse(json.loads(sample.text)) for sample in samples(llm, params)}) > 8


def test_february_has_29_days_in_leap_years_only():
    holds = writable({"format": "date"})
    assert [year for year in (1900, 2000, 2023, 2024) if holds(f'"{year}-02-29"')] == [2000, 2024]
