"""Packs a `SchedulerOutput` into the one int32 buffer that goes to the device each step."""

import dataclasses
import functools
import itertools
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import numpy as np

from jaxllm.sampling import settings
from jaxllm.scheduler.output import SchedulerOutput
from jaxllm.scheduler.sequence import Ints
from pallas_kernels.attention import PagedAttention, Queries
from pallas_kernels.delta_net import DeltaNet
from pallas_kernels.lora import GroupedProduct

A = TypeVar("A", Ints, jax.Array)
# A backend mixes a layer's tokens. Each has `work_size`, `list_work`, `forms` and `form_for`.
Backend = PagedAttention | DeltaNet

# A draw is the sampler's input for one row. Its columns are the index of the token whose logits are
# used, the row that takes the result, the new token's position, and then the sampling settings.
DRAW_TOKEN, DRAW_ROW, DRAW_POSITION, DRAW_WORDS = range(4)


class PackedStep(NamedTuple, Generic[A]):
    """Views of the buffer. Padding has row `max_seqs` and slot -1, so its writes are dropped."""

    token_ids: A  # [tokens]
    positions: A  # [tokens]
    rows: A  # [tokens]
    num_tokens: A  # [1]: how many tokens are real.
    draws: A  # [max_draws, DRAW_WORDS + words]
    lora_tiles: A  # The adapters' work list, which is empty without adapters.
    rope_shifts: A  # [3, tokens] for M-RoPE, and otherwise [0, tokens].
    slot_mappings: list[A]  # [tokens] for each KV cache group.
    work_lists: list[A]  # One for each backend.


