"""The score of one token, under vLLM's name."""

import dataclasses

__all__ = ["Logprob"]


@dataclasses.dataclass
class Logprob:
    logprob: float
    rank: int | None = None
    decoded_token: str | None = None
