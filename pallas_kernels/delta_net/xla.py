"""The gated delta net in plain XLA, which every CPU and card can run."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.attention.base import Ints
from pallas_kernels.delta_net import chunked
from pallas_kernels.delta_net.base import (
    LENGTH,
    SOURCE,
    START,
    TARGET,
    DeltaNet,
    DeltaNetInputs,
    State,
)


@dataclasses.dataclass(frozen=True)
class XlaDeltaNet(DeltaNet):
    """Loops over the ordered segments a chunk at a time, and then updates all the singles."""

    # A loop rules out a CUDA graph, so on a card the buckets up to this size also have a form
    # without one.
    decode_tokens: int = 0

    def forms(self, tokens: int) -> list[DeltaNet]:
        if self.fixed_order or tokens > self.decode_tokens:
            return [self]
        return [self, dataclasses.replace(self, only_singles=True)]

    def chunk(self, tokens: int) -> int:
        # Rounding depends on where a chunk starts, so a fixed order goes token by token.
        return 1 if self.fixed_order else min(tokens, chunked.CHUNK)

    def _are_singles(self, segments: Ints) -> np.ndarray:
        return np.zeros(len(segments), bool) if self.fixed_order else super()._are_singles(segments)

    def temporary_bytes(self, tokens: int) -> int:
        return self._ordered_bytes(tokens) + 3 * self.spec.state_bytes * min(tokens, self.max_seqs)

    def _ordered_bytes(self, tokens: int) -> int:
        """Bounds the memory that the ordered segments use."""
        spec, chunk = self.spec, self.chunk(tokens)
        a_chunk = 32 * chunk * spec.value_heads * (chunk + spec.key_dim + spec.value_dim)
        return a_chunk + 4 * spec.state_bytes

    def run(
        self, state: State, taps: jax.Array, inputs: DeltaNetInputs, work: jax.Array
    ) -> tuple[jax.Array, State]:
        tokens = len(inputs.qkv)
        ordered, singles = jnp.split(work, [len(work) - 4 * min(tokens, self.max_seqs)])
        singles = singles.reshape(-1, 4)
        if self.only_singles:  # The nth single is then the nth token.
            own = jax.tree.map(lambda each: each[: len(singles)], inputs)
            outputs, state = self.run_singles(state, taps, own, singles)
            return jnp.pad(outputs, ((0, tokens - len(singles)), (0, 0), (0, 0))), state
        outputs, state = self._run_ordered(state, taps, inputs, ordered)
        if self.fixed_order:
            return outputs, state
        places = jnp.where(singles[:, LENGTH] > 0, singles[:, START], tokens)
        own = jax.tree.map(lambda each: each.at[places].get(mode="clip"), inputs)
        new, state = self.run_singles(state, taps, own, singles)
        return outputs.at[places].set(new, mode="drop"), state

    def _run_ordered(
        self, state: State, taps: jax.Array, inputs: DeltaNetInputs, listed: jax.Array
    ) -> tuple[jax.Array, State]:
        spec, tokens, segments = self.spec, len(inputs.qkv), listed.reshape(-1, 4)
        offsets = jnp.arange(self.chunk(tokens))

        def one(index: jax.Array, carried: tuple[jax.Array, State]) -> tuple[jax.Array, State]:
            (outputs, state), (start, length, source, target) = carried, segments[index]
            places = jnp.where(offsets < length, start + offsets, tokens)
            own = jax.tree.map(lambda each: each.at[places].get(mode="clip"), inputs)
            after, new = chunked.advance(spec, taps, self._read(state, source), own, length)
            # Without the barrier, XLA would copy all the slots to read one while it writes one.
            after, new = lax.optimization_barrier((after, new))
            return outputs.at[places].set(new, mode="drop"), _write(state, target, after)

        outputs = jnp.zeros((tokens, spec.value_heads, spec.value_dim), jnp.float32)
        count = jnp.count_nonzero(segments[:, LENGTH])
        return lax.fori_loop(0, count, one, (outputs, state))  # type: ignore[no-any-return]

    def run_singles(
        self, state: State, taps: jax.Array, inputs: DeltaNetInputs, singles: jax.Array
    ) -> tuple[jax.Array, State]:
        """Takes each of singles [n, 4] through its own row of the inputs, which have n rows.

        Returns the outputs [n, value_heads, value_dim] and the updated states.
        """
        history, matrices = self._read(state, singles[:, SOURCE])
        window = jnp.concatenate([history, inputs.qkv[:, None]], axis=1)
        q, k, v = chunked.heads(self.spec, taps, jnp.unstack(window, axis=1))
        decay, beta = jnp.exp(inputs.log_decay)[..., None], inputs.beta[..., None]
        recalled, seen = (decay * (matrices * each[..., None]).sum(axis=2) for each in (k, q))
        u = beta * (v - recalled if self.spec.corrects else v)
        after = window[:, 1:], decay[..., None] * matrices + k[..., None] * u[:, :, None]
        outputs = seen + (q * k).sum(axis=2, keepdims=True) * u
        outputs = chunked.with_skip(self.spec, taps, v, outputs)
        after, outputs = lax.optimization_barrier((after, outputs))
        targets = jnp.where(singles[:, LENGTH] > 0, singles[:, TARGET], len(state.conv))
        return outputs, _write(state, targets, after)

    def _read(self, state: State, slots: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the states in slots [...] as `chunked.advance` takes them, or zeros for -1."""
        spec = self.spec
        conv, matrices = (
            jnp.where(slots[..., None] < 0, 0, each.at[slots].get(mode="clip")) for each in state
        )
        return (
            conv.reshape(*slots.shape, -1, spec.channels),
            matrices.reshape(*slots.shape, -1, spec.key_dim, spec.value_dim),
        )


def _write(state: State, slots: jax.Array, values: tuple[jax.Array, jax.Array]) -> State:
    """Undoes `_read`. Slots that are out of range are dropped."""
    pairs = zip(state, values, strict=True)
    return State(
        *(old.at[slots].set(new.reshape(*slots.shape, -1), mode="drop") for old, new in pairs)
    )
