"""Scores each of a prompt's labels, for `LLM.select`.

Labels that differ only in their last token share one sequence, and one row of logits. The others'
sequences get the context from the prefix cache.
"""

import dataclasses
from typing import Any

import numpy as np

from jaxllm.engine.requests import failures
from jaxllm.engine.requests.base import ABORTED, NOT_FINITE, RequestFactory, RequestInput
from jaxllm.engine.requests.likelihood import ScoringRequest, token_logprobs
from jaxllm.engine.requests.steering import CheckedSteering
from jaxllm.engine.text.continuations import Continuations
from jaxllm.engine.text.prompts import Prompt, Tokenization, too_long
from jaxllm.errors import VLLMValidationError, invalid, unsupported
from jaxllm.outputs import SelectionOutput
from jaxllm.runner.step.prompt_outputs import MOST_TARGETS, joined
from jaxllm.scheduler.interventions import Floats, KnownResidual
from jaxllm.scheduler.sequence import Ints
from jaxllm.selection_params import SelectionParams
from jaxllm.sites import Site


@dataclasses.dataclass
class PatchParams(SelectionParams):
    """The params of one cell of a patching grid, which skips the layers before its patch."""

    layer: int = 0
    # By the tokens of each of the request's sequences, its residual [tokens, hidden] at that layer.
    residuals: dict[bytes, Floats] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class SelectionFactory(RequestFactory):
    params: SelectionParams
    steering: CheckedSteering
    continuations: Continuations
    context: int  # The engine's `max_model_len`.
    depth: int

    def tokenization(self, asked: Tokenization, longest: int) -> Tokenization:
        """A prompt that is cut to fit leaves room for its longest label."""
        if asked.keep == -1:
            labels = self.continuations.spelled(np.zeros(0, np.int32), tuple(self.params.labels))[1]
            longest = max(longest - max(map(len, labels)) - 1, 1)
        return super().tokenization(asked, longest)

    def spelled(self, ids: Ints) -> tuple[int, list[list[int]]]:
        return self.continuations.spelled(ids, tuple(self.params.labels))

    def inputs(self, ids: Ints) -> list[tuple[Ints, list[int]]]:
        """Lists the tokens that must run, each with the indices of the labels that they score."""
        kept, spellings = self.spelled(ids)
        groups: dict[tuple[int, ...], list[int]] = {}
        for number, tokens in enumerate(spellings):
            groups.setdefault(tuple(tokens[:-1]), []).append(number)
        return [
            (np.concatenate([ids[:kept], np.array(lead, np.int32)]), its[n : n + MOST_TARGETS])
            for lead, its in groups.items()
            for n in range(0, len(its), MOST_TARGETS)
        ]

    def check(self, prompt: Prompt) -> None:
        if prompt.embeds is not None:
            raise unsupported("prompt_embeds", "…", "Labels follow text or token ids.")
        kept, spellings = self.spelled(prompt.ids)
        if not kept:
            message = "The prompt is too short to keep a token beside its labels. Lengthen it."
            raise VLLMValidationError(message, parameter="prompt")
        seen: set[tuple[int, ...]] = {()}
        for label, tokens in zip(self.params.labels, map(tuple, spellings), strict=True):
            if tokens in seen:
                raise invalid("labels", label, "differ from each other in their tokens too")
            seen.add(tokens)
        if (longest := kept + max(map(len, spellings)) - 1) > self.context:
            raise too_long(len(prompt.ids), self.context, max_tokens=longest + 1 - len(prompt.ids))
        self.steering.for_prompt(kept, longest)

    def create_request(self, request_input: RequestInput) -> "SelectionRequest":
        (kept, spellings), params = self.spelled(request_input.ids), self.params
        request = SelectionRequest(input=request_input, labels=params.labels, spellings=spellings)
        steering = self.steering.for_prompt(kept, kept + max(map(len, spellings)) - 1)
        for inputs, numbers in self.inputs(request_input.ids):
            lasts = [spellings[number][-1] for number in numbers]
            seq = request.add_sequence(inputs, lasts, len(inputs) + 1 - kept, steering)
            request.scored_labels += numbers
            if isinstance(params, PatchParams):
                seq.known = KnownResidual(params.layer, params.residuals[inputs.tobytes()])
                # The last residual is never copied, so its room serves the known one in two steps.
                seq.captures = ((Site(self.depth), 2),)
        return request


@dataclasses.dataclass(eq=False, slots=True, kw_only=True)
class SelectionRequest(ScoringRequest):
    """Collects the logprobs of each label's tokens, and shares the probability among the labels."""

    labels: list[str]
    spellings: list[list[int]]
    scored_labels: list[int] = dataclasses.field(default_factory=list)  # By sequence and column.

    def _failure(self, error: str) -> SelectionOutput:
        own = self.input
        return failures.selection(own.request_id, own.index, error, own.text, self.labels)

    def abort(self) -> list[Any]:
        return [self._failure(self.abort_reason or ABORTED)]

    def final_output(self, answers: list[list[Any]]) -> SelectionOutput:
        reports, logprobs = [*map(joined, answers)], np.empty(len(self.labels))
        if not all(np.isfinite(report.peak).all() for report in reports):
            return self._failure(NOT_FINITE)
        sums = [token_logprobs(report).sum(axis=0, dtype=np.float64) for report in reports]
        logprobs[self.scored_labels] = np.concatenate(sums)
        probs = _shares(logprobs, self.spellings)
        return SelectionOutput(
            self.input.request_id,
            self.input.text,
            self.input.listed_ids(),
            [*self.labels],
            self.labels[int(probs.argmax())],
            probs.tolist(),
            logprobs.tolist(),
            self.sequences[0].cached_tokens,
            prompt_index=self.input.index,
        )


def _shares(logprobs: Any, spellings: list[list[int]]) -> Any:
    """Normalises the labels' probabilities [labels].

    The probability of "1" includes that of "10" if their tokens begin alike. So a label gives up
    that of each label that goes on from it.
    """
    whole = np.exp(logprobs - logprobs.max())
    own, numbers = whole.copy(), {tuple(tokens): n for n, tokens in enumerate(spellings)}
    for tokens, number in numbers.items():
        shorter = (numbers.get(tokens[:length]) for length in range(len(tokens) - 1, 0, -1))
        if (parent := next((n for n in shorter if n is not None), None)) is not None:
            own[parent] -= whole[number]
    own = np.maximum(own, 0)
    return own / own.sum()
