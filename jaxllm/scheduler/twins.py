"""Ties together sequences that would compute the same, so that only their leader runs."""

from typing import Any

from jaxllm.scheduler.output import S, SequenceUpdates
from jaxllm.scheduler.sequence import Sequence


def follow(twin: Sequence, leader: Sequence) -> None:
    twin.leader, leader.twins = leader, leader.twins or []
    leader.twins.append(twin)


def parted(updates: SequenceUpdates[S]) -> list[S]:
    """Unties the sequences that ended or stepped back. Returns the twins that must now run."""
    alone: list[Any] = []
    for seq in updates.rejected:
        if twins := (leader := seq.leader or seq).twins:
            leader.twins = None
            for twin in twins:
                twin.leader = None
            alone += twins
    for seq in updates.finished:
        going = [twin for twin in seq.twins if not twin.finish_reason] if seq.twins else None
        seq.twins = seq.leader = None
        if going:
            going[0].leader = None
            for twin in going[1:]:
                follow(twin, going[0])
            alone.append(going[0])
    return alone
