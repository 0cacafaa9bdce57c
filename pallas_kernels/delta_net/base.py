"""The interface of every gated delta net, and the layout of its states.

Each token's Q, K and V pass through a short causal convolution and SiLU, and Q and K are scaled to
unit length. Each value head has a matrix S [key_dim, value_dim], and each token does this to it:

    S *= exp(log_decay)
    S += outer(k, beta * (v - k @ S))
    output = q @ S / sqrt(key_dim)

Mamba-2 is this without the correction, `k @ S`. Its C, B and x are Q, K and V, and its time step is
beta. It scales neither Q, K nor the output. Its convolution has a bias, and each head passes a
multiple of V straight on:

    S *= exp(log_decay)
    S += outer(k, beta * v)
    output = q @ S + skip * v

A state is those matrices and the convolution's last inputs. States live in numbered slots.

The host describes a step as segments [n, 4] of (start, length, source, target). A segment takes the
state in slot `source`, or zeros if that is negative, through the step's tokens [start, start +
length), and leaves the result in slot `target`. So going on from a saved state needs no copy.
Segments take effect in the order given, and one may read what an earlier one wrote. A slot
that several sequences read is not written after any of them has.
"""

import abc
import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from pallas_kernels.attention.base import Ints, expand

START, LENGTH, SOURCE, TARGET = range(4)
EPSILON = 1e-6  # This is added to the squared lengths of Q and K.
MOSAIC_DIM = 128  # The Mosaic kernels need keys this wide: one has a thread for each channel.
BIAS, SKIP = -2, -1  # In Mamba-2, these columns follow the convolution's taps.


@dataclasses.dataclass(frozen=True)
class DeltaNetSpec:
    """The sizes of a recurrent layer. Neighbouring value heads share a key head."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int
    corrects: bool = True  # False for Mamba-2.

    @property
    def first_value(self) -> int:
        """The first channel of V."""
        return 2 * self.key_heads * self.key_dim

    @property
    def channels(self) -> int:
        """The width of a token's Q, K and V, end to end."""
        return self.first_value + self.value_heads * self.value_dim

    @property
    def taps_shape(self) -> tuple[int, int]:
        return self.channels, self.conv_width + (0 if self.corrects else 2)

    @property
    def state_bytes(self) -> int:
        matrices = self.value_heads * self.key_dim * self.value_dim
        return 4 * (matrices + (self.conv_width - 1) * self.channels)


class DeltaNetInputs(NamedTuple):
    qkv: jax.Array  # [tokens, channels], of any float type. The others are float32.
    log_decay: jax.Array  # [tokens, value_heads]
    beta: jax.Array  # [tokens, value_heads]


class State(NamedTuple):
    """One layer's float32 states: the last inputs of the convolution, and the matrices."""

    conv: jax.Array  # [slots, (conv_width - 1) * channels]
    matrices: jax.Array  # [slots, value_heads * key_dim * value_dim]


@dataclasses.dataclass(frozen=True)
class DeltaNet(abc.ABC):
    """The base class of backends. Like an attention backend, one holds no arrays.

    Its work list has two parts. The ordered segments come first. Then come the singles, which are
    segments of one token that no other depends on, and so run all at once. Every decoding sequence
    is one. They are in the order of their tokens. Unused entries have the length 0.
    """

    spec: DeltaNetSpec
    max_seqs: int
    fixed_order: bool = False  # A token's rounding does not depend on the rest of its step.
    # This marks the form for steps of singles alone, whose work list has no other part.
    only_singles: bool = dataclasses.field(default=False, kw_only=True)

    def state_type(self, slots: int) -> State:
        spec = self.spec
        conv = (spec.conv_width - 1) * spec.channels
        widths = conv, spec.value_heads * spec.key_dim * spec.value_dim
        return State(*(jax.ShapeDtypeStruct((slots, n), "float32") for n in widths))  # type: ignore[arg-type]

    def forms(self, tokens: int) -> list["DeltaNet"]:
        """Lists this backend, then any special form for a bucket's steps of singles alone."""
        return [self]

    def form_for(self, segments: Ints, tokens: int) -> "DeltaNet":
        """Returns the backend among `forms` that runs this step."""
        first, *special = self.forms(tokens)
        # Lengths settle most steps with prompts. In the special form, `list_work` does not search.
        suits = special and (segments[:, LENGTH] == 1).all() and self._are_singles(segments).all()
        return special[0] if suits else first

    def temporary_bytes(self, tokens: int) -> int:
        """Bounds the memory that `run` uses, beyond a few arrays shaped like its inputs."""
        return 0

    def chunk(self, tokens: int) -> int:
        """Returns the most tokens of an ordered segment. The host cuts longer ones."""
        return tokens

    def work_size(self, tokens: int) -> int:
        ordered = 0 if self.only_singles else self._ordered_size(tokens)
        return ordered + 4 * min(tokens, self.max_seqs)

    def list_work(self, segments: Ints, tokens: int) -> Ints:
        """Builds on the host the work list for a step that is padded to `tokens`."""
        work, edge = np.zeros(self.work_size(tokens), np.int32), 0
        if not self.only_singles:
            singles, edge = self._are_singles(segments), self._ordered_size(tokens)
            self._list_ordered(work[:edge], segments[~singles], tokens)
            segments = segments[singles]
        work[edge : edge + segments.size] = segments[np.argsort(segments[:, START])].reshape(-1)
        return work

    def _ordered_size(self, tokens: int) -> int:
        return 4 * tokens

    def _list_ordered(self, work: Ints, segments: Ints, tokens: int) -> None:
        """Describes the ordered segments in their part of the work list, which holds zeros."""
        if len(segments):
            pieces = _cut(segments, self.chunk(tokens))
            work[: pieces.size] = pieces.reshape(-1)

    def _are_singles(self, segments: Ints) -> np.ndarray:
        _, length, source, target = segments.T
        handed_on = source[(source != target) & (source >= 0)]
        return (length == 1) & ~np.isin(target, handed_on) if len(handed_on) else length == 1  # type: ignore[no-any-return]

    @abc.abstractmethod
    def run(
        self, state: State, taps: jax.Array, inputs: DeltaNetInputs, work: jax.Array
    ) -> tuple[jax.Array, State]:
        """Returns float32 outputs [tokens, value_heads, value_dim], and the updated states.

        `taps` [channels, conv_width] are the convolution's weights, the oldest input's first.
        Mamba-2 has two more columns: each channel's bias, and for V's channels their head's skip.
        The outputs for padding are undefined, and slots that no segment reads may hold anything.
        """


def _cut(segments: Ints, size: int) -> Ints:
    """Cuts segments into pieces of at most `size` tokens. Later pieces update their target."""
    owner, index = expand(-(-segments[:, LENGTH] // size))
    pieces = segments[owner]
    pieces[:, START] += index * size
    pieces[:, LENGTH] = np.minimum(pieces[:, LENGTH] - index * size, size)
    pieces[:, SOURCE] = np.where(index, pieces[:, TARGET], pieces[:, SOURCE])
    return pieces
