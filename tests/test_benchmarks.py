"""The benchmarks at their smallest, so that they keep running. No time is asserted."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import races


def output_of(*command):
    options = {"cwd": Path(__file__).parents[1], "stdout": subprocess.PIPE, "text": True}
    return subprocess.run([sys.executable, "-m", *command], check=True, **options).stdout


def test_ratios_pair_rounds_and_invert_times():
    figures = {"jaxllm": [4.0, 9.0], "vLLM": [2.0, 3.0], "llama.cpp": [5.0, 6.0]}
    assert races.ratios("batch", figures) == {
        "jaxllm": [2, 3],
        "vLLM": [1, 1],
        "llama.cpp": [2.5, 2],
    }
    assert races.ratios("start", figures)["jaxllm"] == pytest.approx([1 / 2, 1 / 3])


# Its first process is disturbed. Its rate tells the pass, and what the cache held at the start.
_RACER = """
import json, os, pathlib, sys
cache, started = pathlib.Path(os.environ["JAX_COMPILATION_CACHE_DIR"]), pathlib.Path(sys.argv[1])
disturbed, cached = not started.exists(), len(list(cache.iterdir()))
started.touch(), (cache / "program").touch()
print(json.dumps({"engine": "fake"}), flush=True)
for number, _ in enumerate(sys.stdin, 1):
    report = {"output_tokens_per_s": 10 * number + cached, "stolen": disturbed and number == 1}
    print(json.dumps({"engine": "fake", **report}), flush=True)
"""


@pytest.mark.parametrize(("empty", "expected"), [(True, 10), (False, 11)])
def test_a_disturbed_first_pass_is_measured_in_a_new_process(tmp_path, empty, expected):
    (cache := tmp_path / "cache").mkdir()
    command = [sys.executable, "-c", _RACER, str(tmp_path / "started")]
    racer, rate = races.first_pass(command, str(cache), empty=empty)
    racer.close()
    assert rate == expected


@pytest.mark.release
def test_the_races_print_rates_and_draw_their_plot(tmp_path):
    options = "--rounds", "1", "--requests", "2", "--plot", tmp_path / "races.png"
    text = output_of("benchmarks.races", "host", "start", *options)
    for expected in ("tokens/s", "GFLOP/s", "first pass", ", warm"):
        assert expected in text
    assert (tmp_path / "races.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.release
def test_the_scaling_benchmark_reports_each_size():
    lines = output_of("benchmarks.scaling", "2", "5").splitlines()
    assert [line.split()[0] for line in lines] == ["2", "5"]


@pytest.mark.release
def test_the_schema_benchmark_counts_refusals_and_valid_outputs(tmp_path):
    schemas = [{"type": "string"}, {"type": "object"}, {"type": "array", "uniqueItems": True}]
    path = tmp_path / "schemas.jsonl"
    path.write_text("\n".join(json.dumps({"source": "a", "schema": s}) for s in schemas))
    options = json.dumps({"max_num_seqs": 2, "max_num_batched_tokens": 2})
    text = output_of("benchmarks.structured", path, "--max-tokens=6", "--options", options)
    assert "2 of 3 schemas are accepted" in text
    assert text.count("2 of 2 validate") == 3


@pytest.mark.release
def test_the_compile_report_covers_the_cards_that_are_named():
    text = output_of("benchmarks.compile_report", "l4", "t4")
    assert text.count("launches a layer") == text.count("0 copies of the KV cache") == 4


@pytest.mark.release
def test_the_benchmark_of_compiling_ahead_reports_both_caches():
    text = output_of("benchmarks.precompile", "cpu", "--rounds=1")
    assert text.count("times sooner") == 4


@pytest.mark.release
def test_the_speculation_benchmark_compares_rates_and_tokens():
    text = output_of("benchmarks.speculation", "extract-1", "--rounds=1")
    assert "x plain" in text and "in 1 of 1 rounds" in text and "draft tokens accepted" in text


@pytest.mark.release
def test_the_steering_benchmark_has_both_peers():
    assert output_of("benchmarks.steering", "--rounds=1").count("steered / ") == 2


@pytest.mark.release
def test_the_interpretability_benchmark_agrees_with_its_peers():
    text = output_of("benchmarks.interpretability", "--tokens=4", "--texts=3", "--rounds=1")
    errors = [float(each) for each in re.findall(r"differ by (\S+)", text)]
    assert text.count(" / hooks") == len(errors) == 3 and max(errors) < 0.05


@pytest.mark.release
def test_the_server_benchmark_compares_rates_and_soaks():
    assert "/ offline" in output_of("benchmarks.server", "rate", "--requests=2", "--rounds=1")
    assert "0 requests and 0 pages" in output_of("benchmarks.server", "soak", "--requests=200")


@pytest.mark.release
def test_the_jobs_that_need_no_peer_print_their_ratios():
    text = output_of("benchmarks.jobs", "likelihood", "host-logprobs", "--scale=0.05", "--rounds=1")
    assert "x token-ids" in text and "x host" in text
