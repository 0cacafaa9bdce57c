"""Turns results into the columns that follow the input's own."""

import collections
import logging
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import pyarrow as pa

from jaxllm.batch.formats import choices_of
from jaxllm.batch.tables.arrays import ColumnType
from jaxllm.entrypoints.asks import Json

logger = logging.getLogger(__name__)

_ORDER = (
    *("sample", "text", "parsed", "label", "probs", "embedding", "reasoning", "content"),
    *("tool_calls", "finish_reason", "force_closed", "parse_error", "error"),
)
# These results are objects. Each of their keys gets a column, whose name has this prefix.
_SPREAD = {"parsed": "parsed.", "probs": "prob_"}
_MOST_SPREAD = 256  # An object with more keys over the whole job stays in one column.
_Place = tuple[str, str | None]  # A part of a result, and a key of that part if it is spread.


def samples_of(result: Json) -> list[Json]:
    """Returns the parts of each sample of a result. Every result has at least one."""
    if result["error"] is not None:
        return [{"error": result["error"]["message"]}]
    if "probs" in result:
        probs = dict(zip(result["labels"], result["probs"], strict=True))
        return [{"label": result["label"], "probs": probs}]
    body = (result.get("response") or {}).get("body", {})
    if "data" in body:
        return [{"embedding": body["data"][0]["embedding"]}]
    samples = result.get("outputs") or [c | c.get("message", {}) for c in choices_of(body)]
    return [
        {
            "sample": number,
            "text": (text := sample.get("text", sample.get("content"))),
            "content": None if sample.get("content") == text else sample.get("content"),
            "parsed": sample.get("parsed"),
            "finish_reason": sample["finish_reason"],
            "force_closed": sample.get("force_closed", False),
        }
        | {name: sample.get(name) or None for name in ("reasoning", "tool_calls", "parse_error")}
        for number, sample in enumerate(samples)
    ]


class ResultColumns:
    """Finds the names and types of the columns that a job's results fill."""

    def __init__(self, results: Iterable[Json], taken: Collection[str], schema: Any) -> None:
        """`taken` holds the input's names. Each property of the JSON Schema gets a column."""
        self._whole = collections.defaultdict[str, ColumnType](ColumnType)
        self._spread: dict[str, dict[str, ColumnType]] = {part: {} for part in _SPREAD}
        self._declared = schema.get("properties", {}) if isinstance(schema, dict) else {}
        self._spread["parsed"] = {key: ColumnType() for key in self._declared}
        self._used = {"error"}
        for result in results:
            for sample in samples_of(result):
                self._see(sample)
        types = dict(self._types())
        self._places, names = list(types), _names(list(types), taken)
        self.schema = pa.schema((names[place], found.arrow) for place, found in types.items())

    def _see(self, sample: Json) -> None:
        for part, value in sample.items():
            self._whole[part].see(value)
            # These two say nothing while they are 0 and False throughout.
            if value is None or (part in ("sample", "force_closed") and not value):
                continue
            self._used.add(part)
            if (keys := self._spread.get(part)) is not None:
                for key, each in value.items() if isinstance(value, dict) else ():
                    # Keys that the model adds to a schema's own stay in the text alone.
                    if key in keys or not (part == "parsed" and self._declared):
                        keys.setdefault(key, ColumnType()).see(each)
                if not isinstance(value, dict) or len(keys) > _MOST_SPREAD + len(self._declared):
                    del self._spread[part]

    def _types(self) -> Iterator[tuple[_Place, ColumnType]]:
        for part in filter(self._used.__contains__, _ORDER):
            if part in self._spread:
                yield from (((part, key), found) for key, found in self._spread[part].items())
            else:
                yield (part, None), self._whole[part]

    def cells(self, sample: Json) -> list[Any]:
        """Returns a sample's value for each column."""
        return [
            sample.get(part) if key is None else (sample.get(part) or {}).get(key)
            for part, key in self._places
        ]


def _names(places: list[_Place], taken: Collection[str]) -> dict[_Place, str]:
    """Names the columns. A name that is taken gets the prefix `output_`, as often as it needs."""
    names, used = {}, set(taken)
    for part, key in places:
        name = usual = part if key is None else _SPREAD[part] + key
        while name in used:
            name = f"output_{name}"
        if name != usual:
            logger.warning("The name %r is taken, so the results' column is %r.", usual, name)
        names[part, key] = name
        used.add(name)
    return names
