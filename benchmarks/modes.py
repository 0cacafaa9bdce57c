"""Measures what `quantization="int8"` and `batch_invariant=True` cost.

python -m benchmarks.modes perplexity   # of int8, on Python's language reference
python -m benchmarks.modes speed        # of both, on the `batch` race, and of int8 on `single`
"""

import argparse
import math
from pydoc_data.topics import topics

from benchmarks import race
from benchmarks.lora import compare, contender
from jaxllm import LLM

_WINDOW, _WINDOWS = 512, 32


def perplexity(quantization: str | None) -> float:
    """Returns the perplexity over windows spread evenly through Python's language reference."""
    with LLM(race.MODEL, dtype="float32", max_model_len=_WINDOW, quantization=quantization) as llm:
        text = "\n".join(topics[name] for name in sorted(topics))
        ids = llm.get_tokenizer().encode(text, verbose=False)
        starts = range(0, len(ids) - _WINDOW, len(ids) // _WINDOWS)
        pairs = [(ids[n : n + 1], ids[n + 1 : n + _WINDOW]) for n in starts]
        outputs = llm.loglikelihood(pairs, use_tqdm=False)
    return math.exp(-sum(o.logprob for o in outputs) / sum(len(o.token_ids) for o in outputs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["perplexity", "speed"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--requests", type=int, default=96)
    args = parser.parse_args()
    if args.measure == "perplexity":
        exact, rounded = perplexity(None), perplexity("int8")
        print(f"float32 {exact:.3f}, int8 {rounded:.3f}: {rounded / exact - 1:+.2%}")
        return
    usual = contender(0, args.requests)
    compare(
        "invariant / usual", contender(0, args.requests, batch_invariant=True), usual, args.rounds
    )
    compare("int8 / usual", contender(0, args.requests, quantization="int8"), usual, args.rounds)
    alone, usual = (contender(0, 1, "single", quantization=q) for q in ("int8", None))
    compare("int8 / usual, on one request", alone, usual, args.rounds)


if __name__ == "__main__":
    main()
