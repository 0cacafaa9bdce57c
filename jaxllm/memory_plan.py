"""Defines the plan of what an engine may hold on a device."""

import dataclasses

__all__ = ["MemoryPlan"]

_PARTS = {
    "weights": "Weights",
    "adapters": "Adapter slots",
    "drafter": "Drafter",
    "vision": "Vision tower",
    "cache": "Cache",
    "sampler": "Sampler state",
    "steps": "Steps in flight",
    "temporaries": "Temporaries",
    "total": "Total",
    "limit": "Limit",
}


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class MemoryPlan:
    """Upper bounds, in bytes for each device. `docs/memory.md` gives their conditions."""

    device: str
    weights: int
    adapters: int
    cache: int  # The KV cache, its block tables, and any recurrent layers' states.
    sampler: int  # What penalties and logits processors remember, and the steering vectors.
    steps: int  # The arrays that pass between programs, for two steps.
    temporaries: int  # What the costliest program holds while it runs.
    limit: int | None  # What the engine may use; None if the device does not say.

    cached_tokens: int
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    max_concurrency: float = 0.0  # How many requests of `max_model_len` the KV cache holds.
    drafter: int = 0  # All that a model which drafts for speculation needs.
    vision: int = 0  # All that pictures need: the tower's weights, its work and its results.

    @property
    def total(self) -> int:
        working = self.sampler + self.steps + self.temporaries
        return self.weights + self.adapters + self.drafter + self.vision + self.cache + working

    def __repr__(self) -> str:
        shown = (
            name for name in _PARTS if name not in ("drafter", "vision") or getattr(self, name)
        )
        sizes = ((_PARTS[name], getattr(self, name)) for name in shown)
        return "\n".join(
            [
                f"Memory plan for {self.device}",
                *(f"  {label:<16}{size_text(n):>11}" for label, n in sizes if n is not None),
                f"The cache holds {self.cached_tokens:,} tokens, "
                f"or {self.max_concurrency:.1f} requests of max_model_len.",
                f"max_model_len={self.max_model_len}, max_num_seqs={self.max_num_seqs}, "
                f"max_num_batched_tokens={self.max_num_batched_tokens}",
            ]
        )


def size_text(size: int) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"
