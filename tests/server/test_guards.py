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
from tests.replies.support import USER
from tests.server.support import CHAT, SHORT, TEXT, begin, fetch, until

LONG = SHORT | {"max_tokens": 500}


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


def test_without_a_key_other_sites_are_refused(llm):
    hosts = ["llm.example.org", "https://UI.example.org:8443"]
    with serve(llm, port=0, allowed_hosts=hosts) as server:
        for status, headers in [
            (200, {"Origin": server.url, "Content-Type": "Application/JSON; charset=utf-8"}),
            *[(200, {"Host": h}) for h in ("localhost:1", "[::1]:1", "gpu7", "LLM.example.org:1")],
            (200, {"Origin": "https://ui.example.org:8443"}),
            (403, {"Host": "other.example.org", "Origin": "http://other.example.org"}),
            (403, {"Host": "localhost.example.org"}),
            *[(403, {"Origin": o}) for o in ("https://example.org", "null", "http://127.0.0.1:1")],
            (415, {"Content-Type": "text/plain"}),
            (415, {"Content-Type": "application/x-www-form-urlencoded"}),
        ]:
            found, body = fetch(server.url, TEXT, SHORT, headers=headers)
            assert found == status, headers
            assert status != 403 or "--allowed-hosts" in body["error"]["message"]
        foreign = {"Host": "other.example.org"}
        statuses = [fetch(server.url, path, headers=foreign)[0] for path in ("/metrics", "/health")]
        assert statuses == [403, 200]
    with pytest.raises(ValueError, match="allowed_hosts must"):
        serve(llm, port=0, allowed_hosts=[""])


def test_the_command_passes_its_allowed_hosts_on(monkeypatch):
    given = []
    monkeypatch.setattr(running, "run_command", lambda _, settings, quiet: given.append(settings))
    assert cli.main(["serve", "a-model", "--allowed-hosts", "a.example", "b.example"]) == 0
    assert given[0].allowed_hosts == ["a.example", "b.example"]


def test_keys_do_not_share_a_prefix_cache(llm):
    def is_cached(server, key, **fields):
        def hits():
            return next(m.value for m in llm.get_metrics() if m.name == "vllm:prefix_cache_hits")

        body, before = SHORT | {"prompt": [7] * 33} | fields, hits()
        headers = {"Authorization": f"Bearer {key}", "Host": "any.example.org"}
        assert fetch(server.url, TEXT, body, headers=headers)[0] == 200
        return hits() > before

    with serve(llm, port=0, api_key=["a", "b"]) as one, serve(llm, port=0, api_key="c") as other:
        assert [is_cached(one, key) for key in "aabb"] == [False, True, False, True]
        assert [is_cached(one, key, cache_salt="s") for key in "aab"] == [False, True, False]
        assert not is_cached(other, "c")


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
            (400, {"messages": [{"role": "user", "content": image}]}, "no pictures"),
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
                    if status != 200:
                        assert found["error"].keys() >= {"message", "type", "param"}
                        assert "tokenization_kwargs" not in found["error"]["message"]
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
