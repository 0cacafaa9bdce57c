"""Runs a multi-token prediction head, with its target's hidden states and embeddings."""

from typing import Any

import jax
import numpy as np

from jaxllm.models.loader.places import table_leaves
from jaxllm.runner.model_runner import ForwardOutput, ModelRunner
from jaxllm.runner.step import functions
from jaxllm.runner.step.interventions import ExtraInputs
from jaxllm.runner.step.packing import Packing
from jaxllm.sampling.settings import modes_of
from jaxllm.scheduler.config import bucket_for
from jaxllm.scheduler.output import SchedulerOutput
from jaxllm.scheduler.sequence import Ints


class HeadRunner(ModelRunner):
    """Its limits must be its target's, so that one `SchedulerOutput` serves both."""

    def __init__(self, target: ModelRunner, *arguments: Any) -> None:
        self._target, target.head_layers = target, (len(target.store.skeleton.layers),)
        super().__init__(*arguments)
        leaves = (table_leaves(runner.store.skeleton) for runner in (self, target))
        self._borrowed = dict(zip(*leaves, strict=True))

    def weight_arrays(self) -> list[Any]:
        own, lent = self.store.arrays, self._target.store.arrays
        return [lent[self._borrowed[n]] if n in self._borrowed else own[n] for n in range(len(own))]

    @property
    def _weights(self) -> functions.Weights:
        """It keeps no reference to them, because the target may replace or release its own."""
        weights: functions.Weights = jax.tree.map(self.weight_arrays().__getitem__, self._places)
        return weights

    def follow(self, scheduled: SchedulerOutput[Any], residual: jax.Array) -> jax.Array:
        """Runs the tokens after those of the target's step, given its residual [tokens, hidden].

        Returns the head's final hidden state for each draw: [max_draws, hidden].
        """
        self._prepare_device(scheduled)
        states = self._target.final_states(residual)
        return self._run(scheduled, states, self._target._last_sampled).hidden

    def draft(
        self, scheduled: SchedulerOutput[Any], states: jax.Array, sources: Ints, *, runs: bool
    ) -> tuple[jax.Array, jax.Array]:
        """Samples one more token of each draft, from rows `sources` of states [max_draws, hidden].

        With `runs`, those and the last drafted tokens first pass through the head. Returns the
        states that it sampled from, and the tokens [rows].
        """
        bucket = bucket_for(self.limits.token_buckets, len(sources))
        size = bucket if runs else self.limits.max_draws
        states = functions.rows_at(
            states, np.pad(sources, (0, size - len(sources))).astype(np.int32)
        )
        if runs:
            states = self._run(scheduled, states, self._last_sampled).hidden
        # The head's output at a position predicts the token two positions on.
        draws = self._upload(self._packings[bucket].draws(scheduled, ahead=2))
        logits, modes = self._logits(len(sources), states), modes_of(scheduled.sampling)
        return states, self.sample_tokens(ForwardOutput(logits, draws, modes, [], {}), {}).tokens

    def _run(
        self, scheduled: SchedulerOutput[Any], states: jax.Array, last_sampled: jax.Array
    ) -> functions.ForwardResult:
        packing = self._packings[len(states)].for_step(scheduled)
        return self._forward_with(
            packing, last_sampled, packing.pack(scheduled), ExtraInputs(states=states)
        )

    def _forward(self, packing: Packing, buffer: Ints, *unused: Any) -> functions.ForwardResult:
        """Runs a step of padding, for `warmup_tasks`."""
        states = np.zeros((packing.tokens, self.store.skeleton.dimensions.hidden), np.float32)
        return self._forward_with(
            packing, self._last_sampled, buffer, ExtraInputs(states=self._upload(states))
        )

    def _forward_with(self, packing: Packing, *inputs: Any) -> functions.ForwardResult:
        result = self._programs.forward(packing, (), self._weights, self._cache, *inputs)
        self._cache = result.kv_cache
        return result
