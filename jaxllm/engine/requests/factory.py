"""Checks `SamplingParams`, and builds the requests that generate from them."""

import copy
import dataclasses
import functools
import random
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxllm._utils.checks import is_one_of
from jaxllm.engine.arg_utils import EngineArgs
from jaxllm.engine.requests import token_lists
from jaxllm.engine.requests.base import RequestFactory, RequestInput
from jaxllm.engine.requests.generation import GenerationRequest
from jaxllm.engine.requests.readings import PromptReadings
from jaxllm.engine.requests.replies import Reply
from jaxllm.engine.requests.restrictions import RulesBuilder
from jaxllm.engine.requests.routed_experts import RoutedExperts
from jaxllm.engine.requests.sequence import GenerationOptions, GenerationSequence
from jaxllm.engine.requests.sites import Captures, SiteChecker
from jaxllm.engine.requests.steering import CheckedSteering
from jaxllm.engine.requests.token_lists import TokenList, TokenLists
from jaxllm.engine.text.detokenizer import TokenTexts
from jaxllm.engine.text.logprobs import LogprobsProcessor
from jaxllm.engine.text.prompts import Prompt
from jaxllm.engine.text.tokenizer import needs_tokenizer
from jaxllm.errors import invalid, unsupported
from jaxllm.models.loader.config import ModelConfig
from jaxllm.runner.step.logits_edits import LogitsOptions
from jaxllm.runner.step.prompt_outputs import HiddenStatesQuery, LogprobsQuery
from jaxllm.sampling import processors
from jaxllm.sampling.settings import to_words
from jaxllm.sampling_params import RequestOutputKind, SamplingParams
from jaxllm.scheduler.interventions import Steering

# Options that would change a result and are not implemented, with the values that ask for nothing.
_REFUSED: Mapping[str, tuple[Any, ...]] = {
    "prompt_logprob_token_ids": (None,),
    "trace_decode_token_ids": (None,),
    "watermarking": (None, False),
}
# Beyond these, logits would overflow and leave the sampler nothing to compare.
_REPETITION_PENALTIES = 1e-12, 1e12


class BranchParams(SamplingParams):
    """The params of one step of a beam, which may ask for any logprobs and caches its last page."""

    # For steering, the length of the search's own prompt and the most tokens that it will run.
    lengths: tuple[int, int] | None = None


@dataclasses.dataclass(frozen=True)
class GenerationFactory(RequestFactory):
    processor: "SamplingParamsProcessor"
    options: GenerationOptions
    prompt_top: int | None  # The number of `prompt_logprobs`.
    readings: PromptReadings | None
    captures: Captures
    steering: CheckedSteering
    keep: int | None = None

    def _budget(self, length: int) -> int:
        room = self.processor.config.max_model_len - length
        return room if (most := self.options.params.max_tokens) is None else int(min(most, room))

    def _steering(self, length: int) -> Steering | None:
        """The last token that is generated is never an input, so nothing can steer it."""
        own = length, length + max(self._budget(length) - 1, 0)
        return self.steering.for_prompt(*getattr(self.options.params, "lengths", None) or own)

    def check(self, prompt: Prompt) -> None:
        self._steering(len(prompt.ids))
        if self.readings:
            self.readings.check(len(prompt.ids))
        if self.captures:
            self.processor.sites.check_fits(self.captures, prompt.images)
        if prompt.embeds is not None and self.prompt_top is not None:
            raise invalid("prompt_logprobs", self.prompt_top, "be unset for prompt_embeds")
        if (start := self.options.params.routed_experts_prompt_start or 0) > len(prompt.ids):
            rule = f"be at most the prompt's length, {len(prompt.ids)}"
            raise invalid("routed_experts_prompt_start", start, rule)

    def create_request(self, request_input: RequestInput) -> GenerationRequest:
        processor, options, ids = self.processor, self.options, request_input.ids
        params, rules = options.params, options.rules
        request = GenerationRequest(
            input=request_input,
            options=options,
            prompt_token_ids=request_input.listed_ids(),
            readings=self.readings,
        )
        seed = processor.seeds.getrandbits(96) if params.seed is None else int(params.seed)
        budget, steering = self._budget(len(ids)), self._steering(len(ids))
        thinking = None
        if rules or params.stop:
            thinking = processor.rules_builder.thinking(
                params, options.reply, request.prompt_token_ids
            )
        sampled_sites = tuple({each.site for each in options.sampled_sites.values()})
        request.sequences = [
            GenerationSequence(
                request=request,
                options=options,
                index=index,
                prompt=ids,
                limit=len(ids) + budget,
                guide=rules.guide(budget, thinking) if rules else None,
                thinking=thinking,
                sampling=to_words(params, seed, index, processor.vocab_size),
                reads_cache=not params.skip_reading_prefix_cache,
                sampled_sites=sampled_sites,
                captures=self.captures,
                steering=steering,
                is_beam=isinstance(params, BranchParams),
                **request_input.sequence_fields(),
            )
            for index in range(params.n)
        ]
        # The first sequence is the most urgent, so the prompt's outputs come before any token.
        if self.readings or self.prompt_top is not None:
            self._ask_about_prompt(request.sequences[0])
            bundle = object() if params.n > 1 else None  # That order holds within one replica.
            for seq in request.sequences:
                seq.bundle = bundle
        for seq in request.sequences if processor.returns_experts else ():
            if not seq.is_beam and seq.depth is None:
                seq.routed_experts = RoutedExperts(seq.limit)
        return request

    def _ask_about_prompt(self, seq: GenerationSequence) -> None:
        params, length, readings = self.options.params, len(seq.prompt), self.readings
        wanted = [readings.wanted(length)] if readings else []
        if self.prompt_top is not None:
            start = min(params.prompt_logprob_start or 0, length - 1)
            # A request that samples nothing ends with its last position, so it needs one.
            wanted.append(range(start, length - (seq.limit > length)))
            targets = np.roll(seq.prompt, -1)
            seq.prompt_queries = (LogprobsQuery(targets, self.prompt_top, params.entropy),)
        elif readings and seq.limit == length:
            seq.depth = self.processor.sites.depth_for(readings.sites)
        seq.wanted_positions = range(min(r.start for r in wanted), max(r.stop for r in wanted))
        if readings:
            seq.prompt_queries += tuple(HiddenStatesQuery(site=site) for site in readings.sites)
        seq.query_kinds = tuple(query.kind for query in seq.prompt_queries)
        if params.n > 1:
            seq.postponements_left = 0  # The others would start without it.


