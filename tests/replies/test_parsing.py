"""Each family's replies, whole and in pieces."""

import json

import pytest

from jaxllm import CompletionOutput, SamplingParams
from jaxllm.engine.input_processor import RawRequest
from jaxllm.entrypoints.replies.conventions import Conventions
from jaxllm.sampling_params import RequestOutputKind, StructuredOutputsParams
from tests.replies.support import CALLS, FAMILIES, ONE_CALL, TOOLS, USER, called, scripted, tool
from tests.support import drain, run

CALLERS = [name for name in FAMILIES if name != "plain"]
ANSWER = "It is <b>mild</b>."


def writing(llm, text, **options):
    options = {"max_tokens": 400, **options}
    return SamplingParams(temperature=0, logits_processors=[scripted(llm, text)], **options)


def reply(llm, text, sampling=None, **options):
    [output] = llm.chat(USER, writing(llm, text, **sampling or {}), use_tqdm=False, **options)
    return output.outputs[0]


def parts(sample):
    return sample.reasoning, sample.content, called(sample.tool_calls), sample.parse_error


def expected(name, calls):
    reasoning = "Hm, so." if FAMILIES[name].thought else None
    if calls:
        return reasoning, "", CALLS[: 1 if name in ONE_CALL else 2], None
    return reasoning, ANSWER, [], None


@pytest.mark.parametrize("name", CALLERS)
@pytest.mark.parametrize("choice", [None, "auto", "required"])
def test_a_reply_in_the_familys_own_words_is_allowed_and_parsed(family, name, choice):
    llm, words = family(name), FAMILIES[name]
    for calls in [True] if choice == "required" else [True, False]:
        text = words.thought + (words.calls if calls else words.answer)
        sample = reply(llm, text, tools=TOOLS, tool_choice=choice)
        assert parts(sample) == expected(name, calls) and sample.finish_reason == "stop"
        tokenizer = llm.get_tokenizer()
        assert sample.token_ids[:-1] == tokenizer.encode(text, add_special_tokens=False)
        assert sample.text == tokenizer.decode(sample.token_ids, skip_special_tokens=True)
        ids = [call["id"] for call in sample.tool_calls]
        assert len(set(ids)) == len(ids) and all(len(i) == 9 and i.isalnum() for i in ids)


def read(replies, params, output, pieces):
    reader, found = replies.reader(params, output), []
    for number, piece in enumerate(pieces, 1):
        sample = CompletionOutput(
            0, piece, [], finish_reason="stop" * (number == len(pieces)) or None
        )
        found.append(reader.read(sample))
    reasoning, content = ("".join(each[n] for each in found) for n in (0, 1))
    assert not any(each.error for each in found[:-1])
    calls = [call for each in found for call in each.tool_calls]
    return reasoning or None, content, called(calls), found[-1].error


@pytest.mark.parametrize("name", CALLERS)
@pytest.mark.parametrize("choice", [None, "auto"])
def test_every_split_of_the_text_gives_the_same_parts(family, name, choice):
    llm, words = family(name), FAMILIES[name]
    replies = Conventions(llm.llm_engine, None).replies(TOOLS, choice, True)
    params = SamplingParams(max_tokens=1)
    [output] = llm.chat(USER, SamplingParams(max_tokens=1), use_tqdm=False, tools=TOOLS)
    broken = words.thought + words.calls.replace("get_weather", "other")
    cases = {
        words.thought + words.calls: expected(name, True),
        words.thought + words.answer: expected(name, False),
        broken: read(replies, params, output, [broken]),
    }
    if name not in ONE_CALL:
        cases[words.thought + "So: \n" + words.calls] = expected(name, True)[0], "So:", CALLS, None
    assert "'other'" in cases[broken][3] and "São Paulo" in cases[broken][1]
    for text, wanted in cases.items():
        assert read(replies, params, output, [*text]) == wanted
        for at in range(len(text) + 1):
            assert read(replies, params, output, [text[:at], text[at:]]) == wanted, at


