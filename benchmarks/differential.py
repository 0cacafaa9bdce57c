"""Sends the same seeded greedy requests, with random options, to jaxllm and to vLLM.

    python benchmarks/differential.py record jaxllm ours.json
    python benchmarks/differential.py record vllm theirs.json     # in vLLM's environment
    python benchmarks/differential.py compare ours.json theirs.json

It compares every field of every output, and counts the differences by field.
"""

import argparse
import collections
import importlib
import json
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOLERANCE = 2e-3  # How far two logprobs may differ, in float32.

_OPENINGS = (
    "", "Answer briefly. ", "The following notes were written in the spring of 1851, aboard a "
    "small ship bound for Lisbon, by a clerk who had never been to sea before. ",
)  # fmt: skip
_PROMPTS = (
    "The capital of France is", "1, 2, 3, 4,", "def add(a, b):", "日本の首都は", "🙂🙂🙂🙂",
    "Once upon a time", "ha ha ha ha ha", "A", "Übersetze: Guten Morgen, schöne",
    "<|im_start|>user\nSay hi.<|im_end|>\n<|im_start|>assistant\n",
    "<|im_start|>user\nWhat is 2+2?<|im_end|>\n<|im_start|>assistant\n",
)  # fmt: skip
_OPTIONS: Mapping[str, Sequence[Any]] = {
    "min_tokens": (1, 4),
    "stop": ([","], [" the", "\n"], ["is", "."], ["a b", "e"]),
    "stop_token_ids": ([28], [30, 198]),
    "ignore_eos": (True,),
    "include_stop_str_in_output": (True,),
    "skip_special_tokens": (False,),
    "spaces_between_special_tokens": (False,),
    "detokenize": (False,),
    "presence_penalty": (-1.0, 1.5),
    "frequency_penalty": (-0.5, 0.8),
    "repetition_penalty": (0.8, 1.4),
    "logit_bias": ({2: 9.0}, {260: 4.0, 28: -5.0}, {1: 12.0}),
    "allowed_token_ids": (list(range(1000)), [2, 28, 260, 314]),
    "bad_words": (["the"], ["a", "of the"], ["is", "and"]),
    "logprobs": (0, 1, 5),
    "prompt_logprobs": (0, 2),
    "logprob_token_ids": ([260, 28, 2],),
    "flat_logprobs": (True,),
    "repetition_detection": ((2, 1, 3), (4, 0, 2)),
}


def requests(count: int, seed: int) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Yields the prompt, the output kind and the sampling options of each random request."""
    rng = random.Random(seed)
    for _ in range(count):
        options = {
            name: rng.choice(values) for name, values in _OPTIONS.items() if rng.random() < 0.25
        }
        if "logprobs" in options:
            options.pop("logprob_token_ids", None)
        if "stop" in options:
            options.pop("detokenize", None)
        options |= {"temperature": 0, "max_tokens": rng.randint(4, 24)}
        kind = rng.choice(("FINAL_ONLY", "FINAL_ONLY", "CUMULATIVE", "DELTA"))
        yield rng.choice(_OPENINGS) + rng.choice(_PROMPTS), kind, options


def _positions(scores: Any) -> Any:
    if scores is None:
        return None
    return [p and {"ids": list(p), "scores": [vars(s).copy() for s in p.values()]} for p in scores]


def _plain(output: Any) -> dict[str, Any]:
    def fields(owner: Any, names: str) -> Any:
        return json.loads(json.dumps({name: getattr(owner, name) for name in names.split()}))

    [sample] = output.outputs
    return {
        **fields(sample, "index token_ids text cumulative_logprob finish_reason stop_reason"),
        **fields(output, "request_id prompt prompt_token_ids finished num_cached_tokens"),
        **fields(output, "lora_request metrics encoder_prompt encoder_prompt_token_ids"),
        "logprobs": _positions(sample.logprobs),
        "prompt_logprobs": _positions(output.prompt_logprobs),
    }


def record(name: str, count: int, seed: int, logprobs_mode: str) -> list[dict[str, Any]]:
    """Runs the requests on the engine `name`, and returns all their outputs.

    Each request runs alone, so that its prefix cache hits do not depend on timing.
    """
    api, module = importlib.import_module(name), importlib.import_module(f"{name}.sampling_params")
    engine = api.LLM(
        MODEL,
        dtype="float32",
        max_model_len=256,
        block_size=32,
        enforce_eager=True,
        logprobs_mode=logprobs_mode,
    ).llm_engine
    results = []
    for number, (prompt, kind, options) in enumerate(requests(count, seed)):
        built = {**options, "output_kind": module.RequestOutputKind[kind]}
        if sizes := options.get("repetition_detection"):
            built["repetition_detection"] = module.RepetitionDetectionParams(*sizes)
        engine.add_request(str(number), prompt, api.SamplingParams(**built))
        outputs: list[Any] = []
        while engine.has_unfinished_requests():
            outputs += map(_plain, engine.step())
        results.append({"request": repr((prompt, kind, options))[:400], "outputs": outputs})
    return results


def differences(ours: Any, theirs: Any, path: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Yields the path and both values of each field in which two records differ."""
    if isinstance(ours, dict) and isinstance(theirs, dict) and ours.keys() == theirs.keys():
        for key in ours:
            yield from differences(ours[key], theirs[key], f"{path}.{key}")
    elif isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        for pair in zip(ours, theirs, strict=True):
            yield from differences(*pair, path)  # type: ignore[call-arg]
    elif isinstance(ours, float) and isinstance(theirs, float):
        if not math.isclose(ours, theirs, abs_tol=TOLERANCE):
            yield path, ours, theirs
    elif ours != theirs:
        yield path, ours, theirs


def compare(ours: list[dict[str, Any]], theirs: list[dict[str, Any]], examples: int) -> None:
    by_field: dict[str, dict[int, str]] = collections.defaultdict(dict)
    for number, (mine, other) in enumerate(zip(ours, theirs, strict=True)):
        for path, left, right in differences(mine, other):
            example = f"{mine['request']}\n      jaxllm {left!r:.200}\n      vLLM   {right!r:.200}"
            by_field[path].setdefault(number, example)
    differing = {number for cases in by_field.values() for number in cases}
    print(f"{len(ours) - len(differing)} of {len(ours)} requests agree in every field.")
    for path, cases in sorted(by_field.items()):
        print(f"{path}: {len(cases)}")
        for number, example in list(cases.items())[:examples]:
            print(f"  {number:3} {example}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    recording = commands.add_parser("record")
    recording.add_argument("engine", choices=["jaxllm", "vllm"])
    recording.add_argument("file", type=Path)
    recording.add_argument("--requests", type=int, default=300)
    recording.add_argument("--seed", type=int, default=0)
    recording.add_argument("--logprobs-mode", default="raw_logprobs")
    comparing = commands.add_parser("compare")
    comparing.add_argument("files", type=Path, nargs=2)
    comparing.add_argument("--examples", type=int, default=3)
    args = parser.parse_args()
    if args.command == "record":
        results = record(args.engine, args.requests, args.seed, args.logprobs_mode)
        args.file.write_text(json.dumps(results))
    else:
        ours, theirs = (json.loads(path.read_text()) for path in args.files)
        compare(ours, theirs, args.examples)


if __name__ == "__main__":
    main()
