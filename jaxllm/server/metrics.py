"""Writes the engine's metrics in Prometheus's format."""

from collections.abc import Iterable
from typing import Any

from prometheus_client import core, generate_latest
from prometheus_client.registry import Collector

from jaxllm.metrics import Counter, Gauge, Histogram, Metric, Vector


class _Snapshot(Collector):
    def __init__(self, metrics: list[Metric], model: str) -> None:
        self._metrics, self._model = metrics, model

    def collect(self) -> Iterable[Any]:
        families: dict[str, Any] = {}
        for metric in self._metrics:
            labels = metric.labels | {"model_name": self._model}
            names = [*labels, *["position"] * isinstance(metric, Vector)]
            values = [*labels.values()]
            kinds = {Gauge: core.GaugeMetricFamily, Histogram: core.HistogramMetricFamily}
            kind: Any = kinds.get(type(metric), core.CounterMetricFamily)
            about = metric.name.removeprefix("vllm:").replace("_", " ")
            family = families.setdefault(metric.name, kind(metric.name, about, labels=names))
            if isinstance(metric, Histogram):
                family.add_metric(values, list(metric.buckets.items()), metric.sum)
            elif isinstance(metric, Vector):
                for position, count in enumerate(metric.values):
                    family.add_metric([*values, str(position)], count)
            elif isinstance(metric, Counter | Gauge):
                family.add_metric(values, metric.value)
        return families.values()


def exposition(metrics: list[Metric], model: str) -> bytes:
    return generate_latest(_Snapshot(metrics, model))
