"""Jobs whose files change, are mended, or come in other forms."""

import base64
import gzip
import hashlib
import json

import numpy as np
import pytest

from jaxllm.batch import results, run
from jaxllm.cli import main
from jaxllm.models.loader.source import Source
from tests.batch.support import SAMPLED, TEMPLATE, read, text_of
from tests.lora.support import random_adapter
from tests.support import COUNT, GPT2, reference_logits

MANY = [{"prompt": f"Line {n}", "max_tokens": 1, "metadata": "x" * 400} for n in range(60)]
BROKEN = [SAMPLED[0], {"promt": "Hi"}, SAMPLED[2], "{oops", *SAMPLED[4:]]
TURN = [{"role": "user", "content": "three"}]


@pytest.fixture
def submitted(monkeypatch):
    """Lists the indices of the lines that are run."""
    indices, submit = [], run.Run._translate
    monkeypatch.setattr(
        run.Run, "_translate", lambda self, line: indices.append(line.index) or submit(self, line)
    )
    return indices


def after_the_first_result(monkeypatch, action):
    append, pending = results.Results.append, [action]

    def hooked(*args):
        append(*args)
        while pending:
            pending.pop()()

    monkeypatch.setattr(results.Results, "append", hooked)


def line(url, **body):
    return {"custom_id": "a", "url": f"/v1/{url}", "body": body}


@pytest.mark.parametrize(
    "new", [b"", text_of(MANY).replace("Line", "Else").encode()], ids=["emptied", "rewritten"]
)
def test_an_input_that_changes_during_the_run_stops_it(batch, monkeypatch, capsys, new):
    _, expected = batch(MANY)
    batch.target.unlink()
    monkeypatch.setattr(run, "_WINDOW", 1)
    after_the_first_result(monkeypatch, lambda: batch.source.write_bytes(new))
    assert batch(MANY)[0] == 1 and "changed while the job ran" in capsys.readouterr().err
    assert read(batch.target) == expected[: len(read(batch.target))]
    assert batch(MANY) == (0, expected)


@pytest.mark.parametrize("damage", ["none", "torn", "other seed"])
def test_results_that_wait_for_an_earlier_line_survive_an_interrupt(
    batch, monkeypatch, submitted, damage
):
    lines = [
        {"prompt": f"Line {n}", "max_tokens": 2 if n else 40, "ignore_eos": True} for n in range(8)
    ]
    flags = ["--seed", "1"] * (damage == "other seed")
    _, expected = batch(lines, *flags)
    batch.target.unlink()

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(results.Results, "append", interrupt)
        assert batch(lines) == (130, None)
    early = batch.target.with_name(batch.target.name + ".early")
    if damage == "torn":
        early.write_bytes(early.read_bytes()[:-9])
    submitted.clear()
    assert batch(lines, *flags) == (0, expected) and not early.exists()
    assert len(submitted) == {"none": 1, "torn": 2, "other seed": 8}[damage]


def test_a_deleted_output_is_restored_and_an_emptied_one_is_an_error(batch, monkeypatch, capsys):
    _, expected = batch(MANY)
    batch.target.unlink()
    state = batch.target.with_name("out.jsonl.resume")
    after_the_first_result(monkeypatch, lambda: (batch.target.unlink(), state.unlink()))
    assert batch(MANY) == batch(MANY) == (0, expected)
    batch.target.unlink()
    after_the_first_result(monkeypatch, lambda: batch.target.write_text(""))
    assert batch(MANY)[0] == 1 and "Another program changed" in capsys.readouterr().err


def test_failed_lines_run_again_and_good_results_stay(batch, submitted, capsys):
    mended = [*SAMPLED[:3], SAMPLED[3] | {"id": "new"}, *SAMPLED[4:], SAMPLED[0]]
    _, expected = batch(mended)
    batch.target.unlink()
    _, first = batch(BROKEN)
    assert "2 errors" in capsys.readouterr().err
    assert batch(mended)[0] == 1 and "--retry-failed" in capsys.readouterr().err
    assert batch([SAMPLED[1], *mended[1:]], "--retry-failed")[0] == 1
    assert "request 1 differs" in capsys.readouterr().err
    submitted.clear()
    assert batch(BROKEN, "--retry-failed") == (0, first) and submitted == [1, 3]
    assert batch(mended, "--retry-failed") == batch(mended) == (0, expected)
    assert submitted == [1, 3, 1, 3, 6]


@pytest.mark.parametrize(
    ("before", "after", "accepted"),
    [
        (None, 5, False),
        (None, 30, True),
        (None, -1, True),
        (5, None, True),
        (30, None, False),
        (-1, 30, False),
    ],
)
def test_a_retry_may_only_raise_max_logprobs(batch, capsys, before, after, accepted):
    then, now = ([] if most is None else [f"--max-logprobs={most}"] for most in (before, after))
    assert batch(BROKEN, *then)[0] == 0
    assert batch(BROKEN, *now)[0] == 1
    capsys.readouterr()
    assert batch(BROKEN, *now, "--retry-failed")[0] == (0 if accepted else 1)
    assert ("was begun with --max-logprobs" in capsys.readouterr().err) != accepted


