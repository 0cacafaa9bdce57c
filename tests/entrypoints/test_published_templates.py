"""Renders what clients send with the chat templates that models publish, as TRL ships them."""

import importlib.metadata
import re

import pytest

from tests.entrypoints.support import rendered

FAMILIES = [
    *("qwen2_5", "qwen3", "qwen3_5_think", "qwen3_6", "qwen3_coder", "llama3_1", "llama3_2"),
    *("gemma4", "gptoss", "mistral_medium_3_5", "olmo3_instruct"),
]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
# OpenAI's tools need no description.
TOOLS = [
    {"type": "function", "function": {"name": n, "parameters": CITY}} for n in ("tide", "wind")
]
# TRL has no template of Ministral 3 Reasoning or Mistral Nemo. These behave as theirs do.
THINKING_PARTS = (
    "{% for m in messages %}{% if m['content'] is string %}{{ m['content'] }}{% else %}"
    "{% for block in m['content'] %}{% if block['type'] == 'thinking' %}"
    "[THINK]{{ block['thinking'] }}[/THINK]{% else %}{{ block['text'] }}{% endif %}"
    "{% endfor %}{% endif %};{% endfor %}"
)
SHORT_IDS = (
    "{% for m in messages %}{% for id in (m.tool_calls | map(attribute='id') | list"
    " if m.tool_calls is defined else [m.tool_call_id] if m.role == 'tool' else []) %}"
    "{{ raise_exception('IDs should have length 9!') if id | length != 9 }}<{{ id }}>{% endfor %}"
    "{{ m.content }}{{ m.tool_calls | map(attribute='function') | list }}{% endfor %}"
)


def published(name):
    try:
        trl = importlib.metadata.distribution("trl")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("needs the chat templates that TRL ships")
    return trl.locate_file(f"trl/chat_templates/{name}.jinja").read_text(encoding="utf-8")


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def call(name, arguments='{"city": "Cork"}'):
    function = {"name": name, "arguments": arguments}
    return {"id": f"call_0123456789ab{name}", "type": "function", "function": function}


def result(name, text):
    return said("tool", text, tool_call_id=call(name)["id"])


ASK = said("user", "Ahoy")
TWO_CALLS = [
    ASK,
    said("assistant", None, tool_calls=[call("tide"), call("wind", '{"city": "Sligo"}')]),
    result("wind", "gusty"),
    result("tide", "ebbing"),
]


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_takes_what_clients_send(llm, name):
    def check(messages, pattern, **variables):
        assert re.search(pattern, rendered(llm, messages, published(name), **variables), re.DOTALL)

    check([said("system", "Rhyme"), said("developer", "Whisper"), ASK], "Rhyme.*Whisper.*Ahoy")
    check([ASK, said("assistant", None), said("user", "Avast")], "Ahoy.*Avast")
    parts = [{"type": "thinking", "thinking": "Hm"}, {"type": "refusal", "refusal": "Never"}]
    check([ASK, said("assistant", parts), said("user", "Avast")], "Ahoy.*Never.*Avast")
    check(TWO_CALLS, "Cork.*ebbing.*gusty", tools=TOOLS)
    check(TWO_CALLS, "Cork.*Sligo.*gusty", tools=TOOLS)
    for arguments in "null", '{"city": "Co':
        turn = said("assistant", "Checking", reasoning="Hm", tool_calls=[call("tide", arguments)])
        check([ASK, turn, result("tide", "ebbing")], "Checking.*tide.*ebbing", tools=TOOLS)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("llama3", "<|start_header_id|>system<|end_header_id|>\n\nWhisper"),
        ("qwen3_coder", "<|im_start|>system\nWhisper"),
        ("gptoss", "<|start|>developer<|message|># Instructions\n\nWhisper"),
    ],
)
def test_a_developer_message_gets_a_role_that_the_model_knows(llm, name, expected):
    assert expected in rendered(llm, [said("developer", "Whisper"), ASK], published(name))


def test_system_and_developer_messages_are_merged_where_only_one_may_be(llm):
    messages = [said("system", "Rhyme"), said("developer", "Whisper"), ASK]
    prompt = rendered(llm, messages, published("qwen3_5_think"))
    assert prompt.startswith("<|im_start|>system\nRhyme\n\nWhisper<|im_end|>\n<|im_start|>user\n")


@pytest.mark.parametrize(
    ("name", "variables", "expected"),
    [
        ("qwen3_5_think", {"reasoning_effort": "none"}, "<think>\n\n</think>\n\n$"),
        ("qwen3_5_think", {"reasoning_effort": "none", "enable_thinking": True}, "<think>\n$"),
        ("qwen3_5_nothink", {"reasoning_effort": "low"}, "<think>\n$"),
        ("qwen3_5_nothink", {}, "<think>\n\n</think>\n\n$"),
        ("qwen3_8", {"reasoning_effort": "none"}, "<think>\n\n</think>\n\n$"),
        ("gptoss", {"reasoning_effort": "low"}, "Reasoning: low"),
    ],
)
def test_the_effort_decides_whether_the_model_thinks(llm, caplog, name, variables, expected):
    assert re.search(expected, rendered(llm, [ASK], published(name), **variables))
    assert not caplog.messages


def test_gpt_oss_gets_each_call_with_its_own_result(llm):
    prompt = rendered(llm, TWO_CALLS, published("gptoss"), tools=TOOLS)
    exchange = (
        '<|start|>assistant to=functions.{0}<|channel|>commentary json<|message|>{{"city": "{1}"}}'
        '<|call|><|start|>functions.{0} to=assistant<|channel|>commentary<|message|>"{2}"<|end|>'
    ).format
    both = exchange("tide", "Cork", "ebbing") + exchange("wind", "Sligo", "gusty")
    assert prompt.endswith(f"Ahoy<|end|>{both}<|start|>assistant")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gptoss", "<|channel|>analysis<|message|>Hm\n\nChecking<|end|>"),
        ("gemma4_v5", "<|channel>thought\nHm\n<channel|>Checking<|tool_call>"),
        ("qwen3_5_think", "<think>\nHm\n</think>\n\nChecking"),
        ("mistral_medium_3_5", "[THINK]Hm[/THINK]Checking"),
    ],
)
@pytest.mark.parametrize("key", ["reasoning", "reasoning_content", "part"])
def test_a_replys_reasoning_goes_back_beside_its_text_and_its_call(llm, name, expected, key):
    parts = [{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "Checking"}]
    turn = (
        said("assistant", parts) if key == "part" else said("assistant", "Checking", **{key: "Hm"})
    )
    messages = [ASK, turn | {"tool_calls": [call("tide")]}, result("tide", "ebbing")]
    assert expected in rendered(llm, messages, published(name), tools=TOOLS)


def test_reasoning_becomes_a_part_where_the_template_reads_only_that(llm):
    system = said("system", [{"type": "thinking", "thinking": "So"}])
    messages = [system, said("assistant", "Aye", reasoning="Hm"), ASK]
    assert rendered(llm, messages, THINKING_PARTS) == "[THINK]So[/THINK];[THINK]Hm[/THINK]Aye;Ahoy;"


def test_long_ids_are_shortened_and_still_match(llm):
    ids = re.findall(r"<(\w+)>", rendered(llm, TWO_CALLS, SHORT_IDS))
    assert ids[:2] == ids[2:] and len(set(ids)) == 2 and {*map(len, ids)} == {9}