class SamplingParamsProcessor:
    """Checks `SamplingParams` against one engine, and turns them into a `GenerationFactory`."""

    def __init__(
        self,
        args: EngineArgs,
        config: ModelConfig,
        tokenizer: Any,
        eos_ids: frozenset[int],
        suppressed: tuple[int, ...],
        sites: SiteChecker,
    ) -> None:
        self.config, self.tokenizer, self.vocab_size = config, tokenizer, config.get_vocab_size()
        self.sites = sites
        self.eos: dict[int, int | None] = {n: n for n in eos_ids}  # Each has its `stop_reason`.
        self.suppressed = np.array(suppressed, np.int32)
        if tokenizer is not None and tokenizer.eos_token_id is not None:
            self.eos[tokenizer.eos_token_id] = None
        self.seeds = random.Random(int(args.seed))  # This seeds the requests that have no seed.
        self.rules_builder = RulesBuilder(args, tokenizer, self.vocab_size, self.eos)
        self._lists = TokenLists(tokenizer, self.vocab_size, self.eos)
        self._returns_masks = args.return_sampling_mask
        self.returns_experts = args.enable_return_routed_experts
        self._processors = [self._processor(f) for f in args.logits_processors or ()]

    def factory(
        self,
        given: SamplingParams,
        output_kind: RequestOutputKind | None,
        memo: dict[int, Any],
        reply: Reply | None = None,
    ) -> GenerationFactory:
        """Checks and converts params. `output_kind`, if given, overrides theirs.

        `memo` keeps the checked logits processors of one call, by `id`.
        """
        params, lists = self._checked(given)
        params.output_kind = output_kind or params.output_kind
        rules = None if params.max_tokens == 0 else self.rules_builder.rules(params, reply, lists)
        stops = lists["stop_token_ids"].converted
        # A constraint that has run out ends the output, whatever `ignore_eos` says.
        if params.ignore_eos and not (rules and rules.constraint):
            stop_ids = stops.asked if stops else {}
        else:
            stop_ids = stops.with_eos if stops else self.eos
        logits_options = self._logits_options(params, lists["logit_bias"].converted, memo)
        prompt_top = self._top(params, "prompt_logprobs")
        scores = prompt_top is not None or logits_options.top is not None
        logprobs_processor = LogprobsProcessor(
            self.config.logprobs_mode.endswith("logprobs") or isinstance(params, BranchParams),
            self._texts if scores and params.detokenize else None,
            bool(params.flat_logprobs),
        )
        needed = rules or logits_options.top is not None or logits_options.changes_logits
        sampled_sites = self.sites.to_read("hidden_states", params.hidden_states)
        options = GenerationOptions(
            params=params,
            stop_ids=stop_ids,
            stop_specials=self._stop_specials(params),
            tokenizer=self.tokenizer if params.detokenize else None,
            rules=rules,
            logits_options=logits_options if needed else None,
            logprobs_processor=logprobs_processor,
            token_lists=lists,
            returns_masks=self._returns_masks,
            reply=reply,
            markers=reply.markers(params) if reply else None,
            sampled_sites=sampled_sites,
            reports_raw=self.config.logprobs_mode.startswith("raw"),
        )
        readings = PromptReadings(
            self.sites.to_read("prompt_hidden_states", params.prompt_hidden_states),
            self.sites.patterns(params.prompt_attentions),
            params.prompt_positions,
        )
        return GenerationFactory(
            self,
            options,
            prompt_top,
            readings if readings.sites else None,
            self.sites.captures([*readings.sites, *(each.site for each in sampled_sites.values())]),
            self.sites.steering(params.steering_vectors),
            params.truncate_prompt_tokens,
        )

    def _stop_specials(self, params: SamplingParams) -> dict[int, str]:
        """Returns the special tokens that a stop string holds, and the text leaves out."""
        if not (params.stop and params.skip_special_tokens):
            return {}
        stops = "\0".join(params.stop)
        candidates = (self._specials.get(character, ()) for character in set(stops))
        return {token: text for each in candidates for token, text in each if text in stops}

    @functools.cached_property
    def _specials(self) -> dict[str, list[tuple[int, str]]]:
        """Lists the special tokens by their first character."""
        found: dict[str, list[tuple[int, str]]] = {}
        for token, added in self.tokenizer.backend_tokenizer.get_added_tokens_decoder().items():
            if added.special:
                found.setdefault(added.content[:1], []).append((token, added.content))
        return found

    @functools.cached_property
    def _texts(self) -> TokenTexts | None:
        return None if self.tokenizer is None else TokenTexts(self.tokenizer)

    def _checked(self, given: SamplingParams) -> tuple[SamplingParams, dict[str, TokenList]]:
        """Checks a copy, because fields may have been assigned since it was made."""
        params = copy.copy(given)
        lists = {name: self._lists.get(name, getattr(given, name)) for name in token_lists.NAMES}
        vars(params).update(dict.fromkeys(lists))
        params.__post_init__()
        vars(params).update({name: each.checked for name, each in lists.items()})
        for name, neutral in _REFUSED.items():
            if not is_one_of(getattr(params, name), neutral):
                raise unsupported(name, getattr(params, name))
        if params.best_of not in (None, params.n):
            raise unsupported("best_of", params.best_of, "Use n.")
        if params.prompt_logprob_start and params.prompt_logprobs is None:
            raise invalid("prompt_logprobs", None, "be set to use prompt_logprob_start")
        if (start := params.routed_experts_prompt_start) and not self.returns_experts:
            way_out = "Start the engine with enable_return_routed_experts=True."
            raise unsupported("routed_experts_prompt_start", start, way_out)
        if params.stop and self.tokenizer is None:
            raise needs_tokenizer("A text stop", "stop", "Pass stop_token_ids")
        if (token := max(params.logprob_token_ids or (0,))) >= self.vocab_size:
            raise invalid("logprob_token_ids", token, f"be below {self.vocab_size}")
        return params, lists

    def _logits_options(
        self, params: SamplingParams, bias: Any, memo: dict[int, Any]
    ) -> LogitsOptions:
        lowest, highest = _REPETITION_PENALTIES
        repetition = min(max(params.repetition_penalty, lowest), highest)
        penalties = repetition, params.frequency_penalty, params.presence_penalty
        own = params.logits_processors or ()
        memo |= {id(f): self._processor(f) for f in own if id(f) not in memo}
        named = tuple(params.logprob_token_ids or ())
        top = None if named else self._top(params, "logprobs")
        if len(self.suppressed):
            never = self.suppressed, np.full(len(self.suppressed), -np.inf, np.float32)
            bias = tuple(map(np.concatenate, zip(bias, never, strict=True))) if bias else never
        return LogitsOptions(
            bias,
            None if penalties == (1, 0, 0) else penalties,
            (*self._processors, *(memo[id(f)] for f in own)),
            0 if named or (params.entropy and top is None) else top,
            named,
            bool(params.entropy),
        )

    def _processor(self, function: Any) -> processors.Processor:
        return processors.checked(function, self.vocab_size, self.config.max_model_len)

    def _top(self, params: SamplingParams, name: str) -> int | None:
        if (count := getattr(params, name)) is None:
            return None
        top, most = self.vocab_size if count == -1 else int(count), self.config.max_logprobs
        if 0 <= most < top and not isinstance(params, BranchParams):
            raise invalid(name, count, f"be at most the engine's max_logprobs={most}")
        return min(top, self.vocab_size)
