"""What users stored with any release still opens. There is one fixture for each older format.

Commit b6627ec wrote those in format 1, commit 42d6b8e reads and writes those in format 2, and
commit fac132d wrote the job in format 3. The files stand for what users already have, so never
edit them to make a test pass.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from jaxllm import LLM
from jaxllm.cli import main
from tests.batch.support import read
from tests.quantisation.support import scores
from tests.support import tiny_llm

HERE = Path(__file__).parent


def test_a_checkpoint_in_format_1_gives_transformers_logits():
    expected = json.loads((HERE / "checkpoint-1-logits.json").read_text())
    with LLM(HERE / "checkpoint-1", dtype="float32", max_model_len=32) as llm:
        logits = llm.model(np.array(llm.get_tokenizer().encode(expected["prompt"])))
    np.testing.assert_allclose(logits[-1], expected["last_logits"], atol=1e-4)


def test_a_checkpoint_in_format_2_gives_transformers_logprobs():
    expected = json.loads((HERE / "checkpoint-2/expected.json").read_text())
    found = scores(tiny_llm(HERE / "checkpoint-2"), expected["prompt"])
    np.testing.assert_allclose(found, expected["logprobs"], atol=3e-4)


@pytest.mark.parametrize("job", ["job-1", "job-2", "job-3"])
def test_a_half_finished_job_ends_as_it_would_have(tmp_path, monkeypatch, caplog, job):
    """Each was cut within its fourth line, as by a kill. Format 2's lines name another model."""
    shutil.copytree(HERE / "checkpoint-1", tmp_path / "checkpoint")
    shutil.copytree(HERE / job, tmp_path / "job")
    monkeypatch.chdir(tmp_path)
    output = Path("job/out.jsonl")
    # A line that ran again would lose this mark.
    marked = output.read_text().replace('"error": ', '"kept": true, "error": ')
    output.write_text(marked)
    assert main(Path("job/command.txt").read_text().split()[1:]) == 0
    results, expected = read(output)[3:], read(Path("job/finished.jsonl"))[3:]
    assert f"has 3 of {3 + len(expected)} results already" in caplog.text
    assert output.read_text().splitlines()[:3] == marked.splitlines()[:3]
    for each in results, expected:
        del each[-1]["response"]["body"]["created"]
    assert [fields_as_in(old, new) for old, new in zip(expected, results, strict=True)] == expected


def fields_as_in(old, new):
    """Returns `new` without the fields that later releases have added."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: fields_as_in(old[key], new[key]) for key in old if key in new}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [fields_as_in(*pair) for pair in zip(old, new, strict=True)]
    return new
