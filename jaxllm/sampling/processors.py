"""Users' own edits of the logits, as JAX functions."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp

from jaxllm.errors import VLLMValidationError

__all__ = ["History"]

Processor = Callable[["History", jax.Array], jax.Array]  # And a pytree.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class History:
    """A sample's tokens so far."""

    tokens: jax.Array  # [max_model_len]: the prompt, the output, then -1.
    length: jax.Array  # []: of the prompt and the output.
    prompt_length: jax.Array  # []


def checked(function: Any, vocab: int, max_model_len: int) -> Processor:
    """Traces a user's function, and returns it as a pytree, whose arrays reach it as data."""
    try:
        if isinstance(function, type) or not callable(function):
            raise TypeError("It is not a function.")
        processor = function
        if jax.tree_util.all_leaves([function]):
            hashable = function if isinstance(function, Hashable) else function.__call__
            processor = jax.tree_util.Partial(hashable)
        logits = jax.ShapeDtypeStruct((vocab,), jnp.float32)
        history = History(*(jax.ShapeDtypeStruct(s, "int32") for s in ((max_model_len,), (), ())))  # type: ignore[arg-type]
        result = jax.eval_shape(lambda f, *rest: f(*rest), processor, history, logits)
        if getattr(result, "shape", None) != logits.shape:
            raise TypeError(f"It returns {result}.")
    except Exception as error:  # Whatever the function raises.
        raise VLLMValidationError(
            f"logits_processors must hold JAX functions from (history, logits) to logits [{vocab}]"
            f"; vLLM's, which use torch, do not run. {function!r} fails: {error}",
            parameter="logits_processors",
            value=function,
        ) from error
    return processor  # type: ignore[no-any-return]


def process(
    logits: jax.Array, processor: Processor, tokens: jax.Array, members: jax.Array
) -> jax.Array:
    """Edits some of logits [rows, vocabulary]. A token that was ruled out stays so.

    members [4, n] holds their rows of the logits and of tokens [max_seqs, max_model_len], which
    is stored plus one, and their lengths and prompt lengths. Rows out of range are dropped.
    """
    places, rows, lengths, prompt_lengths = members
    before = logits.at[places].get(mode="clip")
    history = History(tokens.at[rows].get(mode="clip") - 1, lengths, prompt_lengths)
    after = jax.vmap(lambda *args: processor(*args))(history, before).astype(jnp.float32)
    return logits.at[places].set(jnp.where(before > -jnp.inf, after, before), mode="drop")
