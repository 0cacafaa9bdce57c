"""Applies masks, biases, penalties and processors to a step's logits before sampling."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxllm.runner.step import tables
from jaxllm.sampling import edits
from jaxllm.sampling.processors import Processor, identity, process
from jaxllm.scheduler.config import SchedulerConfig
from jaxllm.scheduler.sequence import Ints, Sequence
from jaxllm.structured.masks import Mask, mask_bytes
from pallas_kernels.compiling import jit

_KEPT_PROCESSORS = 256
_DRAFT_COLUMNS = 16  # Drafts are padded to a multiple of this, so that few programs are compiled.

_apply_masks = jit(edits.apply_masks, donate_argnums=0)
_penalise = jit(edits.penalise, donate_argnums=0)


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class LogitsOptions:
    """Holds a request's changes to the logits, and the logprobs that it wants reported."""

    bias: tables.Entries | None = None
    penalties: tuple[float, float, float] | None = None  # Repetition, frequency and presence.
    processors: tuple[Processor, ...] = ()
    top: int | None = None  # How many of the best tokens are reported; None for no report.
    named: tuple[int, ...] = ()  # Tokens that are reported too.
    entropy: bool = False  # Whether the report has that.

    @property
    def changes_logits(self) -> bool:
        return bool(self.bias or self.penalties or self.processors)


class LogitsEdit(NamedTuple):
    """Holds the masks and logits options for one sampled position.

    Its sequence's tokens, and then `drafted`, must be all the earlier ones.
    """

    seq: Sequence
    logits_options: LogitsOptions
    mask: Mask | None = None
    grammar: Mask | None = None  # The part of the mask that raw logprobs reflect.
    drafted: tuple[int, ...] = ()


LogitsEdits = dict[int, LogitsEdit]  # Keyed by the row in a step's logits.


def options_of(edits: LogitsEdits) -> set[LogitsOptions]:
    """Returns the distinct options. Most steps have few, so asking those beats asking each row."""
    return set(map(operator.attrgetter("logits_options"), edits.values()))


def edits_with(
    edits: LogitsEdits, kinds: set[LogitsOptions], test: Callable[[LogitsOptions], object]
) -> LogitsEdits:
    """Returns the edits whose options pass a test. `kinds` are all their options."""
    passed = set(filter(test, kinds))
    return (
        edits if passed == kinds else {i: e for i, e in edits.items() if e.logits_options in passed}
    )


class LogitsEditor:
    """Edits a step's logits, and keeps the token histories that the edits need on the device."""

    def __init__(
        self, limits: SchedulerConfig, vocab: int, where: jax.sharding.Sharding, fixed_order: bool
    ) -> None:
        rows, self._fixed_order = limits.max_seqs, fixed_order
        # These programs hold users' functions, so they must go with the engine.
        self._program = functools.lru_cache(_KEPT_PROCESSORS)(_program)
        self._sizes, self._where = (rows, vocab, limits.max_model_len), where
        self.release()

    def release(self) -> None:
        """Frees the histories on the device. They are uploaded again when an edit needs them."""
        rows, vocab, length = self._sizes
        self._tallies = tables.SequenceTable((rows, vocab), tables.PENALTY_COUNTS, self._where)
        self._tokens = tables.SequenceTable((rows, length), tables.TOKENS_PLUS_ONE, self._where)

    def close(self) -> None:
        self._program.cache_clear()

    def edited(self, logits: jax.Array, edits: LogitsEdits) -> jax.Array:
        """Applies masks, biases, penalties and processors to logits [rows, vocabulary], in order.

        The logits may be donated, so the caller must use only the result.
        """
        logits = masked(logits, {i: e.mask for i, e in edits.items() if e.mask is not None})
        kinds = options_of(edits)
        if any(each.bias for each in kinds):
            biases = {i: e.logits_options.bias for i, e in edits.items() if e.logits_options.bias}
            logits = tables.add_entries(logits, biases)
        if any(each.penalties for each in kinds):
            logits = self._penalised(logits, edits_with(edits, kinds, lambda each: each.penalties))
        if any(each.processors for each in kinds):
            logits = self._processed(logits, edits_with(edits, kinds, lambda each: each.processors))
        return logits

    def _penalised(self, logits: jax.Array, edits: LogitsEdits) -> jax.Array:
        rows = np.zeros(len(logits), np.int32)
        penalties = np.tile(np.array([1, 0, 0], np.float32), (len(logits), 1))
        sequences, options, *_ = zip(*edits.values(), strict=True)
        indices, kinds = np.fromiter(edits, np.int32), {*options}
        rows[indices] = np.array([seq.row for seq in sequences])
        penalties[indices] = [each.penalties for each in (options if len(kinds) > 1 else kinds)]
        tallies = self._tallies.updated(sequences)
        result: jax.Array = _penalise(
            logits, tallies, rows, penalties, _drafted(edits, len(logits))
        )
        return result

    def _processed(self, logits: jax.Array, edits: LogitsEdits) -> jax.Array:
        """Applies the logits processors, in each request's order.

        Rows that have the same function at the same place in their lists share one call.
        """
        tokens = self._tokens.updated(edit.seq for edit in edits.values())
        drafted = _drafted(edits, len(logits))
        groups: dict[tuple[int, int], list[int]] = {}
        for index, edit in edits.items():
            for stage, processor in enumerate(edit.logits_options.processors):
                groups.setdefault((stage, identity(processor)), []).append(index)
        for (stage, _), indices in sorted(groups.items()):
            width = len(logits) if indices[1:] or self._fixed_order else 1
            members = np.full((4, width), len(logits), np.int32)
            for column, index in enumerate(indices):
                seq = edits[index].seq
                members[:, column] = np.array([index, seq.row, len(seq), len(seq.prompt)])
            processor = edits[indices[0]].logits_options.processors[stage]
            leaves, structure = jax.tree.flatten(processor)
            logits = self._program(structure)(logits, leaves, tokens, members, drafted)
        return logits


def _program(structure: Any) -> Any:
    """Compiles the processors with this structure, which holds the user's function.

    The program takes only their leaves, since JAX keeps the structures of arguments for good.
    """

    def process_leaves(logits: jax.Array, leaves: list[Any], *others: Any) -> jax.Array:
        return process(logits, structure.unflatten(leaves), *others)

    return jit(process_leaves, donate_argnums=0)


def _drafted(edits: LogitsEdits, rows: int) -> Ints | None:
    """Lays out the draft tokens before each row, if any, as [rows, width] padded with -1."""
    if not (longest := max(map(len, map(operator.attrgetter("drafted"), edits.values())))):
        return None
    drafted = np.full((rows, -(-longest // _DRAFT_COLUMNS) * _DRAFT_COLUMNS), -1, np.int32)
    for row, edit in edits.items():
        drafted[row, : len(edit.drafted)] = edit.drafted
    return drafted


def masked(logits: jax.Array, masks: dict[int, Mask]) -> jax.Array:
    """Rules out the masked tokens in logits [rows, vocabulary], which may be donated."""
    if masks:
        bits = np.full((len(logits), mask_bytes(logits.shape[1])), 255, np.uint8)
        for row, mask in masks.items():
            bits[row] = mask
        logits = _apply_masks(logits, bits.view(np.uint32))
    return logits