def test_an_interrupted_retry_keeps_what_it_has_mended(batch, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    mended = [*SAMPLED[:3], {"prompt": "a", "id": "new", "max_tokens": 9}, *SAMPLED[4:]]
    batch(BROKEN)
    after_the_first_result(monkeypatch, interrupt)
    assert batch(mended, "--retry-failed")[0] == 130
    assert [bool(result["error"]) for result in batch(mended)[1]] == [0, 0, 0, 1, 0, 0]
    assert not any(result["error"] for result in batch(mended, "--retry-failed")[1])


@pytest.mark.parametrize("version", [1, 2])
def test_only_appended_lines_run(batch, submitted, version):
    _, expected = batch(SAMPLED)
    batch.target.unlink()
    batch(SAMPLED[:4])
    if version == 1:
        digest = hashlib.sha256(text_of(SAMPLED[:4]).encode()).hexdigest()
        state = {
            "format": 1,
            "input": digest,
            "model": f"{GPT2}@{Source(GPT2).commit()}",
            "settings": {},
        }
        batch.target.with_name("out.jsonl.resume").write_text(json.dumps(state))
    submitted.clear()
    assert batch(SAMPLED) == (0, expected) and submitted == [4, 5]


def test_gzip_and_arrays_are_the_same_job_as_lines(batch):
    _, expected = batch(SAMPLED)
    array = json.dumps(SAMPLED, indent=2)
    for data in (
        array.encode("utf-16"),
        json.dumps(SAMPLED).encode(),
        text_of(SAMPLED).encode("utf-8-sig"),
    ):
        for saved in data, gzip.compress(data):
            batch.target.unlink()
            assert batch(saved) == (0, expected)
    batch.target.unlink()
    assert [bool(result["error"]) for result in batch([SAMPLED[0], "[1]"])[1]] == [False, True]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b'id,prompt\n1,"Hi {you}"\n', "CSV"),
        (b"PAR1\x15\x00\n{\x00}\n", ".parquet"),
        (b"\x00\x00\x00\xff\xff", ".parquet"),
        (b'{\n  "prompt": "Hi"\n}', "no JSON object"),
        (b'[\n{"prompt": "Hi"},\n', "JSON array"),
        (b'[INFO] start\n{"prompt": "Hi"}\n', "JSON array"),
        (b'{"prompt":{"0":"a","1":"b"}}', "table by columns"),
        (gzip.compress(text_of(SAMPLED).encode())[:-9], "damaged gzip"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",  # gzip's bytes hold the time.
)
def test_other_kinds_of_file_are_refused_before_the_model_loads(batch, capsys, data, cause):
    assert batch(data)[0] == 1 and cause in capsys.readouterr().err
    assert not hasattr(batch, "args") and not batch.target.exists()


def test_a_schema_for_all_lines_and_the_mark_of_a_forced_end(batch, tmp_path, capsys, caplog):
    (path := tmp_path / "schema.json").write_text('{"type": "strng"}')
    assert batch(SAMPLED, "--schema", str(path))[0] == 1 and "--schema" in capsys.readouterr().err
    path.write_text('{"type": "string", "minLength": 2}', encoding="utf-8-sig")
    long = {"prompt": "He said:", "max_tokens": 4, "temperature": 0}
    requests = [long, long | {"structured_outputs": {"choice": ["7"]}}, line("completions", **long)]
    _, (forced, own, theirs) = batch(requests, "--schema", str(path))
    assert isinstance(json.loads(forced["text"]), str) and own["text"] == "7"
    assert (
        forced["force_closed"] and forced["outputs"][0]["force_closed"] and not own["force_closed"]
    )
    assert theirs["response"]["body"]["choices"][0]["force_closed"]
    batch(requests, "--schema", str(path), "--quiet")  # It counts the results that are there.
    assert capsys.readouterr().err.count("2 ran out of tokens") == 2
    assert "closed" not in caplog.text
    path.write_text('{"minLength": 2, "type": "string"}')
    assert batch(requests, "--schema", str(path))[0] == 1
    assert batch(requests)[0] == 1 and "begun with --schema" in capsys.readouterr().err


