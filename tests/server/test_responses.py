"""/v1/responses gives OpenAI's client what a chat gives, in its own items and events."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from jaxllm.cli import main
from jaxllm.server import serve
from tests.replies.support import CALLS, TOOLS, USER, WEATHER
from tests.server.support import CHAT, RESPONSES, begin, client_of, events, fetch, until

FUNCTIONS = [{"type": "function", **tool["function"]} for tool in TOOLS]
ASK = {"model": "m", "input": "a", "tools": FUNCTIONS}
SHORT = {"input": "a", "max_output_tokens": 3, "ignore_eos": True}
KEY = {"Authorization": "Bearer none"}


def without_ids(response):
    return [{k: v for k, v in item.items() if k != "id"} for item in response["output"]]


def streamed(url, body):
    """Returns a stream's events, once each is valid for OpenAI's types and in its place."""
    text = fetch(url, RESPONSES, body | {"stream": True}, headers=KEY)[1]
    found = events(text)
    names = [line[7:] for line in text.splitlines() if line.startswith("event: ")]
    assert names == [event["type"] for event in found]
    assert [event["sequence_number"] for event in found] == [*range(len(found))]
    for event in found:
        pydantic.TypeAdapter(ResponseStreamEvent).validate_python(event)
    return found


@pytest.mark.parametrize("stream", [False, True])
def test_the_client_finishes_a_tool_loop(agent_server, stream):
    class Answer(pydantic.BaseModel):
        answer: str

    responses, items = client_of(agent_server).responses, [*USER]

    def respond(**options):
        if not stream:
            return responses.parse(**ASK | {"input": items}, **options)
        with responses.stream(**ASK | {"input": items}, **options) as running:
            return running.get_final_response()

    first = respond()
    thought, _, *calls = first.output
    assert (thought.content[0].text, first.output_text) == ("Hm, so.", "So.")
    assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS
    items += first.output
    items += [{"type": "function_call_output", "call_id": c.call_id, "output": "~"} for c in calls]
    second = respond(text_format=Answer)
    assert (second.output_parsed, second.status) == (Answer(answer="mild"), "completed")
    assert second.usage.input_tokens > first.usage.input_tokens
    assert 0 < second.usage.output_tokens_details.reasoning_tokens < second.usage.output_tokens


def test_a_stream_adds_up_to_the_whole_response(agent_server):
    body = ASK | {"include": ["reasoning.encrypted_content"], "metadata": {"a": "b"}}
    whole, found = (
        fetch(agent_server.url, RESPONSES, body, headers=KEY)[1],
        streamed(agent_server.url, body),
    )
    assert Response.model_validate(whole).metadata == {"a": "b"}
    kinds = [event["type"].removeprefix("response.") for event in found]
    text = ["content_part.added", "{}.delta", "{}.done", "content_part.done"]
    items = [[each.format(part) for each in text] for part in ("reasoning_text", "output_text")]
    items += [["function_call_arguments.delta", "function_call_arguments.done"]] * 2
    middle = [kind for its in items for kind in ("output_item.added", *its, "output_item.done")]
    distinct = [
        kind for kind, after in zip(kinds, [*kinds[1:], None], strict=True) if kind != after
    ]
    assert distinct == ["created", "in_progress", *middle, "completed"]
    final = found[-1]["response"]
    assert without_ids(final) == without_ids(whole)
    assert [e["item"] for e in found if e["type"].endswith("item.done")] == final["output"]
    for index, item in enumerate(final["output"]):
        own = [e for e in found if "delta" in e and e["output_index"] == index]
        assert {e["item_id"] for e in own} == {item["id"]}
        wanted = item.get("arguments") or item["content"][0]["text"]
        assert "".join(e["delta"] for e in own) == wanted


def test_a_call_that_is_cut_off_is_never_offered(agent_server):
    total = fetch(agent_server.url, RESPONSES, ASK, headers=KEY)[1]["usage"]["output_tokens"]
    found = streamed(agent_server.url, ASK | {"max_output_tokens": total - 8})
    added = [e["item"].get("name") for e in found if e["type"].endswith("item.added")]
    final = Response.model_validate(found[-1]["response"])
    assert added == [None, None, "get_weather", None] and '"now"' in final.output_text
    assert (found[-1]["type"], final.status) == ("response.incomplete", "incomplete")
    assert final.incomplete_details.reason == "max_output_tokens" and final.parse_error


def test_items_make_the_prompt_that_the_same_chat_makes(llm, url, monkeypatch):
    template = "{{ tools | tojson }}{{ reasoning_effort }}{% for m in messages %}{{ m.role }}"
    template += "{{ m.reasoning_content }}:{{ m.content }}{% for c in m.tool_calls or [] %}"
    template += "{{ c.function | tojson }}{% endfor %}</s>{% endfor %}"
    monkeypatch.setattr(llm.get_tokenizer(), "chat_template", template)
    made, prepare = [], llm.llm_engine.input_processor.prepare
    monkeypatch.setattr(
        llm.llm_engine.input_processor, "prepare", lambda r, t: made.append(r[0]) or prepare(r, t)
    )
    calls = [{"name": "now", "arguments": f'{{"n": {n}}}'} for n in range(2)]
    chat = [
        {"role": "system", "content": "S"},
        {"role": "user", "content": "U\nV"},
        {"role": "assistant", "reasoning": "R", "content": "A"}
        | {"tool_calls": [{"id": str(n), "function": call} for n, call in enumerate(calls)]},
        *({"role": "tool", "tool_call_id": n, "content": f"T{n}"} for n in "01"),
        {"role": "assistant", "content": "B"},
        {"role": "assistant", "content": "C"},
        *USER,
    ]
    common = {"tool_choice": "none", "temperature": 0.5, "top_p": 0.25, "seed": 4}
    tools = [{"type": "function", "function": {"name": "now"}}]
    body = common | {"messages": chat, "tools": tools, "max_tokens": 2, "reasoning_effort": "low"}
    assert fetch(url, CHAT, body)[0] == 200
    part = {"type": "reasoning_text", "text": "R"}
    for thought in (
        {"content": [part], "summary": [{"text": "other"}], "encrypted_content": None},
        {"summary": [part]},
        {"content": [], "summary": [{"text": "other"}], "encrypted_content": "jaxllm:Ug=="},
    ):
        items = [
            {"role": "user", "content": [{"type": "input_text", "text": t} for t in "UV"]},
            {"type": "reasoning", "id": "rs_1", **thought},
            {"type": "message", "role": "assistant", "status": "completed", "id": "msg_1"}
            | {"content": [{"type": "output_text", "text": "A", "annotations": []}]},
            *({"type": "function_call", "call_id": str(n), **c} for n, c in enumerate(calls)),
            *({"type": "function_call_output", "call_id": n, "output": f"T{n}"} for n in "10"),
            *chat[-3:],
        ]
        body = common | {"instructions": "S", "input": items, "max_output_tokens": 2, "store": True}
        body |= {"tools": [{"type": "function", "name": "now", "description": None}]}
        assert fetch(url, RESPONSES, body | {"reasoning": {"effort": "low"}})[0] == 200
        assert (made[-1].prompt, made[-1].params) == (made[0].prompt, made[0].params)
    assert "lowsystem:S</s>user:U\nV</s>assistantR:A{" in made[0].prompt


def test_reasoning_comes_back_through_its_encrypted_content(agent_server):
    responses = client_of(agent_server).responses
    thought, text = responses.create(
        model="m", input="~", include=["reasoning.encrypted_content"]
    ).output
    hidden = {"type": "reasoning", "summary": [], "encrypted_content": thought.encrypted_content}
    counts = [
        responses.create(
            model="m", input=[*USER, *some, text, *USER], max_output_tokens=1
        ).usage.input_tokens
        for some in ([thought], [hidden], [])
    ]
    assert counts[0] == counts[1] > counts[2]


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "now"},
        {
            "type": "allowed_tools",
            "mode": "required",
            "tools": [{"type": "function", "name": "now"}],
        },
    ],
)
def test_tool_choice(url, choice):
    body = {"input": "a", "tools": FUNCTIONS, "tool_choice": choice, "parallel_tool_calls": False}
    [call] = fetch(url, RESPONSES, body | {"seed": 0, "thinking_token_budget": 0})[1]["output"]
    assert (call["name"], call["arguments"]) == ("now", "{}")


def test_a_schema_holds_and_logprobs_are_those_of_a_chat(url):
    format = {"type": "json_schema", "name": "w", "schema": WEATHER}
    common = {"seed": 1, "top_logprobs": 2, "thinking_token_budget": 0}
    chat = {"messages": USER, "logprobs": True, "max_tokens": 30}
    chat["response_format"] = {"type": "json_schema", "json_schema": format}
    [choice] = fetch(url, CHAT, common | chat)[1]["choices"]
    body = common | {"input": "a", "text": {"format": format}, "max_output_tokens": 30}
    for response in fetch(url, RESPONSES, body)[1], streamed(url, body)[-1]["response"]:
        [part] = response["output"][-1]["content"]
        assert part["text"] == choice["message"]["content"] and "city" in json.loads(part["text"])
        wanted = choice["logprobs"]["content"]
        assert [each["token"] for each in part["logprobs"]] == [each["token"] for each in wanted]
        assert {len(each["top_logprobs"]) for each in part["logprobs"]} == {2}
        assert response["force_closed"] == choice["force_closed"]


def test_an_empty_answer_is_a_message(url):
    [item] = fetch(url, RESPONSES, {"input": "a", "allowed_token_ids": [1]})[1]["output"]
    assert (item["type"], item["content"][0]["text"]) == ("message", "")


def said(*parts):
    return {"input": [{"role": "user", "content": [*parts]}]}


@pytest.mark.parametrize(
    ("fields", "key", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stores nothing"),
        ({"conversation": {"id": "c"}}, "conversation", "stores nothing"),
        ({"background": True}, "background", "stores nothing"),
        ({"prompt": {"id": "p"}}, "prompt.id", "stores nothing"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input", "stores nothing"),
        ({"input": [{"id": "a"}]}, "input", "stores nothing"),
        (
            {"input": [{"type": "function_call_output", "call_id": "a", "output": ""}]},
            "input",
            "'a'",
        ),
        ({"input": [{"type": "web_search_call", "id": "a"}]}, "input", "'web_search_call'"),
        ({"input": [{"type": "reasoning", "encrypted_content": "gAAA"}]}, "input", "another"),
        (said({"type": "input_image", "file_id": "f"}), "input", "stores nothing"),
        (said({"type": "input_file", "file_data": "a"}), "input", "input_file"),
        (said("orbit " * 600), "input", "maximum context length"),
        ({"tools": [{"type": "web_search"}]}, "tools", "'web_search'"),
        ({"tools": TOOLS}, "tools", "beside its 'type'"),
        ({"tools": [FUNCTIONS[0] | {"defer_loading": True}]}, "tools.defer_loading", "support"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice", "file_search"),
        ({"text": {"verbosity": "low"}}, "text.verbosity", "support"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format", "'schema'"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "a"}}}}, "text.format", ""),
        ({"reasoning": {"mode": "pro"}}, "reasoning.mode", "support"),
        ({"truncation": "auto"}, "truncation", "truncate_prompt_tokens"),
        ({"max_output_tokens": 0}, "max_output_tokens", "max_output_tokens must"),
        ({"n": 2}, "n", "chat"),
        ({"moderation": {"model": "a"}}, "moderation", "support"),
    ],
)
def test_refusals(url, fields, key, words):
    for stream in False, True:
        status, body = fetch(url, RESPONSES, SHORT | fields | {"stream": stream})
        assert (status, body["error"]["param"]) == (400, key) and words in body["error"]["message"]


def test_the_values_that_ask_for_nothing_are_taken(url):
    body = {"store": True, "background": False, "previous_response_id": None, "include": []}
    body |= {"tools": [], "truncation": "disabled", "text": {"verbosity": "medium"}, "user": "a"}
    body |= {"reasoning": {"summary": "auto", "effort": None}, "max_tool_calls": 3, "n": 1}
    status, found = fetch(url, RESPONSES, SHORT | body)
    assert (status, found["store"], found["usage"]["output_tokens"]) == (200, False, 3)
    status, found = fetch(url, f"{RESPONSES}/{found['id']}")
    assert status == 404 and "stores nothing" in found["error"]["message"]


def test_a_failure_in_a_stream_reaches_the_client(llm, _server, url):
    stuck = {"structured_outputs": {"regex": "ZZ"}, "bad_words": ["Z"], "thinking_token_budget": 0}
    *_, error, failed = streamed(url, {"input": "a"} | stuck)
    assert "No token can" in error["message"] == failed["response"]["error"]["message"]
    with pytest.raises(openai.APIError, match="No token can"):
        list(client_of(_server).responses.create(input="a", stream=True, extra_body=stuck))


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_place(llm, stream):
    llm.sleep(0)
    with serve(llm, port=0, max_pending=1) as server:
        connection = begin(server.url, RESPONSES, SHORT | {"stream": stream})
        until(lambda: llm._core.requests)
        assert fetch(server.url, RESPONSES, SHORT)[0] == 429
        connection.close()
        until(lambda: not llm._core.requests)
        llm.wake_up()
        assert fetch(server.url, RESPONSES, SHORT)[0] == 200


@pytest.mark.slow
def test_a_batch_file_takes_the_url(llm, tmp_path):
    import pandas as pd

    common = {"seed": 3, "ignore_eos": True}
    bodies = {
        RESPONSES: {"input": "a", "max_output_tokens": 6},
        CHAT: {"messages": USER, "max_tokens": 6},
    }
    lines = [{"custom_id": url, "url": url, "body": body | common} for url, body in bodies.items()]
    (source := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    flags = ["--load-format=dummy", "--dtype=float32", "--max-model-len=64", "--max-num-seqs=8"]
    for name in "out.jsonl", "out.parquet":
        files = [str(source), str(tmp_path / name)]
        assert main(["batch", llm.model_config.model, *files, *flags]) == 0
    ours, chat = (json.loads(line)["response"]["body"] for line in (tmp_path / "out.jsonl").open())
    text = chat["choices"][0]["message"]["content"]
    assert text and Response.model_validate(ours).output_text == text
    table = pd.read_parquet(tmp_path / "out.parquet")
    assert ([*table["text"]], [*table["finish_reason"]]) == ([text] * 2, ["length"] * 2)
