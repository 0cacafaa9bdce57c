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
        scores: list[Logprob] = []
        for position in positions:
            self.start_indices.append(len(scores))
            self.token_ids += position or ()
            scores += position.values() if position else ()
            self.end_indices.append(len(scores))
        self.logprobs = [score.logprob for score in scores]
        self.ranks = [score.rank for score in scores]
        self.decoded_tokens = [score.decoded_token for score in scores]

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
