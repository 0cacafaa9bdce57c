"""Runs the stages of `benchmarks.card` that hold the named parts, and only prints their results."""

import argparse
import sys
import tempfile

from benchmarks.card.__main__ import main as card

_STAGES = {
    "ceilings": "machine",
    "check": "kernels",
    "attention": "tiles",
    "sampler": "tiles",
    "decode": "cold",
    "race": "race",
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(_STAGES)}; all by default")
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--shapes", nargs="+", default=[None])
    parser.add_argument("--slots")
    parser.add_argument("--vllm", metavar="PYTHON")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(_STAGES):
        parser.error(f"no such part: {', '.join(unknown)}")
    stages, failures = [_STAGES[part] for part in args.parts or _STAGES], 0
    for shape in args.shapes:
        given = {"shape": shape, "slots": args.slots, "vllm": args.vllm}
        options = [f"--{name}={value}" for name, value in given.items() if value]
        with tempfile.TemporaryDirectory() as folder:
            options += ["--out", folder, "--seconds", "5400", "--only", *stages]
            failures += card(options + ["--small"] * args.small)
    return min(failures, 1)


if __name__ == "__main__":
    sys.exit(main())
