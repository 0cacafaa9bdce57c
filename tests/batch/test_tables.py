"""`jaxllm batch` on CSV, TSV and Parquet. The csv module and PyArrow read what it writes."""

import csv
import datetime
import decimal
import gzip
import io
import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from jaxllm.batch import results, run
from jaxllm.batch.template import Template
from jaxllm.cli import main
from tests.batch.support import read, text_of
from tests.support import GPT2

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")

ROWS = [
    ["id", "text", "price", "note"],
    ["007", "three", "1.10", "NA"],
    ["12345678901234567890123", "three, four", "-5", 'a "b"\nç'],
    ["1e5", "three, four, five", "", " null "],
]
NEXT = [" four", " five", " six"]  # What GPT-2 counts after each text.
COUNTING = "--template", "One, two, {text},", "--temperature", "0", "--max-tokens", "1"
EXPECTED = [
    [*ROWS[0], "output_text", "finish_reason", "error"],
    *([*row, text, "length", ""] for row, text in zip(ROWS[1:], NEXT, strict=True)),
]


def csv_of(rows, **options):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **options}).writerows(rows)
    return text.getvalue()


def cells(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file, delimiter="\t" if path.suffix == ".tsv" else ","))


def records(path):
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    if path.suffix == ".jsonl":
        return read(path)
    header, *rows = cells(path)
    return [dict(zip(header, row, strict=True)) for row in rows]


@pytest.fixture
def job(batch, tmp_path):
    """Runs the command on the shared engine. It returns the output's path, or None on failure."""

    def run(data, *flags, source="in.csv", target="out.csv"):
        if isinstance(data, pa.Table):
            pq.write_table(data, tmp_path / source)
        else:
            data = csv_of(data) if isinstance(data, list) else data
            (tmp_path / source).write_bytes(data.encode() if isinstance(data, str) else data)
        status = main(["batch", GPT2, str(tmp_path / source), str(tmp_path / target), *flags])
        return None if status else tmp_path / target

    return run


@pytest.fixture
def asked(monkeypatch):
    """Lists the requests that are run."""
    found, translate = [], run.Run._translate

    def noting(self, line):
        found.append(json.loads(line.text))
        return translate(self, line)

    monkeypatch.setattr(run.Run, "_translate", noting)
    return found


@pytest.mark.parametrize("target", ["csv", "tsv", "parquet", "jsonl"])
@pytest.mark.parametrize("source", ["csv", "tsv", "parquet", "jsonl"])
def test_every_kind_goes_to_every_kind_with_its_columns_as_they_were(job, source, target):
    rows = [dict(zip(ROWS[0], row, strict=True)) for row in ROWS[1:]]
    data = {
        "csv": ROWS,
        "tsv": csv_of(ROWS, delimiter="\t"),
        "parquet": pa.Table.from_pylist(rows),
        "jsonl": text_of(rows),
    }[source]
    found = records(job(data, *COUNTING, source=f"in.{source}", target=f"out.{target}"))
    if target == "jsonl":
        assert [(r["id"], r["metadata"]) for r in found] == [(row["id"], row) for row in rows]
        assert [result["text"] for result in found] == NEXT
    else:
        assert [list(found[0]), *([v or "" for v in row.values()] for row in found)] == EXPECTED


def test_parquets_types_are_kept(job):
    table = pa.table(
        {
            "text": pa.array(["three"] * 2).dictionary_encode(),
            "long": pa.array([2**63 - 1, None]),
            "small": pa.array([0.1, float("inf")], pa.float32()),
            "money": [decimal.Decimal("1.10"), None],
            "when": pa.array([datetime.datetime(2024, 1, 2, 3), None], pa.timestamp("ns", "UTC")),
            "nested": [{"a": [1, 2]}, None],
            "raw": [b"\xff", b""],
        }
    )
    written = pq.read_table(job(table, *COUNTING, source="in.parquet", target="out.parquet"))
    assert written.select(table.column_names).equals(table)
    assert written.schema.field("error").type == pa.string()
    assert cells(job(table, *COUNTING, source="in.parquet"))[1][:7] == [
        *("three", str(2**63 - 1), "0.1", "1.10", "2024-01-02T03:00:00+00:00"),
        *('{"a": [1, 2]}', "/w=="),
    ]


