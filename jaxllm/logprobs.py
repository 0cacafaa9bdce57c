"""Defines the containers for logprobs, under vLLM's names."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

__all__ = ["FlatLogprobs", "Logprob"]


@dataclasses.dataclass
class Logprob:
    """Holds one token's log probability, its rank in the vocabulary, and its text."""

    logprob: float
    rank: int | None = None
    decoded_token: str | None = None


# The logprobs at one position, by token id: first the sampled or prompt token, then the top ones.
Position = dict[int, Logprob]


class FlatLogprobs(Sequence[Position]):
    """Stores logprobs in a few flat lists, and is indexed like a list of positions.

    A position without logprobs is an empty dict.
    """

    def __init__(self, positions: Iterable[Position | None] = ()) -> None:
        self.start_indices: list[int] = []
        self.end_indices: list[int] = []
        self.token_ids: list[int] = []
        self.logprobs: list[float] = []
        self.ranks: list[int | None] = []
        self.decoded_tokens: list[str | None] = []
        self._extend(positions)

    def _extend(self, positions: Iterable[Position | None]) -> None:
        scores: list[Logprob] = []
        for position in positions:
            self.start_indices.append(len(self.token_ids))
            self.token_ids += position or ()
            scores += position.values() if position else ()
            self.end_indices.append(len(self.token_ids))
        self.logprobs += [score.logprob for score in scores]
        self.ranks += [score.rank for score in scores]
        self.decoded_tokens += [score.decoded_token for score in scores]

    def __len__(self) -> int:
        return len(self.start_indices)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return FlatLogprobs(self[i] for i in range(len(self))[index])
        return {
            self.token_ids[i]: Logprob(self.logprobs[i], self.ranks[i], self.decoded_tokens[i])
            for i in range(self.start_indices[index], self.end_indices[index])
        }

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return f"FlatLogprobs({list(self)})"


class FlatPrefix(FlatLogprobs):
    """Appends to a growing `FlatLogprobs`, and is a view of the positions it then has.

    Each flat list is copied only when it is first read.
    """

    def __init__(self, whole: FlatLogprobs, more: Iterable[Position | None]) -> None:
        whole._extend(more)
        self._whole, self._count = whole, len(whole)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        at = range(self._count)[index]
        return self._whole[at] if isinstance(at, int) else FlatLogprobs(self._whole[i] for i in at)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Copying and pickling ask before `_whole` exists.
            raise AttributeError(name)
        entries = self._whole.end_indices[self._count - 1] if self._count else 0
        values = getattr(self._whole, name)[: self._count if name.endswith("indices") else entries]
        setattr(self, name, values)
        return values
