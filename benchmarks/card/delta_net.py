"""Times a layer of the gated delta net and one of Mamba-2, with the Mosaic kernels and with XLA."""

import time
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.card.machine import Machine, delta_nets
from benchmarks.card.report import Result
from benchmarks.timing import normal
from pallas_kernels.delta_net import DeltaNet, reference

_CALLS = 8
# Each step is (sequences, tokens of each). A lone prompt has the fewest programs to run at once.
_STEPS = (64, 1), (1, 1), (1, 2048), (4, 512), (64, 32)


def time_steps(machine: Machine) -> Iterator[Result]:
    """Yields the microseconds of decode and prefill steps, beside those of moving the states."""
    nets = delta_nets(machine.hardware, small=machine.small)
    for seqs, length in ((2, 1),) if machine.small else _STEPS:
        result: Result = {"sequences": seqs, "tokens_each": length}
        for name, net in nets.items():
            result[f"{name}_us"] = 1e6 * _seconds(net, seqs, length, machine.dtype)
        for ending in "", "_mamba":
            moved = 2 * seqs * nets[f"xla{ending}"].spec.state_bytes
            result[f"roofline{ending}_us"] = 1e6 * moved / machine.ceilings.bytes_per_s
        yield result


def _seconds(net: DeltaNet, seqs: int, length: int, dtype: str) -> float:
    spec, tokens = net.spec, seqs * length
    segments = np.array([(n * length, length, n, n) for n in range(seqs)], np.int32)
    form = net.form_for(segments, tokens)
    inputs = reference.random_inputs(np.random.default_rng(0), spec, tokens, dtype)
    taps = normal(spec.taps_shape, "float32")
    given = jax.device_put((taps, inputs, form.list_work(segments, tokens)))
    state = jax.tree.map(jnp.zeros_like, net.state_type(seqs))
    run, times = jax.jit(form.run, donate_argnums=0), []
    for _ in range(3):  # The first round compiles.
        begun = time.perf_counter()
        for _ in range(_CALLS):
            _, state = run(state, *given)
        jax.block_until_ready(state)
        times.append(time.perf_counter() - begun)
    return min(times) / _CALLS