@dataclasses.dataclass(frozen=True)
class Packing:
    """The buffer's layout for one token bucket."""

    backends: tuple[Backend, ...]
    lora_product: GroupedProduct | None
    tokens: int
    groups: int
    max_seqs: int
    max_draws: int
    mrope: bool = False

    @functools.cached_property
    def _edges(self) -> list[int]:
        sizes = [self.tokens] * 3 + [1, self.max_draws * (DRAW_WORDS + settings.WORDS)]
        sizes.append(self.lora_product.work_size(self.tokens) if self.lora_product else 0)
        sizes += [3 * self.tokens * self.mrope, *[self.tokens] * self.groups]
        sizes += [backend.work_size(self.tokens) for backend in self.backends]
        return list(itertools.accumulate(sizes, initial=0))

    @property
    def size(self) -> int:
        return self._edges[-1]

    def unpack(self, buffer: A) -> PackedStep[A]:
        """Views buffer [size], on the host or on the device."""
        parts: Any = (buffer[start:stop] for start, stop in itertools.pairwise(self._edges))
        ids, positions, rows, count, draws, tiles, shifts, *lists = parts
        draws, shifts = draws.reshape(self.max_draws, -1), shifts.reshape(-1, self.tokens)
        slots, work = lists[: self.groups], lists[self.groups :]
        return PackedStep(ids, positions, rows, count, draws, tiles, shifts, slots, work)

    def blank(self) -> Ints:
        """Returns a step of padding alone, in a new array: the last may still be in transfer."""
        return self._blank.copy()

    @functools.cached_property
    def _blank(self) -> Ints:
        buffer = np.zeros(self.size, np.int32)
        fields = self.unpack(buffer)
        fields.rows[:] = fields.draws[:, DRAW_ROW] = self.max_seqs
        for slots in fields.slot_mappings:
            slots[:] = -1
        return buffer

    def with_last_forms(self, kind: type[Backend]) -> "Packing":
        """Returns the layout in which backends of one kind have their special form, if any."""
        forms = (b.forms(self.tokens)[-1] if isinstance(b, kind) else b for b in self.backends)
        return dataclasses.replace(self, backends=tuple(forms))

    def for_step(self, scheduled: SchedulerOutput[Any]) -> "Packing":
        """Returns the layout with the forms of the backends that suit this step."""
        forms = tuple(self._form(each, scheduled) for each in self.backends)
        return self if forms == self.backends else dataclasses.replace(self, backends=forms)

    def _form(self, backend: Backend, scheduled: SchedulerOutput[Any]) -> Backend:
        view = self._view(backend, scheduled)
        if scheduled.pictured and isinstance(backend, PagedAttention) and backend.spec.two_way:
            # Published models need only the first of these two forms.
            usual, extra = self.tokens // 16, len(view[0].start) - len(scheduled.run_starts)
            return backend.with_extra_runs(usual if max(extra, 1) <= usual else self.tokens)
        return backend.form_for(*view)

    def _view(
        self, backend: Backend, scheduled: SchedulerOutput[Any], shifts: Any = 0
    ) -> tuple[Any, ...]:
        """Describes a step as a backend's `form_for` and `list_work` take it."""
        if isinstance(backend, DeltaNet):
            return scheduled.state_segments, self.tokens
        starts = scheduled.run_starts
        positions = scheduled.positions[starts] + shifts
        queries = Queries(starts, scheduled.run_lengths, positions, scheduled.run_rows)
        if scheduled.pictured and backend.spec.two_way:
            queries = queries.with_two_way(_view_tokens(scheduled))
        # Backends find shared prefixes from the first group, which keeps the most pages.
        return queries, self.tokens, scheduled.block_tables[0]

    def pack(self, scheduled: SchedulerOutput[Any], shifts: Any = 0) -> Ints:
        """Fills a buffer. Attention sees each run as if it came shifts [runs] positions later."""
        buffer = self.blank()
        fields = self.unpack(buffer)
        self._fill_tokens(fields, scheduled)
        for work, backend in zip(fields.work_lists, self.backends, strict=True):
            work[:] = self._work_list(backend, scheduled, shifts)
        return buffer

    def pack_burst(self, steps: list[SchedulerOutput[Any]], buffers: Ints) -> None:
        """Fills buffers [any, size] as `pack` would for consecutive decode steps, then blanks."""
        buffers[:] = self._blank
        for scheduled, buffer in zip(steps, buffers, strict=False):
            self._fill_tokens(self.unpack(buffer), scheduled)
        places = itertools.pairwise(self._edges[-1 - len(self.backends) :])
        for backend, (start, stop) in zip(self.backends, places, strict=True) if steps else ():
            buffers[: len(steps), start:stop] = self._work_lists(backend, steps)

    def _work_list(
        self, backend: Backend, scheduled: SchedulerOutput[Any], shifts: Any = 0
    ) -> Ints:
        return backend.list_work(*self._view(backend, scheduled, shifts))

    def _work_lists(self, backend: Backend, steps: list[SchedulerOutput[Any]]) -> Any:
        """Returns a backend's work lists [steps, work size] for consecutive decode steps.

        Listing is the host's largest cost. From step to step, a list's positions grow by one and
        the rest stays, until a sequence leaves or a context is divided anew. Such a change lasts,
        so if the last list shows none, those before it follow from the first two.
        """
        listed = functools.cache(lambda n: self._work_list(backend, steps[n]))
        if (last := len(steps) - 1) > 2:
            growth = listed(1) - listed(0)
            lists = listed(0) + np.arange(len(steps), dtype=np.int32)[:, None] * growth
            if np.array_equal(lists[last], listed(last)):
                return lists
        return [*map(listed, range(len(steps)))]

    def _fill_tokens(self, fields: PackedStep[Ints], scheduled: SchedulerOutput[Any]) -> None:
        """Fills all of a buffer but the backends' work lists."""
        count = len(scheduled.token_ids)
        fields.num_tokens[0] = count
        fields.token_ids[:count] = scheduled.token_ids
        fields.positions[:count] = scheduled.positions
        fields.rows[:count] = scheduled.rows
        if self.mrope and scheduled.rope_shifts is not None:
            fields.rope_shifts[:, :count] = scheduled.rope_shifts
        for group, slots in enumerate(fields.slot_mappings):
            slots[:count] = scheduled.slot_mappings[group]
        _fill_draws(fields.draws, scheduled)
        if self.lora_product:
            fields.lora_tiles[:] = self.lora_product.list_work(scheduled.adapter_slots, self.tokens)


def _view_tokens(scheduled: SchedulerOutput[Any]) -> Ints:
    """Returns the range [start, stop) of the step's tokens that each view has: [views, 2]."""
    found = []
    for run, seq in scheduled.pictured.items():
        start, stop, shift = scheduled.span_of(run)
        views = seq.images.within(start, stop)
        found += [(max(each.start, start) + shift, each.stop + shift) for each in views]
    return np.array(found, np.int32).reshape(-1, 2)


def _fill_draws(draws: Ints, scheduled: SchedulerOutput[Any]) -> None:
    draws = draws[: len(scheduled.sampled)]
    draws[:, DRAW_TOKEN] = scheduled.sampled_tokens
    draws[:, DRAW_ROW] = scheduled.rows[scheduled.sampled_tokens]
    draws[:, DRAW_POSITION] = scheduled.positions[scheduled.sampled_tokens] + 1
    draws[:, DRAW_WORDS:] = scheduled.sampling
