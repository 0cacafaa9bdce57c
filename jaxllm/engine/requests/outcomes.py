"""Reports the outputs that ended abnormally, in one warning for a whole call."""

import collections
import enum
import logging

logger = logging.getLogger(__name__)


class Outcome(enum.Enum):
    """Names the abnormal endings. Each value is a warning's text after the number of outputs."""

    STEERED = (
        "ran out of tokens and were steered to a conforming end (finish_reason 'length'). They "
        "have force_closed=True. Raise max_tokens to let them end by themselves."
    )
    NONE_FITS = (
        "do not conform, because no conforming output fits max_tokens and the context. Raise "
        "max_tokens or max_model_len."
    )
    CUT = "were cut off and do not conform. Raise max_tokens or max_model_len."
    FAILED = "reached a dead end (finish_reason 'error'). See their stop_reason."
    NOT_FINITE = "ended in an error, as their numbers were not finite. Try another dtype."


_ERRORS = {Outcome.FAILED, Outcome.NOT_FINITE}


def warn_of(outcomes: collections.Counter[Outcome]) -> None:
    """Logs one warning for all the counted outcomes, and clears the counter."""
    if counts := {
        outcome: n for outcome in (Outcome if outcomes else ()) if (n := outcomes.pop(outcome, 0))
    }:
        logger.warning(
            "Outputs: %s" if counts.keys() <= _ERRORS else "Constrained outputs: %s",
            " ".join(f"{count} {outcome.value}" for outcome, count in counts.items()),
        )
