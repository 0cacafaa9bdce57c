"""Tracks which LoRA adapter is in which of the device's slots."""

from collections import OrderedDict
from collections.abc import Collection

from jaxllm.scheduler.sequence import Adapter


class AdapterSlots:
    """Assigns adapters to slots, and counts the running sequences that use each slot.

    An idle slot keeps its adapter until another adapter needs the slot.
    """

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self.slot_of: OrderedDict[Adapter, int] = OrderedDict()  # The least recently used first.
        self._users = [0] * slots
        self.loads: dict[int, Adapter] = {}  # The adapters that the next step must load, by slot.
        self.pinned: Collection[Adapter] = ()  # These give up their slots last.

    def has_room(self, adapter: Adapter | None) -> bool:
        """Returns whether a sequence with this adapter could start running now."""
        return adapter is None or adapter in self.slot_of or not all(self._users)

    def acquire(self, adapter: Adapter | None) -> int:
        """Counts one more user of an adapter, and returns its slot, or -1 for no adapter.

        If all slots are filled, a new adapter replaces the idle one that was least recently used.
        Check `has_room` first.
        """
        if adapter is None:
            return -1
        if adapter not in self.slot_of:
            slot = len(self.slot_of)
            if slot == self._slots:
                idle = (each for each, its in self.slot_of.items() if not self._users[its])
                slot = self.slot_of.pop(min(idle, key=self.pinned.__contains__))
            self.slot_of[adapter], self.loads[slot] = slot, adapter
        self.slot_of.move_to_end(adapter)
        self._users[self.slot_of[adapter]] += 1
        return self.slot_of[adapter]

    def release(self, adapter: Adapter | None) -> None:
        if adapter is not None:
            self._users[self.slot_of[adapter]] -= 1
