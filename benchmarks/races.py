"""Races jaxllm against its peers on this machine's CPU, and prints the ratios.

    python -m benchmarks.races --vllm vllm-env/bin/python --plot races.png

Each engine runs `benchmarks.race` in a process of its own. They take turns, pass by pass, and
the others are suspended meanwhile. `docs/performance.md` says how to set up the peers.
"""

import argparse
import contextlib
import functools
import itertools
import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from benchmarks import race

RACES = ("batch", "prefix", "single", "host", "long", "start")
_MAX_STOLEN = 0.05
_MORE_ROUNDS = {"host": 5, "single": 2}  # Their passes are short, and so more easily disturbed.
_EAGER = ["--options", '{"enforce_eager": true}']
_ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_CPU_KVCACHE_SPACE": "3",
    "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, sorted(os.sched_getaffinity(0)))),
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}

Figures = dict[str, list[float]]  # Each engine's figures, one for each round.


class Racer:
    """Starts an engine's process up to its first token, and keeps it suspended between passes."""

    def __init__(self, command: list[str], cache: str) -> None:
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115 - close() closes it
        begun = time.perf_counter()
        self._process = subprocess.Popen(
            [*command, "--paced", "--passes", "1000"],
            env={**os.environ, **_ENVIRONMENT, "JAX_COMPILATION_CACHE_DIR": cache},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            start_new_session=True,
        )
        self.report = self._next_report()  # The latest.
        self.first_token_s = time.perf_counter() - begun

    def _next_report(self) -> Mapping[str, float]:
        for line in self._process.stdout or ():
            if line.startswith('{"engine"'):
                os.killpg(self._process.pid, signal.SIGSTOP)
                return dict(json.loads(line))
        self._log.seek(0)
        raise SystemExit(f"{self._process.args!r} failed:\n{self._log.read()[-3000:]}")

    def attempt(self, line: str = "") -> float | None:
        """Runs one more pass, and returns its output tokens a second, or None if disturbed."""
        os.killpg(self._process.pid, signal.SIGCONT)
        print(line, file=self._process.stdin, flush=True)
        self.report = report = self._next_report()
        return report["output_tokens_per_s"] if report["stolen"] <= _MAX_STOLEN else None

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()
        self._log.close()


def undisturbed(attempt: Callable[[], float | None]) -> float:
    """Returns the rate of the first undisturbed attempt, and exits if three are disturbed."""
    for _ in range(3):
        if (rate := attempt()) is not None:
            return rate
    raise SystemExit("Other machines keep taking the processor. Race again later.")


def first_pass(command: list[str], cache: str, *, empty: bool) -> tuple[Racer, float]:
    """Starts an engine, and returns it with the rate of its first pass.

    Each attempt is a new process: a pass that is run again has nothing left to compile.
    """
    racers: list[Racer] = []

    def attempt() -> float | None:
        if empty:
            shutil.rmtree(cache)
            os.mkdir(cache)
        racers[:] = [Racer(command, cache)]
        if (rate := racers[0].attempt()) is None:
            racers[0].close()
        return rate

    rate = undisturbed(attempt)
    return racers[0], rate


def commands(workload: str, args: argparse.Namespace) -> dict[str, list[str]]:
    """Returns the command of each engine that joins this race, by name."""

    def command(python: str, engine: str, *more: str) -> list[str]:
        more += ("--requests", str(args.requests)) if args.requests else ()
        return [python, "-m", "benchmarks.race", engine, workload, "--model", args.model, *more]

    found = {
        f"jaxllm, JAX {_jax_version(python)}": command(python, "jaxllm", "--options", args.options)
        for python in args.jaxllm
    }
    if args.vllm:
        found["vLLM"] = command(args.vllm, "vllm")
    if args.gguf and workload in args.llama_races:
        files = "--gguf", args.gguf, "--server", args.llama_server
        found["llama.cpp"] = command(sys.executable, "llama.cpp", *files)
    if args.transformers and workload in ("batch", "single"):
        found["transformers"] = command(args.transformers, "transformers")
    return found


@functools.cache
def _jax_version(python: str) -> str:
    program = "import importlib.metadata as m; print(m.version('jax'))"
    return subprocess.check_output([python, "-c", program], text=True).strip()


def rates(workload: str, args: argparse.Namespace) -> Figures:
    """Prints how long the first passes took, and returns the rates of the later ones."""
    racers: dict[str, Racer] = {}
    firsts: dict[tuple[str, str], float] = {}
    with contextlib.ExitStack() as stack:
        for name, command in commands(workload, args).items():
            cache = stack.enter_context(tempfile.TemporaryDirectory())
            if name.startswith("jaxllm") and not args.no_first_passes:
                racer, firsts[name, "an empty"] = first_pass(command, cache, empty=True)
                racer.close()
            racers[name], firsts[name, "a warm"] = first_pass(command, cache, empty=False)
            stack.callback(racers[name].close)
        figures: Figures = {name: [] for name in racers}
        for _ in range(args.rounds * _MORE_ROUNDS.get(workload, 1)):
            for name, racer in racers.items():
                figures[name].append(undisturbed(racer.attempt))
    for (name, state), rate in firsts.items():
        if name.startswith("jaxllm") and not args.no_first_passes:
            line = f"{statistics.median(figures[name]) / rate:.2f} x as long as its later ones"
            line += f", and {firsts['vLLM', 'a warm'] / rate:.2f} x vLLM's" if args.vllm else ""
            print(f"{workload}: the first pass of {name} with {state} cache takes {line}")
    return figures


