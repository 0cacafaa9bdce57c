"""Measures how long one heavy request keeps `jaxllm serve` from answering its other clients."""

import asyncio
import contextlib
import itertools
import json
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from typing import Any

from benchmarks.http_load import post
from benchmarks.shapes import write_config

_GOAL_SECONDS = 0.25
_TOKENIZER = "openai-community/gpt2"
_CONTEXT = 65536  # So that 40,000 messages are rendered and tokenised before they are refused.
_TEXT, _CHAT = "/v1/completions", "/v1/chat/completions"
_TEMPLATE = (
    '{# <tool_call>{"name"</tool_call> #}{% for t in tools or [] %}{{ t.function.name }} '
    "{% endfor %}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
)


def _bodies(seed: int) -> Iterator[tuple[str, str, dict[str, Any], int]]:
    """Yields each heavy body's name, route, fields and status. No seed repeats another's work."""
    rng = random.Random(seed)
    words = ["".join(rng.choices("abcdefghijklmnop", k=rng.randint(3, 9))) for _ in range(20_000)]
    text = " ".join(rng.choices(words, k=2_200_000))[:15_000_000]
    ask, cut = [{"role": "user", "content": "Hello"}], {"truncate_prompt_tokens": 64}

    def tool(number: int) -> dict[str, Any]:
        properties = {word: {"type": "string"} for word in rng.sample(words, 6)}
        schema = {"type": "object", "properties": properties, "required": [*properties][:1]}
        return {"type": "function", "function": {"name": f"tool{number}", "parameters": schema}}

    yield "128 tools", _CHAT, {"messages": ask, "tools": [*map(tool, range(128))]}, 200
    yield "15 MB of text, truncated", _TEXT, {"prompt": text, **cut}, 200
    huge = [{"role": "user", "content": text}]
    yield "15 MB in a message, truncated", _CHAT, {"messages": huge, **cut}, 200
    many = [{"role": "user", "content": word} for word in rng.choices(words, k=40_000 + seed)]
    yield "40,000 messages", _CHAT, {"messages": many}, 400
    values = [{word: [number]} for number, word in enumerate(rng.choices(words, k=170_000))]
    yield "500,000 JSON values", _TEXT, {"prompt": "Hello", "metadata": values}, 200
    echo = {"prompt": rng.choices(range(50_000), k=500), "echo": True, "logprobs": 20, "n": 96}
    yield "a million scores", _TEXT, echo, 200
    yield "a million scores, streamed", _TEXT, echo | {"stream": True}, 200
    rules = (f'r{n} ::= "{word}" r{n + 1} | "{n}"' for n, word in enumerate(words[:4000]))
    grammar = "\n".join(["root ::= r0", *rules, 'r4000 ::= "."'])
    body = {"prompt": "Hello", "structured_outputs": {"grammar": grammar}}
    yield "a grammar of 4,000 rules", _TEXT, body, 200


async def _follow_health(port: int, times: list[float]) -> None:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with contextlib.closing(writer):
        while True:
            writer.write(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
            await reader.readuntil(b"\r\n\r\n")
            times.append(time.perf_counter())
            await asyncio.sleep(0.005)


async def _follow_stream(port: int, times: list[float]) -> None:
    """Streams one short reply after another, so that every step has about the same shape."""
    fields = {"prompt": "Hello", "max_tokens": 400, "ignore_eos": True, "stream": True}
    body = json.dumps(fields)
    while True:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        with contextlib.closing(writer):
            head = f"POST {_TEXT} HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n"
            writer.write((head + body).encode())
            while await reader.read(2**16):
                times.append(time.perf_counter())


async def _measure(port: int, path: str, body: bytes, status: int) -> list[float]:
    """Returns the longest pauses of `/health` and of a stream, and the body's own seconds."""
    beats: list[list[float]] = [[], []]
    tasks = [
        asyncio.ensure_future(follow(port, times))
        for follow, times in zip((_follow_health, _follow_stream), beats, strict=True)
    ]

    async def both_beat() -> None:
        wanted = [len(times) + 5 for times in beats]
        while any(len(times) < count for times, count in zip(beats, wanted, strict=True)):
            for task in (await asyncio.wait(tasks, timeout=0.01))[0]:
                task.result()

    await both_beat()
    for times in beats:
        del times[:-1]
    begun, response = time.perf_counter(), await post(port, path, body)
    seconds = time.perf_counter() - begun
    await both_beat()
    for task in tasks:
        task.cancel()
    if int(response[9:12]) != status or (status == 200 and b'{"error": {' in response):
        raise SystemExit(f"A heavy request got {response[:600]!r}")
    return [*(max(b - a for a, b in itertools.pairwise(times)) for times in beats), seconds]


@contextlib.contextmanager
def _server() -> Iterator[int]:
    """Runs `jaxllm serve` on a tiny model with random weights, and yields its port."""
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"vocab_size": 50257, "eos_token_id": 50256, "max_position_embeddings": _CONTEXT}
        write_config("tiny", folder, **sizes)
        flags = f"--port=0 --load-format=dummy --dtype=float32 --tokenizer={_TOKENIZER}"
        flags += " --max-num-seqs=16 --max-num-batched-tokens=64"
        command = [sys.executable, "-m", "jaxllm", "serve", folder, *flags.split()]
        command.append(f"--chat-template={_TEMPLATE}")
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            assert process.stderr
            try:
                said = ""
                while not (line := process.stderr.readline()).startswith("Serving at"):
                    if not line:
                        raise SystemExit(f"The server did not start:\n{said}")
                    said += line
                threading.Thread(target=process.stderr.read, daemon=True).start()
                yield int(line.rpartition(":")[2])
            finally:
                process.kill()


def pauses(rounds: int) -> None:
    """Prints the worst of some rounds, after a first in which the engine compiles its programs."""
    found: dict[str, list[list[float]]] = {}
    with _server() as port:
        for seed in range(rounds + 1):
            for name, path, fields, status in _bodies(seed):
                body = json.dumps({"max_tokens": 2} | fields).encode()
                found.setdefault(name, []).append(asyncio.run(_measure(port, path, body, status)))
    print(f"{'Seconds':32}{'/health':>9}{'stream':>9}{'itself':>9}   The same, the first time")
    longest = 0.0
    for name, (first, *later) in found.items():
        worst = [max(column) for column in zip(*later, strict=True)]
        longest = max(longest, *worst[:2])
        print(f"{name:32}" + "".join(f"{seconds:9.2f}" for seconds in worst + first))
    print(f"The longest pause is {longest:.2f} s, and the goal is {_GOAL_SECONDS} s.")
