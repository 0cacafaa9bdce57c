"""Prepares the calls that score given text: `loglikelihood`, `perplexity` and `select`."""

import dataclasses
import logging
import re
from collections.abc import Iterable, Mapping, Sized
from typing import Any

from jaxllm._utils.checks import check_integer
from jaxllm._utils.columns import check_not_table, is_many, rows_of, scalar
from jaxllm.engine.core import EngineCore
from jaxllm.engine.llm_engine import LLMEngine
from jaxllm.engine.requests.likelihood import LikelihoodFactory, Windows, lead_of, read_pairs
from jaxllm.entrypoints.chat.messages import conversations_of
from jaxllm.entrypoints.chat_processor import ChatProcessor
from jaxllm.entrypoints.offline import listed
from jaxllm.errors import BAD_INPUT, at_index, invalid, shown
from jaxllm.selection_params import SelectionParams
from jaxllm.steering import SteeringVector, as_steering_vectors

logger = logging.getLogger(__name__)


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
    checked = {id(each): each for each in vectors}
    steering = {key: processor.sites.steering(each) for key, each in checked.items()}
    return prompts, [
        dataclasses.replace(its, steering=steering[id(each)], **more)
        for its, each in zip(params, vectors, strict=True)
    ]


def perplexities(
    core: EngineCore, texts: Any, window: int | None, stride: int | None, steering_vectors: Any
) -> tuple[list[Any], list[LikelihoodFactory]]:
    """Returns the prompts and params that score whole texts, each in windows if it is long."""
    lead, longest = lead_of(core.tokenizer), core.config.max_model_len
    check_integer("window", window := longest if window is None else window, 2, longest)
    stride = window // 2 if stride is None else stride
    check_integer("stride", stride, 1, window - len(lead))
    # A text follows the token that stands for an empty context. Of ids, the first is the context.
    pairs = [
        (text[:1], text[1:])
        if isinstance(text, list | tuple) or hasattr(text, "ndim")
        else ("", text)
        for text in listed(texts)
    ]
    return likelihoods(core, pairs, None, steering_vectors, windows=Windows(window, stride, lead))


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
    errors = {n: p for n, p in enumerate(listed(params)) if isinstance(p, Exception)}
    for index in errors:  # The error takes the prompt's place, and its output has no labels.
        params[index] = SelectionParams(["…"])
        params[index].labels = []
    if is_chat:
        processor = ChatProcessor.of(engine)
        prompts, tokenization, _ = processor.prepare_many(prompts, params, tokenization, **options)
    elif options:
        raise TypeError(f"{next(iter(options))!r} is no option for texts. Pass conversations.")
    elif prompts and 0 not in errors:
        _warn_if_glued(prompts[0], listed(params)[0].labels)
    prompts = [errors.get(n, prompt) for n, prompt in enumerate(prompts)]
    return prompts, params, tokenization


def _warn_if_glued(prompt: Any, labels: list[str]) -> None:
    """Warns if a label follows the prompt's last word or colon without a space."""
    glued = (label for label in labels if re.match(r"[A-Za-z0-9]", label))
    is_open = isinstance(prompt, str) and re.fullmatch(r"[A-Za-z0-9:?.,]", prompt[-1:])
    if is_open and (label := next(glued, None)):
        logger.warning(
            "Labels continue the prompt exactly, as in %s. If a space belongs between them, end "
            "the prompt with it.",
            shown(prompt[-20:] + label),
        )


def _are_conversations(prompts: Any) -> bool:
    """Says whether this is one conversation or many, and not texts, ids or prompt dicts."""
    for first in listed(prompts):
        if is_many(first := scalar(first)):
            first = next(iter(rows_of("prompts", first)), None)
        if isinstance(first, str | Mapping | int):
            return isinstance(first, Mapping) and "role" in first
    return False


def _params(labels: Any, steering_vectors: Any, count: int) -> Any:
    """Returns one params for all of so many prompts, or a list, with errors for bad labels."""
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
    found: list[Any] = []
    for index, (own, each) in enumerate(zip(rows, vectors, strict=True)):
        try:
            found.append(SelectionParams(own, each))
        except BAD_INPUT as error:
            found.append(at_index(error, "Prompt", index))
    return found
