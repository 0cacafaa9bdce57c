"""Keys, limits, bad bodies, clients that leave, and signals."""

import json
import signal
import socket
import subprocess
import sys

import pytest
from prometheus_client.parser import text_string_to_metric_families

from jaxllm import cli
from jaxllm.server import running, serve
from tests.replies.support import USER, build
from tests.server.support import begin, fetch, until
from tests.support import assert_idle

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
SHORT = {"prompt": "a", "max_tokens": 3, "ignore_eos": True}
LONG = SHORT | {"max_tokens": 500}


@pytest.fixture(scope="module")
def _llm(tmp_path_factory):
    return build("qwen3", tmp_path_factory.mktemp("served"), served_model_name='a "model"')


@pytest.fixture
def llm(_llm):
    yield _llm
    _llm.wake_up()
    assert_idle(_llm)


def test_the_key_guards_every_route_but_health(llm, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "sécret")
    with serve(llm, port=0) as server:
        assert fetch(server.url, "/health") == (200, "")
        for path in "/metrics", "/v1/models", TEXT, "/docs", "/health/", "//health":
            for key in "", "Bearer ", "Bearer sécret2", "Basic sécret":
                status, body = fetch(server.url, path, headers={"Authorization": key.encode()})
                assert (status, body["error"]["code"]) == (401, "invalid_api_key")
        right = {"Authorization": "bearer sécret".encode()}
        assert fetch(server.url, TEXT, SHORT, headers=right)[0] == 200
    for key in "", [], " a":
        with pytest.raises(ValueError, match="api_key must"):
            serve(llm, port=0, api_key=key)


def test_an_address_beyond_loopback_warns_unless_there_is_a_key(caplog):
    # The socket is bound and closed, and never listens.
    for host, key, warns in ("127.0.0.1", None, 0), ("0.0.0.0", "k", 0), ("0.0.0.0", None, 1):
        running.Settings(host, 0, key, (), 1, 1).bind().close()
        assert caplog.text.count("Set an API key") == warns


