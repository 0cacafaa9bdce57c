"""Runs the kernels' checks in a child process, on first use of a card and a shape.

A kernel that has never run here may wait forever, spoil the CUDA context or abort in its compiler.
In a child, that costs the user's process only the time limit.
"""

import contextlib
import dataclasses
import functools
import hashlib
import json
import logging
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax

import pallas_kernels
from jaxllm.runner.devices.pool import is_exhausted
from jaxllm.runner.kernels.checks import Check, Timings

logger = logging.getLogger(__name__)

# A child's limit for compiling, and then for each check. It is ample even on two slow cores.
SECONDS = 120
# A child writes these lines once it has its device and its programs. Each further one is a verdict.
_OPENED, _COMPILED = "opened", "compiled"
# These come from the user, or from a host that is out of memory, so they say nothing of a kernel.
_OUTSIDE_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGKILL


@dataclasses.dataclass(frozen=True)
class Verdict:
    """Holds the outcome of one check: its timings, or the problem that failed it."""

    timings: Timings = dataclasses.field(default_factory=list)
    problem: str | None = None
    lasting: bool = True  # False if the child lacked the device or its memory, which may change.
    file: Path | None = None  # The file that caches this verdict.


def verdicts(checks: Sequence[Check], device: jax.Device, folder: Path | None) -> list[Verdict]:
    """Returns each check's verdict. Checks that `folder` has none for are run, and cached there."""
    files = {check: folder and folder / _file_name(check, device) for check in checks}
    found = {check: kept for check, file in files.items() if (kept := _read(file))}
    if untried := [check for check in files if check not in found]:
        logger.info("Checking %d kernels on %s.", len(untried), device.device_kind)
        for check, verdict in zip(untried, _tried(untried, device), strict=True):
            found[check] = _keep(verdict, files[check])
    return [found[check] for check in checks]


def verdict_here(check: Check, device: jax.Device, folder: Path | None) -> Verdict:
    """Does what `verdicts` does, but in this process.

    Only a pass is kept, since a failure here may come from whatever else the process has done.
    """
    file = folder and folder / _file_name(check, device)
    verdict = _read(file) or run_here(check)
    return verdict if verdict.problem or verdict.file else _keep(verdict, file)


def _tried(checks: list[Check], device: jax.Device) -> Iterator[Verdict]:
    """Runs the checks in child processes, and yields their verdicts in order.

    A child stops at its first failure, which may have spoilt the device, and another goes on.
    """
    while checks:
        found = _in_a_child(checks, device) or [
            verdict for check in checks for verdict in _in_a_child([check], device)
        ]
        yield from found
        checks = checks[len(found) :]


def _in_a_child(checks: list[Check], device: jax.Device) -> list[Verdict]:
    """Runs checks in one child, and returns the verdicts up to the first failure.

    The list is empty if the child died while compiling several, as any of them may be to blame.
    """
    variables = {
        "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "JAX_PLATFORMS": "cpu" if device.platform == "cpu" else "cuda,cpu",
    }
    status, ending = 0, f"it did not end within {SECONDS} s"
    with tempfile.NamedTemporaryFile("r") as report, tempfile.TemporaryFile() as log:
        try:
            status = subprocess.run(
                [sys.executable, "-P", "-m", __name__, report.name],
                input=pickle.dumps((checks, device.local_hardware_id, SECONDS)),
                env=os.environ | variables,
                stdout=log,
                stderr=log,
                timeout=SECONDS * (len(checks) + 2),
            ).returncode
            log.seek(0)
            words = log.read().decode(errors="replace").strip()
            logger.debug("The kernels' check ended with status %d. %s", status, words)
            if status != -signal.SIGALRM:
                last = words.rpartition(os.linesep)[2]
                ending = f"its process ended with status {status}: {last}"
        except subprocess.TimeoutExpired:
            logger.debug("The kernels' check outlived its own alarm.")
        except OSError as error:
            ending = str(error)
        lines = report.read().splitlines()
    if _OPENED not in lines:
        problem = f"a second process could not use the device ({ending})"
        return [Verdict(problem=problem, lasting=False)] * len(checks)
    done = [Verdict(**json.loads(line)) for line in lines[2:]]
    if len(done) == len(checks) or any(verdict.problem for verdict in done):
        return done
    if -status in _OUTSIDE_SIGNALS:
        return done + [Verdict(problem=ending, lasting=False)] * (len(checks) - len(done))
    return [*done, Verdict(problem=ending)] if _COMPILED in lines or len(checks) == 1 else []


def run_here(check: Check) -> Verdict:
    """Runs a check in this process, on the default device."""
    try:
        return Verdict(check.run())
    except Exception as error:  # Whatever a compiler or the driver raises.
        return Verdict(problem=f"{error}"[:500] or repr(error), lasting=not is_exhausted(error))


def _file_name(check: Check, device: jax.Device) -> str:
    """Names a verdict's file by a hash of the check, the card, JAX and the source that runs."""
    identity = check, device.device_kind, device.client.platform_version, jax.__version__
    return f"kernels-v2-{hashlib.sha256(repr(identity).encode() + _source()).hexdigest()}.json"


@functools.cache
def _source() -> bytes:
    """Returns a hash of the kernels, and of the models and the runner that make a step of them."""
    runner = Path(__file__).parents[1]
    folders = Path(pallas_kernels.__file__).parent, runner, runner.parent / "models"
    paths = sorted(path for folder in folders for path in folder.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).digest()


def _read(file: Path | None) -> Verdict | None:
    if file:
        with contextlib.suppress(OSError, ValueError, TypeError):
            return Verdict(**json.loads(file.read_text()), file=file)
    return None


def _keep(verdict: Verdict, file: Path | None) -> Verdict:
    if file and verdict.lasting:
        with contextlib.suppress(OSError):
            file.write_text(_as_json(verdict))
            return dataclasses.replace(verdict, file=file)
    return verdict


def _as_json(verdict: Verdict) -> str:
    fields = "timings", "problem", "lasting"
    return json.dumps({name: getattr(verdict, name) for name in fields})


def _main() -> None:
    """Runs the child: reads the checks from standard input, and reports to the file in argv."""
    checks, card, seconds = pickle.load(sys.stdin.buffer)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(seconds)  # This ends the process wherever it hangs, even if its parent is gone.
    jax.config.update("jax_cuda_visible_devices", str(card))
    jax.block_until_ready(jax.jit(lambda x: x + 1)(0))
    with open(sys.argv[1], "w", buffering=1) as report:
        print(_OPENED, file=report)
        with ThreadPoolExecutor(os.cpu_count()) as threads:
            for task in (task for check in checks for task in check.compilations()):
                threads.submit(task)
        print(_COMPILED, file=report)
        for check in checks:
            signal.alarm(seconds)
            verdict = run_here(check)
            print(_as_json(verdict), file=report)
            if verdict.problem:
                break


if __name__ == "__main__":
    _main()
