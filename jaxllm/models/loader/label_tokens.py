"""Turns a language model that answers with a token, such as "yes" or "no", into a classifier.

The classifier's weights are those tokens' rows of the language head. The fields of the
configuration that ask for this are vLLM's.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxllm._utils.arrays import on_host
from jaxllm._utils.checks import is_integer
from jaxllm.errors import invalid, unsupported
from jaxllm.models.base import Model
from jaxllm.models.loader.checkpoints import Checkpoint
from jaxllm.models.names import usual_name

_TOKENS, _QWEN = "classifier_from_token", "is_original_qwen3_reranker"
_IDS = "classifier_token_ids"  # `make_classifier` leaves the tokens' ids in this field.
_HEAD, _SCORE = "lm_head.weight", "score.weight"
_DIFFERENCE, _EACH = "from_2_way_softmax", "no_post_processing"


def are_named(config: Any) -> bool:
    return getattr(config, _TOKENS, None) is not None or bool(getattr(config, _QWEN, False))


def name_by_default(config: Any, ids: Sequence[int]) -> None:
    """Takes the tokens that sentence-transformers saved, unless the configuration has its own."""
    if ids and not are_named(config):
        vars(config).update({_TOKENS: list(ids), "method": _DIFFERENCE if ids[1:] else _EACH})


def check(config: Any, model: Model, suffix: str, convert: str) -> None:
    """Refuses fields that make no classifier, and sets `method` and `num_labels`."""
    tokens = getattr(config, _TOKENS, None)
    is_list = isinstance(tokens, list | tuple)
    if not (is_list and tokens and all(isinstance(t, str) or is_integer(t) for t in tokens)):
        raise invalid(_TOKENS, tokens, "be a list of tokens, such as ['no', 'yes']")
    if not model.generates or "Token" in suffix or convert == "embed":
        raise unsupported(_TOKENS, tokens, "It makes a decoder classify whole sequences.")
    usual = _DIFFERENCE if getattr(config, _QWEN, False) else None
    config.method = method = getattr(config, "method", None) or usual
    if method not in (_DIFFERENCE, _EACH):
        rule = f"be {_DIFFERENCE!r} for the odds of two tokens, or {_EACH!r} for each one's logit"
        raise invalid("method", method, f"{rule}. Set it in hf_overrides")
    if method == _DIFFERENCE and len(tokens) != 2:
        raise invalid(_TOKENS, tokens, f"be the tokens for no and yes, with {_DIFFERENCE!r}")
    config.num_labels = 1 if method == _DIFFERENCE else len(tokens)
    if model.dimensions.logit_cap:
        raise unsupported(_TOKENS, tokens, "This model caps its logits. Use llm.select() instead.")


def make_classifier(
    config: Any, model: Model, checkpoint: Checkpoint, tokenizer: Callable[[], Any]
) -> None:
    """Has the checkpoint offer the classifier's weights, unless it was saved with its own.

    The tokenizer is loaded only if needed.
    """
    tokens, dims = getattr(config, _TOKENS), model.dimensions
    vocabulary = tokenizer().get_vocab() if any(isinstance(t, str) for t in tokens) else {}
    ids = [vocabulary.get(token, -1) if isinstance(token, str) else token for token in tokens]
    for token, found in zip(tokens, ids, strict=True):
        if not 0 <= found < dims.vocab:
            raise invalid(_TOKENS, token, "hold single tokens, spelled as in the vocabulary")
    setattr(config, _IDS, ids)
    if _SCORE not in checkpoint:
        head = next(filter(checkpoint.has, _heads(config, model)), _HEAD)
        checkpoint.check(head, (dims.vocab, dims.final_width))
        read, columns = checkpoint.reader(head), slice(0, dims.final_width)
        checkpoint.offer(_SCORE, _weights(config, model, lambda rows: read((rows, columns))))


def with_classifier(config: Any, model: Model, tensors: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """Adds to an update of a language model's tensors the classifier that follows from them."""
    if not hasattr(config, _IDS) or _SCORE in tensors:
        return tensors
    given, dims = {usual_name(str(name)): each for name, each in tensors.items()}, model.dimensions
    names = (
        name
        for head in _heads(config, model)
        for name in (head, head.removeprefix(model.base_prefix))
    )
    if (name := next(filter(given.__contains__, names), None)) is None:
        return tensors
    if (shape := np.shape(head := given[name])) != (dims.vocab, dims.final_width):
        raise invalid(name, list(shape), f"have the shape {[dims.vocab, dims.final_width]}")
    return {**tensors, _SCORE: _weights(config, model, lambda rows: on_host(head[rows]))}


def _heads(config: Any, model: Model) -> list[str]:
    """Lists the tensors that may serve as the language head, the first being preferred."""
    return [_HEAD, *[model.stem.embedding.weight.parts[0][0]] * bool(config.tie_word_embeddings)]


def _weights(config: Any, model: Model, read: Callable[[slice], Any]) -> NDArray[np.float32]:
    """Returns the classifier [labels, hidden], given a function that reads rows of the head."""
    rows = np.concatenate([read(slice(n, n + 1)) for n in getattr(config, _IDS)]).astype(np.float32)
    rows = rows[1:] - rows[:1] if config.method == _DIFFERENCE else rows
    return np.asarray(rows * np.float32(model.dimensions.logit_scale))


def separates_pairs(config: Any) -> bool:
    """Returns whether a pair without a template is tokenised as two texts, and not joined first."""
    older = getattr(config, "use_pad_token", not are_named(config))
    return bool(getattr(config, "use_sep_token", older))


def forget(config: Any) -> None:
    """Makes a configuration that of a plain classifier, to be saved beside its weights."""
    if are_named(config):
        config.use_sep_token = separates_pairs(config)
        for name in _TOKENS, _QWEN, _IDS, "method":
            vars(config).pop(name, None)
