"""Measures speculation and shared prefixes, against jaxllm without them and against vLLM.

    python -m benchmarks.speculation [WORK ...] [--vllm vllm-env/bin/python]

Each engine is a process. They take turns on the same requests, which are new in every round, and
the prefix cache is emptied before each. A first round compiles, and is not counted.
"""

import argparse
import contextlib
import json
import statistics
import sys
import tempfile
from typing import Any

from benchmarks import race
from benchmarks.races import Racer, undisturbed

_NGRAM = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 15}}
_PLAIN: dict[str, Any] = {"spec_method": "none"}
_LARGER = {"model": "HuggingFaceTB/SmolLM2-360M-Instruct"}
_DRAFTED = {"speculative_config": {"model": race.MODEL, "num_speculative_tokens": 4}}
ENGINES: dict[str, dict[str, Any]] = {
    "ngram": _NGRAM,
    "plain": _PLAIN,
    "reading apart": _PLAIN | {"apart": True},
    "360M drafted": _LARGER | _DRAFTED,
    "360M plain": _LARGER | _PLAIN,
    "vLLM ngram": _NGRAM,
    "vLLM": {},
}
_NGRAM_RACE = "ngram", "plain", "vLLM ngram", "vLLM"
# For each race: its work, and its engines. The first is set against each of the others.
RACES = {
    **{work: (work, _NGRAM_RACE) for work in ("edit", "extract-1", "extract-8", "prose")},
    "batch": ("batch", ("ngram", "plain")),
    "shared": ("shared", ("plain", "reading apart", "vLLM")),
    **{f"draft-{w}": (w, ("360M drafted", "360M plain")) for w in ("edit", "prose")},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("races", nargs="*", default=list(RACES), help=", ".join(RACES))
    parser.add_argument("--vllm", metavar="PYTHON", help="that of vLLM's environment")
    parser.add_argument("--rounds", type=int, default=4)
    args = parser.parse_args()
    racers: dict[str, Racer] = {}
    with contextlib.ExitStack() as stack:
        cache = stack.enter_context(tempfile.TemporaryDirectory())
        for name in args.races:
            work, engines = RACES[name]
            engines = tuple(each for each in engines if args.vllm or "vLLM" not in each)
            for engine in (each for each in engines if each not in racers):
                python, api = (
                    (args.vllm, "vllm") if "vLLM" in engine else (sys.executable, "jaxllm")
                )
                command = [
                    python,
                    "-m",
                    "benchmarks.drafted_work",
                    api,
                    json.dumps(ENGINES[engine]),
                ]
                racers[engine] = stack.enter_context(contextlib.closing(Racer(command, cache)))
            compare(name, work, {engine: racers[engine] for engine in engines}, args.rounds)


def compare(name: str, work: str, racers: dict[str, Racer], rounds: int) -> None:
    """Runs rounds in alternating order, and prints the first engine's rates over the others'."""
    reports: dict[str, list[Any]] = {engine: [] for engine in racers}
    for racer in racers.values():
        racer.attempt(f"{work} 0")
    for seed in range(1, rounds + 1):
        for engine in list(racers)[:: 1 if seed % 2 else -1]:
            racer = racers[engine]
            undisturbed(lambda: racer.attempt(f"{work} {seed}"))  # noqa: B023
            reports[engine].append(racer.report)
    (ours, own), *others = reports.items()
    for figure in (key for key in own[0] if key.endswith("_per_s")):
        print(f"{name}: {ours}, {statistics.median(r[figure] for r in own):.1f} {figure}")
        for engine, its in others:
            ratios = [a[figure] / b[figure] for a, b in zip(own, its, strict=True)]
            spread = f"({min(ratios):.2f}-{max(ratios):.2f})"
            print(f"    {statistics.median(ratios):.2f} {spread} x {engine}")
    same = sum(a["digest"] == b["digest"] for a, b in zip(own, others[0][1], strict=True))
    print(f"    the same tokens as {others[0][0]} in {same} of {rounds} rounds")
    if drafted := sum(report["draft_tokens"] for report in own):
        accepted, tokens = (sum(r[key] for r in own) for key in ("accepted_tokens", "tokens"))
        print(f"    {accepted} of {drafted} draft tokens accepted, in {tokens} tokens")
    sys.stdout.flush()


if __name__ == "__main__":
    main()