CLEAN = csv_of(ROWS)
PADDED = csv_of([[f" {name} " for name in ROWS[0]], *ROWS[1:]])
SAVED = {
    "bom": ("\ufeff" + csv_of(ROWS, lineterminator="\r\n", quoting=csv.QUOTE_ALL), []),
    "semicolons": (csv_of(ROWS, delimiter=";"), []),
    "hint": ("\ufeffsep=:\r\n" + csv_of(ROWS, delimiter=":"), []),
    "blank rows": ("\r\n\n,,,\n" + CLEAN + ",,,\n \n,\n\n", []),
    "blank columns": (csv_of([["", *row, "", ""] for row in ROWS]), []),
    "padded": (PADDED.rstrip("\n"), []),
    "unicode text": (csv_of(ROWS, delimiter="\t").encode("utf-16"), ["--encoding", "utf-16"]),
    "windows": (CLEAN.encode("cp1252"), ["--encoding", "cp1252"]),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_a_spreadsheet_saves_it_gives_the_clean_result(job, name):
    data, flags = SAVED[name]
    assert cells(job(data, *COUNTING, *flags)) == EXPECTED


def test_gzip_a_cell_larger_than_a_block_and_no_rows(job):
    assert cells(job(gzip.compress(CLEAN.encode()), *COUNTING, source="in.csv.gz")) == EXPECTED
    long = "日本\n" * 200_000
    [row] = records(job([["text", "b\nc"], ["three", long]], *COUNTING, target="long.parquet"))
    assert (row["b\nc"], row["output_text"]) == (long, " four")
    assert cells(job("text", *COUNTING, target="none.csv")) == [["text", "error"]]


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("in.xlsx", b"PK\3\4", "CSV UTF-8"),
        ("in.csv", CLEAN.encode("utf-16"), "--encoding utf-16"),
        ("in.csv", CLEAN.encode("cp1252"), "--encoding cp1252"),
        ("in.csv", "Reviews,,,\n" + CLEAN, "title"),
        ("in.csv", "Reviews\n" + CLEAN, "title"),
        ("in.csv", "id,body\n1,a\n", "no column 'text'. It has ['id', 'body']"),
        ("in.csv", 'id,text\n1,"a\nb"\n2,c, d\n', "Line 4"),
        ("in.csv", 'id,text\n1,a\n2,"b\n3,c\n', "line 3"),
        ("in.tsv", 'id\ttext\n1\t"a\n2\t"b\n', "unclosed quote"),
        ("in.csv", "text,text\na,b\n", "2 columns named 'text'"),
        ("in.csv", "\n", "empty"),
        ("in.parquet", CLEAN, "not Parquet"),
        ("in.jsonl", '{"body": "a"}', "no column 'text'"),
        ("in.txt", CLEAN, "must end in .csv"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_a_bad_table_is_refused_before_the_model_loads(
    job, batch, tmp_path, capsys, name, data, cause
):
    assert not job(data, *COUNTING, source=name)
    assert cause in capsys.readouterr().err and not hasattr(batch, "args")
    assert [path.name for path in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize(
    ("template", "filled"),
    [
        ('Like {"a": {"b": 1}}, {} or {1, 2}: {text}', 'Like {"a": {"b": 1}}, {} or {1, 2}: {b}'),
        ('{"a": {"b": {text}}}', '{"a": {"b": {b}}}'),
        ("{{name}} {{{text}}} {a: {b: 1}}", "{name} {{b}} {a: {b: 1}}"),
        ('{{"a": {{"b": "{text}"}}}}', '{"a": {"b": "{b}"}}'),
        ("{Q1: why?} { Text }", "so {b}"),
    ],
)
def test_braces_in_a_template(template, filled):
    row = {"text": "{b}", "Q1: why?": "so"}
    assert Template(template, row).fill(row) == filled


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{text} {txet}", "no column 'txet'"),
        ("{text} {2nd size (mm)?}", "no column '2nd size"),
        ("{text:.2f}", "no column 'text:.2f'"),
        ("{{ text }}", "single braces"),
        ("prompt.txt", "--template-file"),
    ],
)
def test_a_templates_mistakes(template, cause):
    with pytest.raises(ValueError, match=cause):
        Template(template, ["text"])


def test_escapes_a_templates_file_empty_cells_and_roles(job, asked, tmp_path, caplog):
    rows = [["a", "b"], ["x\r\ny", r"\n"], ["", "z"]]
    job(rows, "--template", r"{a}\n\\n{b}", "--max-tokens=1")
    assert [request["prompt"] for request in asked] == ["x\ny\n\\n\\n", "\n\\nz"]
    assert "'a' is empty in 1 of the rows, first in row 2" in caplog.text
    (file := tmp_path / "t.txt").write_bytes(b"\xef\xbb\xbf\\nu\r\n{a}\r\n")
    both = "{{ messages[1].content }}. {{ messages[0].content }}"
    chat = "--system-prompt", "One, two, three,", "--chat-template", both
    found = records(job(rows, "--template-file", str(file), *chat, *COUNTING[2:], target="b.csv"))
    assert asked[2]["messages"] == [
        {"role": "system", "content": "One, two, three,"},
        {"role": "user", "content": "\\nu\nx\ny"},
    ]
    assert [(row["text"], row["error"]) for row in found] == [
        (" four", ""),
        ("", "The row has nothing in 'a'."),
    ]


def test_a_column_of_prompts_or_of_messages_needs_no_template(job):
    chat = "--chat-template", "One, two, {{ messages[0].content }},", *COUNTING[2:]
    turn = [{"role": "user", "content": "three"}]
    for number, (data, name, flags) in enumerate(
        [
            ([["prompt"], ["One, two, three,"]], "in.csv", []),
            ([["messages"], [repr(turn)]], "in.csv", []),
            (pa.table({"messages": [turn]}), "in.parquet", []),
            (text_of([{"prompt": "three"}]), "in.jsonl", ["--chat"]),
        ]
    ):
        [row] = records(job(data, *chat, *flags, source=name, target=f"{number}.csv"))
        assert row["text"] == " four"


def test_no_cell_of_a_csv_is_a_formula_and_other_kinds_keep_the_text(job):
    risky = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\tx", "\rx", " =1"]
    plain = ["-5", "+1.5e-3", "-1,5", "a=b"]
    lines = text_of(
        {"prompt": "a", "metadata": text, "structured_outputs": {"choice": [text]}}
        for text in risky + plain
    )
    for target, mark in ("o.csv", "'"), ("o.parquet", ""), ("o.jsonl", ""):
        found = records(job(lines, source="in.jsonl", target=target))
        for name in "text", "metadata":
            assert [row[name] for row in found] == [mark + text for text in risky] + plain
    assert cells(job([["text", "=A1"], ["a", "b"]], *COUNTING))[0][1] == "'=A1"


def test_a_schemas_fields_are_columns_and_none_displaces_the_users(job, tmp_path):
    values = {"price": 5, "error": True, "tags": ["a"], "stars": 1.5}
    properties = {name: {"const": value} for name, value in values.items()}
    schema = {"type": "object", "properties": properties, "required": list(values)}
    (path := tmp_path / "schema.json").write_text(json.dumps(schema))
    own = {"parsed.price": "a", "error": "b", "output_error": "c"}
    flags = "--template", "{error}", "--schema", str(path), "--max-tokens", "40"
    [row] = records(job([list(own), list(own.values())], *flags, target="out.parquet"))
    assert json.loads(row.pop("text")).items() >= values.items()
    del row["finish_reason"]
    row.pop("force_closed", None)
    assert row == own | {
        **{"output_parsed.price": 5, "parsed.error": True, "parsed.tags": ["a"]},
        **{"parsed.stars": 1.5, "output_output_error": None},
    }


def test_each_sample_gets_a_row(job):
    flags = *COUNTING[:2], "--n", "2", "--max-tokens", "4"
    lines = records(job(ROWS, *flags, target="out.jsonl"))
    found = records(job(ROWS, *flags, target="out.parquet"))
    assert [(row["id"], row["sample"], row["output_text"]) for row in found] == [
        (row[0], number, line["outputs"][number]["text"])
        for row, line in zip(ROWS[1:], lines, strict=True)
        for number in range(2)
    ]


def test_openais_lines_and_bad_lines_in_a_table(job):
    body = {"prompt": "One, two, three,", "max_tokens": 1, "temperature": 0}
    lines = [
        {"custom_id": 1, "url": "/v1/completions", "body": body},
        "{oops",
        {"custom_id": "b", "url": "/v1/embeddings", "body": {"input": "Hi"}},
    ]
    text, bad, vector = records(job(text_of(lines), source="in.jsonl", target="out.parquet"))
    assert (text["custom_id"], text["text"], json.loads(text["body"])) == ("1", " four", body)
    assert "not JSON" in bad["error"] and len(vector["embedding"]) == 768
    assert "not JSON" in records(job('{"oops', source="in.jsonl"))[0]["error"]


def test_a_table_resumes_and_runs_only_new_and_mended_rows(job, asked, monkeypatch, tmp_path):
    def interrupted(self, ready, append=results.Results.append):
        append(self, ready[:1])
        raise KeyboardInterrupt

    gap = [*ROWS[:2], [ROWS[2][0], "", *ROWS[2][2:]]]
    with monkeypatch.context() as patch:
        patch.setattr(results.Results, "append", interrupted)
        assert not job(gap, *COUNTING) and not (tmp_path / "out.csv").exists()
    asked.clear()
    assert [bool(row["error"]) for row in records(job(gap, *COUNTING))] == [False, True]
    assert cells(job(ROWS, *COUNTING, "--retry-failed")) == EXPECTED
    assert [r.get("prompt") for r in asked] == [None, *(f"One, two, {r[1]}," for r in ROWS[2:])]
    # Neither a deleted table nor an edit of another column runs anything again.
    (tmp_path / "out.csv").unlink()
    assert records(job(CLEAN.replace("NA", "new"), *COUNTING))[0]["note"] == "new"
    assert len(asked) == 3


def test_a_table_that_is_not_the_jobs_own_is_never_replaced(job, capsys, tmp_path):
    (target := tmp_path / "out.csv").write_text("mine")
    assert not job(ROWS, *COUNTING) and target.read_text() == "mine"
    target.unlink()
    assert job(ROWS, *COUNTING) and not job(ROWS, *COUNTING, "--template", "{note}")
    assert "was begun with --template 'One, two, {text},'" in capsys.readouterr().err
    (tmp_path / "out.csv.jsonl").unlink()  # As that message advises.
    assert job(ROWS, *COUNTING, "--template", "{note}")
    target.write_text(edited := target.read_text() + "checked")
    assert not job(ROWS, *COUNTING, "--template", "{note}") and target.read_text() == edited
    assert "not as a job left it" in capsys.readouterr().err


def test_rows_that_are_sorted_during_the_run_get_no_table(job, monkeypatch, tmp_path, capsys):
    def sorting(self, sync=results.Results.sync):
        (tmp_path / "in.csv").write_text(csv_of([ROWS[0], *ROWS[:0:-1]]))
        sync(self)

    monkeypatch.setattr(results.Results, "sync", sorting)
    assert not job(ROWS, *COUNTING) and not (tmp_path / "out.csv").exists()
    assert "changed while the job ran" in capsys.readouterr().err


def test_a_job_that_wrote_json_lines_under_a_tables_name_goes_on(job, tmp_path):
    whole = job(ROWS, *COUNTING, target="out.jsonl").read_text()
    (tmp_path / "out.csv").write_text(whole.splitlines(keepends=True)[0])
    (tmp_path / "out.jsonl.resume").rename(tmp_path / "out.csv.resume")
    assert job(ROWS, *COUNTING).read_text() == whole


@pytest.fixture(scope="module")
def label_probs():
    """Returns transformers' probabilities of some labels, given that one of them follows."""
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("torch")
    from tests.support import reference_logits

    model = transformers.AutoModelForCausalLM.from_pretrained(GPT2)
    encode = transformers.AutoTokenizer.from_pretrained(GPT2).encode

    def probs(prompt, labels):
        logits = reference_logits(model, encode(prompt))[-1]
        weights = np.exp([logits[token] - logits.max() for [token] in map(encode, labels)])
        return pytest.approx(weights / weights.sum(), abs=1e-3)

    return probs


def test_labels_for_all_rows_and_for_each(job, label_probs):
    flags = *COUNTING[:2], "--labels", *NEXT
    found = records(job(ROWS, *flags, target="out.parquet"))
    assert [row["label"] for row in found] == NEXT
    for row in found:
        expected = label_probs(f"One, two, {row['text']},", NEXT)
        assert [row[f"prob_{label}"] for label in NEXT] == expected
    rows = [["text", "own"], *(["three", own] for own in ("4 | ten", "[' 4', ' two']", "", "a"))]
    first, second, usual, bad = records(job(rows, *flags, "--labels-column", "own"))
    for row, labels in (first, ["4", "ten"]), (second, [" 4", " two"]), (usual, NEXT):
        found = [float(row[f"prob_{label}"]) for label in labels]
        assert found == label_probs("One, two, three,", labels)
    assert first["prob_ two"] == "" and "two labels or more" in bad["error"]


def test_labels_in_json_lines(batch, label_probs):
    turn = [{"role": "user", "content": "three"}]
    lines = [{"messages": turn}, {"prompt": "a,", "labels": [" b", " c"]}]
    chat = "--chat-template", "One, two, {{ messages[0].content }},"
    _, (usual, own, bad) = batch([*lines, {"prompt": "a", "labels": 5}], "--labels", *NEXT, *chat)
    assert (usual["label"], usual["labels"]) == (" four", NEXT)
    assert usual["probs"] == label_probs("One, two, three,", NEXT)
    assert own["probs"] == label_probs("a,", [" b", " c"]) and "labels" in bad["error"]["message"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--labels", "yes,no"], "two or more"),
        (["--labels", "a", "b", "--n", "2"], "leave out"),
        (["--labels-column", "options"], "no column 'options'"),
        (["--encoding", "ansi!"], "--encoding must"),
        (["--delimiter", "tab"], "--delimiter must"),
    ],
)
def test_a_mistaken_flag_is_refused_before_the_model_loads(job, batch, capsys, flags, cause):
    assert not job(ROWS, *COUNTING, *flags)
    assert cause in capsys.readouterr().err and not hasattr(batch, "args")


