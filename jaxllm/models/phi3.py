"""Phi-3, Phi-3.5 and Phi-4: fused projections, partly rotated heads and LongRoPE."""

import logging
from typing import Any

from jaxllm.models.layers import Table
from jaxllm.models.llama import Layout, Llama, RotaryStem
from jaxllm.models.rope import Rope

logger = logging.getLogger(__name__)


class Phi3(Llama):
    model_type = "phi3"
    stem: RotaryStem

    def layout(self, config: Any) -> Layout:
        return Layout(fused=True, slides=True)

    def build_stem(self, config: Any, embedding: Table, head_dim: int) -> RotaryStem:
        settings, longest = dict(config.rope_parameters), config.max_position_embeddings
        width = int(head_dim * settings.pop("partial_rotary_factor", 1))
        self.short_context = settings.get("original_max_position_embeddings") or longest
        self.long_rope = Rope.read(settings, longest, width, long=True)
        return RotaryStem(embedding, Rope.read(settings, longest, width, long=False))

    def fit_context(self, max_model_len: int) -> None:
        """Cached keys are already rotated, so one set of factors must serve every length."""
        if max_model_len > self.short_context and self.long_rope != self.stem.rope:
            logger.warning(
                "Using LongRoPE's long factors at every length. transformers uses the short ones "
                "up to %d tokens: set max_model_len to at most that to match it there.",
                self.short_context,
            )
            self.stem.rope = self.long_rope
