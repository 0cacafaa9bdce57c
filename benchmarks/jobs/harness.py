"""Runs a few-shot multiple-choice task through lm-eval's vLLM backend, and prints time and scores.

    python -m jaxllm.compat benchmarks.jobs.harness
    peer-env/bin/python -m benchmarks.jobs.harness

The task is to pick the words with which a sentence goes on. The time leaves out loading the model
and a first small pass.
"""

import argparse
import importlib
import json
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.jobs.texts import Texts
from benchmarks.race import DTYPE, MAX_LEN, MODEL


def task(folder: Path, questions: int, seed: int, sampler: str) -> dict[str, Any]:
    """Writes the questions and the shots to a folder, and returns lm-eval's description of them."""
    texts, files = Texts("reference", seed), {}
    for split, count in ("train", 50), ("test", questions):
        rows = []
        for _ in range(count):
            words = texts.passage(40).split()
            options = [texts.passage(texts.randint(6, 9)).split(" ", 5)[5] for _ in range(3)]
            options.insert(answer := texts.randrange(4), " ".join(words[-3:]))
            rows.append({"question": " ".join(words[:-3]), "options": options, "answer": answer})
        files[split] = str(path := folder / f"{split}-{seed}.jsonl")
        path.write_text("\n".join(map(json.dumps, rows)))
    return {
        "task": "endings",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": files},
        "output_type": "multiple_choice",
        "test_split": "test",
        "fewshot_split": "train",
        "fewshot_config": {"sampler": sampler},
        "num_fewshot": 5,
        "doc_to_text": "question",
        "doc_to_choice": "options",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default=DTYPE)
    parser.add_argument("--questions", type=int, default=32)
    args = parser.parse_args()
    lm_eval = importlib.import_module("lm_eval")
    backend = importlib.import_module("lm_eval.models.vllm_causallms").VLLM
    model = backend(MODEL, dtype=args.dtype, max_model_len=MAX_LEN, batch_size="auto")
    tasks = importlib.import_module("lm_eval.tasks").TaskManager(include_defaults=False)
    with tempfile.TemporaryDirectory() as folder:
        # MMLU gives every question the same shots, and lm-eval's default draws others for each.
        for seed, sampler in enumerate(["first_n", "first_n", "default"]):
            its = task(Path(folder), args.questions if seed else 4, seed, sampler)
            begun = time.perf_counter()
            found = lm_eval.simple_evaluate(model, tasks=[its], task_manager=tasks)
            seconds, scores = time.perf_counter() - begun, found["results"]["endings"]
            total = sum(r[0] for s in found["samples"]["endings"] for r in s["filtered_resps"])
            if seed:
                print(
                    f"shots {sampler}: {seconds:.2f} s, acc {scores['acc,none']:.4f}, acc_norm "
                    f"{scores['acc_norm,none']:.4f}, sum of log-likelihoods {total:.3f}"
                )


if __name__ == "__main__":
    main()
