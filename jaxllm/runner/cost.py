"""Estimates what a step costs, from shapes alone.

A timing would be more exact, but it would make batches, and so their rounding, differ between runs.
"""

import functools
import math

from jaxllm.models.layers.common import Matrix, modules
from jaxllm.models.layers.experts import ExpertMatrix, Experts
from jaxllm.models.loader.places import numbered
from jaxllm.runner.memory import bytes_of
from jaxllm.runner.model_runner import ModelRunner
from jaxllm.scheduler.config import bucket_for

_SLOW_ROWS = 6  # The native products' first rows cost twice as much as later ones.


class StepCost:
    """Maps a step's tokens to its time. The unit is that of one multiplication and addition.

    A step reads each weight once and multiplies by it for each token. It reads an expert only if
    some token chose it, so there a draft token costs more.
    """

    def __init__(self, runner: ModelRunner) -> None:
        hardware, shards = runner.hardware, runner.placement.shards
        types, model = numbered(runner.store.skeleton)
        arrays = runner.weight_arrays()
        self.overhead = hardware.step_overhead
        self._buckets = None if hardware.native else runner.limits.token_buckets
        sizes = (each.sizes for each in modules(runner.store.skeleton, Experts))
        self._share = next((each.top_k / each.experts for each in sizes), 1.0)
        self._reads = {True: 0.0, False: 0.0}  # Of all the experts, and of the other weights.
        self.per_token = 0.0
        for matrix in (*modules(model.layers, Matrix), model.head.table):
            leaf, is_expert = matrix.weight.get_value(), isinstance(matrix, ExpertMatrix)
            self._reads[is_expert] += bytes_of(arrays[leaf]) * hardware.byte_cost / shards
            self.per_token += math.prod(types[leaf].shape) * self._share**is_expert / shards
        plan = runner.memory_plan
        # What attention costs for each position of a context. `of` leaves that out.
        self.per_position = plan.cache / plan.cached_tokens * hardware.byte_cost
        self.of = functools.cache(self._of)

    @property
    def of_a_pass(self) -> float:
        """What a drafter's pass costs, beside `per_token` for each of its tokens."""
        return max(self.of(1), self.overhead) - self.per_token

    def _of(self, tokens: int) -> float:
        chosen = 1 - (1 - self._share) ** tokens
        rows = (
            bucket_for(self._buckets, tokens) if self._buckets else tokens + min(tokens, _SLOW_ROWS)
        )
        return self._reads[False] + chosen * self._reads[True] + rows * self.per_token
