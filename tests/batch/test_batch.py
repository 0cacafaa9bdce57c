"""`jaxllm batch`, on GPT-2."""

import hashlib
import json
import re
import resource
import signal
import subprocess
import sys
import time

import pytest

from jaxllm.batch import job, lines
from jaxllm.cli import main
from jaxllm.models.loader.source import Source
from tests.batch.support import SAMPLED, TEMPLATE, text_of
from tests.support import COUNT, COUNT_IDS, COUNT_TEXT, GPT2

jsonschema = pytest.importorskip("jsonschema")


def test_results_come_in_order_with_their_ids_and_options(batch, capsys):
    schema = {"type": "array", "items": {"type": "boolean"}}
    requests = [
        {"id": "a", "prompt": COUNT, "max_tokens": 8, "logprobs": 1, "metadata": {"k": "\u2028"}},
        {"id": 7, "messages": [{"role": "user", "content": "three"}], "stop": ",", "prompt": None},
        {"prompt_token_ids": [3198, 11, 734, 11, 1115, 11], "body": None, "custom_id": None},
        {
            "prompt": "List:",
            "temperature": 1,
            "n": 2,
            "max_tokens": 6,
            "structured_outputs": {"json": schema},
        },
    ]
    _, results = batch(requests, "--temperature", "0", "--max-tokens", "3", *TEMPLATE)
    assert [result["id"] for result in results] == ["a", 7, 2, 3]
    assert [result["text"] for result in results[:3]] == [COUNT_TEXT, " four", " four, five"]
    [first] = results[0]["outputs"]
    assert first["token_ids"] == COUNT_IDS and first["logprobs"][0]["1440"]["rank"] == 1
    assert results[0]["metadata"] == {"k": "\u2028"} and len(results[3]["outputs"]) == 2
    for sample in results[3]["outputs"]:
        jsonschema.validate(json.loads(sample["text"]), schema)
    assert "4/4" in capsys.readouterr().err


def test_openais_lines(batch):
    def line(name, url, **body):
        return {
            "custom_id": name,
            "method": "POST",
            "url": url,
            "body": {"model": "gpt-4o", **body},
        }

    turn, chat_url = [{"role": "user", "content": "three"}], "/v1/chat/completions"
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": 5}}}
    requests = [
        line(
            "c",
            chat_url,
            messages=turn,
            temperature=0,
            max_completion_tokens=2,
            logprobs=True,
            top_logprobs=2,
        ),
        line("t", "/v1/completions", prompt=[COUNT], temperature=0, max_tokens=1, logprobs=0),
        line("j", chat_url, messages=turn, response_format=form, stream=False),
        line("e", "/v1/embeddings", input="Hello"),
        line("bad", "/v1/completions", prompt=COUNT, suffix="nine"),
    ]
    _, results = batch(requests, *TEMPLATE, "--served-model-name", "gpt-4o")
    assert [(r["id"], r["custom_id"]) for r in results] == [(r["custom_id"],) * 2 for r in requests]
    chat, text, shaped, vector = (result["response"]["body"] for result in results[:4])
    assert chat["choices"][0]["message"] == {"role": "assistant", "content": " four,"}
    assert chat["usage"].pop("prompt_tokens_details").keys() == {"cached_tokens"}
    assert chat["usage"] == {"prompt_tokens": 6, "completion_tokens": 2, "total_tokens": 8}
    score = chat["choices"][0]["logprobs"]["content"][0]
    assert (
        score["token"] == score["top_logprobs"][0]["token"] == " four"
        and len(score["top_logprobs"]) == 2
    )
    assert text["choices"][0]["logprobs"]["token_logprobs"] == [
        pytest.approx(score["logprob"], abs=1e-4)
    ]
    assert json.loads(shaped["choices"][0]["message"]["content"]) == 5
    assert len(vector["data"][0]["embedding"]) == 768
    assert results[4]["response"] is None and "suffix" in results[4]["error"]["message"]


