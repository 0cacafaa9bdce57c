"""Defines the stages and their jobs. It never imports JAX, which would take the jobs' card."""

import dataclasses
import importlib.util
import json
import os
import re
import sys
from collections.abc import Collection
from pathlib import Path

from benchmarks.card.report import PASSED, Report, Result
from benchmarks.card.supervisor import ROOT, Job, Stage

USUAL = ("machine", "kernels", "parity", "cold", "warm", "race", "tiles", "tests")
NAMES = (*USUAL, "heads")  # That one starts two more engines, which a usual run has no time for.

_SHARING = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
_TILE_SHARES = {"mosaic": 5, "quantised": 4, "wgmma": 2}  # The other kernels are not being tuned.
_TESTS = "tests/card", "tests"  # Whole engines come first, as the other stages cover the kernels.
_FEW_TESTS = ("tests/kernels/test_mosaic.py",)
# Before JAX 0.12.1 an engine gets 75% of a card unless told otherwise, where vLLM takes about 90%.
_MOST_OF_THE_CARD = {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.92"}


@dataclasses.dataclass(frozen=True)
class Settings:
    """Holds the run's options. Each public method lists the jobs of a stage."""

    caches: Path
    small: bool
    shape: str | None
    slots: int | None
    vllm: str | None

    def machine(self, report: Report) -> list[Job]:
        return [self._job(report, "device", "machine")]

    def kernels(self, report: Report) -> list[Job]:
        names = _machine(report)["kernels"]
        return [self._job(report, name, "kernel", name, sharing=True) for name in names]

    def parity(self, report: Report) -> list[Job]:
        jobs = [self._job(report, n, "parity", n, sharing=True) for n in _backends(report)]
        return [dataclasses.replace(job, why_skipped=_missing("torch")) for job in jobs]

    def start(self, report: Report) -> list[Job]:
        """Lists the job that starts an engine: first on an empty compilation cache, then warm."""
        measurement = "warm" if report.status("cold") else "cold"
        job = self._job(report, "engine", measurement, _engine_backend(report))
        return [dataclasses.replace(job, variables=self._for_engines(report))]

    def race(self, report: Report) -> list[Job]:
        shape, slots = self._shape(report), str(self.slots or (2 if self.small else 64))
        workload = ["card", "--shape", shape, "--dtype", _machine(report)["dtype"]]
        workload += ["--requests", "2"] * self.small

        def job(engine: str, *more: str, python: str = sys.executable, share: float = 1) -> Job:
            command = [python, "-m", "benchmarks.race", engine, *workload, *more]
            return Job(engine, command, self._for_engines(report), share)

        # With the limits of `cold`, jaxllm finds some of its programs compiled.
        options = {"max_model_len": None, "attention_backend": _engine_backend(report)}
        ours = job("jaxllm", "--options", json.dumps(options), share=3)
        # transformers would take minutes over the whole workload, so it gets one batch.
        batch = job("transformers", "--slots", slots, "--requests", slots, share=2)
        jobs = [ours, dataclasses.replace(batch, why_skipped=_missing("torch"))]
        return [*jobs, job("vllm", python=self.vllm, share=6)] if self.vllm else jobs

    def tiles(self, report: Report) -> list[Job]:
        names = _backends(report) + ["cudnn"] * ((_machine(report)["capability"] or 0) >= 80)
        jobs = [self._job(report, name, "tiles", name) for name in names]
        if "cudnn" in names and "SIMULATOR_CARD" in os.environ:
            jobs[-1] = dataclasses.replace(jobs[-1], why_skipped="a simulated card has no cuDNN")
        jobs.append(self._job(report, "sampler", "sampler"))
        for name in "experts", "quantised", "adapters", "delta_net":
            if report.status("kernels", f"{name}/mosaic") in (PASSED, None):
                jobs.append(self._job(report, name, name))
        return [dataclasses.replace(job, share=_TILE_SHARES.get(job.name, 1)) for job in jobs]

    def heads(self, report: Report) -> list[Job]:
        jobs = (self._job(report, name, "heads", name) for name in ("eagle3", "dflash"))
        return [dataclasses.replace(job, variables=self._for_engines(report)) for job in jobs]

    def tests(self, report: Report) -> list[Job]:
        command = [sys.executable, "-m", "pytest", "-m", "gpu", "-v", "-p", "no:cacheprovider"]
        command += ["-p", "benchmarks.card.deadline", *(_FEW_TESTS if self.small else _TESTS)]
        absent = None if (ROOT / "tests").is_dir() else "this is no checkout"
        why_skipped = absent or _missing("pytest") or _missing("hypothesis") or _missing("torch")
        return [Job("pytest", command, self._cache("checks"), why_skipped=why_skipped)]

    def _shape(self, report: Report) -> str:
        if self.shape or self.small:
            return self.shape or "tiny"
        return "llama-3.1-8b" if _machine(report)["free_gib"] > 25 else "qwen2.5-0.5b"

    def _cache(self, name: str) -> dict[str, str]:
        return {"JAX_COMPILATION_CACHE_DIR": str(self.caches / name)}

    def _for_engines(self, report: Report) -> dict[str, str]:
        """Returns the variables of the jobs that start a whole engine, which share its programs."""
        version = tuple(map(int, re.findall(r"\d+", _machine(report)["jax"])))
        share = _MOST_OF_THE_CARD if version < (0, 12, 1) and not self.small else {}
        return {name: os.environ.get(name, n) for name, n in share.items()} | self._cache("engine")

    def _job(
        self,
        report: Report,
        name: str,
        *measurement: str,
        sharing: bool = False,
    ) -> Job:
        """Builds a job of `benchmarks.card.measure`. With `sharing`, it preallocates no memory."""
        facts: Result = {"small": self.small}
        if report.status("machine"):
            facts |= _machine(report) | {"shape": self._shape(report)}
        command = [sys.executable, "-m", "benchmarks.card.measure", json.dumps(facts), *measurement]
        return Job(name, command, self._cache("checks") | (_SHARING if sharing else {}))


def stages(settings: Settings, only: Collection[str]) -> list[Stage]:
    """Returns the stages in `only`, and those that they need.

    The shares are estimates of the seconds that an H100 needs.
    """
    every = [
        Stage("machine", 25, settings.machine),
        Stage("kernels", 120, settings.kernels, "machine", together=True),
        Stage("parity", 50, settings.parity, "machine", together=True),
        Stage("cold", 130, settings.start, "machine"),
        Stage("warm", 30, settings.start, "cold"),
        Stage("race", 100, settings.race, "machine"),
        Stage("tiles", 100, settings.tiles, "machine"),
        Stage("heads", 200, settings.heads, "machine"),
        Stage("tests", 45, settings.tests, "machine"),
    ]
    wanted = {"machine", *only, *(stage.needs for stage in every if stage.name in only)}
    return [stage for stage in every if stage.name in wanted]


def _machine(report: Report) -> Result:
    """Returns all that the first stage found."""
    return {k: v for each in report.results if each["stage"] == "machine" for k, v in each.items()}


def _backends(report: Report) -> list[str]:
    """Lists the attention backends, but for those that failed their check in this run."""
    kernels = (name for name in _machine(report)["kernels"] if name.startswith("attention/"))
    usable = (name for name in kernels if report.status("kernels", name) in (PASSED, None))
    return [name.removeprefix("attention/") for name in usable]


def _engine_backend(report: Report) -> str:
    """Returns "auto", or the first usable backend if another has failed its check.

    With "auto", an engine's own check would wait again for a kernel that hangs.
    """
    usable = _backends(report)
    every = [name for name in _machine(report)["kernels"] if name.startswith("attention/")]
    return usable[0] if 0 < len(usable) < len(every) else "auto"


def _missing(package: str) -> str | None:
    return None if importlib.util.find_spec(package) else f"{package} is not installed"
