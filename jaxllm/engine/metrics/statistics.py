"""Records the statistics behind `get_metrics`, each request's timings and its trace span."""

import bisect
import collections
import itertools
import time
from collections.abc import Iterable
from typing import Any

from jaxllm.engine.arg_utils import EngineArgs
from jaxllm.engine.metrics.tracing import Tracing
from jaxllm.engine.requests.base import Request, RequestSequence
from jaxllm.errors import invalid
from jaxllm.metrics import Counter, Gauge, Histogram, Metric, RequestStateStats, Vector
from jaxllm.scheduler.output import SchedulerOutput
from jaxllm.scheduler.scheduler import Scheduler

_COUNTERS = ("prompt_tokens", "generation_tokens", "prefix_cache_queries", "prefix_cache_hits")
_DRAFT_COUNTERS = ("drafts", "draft_tokens", "accepted_tokens")
_REASONS = ("stop", "length", "abort", "error", "repetition")
_TOKENS = [float(digit * 10**power) for power in range(6) for digit in (1, 2, 5)]
_SECONDS = [bound / 1000 for bound in _TOKENS]
_HISTOGRAMS = (
    *("request_prompt_tokens", "request_generation_tokens", "iteration_tokens_total"),
    *("time_to_first_token_seconds", "inter_token_latency_seconds", "e2e_request_latency_seconds"),
    *(f"request_{phase}_time_seconds" for phase in ("queue", "prefill", "decode", "inference")),
)


class _Histogram:
    """Counts values in buckets, and reports them cumulatively, as Prometheus does."""

    def __init__(self, bounds: list[float]) -> None:
        self._bounds, self._counts, self._sum = bounds, [0] * (len(bounds) + 1), 0.0

    def add(self, value: float) -> None:
        self._counts[bisect.bisect_left(self._bounds, value)] += 1
        self._sum += value

    def metric(self, name: str, labels: dict[str, str]) -> Histogram:
        names, totals = [*map(str, self._bounds), "+Inf"], itertools.accumulate(self._counts)
        buckets = dict(zip(names, totals, strict=True))
        return Histogram(name, labels, buckets["+Inf"], self._sum, buckets)


def _with_twins(sequences: Iterable[Any]) -> int:
    return sum(not each.finish_reason for seq in sequences for each in (seq, *(seq.twins or ())))


