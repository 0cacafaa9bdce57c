"""Measures what compiling ahead in threads gains over compiling each program on first use.

    python -m benchmarks.precompile cpu
    JAX_PLATFORMS=cpu python -m benchmarks.precompile h100

Each start is a new process, and the two kinds take turns. On the CPU it times the first token and
the first pass of the `single` workload of `benchmarks.race`, with an empty compilation cache and a
warm one. For a GPU nothing runs: the programs are compiled for it, and a sleep stands in for
loading the weights at 1.5 GB/s. The first token then needs one bucket and its sampler, and the
first pass needs every bucket.
"""

import argparse
import contextlib
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax

from benchmarks import race
from benchmarks.compile_report import MODELS, hardware_of
from benchmarks.cross_compile import cards
from benchmarks.shapes import write_config
from jaxllm import LLM, EngineArgs, SamplingParams
from jaxllm.engine.startup.model_config import describe_model
from jaxllm.engine.startup.refusal import plan_or_refuse
from jaxllm.engine.startup.sizing import Sizing
from jaxllm.models.loader.loading import expected_types
from jaxllm.models.loader.sharding import shard
from jaxllm.models.parallel.placement import Placement
from jaxllm.runner.compilation.blueprint import Blueprint
from jaxllm.runner.compilation.precompiler import Lowering, Precompiler
from jaxllm.runner.kernels import backends
from jaxllm.runner.kernels.selection import Kernels
from jaxllm.sampling.settings import Mode

_LOADING_RATE = 1.5e9  # Bytes a second.
_FIRST_PROMPT = 128


def on_the_cpu(ahead: bool) -> Iterator[None]:
    """Starts a real engine, and yields at its first token and at the end of its first pass."""
    off = mock.patch.object(Blueprint, "lowerings", return_value=[])
    with contextlib.nullcontext() if ahead else off:
        llm = LLM(race.MODEL, dtype=race.DTYPE, max_model_len=race.MAX_LEN, use_tqdm_on_load=False)
    for seed, length in enumerate((1, 128)):
        [(prompt, _)] = race.WORKLOADS["single"].job(seed)
        params = SamplingParams(temperature=race.TEMPERATURE, max_tokens=length, ignore_eos=True)
        llm.generate([prompt], params, use_tqdm=False)
        yield


def card_lowerings(target: str, args: EngineArgs) -> tuple[list[Any], int]:
    """Returns what an engine on that card would compile ahead, and the bytes of its weights."""
    hardware, shards = hardware_of(target), args.tensor_parallel_size
    config, model = describe_model(args, hardware)
    footprint, plan = plan_or_refuse(Sizing(args, config, model, shards, hardware, None))
    name, attention = next(iter(backends.candidates(footprint.spec, hardware).items()))
    product = (
        backends.lora_product_for("auto", args.max_loras, hardware) if args.enable_lora else None
    )
    net = backends.delta_net_for("auto", footprint)
    kernels = Kernels(
        {**dict.fromkeys(footprint.specs, attention), **({net.spec: net} if net else {})},
        (name,),
        backends.cutoff_for("auto", hardware),
        product,
        backends.grouped_matmul_for("auto", footprint.model, hardware),
    )
    part, placement = shard(model, shards).part, Placement(cards(target, shards), shards)
    blueprint = Blueprint(part, placement, kernels, footprint)

    def for_the_card(lowering: Lowering) -> list[jax.stages.Lowered]:
        with jax.default_device(placement.devices[0]):
            return lowering()

    lowerings = blueprint.lowerings(expected_types(part, None), every=True)
    return [functools.partial(for_the_card, each) for each in lowerings], plan.weights


def for_a_card(target: str, ahead: bool) -> Iterator[None]:
    """Simulates a start on a GPU, and yields when the first token and first pass are compiled."""
    with tempfile.TemporaryDirectory() as folder:
        args = EngineArgs(write_config(MODELS[target], folder), num_gpu_blocks_override=8192)
        lowerings, weights = card_lowerings(target, args)
    precompiler = Precompiler()
    precompiler.start(lowerings if ahead else [])
    time.sleep(weights / _LOADING_RATE)
    forwards: dict[int, Lowering] = {}
    samplers = []
    for lowering in lowerings:
        first, *others = lowering.args[0].args
        if not others:
            forwards.setdefault(first.tokens, lowering)
        elif not isinstance(others[0], Mode) or others[0] == Mode.TEMPERATURE:
            samplers.append(lowering)
    # A large workload starts with the largest bucket, and goes through the others as it drains.
    for needed in [forwards[_FIRST_PROMPT], *samplers[:2]], [*samplers, *forwards.values()][::-1]:
        for program in (program for lowering in needed for program in lowering()):
            program.compile()
        yield
    precompiler.stop()


def one_start(where: str, ahead: bool) -> None:
    """Times one start in this process, and prints the seconds as JSON."""
    begun = time.perf_counter()
    marks = on_the_cpu(ahead) if where == "cpu" else for_a_card(where, ahead)
    token, whole = (time.perf_counter() - begun for _ in marks)
    print(json.dumps({"to the first token": token, "the first pass": whole - token}))


def compare(where: str, rounds: int) -> None:
    """Times both kinds of start in new processes, and prints the medians and their ratios."""
    seconds: dict[str, dict[str, list[float]]] = {}
    for _ in range(rounds):
        for kind in "lazy", "ahead":
            with tempfile.TemporaryDirectory() as cache:
                for state in ("empty", "warm") if where == "cpu" else ("empty",):
                    command = [sys.executable, "-m", __spec__.name, where, "--one", kind]
                    variables = {"JAX_COMPILATION_CACHE_DIR": cache} if where == "cpu" else {}
                    printed = subprocess.check_output(command, env=os.environ | variables)
                    for measure, value in json.loads(printed.splitlines()[-1]).items():
                        by_kind = seconds.setdefault(f"{state} cache, {measure}", {})
                        by_kind.setdefault(kind, []).append(value)
    for measure, by_kind in seconds.items():
        ratios = [a / b for a, b in zip(by_kind["lazy"], by_kind["ahead"], strict=True)]
        lazy, ahead = map(statistics.median, by_kind.values())
        spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
        print(f"{measure}: {lazy:.1f} s lazily, {ahead:.1f} s ahead; {spread} times sooner")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("where", choices=["cpu", *MODELS])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--one", choices=["lazy", "ahead"], help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.one:
        one_start(args.where, args.one == "ahead")
    else:
        compare(args.where, args.rounds)


if __name__ == "__main__":
    main()
