"""Turns a request in JSON into what one engine takes."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxllm._utils import request_limits
from jaxllm._utils.checks import check_size
from jaxllm.engine.arg_utils import EngineArgs
from jaxllm.engine.input_processor import RawRequest
from jaxllm.engine.llm_engine import LLMEngine
from jaxllm.engine.text.prompts import Prompt
from jaxllm.entrypoints.asks import Ask, Json, sampling_params
from jaxllm.entrypoints.chat.messages import conversations_of
from jaxllm.entrypoints.chat_processor import ChatProcessor
from jaxllm.entrypoints.replies.conventions import Replies
from jaxllm.entrypoints.scoring import CrossEncoder, compared, one_each, similarity
from jaxllm.errors import invalid, unsupported
from jaxllm.lora.request import LoRARequest
from jaxllm.pooling_params import PoolingParams
from jaxllm.sampling_params import RequestOutputKind, SamplingParams
from jaxllm.selection_params import SelectionParams

# JSON cannot express these options, or cannot hold their results.
_PYTHON_ONLY = {
    *("output_kind", "logits_processors", "guided_decoding", "flat_logprobs"),
    *("hidden_states", "prompt_hidden_states", "prompt_attentions", "prompt_positions", "entropy"),
}
_OPTIONS = {field.name for field in dataclasses.fields(SamplingParams)} - _PYTHON_ONLY
_POOLING_OPTIONS = {
    "embed": {"dimensions"},
    "classify": {"use_activation"},
    "score": {"use_activation"},
}


class Translation(NamedTuple):
    """Holds a raw request for each prompt of an `Ask`, and what they share."""

    raw_requests: list[RawRequest]
    tokenization: Json
    replies: Replies | None  # It is set for a conversation.


class Translator:
    """Knows an engine's names, sampling defaults and chat template."""

    def __init__(
        self, engine: LLMEngine, sampling: Mapping[str, Any], *, is_remote: bool = True
    ) -> None:
        """`sampling` holds defaults that win over the model's own. `RawRequest` has `is_remote`."""
        self._engine, self._args, self._is_remote = engine, engine.engine_args, is_remote
        self._defaults = {**engine.sampling_defaults, **sampling}
        self.names = served_names(self._args)

    def translate(
        self,
        ask: Ask,
        name: str,
        adapter: LoRARequest | None,
        seed: int | None = None,
        output_kind: RequestOutputKind = RequestOutputKind.FINAL_ONLY,
    ) -> Translation:
        """Checks and converts a request. `name` begins each id, and `seed` is a default."""
        params, replies = self._params(ask, seed, output_kind), None
        prompts, tokenization = ask.prompts, ask.tokenization
        if ask.messages is not None:
            if len(conversations_of(ask.messages)) != 1:
                raise invalid("messages", ask.messages, "be a non-empty list of messages")
            calls: Json = {
                name: getattr(ask, name) for name in ("tool_choice", "parallel_tool_calls")
            }
            prompts, tokenization, replies = ChatProcessor.of(self._engine).prepare(
                [ask.messages], params, tokenization, chat_template_kwargs=ask.template, **calls
            )
            if isinstance(prompts[0], Exception):
                raise prompts[0]
        prompts = [_salted(prompt, ask.cache_salt) for prompt in prompts]
        if ask.task == "score":
            prompts, params = self._to_score(ask, prompts, params, adapter)
        raw_requests = [
            RawRequest(
                f"{name}-{n}" if n else name,
                prompt,
                params,
                adapter,
                ask.priority,
                index=n,
                reply=replies,
                mm_processor_kwargs=ask.mm_processor_kwargs,
                is_remote=self._is_remote,
            )
            for n, prompt in enumerate(prompts)
        ]
        return Translation(raw_requests, tokenization, replies)

    def _to_score(
        self, ask: Ask, documents: list[Any], params: Any, adapter: LoRARequest | None
    ) -> tuple[list[Any], PoolingParams]:
        """Returns each pair's prompt for a cross-encoder, or else the documents and the queries."""
        processor = self._engine.input_processor
        queries = [_salted(query, ask.cache_salt) for query in ask.queries]
        if not CrossEncoder.serves(processor.pooling):
            similarity(processor.pooling)  # This raises if it is unknown.
            return documents + queries, dataclasses.replace(params, task="embed")
        # A body has its one query once, and the tokenizer gets it with every document.
        size = sum(map(len, one_each(ask.queries, documents) + ask.prompts))
        check_size("documents", size, request_limits.PROMPT_BYTES, "characters with their queries")
        encoder = CrossEncoder(processor.pooling, params)
        encoder.check_labels(
            self._engine.model_config, [processor.library().get(adapter) if adapter else None]
        )
        return encoder.prompts(queries, documents, self._args.chat_template), encoder.params

    def results(self, ask: Ask, outputs: list[Any]) -> list[Any]:
        """Turns the final outputs of a request's prompts, in order, into what it asked for."""
        if ask.task != "score":
            return outputs
        pooling, count = self._engine.input_processor.pooling, len(ask.prompts)
        if CrossEncoder.serves(pooling):
            return list(map(CrossEncoder(pooling, PoolingParams(**ask.options)).score, outputs))
        measure, documents = similarity(pooling), outputs[:count]
        pairs = zip(one_each(outputs[count:], documents), documents, strict=True)
        return [compared(measure, *pair) for pair in pairs]

    def _params(
        self, ask: Ask, seed: int | None, output_kind: RequestOutputKind
    ) -> SamplingParams | PoolingParams | SelectionParams:
        for name in unknown_keys(ask):
            raise unsupported(
                name, ask.options[name], "Check its spelling, or move it into 'metadata'."
            )
        if ask.task != "generate":
            return PoolingParams(task=None if ask.task == "score" else ask.task, **ask.options)
        if "generate" not in self._engine.get_supported_tasks():
            raise ValueError("This model only pools. Use /v1/embeddings, /classify or /score.")
        if ask.labels is not None:
            for name in ask.options.keys() & {"structured_outputs", "steering_vectors"}:
                raise unsupported(name, ask.options[name], "A request with labels cannot have it.")
            return SelectionParams(labels=ask.labels)
        options: Json = {"seed": seed} | ({} if ask.messages is None else {"max_tokens": None})
        options |= self._defaults | {k: v for k, v in ask.options.items() if (k, v) != ("seed", -1)}
        return sampling_params(options, output_kind)


def served_names(args: EngineArgs) -> list[str]:
    served = args.served_model_name or args.model
    return [served] if isinstance(served, str) else list(served)


def unknown_keys(ask: Ask) -> list[str]:
    return sorted(ask.options.keys() - _POOLING_OPTIONS.get(ask.task, _OPTIONS))


def _salted(prompt: Any, cache_salt: Any) -> Any:
    if cache_salt is None:
        return prompt
    if not isinstance(prompt, Mapping):
        parsed = Prompt.parse(prompt)
        prompt = {"prompt": parsed.text, "prompt_token_ids": parsed.ids}
    return {**prompt, "cache_salt": cache_salt}
