import importlib.util

import pytest

from tests.replies.support import FAMILIES, build
from tests.support import assert_idle

if not all(map(importlib.util.find_spec, ("fastapi", "openai", "pydantic"))):
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(autouse=True)
def _straight_to_loopback(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("VLLM_API_KEY", raising=False)


@pytest.fixture(scope="session")
def _llm(tmp_path_factory):
    return build("qwen3", tmp_path_factory.mktemp("served"), served_model_name='a "model"')


@pytest.fixture
def llm(_llm):
    """A shared tiny model with a context of 512 tokens. The test must leave it idle."""
    yield _llm
    _llm.wake_up()
    assert_idle(_llm)


@pytest.fixture(scope="module")
def _server(_llm):
    from jaxllm.server import serve

    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("VLLM_API_KEY", raising=False)
        server = serve(_llm, port=0)
    with server:
        yield server


@pytest.fixture
def url(_server, llm):
    return _server.url


@pytest.fixture(scope="session")
def _agent_server(tmp_path_factory):
    from jaxllm.server import serve
    from tests.server.support import scripted_llm

    words = FAMILIES["qwen3"]
    texts = words.thought + "So." + words.calls, words.thought + '{"answer": "mild"}'
    llm = scripted_llm("qwen3", tmp_path_factory.mktemp("agent"), *texts)
    with serve(llm, port=0, api_key="none") as server:
        yield server, llm


@pytest.fixture
def agent_server(_agent_server):
    """Serves a model "m" that thinks and makes two calls, and answers once it has seen a "~"."""
    yield _agent_server[0]
    assert_idle(_agent_server[1])
