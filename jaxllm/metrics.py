"""An engine's and a request's statistics, under vLLM's names."""

import dataclasses

__all__ = ["Counter", "Gauge", "Histogram", "Metric", "RequestStateStats", "Vector"]


@dataclasses.dataclass
class Metric:
    name: str
    labels: dict[str, str]


@dataclasses.dataclass
class Counter(Metric):
    value: int


@dataclasses.dataclass
class Gauge(Metric):
    value: float


@dataclasses.dataclass
class Histogram(Metric):
    count: int
    sum: float
    buckets: dict[str, int]  # By upper bound: the observations that are no larger.


@dataclasses.dataclass
class Vector(Metric):
    """No metric has this type. vLLM's scripts test for it."""

    values: list[int]


@dataclasses.dataclass
class RequestStateStats:
    """`arrival_time` is from `time.time`, and each `_ts` from `time.monotonic`, or 0 until then."""

    num_generation_tokens: int = 0
    num_preemptions: int = 0
    arrival_time: float = 0.0
    queued_ts: float = 0.0
    scheduled_ts: float = 0.0
    first_token_ts: float = 0.0
    last_token_ts: float = 0.0
    first_token_latency: float = 0.0  # Seconds from its arrival.
