"""Runs a file of JSON schemas: how many are accepted, whether outputs validate, and at what cost.

    python -m benchmarks.structured schemas.jsonl

Each line is {"source": name, "schema": schema}. A constrained pass, with the time to compile its
schemas, is set against a free pass that has the same prompts and makes as many tokens for each.
"""

import argparse
import collections
import json
import statistics
import time
from pathlib import Path
from typing import Any

import jsonschema

from benchmarks.race import MODEL, stolen_seconds
from jaxllm import LLM, CompletionOutput, SamplingParams
from jaxllm.exceptions import VLLMValidationError
from jaxllm.sampling_params import StructuredOutputsParams


def constrained(schema: Any, seed: int, max_tokens: int) -> SamplingParams:
    constraint = StructuredOutputsParams(json=schema)
    return SamplingParams(structured_outputs=constraint, max_tokens=max_tokens, seed=seed)


def accepted(llm: LLM, cases: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns the cases whose schemas the engine accepts, and prints why it refuses the others."""
    kept = []
    for case in cases:
        try:
            llm.llm_engine.add_request("trial", [0], constrained(case["schema"], 0, 1))
        except VLLMValidationError as error:
            print(f"refused {case['source']}: {error}")
        else:
            llm.llm_engine.abort_request("trial")
            kept.append(case)
    return kept


def validates(case: dict[str, Any], output: CompletionOutput) -> bool:
    try:
        jsonschema.validate(json.loads(output.text), case["schema"])
    except (ValueError, jsonschema.ValidationError) as error:
        print(f"invalid {case['source']}: {error!s:.200}\n  {output.text!r}")
        return False
    return True


def timed(
    llm: LLM, prompts: list[str], params: list[SamplingParams]
) -> tuple[float, list[CompletionOutput]]:
    llm.reset_prefix_cache()
    begun = time.perf_counter()
    outputs = llm.generate(prompts, params, use_tqdm=False)
    return time.perf_counter() - begun, [output.outputs[0] for output in outputs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("schemas", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3, help="each has other seeds")
    parser.add_argument("--options", default="{}", help="more LLM() keywords, as JSON")
    args = parser.parse_args()
    options = {"max_model_len": 2048, **json.loads(args.options)}
    llm = LLM(args.model, structured_outputs_config={"backend": args.backend}, **options)
    llm.warmup(use_tqdm=False)

    listed = [json.loads(line) for line in args.schemas.read_text().splitlines() if line.strip()]
    cases = accepted(llm, listed)
    print(f"{len(cases)} of {len(listed)} schemas are accepted", flush=True)
    prompts = [f"An example of {case['source']}, as JSON:\n" for case in cases]
    ratios, invalid = [], 0
    for seed in range(args.rounds):
        stolen = stolen_seconds()
        # A note that differs in each round keeps it from reusing what an earlier one compiled.
        noted = [{**case["schema"], "$comment": str(seed)} for case in cases]
        params = [
            constrained(s, seed * len(cases) + n, args.max_tokens) for n, s in enumerate(noted)
        ]
        seconds, outputs = timed(llm, prompts, params)
        counts = [max(len(output.token_ids), 1) for output in outputs]
        free, _ = timed(
            llm, prompts, [SamplingParams(max_tokens=n, ignore_eos=True) for n in counts]
        )
        valid = sum(map(validates, cases, outputs))
        invalid, endings = (
            invalid + len(cases) - valid,
            collections.Counter(o.finish_reason for o in outputs),
        )
        ratios.append(free / seconds)
        print(
            f"round {seed}: {valid} of {len(cases)} validate, {dict(endings)}; "
            f"{sum(counts) / seconds:.0f} tokens/s, {ratios[-1]:.2f} x free "
            f"(stolen {(stolen_seconds() - stolen) / (seconds + free):.2f})",
            flush=True,
        )
    print(
        f"constrained / free throughput: {statistics.median(ratios):.2f} "
        f"({min(ratios):.2f}-{max(ratios):.2f})"
    )
    if invalid:
        raise SystemExit(f"{invalid} outputs do not validate")


if __name__ == "__main__":
    main()
