"""Checks `SamplingParams`, and builds the requests that generate from them."""

import copy
import dataclasses
import functools
import random
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxllm._utils.checks import check_integer, is_one_of
from jaxllm.engine.arg_utils import EngineArgs
from jaxllm.engine.requests import token_lists
from jaxllm.engine.requests.base import RequestFactory, RequestInput
from jaxllm.engine.requests.generation import GenerationRequest
from jaxllm.engine.requests.replies import Reply
from jaxllm.engine.requests.restrictions import RulesBuilder
from jaxllm.engine.requests.sequence import GenerationOptions, GenerationSequence
from jaxllm.engine.requests.steering import CheckedSteering
from jaxllm.engine.requests.token_lists import TokenList, TokenLists
from jaxllm.engine.text.detokenizer import TokenTexts
from jaxllm.engine.text.logprobs import LogprobsProcessor
from jaxllm.engine.text.tokenizer import needs_tokenizer
from jaxllm.errors import invalid, unsupported
from jaxllm.models.loader.config import ModelConfig
from jaxllm.runner.step.logits_edits import LogitsOptions
from jaxllm.runner.step.prompt_outputs import HiddenStatesQuery, LogprobsQuery
from jaxllm.sampling import processors
from jaxllm.sampling.settings import to_words
from jaxllm.sampling_params import RequestOutputKind, SamplingParams

# Options that would change a result and are not implemented, with the values that ask for nothing.
_REFUSED: Mapping[str, tuple[Any, ...]] = {
    "routed_experts_prompt_start": (0, None),
    "prompt_logprob_token_ids": (None,),
    "trace_decode_token_ids": (None,),
    "watermarking": (None, False),
}
# Beyond these, logits would overflow and leave the sampler nothing to compare.
_REPETITION_PENALTIES = 1e-12, 1e12


class BranchParams(SamplingParams):
    """The params of one step of a beam, which may ask for any logprobs and caches its last page."""


@dataclasses.dataclass(frozen=True)
class GenerationFactory(RequestFactory):
    spare = 1

    processor: "SamplingParamsProcessor"
    options: GenerationOptions
    prompt_top: int | None  # The number of `prompt_logprobs`.
    layers: tuple[int, ...]  # `hidden_states`, counted from the first layer.
    prompt_layers: tuple[int, ...]  # `prompt_hidden_states`, counted the same way.
    keep: int | None = None
    steering: CheckedSteering | None = None

    def _budget(self, length: int) -> int:
        room = self.processor.config.max_model_len - length
        return int(min(self.options.params.max_tokens or room, room))

    def check(self, length: int) -> None:
        if self.steering:
            self.steering.for_prompt(length, length + self._budget(length))

    def check_embeds(self) -> None:
        if self.prompt_top is not None:
            raise invalid("prompt_logprobs", self.prompt_top, "be unset for prompt_embeds")

    def create_request(self, request_input: RequestInput) -> GenerationRequest:
        processor, options, ids = self.processor, self.options, request_input.ids
        params, rules = options.params, options.rules
        request = GenerationRequest(
            input=request_input, options=options, prompt_token_ids=request_input.listed_ids()
        )
        seed = processor.seeds.getrandbits(96) if params.seed is None else int(params.seed)
        budget = self._budget(len(ids))
        steering = self.steering.for_prompt(len(ids), len(ids) + budget) if self.steering else None
        thinking = None
        if rules or params.stop:
            thinking = processor.rules_builder.thinking(
                params, options.reply, request.prompt_token_ids
            )
        capture_layers = tuple({*self.layers, *self.prompt_layers} - {processor.depth})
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
                hidden_state_layers=self.layers,
                capture_layers=capture_layers,
                steering=steering,
                is_beam=isinstance(params, BranchParams),
                **request_input.sequence_fields(),
            )
            for index in range(params.n)
        ]
        # The first sequence is the most urgent, so the prompt's outputs come before any token.
        first, last = request.sequences[0], len(ids) - 1
        if self.prompt_top is not None:
            start = min(params.prompt_logprob_start or 0, last)
            first.wanted_positions = range(start, last)
            first.prompt_queries = (LogprobsQuery(np.roll(ids, -1), self.prompt_top),)
        if self.prompt_layers:
            first.wanted_positions = range(len(ids))
            first.prompt_queries += tuple(HiddenStatesQuery(layer=n) for n in self.prompt_layers)
        first.query_kinds = tuple(query.kind for query in first.prompt_queries) or None
        if first.prompt_queries and params.n > 1:
            first.postponements_left = 0  # The others would start without it.
        return request


