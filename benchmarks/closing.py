"""Measures whether closing JSON at the token limit skews the fields that follow free text.

    python -m benchmarks.closing

The model answers as {"reasoning": ..., "answer": ...}, greedily. Each task runs with room to spare,
then under a tight limit, then under that limit with only a shortest ending kept back. An answer is
the model's own if it writes the same after the same reasoning when it has room.
"""

import argparse
import contextlib
import json
import operator
import random
from typing import Any, NamedTuple
from unittest import mock

from benchmarks.race import MODEL
from jaxllm import LLM, RequestOutput, SamplingParams
from jaxllm.sampling_params import StructuredOutputsParams
from jaxllm.structured.guide import Guide

_ROOMY = 200
_LABELS = "entailment", "neutral", "contradiction"
_PEOPLE = "man woman boy girl doctor teacher farmer child student dancer"
# What a person does in a premise, and then in a hypothesis of each label.
_ACTIONS = "is running in a park", ("is outdoors", "is training for a race", "is asleep in bed")


class Task(NamedTuple):
    """Holds a set of questions, and the schema of their answers."""

    answer_schema: dict[str, Any]
    cases: list[tuple[str, Any]]  # Each question with its right answer.
    shortest: Any  # A function that says whether a shortest ending would give this answer.


def tasks() -> dict[str, Task]:
    rng = random.Random(0)
    sums = [(10 * rng.randint(1, 9), rng.randint(1, 9)) for _ in range(30)]
    pairs = [
        (
            f"Premise: A {who} {_ACTIONS[0]}. Hypothesis: A {who} {action}. Is that entailment, "
            "neutral or contradiction?",
            label,
        )
        for who in _PEOPLE.split()
        for action, label in zip(_ACTIONS[1], _LABELS, strict=True)
    ]
    return {
        "sums": Task(
            {"type": "integer"},
            [(f"What is {a} + {b}?", a + b) for a, b in sums],
            lambda answer: 0 <= answer < 10,
        ),
        "labels": Task({"enum": list(_LABELS)}, pairs, lambda answer: answer == "neutral"),
    }


def measure(llm: LLM, task: Task, max_tokens: int) -> str:
    """Runs a task, and counts the answers that are force-closed, shortest, own and right."""
    fields = {"reasoning": {"type": "string"}, "answer": task.answer_schema}
    schema = {"properties": fields, "required": list(fields), "additionalProperties": False}
    constraint = StructuredOutputsParams(json={"type": "object", **schema})
    params = SamplingParams(temperature=0, max_tokens=max_tokens, structured_outputs=constraint)
    ask = " Reply as JSON, with your reasoning and then the answer."
    turns = [[{"role": "user", "content": question + ask}] for question, _ in task.cases]
    requests = llm.chat(turns, params, use_tqdm=False)
    outputs = [request.outputs[0] for request in requests]
    answers = [json.loads(output.text)["answer"] for output in outputs]
    right = sum(answer == case[1] for answer, case in zip(answers, task.cases, strict=True))
    forced, short = sum(output.force_closed for output in outputs), sum(map(task.shortest, answers))
    own = sum(map(operator.eq, answers, own_answers(llm, requests)))
    return f"of {len(answers)}, {forced} force_closed, {short} shortest, {own} own, {right} right"


def own_answers(llm: LLM, requests: list[RequestOutput]) -> list[Any]:
    """Returns the answers that the model gives after the same reasoning, with room to spare."""
    key, prompts = '"answer', []
    for request in requests:
        ids = list(request.outputs[0].token_ids)
        while not llm.get_tokenizer().decode(ids).endswith(key):
            ids.pop()
        prompts.append(request.prompt_token_ids + ids)
    is_number = isinstance(json.loads(requests[0].outputs[0].text)["answer"], int)
    value = "-?(0|[1-9][0-9]{0,19})" if is_number else f'"({"|".join(_LABELS)})"'
    constraint = StructuredOutputsParams(regex=rf'": ?{value}[ \n]*\}}')
    params = SamplingParams(temperature=0, max_tokens=_ROOMY, structured_outputs=constraint)
    outputs = llm.generate(prompts, params, use_tqdm=False)
    return [json.loads("{" + key + output.outputs[0].text)["answer"] for output in outputs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--max-tokens", type=int, nargs="+", default=[24])
    args = parser.parse_args()
    llm = LLM(args.model, dtype="float32", max_model_len=512, log_level="WARNING")
    for name, task in tasks().items():
        print(f"{name}, {_ROOMY} tokens: {measure(llm, task, _ROOMY)}")
        for limit in args.max_tokens:
            for reserves in True, False:
                off = mock.patch.object(Guide, "_shares_for", return_value=None)
                with contextlib.nullcontext() if reserves else off:
                    how = "with the reserve" if reserves else "without"
                    print(f"{name}, {limit} tokens, {how}: {measure(llm, task, limit)}")


if __name__ == "__main__":
    main()
