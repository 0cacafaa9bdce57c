"""Turns sampled tokens into text, stops and outputs."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxllm.engine.tokenizer import Detokenizer
from jaxllm.outputs import CompletionOutput, RequestOutput
from jaxllm.sampling_params import RequestOutputKind, SamplingParams
from jaxllm.scheduler.sequence import Sequence

Mark = tuple[int, str, int, int, int]


@dataclasses.dataclass(eq=False, slots=True)
class Request:
    """A prompt that passed intake, with its `n` samples."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    params: SamplingParams  # A checked copy.
    stop_ids: Mapping[int, int | None]  # To the `stop_reason` that each gives.
    tokenizer: Any  # None if no text is wanted.
    samples: list["Sample"] = dataclasses.field(default_factory=list)
    unfinished: int = 0

    def outputs(self, advanced: list["Sample"]) -> list[RequestOutput]:
        """What to report after a step that gave these samples something to show."""
        if self.params.output_kind is RequestOutputKind.DELTA:
            done = not self.unfinished
            return [self._output([s.delta()], done and s is advanced[-1]) for s in advanced]
        if self.unfinished and self.params.output_kind is RequestOutputKind.FINAL_ONLY:
            return []
        begun = [sample.so_far() for sample in self.samples if sample.output]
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
    quiet_tokens: int = 0  # So many may join `output` without `append`, unless they are stop ids.
    text: str = ""
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    _detokenizer: Detokenizer | None = None
    _decoded: int = 0  # Tokens that `text` covers.
    _shown_text: int = 0
    _shown_tokens: int = 0

    def __post_init__(self) -> None:
        params = self.request.params
        if params.output_kind is RequestOutputKind.FINAL_ONLY and not params.stop:
            self.quiet_tokens = self.limit - len(self.prompt) - 1

    def append(self, token: int) -> bool:
        """Takes the next token. Returns whether there is now something to report."""
        request, output = self.request, self.output
        params = request.params
        output.append(token)
        stopped = token in request.stop_ids
        if stopped:
            self.finish_reason, self.stop_reason = "stop", request.stop_ids[token]
        elif len(output) + len(self.prompt) >= self.limit:
            self.finish_reason = "length"
        if request.tokenizer is not None:
            self._extend_text(len(output) - (stopped and not params.include_stop_str_in_output))
        if self.finish_reason:
            request.unfinished -= 1
            self._detokenizer = None
            return True
        if params.output_kind is RequestOutputKind.FINAL_ONLY:
            return False
        return (len(output) - 1) % (params.stream_interval or 1) == 0

    def mark(self) -> Mark:
        return len(self.output), self.text, self._decoded, self._shown_text, self._shown_tokens

    def rewind(self, mark: Mark) -> None:
        """Returns to a mark that was taken while it ran."""
        length, self.text, self._decoded, self._shown_text, self._shown_tokens = mark
        del self.output[length:]
        self.finish_reason = self.stop_reason = self._detokenizer = None
        self.removed = False

    def _extend_text(self, tokens: int) -> None:
        """Makes the text cover the first `tokens` of the output."""
        request = self.request
        if self._detokenizer is None:
            self._detokenizer = Detokenizer(
                request.tokenizer, request.prompt_token_ids, request.params
            )
            self._detokenizer.extend(self.output[: self._decoded])  # There are some after a rewind.
        searched = len(self.text)
        self.text += self._detokenizer.extend(self.output[self._decoded : tokens])
        self._decoded = tokens
        if request.params.stop and (match := _first_stop(self.text, searched, request.params)):
            end, stop = match
            self.text = self.text[
                : end if request.params.include_stop_str_in_output else end - len(stop)
            ]
            self.finish_reason, self.stop_reason = "stop", stop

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


def _first_stop(text: str, searched: int, params: SamplingParams) -> tuple[int, str] | None:
    """The stop string that ends first after `searched`, and where. Ties go to list order."""
    matches = [
        (start + len(stop), stop)
        for stop in params.stop or ()
        if (start := text.find(stop, max(searched - len(stop) + 1, 0))) >= 0
    ]
    return min(matches, key=lambda match: match[0], default=None)
