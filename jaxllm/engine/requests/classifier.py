"""Applies a model's classifier to pooled hidden states, on the host."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from scipy import special

from jaxllm.errors import VLLMValidationError
from jaxllm.lora.adapter import Adapter
from jaxllm.models.base import Classifier, StageSpec
from jaxllm.models.loader.pooling import Dense, Floats
from jaxllm.runner.weights import WeightStore

Stage = Callable[[Floats], Floats]  # It maps [..., in] to [..., out] on the host.

_BETWEEN_LAYERS: Mapping[str, Stage] = {
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * special.ndtr(x),
    "silu": lambda x: x * special.expit(x),
}


class HostClassifier:
    """Provides the model's classifier on the host, with current weights and a request's adapter."""

    def __init__(self, classifier: Classifier, store: WeightStore, activation: str | None) -> None:
        self._specs, self._borrows = classifier.specs(), classifier.borrowed is not None
        self._classifier, self._store, self.activation = classifier, store, activation
        self._last: tuple[Any, list[Stage]] = None, []

    def labels(self, adapter: Adapter | None) -> int:
        """Returns the number of labels, which an adapter with its own head may change."""
        last = self._specs[-1]
        if adapter and (weight := adapter.heads.get(f"{last.name}.weight")) is not None:
            return len(weight)
        if self._borrows:
            raise VLLMValidationError(
                f"The checkpoint has no tensor {last.name}.weight. Pass a lora_request whose "
                "adapter holds that head.",
                parameter="lora_request",
            )
        return last.outputs

    def layers(self, adapter: Adapter | None) -> list[Stage]:
        """Returns the layers with the adapter merged in. The latest result is cached."""
        if self._last[0] != (key := (self._store.version, adapter)):
            first, *second = (self._layer(spec, adapter) for spec in self._specs)
            self._last = key, [first, *(self._between() if second else ()), *second]
        return self._last[1]

    def _between(self) -> list[Stage]:
        """Returns what lies between two layers: the activation, and then any layer norm."""
        activate = _BETWEEN_LAYERS[self._classifier.activation]
        if not (norm := self._classifier.norm):
            return [activate]
        gain = self._store.tensor(norm.weight.parts[0][0])
        bias = 0 if norm.bias is None else self._store.tensor(norm.bias.parts[0][0])

        def normalise(x: Floats) -> Floats:
            spread = np.sqrt(x.var(axis=-1, keepdims=True) + norm.eps)
            return np.asarray((x - x.mean(axis=-1, keepdims=True)) / spread * gain + bias)

        return [activate, normalise]

    def _layer(self, spec: StageSpec, adapter: Adapter | None) -> Dense:
        def tensor(name: str) -> Floats:
            own = adapter.heads.get(name) if adapter else None
            return (self._store.tensor(name) if own is None else own).astype(np.float32)

        weight = tensor(f"{spec.name}.weight")
        if adapter and spec.name in adapter.factors:
            a, b, scale = adapter.factors[spec.name]
            weight += scale * b.astype(np.float32) @ a.astype(np.float32)
        bias = tensor(f"{spec.name}.bias") if spec.bias else None
        return Dense(weight, bias, tanh=False)
