"""Checks that no input for the model is lost in a chat template or in a table's column."""

import functools

import numpy as np
import pytest

from jaxllm.engine.arg_utils import EngineArgs
from jaxllm.engine.text.tokenizer import load_tokenizer
from jaxllm.entrypoints.chat_processor import ChatProcessor
from tests.entrypoints.support import rendered
from tests.support import COUNT, GPT2, greedy, run

USER = {"role": "user", "content": "Name a moon."}
SYSTEM = {"role": "system", "content": "Be brief."}
DEVELOPER = {"role": "developer", "content": "Reply in Dutch."}
PLAIN = "{% for m in messages %}[{{ m.role }}:{{ m.content }}]{% endfor %}"
PARTS = "{% for m in messages %}<{% for x in m.content %}{{ x.text }}{% endfor %}>{% endfor %}"
TWO_ROLES = PLAIN.replace("in messages", "in messages if m.role in ('system', 'user')")
CALLS = (
    "{% for m in messages %}{% if 'tool_calls' in m %}{% for c in m.tool_calls %}"
    "{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
    "{% else %}{{ m.name if 'name' in m }}{{ m.content }}{% endif %};{% endfor %}"
)
WITH_TOOLS = "{{ tools[0].name if tools }}:" + CALLS


def prompts(llm, messages, template, **options):
    outputs = llm.chat(messages, greedy(1), False, chat_template=template, **options)
    return [output.prompt for output in outputs]


@pytest.mark.parametrize("nothing", ["null", " null\n", "", " ", "[]", None])
def test_a_call_may_spell_its_lack_of_arguments_in_any_way(llm, nothing):
    assert prompts(llm, [calling(nothing), USER], CALLS) == ["f{};Name a moon.;"]


def test_an_earlier_reply_may_have_null_content(llm):
    empty = {"role": "assistant", "content": None}
    assert prompts(llm, [empty, USER], PLAIN) == ["[assistant:][user:Name a moon.]"]
    with pytest.raises(TypeError, match="user message has no 'content'"):
        prompts(llm, [{"role": "user", "content": None}], PLAIN)


def calling(arguments, **more):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call], **more}


@pytest.mark.parametrize(
    ("messages", "template", "expected"),
    [
        ([USER], PARTS, "<Name a moon.>"),
        ([{"role": "user", "content": [{"type": "text", "text": t} for t in "ab"]}], PARTS, "<ab>"),
        ([USER], "{{ messages[0].content[0].text.upper() }}", "NAME A MOON."),
        (
            [SYSTEM, USER],
            "{{ messages[0].content }}{{ messages[1].content[0].text }}",
            "Be brief.Name a moon.",
        ),
        (
            [SYSTEM, USER],
            "{{ '>' + messages[0].content }}{{ '>' + messages[1].content[0].text }}",
            ">Be brief.>Name a moon.",
        ),
        ([DEVELOPER, USER], TWO_ROLES, "[system:Reply in Dutch.][user:Name a moon.]"),
        ([DEVELOPER, USER], PLAIN, "[system:Reply in Dutch.][user:Name a moon.]"),
        ([DEVELOPER], "{# As a developer likes. #}" + PLAIN, "[system:Reply in Dutch.]"),
        ([DEVELOPER], "{% set own = ['developer'] %}" + PLAIN, "[developer:Reply in Dutch.]"),
        ([calling({"x": 1})], PLAIN, '[assistant:{"name": "f", "arguments": {"x": 1}}]'),
        ([calling({}, content="Let me see.")], CALLS, "Let me see.;f{};"),
        ([{"role": "assistant", "function_call": {"name": "f", "arguments": "{}"}}], CALLS, "f{};"),
        ([{"role": "assistant", "content": None, "refusal": "No."}], PLAIN, "[assistant:No.]"),
        (
            [DEVELOPER],
            "{{ raise_exception('role') if messages[0].role == 'developer' }}" + PARTS,
            "<Reply in Dutch.>",
        ),
        ([{"role": "assistant", "content": "Titan.", "tool_calls": []}], CALLS, "Titan.;"),
        ([USER | {"name": None, "tool_calls": float("nan")}], CALLS, "Name a moon.;"),
        ([calling({"unit": None})], CALLS, 'f{"unit": null};'),
        (
            [{"role": "user", "content": ' "é"\n'}],
            "{{ messages[0].content | trim | tojson }}",
            '"\\"é\\""',
        ),
        ([USER], "\ufeff" + PLAIN, "[user:Name a moon.]"),
    ],
)
def test_messages_take_the_form_that_the_template_reads(llm, caplog, messages, template, expected):
    assert prompts(llm, messages, template) == [expected] and not caplog.messages


