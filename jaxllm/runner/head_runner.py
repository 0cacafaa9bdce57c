"""Runs a head that drafts, with its target's hidden states and, where it has none, embeddings."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxllm.models.draft_head import DraftHead
from jaxllm.models.loader.places import borrowed_leaves, numbered
from jaxllm.runner.compilation.head_blueprint import DraftForm, HeadBlueprint
from jaxllm.runner.model_runner import ModelRunner
from jaxllm.runner.step import functions
from jaxllm.runner.step.packing import DRAW_POSITION, DRAW_TOKEN
from jaxllm.sampling.settings import Mode, modes_of
from jaxllm.scheduler.config import bucket_for
from jaxllm.scheduler.output import SchedulerOutput
from jaxllm.scheduler.sequence import Ints
from jaxllm.sites import Site


class HeadRunner(ModelRunner):
    """Has its target's limits, and the page numbers of that one's first KV cache group."""

    def __init__(self, target: ModelRunner, blueprint: HeadBlueprint, *arguments: Any) -> None:
        self._target, self._blueprint = target, blueprint
        super().__init__(blueprint, *arguments)
        model, indices = self.store.skeleton, numbered(self.store.skeleton)[1]
        assert isinstance(model, DraftHead)
        lent = model.lent_tables(numbered(target.store.skeleton)[1])
        pairs = zip(borrowed_leaves(indices), lent, strict=True)
        self.model = model
        self._borrowed = {own: its.weight.get_value() for own, its in pairs}

    def weight_arrays(self) -> list[Any]:
        own, lent = self.store.arrays, self._target.store.arrays
        return [lent[self._borrowed[n]] if n in self._borrowed else own[n] for n in range(len(own))]

    @property
    def _weights(self) -> functions.Weights:
        """It keeps no reference to them, because the target may replace or release its own."""
        weights: functions.Weights = jax.tree.map(self.weight_arrays().__getitem__, self._places)
        return weights

    def follow(
        self, scheduled: SchedulerOutput[Any], residuals: Mapping[Site, jax.Array]
    ) -> jax.Array | None:
        """Runs a step of the target's, given that one's residuals [tokens, its hidden] by layer.

        A head that drafts chains returns its own residual for each draw: [max_draws, hidden].
        """
        hits = {0: scheduled.shared_pages[0]} if 0 in scheduled.shared_pages else {}
        copies = scheduled.copied_pages[:: len(scheduled.slot_mappings)]
        self._prepare_device(
            dataclasses.replace(scheduled, shared_pages=hits, copied_pages=copies, adapter_loads={})
        )
        states = [residuals[Site(n)] for n in self.model.target_layers]
        return self._follow(self._packings[len(states[0])].pack(scheduled), states)

    def _follow(self, buffer: Ints, states: list[jax.Array]) -> jax.Array | None:
        tokens = len(states[0])
        with self._compiling(("follow", tokens), "the head's step for {} tokens", tokens):
            if self.model.reads_final_states:
                states = [*map(self._target.final_states, states)]
            inputs = self._weights, self._cache, self._target._last_sampled, buffer, states
            self._cache, followed = self._blueprint.follow(tokens, *inputs)
        return followed  # type: ignore[no-any-return]

    def draft(
        self,
        passes: Sequence[SchedulerOutput[Any]],
        ahead: int,
        followed: jax.Array | None = None,
        sources: Ints | None = None,
    ) -> jax.Array:
        """Makes whole drafts in one program, and returns each pass's draws: [passes, rows].

        A draw is for the position that lies so far `ahead` of its token's. A chain's first pass
        does not run, and draws from the rows sources [sequences] of `followed`.
        """
        packing = self._packings[bucket_for(self.limits.token_buckets, len(passes[0].rows))]
        buffers = np.stack([packing.pack(each) for each in passes])
        for buffer in buffers:
            packing.unpack(buffer).draws[:, DRAW_POSITION] += ahead - 1
        if sources is not None:
            packing.unpack(buffers[0]).draws[: len(sources), DRAW_TOKEN] = sources
        samples = modes_of(passes[0].sampling)[-1] > Mode.GREEDY
        mode = self._blueprint.modes[-1 if samples else 0]
        return self._draft(DraftForm(packing.tokens, len(passes), mode), buffers, followed)

    def _draft(self, form: DraftForm, buffers: Ints, followed: jax.Array | None) -> jax.Array:
        with self._compiling(form, "the head's draft for {} tokens", form.tokens):
            inputs = self._weights, self._cache, buffers, followed
            self._cache, drawn = self._blueprint.draft(form.tokens, form.mode, *inputs)
        return drawn  # type: ignore[no-any-return]

    def warmup_tasks(self, *, generates: bool) -> list[Callable[[], object]]:
        blueprint, buckets = self._blueprint, self.limits.token_buckets

        def follow(tokens: int) -> jax.Array | None:
            states = [np.zeros((tokens, width), np.float32) for width in blueprint.state_widths]
            followed = self._follow(self._packings[tokens].blank(), self._upload(states))
            jax.block_until_ready(self._cache)  # type: ignore[no-untyped-call]
            return followed

        def draft(form: DraftForm) -> None:
            self._draft(form, blueprint.blank_buffers(form), follow(buckets[0])).block_until_ready()

        nowhere = [(self.limits.total_pages,) * 2]
        return [
            functools.partial(self._share_pages, 0, np.zeros((3, 0), np.int32)),
            *(functools.partial(follow, tokens) for tokens in buckets),
            *(functools.partial(draft, form) for form in blueprint.draft_forms()),
            *(functools.partial(self._copy_pages, nowhere * size) for size in self.row_buckets),
        ]
