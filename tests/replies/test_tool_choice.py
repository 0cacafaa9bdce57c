"""Models with random weights write calls that parse, and that jsonschema validates."""

import json
import random

import jax
import jax.numpy as jnp
import pytest
from jax.tree_util import Partial

from jaxllm import SamplingParams
from jaxllm.exceptions import VLLMValidationError
from jaxllm.sampling_params import StructuredOutputsParams
from tests.replies.support import (
    CALLS,
    EOS,
    FAMILIES,
    ONE_CALL,
    TOOLS,
    USER,
    WEATHER,
    called,
    scripted,
    tool,
)

pytest.importorskip("jsonschema")
from tests.structured.support import is_valid, random_schema


def replies(llm, sampling, **options):
    params = SamplingParams(**{"n": 6, "seed": 0, "max_tokens": 200} | sampling)
    return llm.chat(USER, params, use_tqdm=False, **options)[0].outputs


def eager_to_mark(llm, name, bias=3):
    """Returns a `logit_bias` for the family's markers, so that they come up in strings too."""
    words = FAMILIES[name]
    ids = llm.get_tokenizer().convert_tokens_to_ids([*words.special, *words.added, *'"}]'])
    return dict.fromkeys([*ids, EOS], bias)


def brief(llm, name, bias=3):
    """Returns options under which strings end, also where only a long tag can end them."""
    options = {"logit_bias": eager_to_mark(llm, name, bias), "max_tokens": 300}
    if name == "qwen3.5":
        letters = llm.get_tokenizer().convert_tokens_to_ids(list("</parameter>"))
        options["logits_processors"] = [Partial(_spell, jnp.array(letters))]
    return options


def _spell(letters, history, logits):
    """Favours the first of some letters, and insists on the rest once two are written."""
    last = jax.lax.dynamic_slice(history.tokens, (history.length - len(letters),), letters.shape)
    logits = logits.at[letters[0]].add(4)
    for count in range(1, len(letters)):
        begun = (last[-count:] == letters[:count]).all()
        logits = logits.at[letters[count]].add(begun * (9 if count == 1 else 99))
    return logits


def assert_valid(sample, schemas):
    """Every call suits its schema, and only the limit or the thinking leaves one unread."""
    is_thought = "inside its reasoning" in (sample.parse_error or "")
    assert not sample.parse_error or is_thought or sample.finish_reason == "length", sample.text
    for name, arguments in called(sample.tool_calls):
        assert is_valid(schemas[name], arguments), (sample.text, schemas[name])


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("seeds", [range(3), pytest.param(range(3, 20), marks=pytest.mark.slow)])
def test_required_calls_of_random_tools_are_valid(family, name, seeds):
    llm, checked = family(name), 0
    for seed in seeds:
        rng = random.Random(seed)
        keys = {"b": random_schema(rng, 2), "A key": {"type": "string"}, "a": random_schema(rng, 1)}
        schemas = {"f": {"properties": keys, "required": rng.sample([*keys], 2)}, "f.2": WEATHER}
        tools = [tool(*each) for each in schemas.items()]
        sampling = {"seed": seed, **brief(llm, name)}
        try:
            samples = replies(llm, sampling, tools=tools, tool_choice="required")
        except VLLMValidationError as error:
            assert "In the tool 'f'" in str(error)
            continue
        for sample in samples:
            assert_valid(sample, schemas)
            assert sample.parse_error or (sample.tool_calls and sample.content == "")
            checked += bool(sample.tool_calls)
    assert checked >= 2 * len(seeds)


@pytest.mark.parametrize("name", FAMILIES)
def test_each_choice(family, name):
    llm, schemas = family(name), {"get_weather": WEATHER, "now": {"maxProperties": 0}}
    sampling = brief(llm, name, 5)
    named = {"type": "function", "function": {"name": "get_weather"}}
    for sample in replies(llm, sampling, tools=TOOLS, tool_choice=named):
        assert_valid(sample, schemas)
        assert [call[0] for call in called(sample.tool_calls)] == ["get_weather"]
    single = {"tool_choice": "required", "parallel_tool_calls": False}
    assert {len(s.tool_calls) for s in replies(llm, sampling, tools=TOOLS, **single)} == {1}
    free = replies(llm, sampling | {"n": 16}, tools=TOOLS, tool_choice="auto")
    for sample in free:
        assert_valid(sample, schemas)
    assert name in ONE_CALL or any(sample.tool_calls or sample.parse_error for sample in free)
    script = [scripted(llm, FAMILIES[name].thought + FAMILIES[name].calls)]
    [sample] = replies(llm, {"n": 1, "logits_processors": script}, tools=TOOLS, tool_choice="none")
    assert sample.tool_calls == []
    assert name == "plain" or not sample.content.startswith(FAMILIES[name].calls[:30])


@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "plain"])
def test_a_string_that_spells_the_end_of_a_call_does_not_end_it(family, name):
    llm, words = family(name), FAMILIES[name]
    ending = words.calls[words.calls.index("12") + 2 :]
    quoted = (
        ending if name in ("qwen3.5", "gemma4") else json.dumps(ending, ensure_ascii=False)[1:-1]
    )
    markers = "".join([*words.special, *words.added]).replace('"', "")
    for inside in quoted, markers + markers[::-1]:
        script = [scripted(llm, words.thought + words.calls.replace("12", inside))]
        sampling = {"n": 1, "max_tokens": 450, "logits_processors": script}
        [sample] = replies(llm, sampling, tools=TOOLS, tool_choice="required")
        assert_valid(sample, {"get_weather": WEATHER, "now": {}})
        calls = called(sample.tool_calls)
        assert calls[0][1]["city"].startswith("São Paulo") if calls else sample.parse_error


