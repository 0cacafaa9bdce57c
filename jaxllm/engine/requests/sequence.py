"""Follows one of a request's `n` samples: its tokens, its text, its logprobs and its end."""

import dataclasses
import functools
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxllm.engine.requests.base import NOT_FINITE, RequestSequence
from jaxllm.engine.requests.outcomes import Outcome
from jaxllm.engine.requests.replies import Reply
from jaxllm.engine.requests.routed_experts import RoutedExperts
from jaxllm.engine.text.detokenizer import Detokenizer
from jaxllm.engine.text.logprobs import LOOK_BACK, LogprobsProcessor, Scores, StepScores
from jaxllm.engine.text.stop_strings import Skipped, find_stops
from jaxllm.errors import NEEDS_DTYPE
from jaxllm.logprobs import FlatLogprobs, FlatPrefix
from jaxllm.outputs import CompletionOutput, HiddenStates, SamplingMask, Unread
from jaxllm.runner.model_runner import ModelRunnerOutput
from jaxllm.runner.step.logits_edits import LogitsEdit, LogitsOptions
from jaxllm.sampling.sampler import NO_TOKEN
from jaxllm.sampling.settings import with_new_key
from jaxllm.sampling_params import (
    RepetitionDetectionParams,
    RequestOutputKind,
    SamplingParams,
    StructuredOutputsParams,
)
from jaxllm.sites import Located, SiteName
from jaxllm.structured import masks
from jaxllm.structured.backends.base import DeadEnd
from jaxllm.structured.guide import Guide, Place
from jaxllm.structured.replies.reasoning import Thinking
from jaxllm.structured.rules import Rules
from jaxllm.structured.vocabulary import Transcript

_DELTA = RequestOutputKind.DELTA
_NO_LOGIT = (
    "No logit is finite: the model overflowed, unless logits_processors, logit_bias or steering "
    f"did that. {NEEDS_DTYPE}"
)


@dataclasses.dataclass(frozen=True, slots=True)
class GenerationOptions:
    """`SamplingParams` in the forms that steps use. All sequences with those params share it."""

    params: SamplingParams  # A checked copy.
    stop_ids: Mapping[int, int | None]  # The `stop_reason` that each stop token gives.
    stop_specials: Mapping[int, str]  # The skipped special tokens that stop strings contain.
    tokenizer: Any  # None if no text is wanted.
    rules: Rules | None  # None if every token is allowed.
    logits_options: LogitsOptions | None  # None if the logits need no edit and no logprobs.
    logprobs_processor: LogprobsProcessor
    token_lists: object  # These are held only so that later requests can share them.
    returns_masks: bool = False  # The setting `return_sampling_mask`.
    reply: Reply | None = None
    markers: Mapping[int, str] | None = None  # The skipped special tokens that a parser needs.
    sampled_sites: Mapping[SiteName, Located] = dataclasses.field(default_factory=dict)
    reports_raw: bool = True  # Whether logprobs are of the logits before any edit.
    # The constraint's distinct masks. Outputs with logprobs keep them, and so share these objects.
    known_masks: dict[bytes, bytes] = dataclasses.field(default_factory=dict)


class Snapshot(NamedTuple):
    """What `GenerationSequence.restore` needs to take a token back."""

    num_tokens: int
    text: str
    num_decoded: int
    num_sent_chars: int
    num_sent_tokens: int
    guide_place: Place | None
    sampling: tuple[int, ...]
    skipped: Skipped
    markers: Skipped
    answer_offset: int | None
    cut: "Snapshot | None"


