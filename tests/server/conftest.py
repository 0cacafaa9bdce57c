import importlib.util

import pytest

from tests.replies.support import build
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
