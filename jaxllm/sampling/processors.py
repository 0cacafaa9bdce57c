"""Users' own edits of the logits, as JAX functions."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp

from jaxllm.errors import VLLMValidationError

__all__ = ["History"]

_LARGEST = 1e30  # Stands for infinity, which would leave the sampler nothing to compare.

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
        shapes = (2, max_model_len), (2,), (2,)
        history = History(*(jax.ShapeDtypeStruct(shape, "int32") for shape in shapes))  # type: ignore[arg-type]
        logits = jax.ShapeDtypeStruct((2, vocab), jnp.float32)
        batched = jax.vmap(lambda f, *rest: f(*rest), in_axes=(None, 0, 0))
        result = jax.eval_shape(batched, processor, history, logits)
        if getattr(result, "shape", None) != logits.shape:
            raise TypeError(f"For two rows, it returns {result}.")
    except Exception as error:  # Whatever the function raises.
        raise VLLMValidationError(
            f"logits_processors must hold JAX functions from (history, logits) to logits [{vocab}]"
            f"; vLLM's, which use torch, do not run. {function!r} fails: {error}",
            parameter="logits_processors",
            value=function,
        ) from error
    return processor  # type: ignore[no-any-return]


def identity(processor: Processor) -> int:
    """The same for processors that `checked` made of one function."""
    bare = isinstance(processor, jax.tree_util.Partial) and not (
        processor.args or processor.keywords
    )
    return id(processor.func if bare else processor)  # type: ignore[attr-defined]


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
    after = jnp.minimum(after, _LARGEST)
    return logits.at[places].set(jnp.where(before > -jnp.inf, after, before), mode="drop")