@pytest.mark.slow
def test_after_a_kill_the_table_is_that_of_a_whole_run(tmp_path):
    rows = [["id", "text"], *([f"{n:05}", "abcdefgh"[n % 8]] for n in range(3000))]
    (source := tmp_path / "in.csv").write_text(csv_of(rows), "utf-16")
    model = Path(__file__).parents[1] / "formats/checkpoint-1"
    flags = "--template={text} b", "--encoding=utf-16", "--max-num-seqs=8", "--batch-invariant"

    def start(name):
        command = [sys.executable, "-m", "jaxllm", "batch", model, source, tmp_path / name]
        return subprocess.Popen([*command, *flags, "--max-model-len=16", "--quiet"])

    assert start("whole.csv").wait() == 0
    journal, size = tmp_path / "killed.csv.jsonl", (tmp_path / "whole.csv.jsonl").stat().st_size
    for share, kind, status in (0.1, signal.SIGINT, 130), (0.4, signal.SIGKILL, -9):
        process = start("killed.csv")
        while process.poll() is None and not (
            journal.exists() and journal.stat().st_size > share * size
        ):
            time.sleep(0.01)
        process.send_signal(kind)
        assert process.wait() == status
    assert start("killed.csv").wait() == 0
    found = cells(tmp_path / "killed.csv")
    assert found == cells(tmp_path / "whole.csv") and [row[:2] for row in found] == rows


@pytest.mark.slow
def test_without_pyarrow_the_error_names_the_extra(tmp_path):
    code = "import sys; sys.modules['pyarrow'] = None; from jaxllm.cli import main; main()"
    command = [sys.executable, "-c", code, "batch", GPT2, "in.jsonl", str(tmp_path / "out.csv")]
    assert "jaxllm[tables]" in subprocess.run(command, capture_output=True, text=True).stderr
