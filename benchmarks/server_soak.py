"""Sends requests to all of the server's routes at once, and compares the answers with offline ones.

Some clients leave early, and some send bad bodies. Meanwhile an operator puts the engine to sleep,
wakes it up, and loads and unloads an adapter.
"""

import asyncio
import collections
import json
import logging
import random
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

from benchmarks.http_load import post, status_and_objects
from benchmarks.shapes import write_config

_CLIENTS, _KEY = 64, "soak"
_OPERATOR_SECONDS = 1.0
_TEMPLATE = "{{ tools | map(attribute='function.name') | join if tools }}"
_TEMPLATE += "{% for m in messages %} {{ m.role }}: {{ m.content }}{% endfor %}"
_TOOL = {"name": "go", "parameters": {"properties": {"to": {"enum": ["in", "out"]}}}}
_WORDS = "river", "lake", "sea", "the", "of", "São", "12", "?"
_QUIET: dict[str, Any] = {"use_tqdm": False}


class Job(NamedTuple):
    engine: int  # 0 generates and embeds, and 1 is a cross-encoder.
    path: str
    body: dict[str, Any]
    found: Callable[[list[Any]], Any]  # It takes the response's JSON, or a stream's events.
    expected: Callable[[Any], Any]  # It takes the engine.


def _text(rng: random.Random) -> str:
    return " ".join(rng.choices(_WORDS, k=rng.randint(1, 15)))


def _completion(rng: random.Random) -> Job:
    from jaxllm import SamplingParams

    prompt, n = rng.choices(range(20, 60), k=rng.randint(1, 60)), rng.choice([1, 1, 2])
    options: dict[str, Any] = {"seed": rng.randrange(2**31), "n": n, "stop": "ing"}
    options["max_tokens"] = rng.randint(1, 40)

    def found(objects: list[Any]) -> list[str]:
        choices = [choice for each in objects for choice in each["choices"]]
        return ["".join(c["text"] for c in choices if c["index"] == index) for index in range(n)]

    def expected(llm: Any) -> list[str]:
        [output] = llm.generate([prompt], SamplingParams(**options), **_QUIET)
        return [sample.text for sample in output.outputs]

    body = options | {"prompt": prompt, "stream": rng.random() < 0.5}
    return Job(0, "/v1/completions", body, found, expected)


def _response(rng: random.Random) -> Job:
    from jaxllm import SamplingParams

    messages, seed = [{"role": "user", "content": _text(rng)}], rng.randrange(2**31)
    most, choice = rng.randint(1, 40), rng.choice(["none", "required"])

    def found(objects: list[Any]) -> Any:
        items = objects[-1].get("response", objects[-1])["output"]
        texts = [item["content"][0]["text"] for item in items if item["type"] == "message"]
        calls = [item["arguments"] for item in items if item["type"] == "function_call"]
        deltas = "".join(event.get("delta", "") for event in objects)
        if objects[1:] and sorted(deltas) != sorted("".join(texts + calls)):
            return None
        return "".join(texts), list(map(json.loads, calls))

    def expected(llm: Any) -> Any:
        tools = {"tools": [{"type": "function", "function": _TOOL}], "tool_choice": choice}
        [output] = llm.chat(messages, SamplingParams(seed=seed, max_tokens=most), **tools, **_QUIET)
        [sample] = output.outputs
        return sample.content, [call["function"]["arguments"] for call in sample.tool_calls]

    body = {"input": messages, "seed": seed, "max_output_tokens": most, "tool_choice": choice}
    body |= {"tools": [{"type": "function", **_TOOL}], "stream": rng.random() < 0.5}
    return Job(0, "/v1/responses", body, found, expected)


def _tokenize(rng: random.Random) -> Job:
    body = {"prompt": (text := _text(rng))}
    return Job(
        0, "/tokenize", body, lambda o: o[0]["tokens"], lambda llm: llm.get_tokenizer().encode(text)
    )


def _detokenize(rng: random.Random) -> Job:
    body = {"tokens": (ids := rng.choices(range(20, 60), k=9))}
    return Job(
        0,
        "/detokenize",
        body,
        lambda o: o[0]["prompt"],
        lambda llm: llm.get_tokenizer().decode(ids),
    )


def _score(rng: random.Random) -> Job:
    query, *documents = (_text(rng) for _ in range(rng.randint(2, 5)))
    path, key = rng.choice([("/score", "queries"), ("/v1/rerank", "query")])

    def found(objects: list[Any]) -> Any:
        entries = objects[0].get("data") or objects[0]["results"]
        return {each["index"]: each.get("score", each.get("relevance_score")) for each in entries}

    def expected(llm: Any) -> Any:
        return {o.prompt_index: o.outputs.score for o in llm.score(query, documents, **_QUIET)}

    return Job(rng.randrange(2), path, {key: query, "documents": documents}, found, expected)