def test_a_bad_line_gives_an_error_with_its_number_and_the_job_goes_on(batch, monkeypatch):
    monkeypatch.setattr(lines, "BATCH_LINE_CHARACTERS", 9000)
    bad = {
        '{"prompt": ': "not JSON",
        "[1]": "object",
        "[" * 8000: "nested",
        '{"prompt": "\udce9"}': "UTF-8",
        json.dumps({"prompt": "x" * 30000}): "limit",
        '{"id": Infinity, "prompt": "x"}': "Infinity",
        '{"prompt": "x", "max_tokens": 1.5}': "max_tokens",
        '{"messages": []}': "non-empty",
        '{"id": "x"}': "prompt",
        '{"metadata": 1e999, "prompt": "x"}': "1e999",
        '{"prompt_token_ids": "hello"}': "integers",
        '{"prompt": "x", "ignore_eos": "false"}': "ignore_eos",
        '{"messages": [], "chat_template_kwargs": {"chat_template": "{{1/0}}"}}': "variables",
        '{"prompt": 5}': "string",
        '{"prompt": "x", "temprature": 1}': "temprature",
        '{"prompt": "x", "top_p": 3}': "top_p",
        '{"prompt": "x", "structured_outputs": {"regex": "("}}': "(",
        '{"messages": [{"role": "user", "content": "x"}]}': "chat template",
        json.dumps({"prompt": "x " * 2000}): "maximum context length is 1024 tokens",
        '{"custom_id": "y", "url": "/v1/images", "body": 4}': "url",
    }
    data = text_of(["", *bad, {"prompt": COUNT, "temperature": 0, "max_tokens": 8}]).encode(
        errors="surrogateescape"
    )
    status, (*errors, last) = batch(data)
    assert status == 0 and last["text"] == COUNT_TEXT
    for number, (result, cause) in enumerate(zip(errors, bad.values(), strict=True), 2):
        assert result["error"]["line"] == number and cause in result["error"]["message"]
    assert batch(data)[1] == [*errors, last]
    assert errors[-2]["error"]["code"] == "context_length_exceeded"
    assert not re.search("tokenization_kwargs|generate\\(", json.dumps(errors))


def test_odd_values_in_a_line_never_end_the_job(batch):
    turn = [{"role": "user", "content": "x"}]
    huge = {"url": "/v1/embeddings", "body": {"input": "Hi", "truncate_prompt_tokens": 1e30}}
    odd = {"messages": turn, "add_generation_prompt": "no"}
    status, (vector, chat, last) = batch([huge, odd, SAMPLED[0]], *TEMPLATE)
    assert status == 0 and not last["error"] and "add_generation_prompt" in chat["error"]["message"]
    assert vector["response"] or "truncate_prompt_tokens" in vector["error"]["message"]


def test_a_table_with_gaps_reads_as_its_rows_do(batch):
    gap = float("nan")
    row = {"id": "a", "prompt": COUNT, "messages": gap, "max_tokens": 8.0, "top_k": gap}
    _, [result] = batch([row | {"metadata": {"score": gap}}], "--temperature", "0")
    assert (result["id"], result["text"], result["metadata"]) == ("a", COUNT_TEXT, {"score": None})


