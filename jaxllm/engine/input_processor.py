"""Validates and tokenises submissions. Nothing reaches the scheduler unless all of a call does."""

import dataclasses
import functools
import itertools
import logging
import time
from collections.abc import Mapping
from typing import Any

from jaxllm._checks import check_integer, check_number
from jaxllm.engine.arg_utils import EngineArgs
from jaxllm.engine.requests.base import Job, Recipe, Ticket
from jaxllm.engine.requests.factory import GenerationMaker
from jaxllm.engine.requests.likelihood import Likelihood
from jaxllm.engine.requests.pooling import PoolingMaker
from jaxllm.engine.text.prompts import (
    Prompt,
    Tokenization,
    checked_ids,
    checked_segments,
    plainly_longer,
    tokenise,
)
from jaxllm.engine.text.tokenizer import needs_tokenizer
from jaxllm.errors import BAD_INPUT, VLLMValidationError, invalid, unsupported
from jaxllm.lora.adapter import Adapter
from jaxllm.lora.library import Library
from jaxllm.models.config import ModelConfig
from jaxllm.models.loader.source import Source
from jaxllm.models.pooling import lasting
from jaxllm.pooling_params import PoolingParams
from jaxllm.runner.adapters import targets_of
from jaxllm.runner.weights import WeightStore
from jaxllm.sampling_params import BeamSearchParams, RequestOutputKind, SamplingParams

logger = logging.getLogger(__name__)


@dataclasses.dataclass(slots=True)
class Submission:
    """One request as the caller gave it. An exception for a prompt says why there is none."""

    request_id: str
    prompt: Any
    params: Any
    lora_request: Any = None
    priority: Any = 0
    arrival_time: Any = None
    prompt_text: str | None = None
    trace_headers: Any = None
    index: int | None = None  # Within its call.


