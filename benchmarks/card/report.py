"""Writes a run's three files. Results and log lines are appended at once, so a kill loses none."""

import json
import threading
from pathlib import Path
from typing import Any

Result = dict[str, Any]

FORMAT = 1
PASSED, FAILED, TIMED_OUT, SKIPPED = "passed", "failed", "timed out", "skipped"


class Report:
    """Collects results, and writes them to a folder.

    A result names its stage and its job. The last one of each job and stage has its `status`.
    """

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._lock = folder, threading.Lock()
        self.results: list[Result] = []  # This run's results.
        self.earlier: list[Result] = []
        if (path := folder / "results.jsonl").exists():
            self.earlier = [json.loads(line) for line in path.read_text().splitlines()]

    def log(self, text: str) -> None:
        with self._lock:
            self._append("log.txt", text)

    def add(self, stage: str, job: str | None, figures: Result) -> None:
        result = {"format": FORMAT, "stage": stage, "job": job, **figures}
        with self._lock:
            self.results.append(result)
            self._append("results.jsonl", json.dumps(result))
            cells = ", ".join(f"{name} {_shown(value)}" for name, value in figures.items())
            print(f"{stage}{f' {job}' if job else ''}: {cells}", flush=True)

    def status(self, stage: str, job: str | None = None) -> str | None:
        """Returns how a stage, or one of its jobs, ended in this run. None means it has not run."""
        own = (each for each in self.results if (each["stage"], each["job"]) == (stage, job))
        return next((each["status"] for each in own if "status" in each), None)

    def write_summary(self) -> None:
        """Gives each stage a table for each kind of result, with those of earlier runs first."""
        tables: dict[str, dict[tuple[str, ...], list[Result]]] = {}
        for result in self.earlier + self.results:
            columns = tuple(name for name in result if name not in ("format", "stage"))
            tables.setdefault(result["stage"], {}).setdefault(columns, []).append(result)
        lines = ["# jaxllm on a card"]
        for stage, kinds in tables.items():
            lines += ["", f"## {stage}"]
            for columns, results in kinds.items():
                rows = [[_shown(result[name]) for name in columns] for result in results]
                lines += ["", *map(_row, [columns, ["---"] * len(columns), *rows])]
        (self._folder / "summary.md").write_text("\n".join(lines) + "\n", encoding="utf-8")

    def _append(self, name: str, line: str) -> None:
        with (self._folder / name).open("a", encoding="utf-8") as file:
            print(line, file=file)


def _shown(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.3g}"
    return "" if value is None else str(value)


def _row(cells: Any) -> str:
    escaped = (" ".join(cell.split()).replace("|", r"\|") for cell in cells)
    return f"| {' | '.join(escaped)} |"
