"""Runs a Ray dataset of prompts through one engine on each worker. It needs the extra `ray`."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jaxllm._utils.checks import check_integer
from jaxllm._utils.columns import plain
from jaxllm.engine.arg_utils import EngineArgs
from jaxllm.errors import VLLMValidationError, invalid
from jaxllm.lora.request import LoRARequest
from jaxllm.outputs import RequestOutput
from jaxllm.sampling_params import SamplingParams

try:
    import pyarrow
    import ray.data
    from ray.data.expressions import monotonically_increasing_id
except ImportError as error:
    raise ImportError('jaxllm.ray_data needs Ray. Run pip install "ray[data]".') from error

__all__ = ["generate"]

logger = logging.getLogger(__name__)

Row = dict[str, Any]
Params = SamplingParams | Callable[[Row], SamplingParams] | None
Columns = Callable[[RequestOutput], Row]

_PROMPT_COLUMNS = "prompt", "messages"
_PICTURE_COLUMNS = "multi_modal_data", "mm_processor_kwargs"
_ROW = "__jaxllm_row"  # A column that numbers the rows, for their seeds.
_TEXT = pyarrow.string()
_USUAL = pyarrow.schema(
    {"text": _TEXT, "token_ids": pyarrow.list_(pyarrow.int32()), "finish_reason": _TEXT}
)


def generate(
    dataset: ray.data.Dataset,
    model: str,
    sampling_params: Params = None,
    *,
    lora_request: LoRARequest | None = None,
    workers: int = 1,
    batch_size: int = 1024,
    columns: Columns | None = None,
    worker_options: Mapping[str, Any] | None = None,
    **settings: Any,
) -> ray.data.Dataset:
    """Returns a lazy dataset that adds to each row the output for its `prompt` or `messages`.

    `sampling_params` may be a function of the row. `columns` makes the new columns from an output.
    `worker_options` go to `map_batches`, and `settings` go to each worker's `LLM`.
    """
    args = EngineArgs(model, **settings)  # A mistake fails here, and not on every worker.
    check_integer("workers", workers, 1)
    check_integer("batch_size", batch_size, 1)
    if isinstance(sampling_params, SamplingParams):
        _check_shown(sampling_params, columns)
    elif not (sampling_params is None or callable(sampling_params)):
        raise invalid(
            "sampling_params", sampling_params, "be SamplingParams, or a function of a row"
        )
    if not ray.is_initialized():
        ray.init()
    cards = args.tensor_parallel_size * args.data_parallel_size
    cards = cards if ray.cluster_resources().get("GPU") else 0
    options: Row = {"compute": ray.data.ActorPoolStrategy(size=workers), "num_gpus": cards}
    # This is Ray's default. Naming it keeps Ray from numbering the rows inside the workers' tasks,
    # where the numbers would depend on `batch_size`.
    options |= {"max_restarts": -1, **(worker_options or {})}
    if not cards and "num_gpus" not in (worker_options or {}):
        logger.warning("Ray has no card now, so workers use CPUs. worker_options can set num_gpus.")
    return dataset.with_column(_ROW, monotonically_increasing_id()).map_batches(
        _Worker,
        fn_constructor_args=(model, settings, sampling_params, lora_request, columns),
        batch_size=batch_size,
        batch_format="pyarrow",
        **options,
    )


class _Worker:
    """Runs one engine as a Ray actor, and appends its outputs to each batch of rows."""

    def __init__(
        self,
        model: str,
        settings: Row,
        params: Params,
        lora_request: LoRARequest | None,
        columns: Columns | None,
    ) -> None:
        from jaxllm.llm import LLM  # The driver needs no JAX.

        self._llm, self._params, self._columns = LLM(model, **settings), params, columns
        self._lora_request = lora_request
        self._seed = int(settings.get("seed") or 0)

    def __call__(self, table: pyarrow.Table) -> pyarrow.Table:
        seeds = [(self._seed << 64) + number for number in table[_ROW].to_pylist()]
        table = table.drop_columns(_ROW)
        names = [name for name in _PROMPT_COLUMNS if name in table.column_names]
        if len(names) != 1:
            raise invalid("columns", table.column_names, "have one of 'prompt' and 'messages'")
        _check_unused(table, ["error", *(() if self._columns else _USUAL.names)])
        outputs, params = self._outputs(table, names[0], seeds)
        constrained = any(p and (p.structured_outputs or p.guided_decoding) for p in params)
        errors = [each if isinstance(each, str) else each.error for each in outputs]
        columns = self._columns or _usual_columns
        rows = [{} if error else columns(o) for o, error in zip(outputs, errors, strict=True)]
        keys = dict.fromkeys(itertools.chain(*rows)) if self._columns else _USUAL.names
        _check_unused(table, keys)
        for key in keys:
            kind = None if self._columns else _USUAL.field(key).type
            table = table.append_column(key, pyarrow.array([row.get(key) for row in rows], kind))
        if constrained and not self._columns:
            _check_unused(table, ["force_closed"])
            pairs = zip(outputs, errors, strict=True)
            forced = [None if error else output.outputs[0].force_closed for output, error in pairs]
            table = table.append_column("force_closed", pyarrow.array(forced, pyarrow.bool_()))
        return table.append_column("error", pyarrow.array(errors, _TEXT))

    def _outputs(
        self, table: pyarrow.Table, column: str, seeds: list[int]
    ) -> tuple[list[Any], list[Any]]:
        """Returns the output of each row, and the sampling params that were used.

        A row whose params are invalid gets the error's message in place of an output.
        """
        prompts = _prompts(table, column)
        run: Any = self._llm.generate if column == "prompt" else self._llm.chat
        run = functools.partial(
            run, use_tqdm=False, lora_request=self._lora_request, on_error="skip"
        )
        params, results = {}, dict[int, Any]()
        usual = self._params or self._llm.get_default_sampling_params()
        rows = table.to_pylist() if callable(usual) else [{}] * len(prompts)
        for number, (row, seed) in enumerate(zip(rows, seeds, strict=True)):
            try:
                own = usual(row) if callable(usual) else usual
                params[number] = dataclasses.replace(own, seed=seed) if own.seed is None else own
            except VLLMValidationError as error:
                results[number] = str(error)
        shown = [_check_shown(each, self._columns) for each in params.values()]
        results.update(zip(params, run([prompts[n] for n in params], shown), strict=True))
        return [results[number] for number in range(len(prompts))], shown


def _prompts(table: pyarrow.Table, column: str) -> list[Any]:
    """Returns each row's conversation, or its prompt with the pictures of the columns beside it."""
    beside = [name for name in _PICTURE_COLUMNS if name in table.column_names]
    if column == "messages":
        if beside:
            raise invalid("columns", beside, "be beside 'prompt'. A message has pictures as parts")
        return list(table[column])  # `chat` must see a table's rows, whose nulls may be padding.
    prompts = plain(table[column], drop_nulls=True)
    rows = plain(table.select(beside).to_pylist(), drop_nulls=True) if beside else ()
    for number, row in enumerate(rows):
        own = prompts[number]
        key = "prompt_token_ids" if isinstance(own, list) else "prompt"
        prompts[number] = row | (own if isinstance(own, dict) else {key: own})
    return list(prompts)


def _check_unused(table: pyarrow.Table, names: Iterable[str]) -> None:
    if taken := sorted({*names} & {*table.column_names}):
        raise invalid("columns", taken, "not be in the dataset already. Rename those")


def _usual_columns(output: RequestOutput) -> Row:
    return {name: getattr(output.outputs[0], name) for name in _USUAL.names}


def _check_shown(params: SamplingParams, columns: Columns | None) -> SamplingParams:
    """Returns the params, or raises if they ask for results that the default columns drop."""
    reports = (
        "logprobs",
        "prompt_logprobs",
        "logprob_token_ids",
        "hidden_states",
        "prompt_hidden_states",
        "prompt_attentions",
    )
    reads = params.entropy or any(getattr(params, name) is not None for name in reports)
    if not columns and (params.n > 1 or reads):
        raise invalid("columns", None, "say what to keep of several samples, logprobs or states")
    return params