class Intake:
    def __init__(
        self,
        args: EngineArgs,
        config: ModelConfig,
        source: Source,
        store: WeightStore,
        tokenizer: Any,
        eos_ids: frozenset[int],
    ) -> None:
        self._args, self._config, self._tokenizer = args, config, tokenizer
        self.source, self._store, self._model = lasting(source), store, store.skeleton
        self._library = None
        if args.enable_lora:
            capacity = max(args.max_cpu_loras or 0, args.max_loras)
            targets = targets_of(self._model, args.max_lora_rank, store.holds)
            self._library = Library(targets, capacity, source)
        self.generation = GenerationMaker(args, config, tokenizer, eos_ids)
        self._warned_of_priority = False
        self._numbers = itertools.count()
        if config.runner_type == "pooling":
            self.recipe(PoolingParams())  # Settings that cannot serve fail now.

    @functools.cached_property
    def pooling(self) -> PoolingMaker:
        """Made on first use, because it looks for files that few generating models have."""
        return PoolingMaker(self._args, self._config, self._store, self.source, self._tokenizer)

    def library(self) -> Library:
        if self._library is None:
            raise invalid("enable_lora", False, "be True to use a lora_request")
        return self._library

    def _adapter(self, request: Any, memo: dict[Any, Any]) -> Adapter | None:
        """One call reads an adapter once, and fails on a bad one as soon each time."""
        if request is None:
            return None
        key = (
            "adapter",
            repr(request),
            *(id(getattr(request, name, None)) for name in ("lora_tensors", "peft_config")),
        )
        if key not in memo:
            try:
                memo[key] = self.library().get(request)
            except VLLMValidationError as error:
                memo[key] = error
        if isinstance(found := memo[key], VLLMValidationError):
            raise VLLMValidationError(str(found), parameter=found.parameter, value=found.value)
        return found  # type: ignore[no-any-return]

    def require_head(self) -> None:
        if "generate" not in self._config.supported_tasks:
            raise RuntimeError(
                f"{self._config.model!r} has runner_type='pooling' and cannot generate or score "
                f"tokens. Its tasks are {', '.join(self._config.supported_tasks)}: use embed(), "
                "classify(), score() or encode()."
            )

    def recipe(
        self,
        params: object,
        output_kind: RequestOutputKind | None = None,
        memo: dict[int, Any] | None = None,
    ) -> Recipe:
        if isinstance(params, PoolingParams):
            return self.pooling.recipe(params)
        if isinstance(params, BeamSearchParams):
            raise unsupported("params", params, "Pass them to beam_search().")
        if not isinstance(params, SamplingParams | Likelihood):
            raise TypeError(
                f"Expected jaxllm's SamplingParams or PoolingParams, got {type(params)}."
            )
        self.require_head()
        if isinstance(params, Likelihood):
            return params
        return self.generation.recipe(params, output_kind, {} if memo is None else memo)

    def prepare(
        self,
        submissions: list[Submission],
        tokenization_kwargs: Mapping[str, Any] | None,
        output_kind: RequestOutputKind | None = None,
        *,
        skip: bool = False,
    ) -> list[Job | Exception]:
        """`output_kind` overrides that of the params. Errors name the index of their prompt.

        With `skip`, an error takes its submission's place, and is not raised.
        """
        results = self.tickets(submissions, tokenization_kwargs, output_kind, skip=skip)
        # Only now are seeds drawn, so that a failed call does not change later results.
        return [r if isinstance(r, Exception) else r[0].job(r[1]) for r in results]

    def tickets(
        self,
        submissions: list[Submission],
        tokenization_kwargs: Mapping[str, Any] | None,
        output_kind: RequestOutputKind | None = None,
        *,
        skip: bool = False,
    ) -> list[tuple[Recipe, Ticket] | Exception]:
        tokenization = Tokenization.parse(tokenization_kwargs)
        memo: dict[Any, Any] = {}  # By id: most calls give all prompts the same params.
        results: dict[int, Any] = {}
        adapters: dict[int, Adapter | None] = {}
        parsed: dict[int, tuple[Recipe, Prompt, Tokenization]] = {}

        def failed(number: int, error: Exception) -> None:
            if error is not submissions[number].prompt:
                error.args = (f"Prompt at index {submissions[number].index or 0}: {error}",)
            if not skip:
                raise error
            results[number] = error.with_traceback(None)

        for number, submission in enumerate(submissions):
            try:
                if isinstance(submission.prompt, Exception):
                    raise submission.prompt
                adapters[number] = self._adapter(submission.lora_request, memo)
                if (key := id(submission.params)) not in memo:
                    recipe = self.recipe(submission.params, output_kind, memo)
                    longest = self._config.max_model_len - recipe.spare
                    memo[key] = recipe, recipe.tokenization(tokenization, longest)
                prompt = Prompt.parse(submission.prompt)
                if prompt.ids is None:
                    self._check_text(prompt.text or "", *memo[key])
                    prompt.ids = memo[key][0].own_ids(prompt, memo[key][1])
                parsed[number] = memo[key][0], prompt, memo[key][1]
            except BAD_INPUT as error:
                failed(number, error)
        texts = [(prompt, rule) for _, prompt, rule in parsed.values() if prompt.ids is None]
        tokenise(self._tokenizer, texts, segments=self._model.dimensions.segments > 1)
        for number, (recipe, prompt, rule) in parsed.items():
            try:
                results[number] = (
                    recipe,
                    self._ticket(submissions[number], prompt, recipe, rule, adapters[number]),
                )
            except BAD_INPUT as error:
                failed(number, error)
        return [results[number] for number in range(len(submissions))]

    def _check_text(self, text: str, recipe: Recipe, tokenization: Tokenization) -> None:
        if self._tokenizer is None:
            raise needs_tokenizer("A text prompt", "prompt", "Pass prompt_token_ids")
        context = self._config.max_model_len
        if tokenization.keep is None and plainly_longer(self._tokenizer, text, context):
            raise self._too_long(f"more than {context}", recipe)

    def _too_long(self, length: int | str, recipe: Recipe) -> VLLMValidationError:
        room = "must also hold one of output" if recipe.spare > 0 else "must hold them"
        return VLLMValidationError(
            f"The prompt has {length} tokens, and max_model_len={self._config.max_model_len} "
            f"{room}. Shorten it, raise max_model_len (and the cache's capacity with it), or pass "
            "tokenization_kwargs={'truncate_prompt_tokens': -1}.",
            parameter="prompt",
            value=length,
        )

    def _ticket(
        self,
        submission: Submission,
        prompt: Prompt,
        recipe: Recipe,
        tokenization: Tokenization,
        adapter: Adapter | None,
    ) -> Ticket:
        dims, context = self._model.dimensions, self._config.max_model_len
        ids, segments = checked_ids(prompt.ids, dims.vocab), None
        if prompt.segments is not None:
            segments = tokenization.cut(checked_segments(prompt.segments, len(ids), dims.segments))
        ids = tokenization.cut(ids)
        if len(ids) > context - recipe.spare:
            raise self._too_long(len(ids), recipe)
        recipe.check(len(ids))
        recipe.check_adapter(adapter)
        arrival, headers = submission.arrival_time, submission.trace_headers
        if arrival is not None:
            check_number("arrival_time", arrival, 0)
        if not isinstance(headers, Mapping | None):
            raise invalid("trace_headers", headers, "be a dict")
        return Ticket(
            submission.request_id,
            submission.index,
            prompt.text if submission.prompt_text is None else submission.prompt_text,
            ids,
            segments,
            prompt.cache_salt,
            submission.lora_request,
            adapter,
            self._priority(submission.priority),
            time.time() if arrival is None else float(arrival),
            headers,
            self._numbers,
        )

    def _priority(self, priority: Any) -> int:
        check_integer("priority", priority)
        if priority and self._args.scheduling_policy != "priority":
            if not self._warned_of_priority:
                logger.warning("Priorities are ignored under scheduling_policy='fcfs'.")
            priority, self._warned_of_priority = 0, True
        return int(priority)
