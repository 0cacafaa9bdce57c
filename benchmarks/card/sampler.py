"""Times each of the sampler's programs, with the cut-off kernel and without."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.card.machine import Machine
from benchmarks.card.report import Result
from benchmarks.timing import normal, seconds
from jaxllm import SamplingParams
from jaxllm.runner.kernels.backends import cutoff_for
from jaxllm.sampling.sampler import sample
from jaxllm.sampling.settings import SamplingMetadata, modes_of, to_words

_FILTERS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "temperature": {},
    "top_p": {"top_p": 0.9},
    "top_k_and_p": {"top_p": 0.9, "top_k": 50},
}
_SPREADS = {"peaked": 5, "flat": 1}  # The standard deviation of the logits.


def time_modes(machine: Machine) -> Iterator[Result]:
    """Yields the microseconds of each sampling mode, beside those of one read of the logits.

    A model's logits are usually peaked. With flat ones, top-p keeps most of the vocabulary.
    """
    vocab = 1000 if machine.small else 151936
    cutoffs = dict.fromkeys(cutoff_for(name, machine.hardware) for name in ("auto", "xla"))
    batches = [(4, "peaked")] if machine.small else [(256, "peaked"), (256, "flat"), (16, "peaked")]
    for (rows, kind), cutoff in itertools.product(batches, cutoffs):
        logits = _SPREADS[kind] * normal((rows, vocab), "float32")
        result: Result = {"rows": rows, "logits": kind, "cutoff": "kernel" if cutoff else "xla"}
        for label, options in _FILTERS.items():
            params = SamplingParams(**{"temperature": 0.7, **options})
            words = np.array([to_words(params, 0, 0, vocab)] * rows, np.int32)
            draw = jax.jit(functools.partial(sample, mode=modes_of(words)[-1], cutoff=cutoff))
            settings = SamplingMetadata.from_words(jnp.array(words))
            result[f"{label}_us"] = 1e6 * seconds(
                draw, logits, settings, jnp.arange(rows), calls=16
            )
        if cutoff:
            ones = jnp.ones(rows)
            filters = (
                -jnp.inf * ones,
                logits.max(axis=1),
                ones,
                jnp.zeros(rows, "int32"),
                0.9 * ones,
            )
            result["kernel_alone_us"] = 1e6 * seconds(jax.jit(cutoff), logits, *filters, calls=16)
        yield result | {"one_read_us": 1e6 * logits.nbytes / machine.ceilings.bytes_per_s}
