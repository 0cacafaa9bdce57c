"""Expresses a race's rate as a share of what this machine's matrix products and memory allow."""

import functools
import tempfile

import jax
import numpy as np

from benchmarks import race
from benchmarks.shapes import write_config
from benchmarks.timing import Ceilings
from jaxllm import EngineArgs
from jaxllm.engine.startup.model_config import describe_model
from jaxllm.models.layers.common import modules
from jaxllm.models.layers.context import KVSpec
from jaxllm.models.layers.experts import Experts


@functools.cache
def _best_ceilings() -> Ceilings:
    """Returns the best of five measurements, as a shared machine peaks only now and then."""
    tries = [Ceilings.measure(race.DTYPE) for _ in range(5)]
    return Ceilings(max(t.bytes_per_s for t in tries), max(t.flops for t in tries))


def shares(workload: str, model_name: str, job: race.Job, tokens_per_s: float) -> str:
    """Returns a line that says what shares of the peak arithmetic and bandwidth a rate uses.

    It counts the least that any engine must do, so a shared prefix is computed and read once. It
    leaves out recurrent states, and the experts that one token does not choose.
    """
    with tempfile.TemporaryDirectory() as folder:
        name = write_config("tiny", folder) if workload == "host" else model_name
        _, model = describe_model(EngineArgs(name, dtype=race.DTYPE))
    dims, shared = model.dimensions, race.WORKLOADS[workload].shared_prefix
    prompts, outputs = np.array([(len(ids), n) for ids, n in job]).T
    ends = prompts + outputs - 1
    specs = [spec for spec in model.cache_specs() if isinstance(spec, KVSpec)]
    sizes = [each.sizes for each in modules(model, Experts)]
    unchosen = sum(
        3 * (experts - top_k) * hidden * inner for experts, top_k, hidden, inner in sizes
    )
    layer_weights = sum(leaf.size for leaf in jax.tree.leaves(model.layers)) - unchosen
    pairs = (ends**2 - shared**2).sum() / 2 + shared**2 / 2
    operations = 2 * layer_weights * (shared + (ends - shared).sum())
    operations += 2 * dims.vocab * dims.hidden * outputs.sum()
    operations += (
        2 * pairs * sum(s.heads * (s.head_dim + (s.latent_dim or s.head_dim)) for s in specs)
    )
    cached = sum(s.kv_heads * s.head_dim * (1 if s.latent_dim else 2) for s in specs)
    token_bytes = cached * jax.numpy.dtype(race.DTYPE).itemsize
    read = (outputs * (prompts - shared + outputs / 2)).sum() + outputs.max() * shared
    weights = sum(leaf.size for leaf in jax.tree.leaves(model)) - unchosen
    moved = outputs.max() * 2 * weights  # The checkpoints have 16 bits.
    moved += read * token_bytes
    ceilings, seconds = _best_ceilings(), outputs.sum() / tokens_per_s
    return (
        f"jaxllm uses {operations / ceilings.flops / seconds:.0%} of {ceilings.flops / 1e9:.0f} "
        f"GFLOP/s and {moved / ceilings.bytes_per_s / seconds:.0%} of "
        f"{ceilings.bytes_per_s / 1e9:.0f} GB/s"
    )
