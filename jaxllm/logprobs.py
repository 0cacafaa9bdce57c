"""The scores of tokens, under vLLM's names."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

__all__ = ["FlatLogprobs", "Logprob"]


@dataclasses.dataclass
class Logprob:
    logprob: float
    rank: int | None = None
    decoded_token: str | None = None


Position = dict[int, Logprob]  # The actual token first, then the best ones.


class FlatLogprobs(Sequence[Position]):
    """Indexes like a list of positions, in a few flat lists. An unscored position is empty."""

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
    """The positions that a growing container has so far. A list is copied only if it is read."""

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
