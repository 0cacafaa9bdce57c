"""Counts the work of prefill attention. It runs on a simulated card with SIMULATOR_PROFILE=1."""

import dataclasses

import jax

from benchmarks.card.machine import attention_spec
from jaxllm.runner.devices.hardware import Hardware
from pallas_kernels.attention.mma import MmaAttention
from pallas_kernels.attention.reference import TOLERANCE, Case
from tests.simulator.counters import counts

_BUCKET = 2048


def passes_for_each_mma(shape: str = "llama-3.1-8b", prompt: int = 512) -> float:
    """Counts the passes over shared memory's banks for each `mma`, in a bucket of prompts.

    The count is the same for every prompt and key-value head, so one of each runs, in the whole
    bucket's tiling. A T4's `mma` does half the work of a later card's. TMA's writes are left out.
    """
    card = Hardware.of(jax.devices()[0])
    spec, capability = attention_spec(shape, card.fast_dtype(None)), card.capability or 0
    tiling = MmaAttention(spec, capability, card.cores).plan(_BUCKET).tiling
    spec = dataclasses.replace(spec, kv_heads=1)
    case = Case.random(spec, [(prompt, prompt)], prompt)
    counts()
    error = case.error(MmaAttention(spec, capability, card.cores, tiling=tiling))
    if not error < TOLERANCE[spec.dtype]:
        raise ArithmeticError(f"Attention is off by {error:.2g}.")
    by_kernel = ((*name.partition(": "), count) for name, count in counts().items())
    own = {name: count for kernel, _, name, count in by_kernel if "paged_attention" in kernel}
    if not own:
        raise RuntimeError("Nothing was counted. Set SIMULATOR_PROFILE=1.")
    return own["shared passes"] / sum(own[name] for name in own if name.startswith("mma."))