def test_a_request_names_no_file_url_or_template(llm, tmp_path):
    (template := tmp_path / "template").write_text("{{ 1 }}")
    image = [{"type": "image_url", "image_url": {"url": template.as_uri()}}]
    schema = {"type": "json_schema", "json_schema": {"schema": {"$ref": template.as_uri()}}}
    with serve(llm, port=0) as server:
        for status, fields, cause in [
            (404, {"model": str(tmp_path)}, "no model"),
            (404, {"adapter": str(tmp_path)}, "no model"),
            (400, {"chat_template": str(template)}, "chat_template"),
            (400, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template"),
            (400, {"messages": [{"role": "user", "content": image}]}, "image_url"),
            (400, {"response_format": schema}, "Nothing is fetched"),
        ]:
            found, body = fetch(server.url, CHAT, {"messages": USER, "max_tokens": 1} | fields)
            assert found == status and cause in body["error"]["message"]


def test_no_bad_value_is_the_servers_fault(llm):
    keys = """prompt messages input model n stream stream_options echo logprobs top_logprobs tools
        tool_choice response_format structured_outputs stop seed max_tokens priority cache_salt
        logit_bias chat_template_kwargs truncate_prompt_tokens steering_vectors encoding_format
        parallel_tool_calls thinking_token_budget add_special_tokens""".split()  # noqa: SIM905
    values = [-7, 1.5, 10**30, True, "", "\ud800", [], [[]], [None], ["a", 1], {}, {"a": []}, [{}]]
    good = {
        TEXT: SHORT,
        CHAT: {"messages": USER, "max_tokens": 1},
        "/v1/embeddings": {"input": "a"},
    }
    with serve(llm, port=0) as server:
        for path, body in good.items():
            for key in keys:
                for value in values:
                    status, found = fetch(server.url, path, body | {key: value})
                    assert status in (200, 400, 404), (path, key, value, found)
                    assert status == 200 or found["error"].keys() >= {"message", "type", "param"}
        for data in (
            b"",
            b"{",
            b"[]",
            b"\xff\xfe\xfd",
            b"[" * 10**5,
            b'{"n": 1' + b"0" * 9999 + b"}",
        ):
            assert fetch(server.url, TEXT, data)[0] == 400
        assert fetch(server.url, TEXT, json.dumps(SHORT).encode("utf-16"))[0] == 200
        assert [fetch(server.url, path)[0] for path in ("/v2", TEXT)] == [404, 405]


def test_limits_answer_at_once_even_while_the_engine_is_busy(llm):
    llm.sleep(0)
    with serve(llm, port=0, max_body_bytes=100, max_pending=3) as server:
        unsent = begin(server.url, TEXT, None, {"Content-Length": "101"}, "POST")
        assert unsent.getresponse().status == 413
        assert fetch(server.url, TEXT, iter([b" " * 60] * 2))[0] == 413  # It is sent in chunks.
        assert "--max-pending=3" in fetch(server.url, TEXT, SHORT | {"n": 4})[1]["error"]["message"]
        waiting = begin(server.url, TEXT, SHORT | {"n": 2})
        until(lambda: llm._core.requests)
        assert fetch(server.url, TEXT, SHORT | {"prompt": ["a", "b"]})[0] == 429
        llm.wake_up()
        assert len(json.load(waiting.getresponse())["choices"]) == 2
        assert fetch(server.url, TEXT, SHORT | {"n": 3})[0] == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_request(llm, stream):
    llm.sleep(0)
    with serve(llm, port=0, max_pending=2) as server:
        connection = begin(server.url, TEXT, LONG | {"stream": stream, "prompt": ["a", "b"]})
        until(lambda: llm._core.requests)
        connection.close()
        until(lambda: not llm._core.requests)
        llm.wake_up()
        assert fetch(server.url, TEXT, SHORT | {"n": 2})[0] == 200


def test_a_request_that_fails_while_it_runs_says_so(llm):
    stuck = {"prompt": "a", "structured_outputs": {"regex": "ZZ"}, "bad_words": ["Z"]}
    with serve(llm, port=0) as server:
        status, body = fetch(server.url, TEXT, stuck)
        assert status == 500 and "No token can continue" in body["error"]["message"]
        status, events = fetch(server.url, TEXT, stuck | {"stream": True})
        assert events == f"data: {json.dumps(body)}\n\ndata: [DONE]\n\n"


def test_prometheus_reads_the_metrics(llm):
    def sample(url, name):
        families = text_string_to_metric_families(fetch(url, "/metrics")[1])
        [found] = (s for family in families for s in family.samples if s.name == f"vllm:{name}")
        assert found.labels["model_name"] == 'a "model"'
        return found.value

    names = "generation_tokens_total", "e2e_request_latency_seconds_count", "num_requests_running"
    with serve(llm, port=0) as server:
        before = [sample(server.url, name) for name in names]
        fetch(server.url, TEXT, SHORT)
        assert [sample(server.url, n) - was for n, was in zip(names, before, strict=True)] == [
            3,
            1,
            0,
        ]


def test_a_port_in_use_fails_before_the_model_loads(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert cli.main(["serve", "no-such-model", "--port", str(taken.getsockname()[1])]) == 1
    assert "Choose another host or port" in capsys.readouterr().err


def test_sigterm_lets_running_requests_finish(llm):
    flags = "--port=0 --load-format=dummy --dtype=float32 --max-model-len=512 --max-num-seqs=8"
    flags += " --max-num-batched-tokens=8 --api-key k l --served-model-name a b"
    command = [sys.executable, "-m", "jaxllm", "serve", llm.model_config.model, *flags.split()]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(line for line in process.stderr if line.startswith("Serving")).split()[-1]
            assert url.startswith("http://127.0.0.1:")
            body = LONG | {"stream": True, "model": "b", "stream_options": {"include_usage": True}}
            response = begin(
                url, TEXT, body | {"n": 16}, {"Authorization": "Bearer l"}
            ).getresponse()
            process.send_signal(signal.SIGTERM)
            assert '"completion_tokens": 8000' in response.read().decode()
            assert process.wait(60) == 0
        finally:
            process.kill()
