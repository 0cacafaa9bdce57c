"""Checks and times the kernels and the engine on a card, with random weights and no network.

It writes results.jsonl, summary.md and log.txt to the folder, and adds to those of an earlier run.
"""

import argparse
import signal
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.card.report import Report
from benchmarks.card.stages import NAMES, USUAL, Settings, stages
from benchmarks.card.supervisor import run_stages
from benchmarks.shapes import SHAPES


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.card", description=__doc__)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--seconds", type=float, default=540, help="for the whole run")
    parser.add_argument(
        "--only", nargs="+", choices=NAMES, default=USUAL, help="these, and what they need"
    )
    parser.add_argument(
        "--small", action="store_true", help="tiny sizes, which a CPU or a simulated card can run"
    )
    parser.add_argument("--shape", choices=SHAPES, help="by default, one that suits the card")
    parser.add_argument("--slots", type=int, help="the batch size of transformers")
    parser.add_argument("--vllm", metavar="PYTHON", help="that of an environment with vLLM")
    args = parser.parse_args(arguments)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the jobs are killed too.
    with tempfile.TemporaryDirectory() as caches:
        settings = Settings(Path(caches), args.small, args.shape, args.slots, args.vllm)
        passed = run_stages(stages(settings, args.only), args.seconds, Report(args.out))
    print(f"{'Nothing failed' if passed else 'Something failed'}. The files are in {args.out}.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
