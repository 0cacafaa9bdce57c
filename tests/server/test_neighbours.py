"""No client, and nothing that the engine's owner does, leaves another client stuck or misled."""

import contextlib
import http.client
import json
import signal
import socket
import threading
from urllib.parse import urlsplit

import pytest

from jaxllm.engine.requests.restrictions import RulesBuilder
from jaxllm.entrypoints.chat.renderer import Renderer
from jaxllm.entrypoints.openai.choices import ChoicesWriter
from jaxllm.server import connections, inference, running, serve
from tests.replies.support import USER
from tests.server.support import CHAT, SHORT, TEXT, begin, events, fetch, until


@pytest.mark.parametrize(
    ("owner", "stage", "fields"),
    [
        (inference, "read_body", {"user": "a" * 10**5}),
        (Renderer, "render", {}),
        (RulesBuilder, "rules", {}),
        (ChoicesWriter, "whole", {}),
        (ChoicesWriter, "chunks", {"stream": True, "logprobs": True}),
    ],
)
def test_others_are_answered_while_one_request_is_slow(url, monkeypatch, owner, stage, fields):
    usual, entered, release = getattr(owner, stage), threading.Event(), threading.Event()
    released_in_time = []

    def slowly(*args, **options):
        if not entered.is_set():
            entered.set()
            released_in_time.append(release.wait(60))
        return usual(*args, **options)

    monkeypatch.setattr(owner, stage, slowly)
    slow = begin(url, CHAT, {"messages": USER, "max_tokens": 1} | fields)
    assert entered.wait(60)
    statuses = fetch(url, "/health")[0], fetch(url, TEXT, SHORT)[0]
    release.set()
    response = slow.getresponse()
    assert b"choices" in response.read() and (statuses, released_in_time) == ((200, 200), [True])


@contextlib.contextmanager
def unread_reply(llm, monkeypatch):
    """Yields a server, and a stream that fills its queue and is far larger than the buffers."""
    bind = running.Settings.bind

    def with_small_buffers(settings):
        (listener := bind(settings)).setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        return listener

    monkeypatch.setattr(running.Settings, "bind", with_small_buffers)
    with serve(llm, port=0, max_pending=8) as server:
        connection = http.client.HTTPConnection(urlsplit(server.url).netloc)
        connection.sock = socket.socket()
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.sock.connect(("127.0.0.1", connection.port))
        body = SHORT | {"n": 8, "max_tokens": 30, "logprobs": 20, "stream": True}
        connection.request("POST", TEXT, json.dumps(body))
        with contextlib.closing(connection), connection.getresponse() as response:
            yield server, response


def assert_ends_with_the_reply_unread(server, response):
    until(lambda: not server._thread.is_alive())
    with pytest.raises((http.client.IncompleteRead, ConnectionResetError)):
        response.read()


def test_an_unread_reply_leaves_the_queue_and_a_second_sigterm_ends_the_server(llm, monkeypatch):
    monkeypatch.setattr(connections, "READ_SECONDS", 3600)
    with unread_reply(llm, monkeypatch) as (server, response):
        until(lambda: fetch(server.url, TEXT, SHORT)[0] == 200)
        for _ in range(2):
            server._server.handle_exit(signal.SIGTERM, None)
        assert_ends_with_the_reply_unread(server, response)


def test_an_unread_reply_is_dropped_so_one_sigterm_is_enough(llm, monkeypatch):
    monkeypatch.setattr(connections, "READ_SECONDS", 0.05)
    with unread_reply(llm, monkeypatch) as (server, response):
        server._server.handle_exit(signal.SIGTERM, None)
        assert_ends_with_the_reply_unread(server, response)


def test_an_offer_of_http_2_is_answered_in_http_1(url):
    offer = {
        "Connection": "Upgrade, HTTP2-Settings",
        "Upgrade": "h2c",
        "HTTP2-Settings": "AAMAAABk",
    }
    status, body = fetch(url, TEXT, SHORT, headers=offer)
    assert (status, body["usage"]["completion_tokens"]) == (200, 3)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("fields", [{}, {"response_format": {"type": "json_object"}}])
def test_sleep_fails_the_requests_that_it_aborts(llm, url, caplog, stream, fields):
    llm.sleep(0)
    connection = begin(url, TEXT, SHORT | fields | {"stream": stream, "n": 2})
    until(lambda: llm._core.requests)
    llm.sleep(0)
    assert "2 were aborted" in caplog.text
    response = connection.getresponse()
    [body] = events(response.read().decode()) if stream else [json.load(response)]
    assert response.status == (200 if stream else 503)
    assert "went to sleep" in body["error"]["message"]