def _classify(rng: random.Random) -> Job:
    texts = [_text(rng) for _ in range(rng.randint(1, 3))]
    return Job(
        1,
        "/classify",
        {"input": texts},
        lambda objects: [each["probs"] for each in objects[0]["data"]],
        lambda llm: [output.outputs.probs for output in llm.classify(texts, **_QUIET)],
    )


_SHARES = {_completion: 4, _response: 4, _score: 2, _classify: 1, _tokenize: 0.5, _detokenize: 0.5}


async def _mixed_load(ports: list[int], jobs: list[Job], adapter: str) -> dict[int, Any]:
    """Returns what each good request that stayed to its end was answered."""
    answers, counts, work = dict[int, Any](), collections.Counter[str](), enumerate(jobs)

    async def client(rng: random.Random) -> None:
        for number, job in work:
            kind = rng.choices(["good", "left", "bad"], [7, 2, 1])[0]
            counts[kind] += 1
            bad = b"{", b"[]", b"{}", json.dumps(job.body | {"topp": 1}).encode()
            body = rng.choice(bad) if kind == "bad" else json.dumps(job.body).encode()
            leave_after = rng.choice([0, 1]) if kind == "left" else None
            response = await post(
                ports[job.engine], job.path, body, leave_after=leave_after, key=_KEY
            )
            if kind == "left":
                continue
            status, objects = status_and_objects(response)
            if status != (400 if kind == "bad" else 200):
                raise SystemExit(f"A {kind} request to {job.path} got {response!r:.300}")
            if kind == "good":
                answers[number] = job.found(objects)

    async def command(path: str, **fields: str) -> None:
        response = await post(ports[0], path, json.dumps(fields).encode(), key=_KEY)
        if status_and_objects(response)[0] != 200:
            raise SystemExit(f"{path} got {response!r:.300}")
        counts["commands"] += 1

    clients = asyncio.gather(*(client(random.Random(seed)) for seed in range(_CLIENTS)))
    while not clients.done():
        await asyncio.wait([clients], timeout=_OPERATOR_SECONDS)
        await command("/v1/load_lora_adapter", lora_name="a", lora_path=adapter)
        await command(f"/sleep?level={counts['commands'] // 4 % 2}&mode=keep")
        await command("/wake_up")
        await command("/v1/unload_lora_adapter", lora_name="a")
    await clients
    print(f"Sent {dict(counts)}; {len(answers)} of {counts['good']} good ones were answered.")
    return answers


def _engine(config: dict[str, Any], **options: Any) -> Any:
    from benchmarks.soak import TOKENIZER
    from jaxllm import LLM

    options |= {"max_model_len": 128, "num_gpu_blocks_override": 64, "max_num_seqs": 32}
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"vocab_size": 50257, "eos_token_id": 50256, "num_hidden_layers": 2}
        write_config("tiny", folder, **sizes, **config)
        return LLM(
            folder, tokenizer=TOKENIZER, load_format="dummy", batch_invariant=True, **options
        )


def soak(requests: int) -> None:
    from jaxllm.server import serve

    logging.getLogger("jaxllm").setLevel(logging.ERROR)
    rng = random.Random(0)
    jobs = [make(rng) for make in rng.choices([*_SHARES], [*_SHARES.values()], k=requests)]
    writer = _engine({}, chat_template=_TEMPLATE, enable_lora=True)
    judge = _engine({"architectures": ["LlamaForSequenceClassification"], "id2label": {0: "fit"}})
    options: dict[str, Any] = {"port": 0, "api_key": _KEY, "enable_admin_routes": True}
    with (
        tempfile.TemporaryDirectory() as adapter,
        serve(writer, **options) as first,
        serve(judge, **options) as second,
    ):
        writer.export_lora(writer.create_adapter(), adapter)
        ports = [int(server.url.rpartition(":")[2]) for server in (first, second)]
        answers = asyncio.run(_mixed_load(ports, jobs, adapter))
    engines = writer, judge
    schedulers = [llm._core.scheduler for llm in engines]
    left = sum(len(llm._core.requests) for llm in engines)
    leaked = sum(s.config.total_pages - s.kv_cache_manager.allocator.available for s in schedulers)
    print(f"{left} requests and {leaked} pages are left.")
    same, totals = collections.Counter[str](), collections.Counter[str]()
    for number, answer in answers.items():
        job = jobs[number]
        totals[job.path] += 1
        same[job.path] += answer == job.expected(engines[job.engine])
    for path, total in sorted(totals.items()):
        print(f"{path}: {same[path]} of {total} equal the offline outputs.")
    if left or leaked or same != totals or writer.llm_engine.list_loras():
        raise SystemExit(1)
