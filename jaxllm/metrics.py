"""Defines the statistics of an engine and of a request, under vLLM's names."""

import dataclasses

__all__ = ["Counter", "Gauge", "Histogram", "Metric", "RequestStateStats", "Vector"]


@dataclasses.dataclass
class Metric:
    """Holds the name and labels that every metric has."""

    name: str
    labels: dict[str, str]


@dataclasses.dataclass
class Counter(Metric):
    """Holds a count that only grows."""

    value: int


@dataclasses.dataclass
class Gauge(Metric):
    """Holds a value that can rise and fall."""

    value: float


@dataclasses.dataclass
class Histogram(Metric):
    """Holds the count, sum and cumulative buckets of a series of observations."""

    count: int
    sum: float
    buckets: dict[str, int]  # The number of observations up to each upper bound.


@dataclasses.dataclass
class Vector(Metric):
    """Holds a count for each position of a draft."""

    values: list[int]


@dataclasses.dataclass
class RequestStateStats:
    """Holds the counts and timestamps of one request.

    `arrival_time` comes from `time.time`. Each `_ts` field comes from `time.monotonic`, and is 0
    until its event happens.
    """

    num_generation_tokens: int = 0
    num_preemptions: int = 0
    arrival_time: float = 0.0
    queued_ts: float = 0.0
    scheduled_ts: float = 0.0
    first_token_ts: float = 0.0
    last_token_ts: float = 0.0
    first_token_latency: float = 0.0  # Seconds from arrival to the first token.
