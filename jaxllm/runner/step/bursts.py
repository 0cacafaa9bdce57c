"""Runs a burst: several decode steps as one program, each with its forward pass, head and sampler.

The host packs every step ahead, and the program loops over those buffers. Each step takes the
tokens that the one before it sampled, and writes its results over its own buffer.

So a dispatch allocates one array of a fixed size. A separate small one for the results would move
the program's temporary arrays on a card each time, and XLA would then update its whole graph.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxllm.runner.kv_cache.arrays import KVCache
from jaxllm.runner.step import functions
from jaxllm.runner.step.functions import ForwardResult, Weights
from jaxllm.runner.step.interventions import Route
from jaxllm.runner.step.packing import DRAW_TOKEN, Packing
from jaxllm.runner.step.routed_experts import RoutedShape
from jaxllm.sampling import logprobs, sampler
from jaxllm.sampling.logprobs import Report
from jaxllm.sampling.settings import Mode
from jaxllm.scheduler.output import SchedulerOutput
from jaxllm.scheduler.sequence import Ints
from pallas_kernels.compiling import COMPILER_OPTIONS

MOST_LOGPROBS = 32  # A burst keeps every step's report, so it takes no wider ones.

BurstState = tuple[KVCache, jax.Array, jax.Array]


class BurstShape(NamedTuple):
    """Holds all that a burst's program is compiled for."""

    packing: Packing
    rows: int  # The bucket of sampled rows.
    steps: int  # The buffers that it takes. On a CPU it stops at the first without tokens.
    mode: Mode | None  # None stands for the native sampler, which serves every mode.
    cutoff: sampler.Cutoff
    top: int | None  # How many of the best tokens are reported; None for no report.
    reports_raw: bool  # Whether that is of the logits as they came, or as they were sampled.
    routed: RoutedShape | None = None

    @property
    def _sampler_columns(self) -> int:
        return 1 if self.top is None else 6 + 2 * self.top

    @property
    def columns(self) -> int:
        """Counts the words of a row's results: its token, any `Report`, and any experts' ids."""
        return self._sampler_columns + (self.routed.words if self.routed else 0)

    def pack(self, steps: list[SchedulerOutput[Any]]) -> Ints:
        """Returns the program's buffers [self.steps, words]. Any after the last step are blank."""
        size = self.packing.size
        buffers = np.zeros((self.steps, max(size, self.rows * self.columns)), np.int32)
        self.packing.pack_burst(steps, buffers[:, :size])
        return buffers

    def results(self, buffers: jax.Array, count: int) -> Iterator[tuple[Ints, Report | None, Any]]:
        """Waits for the buffers. Yields the first steps' tokens [rows], logprobs and experts."""
        words, edge = np.asarray(buffers)[:count, : self.rows * self.columns], self._sampler_columns
        for step in words.reshape(count, self.rows, self.columns):
            report = None if self.top is None else _report_in(step[:, 1:edge], self.top)
            yield step[:, 0], report, self.routed and self.routed.from_words(step[:, edge:])


def _report_in(words: Ints, top: int) -> Report:
    """Views words [rows, 5 + 2 * top] as the fields of a report, which lie side by side."""
    floats, best = words.view(np.float32), slice(3, 3 + top)
    own = words[:, :1], floats[:, 1:2], words[:, 2:3]
    return Report(*own, words[:, best], floats[:, best.stop : -2], floats[:, -2], floats[:, -1])


def compiler_options(*, on_gpu: bool) -> dict[str, Any]:
    """Returns the options under which a step compiles in a loop as it does alone."""
    # This pass would convert a whole table of embeddings before the loop, to look up a few rows.
    passes = [COMPILER_OPTIONS["xla_disable_hlo_passes"], "while-loop-invariant-code-motion"]
    if not on_gpu:  # Before JAX 0.11, this one drops barriers before operations are fused.
        passes.append("cse_barrier_expander")
    return COMPILER_OPTIONS | {"xla_disable_hlo_passes": ",".join(passes)}


def run_burst(
    forward: Callable[..., ForwardResult],
    compute_logits: Callable[..., jax.Array],
    stops_early: bool,
    shape: BurstShape,
    weights: Weights,
    cache: KVCache,
    last_sampled: jax.Array,
    buffers: jax.Array,
) -> BurstState:
    """Runs the steps in buffers [steps, words], and returns its last three arguments, updated.

    Only with `stops_early` does the loop's length depend on the data. On a card, the host would
    then have to read the loop's condition after every step.
    """
    # These stand where single steps have the edges of their programs. So the compiler fuses the
    # same operations in both, and a token's bits do not depend on which of them ran.
    apart, packing = lax.optimization_barrier, shape.packing

    def step(n: jax.Array, state: BurstState) -> BurstState:
        cache, last_sampled, buffers = state
        buffer = apart(buffers[n, : packing.size])
        cache, _, hidden, draws, routed = forward(
            packing.tokens, Route(), weights, cache, last_sampled, buffer
        )
        hidden, draws, count = apart((hidden, draws, packing.unpack(buffer).num_tokens))
        logits = apart(compute_logits(shape.rows, weights.head, hidden, count))
        last_sampled, results = _sample(shape, logits, draws, last_sampled)
        if shape.routed and routed is not None:
            results.append(shape.routed.to_words(routed[draws[: shape.rows, DRAW_TOKEN]]))
        columns = (lax.bitcast_convert_type(x, jnp.int32).reshape(shape.rows, -1) for x in results)
        words = jnp.concatenate([*columns], axis=1).reshape(-1)
        return cache, last_sampled, lax.dynamic_update_slice(buffers, words[None], (n, 0))

    length: Any = shape.steps
    if stops_early:
        length = jnp.count_nonzero(jax.vmap(packing.unpack)(buffers).num_tokens)
    state: BurstState = lax.fori_loop(0, length, step, (cache, last_sampled, buffers))
    return state


def _sample(
    shape: BurstShape, logits: jax.Array, draws: jax.Array, last_sampled: jax.Array
) -> tuple[jax.Array, list[jax.Array]]:
    """Samples from logits [rows, vocabulary].

    Returns the new last_sampled, and a list of the tokens [rows] and the fields of any report.
    """
    result = functions.draw_within(shape.mode, logits, draws, last_sampled, shape.cutoff)
    tokens, floor, last_sampled = result
    if shape.top is None:
        return last_sampled, [tokens]
    logits, tokens, floor = lax.optimization_barrier((logits, tokens, floor))
    if not shape.reports_raw:
        logits = lax.optimization_barrier(functions.as_sampled.__wrapped__(logits, draws, floor))
    found = logprobs.report(shape.top, logits, tokens, jnp.zeros((shape.rows, 0), jnp.int32))
    return last_sampled, [tokens, *found, *logprobs.normalisers(lax.optimization_barrier(logits))]
