"""Validates and tokenises submissions. Nothing reaches the scheduler unless all of a call does."""

import contextlib
import copy
import dataclasses
import itertools
import logging
import random
import time
from collections.abc import Iterator, Mapping
from typing import Any

from jaxllm._checks import check_integer, check_number, is_one_of
from jaxllm.engine.arg_utils import EngineArgs
from jaxllm.engine.completion import Request, Sample
from jaxllm.engine.prompts import Prompt, Tokenization, checked_ids
from jaxllm.engine.restrictions import RuleMaker
from jaxllm.errors import VLLMValidationError, unsupported
from jaxllm.models.config import ModelConfig
from jaxllm.sampling.settings import to_words
from jaxllm.sampling_params import RequestOutputKind, SamplingParams
from jaxllm.scheduler.sequence import Ints
from jaxllm.structured.rules import Rules

logger = logging.getLogger(__name__)

# Options that would change a result and are not implemented, with the values that ask for nothing.
_REFUSED: Mapping[str, tuple[Any, ...]] = {
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "repetition_penalty": (1,),
    "routed_experts_prompt_start": (0, None),
    "bad_words": ([],),
    "logits_processors": (None, []),
    **dict.fromkeys(
        (
            *("logprobs", "prompt_logprobs", "logprob_token_ids", "prompt_logprob_start"),
            *("repetition_detection", "thinking_token_budget", "prompt_logprob_token_ids"),
            *("trace_decode_token_ids", "watermarking"),
        ),
        (None,),
    ),
}


@dataclasses.dataclass(slots=True)
class Submission:
    """One request as the caller gave it."""

    request_id: str
    prompt: Any
    params: Any
    lora_request: Any = None
    priority: Any = 0
    arrival_time: Any = None
    prompt_text: str | None = None


