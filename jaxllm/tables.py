"""Defines `Outputs`, the list that `LLM`'s methods return, which also gives tables and matrices."""

import functools
import importlib
import json
import math
from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from jaxllm._utils.columns import encodable
from jaxllm.outputs import (
    BeamSearchOutput,
    ClassificationOutput,
    CompletionOutput,
    EmbeddingOutput,
    LoglikelihoodOutput,
    PoolingOutput,
    PoolingRequestOutput,
    RequestOutput,
    SelectionOutput,
)

__all__ = ["Outputs"]

T = TypeVar("T")
Row = dict[str, Any]
# These columns are there even if they are empty. Others are left out then.
_ALWAYS = "text", "finish_reason", "label", "error"


class Outputs(list[T]):
    """A list of outputs of one kind. `Outputs(iterable)` makes one from a stream or a slice."""

    def _column(self, name: str, method: str) -> list[Any]:
        inner = (each.outputs if isinstance(each, PoolingRequestOutput) else each for each in self)
        try:
            return [getattr(each, name) for each in inner]
        except AttributeError:
            kind = type(self[0]).__name__
            raise AttributeError(f"That needs the outputs of {method}, not {kind}.") from None

    @property
    def embeddings(self) -> NDArray[np.float32]:
        """The matrix [prompts, width] of `embed`. A failed prompt's row is NaN."""
        return _matrix(self._column("embedding", "embed()"), math.nan).astype(np.float32)

    @property
    def probs(self) -> NDArray[np.float64]:
        """The matrix [prompts, labels] of `select` or `classify`. Short rows end in zeros."""
        return _matrix(self._column("probs", "select() or classify()"), 0)

    @property
    def logprobs(self) -> NDArray[np.float64]:
        """The matrix [prompts, labels] of `select`, before normalising. Short rows end in -inf."""
        return _matrix(self._column("logprobs", "select()"), -math.inf)

    @property
    def best(self) -> list[str | None]:
        """Each prompt's most probable label, from `select`."""
        return self._column("label", "select()")

    def to_pandas(self) -> Any:
        """Returns a `pandas.DataFrame`, with a row for each sample."""
        return _library("pandas").DataFrame(self._columns())

    def to_arrow(self) -> Any:
        """Returns what `to_pandas` does, as a `pyarrow.Table`."""
        pyarrow, columns = _library("pyarrow"), self._columns()
        for name, values in columns.items():
            values = [v.tolist() if getattr(v, "ndim", 0) > 1 else v for v in values]
            try:
                columns[name] = pyarrow.array(values)
            except (pyarrow.ArrowException, OverflowError):  # Its values have no type in common.
                columns[name] = pyarrow.array([v if v is None else json.dumps(v) for v in values])
        return pyarrow.table(columns)

    def _columns(self) -> dict[str, list[Any]]:
        rows = [
            {"prompt_index": getattr(output, "prompt_index", n), **row}
            | {"error": getattr(output, "error", None)}
            for n, output in enumerate(self)
            for row in _rows(output)
        ]
        names = sorted(dict.fromkeys(name for row in rows for name in row), key="error".__eq__)
        columns = {name: [row.get(name) for row in rows] for name in names}
        for name in columns.keys() & {"prompt", "error"}:  # A prompt may have failed for this.
            columns[name] = encodable(columns[name])
        return {
            name: values
            for name, values in columns.items()
            if name in _ALWAYS or any(value is not None for value in values)
        }


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        raise ImportError(f"This table needs {name}: pip install 'jaxllm[tables]'") from None


def _matrix(rows: list[list[float]], padding: float) -> NDArray[np.float64]:
    """Stacks rows. Those of failed prompts, which are empty or NaN, become all NaN."""
    matrix = np.full((len(rows), max(map(len, rows), default=0)), padding, np.float64)
    for target, row in zip(matrix, rows, strict=True):
        target[: len(row)] = row
        if not row or math.isnan(row[0]):
            target[:] = math.nan
    return matrix


@functools.singledispatch
def _rows(output: Any) -> Iterator[Row]:
    raise TypeError(f"A table is made of jaxllm's outputs, not of {type(output).__name__}.")


@_rows.register
def _generated(output: RequestOutput) -> Iterator[Row]:
    prompt = {"prompt": output.prompt, "prompt_tokens": len(output.prompt_token_ids)}
    states = {
        "state_" + "_".join(map(str, site if isinstance(site, tuple) else [site])): rows
        for site, rows in (output.prompt_hidden_states or {}).items()
    }
    for sample in output.outputs:
        yield prompt | _sample(sample, len(output.outputs) > 1) | states


def _sample(sample: CompletionOutput, numbered: bool) -> Row:
    row = {
        "sample": sample.index if numbered else None,
        "text": sample.text,
        "tokens": len(sample.token_ids),
        "finish_reason": sample.finish_reason,
        "logprob": sample.cumulative_logprob,
        "entropy": sample.entropy,
        "reasoning": sample.reasoning,
        "content": None if sample.content == sample.text else sample.content,
        "tool_calls": sample.tool_calls or None,
        "parse_error": sample.parse_error,
    }
    parsed = sample.parsed
    parsed = parsed.model_dump(mode="json") if hasattr(parsed, "model_dump") else parsed
    if isinstance(parsed, dict):
        return row | {f"parsed.{name}": value for name, value in parsed.items()}
    return row | {"parsed": parsed}


@_rows.register
def _selected(output: SelectionOutput) -> Iterator[Row]:
    row: Row = {"prompt": output.prompt, "label": output.label}
    for prefix, values in ("prob", output.probs), ("logprob", output.logprobs):
        row |= {f"{prefix}_{label}": x for label, x in zip(output.labels, values, strict=True)}
    yield row


@_rows.register
def _scored(output: LoglikelihoodOutput) -> Iterator[Row]:
    yield {
        "tokens": len(output.token_ids),
        "logprob": output.logprob,
        "perplexity": output.perplexity,
        "is_greedy": output.is_greedy,
    }


@_rows.register
def _pooled(output: PoolingRequestOutput) -> Iterator[Row]:  # type: ignore[type-arg]
    row: Row = {"prompt_tokens": len(output.prompt_token_ids)}
    if output.error:
        yield row
    elif isinstance(own := output.outputs, EmbeddingOutput):
        yield row | {"embedding": np.array(own.embedding, np.float32)}
    elif isinstance(own, ClassificationOutput):
        yield row | {f"prob_{n}": prob for n, prob in enumerate(own.probs)}
    else:
        yield row | ({"data": own.data} if isinstance(own, PoolingOutput) else {"score": own.score})


@_rows.register
def _beams(output: BeamSearchOutput) -> Iterator[Row]:
    for number, beam in enumerate(output.sequences):
        ending = {"finish_reason": beam.finish_reason, "logprob": beam.cum_logprob}
        yield {"sample": number, "text": beam.text, **ending}