def test_files_as_people_save_them_give_the_same_results(batch):
    text, (_, expected) = text_of(SAMPLED), batch(SAMPLED)
    spaced = "\n \n" + text.replace("\n", "\n\n")
    for data in (
        *(text.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")),
        *(each.encode() for each in (spaced, text[:-1], text.replace("\n", "\r\n"))),
    ):
        assert batch(data) == (0, expected)  # As the same job.
        batch.target.unlink()
        assert batch(data) == (0, expected)


def test_it_resumes_from_wherever_the_output_was_cut(batch):
    _, expected = batch(SAMPLED)
    whole = batch.target.read_bytes()
    edge = whole.index(b"\n") + 1
    for kept in (
        *(whole[:n] for n in (0, 9, edge - 1, edge, edge + 9, -1)),
        whole[:edge] + b"\0" * 99,
    ):
        batch.target.write_bytes(kept)
        assert batch(SAMPLED) == (0, expected)


def test_a_full_disk_stops_it_and_the_same_command_resumes(batch, capsys):
    _, expected = batch(SAMPLED)
    size = batch.target.stat().st_size
    batch.target.unlink()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size // 2, limits[1]))
    try:
        status, _ = batch(SAMPLED)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1 and "resumes" in capsys.readouterr().err
    assert batch.target.stat().st_size == size // 2
    assert batch(SAMPLED) == (0, expected)


def test_it_refuses_to_resume_another_job_and_changes_nothing(batch, capsys, dummy_folder):
    batch(SAMPLED)
    first, second, *_ = batch.target.read_bytes().splitlines(keepends=True)

    def assert_refused(cause, kept, requests=SAMPLED, *flags, **options):
        batch.target.write_bytes(kept)
        assert batch(requests, *flags, **options)[0] == 1
        assert cause in capsys.readouterr().err and batch.target.read_bytes() == kept

    assert_refused("another input", first + b"{", SAMPLED[:-1])
    assert_refused("another model", first, model=dummy_folder)
    assert_refused("temperature unset", first, SAMPLED, "--temperature", "0")
    assert_refused("seed unset", first, SAMPLED, "--seed", "1")
    assert_refused("Line 2", first + first)
    assert_refused("Line 1", b"{\n" + second)
    with job.Results(batch.target):
        assert_refused("Another job", first)
    batch.target.with_name("out.jsonl.resume").unlink()
    assert_refused("missing", first)
    for source in batch.target, batch.target.with_name("out.jsonl.resume"):
        source.write_text(text_of(SAMPLED))
        assert main(["batch", GPT2, str(source), str(batch.target)]) == 1
        assert "is the input" in capsys.readouterr().err


def test_format_1_resumes(batch):
    line = {"id": 0, "text": "kept", "finish_reason": "length", "outputs": [], "error": None}
    state = {
        "format": 1,
        "input": hashlib.sha256(text_of(SAMPLED).encode()).hexdigest(),
        "model": f"{GPT2}@{Source(GPT2).commit()}",
        "settings": {"dtype": "float32", "top_k": 5},
        "max_model_len": 512,
        "dtype": "float32",
    }
    batch.target.write_text(text_of([line]))
    batch.target.with_name("out.jsonl.resume").write_text(json.dumps(state))
    _, results = batch(SAMPLED, "--dtype", "float", "--top-k", "5", "--max-num-seqs", "3")
    assert batch.args.max_model_len == 512
    assert results[0] == line and [result["id"] for result in results] == list(range(6))


def test_a_job_keeps_the_dtype_that_it_began_in(batch, capsys):
    _, expected = batch(SAMPLED)
    first = batch.target.read_bytes().splitlines(keepends=True)[0]
    batch.target.write_bytes(first)
    assert batch(SAMPLED, "--dtype", "float16")[0] == 1
    assert "begun with --dtype 'float32'" in capsys.readouterr().err
    assert batch(SAMPLED, "--dtype", "float32") == (0, expected)
    state = batch.target.with_name("out.jsonl.resume")
    state.write_text(state.read_text().replace("float32", "bfloat16"))
    batch.target.write_bytes(first)
    assert batch(SAMPLED)[0] == 0 and batch.args.dtype == "bfloat16"


def test_a_job_resumes_in_a_shorter_context_only_if_told_to(batch, capsys):
    _, expected = batch(SAMPLED)
    first = batch.target.read_bytes().splitlines(keepends=True)[0]
    batch.target.write_bytes(first)
    small = "--num-gpu-blocks-override", "8"
    assert batch(SAMPLED, *small)[0] == 1 and batch.target.read_bytes() == first
    assert re.search("1024 tokens.*--accept-shorter-context", capsys.readouterr().err)
    assert batch(SAMPLED, *small, "--accept-shorter-context") == (0, expected)


@pytest.mark.parametrize(
    ("flag", "name"),
    [
        ("--tokenizer", "chat_template.jinja"),
        ("--tokenizer", "tokenizer.json"),
        ("--tokenizer", "additional_chat_templates/tool_use.jinja"),
        ("--generation-config", "generation_config.json"),
    ],
)
def test_a_job_does_not_resume_under_other_files(batch, tmp_path, capsys, flag, name):
    (file := tmp_path / "other" / name).parent.mkdir(parents=True)
    file.write_text("{}")
    flags = flag, str(tmp_path / "other")
    assert batch(SAMPLED[:1], *flags)[0] == batch(SAMPLED[:2], *flags)[0] == 0
    file.write_text("{ }")
    assert batch(SAMPLED, *flags)[0] == 1 and "with other files" in capsys.readouterr().err


def test_a_line_for_another_model_does_not_run(batch, capsys):
    def line(model):
        return {"url": "/v1/completions", "body": {"model": model, **SAMPLED[0]}}

    assert batch([line("gpt-4o")] * 2)[0] == 1 and not hasattr(batch, "args")
    assert re.search("gpt-4o.*--served-model-name", capsys.readouterr().err)
    _, (other, own) = batch([line("gpt-4o"), line(GPT2)])
    assert "gpt-4o" in other["error"]["message"] and not own["error"]


@pytest.mark.parametrize("after_a_job", [False, True])
def test_a_tables_other_columns_are_refused_before_the_model_loads(batch, capsys, after_a_job):
    if after_a_job:
        batch(SAMPLED[:1])
        batch.target.unlink()
        del batch.args
    assert batch([row | {"gold": "pos"} for row in SAMPLED])[0] == 1
    assert re.search("'gold'.*'metadata'", capsys.readouterr().err) and not hasattr(batch, "args")


@pytest.mark.parametrize("name", ["out.jsonl.gz", "out.csv.gz", "out.XLSX"])
def test_an_output_is_not_written_under_the_name_of_another_kind(batch, tmp_path, capsys, name):
    batch.source.write_text(text_of(SAMPLED))
    assert main(["batch", GPT2, str(batch.source), str(tmp_path / name)]) == 1
    assert "plain JSON lines" in capsys.readouterr().err and not (tmp_path / name).exists()


def test_a_slow_request_holds_back_a_bounded_number_of_results(batch, monkeypatch):
    sizes, append = [], job.Results.append
    monkeypatch.setattr(
        job.Results, "append", lambda self, new: sizes.append(len(new)) or append(self, new)
    )
    batch([{"prompt": COUNT, "max_tokens": 40, "ignore_eos": True}, *["{}"] * 2000])
    assert sum(sizes) == 2001 and max(sizes) == 64 * 8


@pytest.mark.slow
def test_after_kills_nothing_is_lost_or_doubled(dummy_folder, tmp_path):
    source = tmp_path / "in.jsonl"
    source.write_text(
        text_of({"prompt": [n % 500, 3], "max_tokens": 1 + n % 40} for n in range(3000))
    )
    flags = [
        "--load-format=dummy",
        "--skip-tokenizer-init",
        "--batch-invariant",
        "--max-num-seqs=8",
    ]

    def start(name):
        command = [sys.executable, "-m", "jaxllm", "batch", dummy_folder, source, tmp_path / name]
        return subprocess.Popen(command + flags, stderr=subprocess.DEVNULL)

    assert start("whole").wait() == 0
    whole, target = (tmp_path / "whole").read_bytes(), tmp_path / "killed"
    for share, kind in (0.1, signal.SIGKILL), (0.3, signal.SIGINT), (0.6, signal.SIGKILL):
        process = start("killed")
        while process.poll() is None and not (
            target.exists() and target.stat().st_size > share * len(whole)
        ):
            time.sleep(0.01)
        process.send_signal(kind)
        assert process.wait()
    assert start("killed").wait() == 0
    assert target.read_bytes() == whole
