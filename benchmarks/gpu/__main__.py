"""Checks and times the kernels and the engine on a card, with random weights and no network.

Each part runs in a process of its own, so one that fails leaves the card to the next.
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

PARTS = ("ceilings", "check", "attention", "sampler", "decode", "race")
_SHAPES = {"qwen2.5-0.5b": 0, "llama-3.1-8b": 30}  # With the GiB of the cards that run each.
_PART_SECONDS = 900


def measure(part: str, shape: str, notes: Path, *, small: bool) -> Iterator[str]:
    """Runs one part in this process. `notes` carries the dtype and the ceilings between parts."""
    import jax

    from benchmarks.gpu import attention, engine
    from benchmarks.timing import Ceilings
    from jaxllm.runner.hardware import Hardware

    device = jax.devices()[0]
    hardware = Hardware.of(device)
    if not (hardware.is_gpu or small):
        raise SystemExit("JAX sees no card. Pass --small to try the benchmark on the CPU.")
    dtype = hardware.fast_dtype(None)
    if part == "ceilings":
        ceilings = Ceilings.measure(dtype)
        notes.write_text(json.dumps([dtype, ceilings.bytes_per_s, ceilings.flops]))
        yield f"{device.device_kind}, JAX {jax.__version__}, {dtype}"
        yield f"{ceilings.bytes_per_s / 1e9:.0f} GB/s, {ceilings.flops / 1e12:.1f} TFLOP/s"
        return
    ceilings = Ceilings(*json.loads(notes.read_text())[1:])
    if part == "check":
        yield from attention.check(hardware, dtype)
    elif part == "attention":
        yield "Time a layer, and in brackets the roofline's share of it."
        yield from attention.time_all(hardware, dtype, ceilings, small=small)
    elif part == "sampler":
        yield from engine.sampler(hardware, ceilings, small=small)
    else:
        yield from engine.decode_steps(shape, dtype, ceilings, small=small)


def commands(part: str, args: argparse.Namespace) -> Iterator[list[str]]:
    shapes = ["tiny"] if args.small else args.shapes
    if part != "race":
        for shape in shapes if part == "decode" else shapes[:1]:
            own = ["benchmarks.gpu", part, "--shapes", shape, "--notes", str(args.notes)]
            yield own + ["--small"] * args.small
        return
    dtype = json.loads(args.notes.read_text())[0]
    for shape in shapes:
        race = ["card", "--shape", shape, "--dtype", dtype] + ["--requests", "2"] * args.small
        yield ["benchmarks.race", "jaxllm", *race]
        if importlib.util.find_spec("torch"):
            # One batch, as large as fits: it would take minutes over the whole workload.
            one_batch = ["--slots", str(args.slots), "--requests", str(args.slots)]
            yield ["benchmarks.race", "transformers", *one_batch, *race]
        if args.vllm or importlib.util.find_spec("vllm"):
            yield ["benchmarks.race", "vllm", *race]


def card_gib() -> float:
    """Without starting JAX, which would take the card from the parts."""
    listing = subprocess.getoutput(
        "nvidia-smi --query-gpu=memory.total --format=csv,noheader"
    ).split()
    return int(listing[0]) / 1024 if listing and listing[0].isdigit() else 0


def succeeds(command: list[str], vllm: str | None) -> bool:
    python = vllm if vllm and command[1] == "vllm" else sys.executable
    try:
        return not subprocess.run([python, "-m", *command], timeout=_PART_SECONDS).returncode
    except subprocess.TimeoutExpired:
        return False


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; all by default")
    parser.add_argument("--small", action="store_true", help="tiny sizes, which a CPU can run")
    parser.add_argument("--shapes", nargs="+", help="by default, those that suit the card")
    parser.add_argument("--slots", type=int, default=256, help="the batch size of transformers")
    parser.add_argument("--vllm", metavar="PYTHON", help="that of an environment with vLLM")
    parser.add_argument("--notes", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    args.shapes = args.shapes or [shape for shape, gib in _SHAPES.items() if gib <= card_gib()]
    if args.notes:
        for line in measure(args.parts[0], args.shapes[0], args.notes, small=args.small):
            print(line, flush=True)
        return 0

    failed = []
    with tempfile.TemporaryDirectory() as folder:
        args.notes = Path(folder, "ceilings.json")
        for part in (p for p in PARTS if p in (args.parts or PARTS) or p == "ceilings"):
            begun = time.perf_counter()
            print(f"== {part}", flush=True)
            # An empty compilation cache for each part, so that start-up times are cold.
            os.environ["JAX_COMPILATION_CACHE_DIR"] = str(Path(folder, part))
            failed += [" ".join(c[:3]) for c in commands(part, args) if not succeeds(c, args.vllm)]
            print(f"({time.perf_counter() - begun:.0f} s)", flush=True)
            if not args.notes.exists():
                break  # Every other part is measured against the ceilings.
    for name in failed:
        print(f"FAILED: {name}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
