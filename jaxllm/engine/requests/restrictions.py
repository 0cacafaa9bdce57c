"""Builds the rules that restrict a request's tokens, and each step's masks from them."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from jaxllm.engine.arg_utils import EngineArgs
from jaxllm.engine.requests.replies import Reply, is_constrained, thinking_budget
from jaxllm.engine.requests.sequence import GenerationSequence
from jaxllm.engine.requests.token_lists import TokenList
from jaxllm.errors import VLLMValidationError
from jaxllm.runner.step.logits_edits import LogitsEdit, LogitsEdits
from jaxllm.sampling_params import SamplingParams, StructuredOutputsParams
from jaxllm.structured.backends.base import DeadEnd
from jaxllm.structured.config import backend_name
from jaxllm.structured.constraint import Constraint
from jaxllm.structured.replies.reasoning import Reasoning, Thinking
from jaxllm.structured.replies.reply_formats import Calls
from jaxllm.structured.rules import Rules

if TYPE_CHECKING:
    from jaxllm.structured.compiler import Compiler

_BAN = -100  # By OpenAI's convention, this bias forbids a token.


class RulesBuilder:
    """Joins structured outputs, `bad_words`, `min_tokens` and `allowed_token_ids` as `Rules`."""

    def __init__(
        self, args: EngineArgs, tokenizer: Any, vocab_size: int, eos_ids: Iterable[int]
    ) -> None:
        self._config, self._tokenizer = args.structured_outputs_config, tokenizer
        self._vocab_size = vocab_size
        self._eos = frozenset(token for token in eos_ids if 0 <= token < vocab_size)
        self._compilers: dict[str | None, Compiler] = {}  # By the format of tool calls.
        self.reasoning = Reasoning(
            self._config.reasoning_parser, tokenizer, self._eos, self._config.enable_in_reasoning
        )

    def thinking(
        self, params: SamplingParams, reply: Reply | None, prompt: list[int]
    ) -> Thinking | None:
        """Returns the thinking that these params wait for after a prompt, if any."""
        calls = reply.calls(params) if reply else None
        held = {"constrained": is_constrained(params, calls), "calls": bool(calls)}
        return self.reasoning.thinking(prompt, thinking_budget(params), chat=bool(reply), **held)

    def rules(
        self, params: SamplingParams, reply: Reply | None, lists: Mapping[str, TokenList]
    ) -> Rules | None:
        """Returns the rules for these params, or None if they would restrict nothing."""
        given = params.structured_outputs or params.guided_decoding
        calls = reply.calls(params) if reply else None
        spec = given if is_constrained(params, calls) else None
        lists_tokens = params.bad_words or params.allowed_token_ids
        if thinking_budget(params) is not None:
            self.reasoning.check_budget(constrained=bool(spec))
        elif not (spec or calls or lists_tokens or params.min_tokens):
            return None
        allowed, asked = lists["allowed_token_ids"].converted, lists["stop_token_ids"].converted
        stops, unwanted = asked.tokens if asked else self._eos, frozenset[int]()
        if (spec or calls) and params.ignore_eos:
            unwanted = frozenset(t for t in self._eos if not (asked and t in asked.asked))
        return Rules(
            vocab_size=self._vocab_size,
            stops=stops,
            unwanted=unwanted,
            min_tokens=params.min_tokens,
            allowed=allowed,
            bans=lists["bad_words"].converted or {},
            constraint=self._constraint(spec, calls, allowed, stops) if spec or calls else None,
            close_on_length=given.close_on_length if given else True,
            avoided=frozenset(t for t, bias in (params.logit_bias or {}).items() if bias <= _BAN),
        )

    def _constraint(
        self,
        spec: StructuredOutputsParams | None,
        calls: Calls | None,
        allowed: frozenset[int] | None,
        stops: frozenset[int],
    ) -> Constraint:
        if self._tokenizer is None or not self._eos:
            lacking = "a tokenizer. Drop skip_tokenizer_init"
            if self._tokenizer is not None:
                lacking = "an EOS token. Set eos_token_id in override_generation_config"
            message = f"{'structured_outputs' if spec else 'tool_choice'} needs {lacking}."
            raise VLLMValidationError(message, parameter="structured_outputs")
        if (format := calls.format if calls else None) not in self._compilers:
            from jaxllm.structured.compiler import Compiler  # It brings jsonschema.

            eos = min(self._eos)
            self._compilers.setdefault(
                format, Compiler(self._tokenizer, self._vocab_size, eos, format)
            )
        config = self._config
        spec = spec and dataclasses.replace(  # Also checks fields that were assigned since.
            spec,
            disable_any_whitespace=spec.disable_any_whitespace
            or (config.disable_any_whitespace and spec.whitespace_pattern is None),
            disable_additional_properties=spec.disable_additional_properties
            or config.disable_additional_properties,
        )
        backend = backend_name("backend", getattr(spec, "backend", None) or config.backend)
        return self._compilers[format].compile(spec, backend, allowed, stops, calls)


def logits_edits(sampled: Iterable[GenerationSequence | None]) -> LogitsEdits:
    """Returns the masks and options for each one's next draw. Earlier tokens must have arrived."""
    edits: LogitsEdits = {}
    for index, seq in enumerate(sampled):
        if seq is not None and (options := seq.options.logits_options) and not seq.finish_reason:
            mask = grammar = None
            if rules := seq.options.rules:
                try:
                    left = seq.limit - len(seq)
                    mask, grammar = rules.masks(seq.guide, seq.output, left, seq.thinking)
                except DeadEnd as error:
                    seq.error = str(error)
            # This skips the constructor of `LogitsEdit`, which would take half of the loop's time.
            edits[index] = tuple.__new__(LogitsEdit, (seq, options, mask, grammar, ()))
    return edits
