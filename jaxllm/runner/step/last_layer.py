"""Runs a step's last layer only for the tokens whose results are read.

The others need it just for their keys and values. So the layer first stores those of all tokens,
and then runs as a smaller step, for each sequence's sampled and wanted positions.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from jaxllm.runner.step.packing import Packing
from jaxllm.scheduler.output import SchedulerOutput
from jaxllm.scheduler.sequence import Ints
from pallas_kernels.attention.base import expand


class LastLayer(NamedTuple):
    """The smaller step."""

    buffer: Ints | None  # As `Packing` lays it out. It is None if no token is read.
    indices: Ints  # [its bucket]: each token's index in the whole step. Padding is out of range.


def last_layer(
    scheduled: SchedulerOutput[Any], packing: Packing, *, causal: bool
) -> LastLayer | None:
    """Packs the tokens that are read into a smaller bucket, or returns None if they do not fit."""
    spans = scheduled.prompt_spans
    edges = [span.index + n for span in spans for n in (0, len(span.positions) - 1)]
    read = np.sort(np.array([*scheduled.sampled_tokens, *edges], np.int32))
    # Each run keeps its tokens from the first that is read to the last.
    owners = np.searchsorted(scheduled.run_starts, read, side="right") - 1
    runs, firsts, counts = np.unique(owners, return_index=True, return_counts=True)
    lengths = (read[firsts + counts - 1] - read[firsts] + 1).astype(np.int32)
    if lengths.sum() > packing.tokens:
        return None
    indices = np.full(packing.tokens, np.iinfo(np.int32).max, np.int32)
    if not len(read):
        return LastLayer(None, indices)
    run, offset = expand(lengths)
    indices[: len(run)] = kept = read[firsts][run] + offset
    segments = scheduled.state_segments
    smaller = dataclasses.replace(
        scheduled,
        run_rows=scheduled.run_rows[runs],
        run_starts=np.cumsum(lengths, dtype=np.int32) - lengths,
        run_lengths=lengths,
        token_ids=scheduled.token_ids[kept],
        positions=scheduled.positions[kept],
        rows=scheduled.rows[kept],
        slot_mappings=scheduled.slot_mappings[:, kept],
        adapter_slots=scheduled.adapter_slots[kept],
        rope_shifts=None if scheduled.rope_shifts is None else scheduled.rope_shifts[:, kept],
        pictured={},  # A step with any token of a picture is never cut down.
        state_segments=None if segments is None else segments[:0],
        sampled=[],
        sampled_tokens=scheduled.sampled_tokens[:0],
        sampling=scheduled.sampling[:0],
    )
    # An encoder's run attends up to its own end, so for attention it moves to its prompt's end.
    shifts = (
        0
        if causal
        else (scheduled.run_starts + scheduled.run_lengths)[runs] - read[firsts] - lengths
    )
    return LastLayer(packing.pack(smaller, shifts), indices)
