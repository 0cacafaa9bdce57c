"""Writes the manual's table of settings from the fields of `EngineArgs`."""

import dataclasses
import re
from pathlib import Path

from jaxllm import EngineArgs

_HEAD = "| Setting | Default | Meaning |\n|---|---|---|\n"


def with_settings(page: str) -> str:
    """Returns the page with a row for each setting in place of the rows that it has."""
    rows = ""
    for field in dataclasses.fields(EngineArgs):
        if field.metadata and field.kw_only:
            default = "" if field.default is None else f"`{field.default!r}`".replace("'", '"')
            rows += f"| `{field.name}` | {default} | {field.metadata['help']} |\n"
    return re.sub(re.escape(_HEAD) + r"(\|.*\n)*", lambda _: _HEAD + rows, page)


if __name__ == "__main__":
    path = Path(__file__).with_name("api.md")
    path.write_text(with_settings(path.read_text()))
