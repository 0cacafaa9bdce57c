"""vLLM's routes beside OpenAI's: tokens, scores, classes, and those that change the engine."""

import json
import signal

import numpy as np
import pytest
from scipy.special import softmax

import jaxllm
from jaxllm import LLM, cli
from jaxllm.server import running, serve
from tests.replies.support import TOOLS, USER
from tests.server.support import CHAT, EMBED, RESPONSES, SHORT, TEXT, begin, events, fetch, until
from tests.support import greedy, random_checkpoint, reference_logprobs, tiny_llm

KEY = {"Authorization": "Bearer k"}
LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
QUERY, DOCUMENTS = "How big is {{ Berlin }}?", ["It has 3.7 million people.", "b", "long, " * 9]
PAIRS = {"queries": QUERY, "documents": DOCUMENTS}
RANK = {"query": QUERY, "documents": DOCUMENTS}
BODIES = {
    RESPONSES: {"input": "a", "max_output_tokens": 1},
    "/tokenize": {"prompt": "a"},
    "/detokenize": {"tokens": [5]},
    "/classify": {"input": "a"},
    **dict.fromkeys(("/score", "/v1/score"), PAIRS),
    **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), RANK),
}
ADMIN = {LOAD: {}, UNLOAD: {}, "/sleep": {}, "/wake_up": {}, "/is_sleeping": None}


def scores(body):
    assert [each["index"] for each in body["data"]] == [*range(len(body["data"]))]
    return [each["score"] for each in body["data"]]


def test_tokenize_gives_what_the_model_gets_and_detokenize_undoes_it(llm, url):
    tokenizer, text = llm.get_tokenizer(), "São <think>" + "orbit " * 600
    ids = tokenizer.encode(text)
    found = fetch(url, "/tokenize", {"prompt": text, "return_token_strs": True})[1]
    strings = tokenizer.convert_ids_to_tokens(ids)
    assert found == {"count": len(ids), "max_model_len": 512, "tokens": ids, "token_strs": strings}
    assert len(ids) > 512
    assert fetch(url, "/detokenize", {"tokens": [*ids, 1]})[1] == {"prompt": text + "</s>"}
    chat = {"messages": USER, "tools": TOOLS}
    given = fetch(url, CHAT, chat | {"max_tokens": 1, "return_token_ids": True})[1]
    assert fetch(url, "/tokenize", chat)[1]["tokens"] == given["prompt_token_ids"]
    assert fetch(url, "/tokenize", {"prompt": ""})[1]["count"] == 0
    assert fetch(url, "/detokenize", {"tokens": [], "user": "u"})[1] == {"prompt": ""}


@pytest.mark.parametrize(
    ("path", "body", "status", "key"),
    [
        ("/tokenize", {}, 400, "prompt"),
        ("/tokenize", {"prompt": "a" * (2**20 + 1)}, 400, "prompt"),
        ("/tokenize", {"prompt": "a", "model": "other"}, 404, "model"),
        ("/tokenize", {"prompt": "a", "truncate_prompt_tokens": 1}, 400, "truncate_prompt_tokens"),
        ("/tokenize", {"messages": USER, "chat_template": "{{ 1 }}"}, 400, "messages"),
        *[("/detokenize", {"tokens": t}, 400, "tokens") for t in ([-1], [10**6], ["a"], [True], 1)],
        ("/classify", {"input": "a"}, 400, None),
        ("/score", {"queries": "a"}, 400, "documents"),
        ("/score", PAIRS | {"queries": ["a", "b"]}, 400, "queries"),
        ("/score", {"text_1": "a", "text_2": ["b", "orbit " * 600]}, 400, "text_2"),
        ("/score", {"text_1": "orbit " * 600, "text_2": ["a", "b"]}, 400, "text_1"),
        ("/rerank", RANK | {"query": "orbit " * 600}, 400, "query"),
        ("/score", PAIRS | {"stream": True}, 400, "stream"),
        ("/rerank", RANK | {"documents": []}, 400, "documents"),
        ("/rerank", RANK | {"top_n": -1}, 400, "top_n"),
        ("/rerank", RANK | {"max_tokens_per_doc": 5}, 400, "max_tokens_per_doc"),
    ],
)
def test_an_error_names_its_key(url, path, body, status, key):
    found = fetch(url, path, body)
    assert (found[0], found[1]["error"]["param"]) == (status, key)


