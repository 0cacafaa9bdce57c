"""Finds requests that would compute just what another is about to, so that they run once."""

import weakref

import numpy as np

from jaxllm.engine.requests.base import Request, RequestSequence
from jaxllm.scheduler import twins


class Duplicates:
    """Remembers sequences by their work. One that has not begun can still take a twin."""

    def __init__(self) -> None:
        self._leaders: weakref.WeakValueDictionary[object, RequestSequence]
        self._leaders = weakref.WeakValueDictionary()

    def follows_another(self, request: Request) -> bool:
        """Makes a request the twin of an earlier one, if it can be, and returns whether it is."""
        seq = request.sequences[0]
        if (own := request.twin_key()) is None or seq.embeds or not seq.reads_cache:
            return False
        origin = (
            seq.cache_salt,
            seq.adapter and seq.adapter.digest,
            seq.priority,
            seq.picture_digests,
            seq.steering and (seq.steering.table, seq.steering.edits.tobytes()),
        )
        outputs = seq.limit, seq.wanted_positions, seq.query_kinds
        key = type(request), hash(seq.prompt.tobytes()), origin, outputs, own
        leader = self._leaders.get(key)
        if (
            leader is not None
            and leader.cached_tokens is None
            and not leader.finish_reason
            and leader.queue_order < seq.queue_order
            and np.array_equal(leader.prompt, seq.prompt)
            and request.can_follow(leader.request)
        ):
            twins.follow(seq, leader)
            return True
        self._leaders[key] = seq
        return False
