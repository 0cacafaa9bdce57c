"""Measures what quantising and `batch_invariant=True` cost, each against an engine without.

python -m benchmarks.modes perplexity [MODE ...]   # on Python's language reference
python -m benchmarks.modes speed [MODE ...]        # on the `single` and `batch` races
"""

import argparse
import math
from pydoc_data.topics import topics
from typing import Any

from benchmarks import race
from benchmarks.lora import compare, contender
from jaxllm import LLM
from jaxllm.models.layers.common import linears
from jaxllm.runner.memory import bytes_of

MODES: dict[str, dict[str, Any]] = {
    **{name: {"quantization": name} for name in ("int8", "fp8", "int4", "bitsandbytes")},
    **{f"kv-{name}": {"kv_cache_dtype": f"fp8_{name}"} for name in ("e4m3", "e5m2")},
    "invariant": {"batch_invariant": True},
}
_WINDOW, _WINDOWS = 512, 32


def perplexity(model: str, **settings: Any) -> tuple[float, float]:
    """Returns the perplexity over windows spread evenly through Python's language reference.

    The second result is the size of the layers' matrices, against 16 bits for each weight.
    """
    with LLM(model, dtype="float32", max_model_len=_WINDOW, **settings) as llm:
        text = "\n".join(topics[name] for name in sorted(topics))
        ids = llm.get_tokenizer().encode(text, verbose=False)
        starts = range(0, len(ids) - _WINDOW, len(ids) // _WINDOWS)
        pairs = [(ids[n : n + 1], ids[n + 1 : n + _WINDOW]) for n in starts]
        outputs = llm.loglikelihood(pairs, use_tqdm=False)
        layers = llm._core.model_runner.store.skeleton.layers
    weights = [linear.weight.get_value() for linear in linears(layers)]
    size = bytes_of(weights) / sum(2 * math.prod(weight.shape) for weight in weights)
    return math.exp(-sum(o.logprob for o in outputs) / sum(len(o.token_ids) for o in outputs)), size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["perplexity", "speed"])
    parser.add_argument("modes", nargs="*", default=list(MODES), help=", ".join(MODES))
    parser.add_argument("--model", default=race.MODEL, help="for the perplexity")
    parser.add_argument("--races", nargs="+", default=["single", "batch"])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if args.measure == "perplexity":
        exact, _ = perplexity(args.model)
        for mode in args.modes:
            found, size = perplexity(args.model, **MODES[mode])
            line = f"{mode}: {found:.3f} against {exact:.3f}, {found / exact - 1:+.2%}"
            print(
                line + f", in {size:.3f} of the size" * ("quantization" in MODES[mode]), flush=True
            )
        return
    for name in args.races:
        requests = race.WORKLOADS[name].requests
        usual = contender(0, requests, name)
        for mode in args.modes:
            ours = contender(0, requests, name, **MODES[mode])
            compare(f"{mode} / usual, on {name}", ours, usual, args.rounds)


if __name__ == "__main__":
    main()