@pytest.mark.parametrize(
    ("messages", "template", "options", "lost"),
    [
        ([USER, {"role": "tool", "content": "moon"}], TWO_ROLES, {}, "role 'tool'"),
        ([USER, calling({"x": 1})], TWO_ROLES, {}, "tool calls"),
        ([USER], "{{ tools[0] }}" + PLAIN, {"tools": [{"name": "a"}, {"name": "b"}]}, "the tools"),
        ([USER], PLAIN, {"tools": [{"name": "moon"}]}, "the tools"),
        ([SYSTEM, USER], PLAIN, {"tools": [{"name": "brief"}, {"name": "e"}]}, "the tools"),
        ([USER], PLAIN, {"chat_template_kwargs": {"documents": [{"text": "a"}]}}, "the documents"),
        ([SYSTEM, USER], "{{ messages[-1].content }}", {}, "role 'system'"),
        ([USER], PARTS, {"chat_template_content_format": "string"}, "role 'user'"),
        ([USER], PLAIN, {"chat_template_content_format": "openai"}, "role 'user'"),
    ],
)
def test_a_template_that_drops_a_text_is_an_error(llm, messages, template, options, lost):
    with pytest.raises(ValueError, match=f"leaves out .*{lost}"):
        prompts(llm, messages, template, **options)


def test_tools_may_be_described_in_a_system_message_instead(llm, caplog):
    found = prompts(llm, [SYSTEM, USER], PLAIN, tools=[{"name": "brief"}])
    assert found == ["[system:Be brief.][user:Name a moon.]"] and not caplog.messages


def test_a_request_that_the_template_refuses_does_not_spare_the_next_its_check(llm):
    template = "{{ raise_exception('No.') if mood == ['bad'] }}{{ messages[-1].content }}"
    processor = ChatProcessor(llm.llm_engine)
    for mood, cause in ("bad", "No."), ("good", "role 'system'"):
        options = {"chat_template": template, "chat_template_kwargs": {"mood": [mood]}}
        [error] = processor.prepare([SYSTEM, USER], greedy(1), **options).prompts
        assert cause in str(error)


@pytest.mark.parametrize(
    ("messages", "template", "options", "unread"),
    [
        ([USER | {"role": "User "}], PLAIN, {}, "Models know 'user'"),
        ([USER | {"labels": ["a"]}], PLAIN, {}, "labels"),
        (
            [USER],
            "{{ tools[0] }}" + PLAIN,
            {"tools": [{"name": "a"}, {"name": "b"}], "tool_choice": "none"},
            "some of them",
        ),
        ([USER], PLAIN, {"chat_template_kwargs": {"enable_thinkng": False}}, "enable_thinkng"),
        ([USER | {"reasoning_content": "Hm."}], PLAIN, {}, "reasoning"),
    ],
)
def test_what_a_template_does_not_read_gets_one_warning(
    llm, caplog, messages, template, options, unread
):
    prompts(llm, [messages] * 3, template, **options)
    [warning] = caplog.messages
    assert unread in warning


def test_a_clients_text_is_quoted_and_cut_in_the_log(llm, caplog):
    forged = "a\nERROR forged" * 100
    call = {"function": {"name": forged, "arguments": "{"}}
    messages = [USER | {forged: "a", "role": "user\t" + " " * 999}, calling({})]
    messages[1]["tool_calls"] = [call] * 100
    rendered(llm, messages, CALLS, **{f"{forged}{n}": 1 for n in range(1000)})
    assert len(caplog.messages) == 3
    assert all(line.isprintable() and len(line) < 600 for line in caplog.messages)


