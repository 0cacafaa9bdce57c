"""Carries outputs from the thread that steps an engine to a coroutine."""

import asyncio
import threading
from typing import Any

import numpy as np

from jaxllm.logprobs import FlatLogprobs
from jaxllm.outputs import CompletionOutput, RequestOutput


class Mailbox:
    """Holds at most one unread output for each of a caller's requests, so a reader may be slow."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.unfinished: set[str] = set()  # Only the stepping thread changes this.
        self.takes_deltas = False
        self.is_closed = False  # Its reader has left.
        self._lock = threading.Lock()
        self._unread: dict[str, Any] = {}
        self._error: BaseException | None = None
        self._waiter: asyncio.Future[None] | None = None

    def put(self, item: Any) -> asyncio.Future[None] | None:
        """Adds an output or an error. Returns the future to wake in `loop`, if the reader waits."""
        with self._lock:
            if isinstance(item, BaseException):
                self._error = item
            elif self.takes_deltas and item.request_id in self._unread:
                _add_delta(self._unread[item.request_id], item)
            else:
                self._unread[item.request_id] = item
            waiter, self._waiter = self._waiter, None
        return waiter

    async def take(self) -> list[Any]:
        """Waits for outputs, and returns all that are unread."""
        while True:
            with self._lock:
                if self._unread:
                    outputs, self._unread = self._unread, {}
                    return list(outputs.values())
                if self._error:
                    raise self._error
                waiter = self._waiter = self.loop.create_future()
            await waiter


def _add_delta(unread: RequestOutput, delta: RequestOutput) -> None:
    unread.finished, unread.error = delta.finished, unread.error or delta.error
    unread.prompt_logprobs = unread.prompt_logprobs or delta.prompt_logprobs
    unread.prompt_hidden_states = unread.prompt_hidden_states or delta.prompt_hidden_states
    unread.prompt_attentions = unread.prompt_attentions or delta.prompt_attentions
    unread.prompt_entropy = unread.prompt_entropy or delta.prompt_entropy
    for new in delta.outputs:
        at = next((n for n, old in enumerate(unread.outputs) if old.index == new.index), None)
        if at is None:
            unread.outputs.append(new)
        else:
            _prepend(unread.outputs[at], new)
            unread.outputs[at] = new


def _prepend(old: CompletionOutput, new: CompletionOutput) -> None:
    """Makes a sample's delta begin with the one before it, whose lists it takes over."""
    old.token_ids += new.token_ids
    new.text, new.token_ids = old.text + new.text, old.token_ids
    if isinstance(old.logprobs, FlatLogprobs):
        old.logprobs._extend(new.logprobs or ())
    elif isinstance(old.logprobs, list):
        old.logprobs += new.logprobs or ()
    new.logprobs = old.logprobs
    if old.entropy and new.entropy is not None:
        new.entropy[:0] = old.entropy
    if old._masks:
        new._masks = old._masks + (new._masks or [])
    if old.sampling_mask and new.sampling_mask:
        new.sampling_mask._candidates[:0] = old.sampling_mask._candidates
    if states := old.hidden_states:
        more = new.hidden_states or {layer: rows[:0] for layer, rows in states.items()}
        new.hidden_states = {n: np.concatenate([states[n], more[n]]) for n in states}
