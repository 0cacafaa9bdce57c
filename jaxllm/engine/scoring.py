"""Scores pairs of texts: with a cross-encoder, or by the cosine of their embeddings."""

import dataclasses
import math
from typing import Any

from jaxllm.engine.calls import Call, listed
from jaxllm.engine.pooling import unit_length
from jaxllm.engine.progress import BarOption
from jaxllm.engine.prompts import Prompt
from jaxllm.errors import BAD_INPUT, VLLMValidationError, invalid
from jaxllm.outputs import ScoringOutput, ScoringRequestOutput
from jaxllm.pooling_params import PoolingParams


def with_task(params: Any, task: str) -> Any:
    """Copies of the caller's `PoolingParams`: one, or a list."""
    if isinstance(params, list | tuple):
        return [with_task(each, task) for each in params]
    if not isinstance(params, PoolingParams | None):
        raise TypeError(f"Expected jaxllm's PoolingParams, got {type(params)}.")
    if params and params.task not in (None, task):
        raise invalid("task", params.task, f"be unset or {task!r} in this call")
    return dataclasses.replace(params or PoolingParams(), task=task)


def score(call: Call, data_1: Any, data_2: Any, use_tqdm: BarOption) -> list[ScoringRequestOutput]:
    """`call` has everything but the prompts."""
    queries, documents, config = listed(data_1), listed(data_2), call.core.config
    if len(queries) not in (1, len(documents)):
        raise VLLMValidationError(
            f"score() got {len(queries)} queries for {len(documents)} documents. Give one, or one "
            "each.",
            parameter="data_1",
        )
    if not isinstance(call.params, PoolingParams | None):
        raise TypeError(f"score() takes one PoolingParams, got {type(call.params)}.")
    copies = len(documents) if len(queries) == 1 else 1
    if "embed" in config.supported_tasks:
        call = dataclasses.replace(call, params=with_task(call.params, "embed"))
        bar = use_tqdm if queries[1:] else False
        firsts = dataclasses.replace(call, prompts=queries).outputs(bar) * copies
        call = dataclasses.replace(call, prompts=documents)
        return call.run(use_tqdm, lambda second: _cosine(firsts[second.prompt_index], second))
    if (labels := config.hf_config.num_labels) != 1:
        raise invalid("num_labels", labels, "be 1 for a cross-encoder to score. Use classify()")
    prompts = list(map(_pair, queries * copies, documents, range(len(documents))))
    call = dataclasses.replace(call, prompts=prompts, params=with_task(call.params, "classify"))
    return call.run(use_tqdm, ScoringRequestOutput.from_base)


def _pair(query: Any, document: Any, index: int) -> Prompt | Exception:
    try:
        first, second = Prompt.parse(query), Prompt.parse(document)
        if first.ids is not None or second.ids is not None:
            raise TypeError("A cross-encoder scores texts. Give token ids to classify().")
    except BAD_INPUT as error:
        error.args = (f"Pair at index {index}: {error}",)
        return error
    return dataclasses.replace(first, second_text=second.text)


def _cosine(query: Any, document: Any) -> ScoringRequestOutput:
    error, value = query.error or document.error, math.nan
    if not error:
        value = float(unit_length(query.outputs.data) @ unit_length(document.outputs.data))
    ids = query.prompt_token_ids + document.prompt_token_ids
    return ScoringRequestOutput.like(
        document, outputs=ScoringOutput(value), prompt_token_ids=ids, error=error
    )
