"""Computes the log-likelihood of continuations, for `LLM.loglikelihood` and `LLM.perplexity`.

No token is sampled, and logits are computed only for the positions that predict the continuation.
"""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxllm._utils import request_limits
from jaxllm._utils.columns import rows_of
from jaxllm.engine.images.intake import PictureIntake, Reading
from jaxllm.engine.requests import failures
from jaxllm.engine.requests.base import (
    ABORTED,
    NOT_FINITE,
    PromptOnlyRequest,
    RequestFactory,
    RequestInput,
    RequestSequence,
)
from jaxllm.engine.requests.steering import CheckedSteering
from jaxllm.engine.text.prompts import Prompt, Tokenization, checked_ids
from jaxllm.engine.text.tokenizer import needs_tokenizer
from jaxllm.errors import BAD_INPUT, VLLMValidationError, at_index, invalid
from jaxllm.outputs import LoglikelihoodOutput
from jaxllm.runner.step.prompt_outputs import MOST_TARGETS, LogprobsQuery, joined
from jaxllm.sampling.logprobs import Report
from jaxllm.scheduler.interventions import Steering
from jaxllm.scheduler.sequence import Ints


class Windows(NamedTuple):
    """Says how a text that is longer than the context is scored."""

    size: int  # The most tokens that run together.
    stride: int  # Each window after the first scores so many new tokens.
    lead: list[int]  # Any BOS token, with which every window begins.


@dataclasses.dataclass(frozen=True)
class LikelihoodFactory(RequestFactory):
    """Creates requests whose prompt is a context followed by `scored` tokens of continuation."""

    scored: int
    steering: CheckedSteering | None = None
    windows: Windows | None = None  # With these, the context is one token.

    @property
    def spare(self) -> int:
        """The last token is only a target, so it takes no room in the context."""
        return -request_limits.PROMPT_TOKENS if self.windows else -1

    def _steering(self, length: int) -> Steering | None:
        return self.steering.for_prompt(length - self.scored, length - 1) if self.steering else None

    def check(self, prompt: Prompt) -> None:
        if len(prompt.ids) <= self.scored:
            raise VLLMValidationError(
                f"The continuation's {self.scored} tokens leave no room for a context. Split it, "
                "or use perplexity().",
                parameter="prompt",
            )
        self._steering(len(prompt.ids))

    def create_request(self, request_input: RequestInput) -> "LikelihoodRequest":
        request, ids = LikelihoodRequest(input=request_input, scored=self.scored), request_input.ids
        steering, end = self._steering(len(ids)), len(ids) - 1
        size, stride, lead = self.windows or Windows(end, end, [])
        done = min(size, end)
        request.add_sequence(ids[:done], [ids[done]], self.scored - end + done, steering)
        while done < end:
            stop = min(done + stride, end)
            inputs = np.concatenate([np.array(lead, np.int32), ids[stop - size + len(lead) : stop]])
            own = steering.shifted(stop - size) if steering else None
            request.add_sequence(inputs, [ids[stop]], stop - done, own)
            done = stop
        return request


@dataclasses.dataclass(eq=False, slots=True, kw_only=True)
class ScoringRequest(PromptOnlyRequest):
    """A request for the logprobs of given tokens."""

    def add_sequence(
        self, inputs: Ints, lasts: list[Any], scored: int, steering: Steering | None
    ) -> RequestSequence:
        """Adds a sequence that scores its last positions, once with each of `lasts` at its end."""
        query = LogprobsQuery(np.append(inputs[1:], np.int32(lasts[0])), 1, others=(*lasts[1:],))
        seq = RequestSequence(
            request=self,
            prompt=inputs,
            limit=len(inputs),
            wanted_positions=range(len(inputs) - scored, len(inputs)),
            prompt_queries=(query,),
            query_kinds=(query.kind,),
            steering=steering,
            **self.input.sequence_fields(),
        )
        self.sequences.append(seq)
        return seq

    def twin_key(self) -> Hashable:
        return None if self.sequences[1:] else ()

    def can_follow(self, leader: Any) -> bool:
        """Twins differ only in their last targets, which one row of logits can serve."""
        [seq] = leader.sequences
        return (len(seq.twins or ()) + 2) * (len(seq.prompt_queries[0].others) + 1) <= MOST_TARGETS


def token_logprobs(report: Report) -> Any:
    """Returns the logprobs [positions, last targets] of a sequence's report."""
    return report.logits - report.peak[:, None] - report.log_total[:, None]


