"""Runs one measurement in this process, and prints each of its results as a line of JSON."""

import json
import os
import sys
import time
from collections.abc import Iterator

from benchmarks.card.report import Result
from benchmarks.card.supervisor import DUE_VARIABLE


def while_there_is_time(results: Iterator[Result], due: float) -> Iterator[Result]:
    """Ends a list of timings before one more might get the job killed at `due`."""
    last, longest = time.time(), 0.0
    for result in results:
        yield result
        now = time.time()
        last, longest = now, max(longest, now - last)
        if now + 1.5 * longest > due:
            yield {"left_out": "any further cases, for which `--only tiles` has time"}
            return


def main() -> None:
    begun = time.perf_counter()
    from benchmarks.card import (
        adapters,
        attention,
        delta_net,
        engine,
        experts,
        heads,
        kernels,
        machine,
        parity,
        quantised,
        sampler,
    )

    imports_s = time.perf_counter() - begun
    facts, name, *arguments = sys.argv[1:]
    known = json.loads(facts)
    if name == "machine":
        results = machine.describe(small=known["small"])
    elif name in ("cold", "warm"):
        results = engine.start(
            machine.Machine.of(known), arguments[0], imports_s, steps=name == "cold"
        )
    else:
        measurements: dict[str, machine.Measurement] = {
            "kernel": kernels.check,
            "parity": parity.check,
            "tiles": attention.time_tilings,
            "sampler": sampler.time_modes,
            "experts": experts.time_products,
            "heads": heads.time_drafts,
            "quantised": quantised.time_products,
            "adapters": adapters.time_layer,
            "delta_net": delta_net.time_steps,
        }
        results = measurements[name](machine.Machine.of(known), *arguments)
    if name in ("tiles", "sampler", "experts", "quantised", "adapters", "delta_net"):
        results = while_there_is_time(results, float(os.environ.get(DUE_VARIABLE, "inf")))
    for result in results:
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