@pytest.mark.slow
def test_no_bad_value_is_the_servers_fault(url):
    keys = {
        RESPONSES: "input instructions tools tool_choice text reasoning include metadata "
        "max_output_tokens top_logprobs truncation parallel_tool_calls store n",
        "/tokenize": "prompt messages model add_special_tokens return_token_strs prompt_token_ids",
        "/detokenize": "tokens model",
        "/score": "queries documents use_activation truncate_prompt_tokens cache_salt priority",
        "/rerank": "query documents top_n return_documents request_id model",
    }
    values = [-7, 1.5, 10**30, True, "", "\ud800", [], [[]], [None], ["a", 1], {}, {"a": []}, [{}]]
    cases = [(p, {key: v}) for p, some in keys.items() for key in some.split() for v in values]
    call = {"type": "function_call", "call_id": "a", "name": "now", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "a", "output": "b"}
    thought = {"type": "reasoning", "content": [], "summary": [], "encrypted_content": ""}
    for item in call, result, thought, *USER:
        items = (item | {key: value} for key in item for value in values)
        cases += [(RESPONSES, {"input": [*USER, call, each]}) for each in items]
    for path, fields in cases:
        status, found = fetch(url, path, BODIES[path] | fields)
        assert status in (200, 400, 404), (path, fields, found)


def test_every_route_has_the_guards(llm):
    routes = BODIES | ADMIN | {"/version": None}
    with serve(llm, port=0, api_key="k", enable_admin_routes=True, max_body_bytes=9) as server:
        for path, body in routes.items():
            assert fetch(server.url, path, body)[0] == 401
            assert body is None or fetch(server.url, path, b" " * 10, headers=KEY)[0] == 413
            assert body is None or fetch(server.url, path, b"[]", headers=KEY)[0] == 400
        assert fetch(server.url, "/version", headers=KEY)[1] == {"version": jaxllm.__version__}
    llm.sleep(0)
    with serve(llm, port=0, max_pending=3) as server:
        waiting = begin(server.url, "/rerank", RANK)
        until(lambda: llm._core.requests)
        for path, body in BODIES.items():
            assert fetch(server.url, path, body, headers={"Origin": "https://a.example"})[0] == 403
            assert fetch(server.url, path, body, headers={"Content-Type": "text/plain"})[0] == 415
            assert fetch(server.url, path, body)[0] == 429
        waiting.close()
        until(lambda: not llm._core.requests)
        for path, body in ADMIN.items():
            status, found = fetch(server.url, path, body)
            assert status == 404 and "--enable-admin-routes" in found["error"]["message"]


def test_usage_has_the_cached_tokens(llm, url):
    llm.reset_prefix_cache()
    text = "orbit " * 20
    chat = {"messages": [{"role": "user", "content": text}], "max_tokens": 1}
    first, second = (fetch(url, CHAT, chat)[1]["usage"] for _ in range(2))
    cached = llm.chat(chat["messages"], greedy(1), use_tqdm=False)[0].num_cached_tokens
    counts = [each["prompt_tokens_details"]["cached_tokens"] for each in (first, second)]
    assert counts == [0, cached] and cached
    stream = {"stream": True, "n": 2, "stream_options": {"include_usage": True}}
    last = events(fetch(url, CHAT, chat | stream)[1])[-1]["usage"]
    assert last["prompt_tokens_details"]["cached_tokens"] == cached
    usage = fetch(url, RESPONSES, {"input": text, "max_output_tokens": 1})[1]["usage"]
    assert usage["input_tokens_details"]["cached_tokens"] == cached


def test_a_model_that_embeds_scores_by_cosine_and_ranks(url):
    found = fetch(url, EMBED, {"input": [QUERY, *DOCUMENTS]})[1]["data"]
    query, *documents = (np.array(each["embedding"]) for each in found)
    wanted = np.array([query @ d / np.linalg.norm(query) / np.linalg.norm(d) for d in documents])
    for keys in ("queries", "documents"), ("queries", "items"), ("text_1", "text_2"):
        body = dict(zip(keys, (QUERY, DOCUMENTS), strict=True))
        assert scores(fetch(url, "/v1/score", body)[1]) == pytest.approx(wanted, abs=1e-5)
    pairs = {"data_1": [QUERY, "b"], "data_2": [DOCUMENTS[0], "b"]}
    assert scores(fetch(url, "/score", pairs)[1]) == pytest.approx([wanted[0], 1], abs=1e-5)
    assert fetch(url, "/v1/rerank", RANK | {"top_n": 2})[1]["results"] == [
        {"index": n, "relevance_score": pytest.approx(wanted[n], abs=1e-5)}
        | {"document": {"text": DOCUMENTS[n]}}
        for n in np.argsort(-wanted)[:2]
    ]
    wrapped = {"documents": [{"text": text} for text in DOCUMENTS], "return_documents": False}
    results = fetch(url, "/v2/rerank", RANK | wrapped)[1]["results"]
    assert [each["index"] for each in results] == [*np.argsort(-wanted)]
    assert "document" not in results[0]


