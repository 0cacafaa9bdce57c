"""Measures what LoRA adapters cost in throughput, on the `batch` race's requests.

    python -m benchmarks.lora

Each comparison takes turns between two engines in one process, after compiling everything.
Adapters have rank 16 on every linear layer, and requests cycle through them.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks import race
from jaxllm import LLM, SamplingParams
from jaxllm.lora.request import LoRARequest
from jaxllm.runner.step.adapters import targets_of

_RANK = 16


def random_adapter(llm: LLM, number: int) -> LoRARequest:
    rng, tensors = np.random.default_rng(number), {}
    skeleton = llm._core.model_runner.store.skeleton  # `llm.model` would widen 16-bit weights.
    for name, (outputs, inputs) in targets_of(skeleton, _RANK).linears.items():
        for factor, shape in ("A", (_RANK, inputs)), ("B", (outputs, _RANK)):
            tensors[f"{name}.lora_{factor}.weight"] = 0.01 * rng.standard_normal(shape, np.float32)
    config = {"r": _RANK, "lora_alpha": _RANK}
    return LoRARequest(str(number), number, lora_tensors=tensors, peft_config=config)


def contender(
    adapters: int, requests: int, workload: str = "batch", **options: Any
) -> Callable[[int], float]:
    """Starts an engine, and returns a function that maps a seed to its output tokens a second."""
    llm = LLM(race.MODEL, dtype=race.DTYPE, max_model_len=race.MAX_LEN, **options)
    loras = [random_adapter(llm, number + 1) for number in range(adapters)] or [None]  # type: ignore[list-item]
    lengths = race.WORKLOADS[workload]

    def rate(seed: int) -> float:
        job = race.Workload(requests, lengths.prompt, lengths.output).job(seed)
        params = [
            SamplingParams(temperature=race.TEMPERATURE, max_tokens=n, ignore_eos=True)
            for _, n in job
        ]
        chosen = [loras[index % len(loras)] for index in range(requests)]
        llm.reset_prefix_cache()  # Another comparison may have used this seed.
        begun = time.perf_counter()
        llm.generate([ids for ids, _ in job], params, use_tqdm=False, lora_request=chosen)
        return sum(n for _, n in job) / (time.perf_counter() - begun)

    llm.warmup(use_tqdm=False)
    return rate


def compare(
    label: str, ours: Callable[[int], float], other: Callable[[int], float], rounds: int
) -> None:
    """Runs two contenders in alternating order, and prints the ratio of their rates."""
    ratios = []
    for seed in range(1, rounds + 1):
        rates = {each: each(seed) for each in (ours, other)[:: 1 if seed % 2 else -1]}
        ratios.append(rates[ours] / rates[other])
        print(f"  {rates[ours]:.1f} and {rates[other]:.1f} tokens/s", flush=True)
    print(f"{label}: {statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["cost", "slots"])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if args.only != "slots":
        ours, base = contender(8, 96, enable_lora=True), contender(0, 96)
        compare("8 adapters / none", ours, base, args.rounds)
        del ours, base
    if args.only != "cost":
        few, enough = (
            contender(32, 32 * 12, enable_lora=True, max_loras=n, max_num_seqs=96) for n in (8, 32)
        )
        compare("8 slots / 32 slots", few, enough, args.rounds)


if __name__ == "__main__":
    main()