@dataclasses.dataclass(eq=False, slots=True, kw_only=True)
class LikelihoodRequest(ScoringRequest):
    """Collects the logprobs of a prompt's last `scored` tokens, and adds them up."""

    scored: int

    def abort(self) -> list[Any]:
        return [
            failures.likelihood(
                self.input.request_id, self.input.index, self.abort_reason or ABORTED
            )
        ]

    def final_output(self, answers: list[list[Any]]) -> LoglikelihoodOutput:
        report, request_input = joined([*itertools.chain(*answers)]), self.input
        if not np.isfinite(report.peak).all():
            return failures.likelihood(request_input.request_id, request_input.index, NOT_FINITE)
        logprobs = token_logprobs(report)[:, 0].tolist()
        return LoglikelihoodOutput(
            request_input.request_id,
            request_input.ids[: -self.scored].tolist(),
            request_input.ids[-self.scored :].tolist(),
            logprobs,
            math.fsum(logprobs),
            bool((report.top_ids[:, 0] == report.ids[:, 0]).all()),
            self.sequences[0].cached_tokens,
            prompt_index=request_input.index,
        )


def lead_of(tokenizer: Any) -> list[int]:
    """Returns the BOS token, if the tokenizer begins each text with it."""
    bos = None if tokenizer is None else tokenizer.bos_token_id
    return [bos] if bos is not None and tokenizer.encode("a")[0] == bos else []


def read_pairs(
    pairs: Iterable[Any],
    tokenizer: Any,
    vocab_size: int,
    options: Mapping[str, Any] | None,
    pictures: PictureIntake,
) -> tuple[list[Any], list[LikelihoodFactory]]:
    """Returns the prompts and the params of (context, continuation) pairs, as two lists.

    A bad pair has its error in place of a prompt.
    """
    tokenization = Tokenization.parse(options)
    if tokenization.side == "right":
        raise invalid("truncation_side", "right", "be 'left', which keeps the continuation")
    reader = _PairReader(tokenizer, vocab_size, tokenization.add_special_tokens)

    def parsed(pair: Any) -> tuple[Prompt, Prompt]:
        before, after = _sides(pair)
        pictures.start(before, reading)
        return before, after

    def read(sides: tuple[Prompt, Prompt]) -> tuple[Prompt, LikelihoodFactory]:
        pictures.expand(sides[0])
        return reader.read(*sides)

    results, failed = list(rows_of("pairs", pairs)), set[int]()
    with Reading(copies=False) as reading:
        for stage, index in itertools.product((parsed, read), range(len(results))):
            try:
                results[index] = results[index] if index in failed else stage(results[index])
            except BAD_INPUT as error:
                results[index] = at_index(error, "Pair", index), LikelihoodFactory(0)
                failed.add(index)
    return [prompt for prompt, _ in results], [params for _, params in results]


def _sides(pair: Any) -> tuple[Prompt, Prompt]:
    pair = pair.tolist() if isinstance(pair, np.ndarray) else pair
    if not (isinstance(pair, tuple | list) and len(pair) == 2):
        raise TypeError("loglikelihood() takes a list of (context, continuation) pairs.")
    before, after = map(Prompt.parse, pair)
    for side in before, after:
        side.refuse_embeds("loglikelihood")
    after.refuse_pictures("A continuation")
    return before, after


class _PairReader:
    """Turns a (context, continuation) pair into one prompt of token ids, and its params."""

    def __init__(self, tokenizer: Any, vocab_size: int, add_special_tokens: bool) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._lead = lead_of(tokenizer) if add_special_tokens else []
        self._encode = functools.cache(self._encoded)  # Contexts and labels come many times.
        self._start = None  # This token stands in for an empty context.
        if tokenizer is not None:
            bos = tokenizer.bos_token_id
            self._start = tokenizer.eos_token_id if bos is None else bos

    def read(self, before: Prompt, after: Prompt) -> tuple[Prompt, LikelihoodFactory]:
        context, continuation = self._ids(before), self._ids(after)
        if continuation and before.ids is None and after.ids is None:
            # A token that spans the boundary belongs to the continuation.
            whole = self._encoded(f"{before.text}{after.text}")
            same = map(operator.eq, context, whole)
            edge = sum(itertools.takewhile(bool, same))
            context, continuation = whole[:edge], whole[edge:]
        if before.ids is None and context[:1] != self._lead:
            context = self._lead + context
        if not context and self._start is not None:
            context = [self._start]
        for name, ids in ("context", context), ("continuation", continuation):
            if not ids:
                raise VLLMValidationError(f"The {name} needs at least one token.", parameter=name)
        prompt = Prompt(None, context + continuation, before.cache_salt, media=before.media)
        return prompt, LikelihoodFactory(len(continuation))

    def _ids(self, prompt: Prompt) -> list[int]:
        if prompt.ids is not None:
            return checked_ids(prompt.ids, self._vocab_size).tolist() if len(prompt.ids) else []
        if self._tokenizer is None:
            raise needs_tokenizer("A text prompt", "prompt", "Pass token ids")
        return self._encode(prompt.text)

    def _encoded(self, text: str | None) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))