@pytest.mark.slow
def test_a_cross_encoder_uses_the_servers_template_as_transformers_would(tmp_path):
    from tests.pooling import test_rerankers as own

    folder, model, tokenizer = own.decoder(tmp_path, tie_word_embeddings=True)
    logits, pairs = own.logits(model, tokenizer), {"text_1": own.QUERY, "text_2": own.DOCUMENTS}
    options = {"runner": "pooling", "hf_overrides": own.QWEN, "chat_template": own.TEMPLATE}
    with LLM(folder, **options, **own.SIZES) as llm, serve(llm, port=0, api_key="k") as server:
        found = fetch(server.url, "/score", pairs, headers=KEY)[1]
        assert scores(found) == pytest.approx(softmax(logits, axis=1)[:, 1], abs=2e-5)
        texts = (f"Q: {own.QUERY} D: {each} Relevant?" for each in own.DOCUMENTS)
        assert found["usage"]["total_tokens"] == sum(len(tokenizer.encode(t)) for t in texts)
        found = fetch(server.url, "/score", pairs | {"use_activation": False}, headers=KEY)[1]
        assert scores(found) == pytest.approx(logits[:, 1] - logits[:, 0], abs=1e-4)
        huge = {"query": "a" * 2**20, "documents": ["b"] * 17, "truncate_prompt_tokens": 9}
        assert (
            "past its limit"
            in fetch(server.url, "/rerank", huge, headers=KEY)[1]["error"]["message"]
        )
        for path, body in (RESPONSES, {"input": "a"}), ("/tokenize", {"messages": USER}):
            assert "only pools" in fetch(server.url, path, body, headers=KEY)[1]["error"]["message"]


@pytest.mark.slow
def test_classes_are_those_of_transformers(tmp_path):
    import torch

    from tests.pooling import test_rerankers as own

    labels = {"id2label": dict(enumerate("xyz")), "pad_token_id": 0}
    folder, model, tokenizer = own.decoder(tmp_path, head="ForSequenceClassification", **labels)
    with torch.no_grad():
        logits = [model(torch.tensor([tokenizer.encode(t)])).logits[0].numpy() for t in DOCUMENTS]
    with LLM(folder, **own.SIZES) as llm, serve(llm, port=0) as server:
        assert fetch(server.url, "/classify", {"input": DOCUMENTS})[1]["data"] == [
            {"index": n, "label": "xyz"[each.argmax()], "num_classes": 3}
            | {"probs": pytest.approx(softmax(each), abs=2e-5)}
            for n, each in enumerate(logits)
        ]
        status, found = fetch(server.url, "/score", PAIRS)
        assert status == 400 and "Use /classify" in found["error"]["message"]


@pytest.mark.slow
def test_pictures_in_responses_and_in_tokenize(tmp_path):
    from jaxllm.multimodal.utils import encode_image_url
    from tests.images import test_interfaces as its
    from tests.images.support import Family

    own, picture = Family.save("qwen3_vl", tmp_path), encode_image_url(its.WIDE)
    chat = {"messages": its.asking(its.at(picture))}
    named = {"return_tokens_as_token_ids": True, "include": ["message.output_text.logprobs"]}

    def respond(image_url):
        parts = [
            {"type": "input_text", "text": "a"},
            {"type": "input_image", "image_url": image_url},
        ]
        return fetch(
            server.url,
            RESPONSES,
            its.GREEDY | named | {"input": [{"role": "user", "content": parts}]},
        )[1]

    with serve(own.llm(), port=0) as server:
        found = respond(picture)
        tokens = [each["token"] for each in found["output"][0]["content"][0]["logprobs"]]
        assert tokens == [f"token_id:{token}" for token in its.best(own, its.WIDE)]
        assert fetch(server.url, "/tokenize", chat)[1]["count"] == found["usage"]["input_tokens"]
        assert "Send a data: URL" in respond(str(tmp_path / "a.png"))["error"]["message"]