@pytest.mark.parametrize(
    ("key", "empty", "filled"), [("reasoning", "", "Hm."), ("labels", [], ["a"])]
)
def test_an_unread_key_gets_a_warning_after_it_was_empty(llm, caplog, key, empty, filled):
    prompts(llm, [[USER | {key: empty}], [USER | {key: filled}]], PLAIN)
    [warning] = caplog.messages
    assert key in warning


def test_arguments_that_were_cut_off_are_left_out_with_a_warning(llm, caplog):
    assert prompts(llm, [calling('{"moon": ')], CALLS) == ["f{};"]
    [warning] = caplog.messages
    assert "not JSON" in warning and "'f'" in warning


def test_a_byte_order_mark_in_the_models_template_is_dropped(llm, tmp_path):
    llm.get_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(PLAIN, encoding="utf-8-sig")
    args = EngineArgs(GPT2, tokenizer=str(tmp_path))
    assert load_tokenizer(args, llm.model_config).chat_template == PLAIN


def tool_of(kind):
    properties = {"city": {"type": "string"}, "n": {"type": kind}}
    return [{"name": "f", "parameters": {"properties": properties}}]


def test_conversations_as_tables_hold_them(llm):
    pyarrow, pandas = pytest.importorskip("pyarrow"), pytest.importorskip("pandas")
    rows = [[USER | {"name": "A"}, calling({"city": "Oslo"})], [USER, calling({"n": 2})]]
    expected = ['f:AName a moon.;f{"city": "Oslo"};', 'f:Name a moon.;f{"n": 2};']
    table = pyarrow.table({"messages": rows})
    chat = functools.partial(prompts, llm, template=WITH_TOOLS, tools=tool_of("integer"))
    from_arrow = pandas.Series([np.array(each) for each in table["messages"].to_pylist()])
    backed = pandas.Series(pandas.arrays.ArrowExtensionArray(table["messages"]))
    for column in rows, pandas.Series(rows), np.array(rows), table["messages"], from_arrow, backed:
        assert chat(column) == expected
    assert chat(from_arrow[1]) == chat(table["messages"][1]) == expected[1:]


@pytest.mark.parametrize(
    ("arguments", "kind", "expected"),
    [
        ([{"n": 2}, {"n": 2.5}], "integer", 'f{"n": 2};'),
        ([{"n": 2.0}, {"n": 2.5}], "number", 'f{"n": 2.0};'),
        ([{"n": 2}, {"n": 2.5}], None, "2.0, or an integer"),
        ([{"n": None}, {"n": 2}], ["integer", "null"], "null, or a gap"),
        ([{"city": "Oslo"}, {"n": 2}], None, "null, or a gap"),
        (['{"n": null}', '{"n": 2.0}'], None, 'f{"n": null};'),
    ],
)
def test_a_table_never_changes_a_calls_arguments_in_silence(llm, arguments, kind, expected):
    column = pytest.importorskip("pyarrow").array([[calling(each)] for each in arguments])
    chat = functools.partial(prompts, llm, column, WITH_TOOLS, tools=kind and tool_of(kind))
    if expected.startswith("f{"):
        assert chat()[0].endswith(expected)
    else:
        with pytest.raises(ValueError, match=f"'n' may be {expected}.*as JSON text"):
            chat()


def test_a_column_serves_as_a_list_and_a_table_is_refused(llm):
    pyarrow, pandas = pytest.importorskip("pyarrow"), pytest.importorskip("pandas")
    texts, params = [COUNT, "Why is Mars red?"], greedy(1)
    frame = pandas.DataFrame({"question": texts}, index=[7, 3])
    table = pyarrow.table({"question": texts})
    for column in (
        frame["question"],
        frame["question"].to_numpy(),
        np.array(texts),
        table["question"],
    ):
        assert [output.prompt for output in run(llm, column, params)] == texts
        assert sorted(output.prompt for output in llm.stream(column, params)) == texts
    assert [output.prompt for output in run(llm, np.array(COUNT), params)] == [COUNT]
    chat = functools.partial(llm.chat, chat_template=PLAIN)
    for method in llm.generate, llm.stream, chat, llm.embed, llm.loglikelihood, llm.enqueue:
        for whole in frame, table:
            with pytest.raises(ValueError, match=r"one column, such as table\['question'\]"):
                method(whole)
