"""Decides which slots hold the states of a model's recurrent layers.

A state sums up all the tokens before it, so the prefix cache can serve a prefix only where one was
saved. A running sequence updates a slot of its own. Saving costs no step and no copy: a chunk is
cut into segments, and the one that ends at the position to save writes to a spare slot.
"""

import dataclasses
from collections import OrderedDict

import numpy as np

from jaxllm.scheduler.config import SchedulerConfig
from jaxllm.scheduler.pages import PageAllocator, PageKey
from jaxllm.scheduler.sequence import Ints, Sequence


@dataclasses.dataclass
class _Prefill:
    """Tracks a row from its admission until its last planned state is saved."""

    borrowed: int | None  # The saved state that it goes on from, in place of its own slot's.
    # The positions at which to save, and whether another sequence is known to share each.
    wanted: dict[int, bool]
    saving: dict[int, int] = dataclasses.field(default_factory=dict)  # This step's, with slots.


class StateManager:
    """Gives each running sequence its slots, and keeps saved states in the remaining ones."""

    def __init__(self, config: SchedulerConfig) -> None:
        self._config, self.allocator = config, PageAllocator(config.state_slots)
        self._history = config.state_history
        # A row's state at position p is in column p % history. Most rows have one slot in all.
        self._own = np.zeros((config.max_seqs, self._history), np.int32)
        self._prefills: dict[int, _Prefill] = {}
        # For each row with a draft: its length without that, and a spare slot for the state after
        # each token of its run.
        self._drafts: dict[int, tuple[int, list[int]]] = {}
        self._running = 0
        # The states that were shared most recently. Those saved on a guess are evicted first.
        self._shared: OrderedDict[PageKey, None] = OrderedDict()

    def longest_hit(self, seq: Sequence, most: int) -> int:
        """Returns the longest prefix with a saved state: `most` tokens, or fewer whole pages."""
        size, cached = self._config.page_size, self.allocator.cached
        if most % size and self._key(seq, most) in cached:
            return most
        names = seq.page_names(most // size, size)
        return next((n * size for n in range(len(names), 0, -1) if (0, names[n - 1]) in cached), 0)

    def has_room(self, seq: Sequence, hit: int) -> bool:
        allocator = self.allocator
        borrows_idle = hit > 0 and not allocator.users[allocator.cached[self._key(seq, hit)]]
        return allocator.reclaimable - borrows_idle >= (self._history if seq.steps_back else 1)

    def admit(self, seq: Sequence, row: int, hit: int) -> None:
        """Starts a sequence from the state that was saved after `hit` tokens, or from nothing."""
        borrowed = None
        if hit:
            self.allocator.share([borrowed := self.allocator.cached[key := self._key(seq, hit)]])
            if not seq.is_beam:
                self._mark_shared(key)
        self._own[row] = [
            self.allocator.allocate() for _ in range(self._history if seq.steps_back else 1)
        ]
        self._prefills[row] = _Prefill(borrowed, {})
        self._running += 1

    def plan_to_save(self, seq: Sequence, row: int, length: int, *, shared: bool) -> None:
        """Plans to save a new row's state after the whole pages among its first `length` tokens."""
        position, wanted = length - length % self._config.page_size, self._prefills[row].wanted
        if position and not seq.steps_back:
            wanted[position] = wanted.get(position, False) or shared

    def set_chunk(self, seq: Sequence, row: int, start: int, stop: int) -> None:
        """Enters the states that tokens [start, stop) will save in the cache.

        It may be called again in the same step with an earlier stop.
        """
        if (prefill := self._prefills.get(row)) is None:
            return
        allocator = self.allocator
        self._cancel_saves(prefill, stop)
        for position, shared in prefill.wanted.items():
            if not start < position <= stop or position in prefill.saving:
                continue
            # A guess never takes the slot of a sequence that may yet be admitted.
            free_rows = self._config.max_seqs - self._running
            has_slot = allocator.reclaimable > 0 if shared else allocator.available > free_rows
            if has_slot and (key := self._key(seq, position)) not in allocator.cached:
                prefill.saving[position] = slot = allocator.allocate()
                allocator.publish(0, [key[1]], [slot])
                if shared:
                    self._mark_shared(key)

    def _cancel_saves(self, prefill: _Prefill, after: int) -> None:
        slots = [prefill.saving.pop(position) for position in [*prefill.saving] if position > after]
        self.allocator.retract(slots)
        self.allocator.release(slots)

    def _mark_shared(self, key: PageKey) -> None:
        if key not in self._shared:
            self.allocator.protect([key])
        self._shared[key] = None
        self._shared.move_to_end(key)
        # A quarter of the spare slots is left for guesses.
        if 4 * len(self._shared) > 3 * (self._config.state_slots - self._config.max_seqs):
            self.allocator.unprotect([self._shared.popitem(last=False)[0]])

    def _key(self, seq: Sequence, length: int) -> PageKey:
        return 0, seq.last_page_name(length, self._config.page_size)

    def free(self, seq: Sequence, row: int, computed: int) -> None:
        """Frees a row's slots. A beam's last state is saved, for the beams that go on from it."""
        own, prefill = self._own[row].tolist(), self._prefills.pop(row, None)
        if prefill:
            self._cancel_saves(prefill, 0)
        if prefill and prefill.borrowed is not None:
            self.allocator.release([prefill.borrowed])
        elif seq.is_beam and computed:
            self.allocator.publish(0, [self._key(seq, computed)[1]], own[:1])
        self.allocator.release([*dict.fromkeys(own)])
        self._running -= 1

    def allocate_draft(self, row: int, length: int, wanted: int) -> int:
        """Takes spare slots for a draft of up to `wanted` tokens. Returns how many tokens fit."""
        count = min(wanted, self.allocator.available - 1)
        if count <= 0 or row in self._prefills:
            return 0
        self._drafts[row] = length, [self.allocator.allocate() for _ in range(count + 1)]
        return count

    def shorten_draft(self, row: int, count: int) -> None:
        length, slots = self._drafts.pop(row)
        kept = count and count + 1
        self.allocator.release(slots[kept:])
        if kept:
            self._drafts[row] = length, slots[:kept]

    def roll_back(self, row: int, computed: int) -> None:
        """Makes the state after `computed` tokens the row's own, and frees its draft's others."""
        (length, slots), own = self._drafts.pop(row), self._own[row]
        if computed >= length:
            old = int(own[computed % self._history])
            own[own == old], slots[computed - length] = slots[computed - length], old
        self.allocator.release(slots)

    def take_segments(self, rows: Ints, starts: Ints, lengths: Ints, positions: Ints) -> Ints:
        """Turns a step's runs, each argument [runs], into `SchedulerOutput.state_segments`."""
        sources = np.where(positions > 0, self._own[rows, positions % self._history], -1)
        targets = self._own[rows, (positions + lengths) % self._history]
        runs = np.stack([starts, lengths, sources, targets, positions], axis=1, dtype=np.int32)
        special = lengths > 1
        if self._prefills:
            special |= np.isin(rows, [*self._prefills])
        if not special.any():
            return runs[:, :-1]
        cut = (self._cut(int(rows[n]), *runs[n].tolist()) for n in np.flatnonzero(special))
        segments = np.concatenate([runs[~special], *cut], dtype=np.int32)
        # A state is read at the position where it was written, so this puts writers first.
        return segments[np.argsort(segments[:, -1], kind="stable"), :-1]

    def _cut(
        self, row: int, start: int, length: int, source: int, target: int, position: int
    ) -> Ints:
        """Cuts a run wherever a state must be kept. Returns segments [n, 5], with positions."""
        end, own = position + length, self._own[row].tolist()
        stops = {end: target}
        if row in self._drafts:
            stops = dict(enumerate(self._drafts[row][1], position + 1))
        elif own[0] != own[1] and length > 1:
            stops[end - 1] = own[(end - 1) % self._history]
        if prefill := self._prefills.get(row):
            stops |= prefill.saving
            if prefill.borrowed is not None:
                self.allocator.release([source := prefill.borrowed])
            prefill.borrowed = prefill.saving.pop(end, None)
            self.allocator.release([*prefill.saving.values()])
            prefill.saving.clear()
            if prefill.borrowed is None and max(prefill.wanted, default=0) <= end:
                del self._prefills[row]
        segments = []
        for stop, slot in sorted(stops.items()):
            segments.append((start, stop - position, source, slot, position))
            start, source, position = start + stop - position, slot, stop
        return np.array(segments, np.int32)
