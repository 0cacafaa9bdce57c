"""Measures whether one process keeps many replicas busy, with a sleep for each one's device.

    python -m benchmarks.replicas [--replicas 8] [--step-ms 10] [--seqs 256]

The host does all its usual work, and runs a tiny model on simulated devices. But a step's tokens
count as ready only once the stand-in has spent its time on them, after those of the step before.
"""

import argparse
import statistics
import tempfile
import time
from typing import Any

import jax
import numpy as np

from benchmarks.shapes import write_config
from jaxllm import LLM, SamplingParams
from jaxllm.runner.model_runner import ModelRunner

# Simulated devices share the host's cores, so the model must give them next to nothing to do.
_LEAST: dict[str, Any] = {
    "architectures": ["MistralForCausalLM"], "model_type": "mistral", "sliding_window": 16,
    "vocab_size": 128, "hidden_size": 16, "intermediate_size": 16, "head_dim": 16,
    "num_attention_heads": 1,
}  # fmt: skip


class Late:
    """Stands for a device's array that is ready at a given time."""

    def __init__(self, array: Any, due: float) -> None:
        self._array, self._due = array, due

    def is_ready(self) -> bool:
        return time.perf_counter() >= self._due

    def __array__(self, *_: Any, **__: Any) -> Any:
        time.sleep(max(self._due - time.perf_counter(), 0))
        return np.asarray(self._array)


def slow_down(runner: ModelRunner, seconds: float) -> None:
    """Makes each of a runner's steps take so long, from its dispatch or the end of the last."""
    execute, sample, due = runner.execute_model, runner.sample_tokens, [0.0]

    def executing(scheduled: Any) -> Any:
        forward = execute(scheduled)
        due[0] = max(due[0], time.perf_counter()) + seconds
        return forward

    def sampling(*arguments: Any) -> Any:
        output = sample(*arguments)
        late: Any = Late(runner.latest, due[0])
        runner.latest = late
        return output if output.tokens is None else output._replace(tokens=late)

    vars(runner).update(execute_model=executing, sample_tokens=sampling)


def start(replicas: int, args: argparse.Namespace) -> LLM:
    with tempfile.TemporaryDirectory() as folder:
        llm = LLM(
            write_config("tiny", folder, **_LEAST),
            load_format="dummy",
            skip_tokenizer_init=True,
            data_parallel_size=replicas,
            max_num_seqs=args.seqs,
            max_num_batched_tokens=8 * args.seqs,
            max_model_len=32 + args.tokens,
            num_scheduler_steps=1,
            use_tqdm_on_load=False,
        )
    llm.warmup(use_tqdm=False)
    for runner in llm._core.runners:
        slow_down(runner, args.step_ms / 1000)
    return llm


def rate(llm: LLM, seed: int, args: argparse.Namespace) -> float:
    """Returns the output tokens a second of a job that fills every replica, intake included."""
    shape = llm._core.replicas.max_seqs, 32
    prompts = np.random.default_rng(seed).integers(100, size=shape).tolist()
    params = SamplingParams(max_tokens=args.tokens, ignore_eos=True)
    begun = time.perf_counter()
    outputs = llm.generate(prompts, params, use_tqdm=False)
    return sum(len(each.outputs[0].token_ids) for each in outputs) / (time.perf_counter() - begun)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicas", type=int, default=8)
    parser.add_argument("--step-ms", type=float, default=10)
    parser.add_argument("--seqs", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", args.replicas)
    engines = start(1, args), start(args.replicas, args)
    rounds = [[rate(llm, seed, args) for llm in engines] for seed in range(args.rounds + 1)][1:]
    one, many = map(statistics.median, zip(*rounds, strict=True))
    ratios = sorted(many / one for one, many in rounds)
    print(
        f"1 replica: {one:,.0f} tokens/s. {args.replicas} replicas: {many:,.0f}, which is "
        f"{statistics.median(ratios):.2f} times as many ({ratios[0]:.2f} to {ratios[-1]:.2f})"
    )


if __name__ == "__main__":
    main()
