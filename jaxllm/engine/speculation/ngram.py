"""Drafts what followed a sequence's last few tokens before: in itself, or in a finished sample.

Tokens are kept as a string with a character for each, so that Python's own search does the work.
"""

import collections
from collections.abc import Collection, Hashable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxllm.engine.requests.sequence import GenerationSequence
from jaxllm.engine.speculation.proposer import Evidence, Guess, Proposer, Track

_END = "\U0010ffff"  # No vocabulary has this id. It follows each finished sample.
_LONGEST_MATCH = 16  # Longer matches are all alike as evidence.
_MATCHES = [Evidence(f"match {n}", n / (n + 3)) for n in range(_LONGEST_MATCH + 1)]
_KEPT_TOKENS, _KEPT_FOR_A_PROMPT = 2**20, 2**14


class NgramProposer(Proposer):
    def __init__(self, lengths: range) -> None:
        """Takes the lengths of the n-grams to look up."""
        self._lengths = lengths
        self.reset()

    def reset(self) -> None:
        # The finished samples of each prompt, those that were added to last at the end.
        self._samples: collections.OrderedDict[Hashable, str] = collections.OrderedDict()
        self._kept = 0

    def guess(self, seq: GenerationSequence, track: Track, most: int) -> Guess:
        key, text = track.notes or (_key(seq), _text(seq.prompt))
        text += _text(seq.output[len(text) - len(seq.prompt) :])
        track.notes = key, text
        length, end = self._match(text, text, len(text) - 1)
        following = text[end : end + most] * most  # A match that runs into the end goes round.
        if samples := self._samples.get(key):
            its_length, end = self._match(text, samples, len(samples))
            if its_length >= length and samples[end] != _END:
                length, following = its_length, samples[end : end + most].partition(_END)[0]
        tokens = list(map(ord, following[:most])) if length else []
        return Guess(
            [_MATCHES[min(length + n, _LONGEST_MATCH)] for n in range(len(tokens))], tokens
        )

    def _match(self, text: str, source: str, stop: int) -> tuple[int, int]:
        """Finds the latest of the longest matches of the end of `text` within `source[:stop]`.

        Returns its length, which is 0 if there is none, and where it ends.
        """
        length, end, wanted = 0, 0, self._lengths.start
        while wanted in self._lengths and wanted <= len(text):
            if (start := source.rfind(text[-wanted:], 0, stop)) < 0:
                break
            length, end = wanted, start + wanted
            reach = min(end, len(text), _LONGEST_MATCH)
            while length < reach and source[end - length - 1] == text[-length - 1]:
                length += 1
            wanted, stop = length + 1, end - 1
        return length, end

    def finish(self, sequences: Collection[Any]) -> None:
        for seq in sequences:
            if len(seq.output) > 1:
                tokens = seq.tokens(max(len(seq.prompt) - _LONGEST_MATCH, 0), len(seq))
                earlier = self._samples.pop(key := _key(seq), "")
                self._samples[key] = text = (earlier + _text(tokens) + _END)[-_KEPT_FOR_A_PROMPT:]
                self._kept += len(text) - len(earlier)
        while self._kept > _KEPT_TOKENS and self._samples:
            self._kept -= len(self._samples.popitem(last=False)[1])


def _text(tokens: ArrayLike) -> str:
    return np.asarray(tokens, "<u4").tobytes().decode("utf-32-le", "surrogatepass")


def _key(seq: GenerationSequence) -> Hashable:
    return hash(seq.prompt.tobytes()), seq.cache_salt
