"""One sample of a request: its tokens become text, and it finds its end."""

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxllm.engine.requests.base import NOT_FINITE, RequestSequence
from jaxllm.engine.requests.outcomes import Outcome
from jaxllm.engine.text.detokenizer import Detokenizer
from jaxllm.engine.text.stop_strings import Skipped, find_stops
from jaxllm.logprobs import FlatLogprobs, FlatPrefix, Position
from jaxllm.outputs import CompletionOutput, HiddenStates
from jaxllm.runner.model_runner import ModelRunnerOutput
from jaxllm.sampling.logprobs import Report
from jaxllm.sampling.sampler import NO_TOKEN
from jaxllm.sampling.settings import with_new_key
from jaxllm.sampling_params import RepetitionDetectionParams, RequestOutputKind
from jaxllm.structured.guide import Guide, Place
from jaxllm.structured.vocabulary import Transcript

if TYPE_CHECKING:
    from jaxllm.engine.requests.generation import GenerationRequest

_NO_LOGIT = (
    "No logit is finite. Check logits_processors, if any; else the model overflowed, so try "
    "dtype='float32', or from sm_80 'bfloat16'."
)
LOOK_BACK = 16  # Tokens that may bear on the text of the next.

Snapshot = tuple[int, str, int, int, int, Place | None, float | None, tuple[int, ...], Skipped]


