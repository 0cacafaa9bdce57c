"""Real models: common uses, and faults that users of other engines met."""

import json
import re

import pytest

from jaxllm import SamplingParams
from jaxllm.sampling_params import RequestOutputKind, StructuredOutputsParams
from tests.structured.support import conforms, constrained
from tests.support import assert_idle, drain, run

pydantic = pytest.importorskip("pydantic")

GREEDY = {"temperature": 0}
FLAG = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
NEWLINES = {**GREEDY, "logit_bias": {198: 100}}


class Car(pydantic.BaseModel):
    maker: str
    name: str
    body: str


def one(llm, params, prompt="Answer:"):
    return run(llm, prompt, params)[0].outputs[0]


def with_text(**keywords):
    return {
        "type": "object",
        "properties": {"text": {"type": "string", **keywords}},
        "required": ["text"],
    }


@pytest.mark.parametrize("seeds", [2, pytest.param(50, marks=pytest.mark.slow)])
def test_a_model_class_a_label_and_an_address_share_a_batch(smol, seeds):
    uses = [
        ("Describe a famous car in JSON", {"json": Car}, 50, Car.model_validate_json),
        (
            "The mood of 'what a day!' is",
            {"choice": ["Positive", "Negative"]},
            16,
            {"Positive", "Negative"}.__contains__,
        ),
        ("Write to Ada at", {"regex": r"\w+@\w+\.com"}, 50, re.compile(r"\w+@\w+\.com").fullmatch),
    ] * seeds
    params = [
        SamplingParams(
            structured_outputs=StructuredOutputsParams(**constraint), max_tokens=tokens, seed=n // 3
        )
        for n, (_, constraint, tokens, _) in enumerate(uses)
    ]
    outputs = run(smol, [use[0] for use in uses], params)
    assert all(use[3](output.outputs[0].text) for use, output in zip(uses, outputs, strict=True))


@pytest.mark.usefixtures("no_drafts")
def test_streamed_pieces_hold_whole_characters(gpt2):
    params = constrained(
        20,
        # With logprobs, even a token that is decided takes a step of its own.
        sampling={**GREEDY, "output_kind": RequestOutputKind.DELTA, "logprobs": 0},
        choice=["日本語🙂"],
    )
    gpt2.llm_engine.add_request("a", "Hello", params)
    pieces = [output.outputs[0].text for output in drain(gpt2.llm_engine)]
    assert "".join(pieces) == "日本語🙂"
    assert "" in pieces[:-1]


def test_a_model_that_wants_newlines_still_ends_and_one_request_can_forbid_them(gpt2):
    params = [
        constrained(100, sampling=NEWLINES, json=FLAG, disable_any_whitespace=off)
        for off in (False, True)
    ]
    spaced, compact = (output.outputs[0] for output in run(gpt2, ["Answer:"] * 2, params))
    assert all(conforms(FLAG, o.text) and o.finish_reason == "stop" for o in (spaced, compact))
    assert "\n" in spaced.text
    assert not re.search(r"\s", compact.text)


def test_the_token_limit_leaves_json_closed_or_says_that_nothing_fits(smol, caplog):
    assert (
        one(smol, constrained(5, sampling=GREEDY, json=with_text(minLength=200))).finish_reason
        == "length"
    )
    assert "no conforming output fits" in caplog.text
    assert conforms(with_text(), one(smol, constrained(12, sampling=GREEDY, json=with_text())).text)


def test_a_pattern_does_not_cancel_a_length_and_items_stay_unique(smol):
    word = {"type": "string", "pattern": "^[a-z]+$", "maxLength": 3}
    assert re.fullmatch(
        "[a-z]{1,3}", json.loads(one(smol, constrained(sampling=GREEDY, json=word)).text)
    )
    items = {"type": "array", "items": {"enum": [1, 2, 3]}, "minItems": 3, "uniqueItems": True}
    assert sorted(json.loads(one(smol, constrained(sampling=GREEDY, json=items)).text)) == [1, 2, 3]


def test_min_tokens_yields_to_a_finished_constraint_and_a_dead_end_fails_alone(smol, caplog):
    options = {**GREEDY, "min_tokens": 10}
    params = [
        constrained(sampling=options | more, choice=["yes"])
        for more in ({}, {"allowed_token_ids": [905]})
    ]
    fine, impossible = (output.outputs[0] for output in run(smol, ["Answer:"] * 2, params))
    assert (fine.text, fine.finish_reason) == ("yes", "stop")
    assert (impossible.token_ids, impossible.finish_reason) == ([], "error")
    assert "allowed_token_ids" in impossible.stop_reason
    assert "1 reached a dead end" in caplog.text
    assert_idle(smol)
