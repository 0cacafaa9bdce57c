"""Validates and tokenises raw requests, and turns them into requests for the engine.

Unless bad prompts are skipped, no request of a call reaches the scheduler until all are valid.
"""

import contextlib
import dataclasses
import functools
import itertools
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from jaxllm._utils.checks import check_integer, check_length, check_number, is_integer
from jaxllm.engine.arg_utils import EngineArgs
from jaxllm.engine.images.intake import PictureIntake, Reading
from jaxllm.engine.requests.base import Request, RequestFactory, RequestInput
from jaxllm.engine.requests.factory import SamplingParamsProcessor
from jaxllm.engine.requests.likelihood import LikelihoodFactory
from jaxllm.engine.requests.pooling import PoolingParamsProcessor
from jaxllm.engine.requests.replies import Reply
from jaxllm.engine.requests.selection import SelectionFactory
from jaxllm.engine.requests.sites import SiteChecker
from jaxllm.engine.startup.generation_config import GenerationConfig
from jaxllm.engine.text.continuations import Continuations
from jaxllm.engine.text.embeds import checked_embeds
from jaxllm.engine.text.prompts import (
    Media,
    Prompt,
    Tokenization,
    checked_ids,
    checked_segments,
    plainly_longer,
    tokenise,
    too_long,
)
from jaxllm.engine.text.tokenizer import needs_tokenizer
from jaxllm.errors import BAD_INPUT, VLLMValidationError, at_index, invalid, unsupported
from jaxllm.lora.adapter import Adapter
from jaxllm.lora.base_model import BaseModel
from jaxllm.lora.library import Library
from jaxllm.models.loader.config import ModelConfig
from jaxllm.models.loader.pooling import lasting
from jaxllm.models.loader.source import Source
from jaxllm.pooling_params import PoolingParams
from jaxllm.runner.step.adapters import targets_of
from jaxllm.runner.weights import WeightStore
from jaxllm.sampling_params import BeamSearchParams, RequestOutputKind, SamplingParams
from jaxllm.scheduler.config import SchedulerConfig
from jaxllm.scheduler.interventions import PromptEmbeds
from jaxllm.selection_params import SelectionParams

logger = logging.getLogger(__name__)

_CHARACTERS_A_BATCH = 2**18


@dataclasses.dataclass(slots=True)
class RawRequest:
    """Holds one request as the caller gave it, before any check.

    `prompt` may be an exception, which says why no prompt could be made.
    """

    request_id: str
    prompt: Any
    params: Any
    lora_request: Any = None
    priority: Any = 0
    arrival_time: Any = None
    prompt_text: str | None = None
    trace_headers: Any = None
    index: int | None = None  # The prompt's place within its call.
    reply: Reply | None = None  # It is set if the prompt is a conversation's.
    mm_processor_kwargs: Any = None  # The call's. The prompt's own come on top.
    is_remote: bool = False  # It is from a server's client, who may not name just any file or host.
    started: Prompt | None = None  # The parsed prompt, if `look_ahead` has begun on its pictures.


@dataclasses.dataclass(frozen=True)
class _Generating(RequestFactory):
    """Stands in for the factory of `SamplingParams` until the prompts are known to fit."""

    keep: int | None = None
    max_tokens: int | None = None

    @property
    def spare(self) -> int:
        return int(self.max_tokens != 0)


def _in_batches(raw_requests: list[RawRequest]) -> Iterator[range]:
    """Divides the indices of raw requests into batches whose texts are tokenised together."""
    start = characters = 0
    for stop, raw in enumerate(raw_requests, 1):
        text = raw.prompt.get("prompt") if isinstance(raw.prompt, Mapping) else raw.prompt
        texts = (text.text, text.second_text) if isinstance(text, Prompt) else (text,)
        characters += sum(len(each) for each in texts if isinstance(each, str))
        if characters >= _CHARACTERS_A_BATCH or stop == len(raw_requests):
            yield range(start, stop)
            start, characters = stop, 0


