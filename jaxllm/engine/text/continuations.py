"""Tokenises a text that continues a context, without tokenising all of the context again."""

import functools
from typing import Any

from jaxllm.engine.text.tokenizer import needs_tokenizer
from jaxllm.scheduler.sequence import Ints, common_length

# A continuation is tokenised after so many of the context's last tokens. The longer tail serves
# where it changes the shorter one's, or the tokenizer spells that otherwise by itself.
_SHORT_TAIL, _LONG_TAIL = 3, 32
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
        tail = tuple(context[-_LONG_TAIL:].tolist())
        found = self._after(tail[-_SHORT_TAIL:], labels, 1) or self._after(tail, labels, 0)
        if found is None:  # The context has ids that the tokenizer would not choose, and they stay.
            found = self._after((), labels, 0)
        assert found
        return len(context) - found[0], found[1]


def _after(
    tokenizer: Any, tail: tuple[int, ...], labels: tuple[str, ...], margin: int
) -> tuple[int, list[list[int]]] | None:
    """Returns how many of the tail's last tokens the labels replace, and with what.

    It returns None unless the tail's text gives those tokens again, and `margin` more before them.
    """
    text = tokenizer.decode(tail, clean_up_tokenization_spaces=False)
    texts = [text, *(text + label for label in labels)]
    own, *joined = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
    # Each label keeps a token of its own, even if the context's last takes all of it in.
    edge = min(min(common_length(own, each), len(each) - 1) for each in joined)
    edge = max(edge, 0)
    if edge < margin or common_length(own[::-1], [*tail[::-1]]) < len(own) - edge + margin:
        return None
    return len(own) - edge, [each[edge:] for each in joined]
