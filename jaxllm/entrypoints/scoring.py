"""Scores pairs of texts: with a cross-encoder, or by the similarity of their embeddings."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from jaxllm._utils.columns import is_many
from jaxllm.engine.progress import BarOption
from jaxllm.engine.requests.pooling import PoolingParamsProcessor, unit_length
from jaxllm.engine.text.prompts import Prompt
from jaxllm.entrypoints.offline import Call, listed
from jaxllm.errors import BAD_INPUT, VLLMValidationError, at_index, invalid, unsupported
from jaxllm.lora.adapter import Adapter
from jaxllm.models.loader.config import ModelConfig
from jaxllm.outputs import PoolingOutput, ScoringOutput, ScoringRequestOutput
from jaxllm.pooling_params import PoolingParams
from jaxllm.tables import Outputs

_SIMILARITIES: dict[str, Callable[[Any, Any], Any]] = {  # By sentence-transformers' names.
    "cosine": lambda a, b: unit_length(a) @ unit_length(b),
    **dict.fromkeys(("dot", "dot_product"), np.dot),
    "euclidean": lambda a, b: -np.linalg.norm(a - b),
    "manhattan": lambda a, b: -np.abs(a - b).sum(),
}


def with_task(params: Any, task: str) -> Any:
    """Returns a copy of the caller's `PoolingParams`, or of each in a list, with `task` set."""
    if is_many(params):
        return [with_task(each, task) for each in params]
    if not isinstance(params, PoolingParams | None):
        raise TypeError(f"Expected jaxllm's PoolingParams, got {type(params)}.")
    if params and params.task not in (None, task):
        raise invalid("task", params.task, f"be unset or {task!r} in this call")
    return dataclasses.replace(params or PoolingParams(), task=task)


def fill_failed(rows: list[list[float]]) -> None:
    """Fills the empty rows of failed prompts with NaN, so that all the rows make a matrix."""
    width = max(map(len, rows), default=0)
    for row in rows:
        row += [] if row else [math.nan] * width


def score(
    call: Call, data_1: Any, data_2: Any, use_tqdm: BarOption, chat_template: str | None
) -> Outputs[ScoringRequestOutput]:
    """Scores each document against its query. `call` holds everything but the prompts."""
    queries, documents = listed(data_1), listed(data_2)
    if len(queries) not in (1, len(documents)):
        raise VLLMValidationError(
            f"score() got {len(queries)} queries for {len(documents)} documents. Give one, or one "
            "each.",
            parameter="data_1",
        )
    if not isinstance(call.params, PoolingParams | None):
        raise TypeError(f"score() takes one PoolingParams, got {type(call.params)}.")
    if CrossEncoder.serves(call.core.input_processor.pooling):
        return _score_by_cross_encoder(call, queries, documents, use_tqdm, chat_template)
    if chat_template is not None:
        way_out = (
            "This model embeds each text alone. A reranker that is a decoder needs "
            "classifier_from_token: see docs/pooling.md."
        )
        raise unsupported("chat_template", "…", way_out)
    return _score_by_embeddings(call, queries, documents, use_tqdm)


def _score_by_embeddings(
    call: Call, queries: list[Any], documents: list[Any], use_tqdm: BarOption
) -> Outputs[ScoringRequestOutput]:
    """Embeds the queries and then the documents, and returns the similarity of each pair."""
    measure = similarity(call.core.input_processor.pooling)
    call = dataclasses.replace(call, params=with_task(call.params, "embed"))
    bar = use_tqdm if queries[1:] else False
    embedded = one_each(dataclasses.replace(call, prompts=queries).outputs(bar), documents)
    call = dataclasses.replace(call, prompts=documents)
    return call.run(
        use_tqdm, lambda document: compared(measure, embedded[document.prompt_index], document)
    )