class SamplingParamsProcessor:
    """Checks `SamplingParams` against one engine, and turns them into a `GenerationFactory`."""

    def __init__(
        self,
        args: EngineArgs,
        config: ModelConfig,
        tokenizer: Any,
        eos_ids: frozenset[int],
        suppressed: tuple[int, ...],
    ) -> None:
        self.config, self.tokenizer, self.vocab_size = config, tokenizer, config.get_vocab_size()
        self.depth: int = config.hf_config.num_hidden_layers
        self.eos: dict[int, int | None] = {n: n for n in eos_ids}  # Each has its `stop_reason`.
        self.suppressed = np.array(suppressed, np.int32)
        if tokenizer is not None and tokenizer.eos_token_id is not None:
            self.eos[tokenizer.eos_token_id] = None
        self.seeds = random.Random(int(args.seed))  # This seeds the requests that have no seed.
        self.rules_builder = RulesBuilder(args, tokenizer, self.vocab_size, self.eos)
        self._lists = TokenLists(tokenizer, self.vocab_size, self.eos)
        self._returns_masks = args.return_sampling_mask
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
        rules = self.rules_builder.rules(params, reply, lists)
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
            validate=_validator(params),
        )
        vectors, hidden = params.steering_vectors, self.config.hf_config.hidden_size
        return GenerationFactory(
            self,
            options,
            prompt_top,
            self._layer_indices("hidden_states", params.hidden_states),
            self._layer_indices("prompt_hidden_states", params.prompt_hidden_states),
            params.truncate_prompt_tokens,
            CheckedSteering(vectors, self.depth, hidden) if vectors else None,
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
        if len(self.suppressed):
            never = self.suppressed, np.full(len(self.suppressed), -np.inf, np.float32)
            bias = tuple(map(np.concatenate, zip(bias, never, strict=True))) if bias else never
        return LogitsOptions(
            bias,
            None if penalties == (1, 0, 0) else penalties,
            (*self._processors, *(memo[id(f)] for f in own)),
            0 if named else self._top(params, "logprobs"),
            named,
        )

    def _processor(self, function: Any) -> processors.Processor:
        return processors.checked(function, self.vocab_size, self.config.max_model_len)

    def _layer_indices(self, name: str, layers: list[int] | None) -> tuple[int, ...]:
        if not layers:
            return ()
        depth = self.depth
        for layer in layers:
            check_integer(name, layer, -depth - 1, depth)
        indices = tuple(int(layer) % (depth + 1) for layer in layers)
        projects = self.config.get_hidden_size() != self.config.hf_config.hidden_size
        if projects and min(indices) < max(indices) == depth:
            rule = (
                "name the last layer alone or not at all, as this model makes its states narrower"
            )
            raise invalid(name, layers, rule)
        return indices

    def _top(self, params: SamplingParams, name: str) -> int | None:
        if (count := getattr(params, name)) is None:
            return None
        top, most = self.vocab_size if count == -1 else int(count), self.config.max_logprobs
        if 0 <= most < top and not isinstance(params, BranchParams):
            raise invalid(name, count, f"be at most the engine's max_logprobs={most}")
        return min(top, self.vocab_size)


def _validator(params: SamplingParams) -> Callable[[str], str | None] | None:
    """Returns a function that says why the constraint's Pydantic class, if any, rejects a text."""
    spec = params.structured_outputs or params.guided_decoding
    if not hasattr(model := spec and spec.json, "model_validate_json"):
        return None

    def validate(text: str) -> str | None:
        try:
            model.model_validate_json(text)  # type: ignore[union-attr]
        except Exception as error:  # A user's validator may raise anything.
            return f"Its class rejects it: {error!s:.1000}"
        return None

    return validate
