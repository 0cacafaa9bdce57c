"""Measures the server against offline calls on the same engine, and soaks it.

python -m benchmarks.server rate   # the `batch` race, with a streaming client for each request
python -m benchmarks.server soak   # 5,000 requests to all routes, of which some leave or are bad
python -m benchmarks.server pauses # how long each heavy body holds up other clients
"""

import argparse
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from benchmarks import race
from benchmarks.http_load import streaming_rate
from benchmarks.server_pauses import pauses
from benchmarks.server_soak import soak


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
