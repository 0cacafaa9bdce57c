"""Orders the prompts of one job, so that it computes each prefix once and ends soonest."""

from collections.abc import Iterable

from jaxllm.scheduler.sequence import STEM_BYTES, Sequence, common_bytes

# Sequences in their order, under a key that is lowest for the group with the longest work.
_Group = tuple[tuple[int, int, int], list[Sequence]]


def plan(requests: Iterable[list[Sequence]], page_size: int) -> None:
    """Deals out the sequences' places in the queue anew. Each keeps its priority.

    The argument holds each prompt's sequences. Prompts with the same first pages become neighbours,
    while those pages are still cached. A picture costs more than any page, and so counts as one
    that comes before all others. Within that, the longest work starts first.
    """
    entries = [
        (_name(seq, page_size), (len(seq) - seq.limit, -len(seq), number), sequences)
        for number, sequences in enumerate(requests)
        for seq in sequences[:1]
    ]
    entries.sort(key=lambda entry: entry[0])
    # Sorted prompts are the leaves of a tree of prefixes. This is the path to the latest leaf: for
    # each fork, the pages before it and its finished branches.
    path: list[tuple[int, list[_Group]]] = [(-1, [])]
    names = [name for name, _, _ in entries]
    for (name, work, sequences), following in zip(entries, [*names[1:], b""], strict=False):
        depth = (common_bytes(name, following) - STEM_BYTES) // (4 * page_size)
        depth, group = max(depth, -1), (work, sequences)
        while path[-1][0] > depth:
            group = _joined([*path.pop()[1], group])
        if path[-1][0] < depth:
            path.append((depth, []))
        path[-1][1].append(group)
    ordered = _joined(path[0][1])[1] if entries else []
    for seq, place in zip(ordered, sorted(seq.queue_order[1:] for seq in ordered), strict=True):
        seq.queue_order = seq.priority, *place


def _name(seq: Sequence, page_size: int) -> bytes:
    pictures = (digest.ljust(4 * page_size) for digest in seq.picture_digests)
    return b"".join([seq.root(), *pictures, seq.prompt.tobytes()])


def _joined(groups: list[_Group]) -> _Group:
    groups.sort(key=lambda group: group[0])
    return groups[0][0], [seq for _, sequences in groups for seq in sequences]
