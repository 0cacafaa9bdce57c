"""Finds how a model writes its replies, and reads them accordingly."""

import functools
import logging
from collections.abc import Mapping
from typing import Any

from jaxllm.engine.llm_engine import LLMEngine
from jaxllm.engine.requests.replies import is_constrained
from jaxllm.engine.text.tokenizer import template_text
from jaxllm.entrypoints.chat import tools
from jaxllm.entrypoints.replies import templates
from jaxllm.entrypoints.replies.reader import Reading, ReplyReader
from jaxllm.outputs import RequestOutput
from jaxllm.sampling_params import SamplingParams
from jaxllm.structured.replies.reasoning import Entry
from jaxllm.structured.replies.reply_formats import (
    CALL_FORMATS,
    CALL_PARSERS,
    HARMONY_HEADERS,
    THINK,
    Calls,
    ThinkingFormat,
)
from jaxllm.structured.vocabulary import special_tokens_in

logger = logging.getLogger(__name__)


class Conventions:
    """Holds the formats of one model's replies: from the settings, or else from its tokenizer."""

    def __init__(self, engine: LLMEngine, chat_template: str | None) -> None:
        self.tokenizer = tokenizer = engine.get_tokenizer()
        self.rules_builder = engine.input_processor.generation.rules_builder
        source: Any = template_text(tokenizer, chat_template) or tokenizer.chat_template
        if isinstance(own := tokenizer.chat_template, Mapping):  # It has several, by name.
            source = " ".join(own.values()) if source is own else own.get(source, source)
        named = CALL_PARSERS.get(engine.engine_args.tool_call_parser or "")
        found = (n for n, f in CALL_FORMATS.items() if all(sign in source for sign in f.signs))
        self.calls = named or next(found)
        if named == "mistral" and "[ARGS]" in source:
            self.calls = "mistral_v11"
        self.thinking: ThinkingFormat | None = self.rules_builder.reasoning.format
        self.thinking = self.thinking or (THINK if THINK.start in source else None)
        chosen = named or engine.engine_args.structured_outputs_config.reasoning_parser not in (
            "",
            "hf",
        )
        self.own_template = None if chosen else getattr(tokenizer, "response_template", None)
        self.markers_in = functools.cache(lambda text: special_tokens_in(text, tokenizer))
        self.switches_thinking = "enable_thinking" in source
        self._shows_tools, self._warned = "tools" in source, False

    def replies(self, given_tools: Any, tool_choice: Any, parallel_tool_calls: Any) -> "Replies":
        functions = tools.functions_of(given_tools)
        calls = tools.allowed_calls(functions, tool_choice, parallel_tool_calls, self.calls)
        if self.calls == "plain" and not (calls and calls.required):
            wanted = functions and tool_choice != "none"
            if wanted and self._shows_tools and not (self._warned or self.own_template):
                logger.warning(
                    "The chat template has no known format for tool calls, so they stay as text. "
                    "Set tool_call_parser, or tool_choice='required'."
                )
                self._warned = True
            calls, functions = None, functions if self.own_template else []
        return Replies(self, {} if tool_choice == "none" else tools.schemas_of(functions), calls)


class Replies:
    """The engine's `Reply` for conversations that share their tools. It also makes readers."""

    def __init__(
        self, conventions: Conventions, schemas: Mapping[str, Any], calls: Calls | None
    ) -> None:
        self._conventions, self._schemas, self._calls = conventions, schemas, calls
        self._format = CALL_FORMATS[conventions.calls]
        is_harmony = self._format.answer or (conventions.thinking and conventions.thinking.bridge)
        self._between = HARMONY_HEADERS if is_harmony else ""
        self._template = functools.cache(self._make_template)

    def calls(self, params: SamplingParams) -> Calls | None:
        return None if is_constrained(params, self._calls) and not self._schemas else self._calls

    def markers(self, params: SamplingParams) -> Mapping[int, str]:
        template = self._own_template(params) or self._template(True, True)
        spelled = templates.spelled_in(template) if template else ""
        if self._schemas:
            spelled += self._format.spelled + repr(self._format.syntax).replace("\\", "")
        return self._conventions.markers_in(spelled) if params.skip_special_tokens else {}

    def reader(self, params: SamplingParams, output: RequestOutput) -> ReplyReader:
        """Returns a reader for one sample of a request that has these params."""
        return ReplyReader(self._reading(params, output))

    def parse(self, params: SamplingParams, output: RequestOutput) -> None:
        reading = self._reading(params, output)
        for sample in output.outputs if params.detokenize else ():
            reply = ReplyReader(reading).read(sample)
            sample.reasoning, sample.content = reply.reasoning or None, reply.content
            sample.tool_calls, sample.parse_error = reply.tool_calls, reply.error

    def _own_template(self, params: SamplingParams) -> templates.Template | None:
        """Returns the checkpoint's own template, unless jaxllm writes or reads the calls itself."""
        own, is_known = self._conventions.own_template, self._conventions.calls != "plain"
        if (
            not own
            or self.calls(params)
            or is_constrained(params, self._calls)
            or (self._schemas and is_known)
        ):
            return None
        return own if self._schemas else templates.without_calls(own)

    def _reading(self, params: SamplingParams, output: RequestOutput) -> Reading:
        conventions, prompt = self._conventions, output.prompt or ""
        held, exact = self.calls(params) is not None, is_constrained(params, self._calls)
        options: dict[str, Any] = {"prefix": prompt}
        format, closers = None, {}
        if template := self._own_template(params):
            closers = conventions.markers_in(templates.spelled_in(template))
            if self._schemas:
                options["tools"] = [{"name": n, "parameters": s} for n, s in self._schemas.items()]
        else:
            entry, thinking = self._entry(params, output.prompt_token_ids), conventions.thinking
            format = self._format if self._schemas and (held or not exact) else None
            template = self._template(entry is not None, format is not None)
            options["prefix"] = thinking.start if thinking and entry is Entry.OPEN else ""
        start = functools.partial(conventions.tokenizer.get_response_parser, **options)
        return Reading(start, template, self._schemas, format, held, exact, closers, prompt)

    def _entry(self, params: SamplingParams, prompt: list[int]) -> Entry | None:
        """Says how a reply comes to think. None means that it cannot."""
        builder, format = self._conventions.rules_builder, self._conventions.thinking
        if thinking := builder.thinking(params, self, prompt):
            return thinking.entry
        if (
            format is None
            or is_constrained(params, self._calls)
            or (self._calls and self._calls.required)
        ):
            return None
        return builder.reasoning.entry(format, prompt, chat=True)

    def _make_template(self, thinks: bool, calls: bool) -> templates.Template | None:
        thinking = self._conventions.thinking if thinks else None
        format = self._format if calls and self._schemas else None
        if not (thinking or format or self._between):
            return None
        return templates.response_template(thinking, format, self._between)
