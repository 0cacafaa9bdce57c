"""Times a sweep of 32 steering settings, against plain requests and transformers with hooks.

    python -m benchmarks.steering

Each setting continues one prompt of 24 tokens by 48. transformers gets all 32 in one batch too,
with a hook on each layer that adds each row's own vector. Plain requests share their prompt's first
page, which steered ones can do only if they leave the prompt alone, so both kinds are timed.
"""

import argparse
import itertools
import time
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from benchmarks import race
from benchmarks.lora import compare
from jaxllm import LLM, SamplingParams, SteeringVector

_SETTINGS = list(itertools.product((4, 8, 12, 16, 20, 24, 26, 28), (-4.0, -1.0, 1.0, 4.0)))
_PROMPT, _NEW = 24, 48
Sweep = Callable[[list[int], Any], object]  # It takes the prompt and the direction.


def rate_of(sweep: Sweep, hidden: int) -> Callable[[int], float]:
    """Warms a sweep up, and returns a function that maps a seed to its output tokens a second."""

    def rate(seed: int) -> float:
        rng = np.random.default_rng(seed)
        prompt, vector = rng.integers(20, 500, _PROMPT).tolist(), rng.normal(size=hidden)
        begun = time.perf_counter()
        sweep(prompt, vector)
        return len(_SETTINGS) * _NEW / (time.perf_counter() - begun)

    rate(0)
    return rate


def in_jaxllm(llm: LLM, positions: Literal["all", "generated"] | None) -> Sweep:
    """Returns a sweep that steers these positions, or none."""

    def sweep(prompt: list[int], vector: Any) -> object:
        llm.reset_prefix_cache()
        params = [
            SamplingParams(
                temperature=race.TEMPERATURE,
                max_tokens=_NEW,
                ignore_eos=True,
                steering_vectors=[SteeringVector(layer, vector, scale, positions)]
                if positions
                else None,
            )
            for layer, scale in _SETTINGS
        ]
        return llm.generate([prompt] * len(params), params, use_tqdm=False)

    return sweep


def with_hooks() -> Sweep:
    import torch
    from transformers import AutoModelForCausalLM

    dtype = getattr(torch, race.DTYPE)
    model: Any = AutoModelForCausalLM.from_pretrained(race.MODEL, dtype=dtype)
    shifts: dict[int, Any] = {}
    for layer in {layer for layer, _ in _SETTINGS}:
        model.model.layers[layer - 1].register_forward_hook(lambda _, __, x, n=layer: x + shifts[n])

    def sweep(prompt: list[int], vector: Any) -> object:
        for layer, _ in _SETTINGS:
            scales = [scale * (its == layer) for its, scale in _SETTINGS]
            shifts[layer] = torch.tensor(np.outer(scales, vector)[:, None], dtype=dtype)
        ids = torch.tensor([prompt] * len(_SETTINGS))
        return model.generate(
            ids, attention_mask=torch.ones_like(ids), do_sample=True, top_k=0,
            temperature=race.TEMPERATURE, min_new_tokens=_NEW, max_new_tokens=_NEW,
        )  # fmt: skip

    return sweep


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    llm = LLM(race.MODEL, dtype=race.DTYPE, max_model_len=race.MAX_LEN)
    hidden = llm.model_config.get_hidden_size()
    steered, plain = rate_of(in_jaxllm(llm, "all"), hidden), rate_of(in_jaxllm(llm, None), hidden)
    compare("steered / plain", steered, plain, args.rounds)
    after_prompt = rate_of(in_jaxllm(llm, "generated"), hidden)
    compare("steered after the prompt / plain", after_prompt, plain, args.rounds)
    compare(
        "steered / transformers with hooks", steered, rate_of(with_hooks(), hidden), args.rounds
    )


if __name__ == "__main__":
    main()