@pytest.mark.parametrize("name", ["gemma4", "gpt-oss", "ministral3"])
@pytest.mark.parametrize("options", [{}, {"stop": "never"}, {"skip_special_tokens": False}])
@pytest.mark.usefixtures("no_drafts")
def test_deltas_carry_the_special_tokens_that_their_text_skips(family, name, options):
    llm, words = family(name), FAMILIES[name]
    replies = Conventions(llm.llm_engine, None).replies(TOOLS, "auto", True)
    kind = RequestOutputKind.DELTA
    params = writing(llm, words.thought + words.calls, output_kind=kind, **options)
    raw = RawRequest("0", "a</s>" + words.opening, params, reply=replies)
    llm.llm_engine.add_prepared(llm.llm_engine.input_processor.prepare([raw], None))
    outputs = drain(llm.llm_engine)
    reader = replies.reader(params, outputs[0])
    found = [reader.read(output.outputs[0]) for output in outputs]
    assert "".join(each.reasoning for each in found) == "Hm, so."
    assert sum(bool(each.reasoning) for each in found) > 2 and not any(f.content for f in found)
    assert called(call for each in found for call in each.tool_calls) == expected(name, True)[2]


@pytest.mark.parametrize("name", CALLERS)
def test_a_call_that_is_cut_off_is_text_and_says_why(family, name):
    llm, words = family(name), FAMILIES[name]
    text = words.thought + words.calls
    length = len(llm.get_tokenizer().encode(text[: text.index("days")], add_special_tokens=False))
    sample = reply(llm, text, {"max_tokens": length}, tools=TOOLS)
    assert sample.tool_calls == [] and "max_tokens" in sample.parse_error
    assert "São Paulo 12" in sample.content and sample.reasoning == expected(name, True)[0]


def test_what_counts_as_thinking_and_as_a_call(family):
    llm, words = family("qwen3"), FAMILIES["qwen3"]
    assert parts(reply(llm, " No <think>a</think>\n")) == (None, " No <think>a</think>\n", [], None)
    assert parts(reply(llm, words.calls)) == (None, words.calls, [], None)  # There are no tools.
    inside = f"<think>{words.calls}</think>Yes"
    assert parts(reply(llm, inside, tools=TOOLS, tool_choice="auto")) == (
        words.calls,
        "Yes",
        [],
        None,
    )
    assert parts(reply(llm, "<think>Hm, so.", {"stop": ", "})) == ("Hm, so.", "", [], None)
    [output] = llm.generate("a", SamplingParams(max_tokens=1), use_tqdm=False)
    assert output.outputs[0].content is None
    # A marker in a user's message opens nothing.
    [output] = llm.chat([{"role": "user", "content": "<think>"}], writing(llm, "Yes"), False)
    assert output.outputs[0].content == "Yes"
    llm.enqueue_chat(
        USER, writing(llm, words.thought + words.calls), tools=TOOLS, tool_choice="now"
    )
    [output] = llm.wait_for_completion(use_tqdm=False)
    assert parts(output.outputs[0]) == ("Hm, so.", "", [("now", {})], None)


def test_a_constraint_waits_for_the_thinking_unless_told_not_to(family):
    spec = {"structured_outputs": StructuredOutputsParams(choice=["yes"])}
    assert parts(reply(family("qwen3.5"), "Hm</think>yes", spec)) == ("Hm", "yes", [], None)
    harmony = FAMILIES["gpt-oss"].thought + "<|channel|>final<|message|>yes"
    assert parts(reply(family("gpt-oss"), harmony, spec)) == ("Hm, so.", "yes", [], None)
    eager = family("qwen3.5", structured_outputs_config={"enable_in_reasoning": True})
    assert parts(reply(eager, "Hm</think>yes", spec)) == (None, "yes", [], None)
    llm = family("qwen3")  # A plain prompt thinks only if it opens the thinking.
    plain, opened = run(llm, ["a", "a<think>\n"], writing(llm, "Hm</think>yes", **spec))
    assert (plain.outputs[0].text, opened.outputs[0].text) == ("yes", "Hm</think>yes")


