"""Turns sampled tokens into text, stops and outputs."""

import dataclasses
import enum
from collections.abc import Iterable, Mapping
from typing import Any

from jaxllm.engine.tokenizer import Detokenizer
from jaxllm.outputs import CompletionOutput, RequestOutput
from jaxllm.sampling_params import RequestOutputKind, SamplingParams
from jaxllm.scheduler.sequence import Sequence
from jaxllm.structured.constraint import Guide, Place
from jaxllm.structured.rules import Rules
from jaxllm.structured.vocabulary import Transcript

Mark = tuple[int, str, int, int, int, Place | None]


class Outcome(enum.Enum):
    """An ending of a constrained sample that the user is warned of. Each follows a count."""

    STEERED = (
        "ran out of tokens and were steered to a conforming end (finish_reason 'length'). Raise "
        "max_tokens to let them end by themselves."
    )
    NONE_FITS = (
        "do not conform, because no conforming output fits max_tokens and the context. Raise "
        "max_tokens or max_model_len."
    )
    CUT = "were cut off and do not conform. Raise max_tokens or max_model_len."
    FAILED = "reached a dead end (finish_reason 'error'). See their stop_reason."


@dataclasses.dataclass(eq=False, slots=True)
class Request:
    """A prompt that passed intake, with its `n` samples."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    params: SamplingParams  # A checked copy.
    stop_ids: Mapping[int, int | None]  # To the `stop_reason` that each gives.
    tokenizer: Any  # None if no text is wanted.
    rules: Rules | None
    samples: list["Sample"] = dataclasses.field(default_factory=list)
    unfinished: int = 0

    def outputs(self, advanced: list["Sample"]) -> list[RequestOutput]:
        """What to report after a step that gave these samples something to show."""
        if self.params.output_kind is RequestOutputKind.DELTA:
            done = not self.unfinished
            return [self._output([s.delta()], done and s is advanced[-1]) for s in advanced]
        if self.unfinished and self.params.output_kind is RequestOutputKind.FINAL_ONLY:
            return []
        begun = [
            sample.so_far() for sample in self.samples if sample.output or sample.finish_reason
        ]
        return [self._output(begun, not self.unfinished)]

    def recount(self) -> None:
        self.unfinished = sum(not sample.finish_reason for sample in self.samples)

    def _output(self, completions: list[CompletionOutput], finished: bool) -> RequestOutput:
        return RequestOutput(
            self.request_id,
            self.prompt,
            self.prompt_token_ids,
            None,
            completions,
            finished,
            num_cached_tokens=self.samples[0].cached_tokens or 0,
        )


@dataclasses.dataclass(eq=False, slots=True, kw_only=True)
class Sample(Sequence):
    """A sequence, with its text and its ending."""

    request: Request
    index: int
    guide: Guide | None = None
    outcome: Outcome | None = None
    quiet_tokens: int = 0  # So many may join `output` without `append`, unless they are stop ids.
    text: str = ""
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    _detokenizer: Detokenizer | Transcript | None = None
    _decoded: int = 0  # Tokens that `text` covers.
    _shown_text: int = 0
    _shown_tokens: int = 0

    def __post_init__(self) -> None:
        params = self.request.params
        if params.output_kind is RequestOutputKind.FINAL_ONLY and not (params.stop or self.guide):
            self.quiet_tokens = self.limit - len(self.prompt) - 1

    def admits(self, token: int) -> bool:
        """Shows its guide the next token. If this is false, another must be drawn."""
        if self.guide is None or self.guide.error or token in self.request.stop_ids:
            return True
        return self.guide.take(token, self.limit - len(self))

    def append(self, token: int) -> bool:
        """Takes a token that it admits. Returns whether there is now something to report."""
        request, output = self.request, self.output
        params = request.params
        if self.guide and self.guide.error:
            self.finish_reason, self.stop_reason = "error", self.guide.error
        else:
            output.append(token)
            stopped = token in request.stop_ids
            if stopped:
                self.finish_reason, self.stop_reason = "stop", request.stop_ids[token]
            elif len(output) + len(self.prompt) >= self.limit:
                self.finish_reason = "length"
            if request.tokenizer is not None:
                self._extend_text(len(output) - (stopped and not params.include_stop_str_in_output))
        if self.finish_reason:
            if self.guide:
                self._judge(self.guide)
            request.unfinished -= 1
            self._detokenizer = None
            return True
        if params.output_kind is RequestOutputKind.FINAL_ONLY:
            return False
        return (len(output) - 1) % (params.stream_interval or 1) == 0

    def _judge(self, guide: Guide) -> None:
        if guide.error:
            self.outcome = Outcome.FAILED
        elif guide.place.steered:
            self.outcome, self.finish_reason, self.stop_reason = Outcome.STEERED, "length", None
        elif self.finish_reason == "length" and not guide.conforms(self.output):
            self.outcome = Outcome.NONE_FITS if guide.closes else Outcome.CUT

    def mark(self) -> Mark:
        place = self.guide.place if self.guide else None
        return (
            len(self.output),
            self.text,
            self._decoded,
            self._shown_text,
            self._shown_tokens,
            place,
        )

    def rewind(self, mark: Mark) -> None:
        """Returns to a mark that was taken while it ran."""
        length, self.text, self._decoded, self._shown_text, self._shown_tokens, place = mark
        del self.output[length:]
        if self.guide and place:
            self.guide.place = place
        self.finish_reason = self.stop_reason = self.outcome = self._detokenizer = None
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
        searched = len(self.text)
        self.text += self._detokenizer.extend(self.output[self._decoded : tokens])
        self._decoded = tokens
        if params.stop and len(self.output) > params.min_tokens:
            for end, stop in _stops_found(self.text, searched, params.stop):
                kept = self.text[: end if params.include_stop_str_in_output else end - len(stop)]
                if self.guide is None or self.guide.constraint.accepts(kept):
                    self.text, self.finish_reason, self.stop_reason = kept, "stop", stop
                    break

    def _settled_text(self) -> str:
        """The text, less any tail that a stop string could still take back."""
        params = self.request.params
        if self.finish_reason or not params.stop or params.include_stop_str_in_output:
            return self.text
        return self.text[: max(len(self.text) - max(map(len, params.stop)) + 1, 0)]

    def so_far(self) -> CompletionOutput:
        return self._completion(self._settled_text(), self.output.copy())

    def delta(self) -> CompletionOutput:
        text = self._settled_text()
        new = self._completion(text[self._shown_text :], self.output[self._shown_tokens :])
        self._shown_text, self._shown_tokens = len(text), len(self.output)
        return new

    def _completion(self, text: str, token_ids: list[int]) -> CompletionOutput:
        return CompletionOutput(
            self.index, text, token_ids, None, None, self.finish_reason, self.stop_reason
        )


def _stops_found(text: str, searched: int, stops: Iterable[str]) -> list[tuple[int, str]]:
    """Where stop strings end after `searched`, earliest first. Ties go to list order."""
    found = []
    for stop in stops:
        start = max(searched - len(stop), -1)
        while (start := text.find(stop, start + 1)) >= 0:
            found.append((start + len(stop), stop))
    return sorted(found, key=lambda match: match[0])
