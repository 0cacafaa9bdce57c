"""Defines `LLM`, the offline interface, which takes prompts and returns outputs in order."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar, cast

from jaxllm._utils.columns import is_many
from jaxllm.engine.arg_utils import EngineArgs, check_keywords, signature_with_settings
from jaxllm.engine.core import EngineCore
from jaxllm.engine.llm_engine import LLMEngine
from jaxllm.engine.progress import BarOption
from jaxllm.entrypoints import (
    beam_search,
    evaluation,
    lens,
    offline,
    patching,
    rollouts,
    scoring,
    storage,
)
from jaxllm.entrypoints.chat import renderer
from jaxllm.entrypoints.chat_processor import ChatProcessor
from jaxllm.entrypoints.offline import Call, Caller
from jaxllm.errors import VLLMValidationError, invalid
from jaxllm.inputs import PromptType
from jaxllm.lora import merge, trainable
from jaxllm.lora.request import LoRARequest
from jaxllm.lora.trainable import TrainableAdapter
from jaxllm.memory_plan import MemoryPlan
from jaxllm.metrics import Metric
from jaxllm.models.base import Model
from jaxllm.models.loader.config import ModelConfig
from jaxllm.outputs import (
    BeamSearchOutput,
    ClassificationRequestOutput,
    EmbeddingRequestOutput,
    LoglikelihoodOutput,
    PatchingOutput,
    PoolingOutput,
    PoolingRequestOutput,
    RequestOutput,
    ScoringRequestOutput,
    SelectionOutput,
)
from jaxllm.pooling_params import TASKS, PoolingParams
from jaxllm.sampling_params import BeamSearchParams, SamplingParams
from jaxllm.sites import SiteName
from jaxllm.steering import SteeringVector
from jaxllm.tables import Outputs
from jaxllm.training_batch import TrainingBatch

__all__ = ["LLM"]

# Each of these types is one value for the whole call, or one value for each prompt.
Prompts = PromptType | Sequence[PromptType]
Conversations = renderer.Conversation | Sequence[renderer.Conversation]
Sampling = SamplingParams | Sequence[SamplingParams] | None
Pooling = PoolingParams | Sequence[PoolingParams] | None
Adapter = LoRARequest | TrainableAdapter
Adapters = Sequence[Adapter | None] | Adapter | None
Steering = Sequence[SteeringVector] | Sequence[Sequence[SteeringVector] | None] | None
Priorities = Sequence[int] | int | None

_Method = TypeVar("_Method", bound=Callable[..., Any])


def _owns_partial_outputs(method: _Method) -> _Method:
    """Makes a method clear `partial_outputs` if it is interrupted before any prompt has run.

    Otherwise the outputs of an earlier call would pass for those of the interrupted one.
    """

    @functools.wraps(method)
    def call(self: "LLM", *args: Any, **kwargs: Any) -> Any:
        earlier = self._caller.partial_outputs
        try:
            return method(self, *args, **kwargs)
        except KeyboardInterrupt:
            if self._caller.partial_outputs is earlier:
                self._caller.partial_outputs = {}
            raise

    return cast(_Method, call)


class LLM:
    """Loads a model, and generates, embeds and scores with it offline.

    `model` is a Hugging Face name or a folder of safetensors. The keywords are the fields of
    `EngineArgs`.
    """

    def __init__(self, model: str, **options: Any) -> None:
        check_keywords(options)
        if options.get("disable_log_stats") is None:
            options["disable_log_stats"] = True
        self._core = EngineCore(EngineArgs(model, **options))
        self.llm_engine = LLMEngine(self._core)
        self._caller = Caller(self._core)
        self.request_counter = self._caller.counter

    __init__.__signature__ = signature_with_settings(__init__)  # type: ignore[attr-defined]

    def __repr__(self) -> str:
        config = self.model_config
        return (
            f"LLM({config.model!r}, dtype={config.dtype!r}, max_model_len={config.max_model_len})"
        )

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> "LLM":
        names = (field.name for field in dataclasses.fields(engine_args))
        return cls(**{name: getattr(engine_args, name) for name in names})

    def close(self) -> None:
        """Frees the engine's device memory, as dropping the last reference to the `LLM` does."""
        self.llm_engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def memory_plan(self) -> MemoryPlan:
        """Returns the most memory that the engine will hold on the device, by purpose."""
        return self.llm_engine.memory_plan

    @property
    def partial_outputs(self) -> dict[int, Any]:
        """Returns the outputs that the last interrupted call had finished, by prompt index."""
        return self._caller.partial_outputs

    @property
    def model_config(self) -> ModelConfig:
        return self.llm_engine.model_config

    @property
    def supported_tasks(self) -> tuple[str, ...]:
        return self.model_config.supported_tasks

    def get_metrics(self) -> list[Metric]:
        """Returns a snapshot of the engine's statistics. It needs `disable_log_stats=False`."""
        return self.llm_engine.get_metrics()

    def get_tokenizer(self) -> Any:
        return self.llm_engine.get_tokenizer()

    def get_default_sampling_params(self) -> SamplingParams:
        """Returns the params for calls that pass none, from the model's generation_config.json."""
        try:
            return SamplingParams(**self.llm_engine.sampling_defaults)
        except VLLMValidationError as error:
            hint = "It comes from generation_config.json: pass SamplingParams of your own."
            error.args = (f"{error} {hint}",)
            raise

    def get_world_size(self, include_dp: bool = True) -> int:
        """Returns the number of devices that share the model. `include_dp` has no effect."""
        return self._core.model_runner.placement.shards

    def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        """Empties the prefix cache, and returns whether it did.

        While requests run, that needs `reset_running_requests`. There is no KV connector, so
        `reset_connector` has no effect, here or in `sleep`.
        """
        return self.llm_engine.reset_prefix_cache(reset_running_requests)

    def reset_mm_cache(self) -> None:
        """Forgets the vision tower's results, as `reset_prefix_cache` does too."""
        self.llm_engine.reset_mm_cache()

    def warmup(self, use_tqdm: BarOption = True) -> None:
        """Compiles the usual programs now. Otherwise each is compiled when it is first needed."""
        self._core.lock.run(self._core.warmup, use_tqdm)

    @_owns_partial_outputs
    def generate(
        self,
        prompts: Prompts | None = None,
        sampling_params: Sampling = None,
        *,
        use_tqdm: BarOption = True,
        lora_request: Adapters = None,
        priority: Priorities = None,
        tokenization_kwargs: dict[str, Any] | None = None,
        mm_processor_kwargs: dict[str, Any] | None = None,
        prompt_token_ids: list[int] | list[list[int]] | None = None,
        on_error: str = "raise",
    ) -> Outputs[RequestOutput]:
        """Returns an output for each prompt, in order.

        One bad prompt fails the call before anything runs. With `on_error="skip"` its output has
        an `error`, and the others run. `prompt_token_ids` is an older spelling of `prompts`.
        `mm_processor_kwargs` sizes the prompts' pictures.
        """
        if (prompts is None) == (prompt_token_ids is None):
            raise TypeError("generate() takes either prompts or prompt_token_ids.")
        listed = offline.listed(prompt_token_ids if prompts is None else prompts)
        params = self._sampling(sampling_params)
        options = lora_request, priority, tokenization_kwargs, on_error
        call = self._call(listed, params, *options, mm_processor_kwargs=mm_processor_kwargs)
        return call.run(use_tqdm)

    @_owns_partial_outputs
    def chat(
        self,
        messages: Conversations,
        sampling_params: Sampling = None,
        use_tqdm: BarOption = True,
        lora_request: Adapters = None,
        priority: Priorities = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        tokenization_kwargs: dict[str, Any] | None = None,
        mm_processor_kwargs: dict[str, Any] | None = None,
        *,
        tool_choice: str | dict[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        on_error: str = "raise",
    ) -> Outputs[RequestOutput]:
        """Answers one conversation, or each of a list of them, through the chat template.

        Each reply is parsed into `reasoning`, `content` and `tool_calls`. A `tool_choice` of
        "auto", "none", "required" or a tool's name holds the calls to the tools' schemas.
        `tools` is one list, or one for each conversation.
        """
        return self._chat(
            messages,
            sampling_params,
            tokenization_kwargs,
            (lora_request, priority),
            on_error,
            mm_processor_kwargs,
            chat_template=chat_template,
            chat_template_content_format=chat_template_content_format,
            chat_template_kwargs=chat_template_kwargs,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
        ).run(use_tqdm)

    def stream(
        self,
        prompts: PromptType | Iterable[PromptType],
        sampling_params: Any = None,
        *,
        lora_request: Iterable[Adapter | None] | Adapter | None = None,
        priority: Iterable[int] | int | None = None,
        tokenization_kwargs: dict[str, Any] | None = None,
        on_error: str = "raise",
    ) -> Iterator[Any]:
        """Reads prompts as the engine has room, and yields outputs as they are made.

        The params are `SamplingParams`, `PoolingParams` or `SelectionParams`: one, or an iterable.
        Their `output_kind` says how often a request reports. An output's `prompt_index` says which
        prompt it answers. Closing the iterator aborts its requests.
        """
        params = self.get_default_sampling_params() if sampling_params is None else sampling_params
        call = self._call(
            offline.lazily(prompts), params, lora_request, priority, tokenization_kwargs, on_error
        )
        self._core.lock.run(call.check_shared)
        return call.stream()

    def enqueue(
        self,
        prompts: Prompts,
        sampling_params: Sampling = None,
        lora_request: Adapters = None,
        priority: Priorities = None,
        use_tqdm: BarOption = True,
        tokenization_kwargs: dict[str, Any] | None = None,
        mm_processor_kwargs: dict[str, Any] | None = None,
    ) -> list[str]:
        """Queues prompts for `wait_for_completion`, and returns their request ids."""
        listed, params = offline.listed(prompts), self._sampling(sampling_params)
        options = lora_request, priority, tokenization_kwargs
        call = self._call(listed, params, *options, mm_processor_kwargs=mm_processor_kwargs)
        return call.enqueue()

    def enqueue_chat(
        self,
        messages: Conversations,
        sampling_params: Sampling = None,
        use_tqdm: BarOption = True,
        lora_request: Adapters = None,
        priority: Priorities = None,
        tokenization_kwargs: dict[str, Any] | None = None,
        *,
        mm_processor_kwargs: dict[str, Any] | None = None,
        **template_options: Any,
    ) -> list[str]:
        """Queues conversations for `wait_for_completion`, and returns their request ids.

        `template_options` are the keywords of `chat` that concern the template and tools.
        """
        options = sampling_params, tokenization_kwargs, (lora_request, priority), "raise"
        return self._chat(messages, *options, mm_processor_kwargs, **template_options).enqueue()

    def wait_for_completion(
        self, output_type: Any = None, *, use_tqdm: BarOption = True
    ) -> Outputs[Any]:
        """Runs the queued requests, and returns their final outputs, sorted by request id.

        After an interruption, calling it again loses nothing. `output_type` has no effect: in vLLM
        it only informs the type checker.
        """
        return offline.collect(self._core, use_tqdm)

    @_owns_partial_outputs
    def beam_search(
        self,
        prompts: Prompts,
        params: BeamSearchParams,
        lora_request: Adapters = None,
        use_tqdm: BarOption = False,
        concurrency_limit: int | None = None,
    ) -> Outputs[BeamSearchOutput]:
        """Returns the best `beam_width` continuations of each prompt."""
        call = self._call(offline.listed(prompts), params, lora_request)
        return beam_search.beam_search(call, use_tqdm, concurrency_limit)

    @_owns_partial_outputs
    def loglikelihood(
        self,
        pairs: Iterable[tuple[PromptType, PromptType]],
        *,
        use_tqdm: BarOption = True,
        lora_request: Adapters = None,
        tokenization_kwargs: dict[str, Any] | None = None,
        on_error: str = "raise",
        steering_vectors: Steering = None,
    ) -> Outputs[LoglikelihoodOutput]:
        """Scores the continuation of each (context, continuation) pair, texts or token ids."""
        prompts, params = self._core.lock.run(
            evaluation.likelihoods, self._core, pairs, tokenization_kwargs, steering_vectors
        )
        call = self._call(prompts, params, lora_request, None, tokenization_kwargs, on_error)
        return call.run(use_tqdm)

    @_owns_partial_outputs
    def perplexity(
        self,
        texts: Prompts,
        *,
        window: int | None = None,
        stride: int | None = None,
        use_tqdm: BarOption = True,
        lora_request: Adapters = None,
        on_error: str = "raise",
        steering_vectors: Steering = None,
    ) -> Outputs[LoglikelihoodOutput]:
        """Scores every token of each text, however long. Each output has a `perplexity`.

        A text beyond `window` tokens, by default the context, runs in windows that move on by
        `stride`, by default half of one.
        """
        prompts, params = self._core.lock.run(
            evaluation.perplexities, self._core, texts, window, stride, steering_vectors
        )
        return self._call(prompts, params, lora_request, None, None, on_error).run(use_tqdm)

    @_owns_partial_outputs
    def select(
        self,
        prompts: Prompts | Conversations,
        labels: Sequence[str] | Sequence[Sequence[str]],
        *,
        use_tqdm: BarOption = True,
        lora_request: Adapters = None,
        tokenization_kwargs: dict[str, Any] | None = None,
        on_error: str = "raise",
        steering_vectors: Steering = None,
        **template_options: Any,
    ) -> Outputs[SelectionOutput]:
        """Gives the probability with which each label continues each text or conversation.

        `labels` is one list, or one for each prompt. The result has `probs` [prompts, labels],
        `logprobs` and `best`. `template_options` are the keywords of `chat` for the template.
        """
        options = steering_vectors, tokenization_kwargs, template_options
        prompts, params, tokenization = evaluation.selections(
            self.llm_engine, prompts, labels, *options
        )
        return self._call(prompts, params, lora_request, None, tokenization, on_error).run(use_tqdm)

    def patch(
        self,
        source: PromptType | renderer.Conversation,
        target: PromptType | renderer.Conversation,
        labels: Sequence[str],
        *,
        part: str = "residual",
        use_tqdm: BarOption = True,
        lora_request: Adapter | None = None,
        **template_options: Any,
    ) -> PatchingOutput:
        """Puts the source's activations into the target, one layer and position at a time.

        The result has the labels' `logprobs` [layers, positions, labels]. With `part="heads"`,
        a cell is one head at all positions.
        """
        prompts, params, tokenization = evaluation.selections(
            self.llm_engine, [source, target], labels, None, None, template_options
        )
        call = self._call(prompts, params, lora_request, None, tokenization)
        return patching.patch(call, part, use_tqdm)

    @_owns_partial_outputs
    def encode(
        self,
        prompts: Prompts,
        pooling_params: Pooling = None,
        *,
        use_tqdm: BarOption = True,
        lora_request: Adapters = None,
        pooling_task: str | None = None,
        tokenization_kwargs: dict[str, Any] | None = None,
        on_error: str = "raise",
    ) -> Outputs[PoolingRequestOutput[PoolingOutput]]:
        """Returns an array for each prompt, pooled from its hidden states for `pooling_task`."""
        call = self._pooling(
            prompts, pooling_params, pooling_task, lora_request, tokenization_kwargs, on_error
        )
        return call.run(use_tqdm)

    @_owns_partial_outputs
    def embed(
        self,
        prompts: Prompts,
        pooling_params: Pooling = None,
        *,
        use_tqdm: BarOption = True,
        **options: Any,
    ) -> Outputs[EmbeddingRequestOutput]:
        """Returns a vector for each prompt. The keywords are those of `encode`."""
        call = self._pooling(prompts, pooling_params, "embed", **options)
        outputs = call.run(use_tqdm, EmbeddingRequestOutput.from_base)
        scoring.fill_failed([each.outputs.embedding for each in outputs])
        return outputs

    @_owns_partial_outputs
    def classify(
        self,
        prompts: Prompts,
        pooling_params: Pooling = None,
        *,
        use_tqdm: BarOption = True,
        **options: Any,
    ) -> Outputs[ClassificationRequestOutput]:
        """Returns each prompt's class probabilities. The keywords are those of `encode`."""
        call = self._pooling(prompts, pooling_params, "classify", **options)
        outputs = call.run(use_tqdm, ClassificationRequestOutput.from_base)
        scoring.fill_failed([each.outputs.probs for each in outputs])
        return outputs

    @_owns_partial_outputs
    def score(
        self,
        data_1: Prompts,
        data_2: Prompts,
        /,
        *,
        use_tqdm: BarOption = True,
        pooling_params: PoolingParams | None = None,
        lora_request: Adapter | None = None,
        tokenization_kwargs: dict[str, Any] | None = None,
        chat_template: str | None = None,
        on_error: str = "raise",
    ) -> Outputs[ScoringRequestOutput]:
        """Scores each document of `data_2` against one query, or against one query each.

        For a cross-encoder, `chat_template` joins the messages with the roles query and document.
        """
        call = self._call(
            iter(()), pooling_params, lora_request, None, tokenization_kwargs, on_error
        )
        return scoring.score(call, data_1, data_2, use_tqdm, chat_template)

    @property
    def model(self) -> Model:
        """Returns a new Flax NNX module on the engine's own arrays, which works under `jax.grad`.

        Changing the module does not change the engine: pass it to `update_weights`. If its arrays
        are donated, the engine refuses to run until it is given others.
        """
        return self._core.lock.run(self._core.model_runner.lend_model)

    def create_adapter(
        self,
        rank: int = 8,
        *,
        alpha: float | None = None,
        target_modules: str | Sequence[str] = "all-linear",
        seed: int = 0,
    ) -> TrainableAdapter:
        """Returns a new LoRA adapter as a pytree, to pass to `model` and to train.

        The keywords are PEFT's, and `alpha` defaults to the rank. It serves as a `lora_request`.
        """
        targets = self._core.input_processor.library().targets
        return self._placed(trainable.create_adapter(targets, rank, alpha, target_modules, seed))

    def load_adapter(self, lora_request: LoRARequest) -> TrainableAdapter:
        """Returns an existing adapter as `create_adapter` would, to train it further."""
        library = self._core.input_processor.library()
        adapter = self._core.lock.run(library.get, lora_request)
        return self._placed(trainable.as_trainable(adapter, library.targets.heads))

    def merge_adapter(self, adapter: Adapter) -> None:
        """Adds an adapter to the engine's weights, as `update_weights` would. Nothing undoes it."""
        store, library = self._core.model_runner.store, self._core.input_processor.library()
        self.update_weights(
            self._core.lock.run(
                lambda: merge.merged(library.get(adapter), store.skeleton, store.tensor)
            )
        )

    def training_batch(
        self, outputs: Iterable[RequestOutput], length: int | None = None
    ) -> TrainingBatch:
        """Pads rollouts for `model.token_logprobs`, with a row for each sample.

        They need `logprobs=0` or more. The length is a power of two, unless it is given.
        """
        config = self.model_config
        sizes = {"vocab": config.get_vocab_size(), "longest": config.max_model_len}
        return rollouts.training_batch(outputs, length, mode=config.logprobs_mode, **sizes)

    def _placed(self, adapter: TrainableAdapter) -> TrainableAdapter:
        return self._core.model_runner.store.beside_lent(adapter)

    def logit_lens(
        self, hidden_states: Mapping[SiteName, Any], token_ids: Sequence[int] | None = None
    ) -> dict[SiteName, Any]:
        """Reads an output's hidden states through the final norm and head.

        For each layer's [..., hidden] it returns logprobs [..., vocabulary], or only `token_ids`.
        """
        return self._core.lock.run(lens.logit_lens, self._core, hidden_states, token_ids)

    def update_weights(self, weights: Any) -> None:
        """Replaces all or some of the model's weights, and empties the KV cache.

        `weights` is a pytree like `model`, or tensors by their Hugging Face names. Nothing changes
        if a name or a shape is wrong.
        """
        self.llm_engine.update_weights(weights)

    def sleep(self, level: int = 1, mode: str = "abort", reset_connector: bool = False) -> None:
        """Pauses the engine until `wake_up`, and from level 1 frees its device memory.

        Level 0 only pauses. Level 1 also frees the KV cache and moves the weights to the host.
        Level 2 drops both. `mode` says what becomes of unfinished requests: "abort", "wait" or
        "keep".
        """
        self.llm_engine.sleep(level, mode)

    def wake_up(self, tags: Iterable[str] | None = None) -> bool:
        """Restores what `sleep` released, and returns whether the engine is fully awake.

        `tags` chooses among "weights", "kv_cache" and "scheduling". The default is all three.
        """
        return self.llm_engine.wake_up(tags)

    def is_sleeping(self) -> bool:
        return self.llm_engine.is_sleeping()

    def save(self, folder: storage.Folder) -> None:
        """Writes a checkpoint that `LLM(folder)` loads.

        An earlier checkpoint in the folder stays until the new one is complete.
        """
        self._core.lock.run(storage.save, self._core, folder)

    def export(self, folder: storage.Folder) -> None:
        """Writes safetensors, with the configuration and the tokenizer, for transformers."""
        self._core.lock.run(storage.export, self._core, folder)

    def export_lora(self, lora_request: Adapter, folder: storage.Folder) -> None:
        """Writes a LoRA adapter in PEFT's format. It replaces an earlier export there."""
        self._core.lock.run(storage.export_lora, self._core, lora_request, folder)

    def _call(self, *arguments: Any, **keywords: Any) -> Call:
        return Call(self._caller, *arguments, **keywords)

    def _pooling(
        self,
        prompts: Prompts,
        params: Pooling,
        task: str | None,
        lora_request: Adapters = None,
        tokenization_kwargs: dict[str, Any] | None = None,
        on_error: str = "raise",
    ) -> Call:
        """Returns a call that pools these prompts for a task."""
        if task is None or task not in TASKS:
            raise invalid("pooling_task", task, f"be one of {TASKS}")
        listed, params = offline.listed(prompts), scoring.with_task(params, task)
        return self._call(listed, params, lora_request, None, tokenization_kwargs, on_error)

    def _sampling(self, params: Any) -> Any:
        """Returns the params to generate with, or the defaults. It refuses `PoolingParams`."""
        self._core.input_processor.require_head()
        if params is None:
            return self.get_default_sampling_params()
        params = list(params) if is_many(params) else params
        if any(isinstance(each, PoolingParams) for each in offline.listed(params)):
            raise TypeError("Generating takes SamplingParams. Pass PoolingParams to encode().")
        return params

    def _chat(
        self,
        messages: Any,
        params: Any,
        given: Any,
        columns: Any,
        on_error: str,
        mm_processor_kwargs: Any,
        **options: Any,
    ) -> Call:
        """Returns a call for conversations. `columns` holds its adapters and its priorities."""
        params, processor = self._sampling(params), ChatProcessor.of(self.llm_engine)
        prompts, tokenization, reply = processor.prepare_many(messages, params, given, **options)
        return self._call(
            prompts, params, *columns, tokenization, on_error, reply, mm_processor_kwargs
        )