class Intake:
    def __init__(
        self, args: EngineArgs, config: ModelConfig, tokenizer: Any, eos_ids: frozenset[int]
    ) -> None:
        self._tokenizer = tokenizer
        self._vocab_size, self._max_model_len = config.get_vocab_size(), config.max_model_len
        self._eos: dict[int, int | None] = {token: token for token in eos_ids}
        if tokenizer is not None and tokenizer.eos_token_id is not None:
            self._eos[tokenizer.eos_token_id] = None
        self._rule_maker = RuleMaker(args, tokenizer, self._vocab_size, self._eos)
        self._honours_priority = args.scheduling_policy == "priority"
        self._warned_of_priority = False
        self._seeds = random.Random(int(args.seed))  # For requests without one.
        self._numbers = itertools.count()

    def prepare(
        self,
        submissions: list[Submission],
        tokenization_kwargs: Mapping[str, Any] | None,
        output_kind: RequestOutputKind | None = None,
    ) -> list[Request]:
        """`output_kind` overrides that of the params. Errors name the index of their prompt."""
        tokenization = Tokenization.parse(tokenization_kwargs)
        # By id: most calls give all prompts the same object.
        checked: dict[int, tuple[SamplingParams, Rules | None]] = {}
        prompts = []
        for index, submission in enumerate(submissions):
            with _naming(index):
                if submission.lora_request is not None:
                    raise unsupported("lora_request", submission.lora_request)
                if id(submission.params) not in checked:
                    params = self._checked(submission.params, output_kind)
                    checked[id(submission.params)] = params, self._rule_maker.rules(params)
                prompts.append(Prompt.parse(submission.prompt))
                if prompts[-1].ids is None and self._tokenizer is None:
                    raise _needs_tokenizer("prompt", "Pass prompt_token_ids")
        self._tokenise([prompt for prompt in prompts if prompt.ids is None], tokenization)

        accepted = []
        for index, (submission, prompt) in enumerate(zip(submissions, prompts, strict=True)):
            with _naming(index):
                params, rules = checked[id(submission.params)]
                ids = self._fitted(prompt, params, tokenization)
                accepted.append((submission, prompt, params, rules, ids, self._urgency(submission)))
        # Only now are seeds drawn, so that a failed call does not change later results.
        return [self._request(*parts) for parts in accepted]

    def _checked(self, given: object, output_kind: RequestOutputKind | None) -> SamplingParams:
        if not isinstance(given, SamplingParams):
            if type(given).__name__ in ("PoolingParams", "BeamSearchParams"):
                raise unsupported("params", given, "Pass SamplingParams.")
            raise TypeError(f"Expected jaxllm's SamplingParams, got {type(given)}.")
        params = copy.copy(given)
        params.__post_init__()  # Fields may have been assigned since. It also copies the lists.
        params.output_kind = output_kind or params.output_kind
        for name, neutral in _REFUSED.items():
            if not is_one_of(getattr(params, name), neutral):
                raise unsupported(name, getattr(params, name))
        if params.best_of not in (None, params.n):
            raise unsupported("best_of", params.best_of, "Use n.")
        if params.stop and self._tokenizer is None:
            raise _needs_tokenizer("stop", "Pass stop_token_ids")
        return params

    def _tokenise(self, prompts: list[Prompt], tokenization: Tokenization) -> None:
        if prompts:
            encoded = self._tokenizer(
                [prompt.text for prompt in prompts],
                add_special_tokens=tokenization.add_special_tokens,
                return_attention_mask=False,
                verbose=False,
            )
            for prompt, ids in zip(prompts, encoded["input_ids"], strict=True):
                prompt.ids = ids

    def _fitted(self, prompt: Prompt, params: SamplingParams, tokenization: Tokenization) -> Ints:
        if params.truncate_prompt_tokens is not None:
            tokenization = dataclasses.replace(tokenization, keep=params.truncate_prompt_tokens)
        longest = self._max_model_len - 1
        ids = tokenization.cut(checked_ids(prompt.ids, self._vocab_size), longest)
        if len(ids) > longest:
            raise VLLMValidationError(
                f"The prompt has {len(ids)} tokens, and max_model_len={self._max_model_len} must "
                "also hold one of output. Shorten it, raise max_model_len (and the cache's "
                "capacity with it), or pass tokenization_kwargs={'truncate_prompt_tokens': -1}.",
                parameter="prompt",
                value=len(ids),
            )
        return ids

    def _urgency(self, submission: Submission) -> tuple[int, float]:
        priority, arrival = submission.priority, submission.arrival_time
        check_integer("priority", priority)
        if arrival is not None:
            check_number("arrival_time", arrival, 0)
        if priority and not self._honours_priority:
            if not self._warned_of_priority:
                logger.warning("Priorities are ignored under scheduling_policy='fcfs'.")
            priority, self._warned_of_priority = 0, True
        return int(priority), time.time() if arrival is None else float(arrival)

    def _request(
        self,
        submission: Submission,
        prompt: Prompt,
        params: SamplingParams,
        rules: Rules | None,
        ids: Ints,
        urgency: tuple[int, float],
    ) -> Request:
        # A constraint that has run out ends the output, whatever `ignore_eos` says.
        stop_ids = {} if params.ignore_eos and not (rules and rules.constraint) else self._eos
        if params.stop_token_ids:
            stop_ids = {int(token): int(token) for token in params.stop_token_ids} | stop_ids
        request = Request(
            submission.request_id,
            prompt.text if submission.prompt_text is None else submission.prompt_text,
            ids.tolist(),
            params,
            stop_ids,
            self._tokenizer if params.detokenize else None,
            rules,
            unfinished=params.n,
        )
        seed = self._seeds.getrandbits(96) if params.seed is None else int(params.seed)
        room = self._max_model_len - len(ids)
        budget = int(min(params.max_tokens or room, room))
        request.samples = [
            Sample(
                request=request,
                index=index,
                prompt=ids,
                limit=len(ids) + budget,
                guide=rules.guide(budget) if rules else None,
                urgency=(*urgency, next(self._numbers)),
                sampling=to_words(params, seed, index, self._vocab_size),
                cache_salt=prompt.cache_salt,
                reads_cache=not params.skip_reading_prefix_cache,
            )
            for index in range(params.n)
        ]
        return request


def _needs_tokenizer(name: str, way_out: str) -> VLLMValidationError:
    message = f"A text {name} needs a tokenizer. {way_out}, or drop skip_tokenizer_init."
    return VLLMValidationError(message, parameter=name)


@contextlib.contextmanager
def _naming(index: int) -> Iterator[None]:
    try:
        yield
    except (VLLMValidationError, TypeError) as error:
        error.args = (f"Prompt at index {index}: {error}",)
        raise
