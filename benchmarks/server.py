"""Measures the server against offline calls on the same engine, and soaks it.

python -m benchmarks.server rate   # the `batch` race, with a streaming client for each request
python -m benchmarks.server soak   # 5,000 requests, of which some leave and some are bad
python -m benchmarks.server pauses # how long each heavy body holds up other clients
"""

import argparse
import asyncio
import collections
import json
import logging
import multiprocessing
import random
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from benchmarks import race
from benchmarks.http_load import post, status_and_objects, streaming_rate
from benchmarks.server_pauses import pauses
from benchmarks.shapes import write_config

_CLIENTS = 64
_BAD = b"{", b"[]", b'{"prompt": 7}', b'{"prompt": "a", "top_p": 9}', b'{"prompt": "a", "topp": 1}'


def rate(requests: int, rounds: int) -> None:
    from benchmarks.lora import compare  # The clients' process imports this module, and no JAX.
    from jaxllm import LLM, SamplingParams
    from jaxllm.server import serve

    llm = LLM(race.MODEL, dtype=race.DTYPE, max_model_len=race.MAX_LEN, generation_config="vllm")
    llm.warmup(use_tqdm=False)

    def job(seed: int) -> race.Job:
        llm.reset_prefix_cache()
        return race.WORKLOADS["batch"].job(seed)[:requests]

    def offline(seed: int) -> float:
        prompts, counts = zip(*job(seed), strict=True)
        options: dict[str, Any] = {"temperature": race.TEMPERATURE, "ignore_eos": True}
        params = [SamplingParams(max_tokens=n, **options) for n in counts]
        begun = time.perf_counter()
        llm.generate(list(prompts), params, use_tqdm=False)
        return float(sum(counts) / (time.perf_counter() - begun))

    context = multiprocessing.get_context("spawn")
    with serve(llm, port=0) as server, ProcessPoolExecutor(1, context) as clients:
        port = int(server.url.rpartition(":")[2])

        def served(seed: int) -> float:
            return clients.submit(streaming_rate, port, job(seed)).result()

        served(0)
        compare(f"{requests} streaming clients / offline", served, offline, rounds)


async def _mixed_load(port: int, options: list[dict[str, Any]]) -> dict[int, list[str]]:
    """Returns the texts of each good request that stayed to its end."""
    texts, counts, work = dict[int, list[str]](), collections.Counter[str](), enumerate(options)

    async def client(rng: random.Random) -> None:
        for number, each in work:
            kind = rng.choices(["good", "left", "bad"], [7, 2, 1])[0]
            stream, counts[kind] = rng.random() < 0.5, counts[kind] + 1
            body = (
                rng.choice(_BAD)
                if kind == "bad"
                else json.dumps(each | {"stream": stream}).encode()
            )
            leave_after = rng.choice([0, 1]) if kind == "left" else None
            response = await post(port, "/v1/completions", body, leave_after=leave_after)
            if kind == "left":
                continue
            status, objects = status_and_objects(response)
            if status != (400 if kind == "bad" else 200):
                raise SystemExit(f"A {kind} request got {response!r:.300}")
            for choice in (c for o in objects if kind == "good" for c in o["choices"]):
                texts.setdefault(number, [""] * each["n"])[choice["index"]] += choice["text"]

    await asyncio.gather(*(client(random.Random(seed)) for seed in range(_CLIENTS)))
    print(f"Sent {dict(counts)}; {len(texts)} of {counts['good']} good ones were answered.")
    return texts


def soak(requests: int) -> None:
    from benchmarks.soak import TOKENIZER
    from jaxllm import LLM, SamplingParams
    from jaxllm.server import serve

    logging.getLogger("jaxllm").setLevel(logging.ERROR)
    rng = random.Random(0)
    options = [
        {"prompt": rng.choices(range(20, 60), k=rng.randint(1, 60)), "seed": seed}
        | {"max_tokens": rng.randint(1, 40), "n": rng.choice([1, 1, 2]), "stop": "ing"}
        for seed in range(requests)
    ]
    with tempfile.TemporaryDirectory() as folder:
        write_config("tiny", folder, vocab_size=50257, eos_token_id=50256, num_hidden_layers=2)
        sizes = {"max_model_len": 128, "num_gpu_blocks_override": 64, "max_num_seqs": 32}
        llm = LLM(folder, tokenizer=TOKENIZER, load_format="dummy", batch_invariant=True, **sizes)
    with serve(llm, port=0) as server:
        texts = asyncio.run(_mixed_load(int(server.url.rpartition(":")[2]), options))
    scheduler = llm._core.scheduler
    leaked = scheduler.config.total_pages - scheduler.kv_cache_manager.allocator.available
    print(f"{len(llm._core.requests)} requests and {leaked} pages are left.")
    prompts = [options[number].pop("prompt") for number in texts]
    outputs = llm.generate(prompts, [SamplingParams(**options[n]) for n in texts], use_tqdm=False)  # type: ignore[arg-type]
    wanted = ([sample.text for sample in output.outputs] for output in outputs)
    same = sum(a == b for a, b in zip(texts.values(), wanted, strict=True))
    print(f"{same} of {len(texts)} equal the offline outputs; {scheduler.preemptions} preemptions.")
    if leaked or same < len(texts):
        raise SystemExit(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["rate", "soak", "pauses"])
    parser.add_argument("--requests", type=int)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if args.measure == "rate":
        rate(args.requests or 96, args.rounds)
    elif args.measure == "pauses":
        pauses(args.rounds)
    else:
        soak(args.requests or 5000)


if __name__ == "__main__":
    main()