@dataclasses.dataclass(eq=False, slots=True, kw_only=True)
class GenerationSequence(RequestSequence):
    """A sequence that turns its tokens into text, and decides when it has finished."""

    options: GenerationOptions
    index: int
    guide: Guide | None = None  # It follows the constraint of structured outputs, if there is one.
    thinking: Thinking | None = None  # It is set if a constraint, a budget or stops wait for it.
    outcome: Outcome | None = None
    # While `output` is shorter than this, a token that is no stop id may join it without `append`.
    fast_path_tokens: int = 0
    error: str | None = None  # Why no token can follow.
    text: str = ""
    scores: Scores | None = None  # It is set if logprobs are wanted.
    hidden_states: list[Any] = dataclasses.field(default_factory=list)  # Each is a row by site.
    entropies: list[float] = dataclasses.field(default_factory=list)
    # Under a constraint, the tokens over which each position's logprobs are normalised.
    masks: list[bytes | None] = dataclasses.field(default_factory=list)
    answer: str | None = None  # What the constraint held, as JSON, once the output conforms.
    candidates: list[Any] = dataclasses.field(default_factory=list)  # As `SamplingMask` takes them.
    routed_experts: RoutedExperts | None = None  # It is set if the engine returns them.
    stop_reason: int | str | None = None
    num_sent_tokens: int = 0  # The tokens that delta outputs have carried.
    parse_error: str | None = None  # Why the finished output does not suit its constraint.
    # Where to return if the output runs out of tokens. Nothing after it is shown before the end.
    cut: Snapshot | None = None
    _answer_offset: int | None = None  # Where the text after any thinking begins, once it has.
    _num_sent_chars: int = 0
    _num_decoded: int = 0  # The tokens that `text` covers.
    _detokenizer: Detokenizer | Transcript | None = None
    _skipped: Skipped = ()  # The special tokens that `text` lacks and a stop string contains.
    _markers: Skipped = ()  # Those that a parser of the reply needs.
    # The length, the flat logprobs and the hidden states of the last cumulative output.
    _sent: tuple[int, FlatLogprobs, HiddenStates | None] | None = None

    def __post_init__(self) -> None:
        logits_options, params = self.options.logits_options, self.options.params
        if logits_options and logits_options.top is not None:
            sizes = logits_options.top, len(logits_options.named)
            self.scores = Scores(self.options.logprobs_processor, self.prompt, *sizes)
        if params.output_kind is RequestOutputKind.FINAL_ONLY and not (
            params.stop
            or params.bad_words
            or params.repetition_detection
            or self.guide
            or self.sampled_sites
            or params.entropy
            or self.options.returns_masks
        ):
            self.fast_path_tokens = self.limit - len(self.prompt) - 1

    def accepts(self, token: int) -> bool:
        """Advances the constraint by a sampled token. If it refuses, another must be sampled.

        It sets `must_rewind` if the output has run out, and must first return to its `cut`.
        """
        guide, left = self.guide, self.limit - len(self)
        if token == NO_TOKEN and not self.error:
            if guide and not (guide.place.refused or guide.thinking):
                guide.refuse(token)  # A processor may have forbidden the usual spelling.
                return False
            self.error = _NO_LOGIT
        if guide is None:
            return True
        before, is_stop = guide.place, token in self.options.stop_ids
        if not self.error:
            if not (guide.take_stop(token, self.output) if is_stop else guide.take(token, left)):
                self.sampling = with_new_key(self.sampling)
                return False
            self.error = guide.error
        if not guide.place.overdrawn:
            self.cut = None
            return True
        if self.cut is None:
            place, sampling = guide.cut_at(before, token), with_new_key(self.sampling)
            self.cut = self.snapshot()._replace(guide_place=place, sampling=sampling)
        if self.error or (left == 1 and not (is_stop or guide.is_finished() or self._stops(token))):
            guide.place, self.must_rewind = before, True
        return not self.must_rewind

    def decided_token(self) -> int | None:
        """Returns the next token if the constraint allows only one, and nobody reads its logits."""
        guide, options, logits = self.guide, self.options, self.options.logits_options
        if not (guide and options.rules and logits and guide.may_be_decided()):
            return None
        is_read = self.scores or self.sampled_sites or options.returns_masks or self.routed_experts
        if is_read or logits.bias or logits.processors or self.error:
            return None
        try:
            mask, _ = options.rules.masks(guide, self.output, self.limit - len(self), self.thinking)
        except DeadEnd:
            return None  # The next step reports it.
        return None if mask is None else masks.only_token(mask)

    def _stops(self, token: int) -> bool:
        """Returns whether a stop string would end the output after this token."""
        snapshot = self.snapshot()
        try:
            self.output.append(token)
            self._detokenize(len(self.output))
            return self.finish_reason == "stop"
        finally:
            self.restore(snapshot)

    def rewind(self) -> None:
        assert self.cut and self.guide
        sent = {"num_sent_chars": self._num_sent_chars, "num_sent_tokens": self.num_sent_tokens}
        cut = self.cut._replace(**sent)  # type: ignore[arg-type]
        self.error = self.guide.error = None
        self.forget_output()
        self.restore(cut)

    def append(self, token: int, step: ModelRunnerOutput, scores: StepScores, row: int) -> bool:
        """Adds an accepted token and checks every stop. Returns whether an output is now due."""
        params, output = self.options.params, self.output
        if self.error:
            self.finish_reason, self.stop_reason = "error", self.error
            overflowed = self.error in (_NO_LOGIT, NOT_FINITE)
            self.outcome = Outcome.NOT_FINITE if overflowed else Outcome.FAILED
            self._detokenize(len(output))
        else:
            if self.scores:
                self.scores.rows[len(output) :] = [scores[self.scores.key][row]]
            if params.entropy:
                self.entropies.append(scores.entropies[row])
            if self.scores and self.guide and step.edits:
                self._keep_mask(step.edits[row])
            if sites := self.options.sampled_sites.values():
                self.hidden_states.append(
                    [s.of(step.hidden_states[s.site][row]).copy() for s in sites]
                )
            if self.options.returns_masks:
                ids = np.flatnonzero(np.unpackbits(bits := step.candidates[row])).astype(np.int32)
                self.candidates.append(ids if ids.nbytes < bits.nbytes else bits.copy())
            output.append(token)
            stopped = token in self.options.stop_ids
            if stopped:
                self.finish_reason, self.stop_reason = "stop", self.options.stop_ids[token]
            elif len(output) + len(self.prompt) >= self.limit:
                self.finish_reason = "length"
            elif len(output) >= params.min_tokens and _repeats(output, params.repetition_detection):
                self.finish_reason, self.stop_reason = "repetition", "repetition_detected"
            self._detokenize(len(output) - (stopped and not params.include_stop_str_in_output))
        if self.finish_reason:
            if self.guide and not self.error:
                self._record_constraint_outcome(self.guide)
            is_short = params.max_tokens is None or len(output) < params.max_tokens
            if len(self) >= self.limit and self.finish_reason == "length" and is_short:
                self.outcome = self.outcome or Outcome.CONTEXT
            self._detokenizer = self.cut = None
            return True
        if params.output_kind is RequestOutputKind.FINAL_ONLY or self.cut:
            return False
        return (len(output) - 1) % (params.stream_interval or 1) == 0

    def _keep_mask(self, edit: LogitsEdit) -> None:
        mask = edit.grammar if self.options.reports_raw else edit.mask
        bits = None if mask is None else mask.tobytes()
        self.masks.append(bits and self.options.known_masks.setdefault(bits, bits))

    def abort(self) -> None:
        self._detokenize(len(self.output))
        self.finish_reason, self.cut = "abort", None

    def _record_constraint_outcome(self, guide: Guide) -> None:
        """Notes whether a finished output was closed by force, or does not conform."""
        if guide.place.force_closed:
            self.outcome, self.finish_reason = Outcome.FORCE_CLOSED, "length"
            self.stop_reason = None
        if not guide.constraint.goal and guide.constraint.term:
            return  # Prose may end anywhere, and the reader of the reply reports a cut call.
        if self.finish_reason != "stop" and not guide.conforms(self.output):
            none_fits = guide.closes and guide.place.answer and self.finish_reason == "length"
            self.outcome = Outcome.NONE_FITS if none_fits else Outcome.CUT
            self.parse_error = "The output was cut off, and does not conform. Raise max_tokens."
        elif (spec := self._spec) and guide.place.answer and not guide.thinking:
            has_stop = self.output[-1] in self.options.stop_ids
            answer = guide.answer_text(self.output[: len(self.output) - has_stop])
            if isinstance(stop := self.stop_reason, str) and not self.text.endswith(stop):
                answer = answer.rpartition(stop)[0] or answer
            answer = guide.constraint.without_header(answer)
            try:
                if self._class:
                    self._class.model_validate_json(answer)
            except Exception as error:  # A user's validator may raise anything.
                self.parse_error = f"Its class rejects it: {error!s:.1000}"
                self.outcome = self.outcome or Outcome.REJECTED
            else:
                self.answer = answer if spec.kind().startswith("json") else json.dumps(answer)

    @property
    def _spec(self) -> StructuredOutputsParams | None:
        return self.options.params.structured_outputs or self.options.params.guided_decoding

    @property
    def _class(self) -> Any:
        """The constraint's Pydantic class, if it is one."""
        given = self._spec and self._spec.json
        return given if hasattr(given, "model_validate_json") else None

    def _detokenize(self, num_tokens: int) -> None:
        """Extends `text` to cover so many tokens of the output, and looks for stop strings."""
        tokenizer, params = self.options.tokenizer, self.options.params
        if tokenizer is None:
            return
        if self._detokenizer is None:
            self._detokenizer = (
                Transcript(self.guide.constraint.vocabulary, params.skip_special_tokens)
                if self.guide
                else Detokenizer(tokenizer, self.prompt.tolist(), params)
            )
            # After `restore`, the new detokenizer must first see the tokens that were kept.
            self._detokenizer.extend(self.output[: self._num_decoded])
        searched, fresh = len(self.text), self.output[self._num_decoded : num_tokens]
        start = 0
        for at, token in enumerate(fresh) if (markers := self.options.markers) else ():
            if markers and token in markers:
                self.text += self._detokenizer.extend(fresh[start:at])
                offset = len(self.text) + self._detokenizer.withheld
                self._markers, start = (*self._markers, (offset, markers[token])), at
        self.text += self._detokenizer.extend(fresh[start:])
        self._num_decoded = num_tokens
        if params.stop:
            self._check_stop_strings(params.stop, searched, fresh)

    def _check_stop_strings(self, stops: Any, searched: int, fresh: list[int]) -> None:
        """Finishes at the first stop string that ends after character `searched`, and cuts `text`.

        `fresh` holds the tokens that gave the new text. A match counts only in the answer, unless
        it holds the marker that ends the thinking. Under a constraint, it counts only if the text
        that it leaves conforms.
        """
        params, guide = self.options.params, self.guide
        goes_on = fresh and self.finish_reason != "stop"
        if special := self.options.stop_specials.get(fresh[-1], "") if goes_on else "":
            self._skipped = (*self._skipped[-LOOK_BACK:], (len(self.text), special))
        first, thinking = 0, self.thinking
        if thinking and self._answer_offset is None:
            self._answer_offset = thinking.answer_offset(self.output, self.text)
            searched = 0 if self._answer_offset == 0 else searched
        if thinking and self._answer_offset != 0:
            answer = "" if self._answer_offset is None else self.text[self._answer_offset :]
            first = len(self.text) - len(answer.lstrip())
        if len(self.output) <= params.min_tokens:
            return
        for start, end, stop in find_stops(self.text, searched, stops, self._skipped, special):
            in_thinking = thinking and (self._answer_offset is None or start < first)
            if thinking and in_thinking and thinking.marker not in stop:
                continue
            kept = self.text[: end if params.include_stop_str_in_output else start]
            if guide is None or guide.accepts(self.output, len(self.text) - len(kept)):
                self.text, self.finish_reason, self.stop_reason = kept, "stop", stop
                return

    def snapshot(self) -> Snapshot:
        return Snapshot(
            len(self.output),
            self.text,
            self._num_decoded,
            self._num_sent_chars,
            self.num_sent_tokens,
            self.guide.place if self.guide else None,
            self.sampling,
            self._skipped,
            self._markers,
            self._answer_offset,
            self.cut,
        )

    def restore(self, snapshot: Snapshot) -> None:
        """Returns to a snapshot that was taken before the sequence finished."""
        for each in self.output, self.hidden_states, self.candidates, self.entropies, self.masks:
            del each[snapshot.num_tokens :]
        if self.scores:
            self.scores.truncate(snapshot.num_tokens)
        if self.guide and snapshot.guide_place:
            self.guide.place = snapshot.guide_place
        self.text, self._num_decoded = snapshot.text, snapshot.num_decoded
        self._num_sent_chars = snapshot.num_sent_chars
        self.num_sent_tokens = snapshot.num_sent_tokens
        self.sampling, self._skipped = snapshot.sampling, snapshot.skipped
        self._markers, self._answer_offset = snapshot.markers, snapshot.answer_offset
        self.cut, self.must_rewind = snapshot.cut, False
        self.finish_reason = self.stop_reason = self.outcome = self.parse_error = None
        self._detokenizer = self._sent = self.answer = None

    def cumulative_output(self) -> CompletionOutput:
        """Returns everything so far. It flattens and stacks only what is new since the last call.

        The final output is built anew, so that nothing a caller did to earlier ones can reach it.
        """
        if self.finish_reason:
            self._sent = None
            return self._output_from(0, self._settled_text())
        count, flat, states = self._sent or (0, FlatLogprobs(), None)
        latest = self._output_from(count, self._settled_text())
        shown = self._num_shown
        latest.token_ids, latest.sampling_mask = self.output[:shown], self._sampling_mask(0)
        latest.entropy = self.entropies[:shown] if self.options.params.entropy else None
        if self.scores and self.options.logprobs_processor.flat:
            latest.logprobs = FlatPrefix(flat, self.scores.positions(count, shown))
        elif self.scores:
            latest.logprobs = self.scores.positions(0, shown)
        if states:
            new = latest.hidden_states or {layer: rows[:0] for layer, rows in states.items()}
            latest.hidden_states = {n: np.concatenate([states[n], new[n]]) for n in states}
        self._sent = shown, flat, latest.hidden_states
        return latest

    def delta_output(self) -> CompletionOutput:
        """Returns what is new since the last call."""
        text = self._settled_text()
        new = self._output_from(self.num_sent_tokens, text[self._num_sent_chars :])
        self._num_sent_chars, self.num_sent_tokens = len(text), self._num_shown
        return new

    @property
    def _num_shown(self) -> int:
        """Counts the tokens that no return to the cut can withdraw."""
        return self.cut.num_tokens if self.cut else len(self.output)

    def _settled_text(self) -> str:
        """Returns the text, less any tail that a stop string or the cut could still take back."""
        params, text = self.options.params, self.cut.text if self.cut else self.text
        if self.finish_reason or not params.stop:
            return text
        if self.thinking and self._answer_offset is None and text.isspace():
            return ""  # It is not yet known whether stop strings apply to this.
        held = 0 if params.include_stop_str_in_output else max(map(len, params.stop)) - 1
        return text[: max(len(text) - held, 0)]

    def _sampling_mask(self, start: int) -> SamplingMask | None:
        candidates = self.candidates[start : self._num_shown]
        return SamplingMask(candidates) if self.options.returns_masks else None

    def chosen_experts(self) -> Any:
        """Returns `CompletionOutput.routed_experts`. The last token is no input, so it has none."""
        runner: Any = self.leader or self
        if runner.routed_experts is None:
            return None
        start = self.options.params.routed_experts_prompt_start or 0
        return runner.routed_experts.between(start, len(self) - 1)

    def _output_from(self, start: int, text: str) -> CompletionOutput:
        """Builds an output with this text and the tokens from `start` on."""
        scores, states, span = self.scores, None, slice(start, self._num_shown)
        logprobs: Any = scores and functools.partial(scores.container, start, span.stop)
        if scores:  # Only a final output waits, since `restore` may change the scores of others.
            is_final = self.options.params.output_kind is RequestOutputKind.FINAL_ONLY
            logprobs = Unread(logprobs) if is_final else logprobs()
        if rows := self.hidden_states[span]:
            stacks = map(np.stack, zip(*rows, strict=True))
            states = dict(zip(self.options.sampled_sites, stacks, strict=True))
        output = CompletionOutput(
            self.index,
            text,
            self.output[span],
            scores.total(span.stop) if scores else None,
            logprobs,
            self.finish_reason,
            self.stop_reason,
            self.request.input.lora_request,
            sampling_mask=self._sampling_mask(start),
            hidden_states=states,
            force_closed=bool(self.guide and self.guide.place.force_closed),
            parse_error=self.parse_error,
            entropy=self.entropies[span] if self.options.params.entropy else None,
            routed_experts=self.chosen_experts() if self.finish_reason else None,
            _markers=self.cut.markers if self.cut else self._markers,
            _answer=self.answer,
        )
        if self.answer and self._class:
            output._class = self._class
        if self.masks and (self.finish_reason or self.options.params.output_kind is _DELTA):
            output._masks = self.masks[span]
        return output


def _repeats(output: list[int], detection: RepetitionDetectionParams | None) -> bool:
    """Returns whether the output ends in a pattern that repeats as often as `detection` forbids."""
    if detection is None or not detection.max_pattern_size:
        return False
    count = detection.min_count
    longest = min(detection.max_pattern_size, len(output) // count)
    return any(
        output[-1] == output[-1 - size] and output[-size * count :] == output[-size:] * count
        for size in range(max(detection.min_pattern_size, 1), longest + 1)
    )