def test_an_adapter_for_each_line(checkpoint, tmp_path, capsys):
    (folder, base), ids = checkpoint("qwen2"), [5, 6, 7]
    models = [
        random_adapter(base, tmp_path / name, seed, lora_alpha=99) for seed, name in enumerate("ab")
    ]
    ask = {"prompt": ids, "max_tokens": 1, "temperature": 0, "logprobs": 0}
    requests = [ask | {"adapter": "a"}, ask | {"adapter": str(tmp_path / "b")}, ask]
    others = [line("completions", model="a", **ask), line("completions", model="typo", **ask)]
    (source := tmp_path / "in").write_text(text_of(requests + others))
    flags = ["--skip-tokenizer-init", "--max-model-len=32", "--dtype=float32"]
    command = ["batch", folder, str(source), str(tmp_path / "out"), *flags, "--lora-modules"]
    assert main([*command, f"a={tmp_path / 'a'}"]) == 0
    *own, named, mistyped = read(tmp_path / "out")
    for model, result in zip([*models, base], own, strict=True):
        logits = reference_logits(model, ids)[-1]
        expected = -np.log(np.exp(logits - logits.max()).sum())
        assert result["outputs"][0]["cumulative_logprob"] == pytest.approx(expected, abs=1e-3)
    body = named["response"]["body"]
    assert body["choices"][0]["logprobs"]["token_logprobs"] == [
        pytest.approx(own[0]["outputs"][0]["cumulative_logprob"], abs=1e-4)
    ]
    assert body["model"] == "a" and "typo" in mistyped["error"]["message"]
    assert main([*command, f"a={tmp_path / 'b'}"]) == 1
    assert "another adapter named 'a'" in capsys.readouterr().err


def test_more_of_openais_keys(batch, gpt2):
    idle = {"safety_identifier": "x", "prompt_cache_retention": "24h", "modalities": ["text"]}
    idle |= {"prediction": {}, "stream_options": {}, "parallel_tool_calls": False}
    planet = {"structured_outputs": {"choice": ["🪐"]}, "temperature": 0, "max_tokens": 9}
    _, found = batch(
        [
            line(
                "embeddings",
                input="orbit " * 40,
                truncate_prompt_tokens=8,
                encoding_format="base64",
            ),
            line(
                "chat/completions", messages=TURN, logprobs=True, top_logprobs=3, **planet, **idle
            ),
            line("completions", prompt=COUNT, logprobs=3, **planet),
        ],
        *TEMPLATE,
    )
    vector, chat, text = (result["response"]["body"] for result in found)
    [cut] = gpt2.embed(
        "orbit " * 40, tokenization_kwargs={"truncate_prompt_tokens": 8}, use_tqdm=False
    )
    decoded = np.frombuffer(base64.b64decode(vector["data"][0]["embedding"]), "<f4")
    np.testing.assert_allclose(decoded, cut.outputs.embedding, atol=1e-5)
    assert vector["usage"]["prompt_tokens"] == 8
    *entries, _ = chat["choices"][0]["logprobs"]["content"]
    assert all(entry["bytes"] for entry in entries) and entries[1:]
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode() == "🪐"
    scores = text["choices"][0]["logprobs"]
    columns = (scores[name] for name in ("tokens", "token_logprobs", "top_logprobs"))
    for token, logprob, top in zip(*columns, strict=True):
        assert top[token] == logprob and len(top) >= 3
    assert scores["tokens"][0].startswith("bytes:\\xf0")


def test_tool_calls_and_reasoning_in_both_formats(tmp_path):
    from jaxllm import cli
    from tests.replies.support import TOOLS, USER, WEATHER, build
    from tests.structured.support import is_valid

    start = build("qwen3", tmp_path).get_tokenizer().convert_tokens_to_ids("<think>")
    body = {"messages": USER, "logit_bias": {start: 99}, "thinking_token_budget": 2}
    held = body | {"tools": TOOLS, "tool_choice": "get_weather", "logit_bias": {start: 7}}
    bodies = held, body | {"max_tokens": 6}
    lines = [held, *({"url": "/v1/chat/completions", "body": each} for each in bodies)]
    (source := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    flags = "--load-format=dummy --dtype=float32 --max-model-len=200 --max-num-batched-tokens=8"
    command = ["batch", *map(str, (tmp_path, source, tmp_path / "out")), *flags.split()]
    assert cli.main(command) == 0
    own, theirs, unasked = map(json.loads, (tmp_path / "out").read_text().splitlines())
    assert is_valid(WEATHER, own["tool_calls"][0]["function"]["arguments"])
    assert own["content"] == "" and "<tool_call>" in own["text"]
    message = theirs["response"]["body"]["choices"][0]["message"]
    assert is_valid(WEATHER, json.loads(message["tool_calls"][0]["function"]["arguments"]))
    assert message["content"] is None
    # A line that asks for no parsing is parsed too, as the server would.
    message = unasked["response"]["body"]["choices"][0]["message"]
    assert "</think>" not in message["content"]
    # A job that was begun in format 2 keeps its form, however often it resumes.
    state = json.loads((tmp_path / "out.resume").read_text())
    del state["files"], state["began"]
    (tmp_path / "out.resume").write_text(json.dumps(state | {"format": 2}))
    assert cli.main(command) == 0
    (tmp_path / "out").write_text(text_of([own, theirs]))
    assert cli.main(command) == 0
    earlier = read(tmp_path / "out")[2]["response"]["body"]["choices"][0]["message"]
    assert earlier["content"].startswith("<think>") and "</think>" in earlier["content"]
