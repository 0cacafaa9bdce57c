"""Runs a Ray dataset of prompts through one engine on each worker. It needs the extra `ray`."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from jaxllm._checks import check_integer
from jaxllm.engine.arg_utils import EngineArgs
from jaxllm.errors import invalid
from jaxllm.outputs import RequestOutput
from jaxllm.sampling_params import SamplingParams

try:
    import pyarrow
    import ray.data
except ImportError as error:
    raise ImportError('jaxllm.ray_data needs Ray. Run pip install "ray[data]".') from error

__all__ = ["generate"]

Row = dict[str, Any]
Params = SamplingParams | Callable[[Row], SamplingParams] | None
Columns = Callable[[RequestOutput], Row]

_PROMPT_COLUMNS = "prompt", "messages"
_TEXT = pyarrow.string()
_USUAL = pyarrow.schema(
    {"text": _TEXT, "token_ids": pyarrow.list_(pyarrow.int32()), "finish_reason": _TEXT}
)


def generate(
    dataset: ray.data.Dataset,
    model: str,
    sampling_params: Params = None,
    *,
    workers: int = 1,
    batch_size: int = 1024,
    columns: Columns | None = None,
    worker_options: Mapping[str, Any] | None = None,
    **settings: Any,
) -> ray.data.Dataset:
    """Adds results to each row, from its `prompt` or `messages`. Like all of Ray Data, it is lazy.

    `sampling_params` may be a function of the row. `columns` makes the new columns from an output,
    `worker_options` go to `map_batches`, and `settings` to each `LLM`.
    """
    args = EngineArgs(model, **settings)  # A mistake fails here, and not on every worker.
    check_integer("workers", workers, 1)
    check_integer("batch_size", batch_size, 1)
    if args.seed:
        rule = "be unset, as workers would draw alike. Give each row a seed in its SamplingParams"
        raise invalid("seed", args.seed, rule)
    if isinstance(sampling_params, SamplingParams):
        _check_shown(sampling_params, columns)
    elif not (sampling_params is None or callable(sampling_params)):
        raise invalid(
            "sampling_params", sampling_params, "be SamplingParams, or a function of a row"
        )
    if not ray.is_initialized():
        ray.init()
    cards = args.tensor_parallel_size if ray.cluster_resources().get("GPU") else 0
    options: Row = {"compute": ray.data.ActorPoolStrategy(size=workers), "num_gpus": cards}
    return dataset.map_batches(
        _Worker,
        fn_constructor_args=(model, settings, sampling_params, columns),
        batch_size=batch_size,
        batch_format="pyarrow",
        **options | dict(worker_options or {}),
    )


class _Worker:
    def __init__(self, model: str, settings: Row, params: Params, columns: Columns | None) -> None:
        from jaxllm.llm import LLM  # The driver needs no JAX.

        self._llm, self._params, self._columns = LLM(model, **settings), params, columns
        # Otherwise every worker would give a repeated prompt the same samples.
        self._llm._core.intake.generation.seeds.seed(os.urandom(16))

    def __call__(self, table: pyarrow.Table) -> pyarrow.Table:
        names = [name for name in _PROMPT_COLUMNS if name in table.column_names]
        if len(names) != 1:
            raise invalid("columns", table.column_names, "have one of 'prompt' and 'messages'")
        params: Any = self._params
        if callable(params):
            params = [_check_shown(params(row), self._columns) for row in table.to_pylist()]
        prompts: Any = table[names[0]].to_pylist()
        run = self._llm.generate if names == ["prompt"] else self._llm.chat
        outputs = run(prompts, params, use_tqdm=False, on_error="skip")
        added = [None if o.error else (self._columns or _usual_columns)(o) for o in outputs]
        keys = (
            dict.fromkeys(key for row in added for key in row or ())
            if self._columns
            else _USUAL.names
        )
        results = {key: [row and row.get(key) for row in added] for key in keys}
        new = pyarrow.table(results, None if self._columns else _USUAL)
        errors = pyarrow.array([output.error for output in outputs], _TEXT)
        for name, column in (*zip(new.column_names, new.columns, strict=True), ("error", errors)):
            if name in table.column_names:
                raise invalid("columns", name, "not be in the dataset already. Rename that one")
            table = table.append_column(name, column)
        return table


def _usual_columns(output: RequestOutput) -> Row:
    return {name: getattr(output.outputs[0], name) for name in _USUAL.names}


def _check_shown(params: SamplingParams, columns: Columns | None) -> SamplingParams:
    """Refuses to compute what the usual columns would drop."""
    reports = (
        "logprobs",
        "prompt_logprobs",
        "logprob_token_ids",
        "hidden_states",
        "prompt_hidden_states",
    )
    if not columns and (params.n > 1 or any(getattr(params, n) is not None for n in reports)):
        raise invalid("columns", None, "say what to keep of several samples, logprobs or states")
    return params