class Statistics:
    """Collects the engine's counters and histograms, and the timings of each request.

    It records nothing unless `disable_log_stats` is False or a request is traced.
    """

    def __init__(self, args: EngineArgs) -> None:
        self._labels = {"model_name": args.model, "engine": "0"}
        self._logs = self._active = not args.disable_log_stats
        self._tracing = Tracing(args.model, args.otlp_traces_endpoint)
        self._counts: collections.Counter[str] = collections.Counter()
        self._accepted_at: list[int] = []  # By position in the draft; empty without speculation.
        self._histograms = {
            name: _Histogram(_SECONDS if name.endswith("seconds") else _TOKENS)
            for name in _HISTOGRAMS
        }

    def turn_on(self) -> None:
        """Collects from now on, whatever `disable_log_stats` said."""
        self._logs = self._active = True

    def record_arrivals(self, requests: list[Request]) -> None:
        """Starts the timings of new requests, if statistics are on or they are traced."""
        self._tracing.begin(requests)
        for request in requests:
            if self._logs or request.trace:
                arrival, self._active = request.input.arrival_time, True
                request.stats = RequestStateStats(arrival_time=arrival, queued_ts=time.monotonic())

    def record_step(self, scheduled: SchedulerOutput[Any]) -> None:
        """Records a step's size, and the prompts and prefix cache hits of sequences it begins."""
        if not self._active:
            return
        self._histograms["iteration_tokens_total"].add(len(scheduled.rows))
        for seq in scheduled.new_sequences:
            if (stats := seq.request.stats) and not stats.scheduled_ts:
                stats.scheduled_ts = time.monotonic()
                self._counts["prompt_tokens"] += len(seq.request.input.ids)
            self._counts["prefix_cache_queries"] += len(seq.prompt)
            self._counts["prefix_cache_hits"] += seq.cached_tokens

    def record_tokens(self, sequences: Iterable[RequestSequence]) -> None:
        """Records that each of these sequences has one new token."""
        if not self._active:
            return
        now = time.monotonic()
        for seq in sequences:
            if stats := seq.request.stats:
                stats.num_generation_tokens += 1
                self._counts["generation_tokens"] += 1
                if not stats.first_token_ts:
                    self._first_token(stats, now)
                elif stats.last_token_ts < now:
                    self._histograms["inter_token_latency_seconds"].add(now - stats.last_token_ts)
                stats.last_token_ts = now

    def expect_drafts(self, longest: int) -> None:
        """Turns on the counters of speculation, for drafts of up to so many tokens."""
        self._accepted_at = [0] * longest

    def record_draft(self, length: int, accepted: int) -> None:
        """Records that a step checked a draft, and how many of its tokens joined the output."""
        if self._logs and length:
            self._counts.update(dict(zip(_DRAFT_COUNTERS, (1, length, accepted), strict=True)))
            for position in range(accepted):
                self._accepted_at[position] += 1

    def _first_token(self, stats: RequestStateStats, now: float) -> None:
        stats.first_token_ts = stats.last_token_ts = now
        stats.first_token_latency = time.time() - stats.arrival_time
        self._histograms["time_to_first_token_seconds"].add(stats.first_token_latency)

    def record_end(self, request: Request, *, aborted: bool = False) -> None:
        """Records a request's finish reasons and latencies, and emits its trace span."""
        if (stats := request.stats) is None:
            return
        reasons = ["abort"] if aborted else [seq.finish_reason for seq in request.sequences]
        self._counts.update(reasons)
        stats.num_preemptions = sum(seq.preemptions for seq in request.sequences)
        seconds = {"e2e": time.time() - stats.arrival_time}
        if not aborted:
            if not stats.first_token_ts:  # The request sampled no token, as in pooling.
                self._first_token(stats, time.monotonic())
            seconds |= {
                "queue": stats.scheduled_ts - stats.queued_ts,
                "prefill": stats.first_token_ts - stats.scheduled_ts,
                "decode": stats.last_token_ts - stats.first_token_ts,
                "inference": stats.last_token_ts - stats.scheduled_ts,
            }
            histograms = self._histograms
            histograms["request_prompt_tokens"].add(len(request.input.ids))
            histograms["request_generation_tokens"].add(stats.num_generation_tokens)
            for phase, value in seconds.items():
                name = "e2e_request_latency" if phase == "e2e" else f"request_{phase}_time"
                histograms[f"{name}_seconds"].add(value)
        self._tracing.end(request, seconds, reasons)

    def metrics(self, schedulers: list[Scheduler[Any]]) -> list[Metric]:
        """Returns a snapshot of all metrics under vLLM's names, summed over the replicas."""
        if not self._logs:
            raise invalid("disable_log_stats", True, "be False to use get_metrics()")
        labels = self._labels
        free_pages = sum(each.kv_cache_manager.allocator.available for each in schedulers)
        gauges = {
            "num_requests_running": sum(_with_twins(s.batch.running.values()) for s in schedulers),
            "num_requests_waiting": sum(_with_twins(s.waiting.sequences()) for s in schedulers),
            "kv_cache_usage_perc": 1 - free_pages / sum(s.config.total_pages for s in schedulers),
        }
        counters = {name: self._counts[name] for name in _COUNTERS}
        counters["num_preemptions"] = sum(each.preemptions for each in schedulers)
        vectors = []
        if self._accepted_at:
            counters |= {f"spec_decode_num_{name}": self._counts[name] for name in _DRAFT_COUNTERS}
            name = "vllm:spec_decode_num_accepted_tokens_per_pos"
            vectors.append(Vector(name, {**labels}, self._accepted_at[:]))
        return [
            *(Gauge(f"vllm:{name}", {**labels}, float(value)) for name, value in gauges.items()),
            *(Counter(f"vllm:{name}", {**labels}, value) for name, value in counters.items()),
            *vectors,
            *(
                Counter("vllm:request_success", {**labels, "finished_reason": r}, self._counts[r])
                for r in _REASONS
            ),
            *(h.metric(f"vllm:{name}", {**labels}) for name, h in self._histograms.items()),
        ]
