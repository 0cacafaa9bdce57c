"""Defines the padded arrays that `LLM.training_batch` gives and `llm.model` takes."""

from typing import Any, NamedTuple

__all__ = ["TrainingBatch"]


class TrainingBatch(NamedTuple):
    """Holds a row for each sample: its prompt, its tokens and then padding. It is a pytree.

    The fields of length - 1 line up with the result of `model.token_logprobs(batch)`.
    """

    tokens: Any  # int32 [rows, length]
    attention_mask: Any  # bool [rows, length]: False for padding.
    completion_mask: Any  # bool [rows, length - 1]: True for the tokens that were sampled.
    logprobs: Any  # float32 [rows, length - 1]: the sampler's, and 0 for other tokens.
    prompt_lengths: Any  # int32 [rows]
    # The distinct sets of tokens that constraints allowed, if any did: uint8 [sets, bytes], in
    # which token t is bit t % 8 of byte t // 8. The first set has all tokens.
    masks: Any = None
    mask_ids: Any = None  # int32 [rows, length - 1]: each position's set.
