"""Reports the outputs that ended abnormally, in one warning for a whole call."""

import collections
import enum
import logging

logger = logging.getLogger(__name__)


class Outcome(enum.Enum):
    """Names the abnormal endings. Each value is a warning's text after the number of outputs."""

    FORCE_CLOSED = (
        "ran out of tokens and were closed by force (finish_reason 'length', force_closed=True). "
        "Raise max_tokens to let them end by themselves."
    )
    NONE_FITS = (
        "do not conform, because no conforming output fits max_tokens and the context. Raise "
        "max_tokens or max_model_len."
    )
    CUT = "were cut off and do not conform. Raise max_tokens or max_model_len."
    REJECTED = "suit their schema, but their class rejects them. See their parse_error."
    CONTEXT = "were ended by the context. Shorten the prompts, or raise max_model_len."
    ABORTED = (
        "were aborted, because the engine went to sleep. Use sleep(mode='wait') to let them end."
    )
    FAILED = "reached a dead end (finish_reason 'error'). See their stop_reason."
    UNREADABLE = "were aborted, because a picture could no longer be read. See their error."
    NOT_FINITE = "ended in an error, as their numbers were not finite. Try another dtype."


_OF_ANY_OUTPUT = {
    *(Outcome.CONTEXT, Outcome.ABORTED, Outcome.FAILED, Outcome.UNREADABLE, Outcome.NOT_FINITE),
}


def warn_of(outcomes: collections.Counter[Outcome]) -> None:
    """Logs one warning for all the counted outcomes, and clears the counter."""
    if counts := {
        outcome: n for outcome in (Outcome if outcomes else ()) if (n := outcomes.pop(outcome, 0))
    }:
        logger.warning(
            "Outputs: %s" if counts.keys() <= _OF_ANY_OUTPUT else "Constrained outputs: %s",
            " ".join(f"{count} {outcome.value}" for outcome, count in counts.items()),
        )
