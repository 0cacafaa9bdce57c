"""Defines `AsyncLLM`, the engine for coroutines."""

import contextlib
import copy
import logging
import uuid
import weakref
from collections.abc import AsyncGenerator, Iterable, Mapping
from typing import Any, Self

from jaxllm.engine.arg_utils import EngineArgs
from jaxllm.engine.input_processor import RawRequest
from jaxllm.engine.llm_engine import LLMEngine, raw_request
from jaxllm.engine.pump import Prepare
from jaxllm.entrypoints.chat import renderer
from jaxllm.entrypoints.chat.messages import conversations_of
from jaxllm.entrypoints.chat_processor import ChatProcessor
from jaxllm.errors import invalid, unsupported
from jaxllm.inputs import EngineCoreRequest, PromptType
from jaxllm.llm import LLM
from jaxllm.lora.request import LoRARequest
from jaxllm.metrics import Metric
from jaxllm.models.loader.config import ModelConfig
from jaxllm.outputs import PoolingRequestOutput, RequestOutput
from jaxllm.pooling_params import PoolingParams
from jaxllm.sampling_params import RequestOutputKind, SamplingParams

__all__ = ["AsyncLLM"]

logger = logging.getLogger(__name__)


class AsyncLLM:
    """Batches the requests of concurrent coroutines, in any number of event loops."""

    def __init__(self, engine: EngineArgs | LLM | LLMEngine) -> None:
        """Loads a model, or shares one that is loaded. `shutdown` leaves a shared one open."""
        self._owns = isinstance(engine, EngineArgs)
        self._logs = bool(getattr(engine, "enable_log_requests", False))
        engine = LLMEngine(engine) if isinstance(engine, EngineArgs) else engine
        if not isinstance(engine, LLM | LLMEngine):
            raise TypeError(
                f"Expected AsyncEngineArgs, an LLM or an LLMEngine, got {type(engine)}."
            )
        self._engine = engine.llm_engine if isinstance(engine, LLM) else engine
        self._pump = self._engine.new_pump()
        weakref.finalize(self, self._pump.stop)  # Python must not exit in the middle of a step.

    @classmethod
    def from_engine_args(
        cls,
        engine_args: EngineArgs,
        start_engine_loop: bool = True,
        usage_context: Any = None,
        stat_loggers: Any = None,
    ) -> Self:
        """Loads a model. The engine steps whenever it has work, and reports no usage to anyone."""
        if stat_loggers:
            raise unsupported("stat_loggers", stat_loggers, "Use get_metrics().")
        return cls(engine_args)

    def shutdown(self, timeout: float | None = None) -> None:
        """Fails the unfinished requests, and frees the engine if it is not shared.

        It waits only for the step that is running, so `timeout` has no effect.
        """
        self._pump.stop()
        if self._owns:
            self._engine.close()

    @property
    def model_config(self) -> ModelConfig:
        return self._engine.model_config

    @property
    def tokenizer(self) -> Any:
        return self._engine.tokenizer

    @property
    def is_running(self) -> bool:
        return not (self._pump.stopped or self._engine.closed)

    @property
    def errored(self) -> bool:
        """Says whether the engine can take no more requests. A failed step does not end it."""
        return not self.is_running

    is_stopped = errored

    def get_tokenizer(self) -> Any:
        return self._engine.get_tokenizer()

    def generate(
        self,
        prompt: EngineCoreRequest | PromptType,
        sampling_params: SamplingParams,
        request_id: str,
        *,
        prompt_text: str | None = None,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: dict[str, Any] | None = None,
        trace_headers: Mapping[str, str] | None = None,
        priority: int = 0,
        data_parallel_rank: int | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yields a request's outputs. Cancelling the task, or closing the generator, aborts it.

        A reader that falls behind gets the latest cumulative output, or its deltas joined.
        """
        if data_parallel_rank:
            raise unsupported(
                "data_parallel_rank", data_parallel_rank, "The engine picks the replica."
            )
        if isinstance(sampling_params, PoolingParams):
            raise TypeError("Generating takes SamplingParams. Pass PoolingParams to encode().")
        options = lora_request, priority, None, prompt_text, trace_headers
        raw = raw_request(request_id, prompt, copy.copy(sampling_params), *options)
        return self._outputs(lambda: ([raw], tokenization_kwargs), request_id)

    def encode(
        self,
        prompt: PromptType,
        pooling_params: PoolingParams,
        request_id: str,
        lora_request: LoRARequest | None = None,
        trace_headers: Mapping[str, str] | None = None,
        priority: int = 0,
        tokenization_kwargs: dict[str, Any] | None = None,
    ) -> AsyncGenerator[PoolingRequestOutput[Any], None]:
        """Yields the one output of a pooling request."""
        if not isinstance(pooling_params, PoolingParams):
            raise TypeError(f"encode() takes PoolingParams, not {type(pooling_params)}.")
        options = lora_request, priority, None, None, trace_headers
        raw = raw_request(request_id, prompt, copy.copy(pooling_params), *options)
        return self._outputs(lambda: ([raw], tokenization_kwargs), request_id)

    async def chat(
        self,
        messages: renderer.Conversation,
        sampling_params: SamplingParams,
        *,
        tools: list[Any] | None = None,
        tool_choice: str | dict[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        chat_template_kwargs: dict[str, Any] | None = None,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        mm_processor_kwargs: dict[str, Any] | None = None,
    ) -> RequestOutput:
        """Returns the finished and parsed reply to one conversation, as `LLM.chat` would."""
        name, params = f"chat-{uuid.uuid4().hex}", copy.copy(sampling_params)
        if not isinstance(params, SamplingParams):
            raise TypeError(f"chat() takes SamplingParams, not {type(params)}.")
        if len(conversations := conversations_of(messages)) != 1:
            raise invalid("messages", messages, "be one conversation")
        params.output_kind = RequestOutputKind.FINAL_ONLY
        options: dict[str, Any] = {"tools": tools, "chat_template_kwargs": chat_template_kwargs}
        options |= {"tool_choice": tool_choice, "parallel_tool_calls": parallel_tool_calls}

        def prepare() -> tuple[list[RawRequest], dict[str, Any]]:
            processor = ChatProcessor.of(self._engine)
            [prompt], tokenization, reply = processor.prepare(conversations, params, **options)
            raw = RawRequest(
                name,
                prompt,
                params,
                lora_request,
                priority,
                reply=reply,
                mm_processor_kwargs=mm_processor_kwargs,
            )
            return [raw], tokenization

        async with contextlib.aclosing(self._outputs(prepare, name)) as outputs:
            return await anext(outputs)  # type: ignore[no-any-return]

    async def _outputs(self, prepare: Prepare, request_id: str) -> AsyncGenerator[Any, None]:
        async with self._pump.requests(prepare, request_id) as mailbox:
            if self._logs:
                logger.info("Added request %r.", request_id)
            finished = False
            while not finished:
                [output] = await mailbox.take()
                finished = output.finished
                yield output

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Ends requests. Each gives a last output, with the `finish_reason` "abort"."""
        names = [request_id] if isinstance(request_id, str) else list(request_id)
        await self._pump.prepared(names)
        await self._pump.call(lambda: self._engine.abort_request(names, report=True))

    async def pause_generation(
        self,
        *,
        mode: str = "abort",
        wait_for_inflight_requests: bool | None = None,
        clear_cache: bool = True,
    ) -> None:
        """Stops stepping until `resume_generation`. New requests wait.

        `mode` says what becomes of unfinished ones: "abort", "wait" or "keep".
        """
        await self.sleep(0, "wait" if wait_for_inflight_requests else mode)
        if clear_cache:
            await self.reset_prefix_cache(reset_running_requests=True)

    async def resume_generation(self) -> None:
        await self.wake_up(["scheduling"])

    async def is_paused(self) -> bool:
        return await self.is_sleeping()

    async def sleep(self, level: int = 1, mode: str = "abort") -> None:
        """Pauses the engine, and from level 1 frees its device memory. See `LLM.sleep`."""
        async with self._pump.drained() if mode == "wait" else contextlib.nullcontext():
            await self._pump.prepared()
            await self._pump.call(self._engine.sleep, level, mode)

    async def wake_up(self, tags: Iterable[str] | None = None) -> bool:
        return await self._pump.call(self._engine.wake_up, tags)

    async def is_sleeping(self) -> bool:
        return await self._pump.call(self._engine.is_sleeping)

    async def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        return await self._pump.call(self._engine.reset_prefix_cache, reset_running_requests)

    async def update_weights(self, weights: Any) -> None:
        await self._pump.call(self._engine.update_weights, weights)

    async def add_lora(self, lora_request: LoRARequest) -> bool:
        return await self._pump.call(self._engine.add_lora, lora_request)

    async def remove_lora(self, lora_id: int) -> bool:
        return await self._pump.call(self._engine.remove_lora, lora_id)

    async def pin_lora(self, lora_id: int) -> bool:
        return await self._pump.call(self._engine.pin_lora, lora_id)

    async def list_loras(self) -> set[int]:
        return await self._pump.call(self._engine.list_loras)

    async def get_metrics(self) -> list[Metric]:
        return await self._pump.call(self._engine.get_metrics)

    async def get_supported_tasks(self) -> tuple[str, ...]:
        return self._engine.get_supported_tasks()

    async def check_health(self) -> None:
        """Raises if the engine has been closed."""
        await self._pump.call(self._engine.check_health)
