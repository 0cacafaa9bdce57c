"""Turns `PoolingParams` into requests that pool a prompt's hidden states.

The device selects or sums the hidden states. The host applies the heads and the activations.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxllm.engine.arg_utils import EngineArgs
from jaxllm.engine.requests import failures
from jaxllm.engine.requests.base import (
    ABORTED,
    NOT_FINITE,
    PromptOnlyRequest,
    RequestFactory,
    RequestInput,
    RequestSequence,
)
from jaxllm.engine.requests.classifier import HostClassifier, Stage
from jaxllm.engine.requests.pooling_texts import PoolingTexts
from jaxllm.engine.requests.sites import SiteChecker
from jaxllm.engine.requests.steering import CheckedSteering
from jaxllm.engine.text.prompts import Prompt, Tokenization
from jaxllm.errors import invalid
from jaxllm.lora.adapter import Adapter
from jaxllm.models.loader import pooling
from jaxllm.models.loader.config import ModelConfig
from jaxllm.models.loader.pooling import Floats
from jaxllm.models.loader.source import Source
from jaxllm.outputs import PoolingOutput, PoolingRequestOutput
from jaxllm.pooling_params import PoolingParams
from jaxllm.runner.step.prompt_outputs import HiddenStatesQuery
from jaxllm.runner.weights import WeightStore


def unit_length(x: Floats) -> Floats:
    """Scales vectors to unit length along the last axis."""
    return np.asarray(x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), 1e-12))


def _softmax(x: Floats) -> Floats:
    weights = np.exp(x - x.max(axis=-1, keepdims=True))
    return np.asarray(weights / weights.sum(axis=-1, keepdims=True))


_ACTIVATIONS: Mapping[str, Stage] = {
    "Identity": lambda x: x,
    "Sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "Softmax": _softmax,
    "Tanh": np.tanh,
}


def _activate(name: str | None, labels: int) -> Stage:
    """Returns the named activation. The default is a sigmoid for one label, or else a softmax."""
    return _ACTIVATIONS[name or ("Sigmoid" if labels == 1 else "Softmax")]


@dataclasses.dataclass(frozen=True)
class PoolingFactory(RequestFactory):
    """Holds checked `PoolingParams`, creates their requests, and computes their results."""

    params: PoolingParams  # The engine's defaults are filled in.
    kind: str  # The pooling type: CLS, LAST, MEAN, ALL or STEP.
    stages: tuple[Stage, ...]
    vocab_size: int
    classifier: HostClassifier | None  # Its layers run before the stages.
    sums: bool  # If true, the device sums each chunk, so the rounding depends on the chunking.
    texts: PoolingTexts
    steering: CheckedSteering

    def tokenization(self, asked: Tokenization, longest: int) -> Tokenization:
        return self.texts.settled(asked, longest)

    def own_ids(self, prompt: Prompt, tokenization: Tokenization) -> list[int] | None:
        return self.texts.ids(prompt, tokenization)

    def check_adapter(self, adapter: Adapter | None) -> None:
        if self.classifier:
            _check_columns(self.params, self.classifier.labels(adapter))

    def check(self, prompt: Prompt) -> None:
        self.steering.for_prompt(len(prompt.ids), len(prompt.ids))

    def create_request(self, request_input: RequestInput) -> "PoolingRequest":
        request = PoolingRequest(input=request_input, factory=self)
        ids = request_input.ids
        length = len(request_input.ids)
        first = self._first(request_input)
        spans = {"CLS": (first, first + 1), "LAST": (length - 1, length), "MEAN": (first, length)}
        wanted_positions = range(*spans.get(self.kind, (length,)))
        request.sequences = [
            RequestSequence(
                request=request,
                prompt=ids
                if request_input.segments is None
                else ids + self.vocab_size * request_input.segments,
                limit=length,
                wanted_positions=wanted_positions,
                prompt_queries=(query := HiddenStatesQuery(summed=self.sums),),
                query_kinds=None if self.sums else (query.kind,),  # A sum cannot be cut.
                steering=self.steering.for_prompt(length, length),
                reads_cache=not self.params.skip_reading_prefix_cache,
                **request_input.sequence_fields(),
            )
        ]
        return request

    def _first(self, request_input: RequestInput) -> int:
        """Returns the first position that counts in a whole text's pooling."""
        return min(self.texts.unpooled(request_input.text), len(request_input.ids) - 1)

    def result(self, states: Floats, request_input: RequestInput) -> Floats:
        """Returns a request's pooled array from its hidden states or their sums [rows, hidden]."""
        ids = request_input.ids
        if self.kind in ("CLS", "LAST", "MEAN"):
            count = len(ids) - self._first(request_input) if self.kind == "MEAN" else 1
            states = states.sum(axis=0) / count
        elif self.params.step_tag_id is not None:
            states = states[ids == self.params.step_tag_id]
        for stage in (
            *(self.classifier.layers(request_input.adapter) if self.classifier else ()),
            *self.stages,
        ):
            states = stage(states)
        if self.classifier and self.params.use_activation:
            labels = self.classifier.labels(request_input.adapter)
            states = _activate(self.classifier.activation, labels)(states)
        return np.ascontiguousarray(states, np.float32)


@dataclasses.dataclass(eq=False, slots=True, kw_only=True)
class PoolingRequest(PromptOnlyRequest):
    """Collects a prompt's hidden states chunk by chunk, and pools them after the last."""

    factory: PoolingFactory

    def abort(self) -> list[Any]:
        return [
            failures.pooling(self.input.request_id, self.input.index, self.abort_reason or ABORTED)
        ]

    def final_output(self, answers: list[list[Any]]) -> PoolingRequestOutput[PoolingOutput]:
        [seq], [chunks], request_input = self.sequences, answers, self.input
        if not np.isfinite(states := np.concatenate(chunks)).all():
            return failures.pooling(request_input.request_id, request_input.index, NOT_FINITE)
        data = self.factory.result(states, request_input)
        return PoolingRequestOutput(
            request_input.request_id,
            PoolingOutput(data),
            request_input.ids.tolist(),
            seq.cached_tokens,
            metrics=self.stats,
            prompt_index=request_input.index,
        )


