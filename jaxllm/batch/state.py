"""Reads and writes the `.resume` file, which identifies the job that an output belongs to."""

import base64
import contextlib
import dataclasses
import json
import math
from collections.abc import Collection
from pathlib import Path
from typing import Any

from jaxllm._utils.files import replacing
from jaxllm.batch.lines import DIGEST_BYTES, prefix_with_digest
from jaxllm.engine.arg_utils import EngineArgs

FORMAT = 4
_FOR_PICTURES = "mm_processor_kwargs", "media_io_kwargs", "interleave_mm_strings"


def state_of(output: Path) -> Path:
    """Returns the path of an output's `.resume` file."""
    return output.with_name(output.name + ".resume")


def refusal(output: Path, problem: str) -> ValueError:
    """Builds the error for an output that this job cannot resume."""
    return ValueError(
        f"{output} {problem} Choose another output, or delete {output} to start again."
    )


def tables_written(journal: Path) -> list[str]:
    """Returns the digests of the tables that were last made from a journal, by whichever job."""
    with contextlib.suppress(FileNotFoundError, ValueError, LookupError, TypeError):
        return list(json.loads(state_of(journal).read_bytes())["tables"])
    return []


@dataclasses.dataclass
class State:
    """Holds the contents of a `.resume` file. `docs/batch.md` describes each field."""

    model: str
    settings: dict[str, Any]
    lines: bytes  # The digests of all requests, concatenated.
    adapters: dict[str, str]
    max_model_len: int | None = None
    dtype: str | None = None
    mended: list[int] = dataclasses.field(default_factory=list)
    files: dict[str, str] = dataclasses.field(default_factory=dict)
    began: int = FORMAT
    tables: list[str] = dataclasses.field(default_factory=list)

    @classmethod
    def read(cls, output: Path, source: Path, digests: bytes) -> "State":
        """Reads the state of an output.

        Format 1 has no digest for each line, so those come from `source` and its `digests`.
        """
        path = state_of(output)
        damaged = refusal(output, f"is not empty, and {path} is missing or damaged.")
        try:
            fields = dict(json.loads(path.read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            raise damaged from None
        if (version := fields.pop("format", None)) not in range(1, FORMAT + 1):
            raise ValueError(
                f"{path} has format {version}, and this jaxllm reads {FORMAT}. Upgrade."
            )
        if version == 1:
            if (count := prefix_with_digest(source, fields.pop("input", None))) is None:
                raise refusal(
                    output,
                    "holds results for another input. To mend lines of a job that an earlier "
                    "jaxllm began, first run it once more on the input as it was.",
                )
            lines = base64.b64encode(digests[: count * DIGEST_BYTES])
            fields = {"settings": {}, **fields, "lines": lines, "adapters": {}}
        try:
            fields["lines"] = base64.b64decode(fields["lines"])
            return cls(**{"began": version, **fields})
        except (ValueError, TypeError, KeyError):
            raise damaged from None

    def write(self, output: Path) -> None:
        fields = {"format": FORMAT, **vars(self), "lines": base64.b64encode(self.lines).decode()}
        with replacing(state_of(output)) as draft:
            draft.write_text(json.dumps(fields, indent=2))

    def check_same_engine(self, now: "State", output: Path, *, retry: bool) -> None:
        """Raises unless `now` has the same model and settings. A retry may raise some limits."""
        if self.model != now.model:
            raise refusal(output, "holds results for another model.")
        for name, digest in self.files.items():
            if now.files.get(name, digest) != digest:
                raise refusal(output, f"was begun with other files as its {name}.")
        then = dict(self.settings)
        if self.dtype and "dtype" in now.settings:  # A later run may name what "auto" meant.
            then["dtype"] = self.dtype
        if self.began <= 2:  # Such a job took no pictures, and recorded no setting for them.
            then = {n: now.settings[n] for n in _FOR_PICTURES if n in now.settings} | then
        for name in sorted({*then, *now.settings}):
            if then.get(name) != now.settings.get(name) and not (retry and self._raised(name, now)):
                was = f"{name}={then[name]!r:.200}" if name in then else f"{name} unset"
                raise refusal(output, f"was begun with {was}. Resume with the same.")

    def _raised(self, name: str, now: "State") -> bool:
        """Returns whether `now` raises a limit that a failed line may have run into."""
        if name == "max_logprobs":
            return now._max_logprobs() >= self._max_logprobs()
        return name == "max_model_len" and now.settings.get(name, 0) >= (self.max_model_len or 1)

    def _max_logprobs(self) -> float:
        most = self.settings.get("max_logprobs", EngineArgs.max_logprobs)
        return math.inf if most == -1 else most

    def check_same_adapters(self, now: "State", used: Collection[str], output: Path) -> None:
        """Raises if the files of an adapter in `used` have changed."""
        for name in sorted(used):
            if self.adapters.get(name) != now.adapters.get(name):
                raise refusal(output, f"holds results for another adapter named {name!r}.")

    def changed_lines(self, now: "State", output: Path) -> list[int]:
        """Returns the indices of the requests that differ. Appended ones do not count."""
        if len(now.lines) < len(self.lines):
            raise refusal(output, "holds results for another input, which had more lines.")
        if now.lines.startswith(self.lines):
            return []
        spans = (slice(at, at + DIGEST_BYTES) for at in range(0, len(self.lines), DIGEST_BYTES))
        return [index for index, span in enumerate(spans) if self.lines[span] != now.lines[span]]
