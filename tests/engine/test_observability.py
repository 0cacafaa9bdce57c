"""Metrics, timings, and spans through OpenTelemetry's own SDK."""

import concurrent.futures
import http.server
import threading

import pytest

from jaxllm import EngineArgs, LLMEngine, SamplingParams
from tests.support import drain, greedy, random_prompts, run

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


def by_name(llm):
    return {
        m.name.removeprefix("vllm:") + m.labels.get("finished_reason", ""): m
        for m in llm.get_metrics()
    }


def test_metrics_count_what_ran(dummy):
    llm = dummy(disable_log_stats=False, num_gpu_blocks_override=6, max_model_len=90)
    outputs = run(llm, random_prompts([3, 4, 5], shared=32), greedy(40, ignore_eos=True))
    run(llm, [1], SamplingParams(n=2, max_tokens=3, ignore_eos=True))
    llm.embed([1, 2], use_tqdm=False)
    for number in range(10):
        llm.llm_engine.add_request(f"r{number}", [number], greedy(9))
    llm.llm_engine.step()
    during = by_name(llm)
    running, waiting = (during[f"num_requests_{state}"].value for state in ("running", "waiting"))
    assert running + waiting == 10 and running and waiting
    assert during["kv_cache_usage_perc"].value == pytest.approx(running / 6)
    llm.llm_engine.abort_request([f"r{number}" for number in range(10)])

    metrics = by_name(llm)
    assert metrics["prompt_tokens"].value == 108 + 1 + 2 + running
    assert metrics["generation_tokens"].value == 126
    assert metrics["prefix_cache_hits"].value == sum(o.num_cached_tokens for o in outputs) == 64
    assert metrics["num_preemptions"].value == sum(o.metrics.num_preemptions for o in outputs) > 0
    assert [metrics[f"request_success{r}"].value for r in ("length", "stop", "abort")] == [5, 1, 10]
    lengths = metrics["request_prompt_tokens"]
    assert (lengths.count, lengths.sum) == (5, 111)
    assert [lengths.buckets[edge] for edge in ("1.0", "2.0", "20.0", "+Inf")] == [1, 2, 2, 5]
    assert metrics["time_to_first_token_seconds"].count == 5
    for output in outputs:
        stats = output.metrics
        assert 0 < stats.queued_ts < stats.scheduled_ts < stats.first_token_ts < stats.last_token_ts
        assert stats.num_generation_tokens == 40 and stats.first_token_latency > 0


def test_an_llm_keeps_none_unless_asked_and_an_engine_does(tiny, dummy_folder):
    assert run(tiny, [1], greedy(1))[0].metrics is None
    with pytest.raises(ValueError, match="disable_log_stats must be False"):
        tiny.get_metrics()
    args = EngineArgs(dummy_folder, load_format="dummy", skip_tokenizer_init=True, max_model_len=32)
    assert LLMEngine(args).get_metrics()


@pytest.fixture
def provider(monkeypatch):
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider, export
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(export.SimpleSpanProcessor(exporter))
    provider.spans = exporter.get_finished_spans
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)  # It can be set only once.
    return provider


def test_a_span_continues_the_callers_headers(dummy, provider):
    engine, headers = dummy().llm_engine, {"Traceparent": f"00-{TRACE}-{PARENT}-01"}
    engine.add_request("a", [1, 2, 3], greedy(5, ignore_eos=True), trace_headers=headers)
    engine.add_request("b", [1], greedy(5), trace_headers={"traceparent": "nonsense"})
    engine.abort_request("b")
    drain(engine)
    aborted, span = provider.spans()
    assert (f"{span.context.trace_id:032x}", f"{span.parent.span_id:016x}") == (TRACE, PARENT)
    found = {name.removeprefix("gen_ai."): value for name, value in span.attributes.items()}
    assert (span.name, found["request.id"], found["request.max_tokens"]) == ("llm_request", "a", 5)
    assert (found["usage.prompt_tokens"], found["usage.completion_tokens"]) == (3, 5)
    assert 0 < found["latency.time_to_first_token"] < found["latency.e2e"]
    assert found["latency.e2e"] <= (span.end_time - span.start_time) / 1e9
    assert aborted.parent is None
    assert aborted.attributes["gen_ai.response.finish_reasons"] == ("abort",)


def test_a_call_continues_the_current_span(dummy, provider):
    llm = dummy()
    with provider.get_tracer("test").start_as_current_span("outer") as outer:
        run(llm, [[1], [2]], greedy(1))
        llm.embed([1], use_tqdm=False)
    assert [span.parent for span in provider.spans()] == [outer.get_span_context()] * 3 + [None]


def test_headers_with_nowhere_to_go_get_a_warning(dummy, caplog):
    dummy().llm_engine.add_request("a", [1], greedy(1), trace_headers={"traceparent": "x"})
    assert "otlp_traces_endpoint" in caplog.text


def grpc_collector(received):
    import grpc

    class Handler(grpc.GenericRpcHandler):
        def service(self, details):
            return grpc.unary_unary_rpc_method_handler(lambda body, _: received.append(body) or b"")

    server = grpc.server(concurrent.futures.ThreadPoolExecutor(1), [Handler()])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    return f"http://127.0.0.1:{port}", lambda: server.stop(None).wait()


def http_collector(received):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()

    server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}/v1/traces", server.shutdown


@pytest.mark.parametrize(
    ("protocol", "collector", "scheme"),
    [
        *(("grpc", grpc_collector, scheme) for scheme in ("http://", "grpc://", "")),
        ("http/protobuf", http_collector, "http://"),
    ],
)
def test_spans_reach_an_endpoint(dummy, monkeypatch, protocol, collector, scheme):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", protocol)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    received = []
    endpoint, stop = collector(received)
    llm = dummy(otlp_traces_endpoint=endpoint.replace("http://", scheme))
    run(llm, [[1], [2]], greedy(1))
    llm._core.statistics._tracing._provider.shutdown()
    stop()
    assert b"".join(received).count(b"llm_request") == 2
