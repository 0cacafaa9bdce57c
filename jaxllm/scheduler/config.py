"""Holds the scheduler's limits, and works out how many pages a sequence needs under them."""

import bisect
import dataclasses
import functools

from jaxllm._utils import request_limits


@dataclasses.dataclass(frozen=True)
class SchedulerConfig:
    max_seqs: int  # At most the largest bucket, so that every running sequence can advance.
    max_model_len: int  # A sequence of this length must fit the KV cache.
    pages_per_group: int  # This only sizes `total_pages`, which all KV cache groups share.
    page_size: int  # In tokens. A page is what vLLM calls a block.
    token_buckets: tuple[int, ...]  # The sizes that steps are padded to. The last is the budget.
    cheap_padding: int = 0  # Padding up to this many tokens costs less than one more step.
    prefix_caching: bool = True
    # Fewer tokens are computed again, which costs less than copying a page or waiting for a step.
    fewest_shared: int = 4
    whole_prompts: bool = False  # An encoder cannot take a prompt in chunks.
    # Its budget holds its longest prompt. A step of several ends here, as larger ones are slower.
    usual_tokens: int = 2**62
    adapter_slots: int = 0
    max_captured_rows: int = 2**62  # This bounds a step's padded tokens times its captured size.
    # LongRoPE rotates all the keys of a longer sequence differently, so one that grows past this
    # length is computed again.
    short_context: int | None = None
    # For each KV cache group, how many of a sequence's last positions it keeps. None keeps all.
    windows: tuple[int | None, ...] = (None,)
    state_slots: int = 0  # For recurrent layers: more than `max_seqs`, or 0 if there are none.
    # A rejected token may already have been computed, and the one before it must run again. So a
    # sequence that steps back keeps its recurrent states at this many last positions.
    state_history: int = 3
    mrope: bool = False  # Pictures move the rotary positions, as `PromptImages.rope_shifts` says.
    extra_draws: int = 0  # A step may sample this many more positions than `max_seqs`, for drafts.
    max_burst: int = (
        1  # The most decode steps that are scheduled at once; at most the token budget.
    )

    @property
    def steering_slots(self) -> int:
        """The most distinct steering vectors that the running sequences may have together."""
        return max(2 * self.max_seqs, request_limits.STEERING_ROWS)

    @property
    def max_draws(self) -> int:
        """The most positions that a step samples: one for each sequence and each draft token."""
        return self.max_seqs + self.extra_draws

    def most_captured(self, tokens: int) -> int:
        """Returns the size, in residuals, of the sites that a step of so many tokens may keep."""
        return self.max_captured_rows // bucket_for(self.token_buckets, tokens)

    def token_budget(self, captured: int) -> int:
        """Returns the most tokens of a step that keeps sites of this size."""
        most = self.max_captured_rows // max(captured, 1)
        return self.token_buckets[bisect.bisect_right(self.token_buckets, most) - 1]

    def pages_of(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    @property
    def total_pages(self) -> int:
        return self.pages_per_group * len(self.windows)

    @property
    def capacity(self) -> int:
        """The tokens that the KV cache holds in every layer at once."""
        return self.pages_per_group * self.page_size

    @property
    def pages_per_seq(self) -> int:
        """The width of a block table."""
        return self.pages_of(self.max_model_len)

    @functools.cached_property
    def window_pages(self) -> list[int]:
        """For each group, the pages that it keeps before the one that holds the next token."""
        return [self.pages_of(window or self.max_model_len) for window in self.windows]

    @functools.cached_property
    def peak_pages(self) -> list[int]:
        """For each group, the most pages that one sequence holds: a window and a step's chunk."""
        chunk = self.pages_of(self.page_size - 1 + self.token_buckets[-1])
        return [min(kept + chunk, self.pages_per_seq) for kept in self.window_pages]

    def pages_for_one(self, length: int) -> int:
        """Returns the least `pages_per_group` with which a sequence this long can run."""
        held = sum(min(peak, self.pages_of(length)) for peak in self.peak_pages)
        return -(-held // len(self.windows))

    @property
    def longest_sequence(self) -> int:
        """The longest sequence that can run, in whole pages and at most a block table's width."""
        lengths = range(self.page_size, self.pages_per_seq * self.page_size + 1, self.page_size)
        return (
            bisect.bisect_right(lengths, self.pages_per_group, key=self.pages_for_one)
            * self.page_size
        )

    @property
    def max_concurrency(self) -> float:
        """How many sequences of `max_model_len` the KV cache holds, one of them in prefill."""
        decoding = sum(min(kept + 1, self.pages_per_seq) for kept in self.window_pages)
        return 1 + (self.total_pages - sum(self.peak_pages)) / decoding


def bucket_for(buckets: tuple[int, ...], size: int) -> int:
    """Returns the smallest bucket that holds `size`."""
    return buckets[bisect.bisect_left(buckets, size)]