def start_times(args: argparse.Namespace) -> Figures:
    """Returns the seconds to the first token of vLLM, and of jaxllm both cold and warm."""
    figures: Figures = {}
    for _, (name, command) in itertools.product(
        range(args.rounds), commands("single", args).items()
    ):
        entrants = {name: command + _EAGER} if name == "vLLM" else {}
        if name.startswith("jaxllm"):
            entrants = {f"{name}, cold": command, f"{name}, warm": command}
        with tempfile.TemporaryDirectory() as cache:
            for entrant, its_command in entrants.items():
                with contextlib.closing(Racer(its_command, cache)) as racer:
                    figures.setdefault(entrant, []).append(racer.first_token_s)
    return figures


def _peer(figures: Figures) -> str:
    return next((name for name in ("vLLM", "transformers") if name in figures), "llama.cpp")


def ratios(name: str, figures: Figures) -> Figures:
    """Returns how many times better than the peer each engine did, round by round."""
    sign, its = -1 if name == "start" else 1, figures.get(_peer(figures))
    return {
        engine: [(own / peer) ** sign for own, peer in zip(values, its, strict=True)]
        for engine, values in figures.items()
        if its
    }


def show(name: str, figures: Figures) -> None:
    unit = "s to the first token" if name == "start" else "tokens/s"
    for engine, values in figures.items():
        line = f"{name}: {engine:24} {statistics.median(values):8.1f} {unit}"
        if found := ratios(name, figures).get(engine):
            line += f", {statistics.median(found):.2f} x {_peer(figures)}"
            line += f" ({min(found):.2f}-{max(found):.2f})"
        print(line, flush=True)


def plot(results: Mapping[str, Figures], path: Path) -> None:
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(1, len(results), figsize=(2.4 * len(results), 3), squeeze=False)
    for axis, (name, figures) in zip(axes[0], results.items(), strict=True):
        medians = [statistics.median(values) for values in figures.values()]
        colours = ["C0" if engine.startswith("jaxllm") else "0.7" for engine in figures]
        bars = axis.bar(list(figures), medians, color=colours)
        axis.bar_label(bars, [f"{m:,.0f}" if m > 99 else f"{m:.1f}" for m in medians])
        unit = "seconds, lower is better" if name == "start" else "output tokens/s"
        axis.set(title=f"{name}\n{unit}", yticks=[])
        axis.spines[["top", "right", "left"]].set_visible(False)
        plt.setp(axis.get_xticklabels(), rotation=30, ha="right")
    figure.savefig(path, dpi=110, bbox_inches="tight")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("races", nargs="*", help=f"of {', '.join(RACES)}; all by default")
    parser.add_argument(
        "--jaxllm",
        metavar="PYTHON",
        nargs="+",
        default=[sys.executable],
        help="those of environments with different versions of JAX",
    )
    parser.add_argument("--options", default="{}", help="more LLM() keywords for jaxllm, as JSON")
    parser.add_argument("--vllm", metavar="PYTHON", help="that of vLLM's environment")
    parser.add_argument("--transformers", metavar="PYTHON", help="one that has torch")
    parser.add_argument("--gguf", help="the model for llama.cpp; see benchmarks.to_gguf")
    parser.add_argument("--llama-server", default="llama-server")
    parser.add_argument("--llama-races", nargs="+", default=["single"], help="those that it joins")
    parser.add_argument("--model", default=race.MODEL)
    parser.add_argument("--no-first-passes", action="store_true", help="do not measure them")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--requests", type=int, help="run only so many of each workload's")
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    if unknown := set(args.races) - set(RACES):
        parser.error(f"no such race: {', '.join(unknown)}")
    os.environ["JAX_PLATFORMS"] = "cpu"
    from benchmarks.roofline import shares

    results: dict[str, Any] = {}
    for name in args.races or RACES:
        results[name] = start_times(args) if name == "start" else rates(name, args)
        show(name, results[name])
        if name != "start" and args.options == "{}":  # The rooflines are those of plain weights.
            job = race.WORKLOADS[name].job(0)[: args.requests]
            rate = statistics.median(next(iter(results[name].values())))
            print(f"{name}: {shares(name, args.model, job, rate)}", flush=True)
    if args.plot:
        plot(results, args.plot)


if __name__ == "__main__":
    main()
