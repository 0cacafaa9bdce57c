"""`python -m benchmarks.card`: how it survives its jobs, and all its stages on the CPU."""

import json
import os
import signal
import subprocess
import sys
import time
import types
from pathlib import Path

import pytest

from benchmarks.card import kernels, measure, stages
from benchmarks.card.machine import Machine
from benchmarks.card.report import Report
from benchmarks.card.supervisor import ROOT, Job, Stage, run_stages
from jaxllm.runner.devices.hardware import Hardware
from pallas_kernels.lora.xla import XlaProduct

# It starts a process that holds its output open, reports that one's id, and never ends.
HANGS = """
import json, subprocess, sys, time
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
print(json.dumps({"child": child.pid}))
time.sleep(600)
"""
ABORTS = 'import os; print(\'{"x": 1}\\n{"broken\\nan | illegal address\'); os.abort()'


def stage(name, share=1, needs=None, together=False, **programs):
    jobs = [Job(job, [sys.executable, "-S", "-c", code]) for job, code in programs.items()]
    return Stage(name, share, lambda _: jobs, needs, together)


def results_in(folder):
    return [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]


def statuses(folder):
    return {(r["stage"], r["job"]): r["status"] for r in results_in(folder) if "status" in r}


def assert_ends(pid):
    for _ in range(100):
        try:
            if Path(f"/proc/{pid}/stat").read_text().split()[2] == "Z":
                return
        except OSError:
            return
        time.sleep(0.1)
    pytest.fail("a job's process is still running")


@pytest.mark.parametrize("together", [False, True])
def test_a_job_that_hangs_or_crashes_costs_only_itself(tmp_path, together):
    plan = [
        stage("first", together=together, hangs=HANGS, works="print('{\"y\": 2}')"),
        stage("dependent", needs="first", works="pass"),
        stage("second", 100, aborts=ABORTS, works="pass"),
        stage("last", 100, works="pass"),
    ]
    assert not run_stages(plan, 4 * 202, Report(tmp_path))
    assert statuses(tmp_path) == {
        ("first", "hangs"): "timed out", ("first", "works"): "passed", ("first", None): "timed out",
        ("dependent", None): "skipped",
        ("second", "aborts"): "failed", ("second", "works"): "passed", ("second", None): "failed",
        ("last", "works"): "passed", ("last", None): "passed",
    }  # fmt: skip
    figures = {name: value for result in results_in(tmp_path) for name, value in result.items()}
    assert (figures["x"], figures["y"], figures["exit"]) == (1, 2, -signal.SIGABRT)
    assert_ends(figures["child"])
    assert (
        r"| aborts | failed | -6 | an \| illegal address |" in (tmp_path / "summary.md").read_text()
    )
    assert '[second aborts] {"broken' in (tmp_path / "log.txt").read_text()


def test_unused_time_passes_on_and_a_second_run_keeps_the_first(tmp_path):
    plan = [stage("quick", 1000, job="pass"), stage("slow", job="import time; time.sleep(0.5)")]
    assert run_stages(plan, 60, Report(tmp_path))
    assert run_stages([stage("again", job="pass")], 60, Report(tmp_path))
    assert all(f"## {n}" in (tmp_path / "summary.md").read_text() for n in ("slow", "again"))


def test_a_backend_that_failed_its_check_is_left_out_of_later_stages(tmp_path):
    report, settings = Report(tmp_path), stages.Settings(tmp_path, False, None, None, None)
    found = {"kernels": ["attention/triton", "attention/xla"], "capability": 90, "free_gib": 70}
    report.add("machine", None, found | {"jax": "0.11.2", "dtype": "bfloat16", "status": "passed"})
    report.add("kernels", "attention/triton", {"status": "timed out"})
    assert [job.name for job in settings.parity(report)] == ["xla"]
    timed = ["xla", "cudnn", "sampler", "experts", "quantised", "adapters", "delta_net"]
    assert [job.name for job in settings.tiles(report)] == timed
    report.add("kernels", "experts/mosaic", {"status": "failed"})
    assert "experts" not in [job.name for job in settings.tiles(report)]
    assert settings.start(report)[0].command[-2:] == ["cold", "xla"]
    assert '"attention_backend": "xla"' in settings.race(report)[0].command[-1]
    assert settings.race(report)[0].variables["XLA_PYTHON_CLIENT_MEM_FRACTION"] == "0.92"
    assert [each.name for each in stages.stages(settings, ["warm"])] == ["machine", "cold", "warm"]


def test_timings_end_by_themselves_before_their_job_is_killed(monkeypatch):
    def taken(due):
        monkeypatch.setattr(
            measure, "time", types.SimpleNamespace(time=[*range(0, 60, 10)[::-1]].pop)
        )
        return list(measure.while_there_is_time(({"case": i} for i in range(4)), due))

    assert [next(iter(result)) for result in taken(due=32)] == ["case", "case", "left_out"]
    assert taken(due=100) == [{"case": i} for i in range(4)]


def test_a_wrong_kernel_reports_every_case_and_fails(monkeypatch):
    monkeypatch.setattr(XlaProduct, "add", lambda self, y, *args, **options: y)
    results = kernels.check(Machine(Hardware(), "float32", None, 0, "tiny", True), "adapters/xla")
    assert all(next(results)["error"] > 0.1 for _ in range(4))
    with pytest.raises(SystemExit, match=r"wrong for 16 tokens; .*1024 tokens on experts"):
        next(results)


@pytest.mark.slow
def test_every_stage_runs_on_a_cpu_without_the_optional_packages_or_the_network(tmp_path):
    hidden = ["llguidance", "jsonschema", "referencing", "pydantic", "xgrammar", "outlines_core"]
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys; sys.modules |= dict.fromkeys({hidden})\n"
        "if 'benchmarks.card' in sys.orig_argv: sys.modules['jax'] = None"
    )
    variables = {"PYTHONPATH": str(tmp_path), "HF_HUB_OFFLINE": "1", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-m", "benchmarks.card", "--small", "--seconds=3000"]
    subprocess.run(
        [*command, "--out", out := tmp_path / "out"], cwd=ROOT, env=os.environ | variables
    )
    found, log = statuses(out), (out / "log.txt").read_text()
    assert {found[name, None] for name in stages.USUAL} == {"passed"}, log[-8000:]
    starts = {r["stage"]: r["cache_misses"] for r in results_in(out) if "cache_misses" in r}
    assert starts["cold"] > 0 and starts["warm"] == 0
    summary = (out / "summary.md").read_text()
    for column in (
        "worst_gap",
        "roofline_ms",
        "output_tokens_per_s",
        "top_p_us",
        "tiling",
        "gain_if",
    ):
        assert column in summary
    assert {path.name for path in out.iterdir()} == {"log.txt", "results.jsonl", "summary.md"}


@pytest.mark.slow
def test_the_draft_heads_are_timed(tmp_path):
    command = [sys.executable, "-m", "benchmarks.card", "--small", "--only", "heads"]
    variables = os.environ | {"JAX_PLATFORMS": "cpu"}
    subprocess.run([*command, "--out", tmp_path], cwd=ROOT, env=variables, check=True)
    timed = [each for each in results_in(tmp_path) if each.get("draft_ms", 0) > 0]
    assert [each["method"] for each in timed] == ["eagle3", "dflash"]
