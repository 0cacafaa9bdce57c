"""vLLM's import path for what `get_metrics` returns."""

from jaxllm.metrics import Counter, Gauge, Histogram, Metric, Vector

__all__ = ["Counter", "Gauge", "Histogram", "Metric", "Vector"]