def test_thinking_whose_markers_have_several_tokens_is_waited_for_too(family):
    llm, options = family("plain"), {"chat_template": "{{ messages[0].content }}<think>"}
    spec = {"structured_outputs": StructuredOutputsParams(choice=["yes"])}
    sample = reply(llm, "a < b</think>yes", spec, **options)
    assert parts(sample) == ("a < b", "yes", [], None)
    sample = reply(llm, "Z" * 99, spec | {"max_tokens": 40}, **options)
    assert sample.force_closed and (set(sample.reasoning), sample.content) == ({"Z"}, "yes")
    assert reply(llm, "Q: a</think>b Q: c", {"stop": "Q:"}, **options).content == "b "


THINKERS = [name for name in FAMILIES if FAMILIES[name].thought]


@pytest.mark.parametrize("name", THINKERS)
@pytest.mark.parametrize("choice", [None, "auto"])
def test_stop_strings_bound_the_content_and_not_the_thinking(family, name, choice):
    llm, words = family(name), FAMILIES[name]
    thought = words.thought.replace("Hm, so.", "Hm.\n\nQ: which?")
    text = thought + words.answer.replace(ANSWER, "\n\nIo. Q: more?\n\nNo")
    for stop, content in ("Q:", "Io. "), ("\n\n", "Io. Q: more?"), ("a", "Io. Q: more?\n\nNo"):
        sample = reply(llm, text, {"stop": stop}, tools=TOOLS, tool_choice=choice)
        assert parts(sample) == ("Hm.\n\nQ: which?", content, [], None)


def test_stop_strings_at_the_edges_of_the_thinking(family):
    llm, text = family("qwen3"), "<think>a, b</think>c, d"
    for options in {}, {"tools": TOOLS, "tool_choice": "auto"}:
        sample = reply(llm, text, {"stop": "</think>"}, **options)
        assert (sample.reasoning, sample.content, sample.stop_reason) == ("a, b", "", "</think>")
    assert reply(llm, "\nc", {"stop": "\n"}).text == ""  # It turns out not to think.
    assert reply(llm, "\n" + text, {"stop": ["\n", ","]}).content == "c"
    assert reply(llm, text, {"stop": ",", "thinking_token_budget": 99}).content == "c"
    assert run(llm, "a", writing(llm, text, stop=","))[0].outputs[0].text == "<think>a"
    drafted = family("qwen3", speculative_config={"method": "ngram"}, reasoning_parser="qwen3")
    [output] = run(drafted, 3 * text + "</s>", writing(llm, text, stop=","))
    assert output.outputs[0].text == "<think>a, b</think>c"


def _xml(body):
    return f"<function=get_weather>\n{body}</function>"


_CITY = "<parameter=city>\nCork\n</parameter>\n"
_CORK, _NOW = ("get_weather", {"city": "Cork"}), ("now", {})
_LLAMA = '{"name": "get_weather", "parameters": {"city": "Cork"}}'
_FINAL = FAMILIES["gpt-oss"].thought + "<|channel|>final <|constrain|>json<|message|>"
VARIATIONS = {
    "no line break before a tag": (
        "qwen3.5",
        "</think><tool_call>\n"
        + _xml("<parameter=city>\nCork</parameter>\n<parameter=days>\n3</parameter>\n")
        + "\n</tool_call>",
        "",
        [("get_weather", {"city": "Cork", "days": 3})],
    ),
    "a call ends the thinking": (
        "qwen3.5", f"Hm.\n<tool_call>\n{_xml(_CITY)}\n</tool_call>", "", [_CORK]
    ),
    "no outer tag": ("qwen3.5", f"</think>So.\n{_xml(_CITY)}", "So.", [_CORK]),
    "a content type": ("gpt-oss", _FINAL + '{"a": 1}', '{"a": 1}', []),
    "a bare key with a dash": (
        "gemma4",
        '<|tool_call>call:get-tide{sea-area:<|"|>Lundy, a:{<|"|>}<tool_call|>',
        "",
        [("get-tide", {"sea-area": "Lundy, a:{"})],
    ),
    "indented": (
        "llama3", json.dumps(json.loads(_LLAMA), indent=4), "", [_CORK]
    ),
    "joined": ("llama3", _LLAMA + '; {"name": "now", "parameters": {}}', "", [_CORK, _NOW]),
    "no tool's name": ("llama3", '{"name": "Ada", "age": 36}', '{"name": "Ada", "age": 36}', []),
    "many keys in any order": (
        "qwen3",
        '<tool_call>\n{"name": "many", "arguments": {"k29": 1, "k0": 2, "k7": 3}}\n</tool_call>',
        "",
        [("many", {"k29": 1, "k0": 2, "k7": 3})],
    ),
}  # fmt: skip
MORE_TOOLS = [
    *TOOLS,
    tool("get-tide", {"properties": {"sea-area": {"type": "string"}}}),
    tool("many", {"properties": {f"k{n}": {"type": "integer"} for n in range(30)}}),
]


