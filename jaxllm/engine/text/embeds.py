"""Checks a prompt that is given as embeddings, in whole or in part."""

from typing import Any

import numpy as np

from jaxllm._utils.arrays import finite_floats
from jaxllm.errors import invalid, unsupported
from jaxllm.models.base import Model
from jaxllm.scheduler.interventions import PromptEmbeds


def check_takes_embeds(model: Model) -> None:
    if model.dimensions.per_layer_inputs:
        reason = "This model looks each token id up again in every layer, so it needs the ids."
        raise unsupported("enable_prompt_embeds", True, reason)


def checked_embeds(vectors: Any, ids: Any, is_token: Any, model: Model) -> tuple[Any, PromptEmbeds]:
    """Returns a prompt's token ids, with 0 where a vector stands, and a copy of its vectors."""
    vectors, width = finite_floats("prompt_embeds", vectors), model.stem.embedding.width
    if vectors.ndim == 3 and len(vectors) == 1:  # transformers gives a batch of one.
        vectors = vectors[0]
    if vectors.ndim != 2 or vectors.shape[1] != width:
        raise invalid("prompt_embeds", list(vectors.shape), f"have the shape [tokens, {width}]")
    if ids is None and is_token is None:
        return np.zeros(len(vectors), np.int32), PromptEmbeds(vectors, np.zeros(len(vectors), bool))
    mask = np.array(is_token)
    if ids is None or mask.dtype != bool or not mask.shape == np.shape(ids) == vectors.shape[:1]:
        rule = (
            f"hold a boolean for each of the {len(vectors)} embeddings, as prompt_token_ids an id"
        )
        raise invalid("prompt_is_token_ids", is_token, rule)
    return np.where(mask, ids, 0), PromptEmbeds(vectors, mask)
