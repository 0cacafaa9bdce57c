"""lm-eval, Outlines and LangChain, unmodified. `make test-clients` runs this file."""

import json
import subprocess
import sys

import pydantic
import pytest

import jaxllm.compat
from jaxllm import LLM
from jaxllm.server import serve
from tests.support import COUNT, GPT2, SMOL

CAPITALS = {
    "France": "Paris", "Japan": "Tokyo", "Egypt": "Cairo", "Peru": "Lima", "Kenya": "Nairobi",
    "Norway": "Oslo", "Chile": "Santiago", "Nepal": "Kathmandu", "Ghana": "Accra", "Italy": "Rome",
}  # fmt: skip
SHOTS = (
    "The capital of Spain is Madrid.\nThe capital of Cuba is Havana.\nThe capital of {{land}} is"
)
TASKS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_text": "{{land}} is governed from",
        "doc_to_choice": [*CAPITALS.values()],
        "doc_to_target": "number",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "perplexity": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "essay",
        "metric_list": [{"metric": "word_perplexity"}, {"metric": "bits_per_byte"}],
    },
    "generation": {
        "output_type": "generate_until",
        "doc_to_text": SHOTS,
        "doc_to_target": " {{city}}",
        "generation_kwargs": {
            "until": [".", "\n", ",", "?", "!"],
            "max_gen_toks": 12,
            "do_sample": False,
        },
        "metric_list": [{"metric": "exact_match"}],
    },
}


def evaluated(folder, backend, model_args, loads=True):
    launcher = ["jaxllm.compat"] if backend == "vllm" else []
    command = [sys.executable, "-m", *launcher, "lm_eval", "--model", backend, "--device", "cpu"]
    model = f"pretrained={GPT2},dtype=float32" if loads else f"model={GPT2}"
    command += ["--model_args", f"{model},{model_args}", "--log_samples"]
    command += ["--include_path", folder, "--tasks", ",".join(TASKS), "--batch_size", "16"]
    subprocess.run([*command, "--output_path", folder / backend], check=True)
    [results] = (folder / backend).rglob("results_*.json")
    responses = {}
    for task in TASKS:
        [samples] = (folder / backend).rglob(f"samples_{task}_*.jsonl")
        responses[task] = [json.loads(line)["filtered_resps"] for line in samples.open()]
    return json.loads(results.read_text())["results"], responses


def test_lm_eval_gives_the_scores_of_its_hf_backend(tmp_path, monkeypatch):
    rows = [
        {
            "land": land,
            "city": city,
            "number": n,
            "essay": f"Few in {land} have seen {city}. " * (n + 1),
        }
        for n, (land, city) in enumerate(CAPITALS.items())
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    files = {"data_files": {"test": str(tmp_path / "rows.jsonl")}, "cache_dir": str(tmp_path)}
    for name, task in TASKS.items():
        data = {"task": name, "dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
        (tmp_path / f"{name}.yaml").write_text(json.dumps(task | data))
    reference = evaluated(tmp_path, "hf", "max_length=1024")
    assert_same_scores(*evaluated(tmp_path, "vllm", "max_model_len=1024"), *reference)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with LLM(GPT2, dtype="float32") as llm, serve(llm, port=0) as server:
        options = f"base_url={server.url}/v1/completions,max_length=1024,num_concurrent=4"
        assert_same_scores(*evaluated(tmp_path, "local-completions", options, False), *reference)


def assert_same_scores(found, our_responses, expected, their_responses):
    for name, task in TASKS.items():
        for metric in (f"{entry['metric']},none" for entry in task["metric_list"]):
            assert found[name][metric] == pytest.approx(expected[name][metric], rel=1e-4)
            assert expected[name][metric] > 0
    assert our_responses["generation"] == their_responses["generation"]
    for ours, theirs in zip(our_responses["choice"], their_responses["choice"], strict=True):
        assert [float(x) for x, _ in ours] == pytest.approx([float(x) for x, _ in theirs], abs=1e-3)
        assert [greedy for _, greedy in ours] == [greedy for _, greedy in theirs]


def test_outlines_round_trips_a_pydantic_model():
    jaxllm.compat.install()
    import outlines
    import vllm

    class City(pydantic.BaseModel):
        name: str = pydantic.Field(max_length=20)
        is_capital: bool

    model = outlines.from_vllm_offline(vllm.LLM(SMOL, dtype="float32", max_model_len=256))
    params = vllm.SamplingParams(max_tokens=60, n=2, seed=0)
    texts = model("Describe Paris in JSON.", City, sampling_params=params)
    assert len([City.model_validate_json(text) for text in texts]) == 2
    texts = model.batch(["Pick a number.", "And another."], outlines.types.Regex("[0-9]{2}"))
    assert [len(text) for [text] in texts if text.isdigit()] == [2, 2]


def test_langchain_gets_five_tokens():
    jaxllm.compat.install()
    from langchain_community.llms import VLLM

    llm = VLLM(model=GPT2, dtype="float32", max_new_tokens=5, temperature=0)
    assert llm.invoke(COUNT) == " four, five, six"
