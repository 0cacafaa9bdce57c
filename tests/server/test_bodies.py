"""The keys that clients send, and the errors that tell them what to change."""

import json
import re

import pytest

from jaxllm.server import inference, serve
from tests.replies.support import TOOLS, USER
from tests.server.support import CHAT, EMBED, SHORT, TEXT, events, fetch

ASK = {"messages": USER, "max_tokens": 3, "ignore_eos": True}
LONG = "orbit " * 600


def said(text):
    return [{"role": "user", "content": text}]


@pytest.mark.parametrize(
    ("path", "key", "value", "more"),
    [
        (CHAT, "messages", said(LONG), {"max_tokens": 5}),
        (CHAT, "messages", said(LONG), {"max_tokens": 5, "stream": True}),
        (CHAT, "messages", said("a") * 513, {"max_tokens": 5}),
        (TEXT, "prompt", LONG, {"max_tokens": 5}),
        (TEXT, "prompt", ["a", LONG], {"max_tokens": 5, "stream": True}),
        (TEXT, "prompt", [7] * 512, {"max_tokens": 5}),
        (TEXT, "prompt", "orbit " * 50_000, {"max_tokens": 5}),
        (EMBED, "input", LONG, {}),
    ],
    ids=["chat", "chat stream", "turns", "text", "second text", "ids", "huge", "embedding"],
)
def test_too_long_has_openais_code_and_advice_that_a_body_can_follow(url, path, key, value, more):
    body = {key: value, **more, **({"ignore_eos": True} if more else {})}
    status, found = fetch(url, path, body)
    error = found["error"]
    assert (status, error["code"], error["param"]) == (400, "context_length_exceeded", key)
    assert "This model's maximum context length is 512 tokens" in error["message"]
    advice = json.loads("{" + re.search(r'add (".*)\.$', error["message"])[1] + "}")
    status, found = fetch(url, path, body | advice | {"stream": False})
    assert status == 200 and (not more or found["usage"]["completion_tokens"] % 5 == 0)


def test_an_error_names_the_key_that_the_body_has(url):
    schema = {"type": "json_schema", "json_schema": {"schema": {"type": "nothing"}}}
    for path, body, key in (
        (CHAT, ASK | {"response_format": schema}, "response_format"),
        (TEXT, SHORT | {"echo": True, "logprobs": 21}, "logprobs"),
        (EMBED, {"input": [10**6]}, "input"),
        (TEXT, {"prompt": {"prompt_embeds": [[0.0]]}}, None),
    ):
        status, found = fetch(url, path, body)
        assert (status, found["error"]["param"]) == (400, key)


def test_a_text_that_the_template_drops_is_refused_each_time(llm, monkeypatch):
    monkeypatch.setattr(llm.get_tokenizer(), "chat_template", "{{ messages[-1].content }}")
    body = ASK | {"messages": [{"role": "system", "content": "Be brief."}, *USER]}
    with serve(llm, port=0) as server:
        for _ in range(2):
            status, found = fetch(server.url, CHAT, body)
            assert status == 400 and "role 'system'" in found["error"]["message"]


@pytest.mark.parametrize(
    ("path", "fields", "key"),
    [
        (TEXT, {"echo": True, "logprobs": 4, "n": 3}, "logprobs"),
        (TEXT, {"prompt_logprobs": 4, "n": 3}, "prompt_logprobs"),
        (TEXT, {"echo": True, "n": 11}, "echo"),
        (TEXT, {"return_token_ids": True, "n": 11}, "return_token_ids"),
    ],
)
def test_a_reply_may_repeat_only_so_much_of_its_prompts(url, monkeypatch, path, fields, key):
    monkeypatch.setattr(inference, "SERVER_PROMPT_SCORES", 100)
    monkeypatch.setattr(inference, "PROMPT_TOKENS", 100)
    body = SHORT | {"prompt": [7] * 10} | fields
    status, found = fetch(url, path, body)
    assert (status, found["error"]["param"]) == (400, key)
    assert fetch(url, path, body | {"n": fields["n"] - 1})[0] == 200


def test_the_scores_of_one_reply_are_limited_by_default(url):
    body = SHORT | {"prompt": [7] * 500, "echo": True, "logprobs": 20, "n": 256}
    assert "2,688,000 scores" in fetch(url, TEXT, body)[1]["error"]["message"]


def test_streamed_offsets_count_the_text_that_a_stop_string_holds_back(llm, url):
    only_a = {"allowed_token_ids": llm.get_tokenizer().encode("a", add_special_tokens=False)}
    body = SHORT | only_a | {"max_tokens": 6, "logprobs": 0, "stop": ["zzzz"], "stream": True}
    choices = [event["choices"][0] for event in events(fetch(url, TEXT, body)[1])]
    assert [at for c in choices for at in c["logprobs"]["text_offset"]] == [0, 1, 2, 3, 4, 5]


def test_vllms_keys(llm, url):
    defaults = {"include_reasoning": True, "documents": None, "return_tokens_as_token_ids": False}
    defaults |= {"stream_options": {"continuous_usage_stats": False}, "use_beam_search": False}
    assert fetch(url, CHAT, ASK | defaults | {"request_id": "mine"})[1]["id"] == "chatcmpl-mine"
    named = {"return_tokens_as_token_ids": True, "logprobs": True, "return_token_ids": True}
    [choice] = fetch(url, CHAT, ASK | named)[1]["choices"]
    names = [each["token"] for each in choice["logprobs"]["content"]]
    assert names == [f"token_id:{token}" for token in choice["token_ids"]]
    usage = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
    chunks = events(fetch(url, TEXT, SHORT | usage | {"stream": True})[1])
    counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert counts == sorted(counts) and counts[0] > 0 and counts[-2:] == [3, 3]
    status, found = fetch(url, CHAT, ASK | {"documents": [{"title": "a", "text": "b"}]})
    assert status == 400 and "leaves out the documents" in found["error"]["message"]


@pytest.mark.parametrize("included", [True, False])
def test_reasoning_can_be_left_out(llm, url, included):
    only_a = {"allowed_token_ids": llm.get_tokenizer().encode("a", add_special_tokens=False)}
    body = ASK | only_a | {"messages": said("<think>"), "include_reasoning": included}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(llm.get_tokenizer(), "chat_template", "{{ messages[0].content }}")
        [choice] = fetch(url, CHAT, body)[1]["choices"]
    assert choice["message"].get("reasoning") == ("aaa" if included else None)


def test_allowed_tools_and_a_json_schema_without_a_schema(url):
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "now"}}]}
    body = {"messages": USER, "max_tokens": 60, "seed": 0, "thinking_token_budget": 0}
    tools = {"tools": TOOLS, "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}}
    choices = fetch(url, CHAT, body | tools | {"n": 4, "parallel_tool_calls": False})[1]["choices"]
    assert [c["message"]["tool_calls"][0]["function"]["name"] for c in choices] == ["now"] * 4
    anything = {"type": "json_schema", "json_schema": {"name": "free"}}
    [choice] = fetch(url, TEXT, {"prompt": "a", "seed": 0, "response_format": anything})[1][
        "choices"
    ]
    json.loads(choice["text"])
