"""Constraints among the engine's other features."""

import decimal
import gc
import itertools
import json
import re
import weakref

import numpy as np
import pytest

from jaxllm import SamplingParams
from jaxllm.config import StructuredOutputsConfig
from jaxllm.sampling_params import GuidedDecodingParams, RequestOutputKind
from jaxllm.structured import compiler
from jaxllm.structured.backends import llguidance
from jaxllm.structured.guide import Guide
from tests.structured.support import conforms, constrained, samples
from tests.support import assert_idle, compilations, drain, greedy, reference_logits, run

pydantic = pytest.importorskip("pydantic")

NOTE = {
    "type": "object",
    "properties": {"a": {"type": "string"}, "b": {"type": "integer"}},
    "required": ["a", "b"],
}
EOS = 1


def mixed(llm):
    kinds = [{"json": NOTE}, {"regex": r"[^.]{9,}\."}, {"choice": ["yes", "no"]}]
    params = [constrained(30, seed, {"n": 2, "top_p": 0.9}, **kinds[seed % 3]) for seed in range(9)]
    params += [SamplingParams(max_tokens=30, seed=seed, top_k=20) for seed in range(3)]
    return params, [[7] * 20 + [n] for n in range(12)]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"async_scheduling": False},
        {"num_gpu_blocks_override": 7, "max_model_len": 64},
        {"enable_prefix_caching": False},
    ],
    ids=str,
)
def test_a_mixed_batch_gives_each_request_what_it_gets_alone(babbler, llm, options):
    params, prompts = mixed(llm)
    alone = [run(llm, *pair)[0].outputs for pair in zip(prompts, params, strict=True)]
    other = babbler(**options)
    assert [output.outputs for output in run(other, prompts, params)] == alone
    assert bool(other._core.scheduler.preemptions) == ("max_model_len" in options)
    assert_idle(other)


def test_after_a_refused_token_the_model_sees_only_the_tokens_that_were_kept(llm):
    # xgrammar is not told of the look-ahead, so it offers the favoured token at every step.
    favoured, *others = llm.get_tokenizer().convert_tokens_to_ids(list("xcdfghijk"))
    options = {
        "temperature": 0,
        "allowed_token_ids": [favoured, *others],
        "logit_bias": {favoured: 100},
    }
    [output] = samples(llm, constrained(40, 0, options, regex="(?!.*x).{20}", backend="xgrammar"))
    [expected] = samples(llm, greedy(20, allowed_token_ids=others))
    assert output.token_ids == [*expected.token_ids, EOS]
    assert output.finish_reason == "stop"


def test_new_grammars_and_biases_compile_nothing(llm):
    llm.warmup(use_tqdm=False)
    params, prompts = mixed(llm)
    params[-1].logit_bias = {3: 1.0}
    with compilations() as compiled:
        run(llm, prompts, params)
    assert not compiled


@pytest.mark.parametrize("nth", [1, 4, 9, 14])
@pytest.mark.parametrize(
    "place",
    [(Guide, "take"), (Guide, "offer"), (llguidance._Matcher, "allowed")],
    ids=lambda p: p[1],
)
def test_stepping_on_after_ctrl_c_gives_the_same_output(llm, monkeypatch, place, nth):
    pattern = (
        rf"[^.]{{9,99}}\.{{{nth}}}|{place[1]}\.{{99}}"  # New each time, so that no mask is cached.
    )
    params, method, calls = constrained(28, regex=pattern), getattr(*place), itertools.count(1)
    params.output_kind = RequestOutputKind.DELTA

    def interrupted(*args):
        result = method(*args)
        if next(calls) == min(nth, 4 if place[1] == "allowed" else nth):
            raise KeyboardInterrupt
        return result

    monkeypatch.setattr(*place, interrupted)
    llm.llm_engine.add_request("a", [0], params)
    outputs = []
    with pytest.raises(KeyboardInterrupt):
        for _ in range(99):
            outputs += llm.llm_engine.step()
    text = "".join(output.outputs[0].text for output in outputs + drain(llm.llm_engine))
    assert text == samples(llm, params)[0].text
    assert re.fullmatch(pattern, text)


def test_whitespace_options(babbler, llm):
    def gaps(engine, **options):
        params = constrained(
            40, sampling={"n": 16}, json={"type": "array", "items": {"const": 1}}, **options
        )
        return {gap for s in samples(engine, params) for gap in re.split(r"[\[\]1]|,", s.text)} - {
            ""
        }

    assert len(gaps(llm)) > 2
    assert gaps(llm, whitespace_pattern=r"\t?") == {"\t"}
    assert not gaps(llm, disable_any_whitespace=True)
    assert not gaps(
        babbler(structured_outputs_config=StructuredOutputsConfig(disable_any_whitespace=True))
    )


def test_additional_properties_option(llm):
    def keys(schema, **options):
        outputs = samples(llm, constrained(40, sampling={"n": 16}, json=schema, **options))
        return {key for output in outputs for key in json.loads(output.text)}

    schema = {"type": "object", "properties": {"a": {"type": "null"}}}
    assert keys(schema) - {"a"}
    assert keys(schema, disable_additional_properties=True) == {"a"}
    assert keys(schema | {"additionalProperties": True}, disable_additional_properties=True) - {"a"}


