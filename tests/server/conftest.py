import importlib.util

import pytest

if not all(map(importlib.util.find_spec, ("fastapi", "openai", "pydantic"))):
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(autouse=True)
def _straight_to_loopback(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