def test_prose_is_what_it_would_be_without_tools_and_can_stop(family):
    llm, text = family("gemma4"), "It is mild. " * 9
    script = {"n": 1, "logits_processors": [scripted(llm, text)]}
    [sample] = replies(llm, script | {"max_tokens": 30}, tools=TOOLS, tool_choice="auto")
    assert text.startswith(sample.content) and len(sample.token_ids) == 30
    assert (sample.finish_reason, sample.force_closed) == ("length", False)
    script["logits_processors"] = [scripted(llm, FAMILIES["gemma4"].thought + text)]
    [sample] = replies(llm, script | {"stop": "mild"}, tools=TOOLS, tool_choice="auto")
    assert (sample.reasoning, sample.content, sample.stop_reason) == ("Hm, so.", "It is ", "mild")


def test_auto_with_a_constraint_gives_a_call_or_a_conforming_answer(family):
    llm, words = family("qwen3"), FAMILIES["qwen3"]
    spec = {"n": 1, "structured_outputs": StructuredOutputsParams(json={"enum": [7]})}
    for text, content, calls in (words.calls, "", 2), ("Perhaps", "7", 0):
        sampling = spec | {"logits_processors": [scripted(llm, words.thought + text)]}
        [sample] = replies(llm, sampling, tools=TOOLS, tool_choice="auto")
        assert (sample.content.strip(), len(sample.tool_calls)) == (content, calls)
    assert replies(llm, spec, tools=TOOLS, tool_choice="required")[0].tool_calls


def test_a_constraint_keeps_what_the_model_meant(family, caplog):
    keys = {"a": {"type": "integer"}, "b": {"type": "object", "properties": {}}}
    unique = {"properties": {"a": {"type": "array", "uniqueItems": True}}}
    tools, llm = [tool("f", {"properties": keys}), tool("g", unique)], family("qwen3")
    wanted = [("f", {"b": {"x": 1}, "a": 2}), ("g", {"a": ["x"]})]
    calls = (json.dumps({"name": name, "arguments": arguments}) for name, arguments in wanted)
    text = "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)

    def reply(text, **sampling):
        sampling |= {"n": 1, "logits_processors": [scripted(llm, text)]}
        return replies(llm, sampling, tools=tools, tool_choice="auto")[0]

    sample = reply(f"\n<think>Use <tool_call>.</think>{text}")
    assert (sample.reasoning, called(sample.tool_calls)) == ("Use <tool_call>.", wanted)
    assert caplog.text.count("Calls of 'g' are held to no schema") == 1
    assert called(reply(f"<think>{text}</think>").tool_calls) == wanted
    unsuitable = text.replace('"a": 2', '"a": "two"').split("</tool_call>")[0] + "</tool_call>"
    assert "inside its reasoning" in reply(f"<think>{unsuitable}</think>").parse_error


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "llama3"])
def test_128_tools_can_be_offered(family, name):
    keys = {"city": {"type": "string"}, "days": {"type": "integer"}}
    more = [keys | {f"{n}-{k}": {"type": "string"} for k in range(4)} for n in range(127)]
    tools = [tool(f"f{n}", {"properties": its, "required": ["city"]}) for n, its in enumerate(more)]
    llm, words = family(name, max_model_len=1024), FAMILIES[name]
    script = {"n": 1, "logits_processors": [scripted(llm, words.thought + words.calls)]}
    [sample] = replies(llm, script, tools=[*tools, *TOOLS], tool_choice="auto")
    assert called(sample.tool_calls)[0] == CALLS[0]


def test_allowed_tools_narrow_the_choice(family):
    some = {"mode": "required", "tools": [{"type": "function", "function": {"name": "now"}}]}
    choice = {"type": "allowed_tools", "allowed_tools": some}
    found = replies(family("qwen3"), {}, tools=TOOLS, tool_choice=choice)
    assert {name for sample in found for name, _ in called(sample.tool_calls)} == {"now"}


def test_drafts_change_no_call(family):
    plain, drafted = family("gemma4"), family("gemma4", speculative_config={"method": "ngram"})
    sampling = {"logit_bias": eager_to_mark(plain, "gemma4", 5), "thinking_token_budget": 9}
    found = [replies(e, sampling, tools=TOOLS, tool_choice="required") for e in (plain, drafted)]
    assert found[0] == found[1]


def test_a_python_function_is_a_tool(family):
    def add(a: int, b: int):
        """Adds.

        Args:
            a: One number.
            b: Another.
        """

    for sample in replies(family("qwen3"), {"max_tokens": 400}, tools=[add], tool_choice="add"):
        [(name, arguments)] = called(sample.tool_calls)
        assert name == "add" and list(map(type, arguments.values())) == [int, int]


@pytest.mark.parametrize(
    ("tools", "choice", "cause"),
    [
        (TOOLS, "then", r"tool_choice must .* \['get_weather', 'now'\]"),
        (TOOLS, {"type": "function"}, "tool_choice must"),
        (None, "required", "tools must hold a tool"),
        (TOOLS * 2, "auto", "a name of its own"),
        ([tool("a b")], "auto", "names of letters"),
        ([tool("f", {"type": "string"})], "auto", "of the type 'object'"),
        ([tool("f", {"unevaluatedProperties": False})], "f", "'f'.*unevaluatedProperties"),
    ],
)
def test_bad_tools_are_named(family, tools, choice, cause):
    with pytest.raises(VLLMValidationError, match=cause):
        replies(family("qwen3"), {}, tools=tools, tool_choice=choice)