@dataclasses.dataclass(eq=False, slots=True, kw_only=True)
class GenerationSequence(RequestSequence):
    """A sequence, with its text and its ending."""

    request: "GenerationRequest"
    index: int
    guide: Guide | None = None
    outcome: Outcome | None = None
    quiet_tokens: int = 0  # So many may join `output` without `append`, unless they are stop ids.
    error: str | None = None  # Why no token can follow.
    text: str = ""
    logprobs: list[Position] | None = None
    cumulative_logprob: float | None = None
    states: list[Any] = dataclasses.field(
        default_factory=list
    )  # For each token: [hidden_state_layers, hidden]
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    _detokenizer: Detokenizer | Transcript | None = None
    _decoded: int = 0  # Tokens that `text` covers.
    _skipped: Skipped = ()  # The special tokens that `text` lacks and a stop string holds.
    _shown: tuple[int, FlatLogprobs, HiddenStates | None] | None = None  # `so_far` builds on it.
    _shown_text: int = 0
    shown_tokens: int = 0

    def __post_init__(self) -> None:
        request, params = self.request, self.request.params
        if request.logits_options and request.logits_options.top is not None:
            self.logprobs, self.cumulative_logprob = [], 0.0
        elif params.output_kind is RequestOutputKind.FINAL_ONLY and not (
            params.stop
            or params.bad_words
            or params.repetition_detection
            or self.guide
            or self.hidden_state_layers
        ):
            self.quiet_tokens = self.limit - len(self.prompt) - 1

    def admits(self, token: int) -> bool:
        """Shows its guide the next token. If this is false, another must be drawn."""
        if token == NO_TOKEN:
            self.error = self.error or _NO_LOGIT
        if self.guide is None or self.error:
            return True
        if token in self.request.stop_ids:
            taken = self.guide.take_stop(token)
        else:
            taken = self.guide.take(token, self.limit - len(self))
        self.error = self.guide.error
        if not taken:
            self.sampling = with_new_key(self.sampling)
        return taken

    def append(self, token: int, drawn: ModelRunnerOutput, row: int) -> bool:
        """Takes a token that it admits. Returns whether there is now something to show."""
        request, output = self.request, self.output
        params = request.params
        if self.error:
            self.finish_reason, self.stop_reason = "error", self.error
            request.failed = True
            overflowed = self.error in (_NO_LOGIT, NOT_FINITE)
            self.outcome = Outcome.NOT_FINITE if overflowed else Outcome.FAILED
            if request.tokenizer is not None:
                self._extend_text(len(output))
        else:
            if drawn.report:
                self._score(token, drawn.report, row)
            if self.hidden_state_layers:
                self.states.append(
                    np.stack([drawn.states[tap][row] for tap in self.hidden_state_layers])
                )
            output.append(token)
            stopped = token in request.stop_ids
            if stopped:
                self.finish_reason, self.stop_reason = "stop", request.stop_ids[token]
            elif len(output) + len(self.prompt) >= self.limit:
                self.finish_reason = "length"
            elif len(output) >= params.min_tokens and _repeats(output, params.repetition_detection):
                self.finish_reason, self.stop_reason = "repetition", "repetition_detected"
            if request.tokenizer is not None:
                self._extend_text(len(output) - (stopped and not params.include_stop_str_in_output))
        if self.finish_reason:
            if self.guide and not self.error:
                self._judge(self.guide)
            request.unfinished -= 1
            self._detokenizer = None
            return True
        if params.output_kind is RequestOutputKind.FINAL_ONLY:
            return False
        return (len(output) - 1) % (params.stream_interval or 1) == 0

    def abort(self) -> None:
        if self.request.tokenizer is not None:
            self._extend_text(len(self.output))
        self.finish_reason = "abort"

    def _score(self, token: int, report: Report, row: int) -> None:
        logits_options = self.request.logits_options
        if logits_options and self.logprobs is not None:
            top, named, length = logits_options.top or 0, len(logits_options.named), len(self)
            position = self.request.logprobs_processor.position(
                report,
                row,
                top,
                named,
                lambda: self.tokens(max(length - LOOK_BACK, 0), length).tolist(),
            )
            self.logprobs.append(position)
            self.cumulative_logprob = (self.cumulative_logprob or 0.0) + position[token].logprob

    def _judge(self, guide: Guide) -> None:
        if guide.place.steered:
            self.outcome, self.finish_reason, self.stop_reason = Outcome.STEERED, "length", None
        elif self.finish_reason != "stop" and not guide.conforms(self.output):
            none_fits = guide.closes and self.finish_reason == "length"
            self.outcome = Outcome.NONE_FITS if none_fits else Outcome.CUT

    def mark(self) -> Snapshot:
        place = self.guide.place if self.guide else None
        return (
            len(self.output),
            self.text,
            self._decoded,
            self._shown_text,
            self.shown_tokens,
            place,
            self.cumulative_logprob,
            self.sampling,
            self._skipped,
        )

    def rewind(self, mark: Snapshot) -> None:
        """Returns to a mark that was taken while it ran."""
        length, self.text, self._decoded, self._shown_text, self.shown_tokens = mark[:5]
        place, self.cumulative_logprob, self.sampling, self._skipped = mark[5:]
        del self.output[length:], self.states[length:]
        if self.logprobs:
            del self.logprobs[length:]
        if self.guide and place:
            self.guide.place = place
        self.finish_reason = self.stop_reason = self.outcome = None
        self._detokenizer = self._shown = None
        self.removed = False

    def _extend_text(self, tokens: int) -> None:
        """Makes the text cover the first `tokens` of the output."""
        request, params = self.request, self.request.params
        if self._detokenizer is None:
            self._detokenizer = (
                Transcript(self.guide.constraint.vocabulary, params.skip_special_tokens)
                if self.guide
                else Detokenizer(request.tokenizer, request.prompt_token_ids, params)
            )
            self._detokenizer.extend(self.output[: self._decoded])  # There are some after a rewind.
        searched, fresh = len(self.text), self.output[self._decoded : tokens]
        self.text += self._detokenizer.extend(fresh)
        self._decoded = tokens
        if not params.stop:
            return
        goes_on = fresh and self.finish_reason != "stop"
        if special := request.stop_specials.get(fresh[-1], "") if goes_on else "":
            self._skipped = (*self._skipped[-LOOK_BACK:], (len(self.text), special))
        if len(self.output) > params.min_tokens:
            found = find_stops(self.text, searched, params.stop, self._skipped, special)
            for start, end, stop in found:
                kept = self.text[: end if params.include_stop_str_in_output else start]
                guide = self.guide
                if guide is None or guide.accepts(kept, self.output, params.skip_special_tokens):
                    self.text, self.finish_reason, self.stop_reason = kept, "stop", stop
                    break

    def _settled_text(self) -> str:
        """The text, less any tail that a stop string could still take back."""
        params = self.request.params
        if self.finish_reason or not params.stop or params.include_stop_str_in_output:
            return self.text
        return self.text[: max(len(self.text) - max(map(len, params.stop)) + 1, 0)]

    def so_far(self) -> CompletionOutput:
        """Flattens and stacks only the positions that are new since the last call.

        The last output is built anew, so that nothing a caller did to earlier ones can reach it.
        """
        if self.finish_reason:
            self._shown = None
            return self._completion(self._settled_text(), 0)
        count, flat, states = self._shown or (0, FlatLogprobs(), None)
        latest = self._completion(self._settled_text(), count)
        latest.token_ids = self.output[:]
        if self.logprobs is not None:
            flattens = self.request.logprobs_processor.flat
            latest.logprobs = (
                FlatPrefix(flat, self.logprobs[count:]) if flattens else self.logprobs[:]
            )
        if states:
            new = latest.hidden_states or {layer: rows[:0] for layer, rows in states.items()}
            latest.hidden_states = {n: np.concatenate([states[n], new[n]]) for n in states}
        self._shown = len(self.output), flat, latest.hidden_states
        return latest

    def delta(self) -> CompletionOutput:
        text = self._settled_text()
        new = self._completion(text[self._shown_text :], self.shown_tokens)
        self._shown_text, self.shown_tokens = len(text), len(self.output)
        return new

    def _completion(self, text: str, start: int) -> CompletionOutput:
        """With the tokens from `start` on."""
        scores, states = self.logprobs, None
        if (layers := self.request.params.hidden_states) and self.states[start:]:
            states = dict(zip(layers, np.stack(self.states[start:], axis=1), strict=True))
        return CompletionOutput(
            self.index,
            text,
            self.output[start:],
            self.cumulative_logprob,
            None if scores is None else self.request.logprobs_processor.container(scores[start:]),
            self.finish_reason,
            self.stop_reason,
            self.request.input.lora_request,
            hidden_states=states,
            force_closed=bool(self.guide and self.guide.place.steered),
        )


def _repeats(output: list[int], detection: RepetitionDetectionParams | None) -> bool:
    if detection is None or not detection.max_pattern_size:
        return False
    count = detection.min_count
    longest = min(detection.max_pattern_size, len(output) // count)
    return any(
        output[-1] == output[-1 - size] and output[-size * count :] == output[-size:] * count
        for size in range(max(detection.min_pattern_size, 1), longest + 1)
    )
