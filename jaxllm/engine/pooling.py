"""From `PoolingParams` to requests that pool. The device picks or sums; the host does the rest."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxllm.engine.job import Job, Part, Recipe, Ticket
from jaxllm.errors import invalid
from jaxllm.models import pooling
from jaxllm.models.base import Model
from jaxllm.models.config import ModelConfig
from jaxllm.models.pooling import Dense, Floats
from jaxllm.models.source import Source
from jaxllm.outputs import PoolingOutput, PoolingRequestOutput
from jaxllm.pooling_params import PoolerConfig, PoolingParams
from jaxllm.runner.reading import States

Stage = Callable[[Floats], Floats]  # [..., in] to [..., out]


def unit_length(x: Floats) -> Floats:
    """Along the last axis, as are the other activations."""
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


@dataclasses.dataclass(frozen=True)
class Pooling(Recipe):
    cut_side = "right"

    params: PoolingParams  # With the engine's defaults filled in.
    kind: str  # A pooling type.
    stages: tuple[Stage, ...]
    vocab_size: int

    def job(self, ticket: Ticket) -> "PoolingJob":
        job, ids, length = PoolingJob(ticket=ticket, recipe=self), ticket.ids, len(ticket.ids)
        unread = {"CLS": range(1), "LAST": range(length - 1, length)}.get(self.kind, range(length))
        job.samples = [
            Part(
                request=job,
                prompt=ids if ticket.segments is None else ids + self.vocab_size * ticket.segments,
                limit=length,
                unread=unread,
                ask=States(summed=self.kind == "MEAN"),
                reads_cache=not self.params.skip_reading_prefix_cache,
                **ticket.sequence_fields(),
            )
        ]
        return job

    def result(self, states: Floats, ids: Any) -> Floats:
        """From the rows [any, hidden] that were read."""
        if self.kind in ("CLS", "LAST", "MEAN"):
            states = states.sum(axis=0) / (len(ids) if self.kind == "MEAN" else 1)
        elif self.params.step_tag_id is not None:
            states = states[ids == self.params.step_tag_id]
        for stage in self.stages:
            states = stage(states)
        return np.ascontiguousarray(states, np.float32)


@dataclasses.dataclass(eq=False, slots=True, kw_only=True)
class PoolingJob(Job):
    recipe: Pooling
    pieces: dict[int, Floats] = dataclasses.field(default_factory=dict)  # By first position.

    def read(self, positions: range, found: Any) -> PoolingRequestOutput[PoolingOutput] | None:
        self.pieces[positions.start] = found
        [seq], ticket = self.samples, self.ticket
        if positions.stop < seq.unread.stop:
            return None
        data = self.recipe.result(np.concatenate([*self.pieces.values()]), ticket.ids)
        return PoolingRequestOutput(
            ticket.request_id,
            PoolingOutput(data),
            ticket.ids.tolist(),
            seq.cached_tokens,
            metrics=self.stats,
            prompt_index=ticket.index,
        )


class PoolingMaker:
    def __init__(
        self, settings: PoolerConfig, config: ModelConfig, model: Model, source: Source
    ) -> None:
        self._settings, self._config, self._classifier = settings, config, model.classifier
        self._pipeline = pooling.Pipeline.read(source)
        self._sequence_type = (
            settings.seq_pooling_type
            or self._pipeline.pooling_type()
            or ("LAST" if model.causal else "CLS")
        )
        if model.classifier:
            self._activation = _ACTIVATIONS[pooling.class_activation(source, config.hf_config)]

    def recipe(self, given: PoolingParams) -> Pooling:
        settings, params = self._settings, dataclasses.replace(given)  # Checks it again.
        tasks = [task for task in self._config.supported_tasks if task != "generate"]
        task = params.task = params.task or settings.task or tasks[0]
        if task not in tasks:
            way_out = f"be one of {tasks} for this model (see convert= in docs/pooling.md)"
            raise invalid("task", task, way_out)
        per_token, embeds = task.startswith("token"), task.endswith("embed")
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
            older, usual = settings.normalize, self._pipeline.normalises
        choices = params.use_activation, settings.use_activation, older, usual
        params.use_activation = next(choice for choice in choices if choice is not None)
        stages = self._embedding_stages(params) if embeds else self._class_stages(params)
        return Pooling(params, kind, tuple(stages), self._config.get_vocab_size())

    def _embedding_stages(self, params: PoolingParams) -> list[Stage]:
        dense, hf_config = self._pipeline.dense, self._config.hf_config
        width = len(dense[-1].weight) if dense else self._config.get_hidden_size()
        if (count := params.dimensions) is not None:
            listed = getattr(hf_config, "matryoshka_dimensions", None)
            if not (listed or getattr(hf_config, "is_matryoshka", False)):
                rule = (
                    "be unset, unless a Matryoshka model has hf_overrides={'is_matryoshka': True}"
                )
                raise invalid("dimensions", count, rule)
            if count > width or (listed and count not in listed):
                rule = f"be one of {listed}" if listed else f"be at most {width}"
                raise invalid("dimensions", count, rule)
        stages: list[Stage] = [*dense, lambda x: x[..., :count], *_columns(params, count or width)]
        return [*stages, unit_length] if params.use_activation else stages

    def _class_stages(self, params: PoolingParams) -> list[Stage]:
        assert self._classifier is not None
        layers, settings = list(self._classifier.stages), self._settings
        dense = [
            Dense(
                np.asarray(layer.weight[...]),
                None if layer.bias is None else np.asarray(layer.bias[...]),
                tanh=layer is not layers[-1],
            )
            for layer in layers
        ]
        mean, sigma = settings.logit_mean or 0, settings.logit_sigma or 1
        stages: list[Stage] = [
            *dense,
            lambda x: (x - mean) / sigma,
            *_columns(params, len(dense[-1].weight)),
        ]
        return [*stages, self._activation] if params.use_activation else stages


def _columns(params: PoolingParams, width: int) -> list[Stage]:
    if (columns := params.returned_token_ids) is None:
        return []
    if max(columns) >= width:
        raise invalid("returned_token_ids", columns, f"be below {width}")
    return [lambda x: x[..., columns]]
