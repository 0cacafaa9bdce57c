"""Computes the log-likelihood of continuations, for `LLM.loglikelihood`.

No token is sampled, and logits are computed only for the positions that predict the continuation.
"""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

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
from jaxllm.engine.text.prompts import Prompt, Tokenization, checked_ids
from jaxllm.engine.text.tokenizer import needs_tokenizer
from jaxllm.errors import BAD_INPUT, VLLMValidationError, at_index, invalid
from jaxllm.outputs import LoglikelihoodOutput
from jaxllm.runner.step.prompt_outputs import MOST_TARGETS, LogprobsQuery, joined


@dataclasses.dataclass(frozen=True)
class LikelihoodFactory(RequestFactory):
    """Creates requests whose prompt is a context followed by `scored` tokens of continuation."""

    spare = -1  # The last token is only a target, so it takes no room in the context.

    scored: int

    def check(self, length: int) -> None:
        if length <= self.scored:
            raise VLLMValidationError(
                f"The continuation's {self.scored} tokens leave no room for a context. Split it.",
                parameter="prompt",
            )

    def create_request(self, request_input: RequestInput) -> "LikelihoodRequest":
        request, ids = LikelihoodRequest(input=request_input, scored=self.scored), request_input.ids
        request.sequences = [
            RequestSequence(
                request=request,
                prompt=ids[:-1],
                limit=len(ids) - 1,
                wanted_positions=range(len(ids) - 1 - self.scored, len(ids) - 1),
                prompt_queries=(query := LogprobsQuery(ids[1:], 1),),
                query_kinds=(query.kind,),
                **request_input.sequence_fields(),
            )
        ]
        return request


@dataclasses.dataclass(eq=False, slots=True, kw_only=True)
class LikelihoodRequest(PromptOnlyRequest):
    """Collects the logprobs of a prompt's last `scored` tokens, and adds them up."""

    scored: int

    def can_follow(self, leader: Any) -> bool:
        """Labels of one token differ only in their target, which one row of logits can serve."""
        return len(leader.sequences[0].twins or ()) + 1 < MOST_TARGETS

    def abort(self) -> list[Any]:
        return [
            failures.likelihood(
                self.input.request_id, self.input.index, self.abort_reason or ABORTED
            )
        ]

    def final_output(self, chunks: list[Any]) -> LoglikelihoodOutput:
        [seq], request_input = self.sequences, self.input
        report = joined(chunks)
        if not np.isfinite(report.peak).all():
            return failures.likelihood(request_input.request_id, request_input.index, NOT_FINITE)
        logprobs = (report.logits[:, 0] - report.peak - report.log_total).tolist()
        return LoglikelihoodOutput(
            request_input.request_id,
            request_input.ids[: -self.scored].tolist(),
            request_input.ids[-self.scored :].tolist(),
            logprobs,
            math.fsum(logprobs),
            bool((report.top_ids[:, 0] == report.ids[:, 0]).all()),
            seq.cached_tokens,
            prompt_index=request_input.index,
        )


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
        self._lead: list[int] = []
        self._encode = functools.cache(self._encoded)  # Contexts and labels come many times.
        self._start = None  # This token stands in for an empty context.
        if tokenizer is not None:
            bos = tokenizer.bos_token_id
            self._lead = [bos] if add_special_tokens and tokenizer.encode("a")[0] == bos else []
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