class PoolingParamsProcessor:
    """Combines `PoolingParams` with the engine's and the model's pooling settings."""

    def __init__(
        self,
        args: EngineArgs,
        config: ModelConfig,
        store: WeightStore,
        source: Source,
        tokenizer: Any,
        sites: SiteChecker,
    ) -> None:
        self._sites = sites
        settings, model = args.pooler_config, store.skeleton
        self._settings, self._config, self._invariant = settings, config, args.batch_invariant
        self.pipeline = pipeline = pooling.Pipeline.read(source)
        self.texts = PoolingTexts(args, config, pipeline, tokenizer, causal=model.causal)
        self._sequence_type = (
            settings.seq_pooling_type
            or self.pipeline.pooling_type()
            or (model.classifier and model.classifier.pooling)
            or ("LAST" if model.causal else "CLS")
        )
        if pipeline.label_ids and not model.classifier:
            raise invalid("runner", args.runner, "be 'pooling' for this reranker to score")
        activation = None
        if model.classifier or pipeline.scores_pairs:
            activation = pooling.class_activation(source, config.hf_config)
        self.pair_activation = _activate(activation, 1)
        head = model.classifier
        self.classifier = HostClassifier(head, store, activation) if head else None

    def factory(self, given: PoolingParams) -> PoolingFactory:
        """Checks the params, fills in their defaults, and returns the factory for them."""
        settings, params = self._settings, dataclasses.replace(given)  # This checks it again.
        tasks = [task for task in self._config.supported_tasks if task != "generate"]
        only_tokens = settings.pooling_type in ("ALL", "STEP")
        task = params.task = params.task or settings.task or tasks[-1 if only_tokens else 0]
        if task not in tasks:
            way_out = f"be one of {tasks} for this model (see convert= in docs/pooling.md)"
            raise invalid("task", task, way_out)
        per_token, embeds = task.startswith("token"), task.endswith("embed")
        if only_tokens and not per_token:
            rule = f"be CLS, LAST or MEAN to {task}. Or use encode(pooling_task='token_{task}')"
            raise invalid("pooling_type", settings.pooling_type, rule)
        kind = (settings.tok_pooling_type or "ALL") if per_token else self._sequence_type
        for name, applies, rule in (
            ("dimensions", embeds, f"be unset for the task {task!r}"),
            ("step_tag_id", kind == "STEP", "be unset except in STEP pooling"),
            ("returned_token_ids", kind == "STEP", "be unset except in STEP pooling"),
        ):
            if getattr(params, name) is None:
                setattr(params, name, getattr(settings, name) if applies else None)
            elif not applies:
                raise invalid(name, getattr(params, name), rule)
        older, usual = settings.softmax, True
        if embeds:
            older, usual = settings.normalize, self.pipeline.normalises
        choices = params.use_activation, settings.use_activation, older, usual
        params.use_activation = next(choice for choice in choices if choice is not None)
        stages = self._embedding_stages(params) if embeds else self._class_stages(params)
        vocab_size, sums = self._config.get_vocab_size(), kind == "MEAN" and not self._invariant
        steering = self._sites.steering(params.steering_vectors)
        return PoolingFactory(
            params, kind, tuple(stages), vocab_size, self.classifier, sums, self.texts, steering
        )

    def _embedding_stages(self, params: PoolingParams) -> list[Stage]:
        """Returns an embedding's stages: dense layers, choice of columns and normalisation."""
        dense, hf_config = self.pipeline.dense, self._config.hf_config
        width = len(dense[-1].weight) if dense else self._config.get_hidden_size()
        if (count := params.dimensions) is not None:
            listed = getattr(hf_config, "matryoshka_dimensions", None)
            if not (listed or getattr(hf_config, "is_matryoshka", False)):
                rule = (
                    "be unset, unless a Matryoshka model has hf_overrides={'is_matryoshka': True}"
                )
                error = invalid("dimensions", count, rule)
                error.in_json = "This model's embeddings cannot be shortened. Remove 'dimensions'."
                raise error
            if count > width or (listed and count not in listed):
                rule = f"be one of {listed}" if listed else f"be at most {width}"
                raise invalid("dimensions", count, rule)
        _check_columns(params, count or width)
        stages: list[Stage] = [*dense, lambda x: x[..., :count], *_columns(params)]
        stages += [unit_length] if params.use_activation else []
        if (
            params.task == "embed"
            and not count
            and (kept := self.pipeline.general.get("truncate_dim"))
        ):
            stages.append(lambda x: x[..., :kept])  # sentence-transformers does not rescale it.
        return stages

    def _class_stages(self, params: PoolingParams) -> list[Stage]:
        """Returns the stages that calibrate a classifier's logits and choose their columns."""
        mean, sigma = self._settings.logit_mean or 0, self._settings.logit_sigma or 1
        return [lambda x: np.float32(1 / sigma) * (x - np.float32(mean)), *_columns(params)]


def _columns(params: PoolingParams) -> list[Stage]:
    """Returns a stage that keeps only the columns in `returned_token_ids`, if that is set."""
    columns = params.returned_token_ids
    return [] if columns is None else [lambda x: x[..., columns]]


def _check_columns(params: PoolingParams, width: int) -> None:
    if (columns := params.returned_token_ids) is not None and max(columns) >= width:
        raise invalid("returned_token_ids", columns, f"be below {width}")