def _score_by_cross_encoder(
    call: Call, queries: list[Any], documents: list[Any], use_tqdm: BarOption, template: str | None
) -> Outputs[ScoringRequestOutput]:
    """Runs each query and its document through the model as one prompt, and returns the scores."""
    core, processor = call.core, call.core.input_processor
    encoder = CrossEncoder(processor.pooling, call.params)
    prompts = encoder.prompts(queries, documents, template)
    requests = call.lora_request if is_many(call.lora_request) else [call.lora_request]
    adapters = (each and core.lock.run(processor.library().get, each) for each in requests)
    encoder.check_labels(core.config, adapters)
    call = dataclasses.replace(call, prompts=prompts, params=encoder.params)
    return call.run(use_tqdm, encoder.score)


class CrossEncoder:
    """Makes the prompts and the params of a model that reads a pair at once, and its scores."""

    def __init__(self, processor: PoolingParamsProcessor, params: PoolingParams | None) -> None:
        self._processor, has_head = processor, bool(processor.classifier)
        self.params: PoolingParams = with_task(params, "classify" if has_head else "embed")
        self._activates = not has_head and self.params.use_activation is not False
        if not has_head:
            self.params.use_activation = False  # For an embedding it would mean unit length.

    @staticmethod
    def serves(processor: PoolingParamsProcessor) -> bool:
        """Returns whether a model is a cross-encoder. Any other embeds each text alone."""
        return bool(processor.classifier or processor.pipeline.scores_pairs)

    def check_labels(self, config: ModelConfig, adapters: Iterable[Adapter | None]) -> None:
        """Raises unless the model gives a pair one value, with each of these adapters."""
        if classifier := self._processor.classifier:
            labels = max(map(classifier.labels, adapters), default=1)
        else:
            dense = self._processor.pipeline.dense
            labels = len(dense[-1].weight) if dense else config.get_hidden_size()
        if labels != 1:
            raise invalid("num_labels", labels, "be 1 for a cross-encoder to score. Use classify()")

    def prompts(
        self, queries: list[Any], documents: list[Any], chat_template: str | None
    ) -> list[Prompt | Exception]:
        texts = self._processor.texts
        template = None if chat_template is None else texts.pair_template(chat_template)
        pairs = enumerate(zip(one_each(queries, documents), documents, strict=True))
        return [_pair(*pair, index, template) for index, pair in pairs]

    def score(self, output: Any) -> ScoringRequestOutput:
        if self._activates:
            activated = PoolingOutput(self._processor.pair_activation(output.outputs.data))
            output = output.like(output, outputs=activated)
        return ScoringRequestOutput.from_base(output)


def similarity(processor: PoolingParamsProcessor) -> Callable[[Any, Any], Any]:
    """Returns the function with which a model's embeddings are compared."""
    name = processor.pipeline.general.get("similarity_fn_name") or "cosine"
    if (measure := _SIMILARITIES.get(name)) is None:
        raise unsupported("similarity_fn_name", name, "Use embed(), and compare the vectors.")
    return measure


def one_each(queries: list[Any], documents: list[Any]) -> list[Any]:
    """Returns a query for each document, by repeating a single one."""
    return queries * len(documents) if len(queries) == 1 else queries


def _pair(query: Any, document: Any, index: int, template: str | None) -> Prompt | Exception:
    """Returns the prompt that joins two texts for a cross-encoder, or the error in them."""
    try:
        first, second = Prompt.parse(query), Prompt.parse(document)
        for side in first, second:
            side.refuse_embeds("A cross-encoder's score")
            side.refuse_pictures("A cross-encoder's score()")
        if first.ids is not None or second.ids is not None:
            raise TypeError("A cross-encoder scores texts. Give token ids to classify().")
    except BAD_INPUT as error:
        at_index(error, "Pair", index)
        return error
    return dataclasses.replace(first, second_text=second.text, pair_template=template)


def compared(measure: Callable[[Any, Any], Any], query: Any, document: Any) -> ScoringRequestOutput:
    """Returns the score of two embedding outputs, which is NaN if either has an error."""
    error, value = query.error or document.error, math.nan
    if not error:
        value = float(measure(query.outputs.data, document.outputs.data))
    ids = query.prompt_token_ids + document.prompt_token_ids
    return ScoringRequestOutput.like(
        document, outputs=ScoringOutput(value), prompt_token_ids=ids, error=error
    )
