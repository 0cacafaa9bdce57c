"""Defines `LLMEngine`, the engine that a caller drives step by step."""

import functools
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from jaxllm.engine import sleep
from jaxllm.engine.arg_utils import EngineArgs
from jaxllm.engine.core import EngineCore
from jaxllm.engine.input_processor import RawRequest
from jaxllm.engine.pump import Pump
from jaxllm.engine.requests.base import Request
from jaxllm.engine.requests.outcomes import warn_of
from jaxllm.errors import VLLMValidationError, invalid, unsupported
from jaxllm.inputs import EngineCoreRequest, PromptType
from jaxllm.lora.request import LoRARequest
from jaxllm.lora.trainable import TrainableAdapter
from jaxllm.memory_plan import MemoryPlan
from jaxllm.metrics import Metric
from jaxllm.models.loader.config import ModelConfig
from jaxllm.outputs import PoolingRequestOutput, RequestOutput
from jaxllm.pooling_params import PoolingParams
from jaxllm.sampling_params import SamplingParams

__all__ = ["LLMEngine"]

P = ParamSpec("P")
T = TypeVar("T")


def _locked(
    method: Callable[Concatenate["LLMEngine", P], T],
) -> Callable[Concatenate["LLMEngine", P], T]:
    """Makes a method of `LLMEngine` run under the engine's lock."""

    @functools.wraps(method)
    def guarded(engine: "LLMEngine", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return engine._core.lock.run(functools.partial(method, engine, *args, **kwargs))

    return guarded


class LLMEngine:
    """Runs requests step by step. Add them at any time, and call `step` until all are finished."""

    def __init__(self, engine_args: EngineArgs | EngineCore) -> None:
        core = engine_args if isinstance(engine_args, EngineCore) else EngineCore(engine_args)
        self._core, self.engine_args, self.tokenizer = core, core.args, core.tokenizer
        self.input_processor, self.output_processor = core.input_processor, core.output_processor
        self.sampling_defaults = core.generation.sampling  # From generation_config.json.

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> "LLMEngine":
        return cls(engine_args)

    def close(self) -> None:
        """Frees the device memory and drops unfinished requests. The engine cannot run again."""
        self._core.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def closed(self) -> bool:
        return self._core.closed

    def check_health(self) -> None:
        """Raises if the engine is closed."""
        self._core.check_open()

    def new_pump(self) -> Pump:
        """Returns an object that steps the engine in a thread, for coroutines."""
        return Pump(self._core)

    def enable_log_stats(self) -> None:
        """Collects metrics from now on, whatever `disable_log_stats` said."""
        self._core.statistics.turn_on()

    @property
    def memory_plan(self) -> MemoryPlan:
        return self._core.model_runner.memory_plan

    @property
    def routed_experts_a_token(self) -> int:
        """The number of ids that `routed_experts` has for one token, or 0 if outputs have none."""
        shape = self._core.model_runner.routed_shape
        return shape.layers * shape.top_k if shape else 0

    @property
    def model_config(self) -> ModelConfig:
        return self._core.config

    @property
    def vllm_config(self) -> Any:
        """Returns the resolved settings that scripts usually read from vLLM's `VllmConfig`."""
        limits = self._core.model_runner.limits
        return types.SimpleNamespace(
            model_config=self.model_config,
            cache_config=types.SimpleNamespace(
                block_size=limits.page_size,
                num_gpu_blocks=limits.pages_per_group,
                enable_prefix_caching=limits.prefix_caching,
            ),
            scheduler_config=types.SimpleNamespace(
                max_num_seqs=limits.max_seqs, max_num_batched_tokens=limits.token_buckets[-1]
            ),
        )

    def get_supported_tasks(self) -> tuple[str, ...]:
        return self.model_config.supported_tasks

    @_locked
    def get_metrics(self) -> list[Metric]:
        """Returns a snapshot of the engine's counters, gauges and histograms."""
        return self._core.statistics.metrics(self._core.replicas.schedulers)

    def get_tokenizer(self) -> Any:
        if self._core.tokenizer is None:
            message = "This needs a tokenizer, and the engine has skip_tokenizer_init=True."
            raise VLLMValidationError(message, parameter="skip_tokenizer_init", value=True)
        return self._core.tokenizer

    def add_request(
        self,
        request_id: str,
        prompt: EngineCoreRequest | PromptType,
        params: SamplingParams | PoolingParams,
        arrival_time: float | None = None,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: dict[str, Any] | None = None,
        trace_headers: Mapping[str, str] | None = None,
        priority: int = 0,
        prompt_text: str | None = None,
        *,
        session_id: str | None = None,
    ) -> None:
        """Queues a request. A lower `priority` runs sooner, and `prompt_text` is only echoed.

        If the prompt is an `EngineCoreRequest`, the fields that it sets override the other
        arguments. The request's trace span continues the trace in `trace_headers`. `session_id` has
        no effect.
        """
        options = lora_request, priority, arrival_time, prompt_text, trace_headers
        self._add(raw_request(request_id, prompt, params, *options), tokenization_kwargs)

    @_locked
    def _add(self, raw: RawRequest, tokenization_kwargs: Mapping[str, Any] | None) -> None:
        self._core.check_unused(raw.request_id)  # This comes first, as `prepare` uses up a seed.
        self.add_prepared(self.input_processor.prepare([raw], tokenization_kwargs))

    def add_prepared(self, requests: Iterable[Request | Exception]) -> None:
        """Queues what `input_processor.prepare` returned, as one job, which the engine orders."""
        self._core.add(requests, self._core.output_queue)

    def step(self, *, warns: bool = True) -> list[RequestOutput | PoolingRequestOutput[Any]]:
        """Advances the batch. Returns the outputs that are ready, which may be none.

        Without `warns`, outputs that were cut or failed are only counted, in `output_processor`.
        """
        if self._core.requests and self._core.asleep != {"scheduling"}:
            self._core.lock.run(self._core.step)
        if warns:
            warn_of(self.output_processor.outcomes)
        return self._core.output_queue.take()

    def abort_request(self, request_ids: str | Iterable[str], *, report: bool = False) -> None:
        """Drops requests, and ignores unknown ids. With `report`, each gives a last output."""
        self._core.abort(
            [request_ids] if isinstance(request_ids, str) else request_ids, report=report
        )

    @_locked
    def has_unfinished_requests(self) -> bool:
        return not self._core.closed and bool(
            self._core.requests or self._core.output_queue.outputs
        )

    def get_num_unfinished_requests(self) -> int:
        return len(self._core.active_ids())

    @_locked
    def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        """Empties the prefix cache. While requests run, that needs `reset_running_requests`."""
        runs = any(each.batch.running for each in self._core.replicas.schedulers)
        if runs and not reset_running_requests:
            return False
        self._core.lock.run(self._core.reset_scheduler, mutates=True)
        self.reset_mm_cache()
        return True

    @_locked
    def reset_mm_cache(self) -> None:
        """Forgets the vision tower's results, as `reset_prefix_cache` does too."""
        for images in self._core.encoders:
            images.release()

    @_locked
    def add_lora(self, lora_request: LoRARequest) -> bool:
        """Loads and checks an adapter now, which would otherwise happen at its first request."""
        if isinstance(lora_request, TrainableAdapter):
            raise TypeError("An adapter needs an id here. Pass adapter.request(lora_int_id).")
        self.input_processor.library().get(lora_request)
        return True

    @_locked
    def remove_lora(self, lora_id: int) -> bool:
        """Removes an adapter, and returns whether the engine had it. Requests that use it go on."""
        removed = self.input_processor.library().remove(lora_id)
        self._share_pins()
        return removed

    @_locked
    def pin_lora(self, lora_id: int) -> bool:
        """Keeps an adapter on the host, and makes it the last to give up its slot."""
        self.input_processor.library().pin(lora_id)
        self._share_pins()
        return True

    @_locked
    def list_loras(self) -> set[int]:
        return self.input_processor.library().ids()

    def _share_pins(self) -> None:
        """Tells the schedulers which adapters are pinned."""
        for scheduler in self._core.replicas.schedulers:
            scheduler.batch.adapters.pinned = self.input_processor.library().pinned()

    @_locked
    def update_weights(self, weights: Any) -> None:
        """Replaces all or some of the model's weights. See `LLM.update_weights`."""
        self._core.update_weights(weights)

    @_locked
    def sleep(self, level: int = 1, mode: str = "abort") -> None:
        """Pauses the engine, and from level 1 frees its device memory. See `LLM.sleep`."""
        sleep.sleep(self._core, level, mode)

    @_locked
    def wake_up(self, tags: Iterable[str] | None = None) -> bool:
        """Restores what `sleep` released, and returns whether it is all back. See `LLM.wake_up`."""
        sleep.wake_up(self._core, tags)
        return not self.is_sleeping()

    def is_sleeping(self) -> bool:
        return bool(self._core.asleep)


def raw_request(request_id: str, prompt: Any, *fields: Any) -> RawRequest:
    """Returns the `RawRequest` with these fields, and those that an `EngineCoreRequest` sets."""
    if not isinstance(request_id, str):
        raise TypeError(f"request_id must be a string, got {type(request_id).__name__}.")
    raw = RawRequest(request_id, prompt, *fields)
    if isinstance(prompt, EngineCoreRequest):
        _unwrap(prompt, raw)
    return raw


def _unwrap(request: EngineCoreRequest, raw: RawRequest) -> None:
    """Copies the fields that an `EngineCoreRequest` sets into the raw request."""
    if request.request_id != raw.request_id:
        rule = f"equal the EngineCoreRequest's, {request.request_id!r}"
        raise invalid("request_id", raw.request_id, rule)
    if request.mm_features:
        raise unsupported(
            "mm_features", request.mm_features, "Pass a prompt with multi_modal_data."
        )
    ids, salt = request.prompt_token_ids, request.cache_salt
    raw.prompt = {"prompt_token_ids": ids, "cache_salt": salt}
    raw.params = request.pooling_params or request.sampling_params or raw.params
    raw.lora_request = request.lora_request or raw.lora_request
    raw.priority = request.priority or raw.priority
    if request.arrival_time is not None:
        raw.arrival_time = request.arrival_time
