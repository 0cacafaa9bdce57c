"""Tokenises a text that continues a context, without tokenising all of the context again."""

import functools
from typing import Any

from jaxllm.engine.text.tokenizer import needs_tokenizer
from jaxllm.scheduler.sequence import Ints, common_length

_TAIL = 16  # A continuation is tokenised after so many of the context's last tokens.
_REMEMBERED = 2**14


class Continuations:
    """Spells labels as the tokenizer does when they follow a context."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        # Prompts from one template end alike, and have the same labels.
        self._after = functools.lru_cache(_REMEMBERED)(functools.partial(_after, tokenizer))

    def spelled(self, context: Ints, labels: tuple[str, ...]) -> tuple[int, list[list[int]]]:
        """Returns how many of the context's tokens all labels keep, and each one's further tokens.

        A label's first token may take in the context's last, such as a space. The other labels then
        begin at that token too, so that all are scored from one place.
        """
        if self._tokenizer is None:
            raise needs_tokenizer("A label", "labels", "Pass token ids to loglikelihood()")
        tail = tuple(context[-_TAIL:].tolist())
        dropped, spellings = self._after(tail, labels)
        return len(context) - dropped, spellings


def _after(
    tokenizer: Any, tail: tuple[int, ...], labels: tuple[str, ...]
) -> tuple[int, list[list[int]]]:
    """Returns how many of the tail's last tokens the labels replace, and with what."""
    text = tokenizer.decode(tail, clean_up_tokenization_spaces=False)
    texts = [text, *(text + label for label in labels)]
    own, *joined = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
    # Each label keeps a token of its own, even if the context's last takes all of it in.
    edge = min(min(common_length(own, each), len(each) - 1) for each in joined)
    dropped = min(len(own) - edge, len(tail))
    if tuple(own[edge:]) == tail[len(tail) - dropped :]:
        return dropped, [each[edge:] for each in joined]
    # The context came as ids that the tokenizer would not have chosen, and those stay.
    return 0, tokenizer([*labels], add_special_tokens=False, verbose=False)["input_ids"]
