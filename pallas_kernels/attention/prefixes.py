"""Finds the sequences of a step that start with the same pages, so that those are read together.

The scheduler makes such sequences neighbours. A backend attends all of a group's tokens to its
prefix at once, and merges each token's result with that over the rest of its own context.
"""

import itertools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pallas_kernels.attention.base import AttentionSpec, Ints, Queries

_MIN_POSITIONS = 64  # A shorter prefix costs more to merge than it saves.
_LEVELS = 4  # So many prefixes within prefixes are tried, such as a system prompt and a question.


class SharedPrefixes(NamedTuple):
    """Describes a step's groups of sequences. A sequence is in one at most."""

    # Each group as one run whose position is its prefix's length, so that its tokens see all of it.
    groups: Queries
    lengths: Ints  # [runs]: the length of each run's shared prefix, in whole pages, or 0.

    @property
    def saved_positions(self) -> int:
        """Counts the positions that need not be read, if each prefix is read once."""
        return int(self.lengths.sum(dtype=np.int64) - self.groups.position.sum(dtype=np.int64))

    def only(self, kept: NDArray[np.bool_], queries: Queries) -> "SharedPrefixes":
        """Dissolves the groups that are not kept [groups]."""
        group = np.searchsorted(self.groups.start, queries.start, side="right") - 1
        return SharedPrefixes(Queries(*np.array(self.groups)[:, kept]), self.lengths * kept[group])

    def saves_half_of(self, queries: Queries) -> bool:
        contexts = (queries.position + queries.length).sum(dtype=np.int64)
        return bool(2 * self.saved_positions >= contexts)


def can_share(spec: AttentionSpec) -> bool:
    """Sharing needs whole prefixes, contexts that may be split, and one run for each sequence."""
    return spec.causal and not (spec.window or spec.fixed_order or spec.extra_runs)


def shared_prefixes(
    spec: AttentionSpec, queries: Queries, tables: Ints | None, longest_run: int | None = None
) -> SharedPrefixes | None:
    """Returns the groups among runs of up to `longest_run` tokens, or None if there are none."""
    if tables is None or not can_share(spec):
        return None
    heads = tables[queries.row, 0]
    if not (linked := heads[1:] == heads[:-1]).any():
        return None
    before = queries.position // spec.page_size
    if longest_run is not None:
        before = before * (queries.length <= longest_run)
    links = np.minimum(before[1:], before[:-1]) * linked  # Pages in common with the next run.
    pages = tables[queries.row, : links.max()]
    differs = np.pad(pages[1:] != pages[:-1], ((0, 0), (0, 1)), constant_values=True)
    links = np.minimum(links, differs.argmax(axis=1)) * spec.page_size
    links[links < _MIN_POSITIONS] = 0
    if not (found := _groups(links.tolist(), 0, len(links), _LEVELS)[1]):
        return None
    lengths, (first, last, size) = np.zeros_like(queries.row), np.array(found, np.int32).T
    for its_first, its_last, its_size in found:
        lengths[its_first : its_last + 1] = its_size
    tokens = queries.start[last] + queries.length[last] - queries.start[first]
    return SharedPrefixes(Queries(queries.start[first], tokens, size, queries.row[first]), lengths)


def _groups(
    links: list[int], first: int, last: int, levels: int
) -> tuple[int, list[tuple[int, int, int]]]:
    """Divides the runs from `first` to `last` into the groups that save the most positions.

    Returns that saving, and each group's first run, last run and length of prefix.
    """
    if first == last:
        return 0, []
    common = min(links[first:last])
    cuts = [n for n in range(first, last) if links[n] == common]
    saving, groups = 0, []
    if levels and len(cuts) < last - first:
        for before, end in itertools.pairwise([first - 1, *cuts, last]):
            more, its_groups = _groups(links, before + 1, end, levels - 1)
            saving += more
            groups += its_groups
    together = common * (last - first)
    return (together, [(first, last, common)]) if together > saving else (saving, groups)
