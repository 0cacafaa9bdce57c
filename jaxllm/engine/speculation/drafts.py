"""Cuts a guess to the tokens that its sequence could take, and finds the masks between them."""

from typing import NamedTuple

from jaxllm.engine.requests.restrictions import logits_edits
from jaxllm.engine.requests.sequence import GenerationSequence
from jaxllm.runner.step.logits_edits import LogitsEdit
from jaxllm.structured import masks
from jaxllm.structured.backends.base import DeadEnd


class Draft(NamedTuple):
    tokens: list[int]
    # The edit for the draw before each token, and for one after the last. Empty if there are none.
    edits: list[LogitsEdit]


def checked_draft(seq: GenerationSequence, guess: list[int]) -> Draft:
    """Ends a guess before any token that would end its sequence, or that its rules forbid."""
    tokens, edits = list[int](), [*logits_edits([seq]).values()]
    rules, guide = seq.options.rules, seq.guide and seq.guide.branch()
    for token in guess:
        if token in seq.options.stop_ids or seq.error:
            break
        mask, grammar, left = None, None, seq.limit - len(seq) - len(tokens)
        if rules:
            allowed = edits[-1].mask is None or masks.holds(edits[-1].mask, token)
            if not allowed or (guide and (not guide.take(token, left) or guide.error)):
                break
            try:
                output = [*seq.output, *tokens, token]
                mask, grammar = rules.masks(guide, output, left - 1, seq.thinking)
            except DeadEnd:
                break
        tokens.append(token)
        if edits:
            edits.append(edits[0]._replace(mask=mask, grammar=grammar, drafted=tuple(tokens)))
    return Draft(tokens, edits)
