"""Keeps the messages of `jaxllm chat`, and has an engine reply to them."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

from jaxllm.engine.llm_engine import LLMEngine
from jaxllm.entrypoints.asks import Ask, Json, conversation
from jaxllm.entrypoints.translator import Translation, Translator
from jaxllm.lora.request import LoRARequest
from jaxllm.sampling_params import RequestOutputKind

_REQUEST_ID = "chat"


class Conversation:
    def __init__(
        self,
        engine: LLMEngine,
        sampling: Mapping[str, Any],
        adapter: LoRARequest | None,
        system_prompt: str | None,
    ) -> None:
        """Raises if the model has no chat template or the adapter is bad, before anyone types."""
        self._engine, self._adapter, self._system_prompt = engine, adapter, system_prompt
        self._translator = Translator(engine, sampling, is_remote=False)
        self.context = engine.model_config.max_model_len
        self._translate(conversation("Hi", system_prompt))
        if adapter:
            engine.add_lora(adapter)
        self.clear()

    def clear(self) -> None:
        self._messages = conversation(None, self._system_prompt)

    def _translate(self, messages: list[Json]) -> Translation:
        return self._translator.translate(
            Ask(messages=messages), _REQUEST_ID, self._adapter, None, RequestOutputKind.CUMULATIVE
        )

    def send(
        self, message: str, show: Callable[[str], None]
    ) -> Literal["context", "max_tokens"] | None:
        """Passes each new piece of the reply to `show`. Returns the limit that cut it, if one did.

        After Ctrl-C, what was shown stays in the conversation. A message with no reply does not.
        """
        engine, messages = self._engine, [*self._messages, *conversation(message, None)]
        raw_requests, tokenization, _ = self._translate(messages)
        shown, content = "", None
        output: Any = None
        try:
            engine.add_prepared(engine.input_processor.prepare(raw_requests, tokenization))
            while not (output and output.finished):
                for output in engine.step(warns=False):
                    if output.error:
                        raise ValueError(output.error)
                    [sample] = output.outputs
                    piece, shown, content = sample.text[len(shown) :], sample.text, sample.content
                    show(piece)
        finally:
            engine.abort_request(_REQUEST_ID)
            engine.step(warns=False)  # This drops an output that Ctrl-C left unread.
            if shown:  # Templates expect earlier replies without their reasoning.
                reply = shown if content is None else content
                self._messages = [*messages, {"role": "assistant", "content": reply}]
        if sample.finish_reason != "length":
            return None
        is_full = len(output.prompt_token_ids) + len(sample.token_ids) >= self.context
        return "context" if is_full else "max_tokens"
