"""Emits an OpenTelemetry span for each request, with vLLM's name and attributes."""

import importlib
import logging
import os
import re
import sys
from collections.abc import Mapping
from typing import Any

from jaxllm.engine.requests.base import Request
from jaxllm.errors import invalid

logger = logging.getLogger(__name__)

_LATENCIES = {
    "e2e": "e2e",
    "queue": "time_in_queue",
    **{phase: f"time_in_model_{phase}" for phase in ("prefill", "decode", "inference")},
}
_PROTOCOLS = {"grpc": "grpc", "http/protobuf": "http"}
_TLS_VARIABLES = "OTEL_EXPORTER_OTLP_(TRACES_)?(INSECURE|CERTIFICATE)"


class Tracing:
    """Sends requests' spans to `endpoint`, or else to the process's tracer provider, if any."""

    def __init__(self, model: str, endpoint: str | None) -> None:
        self._model = model
        self._provider = _exporting_provider(endpoint) if endpoint else None
        self._warned = False

    def begin(self, requests: list[Request]) -> None:
        """Sets each request's `trace` to a tracer and a parent context, if spans can be sent.

        The parent comes from the request's `trace_headers`, or else is the current span.
        """
        if provider := self._provider or _process_provider():
            from opentelemetry import context, propagate

            tracer = provider.get_tracer("jaxllm")
            for request in requests:
                headers = {
                    str(k).lower(): v for k, v in (request.input.trace_headers or {}).items()
                }
                request.trace = (
                    tracer,
                    propagate.extract(headers) if headers else context.get_current(),
                )
        elif not self._warned and any(request.input.trace_headers for request in requests):
            self._warned = True
            logger.warning(
                "trace_headers need somewhere to send spans. Pass otlp_traces_endpoint, or set "
                "OpenTelemetry's tracer provider."
            )

    def end(self, request: Request, seconds: Mapping[str, float], reasons: list[str]) -> None:
        """Emits a finished request's span. `seconds` holds the duration of each phase."""
        if not (request.trace and request.stats):
            return
        from opentelemetry import trace

        attributes: dict[str, Any] = {
            "request.id": request.input.request_id,
            "response.model": self._model,
            "response.finish_reasons": reasons,
            "usage.prompt_tokens": len(request.input.ids),
            "usage.completion_tokens": request.stats.num_generation_tokens,
            **{f"latency.{_LATENCIES[phase]}": value for phase, value in seconds.items()},
            **{f"request.{name}": value for name, value in request.trace_parameters().items()},
        }
        if request.stats.first_token_ts:
            attributes["latency.time_to_first_token"] = request.stats.first_token_latency
        tracer, parent = request.trace
        span = tracer.start_span(
            "llm_request",
            parent,
            trace.SpanKind.SERVER,
            {f"gen_ai.{name}": value for name, value in attributes.items()},
            start_time=int(request.stats.arrival_time * 1e9),
        )
        if "error" in reasons:
            span.set_status(trace.StatusCode.ERROR)
        span.end()


def _process_provider() -> Any:
    """Returns the tracer provider that the application has set, or None. It imports nothing."""
    if trace := sys.modules.get("opentelemetry.trace"):
        provider = trace.get_tracer_provider()
        if not isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider):
            return provider
    return None


def _exporting_provider(endpoint: str) -> Any:
    """Returns a tracer provider that exports to an OTLP endpoint, by gRPC or HTTP."""
    variable = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"
    if (protocol := os.environ.get(variable, "grpc")) not in _PROTOCOLS:
        raise invalid(variable, protocol, f"be one of {list(_PROTOCOLS)}")
    try:
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        name = f"opentelemetry.exporter.otlp.proto.{_PROTOCOLS[protocol]}.trace_exporter"
        exporter = importlib.import_module(name).OTLPSpanExporter
    except ImportError as error:
        raise ImportError(
            "otlp_traces_endpoint needs jaxllm's extra 'otel'. Install it."
        ) from error
    provider, options = TracerProvider(), {}
    if protocol == "grpc" and not endpoint.startswith(("http://", "https://")):
        endpoint = endpoint.removeprefix("grpc://")
        # As in vLLM, the connection is unencrypted unless OpenTelemetry's TLS variables are set.
        if not any(re.fullmatch(_TLS_VARIABLES, name) for name in os.environ):
            options["insecure"] = True
    # A step can end hundreds of requests, and the default queue would drop some.
    processor = BatchSpanProcessor(exporter(endpoint, **options), max_queue_size=2**16)
    provider.add_span_processor(processor)
    return provider