def test_json_object_and_the_old_spelling(llm):
    params = SamplingParams(
        n=8, max_tokens=20, guided_decoding=GuidedDecodingParams(json_object=True)
    )
    assert all(conforms({"type": "object"}, sample.text) for sample in samples(llm, params))


def test_stops_wait_until_the_output_conforms(llm):
    comma = llm.get_tokenizer().convert_tokens_to_ids(",")
    by_string = constrained(sampling={"stop": ","}, regex="a,b(,c)?", close_on_length=False)
    by_string.logit_bias = {EOS: -100}
    by_id = constrained(
        sampling={"stop_token_ids": [comma], "logit_bias": {comma: 100}}, regex="ab+"
    )
    first, second = samples(llm, [by_string, by_id])
    assert (first.text, first.stop_reason) == ("a,b", ",")
    assert (second.text, second.stop_reason) == ("ab", comma)


def test_ignore_eos_runs_until_the_constraint_has_nothing_left(llm):
    [output] = samples(
        llm, constrained(sampling={"ignore_eos": True, "logit_bias": {EOS: 100}}, regex="x{1,5}")
    )
    assert (output.text, output.finish_reason) == ("xxxxx", "stop")


def test_allowed_token_ids_also_bind_the_closing(llm):
    allowed = llm.get_tokenizer().convert_tokens_to_ids(list("yes"))
    params = constrained(6, sampling={"n": 8, "allowed_token_ids": allowed}, regex="s*yes")
    for sample in samples(llm, params):
        assert re.fullmatch("s*yes", sample.text)
        assert set(sample.token_ids) <= {*allowed, EOS}


def test_avoiding_what_the_allowed_ids_cannot_spell_is_not_running_out_of_tokens(llm, caplog):
    allowed = llm.get_tokenizer().convert_tokens_to_ids(list("acd"))
    params = constrained(sampling={"n": 8, "allowed_token_ids": allowed}, choice=["ab", "cd"])
    assert {(s.text, s.finish_reason) for s in samples(llm, params)} == {("cd", "stop")}
    assert not caplog.messages


def test_pydantic_checks_that_its_own_schema_leaves_out(llm):
    class Order(pydantic.BaseModel):
        code: pydantic.UUID4
        link: pydantic.HttpUrl
        total: decimal.Decimal
        price: pydantic.condecimal(max_digits=5, decimal_places=2, gt=0)
        counts: dict[int, bool]

    outputs = samples(llm, constrained(200, sampling={"n": 8}, json=Order))
    assert len({Order.model_validate_json(output.text).price for output in outputs}) > 1


def test_min_tokens_holds_off_eos_stop_ids_and_stop_strings(llm):
    x, options = llm.get_tokenizer().convert_tokens_to_ids("x"), {"min_tokens": 5, "max_tokens": 9}
    stops = [
        greedy(logit_bias={EOS: 200, 40: 100}, **options),
        greedy(logit_bias={41: 200, 40: 100}, stop_token_ids=[41], **options),
        greedy(logit_bias={x: 100}, stop="x", **options),
        greedy(allowed_token_ids=[EOS], **options),
    ]
    expected = [[40] * 5 + [EOS], [40] * 5 + [41], [x] * 6, [EOS]]
    assert [sample.token_ids for sample in samples(llm, stops)] == expected


def test_bias_and_allowed_ids_against_transformers(checkpoint):
    from jaxllm import LLM

    (folder, model), rng = checkpoint("qwen2"), np.random.default_rng(0)
    llm = LLM(
        folder,
        dtype="float32",
        skip_tokenizer_init=True,
        max_num_seqs=64,
        max_num_batched_tokens=64,
    )
    biases = rng.normal(0, 3, (64, 301))  # More entries than one call takes.
    biases[:, 7] = -np.inf
    allowed = [rng.choice(301, 40).tolist() if n % 2 else None for n in range(64)]
    params = [
        greedy(1, logit_bias=dict(enumerate(b)), allowed_token_ids=a)
        for b, a in zip(biases, allowed, strict=True)
    ]
    logits = reference_logits(model, [5]) + biases
    expected = [
        max(ids or range(301), key=row.__getitem__)
        for row, ids in zip(logits, allowed, strict=True)
    ]
    assert [sample.token_ids[0] for sample in samples(llm, params, [5])] == expected


def test_compiled_constraints_are_reused_and_freed(llm, monkeypatch):
    def compiled(n):
        params = constrained(json={"type": "array", "items": {"$ref": "#"}, "maxItems": n})
        return llm._core.input_processor.generation.factory(
            params, None, {}
        ).options.rules.constraint

    assert compiled(1) is compiled(1)
    first = weakref.ref(compiled(1).term)
    monkeypatch.setattr(compiler, "_CACHED_ENTRIES", 0)
    compiled(2)
    gc.collect()
    assert first() is None
