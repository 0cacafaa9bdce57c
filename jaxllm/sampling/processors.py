"""Runs users' logits processors, which are JAX functions."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp

from jaxllm.errors import VLLMValidationError

__all__ = ["History"]

_LARGEST = 1e30  # Replaces infinity, which would leave the sampler nothing to compare.

Processor = Callable[["History", jax.Array], jax.Array]  # It must also be a pytree.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class History:
    """Holds a sequence's tokens so far, as a logits processor sees them."""

    tokens: jax.Array  # [max_model_len]: the prompt, the output, then -1.
    length: jax.Array  # []: the number of prompt and output tokens.
    prompt_length: jax.Array  # []


def checked(function: Any, vocab: int, max_model_len: int) -> Processor:
    """Validates a user's logits processor by tracing it, and returns it as a pytree.

    Arrays in the pytree reach the compiled program as arguments, and not as constants.
    """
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
        # JAX keeps the structures of arguments for good, and this one holds the function.
        leaves, structure = jax.tree.flatten(processor)
        batched = jax.vmap(
            lambda own, *rest: jax.tree.unflatten(structure, own)(*rest), in_axes=(None, 0, 0)
        )
        result = jax.eval_shape(batched, leaves, history, logits)
        if getattr(result, "shape", None) != logits.shape:
            raise TypeError(f"For two rows, it returns {result}.")
    except Exception as error:  # The user's function may raise anything.
        raise VLLMValidationError(
            f"logits_processors must hold JAX functions from (history, logits) to logits [{vocab}]"
            f"; vLLM's, which use torch, do not run. {function!r} fails: {error}",
            parameter="logits_processors",
            value=function,
        ) from error
    return processor  # type: ignore[no-any-return]


def identity(processor: Processor) -> int:
    """Returns a key that is equal for all processors that `checked` made from one function."""
    bare = isinstance(processor, jax.tree_util.Partial) and not (
        processor.args or processor.keywords
    )
    return id(processor.func if bare else processor)  # type: ignore[attr-defined]


def process(
    logits: jax.Array,
    processor: Processor,
    tokens: jax.Array,
    members: jax.Array,
    drafted: jax.Array | None = None,
) -> jax.Array:
    """Applies a processor to some rows of logits [rows, vocabulary]. Masked tokens stay masked.

    tokens [max_seqs, max_model_len] holds token ids plus one. members [4, n] holds, for each
    sequence, its row of the logits, its row of the tokens, its length and its prompt's length. Rows
    out of range are dropped. The tokens in drafted [rows, any] that are not -1 extend a history.
    """
    places, rows, lengths, prompt_lengths = members
    before = logits.at[places].get(mode="clip")
    known = tokens.at[rows].get(mode="clip") - 1
    if drafted is not None:
        more = drafted.at[places].get(mode="clip")
        columns = lengths[:, None] + jnp.arange(more.shape[1])
        known = known.at[jnp.arange(len(known))[:, None], columns].set(more, mode="drop")
        lengths += (more >= 0).sum(axis=1)
    history = History(known, lengths, prompt_lengths)
    after = jax.vmap(lambda *args: processor(*args))(history, before).astype(jnp.float32)
    after = jnp.minimum(after, _LARGEST)
    return logits.at[places].set(jnp.where(before > -jnp.inf, after, before), mode="drop")
