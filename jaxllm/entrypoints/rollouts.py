"""Turns rollouts into the padded arrays of a training step."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jaxllm._utils.checks import check_integer
from jaxllm.errors import VLLMValidationError, invalid
from jaxllm.outputs import CompletionOutput, RequestOutput
from jaxllm.structured.masks import mask_bytes, mask_of
from jaxllm.training_batch import TrainingBatch

_SHORTEST, _FEWEST_MASKS = 32, 256


def training_batch(
    outputs: Iterable[RequestOutput], length: int | None, *, vocab: int, longest: int, mode: str
) -> TrainingBatch:
    """Pads finished outputs. `longest` is the engine's context, and `mode` its `logprobs_mode`."""
    if not mode.endswith("logprobs"):
        raise invalid("logprobs_mode", mode, "give logprobs, for a training batch")
    rows = [*_rows([outputs] if isinstance(outputs, RequestOutput) else outputs)]
    if not rows:
        raise invalid("outputs", [], "hold at least one output")
    needed = max(len(prompt) + len(sample.token_ids) for prompt, sample in rows)
    if length is None:
        length = min(_rounded_up(needed, _SHORTEST, 2), max(longest, needed))
    check_integer("length", length, max(needed, 2))
    tokens, real = np.zeros((len(rows), length), np.int32), np.zeros((len(rows), length), bool)
    sampled, logprobs = np.zeros(real[:, 1:].shape, bool), np.zeros(real[:, 1:].shape, np.float32)
    mask_ids = np.zeros(sampled.shape, np.int32)
    known: dict[bytes | None, int] = {None: 0}
    for row, (prompt, sample) in enumerate(rows):
        ids = prompt + sample.token_ids
        tokens[row, : len(ids)], real[row, : len(ids)] = ids, True
        if not sample.token_ids:
            continue
        own = slice(len(prompt) - 1, len(ids) - 1)
        scores = zip(sample.logprobs or (), sample.token_ids, strict=True)
        sampled[row, own], logprobs[row, own] = True, [each[t].logprob for each, t in scores]
        masks = sample._masks
        if sample.sampling_mask and mode.startswith("processed"):
            masks = [mask_of(each, vocab).tobytes() for each in sample.sampling_mask.token_ids]
        if masks:
            mask_ids[row, own] = [known.setdefault(mask, len(known)) for mask in masks]
    lengths = np.array([len(prompt) for prompt, _ in rows], np.int32)
    if len(known) == 1:
        return TrainingBatch(tokens, real, sampled, logprobs, lengths)
    table = np.full((_rounded_up(len(known), _FEWEST_MASKS, 4), mask_bytes(vocab)), 255, np.uint8)
    table[1 : len(known)] = [np.frombuffer(mask, np.uint8) for mask in known if mask]
    return TrainingBatch(tokens, real, sampled, logprobs, lengths, table, mask_ids)


def _rows(outputs: Iterable[Any]) -> Iterator[tuple[list[int], CompletionOutput]]:
    """Yields each sample with its prompt."""
    for index, output in enumerate(outputs):
        problem = None
        if not isinstance(output, RequestOutput):
            problem = f"is a {type(output).__name__}. Pass the outputs of generate() or chat()"
        elif output._is_delta:
            problem = "holds only a part of its sample. Use output_kind=FINAL_ONLY"
        elif not output.finished:
            problem = "has not finished. Pass only final outputs"
        elif not output._is_text:
            problem = "has pictures or embeddings in its prompt, and llm.model takes only tokens"
        elif any(each.token_ids and each.logprobs is None for each in output.outputs):
            problem = "has no logprobs. Generate it with SamplingParams(logprobs=0)"
        if problem:
            raise VLLMValidationError(f"Output at index {index} {problem}.", parameter="outputs")
        yield from ((output.prompt_token_ids, sample) for sample in output.outputs)


def _rounded_up(count: int, size: int, factor: int) -> int:
    while size < count:
        size *= factor
    return size
