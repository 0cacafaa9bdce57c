"""Jits a drafting head's programs, and lists them so that they compile while weights load."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxllm.models.base import Model
from jaxllm.models.draft_head import DraftHead
from jaxllm.models.parallel.placement import OWN, SAME, Placement
from jaxllm.runner.compilation.blueprint import Blueprint
from jaxllm.runner.compilation.precompiler import Lowering
from jaxllm.runner.kernels.selection import Kernels
from jaxllm.runner.kv_cache.arrays import KVCache
from jaxllm.runner.memory import MemoryFootprint
from jaxllm.runner.step import heads
from jaxllm.sampling.settings import Mode
from jaxllm.scheduler.config import bucket_for


class DraftForm(NamedTuple):
    """What a draft's program is compiled for."""

    tokens: int  # The bucket of each pass.
    passes: int
    mode: Mode


class HeadBlueprint(Blueprint):
    """Holds what is known of a head's runner before the weights are read."""

    def __init__(
        self,
        target: Model,
        longest_draft: int,
        model: DraftHead,
        placement: Placement,
        kernels: Kernels,
        footprint: MemoryFootprint,
    ) -> None:
        super().__init__(model, placement, kernels, footprint)
        self.state_widths = [target.dimensions.hidden] * len(model.target_layers)
        self.drafts_blocks, native = model.mask_token is not None, self.hardware.native
        self._most_passes = 1 if self.drafts_blocks else longest_draft
        # The last mode serves all rows, and so does the native sampler.
        self.modes = (Mode.GREEDY,) if native else (Mode.GREEDY, max(Mode))
        head = heads.HeadStructure(
            self.structure, self.drafts_blocks, model.feeds_normed, native, kernels.cutoff
        )
        cache: Any = KVCache(OWN, SAME, OWN)  # type: ignore[arg-type]

        def program(function: Any, statics: int, inputs: int) -> Any:
            takes = OWN, cache, *[SAME] * inputs
            mapped = placement.per_shard(functools.partial(function, head), takes, (cache, SAME))
            numbers = {"static_argnums": tuple(range(statics)), "donate_argnums": statics + 1}
            return self.programs._jit(mapped, **numbers)

        self.follow, self.draft = program(heads.follow, 1, 3), program(heads.draft, 2, 2)

    def draft_forms(self) -> list[DraftForm]:
        """Lists every program that a draft may need, smallest first."""
        limits = self.limits
        # The target's step has a draw for each sequence, and one for each drafted token.
        most = (
            limits.max_draws if self.drafts_blocks else min(limits.max_seqs, limits.max_draws // 2)
        )
        largest = bucket_for(limits.token_buckets, most)
        return [
            DraftForm(tokens, passes, mode)
            for tokens in limits.token_buckets
            if tokens <= largest
            for passes in range(1, self._most_passes + 1)
            for mode in self.modes
        ]

    def blank_buffers(self, form: DraftForm) -> Any:
        return np.stack([self.structure.packing(form.tokens).blank()] * form.passes)

    def lowerings(self, weight_types: list[Any], *, every: bool) -> list[Lowering]:
        """Lists the programs, smallest first. Without `every`, it lists only the first."""
        if not (self.hardware.is_gpu or self.placement.is_single):
            return []  # Simulated devices' programs are not plain jitted functions.
        weights, buckets = self.weight_types(weight_types), self.limits.token_buckets
        cache, last_sampled, *_ = self.step_types(self.structure.packing(buckets[0]))
        followed = self._type(self.limits.max_draws, self.dimensions.hidden, dtype="float32")

        def follow(tokens: int) -> list[jax.stages.Lowered]:
            states = [self._type(tokens, width, dtype="float32") for width in self.state_widths]
            buffer = self.structure.packing(tokens).blank()
            return [self.follow.lower(tokens, weights, cache, last_sampled, buffer, states)]

        def draft(form: DraftForm) -> list[jax.stages.Lowered]:
            inputs = self.blank_buffers(form), None if self.drafts_blocks else followed
            return [self.draft.lower(form.tokens, form.mode, weights, cache, *inputs)]

        sized = [(tokens, functools.partial(follow, tokens)) for tokens in buckets]
        sized += [(form.tokens, functools.partial(draft, form)) for form in self.draft_forms()]
        sized.sort(key=lambda pair: pair[0])
        return [lowering for _, lowering in sized[: None if every else 1]]