class InputProcessor:
    """Checks prompts, params and adapters, tokenises texts, and creates the requests."""

    def __init__(
        self,
        args: EngineArgs,
        config: ModelConfig,
        source: Source,
        store: WeightStore,
        limits: SchedulerConfig,
        tokenizer: Any,
        generation: GenerationConfig,
        pictures: PictureIntake,
    ) -> None:
        self.pictures = pictures
        self._args, self._config, self._tokenizer = args, config, tokenizer
        self.source, self._store, self._model = lasting(source), store, store.skeleton
        self._library = None
        if args.enable_lora:
            capacity = max(args.max_cpu_loras or 0, args.max_loras)
            checks = args.max_lora_rank, store.holds, config.dtype, args.max_expert_lora_rank
            targets = targets_of(self._model, *checks)
            self._library = Library(targets, capacity, source, BaseModel(config.model, store))
        vision = None if isinstance(config._vision, str) else config._vision
        self.sites = SiteChecker(
            self._model, limits, vision.is_two_way if vision else lambda _: False
        )
        self._continuations = Continuations(tokenizer)
        self.generation = SamplingParamsProcessor(
            args, config, tokenizer, generation.eos_ids, generation.suppressed, self.sites
        )
        self._warned_of_priority = False
        self._numbers = itertools.count()
        if config.runner_type == "pooling":
            self.factory(PoolingParams())  # This makes bad pooling settings fail at startup.

    @functools.cached_property
    def pooling(self) -> PoolingParamsProcessor:
        """Returns the processor of `PoolingParams`.

        It is made on first use, because it looks for files that few generating models have.
        """
        return PoolingParamsProcessor(
            self._args, self._config, self._store, self.source, self._tokenizer, self.sites
        )

    def library(self) -> Library:
        """Returns the library of LoRA adapters, or raises if the engine lacks `enable_lora`."""
        if self._library is None:
            raise invalid("enable_lora", False, "be True to use a lora_request")
        return self._library

    def _adapter(self, request: Any, memo: dict[Any, Any]) -> Adapter | None:
        """Returns the adapter of a `LoRARequest`, or None if there is no such request.

        `memo` keeps the adapter or its error, so that one call tries to load each adapter only
        once.
        """
        if request is None:
            return None
        key = (
            "adapter",
            repr(request),
            *(
                id(getattr(request, name, None))
                for name in ("lora_tensors", "peft_config", "factors")
            ),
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
        """Raises if the model was loaded only for pooling, and so cannot compute logits."""
        if "generate" not in self._config.supported_tasks:
            raise RuntimeError(
                f"{self._config.model!r} has runner_type='pooling' and cannot generate or score "
                f"tokens. Its tasks are {', '.join(self._config.supported_tasks)}: use embed(), "
                "classify(), score() or encode()."
            )

    def factory(
        self,
        params: object,
        output_kind: RequestOutputKind | None = None,
        memo: dict[int, Any] | None = None,
        reply: Reply | None = None,
    ) -> RequestFactory:
        """Checks params of any kind, and returns the factory that makes requests from them."""
        if isinstance(params, PoolingParams):
            return self.pooling.factory(params)
        if isinstance(params, BeamSearchParams):
            raise unsupported("params", params, "Pass them to beam_search().")
        if not isinstance(params, SamplingParams | SelectionParams | LikelihoodFactory):
            raise TypeError(
                f"Expected jaxllm's SamplingParams or PoolingParams, got {type(params)}."
            )
        self.require_head()
        if isinstance(params, LikelihoodFactory):
            return params
        if isinstance(params, SelectionParams):
            params = dataclasses.replace(params)  # This checks fields that were assigned since.
            steering = self.sites.steering(params.steering_vectors)
            sizes = self._config.max_model_len, self.sites.sites.depth
            return SelectionFactory(params, steering, self._continuations, *sizes)
        return self.generation.factory(params, output_kind, {} if memo is None else memo, reply)

    def prepare(
        self,
        raw_requests: list[RawRequest],
        tokenization_kwargs: Mapping[str, Any] | None,
        output_kind: RequestOutputKind | None = None,
        *,
        skip: bool = False,
        blocks: bool = False,
    ) -> list[Request | Exception]:
        """Returns a request for each raw request, ready to be added to the engine.

        `output_kind` overrides that of the params. Errors name the index of their prompt. With
        `skip`, an error takes its request's place in the result, and is not raised. `blocks` says
        that the caller waits for the outputs, and so cannot change a picture meanwhile.
        """
        arguments = raw_requests, tokenization_kwargs, output_kind
        results = self.request_inputs(*arguments, skip=skip, blocks=blocks)
        # Seeds are assigned only now, so that a failed call does not change later results.
        return [r if isinstance(r, Exception) else r[0].create_request(r[1]) for r in results]

    def request_inputs(
        self,
        raw_requests: list[RawRequest],
        tokenization_kwargs: Mapping[str, Any] | None,
        output_kind: RequestOutputKind | None = None,
        *,
        skip: bool = False,
        blocks: bool = False,
    ) -> list[tuple[RequestFactory, RequestInput] | Exception]:
        """Checks and tokenises raw requests, and returns the factory and the input of each.

        It takes the arguments of `prepare`, but creates no request and so uses up no seed.
        """
        tokenization = Tokenization.parse(tokenization_kwargs)
        memo: dict[Any, Any] = {}  # Most calls share one params object, which is checked once.
        results: dict[int, Any] = {}
        measured: dict[int, tuple[Prompt, RequestFactory, Tokenization]] = {}

        def each(numbers: Iterable[int], stage: Callable[[int, RawRequest], None]) -> None:
            for number in numbers:
                if number not in results:
                    try:
                        stage(number, raw := raw_requests[number])
                    except BAD_INPUT as error:
                        if error is not raw.prompt:
                            at_index(error, "Prompt", raw.index or 0)
                        if not skip:
                            raise
                        results[number] = error.with_traceback(None)

        def parse(number: int, raw: RawRequest) -> None:
            if isinstance(raw.prompt, Exception):
                raise raw.prompt
            if (key := ("sizes", id(raw.params))) not in memo:
                sizes = self._sizes(raw.params)
                longest = self._config.max_model_len - sizes.spare
                memo[key] = sizes, sizes.tokenization(tokenization, longest)
            sizes, rule = memo[key]
            measured[number] = self._parsed(raw, reading), sizes, rule

        def finish(number: int, raw: RawRequest) -> None:
            prompt, factory, _ = measured[number]
            if isinstance(factory, _Generating):
                if (key := (id(raw.params), id(raw.reply))) not in memo:
                    memo[key] = self.factory(raw.params, output_kind, memo, raw.reply)
                factory = memo[key]
            results[number] = factory, self._request_input(raw, prompt, factory, memo)

        # A prompt that is too long is refused before later ones are read, or any grammar compiled.
        with Reading(copies=not blocks) as reading:
            for some in _in_batches(raw_requests):
                each(some, parse)
                each(some, lambda number, _: self._read(*measured[number]))
                parsed = (measured[number] for number in some if number not in results)
                texts = [(prompt, rule) for prompt, _, rule in parsed if prompt.ids is None]
                tokenise(self._tokenizer, texts, segments=self._model.dimensions.segments > 1)
                each(some, lambda number, _: self._fit(*measured[number]))
        each(range(len(raw_requests)), finish)
        return [results[number] for number in range(len(raw_requests))]

    def _sizes(self, params: object) -> RequestFactory:
        """Returns a factory that knows how long a prompt may be, and is quick to make."""
        if not isinstance(params, SamplingParams):
            return self.factory(params)
        self.require_head()
        check_length("truncate_prompt_tokens", params.truncate_prompt_tokens, 1)
        most = params.max_tokens if is_integer(params.max_tokens) else None
        return _Generating(params.truncate_prompt_tokens, most)

    def look_ahead(self, raw: RawRequest) -> None:
        """Begins to check a request's pictures, for a job that reads its prompts one by one."""
        if isinstance(raw.prompt, Mapping) and "multi_modal_data" in raw.prompt:
            with contextlib.suppress(*BAD_INPUT):  # `prepare` will report it in its turn.
                raw.started = self._parsed(raw, Reading())
                raw.prompt = {"prompt": raw.started.text}  # The caller's pictures may be freed.

    def _parsed(self, raw: RawRequest, reading: Reading) -> Prompt:
        given = raw.started or raw.prompt
        prompt = dataclasses.replace(given) if isinstance(given, Prompt) else Prompt.parse(given)
        if prompt.media:
            self.pictures.start(prompt, reading, raw.mm_processor_kwargs, is_remote=raw.is_remote)
        return prompt if prompt.embeds is None else self._with_checked_embeds(prompt)

    def _read(self, prompt: Prompt, factory: RequestFactory, tokenization: Tokenization) -> None:
        """Makes room for a prompt's pictures, and checks its text, in place."""
        if prompt.media:
            self.pictures.expand(prompt)
        if prompt.ids is None:
            for text in prompt.text, prompt.second_text:
                self._check_text(text or "", factory, tokenization)
            prompt.ids = factory.own_ids(prompt, tokenization)

    def _with_checked_embeds(self, prompt: Prompt) -> Prompt:
        if not self._args.enable_prompt_embeds:
            raise invalid("enable_prompt_embeds", False, "be True to pass prompt_embeds")
        ids, embeds = checked_embeds(prompt.embeds, prompt.ids, prompt.is_token, self._model)
        return dataclasses.replace(prompt, ids=ids, embeds=embeds.vectors, is_token=embeds.is_token)

    def _check_text(self, text: str, factory: RequestFactory, tokenization: Tokenization) -> None:
        """Refuses a text if there is no tokenizer, or if its start alone exceeds the context."""
        if self._tokenizer is None:
            raise needs_tokenizer("A text prompt", "prompt", "Pass prompt_token_ids")
        context = self._config.max_model_len
        is_cut = tokenization.keep is not None and tokenization.keep <= context + 1
        if not is_cut and plainly_longer(self._tokenizer, text, context):
            raise self._too_long(f"more than {context}", factory)

    def _too_long(self, length: int | str, factory: RequestFactory) -> VLLMValidationError:
        max_tokens = factory.max_tokens if isinstance(factory, _Generating) else None
        return too_long(length, self._config.max_model_len, factory.spare, max_tokens)

    def _fit(self, prompt: Prompt, factory: RequestFactory, tokenization: Tokenization) -> None:
        """Checks a tokenised prompt's ids, truncates it in place, and raises if it is too long."""
        dims, cut = self._model.dimensions, tokenization.cut
        prompt.ids = ids = checked_ids(prompt.ids, dims.vocab)
        if prompt.media:
            return self._fit_pictures(prompt, prompt.media, factory, tokenization)
        if prompt.segments is not None:
            prompt.segments = cut(checked_segments(prompt.segments, len(ids), dims.segments))
        prompt.ids = ids = cut(ids)
        if len(ids) > self._config.max_model_len - factory.spare:
            raise self._too_long(len(ids), factory)
        if prompt.embeds is not None:
            prompt.embeds, prompt.is_token = cut(prompt.embeds), cut(prompt.is_token)

    def _fit_pictures(
        self, prompt: Prompt, media: Media, factory: RequestFactory, tokenization: Tokenization
    ) -> None:
        self.pictures.place(prompt)
        if len(prompt.ids) > self._config.max_model_len - factory.spare:
            raise self.pictures.too_long(len(prompt.ids), media)
        if len(tokenization.cut(prompt.ids)) < len(prompt.ids):
            way_out = f"It cannot shorten a prompt with pictures, here of {len(prompt.ids)} tokens."
            raise unsupported("truncate_prompt_tokens", tokenization.keep, way_out)

    def _request_input(
        self, raw: RawRequest, prompt: Prompt, factory: RequestFactory, memo: dict[Any, Any]
    ) -> RequestInput:
        """Checks a prompt that fits against its options, and returns the result."""
        factory.check(prompt)
        embeds = None if prompt.embeds is None else PromptEmbeds(prompt.embeds, prompt.is_token)
        factory.check_adapter(adapter := self._adapter(raw.lora_request, memo))
        if adapter and adapter.changes_tower and prompt.images:
            way_out = "It changes the vision tower, and so takes no pictures. Merge it with PEFT."
            raise unsupported("lora_request", raw.lora_request.lora_name, way_out)
        arrival, headers = raw.arrival_time, raw.trace_headers
        if arrival is not None:
            check_number("arrival_time", arrival, 0)
        if not isinstance(headers, Mapping | None):
            raise invalid("trace_headers", headers, "be a dict")
        return RequestInput(
            raw.request_id,
            raw.index,
            prompt.text if raw.prompt_text is None else raw.prompt_text,
            prompt.ids,
            prompt.segments,
            prompt.cache_salt,
            raw.lora_request and raw.lora_request.without_arrays(),
            adapter,
            self._priority(raw.priority),
            time.time() if arrival is None else float(arrival),
            headers,
            self._numbers,
            embeds,
            prompt.images,
        )

    def _priority(self, priority: Any) -> int:
        """Returns the checked priority, or 0 if the scheduling policy ignores priorities."""
        check_integer("priority", priority)
        if priority and self._args.scheduling_policy != "priority":
            if not self._warned_of_priority:
                logger.warning("Priorities are ignored under scheduling_policy='fcfs'.")
            priority, self._warned_of_priority = 0, True
        return int(priority)