@pytest.mark.parametrize("variation", VARIATIONS)
@pytest.mark.parametrize("choice", [None, "auto"])
def test_a_reply_is_read_as_models_write_it(family, variation, choice):
    name, text, content, calls = VARIATIONS[variation]
    llm = family(name)
    sample = reply(llm, text, tools=MORE_TOOLS, tool_choice=choice)
    assert parts(sample)[1:] == (content, calls, None) and sample.finish_reason == "stop"
    assert sample.token_ids[:-1] == llm.get_tokenizer().encode(text, add_special_tokens=False)
    replies = Conventions(llm.llm_engine, None).replies(MORE_TOOLS, choice, True)
    [output] = llm.chat(USER, SamplingParams(max_tokens=1), use_tqdm=False, tools=MORE_TOOLS)
    assert read(replies, SamplingParams(), output, [*text]) == parts(sample)


@pytest.mark.parametrize("name", CALLERS)
@pytest.mark.parametrize("choice", [None, "auto", "required"])
def test_no_limit_gives_a_call_that_the_model_did_not_make(family, name, choice):
    llm, words = family(name), FAMILIES[name]
    opening = words.thought.replace("Hm, so.", "")
    length = len(llm.get_tokenizer().encode(opening + words.calls, add_special_tokens=False))
    params = [writing(llm, opening + words.calls, max_tokens=n) for n in range(length, 0, -4)]
    outputs = llm.chat([USER] * len(params), params, False, tools=TOOLS, tool_choice=choice)
    counts = set()
    for sample in (output.outputs[0] for output in outputs):
        if sample.force_closed:  # It went back into its thinking, and so has left the script.
            assert choice == "required" and words.thought
            continue
        counts.add(count := len(sample.tool_calls))
        assert called(sample.tool_calls) == CALLS[:count], sample.text
        assert sample.parse_error or count or "São" not in sample.text
    assert counts == ({0, 1} if name in ONE_CALL else {0, 1, 2})


def test_a_checkpoints_own_template_gives_way_to_a_known_format_and_sees_the_stop_token(family):
    function = {"name": "{name}", "arguments": "{content}"}
    calls = {"content": "json", "repeats": True, "transform": {"function": function}}
    calls |= {"open_pattern": r"@(?P<name>\w+)\(", "close_pattern": r"\)</s>"}
    template = {"start_anchor": "</s>", "fields": {"content": {}, "tool_calls": calls}}
    llm = family("plain", response_template=template)
    assert parts(reply(llm, '@now({"a": 1})', tools=TOOLS)) == (None, "", [("now", {"a": 1})], None)
    assert parts(reply(llm, "Yes", tools=TOOLS)) == (None, "Yes", [], None)
    cut = reply(llm, '@now({"a": 1})', {"stop": ")"}, tools=TOOLS)
    assert cut.tool_calls == [] and "incomplete" in cut.parse_error
    name, text, _, wanted = VARIATIONS["a bare key with a dash"]
    sample = reply(family(name, response_template=template), text, tools=MORE_TOOLS)
    assert called(sample.tool_calls) == wanted


