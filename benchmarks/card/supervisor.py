"""Runs stages against a clock. A job that hangs or crashes costs only itself."""

import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from benchmarks.card.report import FAILED, PASSED, SKIPPED, TIMED_OUT, Report

ROOT = Path(__file__).parents[2]
DUE_VARIABLE = "JAXLLM_JOB_DUE"  # Tells a job the `time.time()` at which it will be killed.


@dataclasses.dataclass(frozen=True)
class Job:
    """Describes a process to run. Each line that it prints as a JSON object becomes a result."""

    name: str
    command: Sequence[str]
    variables: Mapping[str, str] = dataclasses.field(default_factory=dict)
    share: float = 1  # The job's relative share of its stage's time.
    why_skipped: str | None = None


@dataclasses.dataclass(frozen=True)
class Stage:
    """Describes a group of jobs that share one part of the run's time."""

    name: str
    share: float  # The stage's relative share of the run's time.
    jobs: Callable[[Report], list[Job]]  # Lists the jobs, given the results so far.
    needs: str | None = None  # A stage that must have passed.
    together: bool = False  # Its jobs run at once, which suits those that time nothing.


def run_stages(stages: Sequence[Stage], seconds: float, report: Report) -> bool:
    """Runs the stages, and returns whether nothing failed or timed out.

    Time that a stage leaves goes to the next.
    """
    whole, due = sum(stage.share for stage in stages), time.monotonic()
    for stage in stages:
        begun = time.monotonic()
        due += seconds * stage.share / whole
        if stage.needs and report.status(stage.needs) != PASSED:
            report.add(stage.name, None, {"status": SKIPPED, "why": f"{stage.needs} did not pass"})
        else:
            status = _run_stage(stage, due, report)
            report.add(stage.name, None, {"status": status, "seconds": time.monotonic() - begun})
        report.write_summary()
    return all(report.status(stage.name) in (PASSED, SKIPPED) for stage in stages)


def _run_stage(stage: Stage, due: float, report: Report) -> str:
    jobs = stage.jobs(report)
    waiting = [job for job in jobs if not job.why_skipped]
    for job in jobs:
        if job.why_skipped:
            report.add(stage.name, job.name, {"status": SKIPPED, "why": job.why_skipped})
    while waiting:
        now, count = time.monotonic(), len(waiting) if stage.together else 1
        shares = [job.share for job in waiting]
        its_due = now + (due - now) * sum(shares[:count]) / sum(shares)
        with contextlib.ExitStack() as stack:
            started = [_Process(stage.name, j, its_due, report, stack) for j in waiting[:count]]
            for process in started:
                process.finish()
        del waiting[:count]
    found = {report.status(stage.name, job.name) for job in jobs}
    return next((status for status in (FAILED, TIMED_OUT, PASSED) if status in found), SKIPPED)


class _Process:
    """Runs a job in its own process group, which is killed whole, at the latest by `stack`."""

    def __init__(
        self, stage: str, job: Job, due: float, report: Report, stack: contextlib.ExitStack
    ) -> None:
        self._names, self._report, self._last_line = (stage, job.name), report, ""
        self._due, by_the_clock = due, str(time.time() + due - time.monotonic())
        self._process = subprocess.Popen(
            job.command,
            cwd=ROOT,
            env={
                **os.environ,
                "PYTHONUNBUFFERED": "1",
                DUE_VARIABLE: by_the_clock,
                **job.variables,
            },
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,
        )
        stack.callback(self._kill)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in map(str.rstrip, lines):
                self._report.log(f"[{' '.join(self._names)}] {line}")
                self._last_line = line or self._last_line
                if line.startswith('{"'):
                    with contextlib.suppress(ValueError):
                        self._report.add(*self._names, json.loads(line))

    def _kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def finish(self) -> None:
        """Waits until the job ends or is due, kills what is left, and reports its status."""
        try:
            code = self._process.wait(max(self._due - time.monotonic(), 0))
            status = FAILED if code else PASSED
        except subprocess.TimeoutExpired:
            status = TIMED_OUT
        self._kill()
        # The next job needs the card's memory, but a process that is stuck in the driver may stay.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self._reader.join(1)
        cause = {"exit": self._process.returncode, "last_line": self._last_line[:200]}
        self._report.add(*self._names, {"status": status, **({} if status == PASSED else cause)})
