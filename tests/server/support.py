import http.client
import json
import time
from urllib.parse import urlsplit

import openai

TEXT, CHAT, EMBED = "/v1/completions", "/v1/chat/completions", "/v1/embeddings"
RESPONSES = "/v1/responses"
SHORT = {"prompt": "a", "max_tokens": 3, "ignore_eos": True}


def client_of(server, key="none"):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0)


def begin(url, path, body=None, headers=None, method=None):
    """Sends a request, and returns the connection."""
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=120)
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
    return connection


def fetch(url, path, body=None, **options):
    """Returns a response's status, and its JSON or its text."""
    response = begin(url, path, body, **options).getresponse()
    is_json = response.getheader("content-type") == "application/json"
    return response.status, json.load(response) if is_json else response.read().decode()


def events(text):
    """Returns the objects of a stream."""
    return [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def scripted_llm(name, folder, first, then=None, **options):
    """Returns a tiny model that writes `first`, or `then` once its prompt has a "~" in it."""
    import jax.numpy as jnp
    from jax.tree_util import Partial

    from tests.replies.support import build, scripted

    plain = build(name, folder)
    [mark] = plain.get_tokenizer().encode("~", add_special_tokens=False)
    scripts = (scripted(plain, text) for text in (first, first if then is None else then))
    processor = Partial(_either, jnp.array(mark), *scripts)
    return build(name, folder, logits_processors=[processor], served_model_name="m", **options)


def _either(mark, first, then, history, logits):
    import jax.numpy as jnp

    seen = (history.tokens == mark) & (jnp.arange(len(history.tokens)) < history.prompt_length)
    return jnp.where(seen.any(), then(history, logits), first(history, logits))