def test_tagged_arguments_get_the_types_that_the_schema_allows(family):
    cases = {
        "text": ({"type": "string"}, "12", "12"),
        "lines": ({"type": "string"}, "  a\n", "  a\n"),
        "maybe": ({"type": ["string", "null"]}, "None", None),
        "flag": ({"type": "boolean"}, "True", True),
        "listed": ({"enum": ["1", 2]}, "1", "1"),
        "named": ({"$ref": "#/$defs/pair"}, "[1, 2]", [1, 2]),
        "any": ({}, "NaN", "NaN"),
    }
    schema = {"properties": {key: case[0] for key, case in cases.items()}}
    tools = [tool("f", schema | {"$defs": {"pair": {"type": "array"}}})]
    tags = "".join(f"<parameter={key}>\n{case[1]}\n</parameter>\n" for key, case in cases.items())
    text = f"</think><tool_call>\n<function=f>\n{tags}</function>\n</tool_call>"
    for choice in None, "required":
        sample = reply(family("qwen3.5"), text, tools=tools, tool_choice=choice)
        assert called(sample.tool_calls) == [("f", {key: case[2] for key, case in cases.items()})]


def test_a_checkpoints_own_template_is_used(family):
    function = {"name": "{name}", "arguments": "{content}"}
    fields = {
        "thinking": {"open": "((", "close": "))"},
        "content": {},
        "tool_calls": {
            "open_pattern": r"@(?P<name>\w+)", "close": ";", "content": "kv-lines", "repeats": True,
            "transform": {"type": "function", "function": function},
        },
    }  # fmt: skip
    llm = family("plain", response_template={"start_anchor": "</s>", "fields": fields})
    sample = reply(llm, "((Hm))So @get_weather\ncity: Lima\ndays: 2;", tools=TOOLS)
    assert parts(sample) == ("Hm", "So", [("get_weather", {"city": "Lima", "days": 2})], None)


def test_an_earlier_replys_reasoning_reaches_the_template(family):
    turns = [*USER, {"role": "assistant", "reasoning": "Hm.", "content": "b"}, *USER]
    [output] = family("qwen3").chat(turns, SamplingParams(max_tokens=1), use_tqdm=False)
    assert output.prompt == "a</s>Hm.b</s>a</s>"


def test_a_template_that_marks_no_turns_and_takes_arguments_as_text(family):
    llm = family("qwen3")
    template = "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls or [] %}"
    template += "{{ c.function.name + c.function.arguments }}{% endfor %}{% endfor %} So:"
    call = {"function": {"name": "f", "arguments": {"é": 1}}}
    turns = [
        {"role": "user", "content": "No <think> "},
        {"role": "assistant", "tool_calls": [call]},
    ]
    [output] = llm.chat(turns, writing(llm, "Yes"), False, chat_template=template)
    assert (output.prompt, output.outputs[0].content) == ('No <think> f{"é": 1} So:', "Yes")


@pytest.mark.parametrize("rest", ['"args": {"city": "Ulm"}', '"city": "Ulm"'])
def test_a_call_with_its_arguments_elsewhere_is_not_offered_without_them(family, rest):
    text = f'<tool_call>\n{{"name": "get_weather", {rest}}}\n</tool_call>'
    sample = reply(family("qwen3"), text, tools=TOOLS)
    assert not sample.tool_calls and "in place of 'arguments'" in sample.parse_error


def test_a_required_call_that_runs_out_takes_room_from_the_thinking(family):
    llm, call = family("qwen3"), FAMILIES["qwen3"].calls.split("\n<tool_call>")[0]
    text = f"<think>{'Z' * 90}</think>{call}"
    for limit in 89, 100, 110:
        sample = reply(llm, text, {"max_tokens": limit}, tools=TOOLS, tool_choice="required")
        assert sample.force_closed and len(sample.reasoning) < limit - 40


def test_a_template_among_the_variables_is_checked_as_any_other(family):
    llm, messages = family("plain"), [{"role": "system", "content": "b"}, *USER]
    whole = "{% for m in messages %}{{ m.content }}{% endfor %}"
    options = {"sampling_params": SamplingParams(max_tokens=1), "use_tqdm": False}
    [output] = llm.chat(messages, chat_template_kwargs={"chat_template": whole}, **options)
    assert output.prompt == "ba"
    lossy = {"chat_template": "{{ messages[-1].content }}"}
    with pytest.raises(ValueError, match="system"):
        llm.chat(messages, chat_template_kwargs=lossy, **options)