def test_admin_routes_need_a_key_before_the_model_loads(llm, capsys, monkeypatch):
    with pytest.raises(ValueError, match="api_key must be set with enable_admin_routes"):
        serve(llm, port=0, enable_admin_routes=True)
    command = ["serve", "no-such-model", "--enable-admin-routes"]
    assert cli.main(command) and "must be set with" in capsys.readouterr().err
    given = []
    monkeypatch.setattr(running, "run_command", lambda _, settings, quiet: given.append(settings))
    assert cli.main([*command, "--api-key", "k"]) == 0 and given[0].enable_admin_routes


def test_sleep_and_wake_up_even_with_the_queue_full(llm):
    def ask(path, body=b""):
        return fetch(server.url, path, body, headers=KEY)

    with serve(llm, port=0, api_key="k", enable_admin_routes=True, max_pending=1) as server:
        wanted = ask(TEXT, SHORT | {"seed": 0})[1]["choices"]
        for query in "level=2", "level=a", "mode=a", "levle=0":
            assert ask(f"/sleep?{query}")[0] == 400
        assert ask("/sleep", {"level": 0})[0] == ask("/wake_up?tags=a")[0] == 400
        assert ask("/is_sleeping", None)[1] == {"is_sleeping": False}
        assert ask("/sleep") == (200, "") and "weights" in llm._core.asleep
        waiting = begin(server.url, TEXT, SHORT | {"seed": 0}, KEY)
        until(lambda: llm._core.requests)
        assert ask("/sleep?mode=wait")[0] == 200  # It has nothing to wait for while it sleeps.
        assert ask("/wake_up?tags=weights")[0] == 200
        assert ask("/is_sleeping", None)[1] == {"is_sleeping": True}
        assert ask("/wake_up")[0] == 200
        assert json.load(waiting.getresponse())["choices"] == wanted
        assert (
            "--enable-lora"
            in ask(LOAD, {"lora_name": "a", "lora_path": "b"})[1]["error"]["message"]
        )
        assert ask("/sleep?level=0&mode=wait")[0] == 200
        waiting = begin(server.url, TEXT, SHORT, KEY)
        until(lambda: llm._core.requests)
        server._server.handle_exit(signal.SIGTERM, None)  # Nobody could wake it up after this.
        until(lambda: not server._thread.is_alive())


@pytest.mark.slow
def test_adapters_are_loaded_replaced_and_unloaded(tmp_path):
    from tests.lora.support import random_adapter

    base, ids = random_checkpoint("qwen3", tmp_path / "base"), [5, 6, 7, 8]
    models = [random_adapter(base, tmp_path / str(seed), seed=seed) for seed in range(2)]
    wanted = [reference_logprobs(m, ids)[range(3), ids[1:]].sum() for m in (base, *models)]
    assert np.diff(sorted(wanted)).min() > 1e-3
    llm = tiny_llm(tmp_path / "base", enable_lora=True, max_cpu_loras=1, served_model_name="m")

    def ask(path, body=None):
        return fetch(server.url, path, body, headers=KEY)

    def load(name, folder, **more):
        return ask(LOAD, {"lora_name": name, "lora_path": str(tmp_path / folder), **more})[0]

    def total(name):
        body = {"model": name, "prompt": ids, "max_tokens": 0, "echo": True, "logprobs": 0}
        return sum(ask(TEXT, body)[1]["choices"][0]["logprobs"]["token_logprobs"][1:])

    with serve(llm, port=0, api_key="k", enable_admin_routes=True) as server:
        assert (load("a", "0"), load("b", "1")) == (200, 200)
        assert [*map(total, "mab")] == pytest.approx(wanted, abs=1e-4)
        (tmp_path / "empty").mkdir()
        for name, folder, replaces in (
            *[(name, "1", False) for name in ("a", "m", "", "a\r\nb")],
            *[(name, "empty", True) for name in "ac"],
        ):
            assert load(name, folder, load_inplace=replaces) == 400
        assert total("a") == pytest.approx(wanted[1], abs=1e-4)
        assert load("a", "1", load_inplace=True) == 200
        assert total("a") == pytest.approx(wanted[2], abs=1e-4)
        assert [ask(UNLOAD, {"lora_name": "a"})[0] for _ in range(2)] == [200, 404]
        assert [each["id"] for each in ask("/v1/models")[1]["data"]] == ["m", "b"]
        assert ask(TEXT, SHORT | {"model": "a"})[0] == 404 and len(llm.llm_engine.list_loras()) == 1
