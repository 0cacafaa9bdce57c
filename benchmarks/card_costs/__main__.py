"""Prints what a step costs on simulated cards, for real shapes, and fails past a limit.

These are counts. They bound a card's speed, and do not measure it.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from tests.simulator.run import CARDS, ROOT

# The simulator's setting for each group of counts. Launches are counted by compiling alone.
_GROUPS = {"launches": None, "steps": "SIMULATOR_DRY", "kernels": "SIMULATOR_PROFILE"}


def _counts(group: str, card: str) -> Iterator[Any]:
    """Yields the name, the value and the limit of each count, from a process of its own."""
    command = [sys.executable, "-m", "benchmarks.card_costs.measure", group, card]
    variables = {"JAX_PLATFORMS": "cpu"}
    if setting := _GROUPS[group]:
        command = [sys.executable, "tests/simulator/run.py", card, *command]
        variables = {setting: "1"}
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"{done.stderr}\nCounting the {group} of the {card} failed.")
    return map(json.loads, done.stdout.splitlines())


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.card_costs", description=__doc__)
    parser.add_argument("--cards", nargs="+", choices=CARDS, default=["t4", "l4", "a100", "h100"])
    parser.add_argument("--only", nargs="+", choices=_GROUPS, default=list(_GROUPS))
    args = parser.parse_args(arguments)
    print("| Count | Limit |", " | ".join(args.cards), "|")
    print("|---" * (2 + len(args.cards)) + "|", flush=True)
    past = []
    for group in args.only:
        for row in zip(*(_counts(group, card) for card in args.cards), strict=True):
            (name, _, limit), values = row[0], [value for _, value, _ in row]
            print(f"| {name} | {limit} |", " | ".join(f"{n:.3g}" for n in values), "|", flush=True)
            past += [name] * (not all(value <= limit for value in values))
    print(f"Past their limits: {'; '.join(past)}." if past else "All are within their limits.")
    return 1 if past else 0


if __name__ == "__main__":
    sys.exit(main())
