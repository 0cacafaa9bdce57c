"""Fills a prompt's template from the columns of a row."""

import re
from collections.abc import Collection, Mapping

from jaxllm.errors import shown

_TOKEN = re.compile(r"\{\{|\{([^{}\n]+)\}|[{}]")
# Text in braces is taken for a column's name if it has a letter, even with a format such as
# `{price:.2f}`. An object's is not: that begins with a quote, or has a colon and a space.
_NAME = re.compile(r"(?!\s*['\"]|.*: ).*[^\W\d].*")


def plain(name: str) -> str:
    """Returns a column's name without the case and spacing that people vary."""
    return " ".join(name.replace("_", " ").casefold().split())


def column_named(name: str, columns: Collection[str]) -> str | None:
    """Returns the column of this name, or else the only one that differs in case or spacing."""
    if name in columns:
        return name
    alike = [column for column in columns if plain(column) == plain(name)]
    return alike[0] if len(alike) == 1 else None


def missing_column(name: str, columns: Collection[str], advice: str) -> ValueError:
    return ValueError(
        f"The input has no column {name!r}. It has {shown(list(columns), 400)}. {advice} If the "
        "file has a title or a comment above its header, delete that."
    )


class Template:
    """Replaces each `{column}` by a cell. Other braces, such as those of JSON, stay as they are.

    JSON never holds `{{`, so that and the `}}` which closes it stand for single braces, as in
    Python's `str.format`.
    """

    def __init__(self, text: str, columns: Collection[str]) -> None:
        self.columns: list[str] = []
        self._texts = [""]  # The text before each column, and after the last.
        closers, at = list[str](), 0
        while token := _TOKEN.search(text, at):
            self._texts[-1] += text[at : token.start()]
            at, name = token.end(), token[1] or ""
            if name and (column := column_named(name, columns)) is not None:
                self.columns.append(column)
                self._texts.append("")
            elif _NAME.fullmatch(name):
                advice = f"Check the template's spelling, or write {{{token[0]}}} for plain braces."
                raise missing_column(name, columns, advice)
            elif token[0] == "}":
                closer = closers.pop() if closers else "}"
                at += closer == "}}" and text.startswith("}", at)
                self._texts[-1] += "}"
            else:
                closers.append("}}" if token[0] == "{{" else "}")
                at = token.start() + len(closers[-1])
                self._texts[-1] += "{"
        self._texts[-1] += text[at:]
        if not self.columns:
            raise ValueError(
                f"The template {shown(text)} names no column. Put one of {shown(list(columns))} in "
                "single braces. For a template in a file, use --template-file."
            )

    def fill(self, cells: Mapping[str, str]) -> str:
        pairs = zip(self.columns, self._texts[1:], strict=True)
        return self._texts[0] + "".join(cells[column] + text for column, text in pairs)
