"""Prepares the calls that score given text: `loglikelihood`, `perplexity` and `select`."""

import dataclasses
import re
from collections.abc import Iterable, Mapping, Sized
from typing import Any

from jaxllm._utils.checks import check_integer
from jaxllm._utils.columns import check_not_table, is_many, rows_of, scalar
from jaxllm.engine.core import EngineCore
from jaxllm.engine.llm_engine import LLMEngine
from jaxllm.engine.requests.likelihood import LikelihoodFactory, Windows, lead_of, read_pairs
from jaxllm.engine.requests.steering import CheckedSteering
from jaxllm.entrypoints.chat.messages import conversations_of
from jaxllm.entrypoints.chat_processor import ChatProcessor
from jaxllm.entrypoints.offline import listed
from jaxllm.errors import BAD_INPUT, at_index, invalid
from jaxllm.selection_params import SelectionParams, warn_if_glued
from jaxllm.steering import SteeringVector, as_steering_vectors


def steering_of_each(given: Any, count: int) -> list[list[SteeringVector]]:
    """Returns a list for each of so many prompts, given one list for all or one for each."""
    rows = rows_of("steering_vectors", given) if is_many(given) else given
    if not (isinstance(rows, list) and any(row is None or is_many(row) for row in rows)):
        return [as_steering_vectors(rows)] * count
    if len(rows) != count:
        rule = f"be one list, or a list for each of the {count} prompts"
        raise invalid("steering_vectors", len(rows), rule)
    return [as_steering_vectors(row) for row in rows]


def likelihoods(
    core: EngineCore, pairs: Iterable[Any], tokenization: Any, steering_vectors: Any, **more: Any
) -> tuple[list[Any], list[LikelihoodFactory]]:
    """Returns the prompts and params of pairs. `more` holds further fields of those params."""
    processor, vocab = core.input_processor, core.config.get_vocab_size()
    processor.require_head()
    prompts, params = read_pairs(pairs, core.tokenizer, vocab, tokenization, processor.pictures)
    if steering_vectors is None and not more:
        return prompts, params
    vectors = steering_of_each(steering_vectors, len(prompts))
    checked: dict[int, CheckedSteering] = {}
    for index, each in enumerate(vectors):
        try:
            if id(each) not in checked:
                checked[id(each)] = processor.sites.steering(each)
            params[index] = dataclasses.replace(params[index], steering=checked[id(each)], **more)
        except BAD_INPUT as error:
            if each is vectors[index - 1]:  # All the pairs have these.
                raise
            prompts[index] = at_index(error, "Pair", index)
    return prompts, params


def perplexities(
    core: EngineCore, texts: Any, window: int | None, stride: int | None, steering_vectors: Any
) -> tuple[list[Any], list[LikelihoodFactory]]:
    """Returns the prompts and params that score whole texts, each in windows if it is long."""
    lead, longest = lead_of(core.tokenizer), core.config.max_model_len
    check_integer("window", window := longest if window is None else window, 2, longest)
    stride = window // 2 if stride is None else stride
    check_integer("stride", stride, 1, window - len(lead))
    pairs = [_as_pair(text, core.tokenizer) for text in listed(texts)]
    windows = Windows(window, stride, lead)
    prompts, params = likelihoods(core, pairs, None, steering_vectors, windows=windows)
    for error in (each for each in prompts if isinstance(each, Exception)):
        problem = vars(error)["problem"]
        error.args = (
            re.sub("The (continuation|context) needs .*", "It has nothing to score.", problem),
        )
        at_index(error, "Text", vars(error)["index"])
    return prompts, params


def _as_pair(text: Any, tokenizer: Any) -> tuple[Any, Any]:
    """A text follows the token that stands for an empty context. Ids follow their first."""
    if isinstance(text, Mapping) and text.keys() == {"prompt_token_ids"}:
        text = text["prompt_token_ids"]
    if (
        isinstance(text, str)
        and tokenizer
        and tokenizer.bos_token_id is tokenizer.eos_token_id is None
    ):
        text = tokenizer.encode(text, verbose=False)
    return (ids[:1], ids[1:]) if is_many(text) and (ids := rows_of("texts", text)) else ("", text)


def selections(
    engine: LLMEngine,
    given: Any,
    labels: Any,
    steering_vectors: Any,
    tokenization: Any,
    options: dict[str, Any],
) -> tuple[Any, Any, Any]:
    """Returns the prompts, params and tokenisation of texts or conversations with labels.

    `options` are for the chat template.
    """
    engine.input_processor.require_head()
    given = given if isinstance(given, Sized) else listed(given)
    is_chat = _are_conversations(given)
    prompts = conversations_of(given) if is_chat else listed(given)
    params = _params(labels, steering_vectors, len(prompts))
    if is_chat:
        processor = ChatProcessor.of(engine)
        prompts, tokenization, _ = processor.prepare_many(prompts, params, tokenization, **options)
    elif options:
        raise TypeError(f"{next(iter(options))!r} is no option for texts. Pass conversations.")
    elif prompts:
        warn_if_glued(prompts[0], listed(params)[0].labels)
    return prompts, params, tokenization


def _are_conversations(prompts: Any) -> bool:
    """Says whether this is one conversation or many, and not texts, ids or prompt dicts."""
    for first in listed(prompts):
        if is_many(first := scalar(first)):
            first = next(iter(rows_of("prompts", first)), None)
        if isinstance(first, str | Mapping | int):
            return isinstance(first, Mapping) and "role" in first
    return False


def _params(labels: Any, steering_vectors: Any, count: int) -> Any:
    """Returns one params for all of so many prompts, or a list with one for each."""
    check_not_table("labels", labels)
    rows = rows_of("labels", labels) if is_many(labels) else labels
    vectors = steering_of_each(steering_vectors, count)
    if not (isinstance(rows, list) and any(map(is_many, rows))):
        if len({*map(id, vectors)}) > 1:
            return [SelectionParams(rows, each) for each in vectors]
        return SelectionParams(rows, vectors[0] if vectors else None)
    if len(rows) != count:
        raise invalid(
            "labels", len(rows), f"be one list, or a list for each of the {count} prompts"
        )
    found = [SelectionParams(["…"], each) for each in vectors]
    for params, own in zip(found, rows, strict=True):
        params.labels = own  # The engine checks assigned fields, and names or skips their prompt.
    return found
