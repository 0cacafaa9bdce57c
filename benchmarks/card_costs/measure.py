"""Takes one group of counts in this process, and prints each as a line of JSON."""

import json
import sys
from collections.abc import Iterator

from benchmarks.card_costs import attention, dispatches, launches, products

Count = tuple[str, float, float]  # What is counted, the count, and its limit.


def _launches(card: str) -> Iterator[Count]:
    for shape in "qwen3-0.6b", "llama-3.1-8b":
        count = launches.launches_a_layer(shape, card)
        yield f"Launches a layer in decoding, {shape}", count, 8


def _steps(_: str) -> Iterator[Count]:
    with dispatches.decoding_engine() as engine:
        count, tokens = dispatches.dispatches(engine)
        yield "Dispatches for 8 tokens of one sequence", 8 * count / tokens, 1
        yield (
            "The host's time a token ÷ that of single steps",
            dispatches.host_time_ratio(engine),
            0.25,
        )


def _kernels(_: str) -> Iterator[Count]:
    for name, layout, limit in ("AWQ or GPTQ", "awq and gptq", 300), ("NF4", "nf4", 450):
        count = products.instructions_per_kib(layout)
        yield f"Instructions per KiB of weights in decoding, {name}", count, limit
    count = products.decodings_in_a_prefill("awq and gptq")
    yield "Decodings of a quantised matrix for 2,048 tokens", count, 1
    count = attention.passes_for_each_mma()
    yield "Passes of shared memory for each `mma` in prefill attention", count, 1.5


if __name__ == "__main__":
    group, card = sys.argv[1:]
    for each in {"launches": _launches, "steps": _steps, "kernels": _kernels}[group](card):
        print(json.dumps(each), flush=True)
