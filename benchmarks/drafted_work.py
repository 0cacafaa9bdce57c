"""Runs the work of `benchmarks.speculation` on one engine: a pass for each line "WORK SEED"."""

import argparse
import contextlib
import functools
import importlib
import inspect
import json
import random
import sys
import time
import zlib
from collections.abc import Callable
from typing import Any
from unittest import mock

from benchmarks import race

_FUNCTIONS = (  # Each with a name in it to change.
    ("colorsys", "rgb_to_hsv", "maxc"),
    ("colorsys", "rgb_to_hls", "minc"),
    ("heapq", "_siftdown", "parent"),
    ("colorsys", "hsv_to_rgb", "p"),
    ("statistics", "median", "data"),
    ("heapq", "_siftup", "childpos"),
)
_FIELDS = {
    **dict.fromkeys(("first_name", "family_name", "city_of_birth", "current_employer"), "string"),
    **dict.fromkeys(("year_of_birth", "number_of_children", "years_of_experience"), "integer"),
    **dict.fromkeys(("job_title", "native_language"), "string"),
    **dict.fromkeys(("is_married", "has_driving_licence", "works_from_home"), "boolean"),
}
_SCHEMA = {
    "type": "object",
    "properties": {name: {"type": kind} for name, kind in _FIELDS.items()},
    "required": list(_FIELDS),
    "additionalProperties": False,
}
_FACTS = (
    "Anna Omar Mei Lucas Priya Tom",
    "Berg Haddad Chen Silva Rao Walker",
    "Oslo Cairo Lyon Porto Delhi Leeds",
    "1961 1974 1980 1988 1993 1999",
    "nurse teacher chemist baker pilot lawyer",
    "Northwind Contoso Initech Globex",
    "3 8 12 20",
    "French Arabic Hindi English",
    "2 3 4",
)
_PERSON = (
    "{} {} was born in {} in {}, and has been a {} at {} for {} years. Their native language is "
    "{}. They are married with {} children, can drive, and never work from home."
)
_TOPICS = "a lighthouse", "why leaves change colour", "a long train ride", "bread", "the moon"


class Work:
    """Each public method runs one seed's requests, and returns their outputs."""

    def __init__(self, api: Any, llm: Any) -> None:
        self._api, self._llm = api, llm
        self.decode_start: float | None = None  # Set by work that times its decode phase too.

    def _chat(self, texts: list[str], **params: Any) -> Any:
        messages = [[{"role": "user", "content": text}] for text in texts]
        return self._llm.chat(messages, self._api.SamplingParams(**params), use_tqdm=False)

    def edit(self, seed: int) -> Any:
        module, function, name = _FUNCTIONS[seed % len(_FUNCTIONS)]
        code = inspect.getsource(getattr(importlib.import_module(module), function))
        ask = f"Rewrite this function with the variable `{name}` renamed to `value`."
        return self._chat([f"{ask}\n\n```python\n{code}```"], temperature=0, max_tokens=256)

    def extract(self, seed: int, count: int) -> Any:
        rng = random.Random(seed)
        people = (_PERSON.format(*(rng.choice(f.split()) for f in _FACTS)) for _ in range(count))
        params = importlib.import_module(f"{self._api.__name__}.sampling_params")
        return self._chat(
            [f"Give the facts about this person as JSON.\n\n{person}" for person in people],
            temperature=0,
            max_tokens=256,
            structured_outputs=params.StructuredOutputsParams(json=_SCHEMA),
        )

    def prose(self, seed: int) -> Any:
        ask = f"Write a few paragraphs about {_TOPICS[seed % len(_TOPICS)]}."
        return self._chat([ask], temperature=race.TEMPERATURE, seed=seed, max_tokens=256)

    def batch(self, seed: int) -> Any:
        job = race.WORKLOADS["batch"].job(seed)
        return self._generate([ids for ids, _ in job], [{"max_tokens": n} for _, n in job], seed)

    def shared(self, seed: int) -> Any:
        """Computes the prompt first, so that the decode phase can be timed by itself."""
        prompt = random.Random(seed).choices(range(20, 500), k=4000 if seed else 400)
        self._generate([prompt], [{"max_tokens": 1}], seed)
        self.decode_start = time.perf_counter()
        return self._generate([prompt], [{"max_tokens": 128 if seed else 8, "n": 64}], seed)

    def _generate(self, prompts: list[list[int]], options: list[dict[str, int]], seed: int) -> Any:
        common = {"temperature": race.TEMPERATURE, "ignore_eos": True, "seed": seed}
        params = [self._api.SamplingParams(**common, **each) for each in options]
        ids = [{"prompt_token_ids": each} for each in prompts]
        return self._llm.generate(ids, params, use_tqdm=False)


def timed(api: Any, llm: Any, name: str, seed: int) -> dict[str, float]:
    """Runs one pass, and returns its figures."""
    work, (kind, _, count) = Work(api, llm), name.partition("-")
    run: Callable[..., Any] = getattr(work, kind)
    llm.reset_prefix_cache()
    before, stolen, begun = _counters(llm), race.stolen_seconds(), time.perf_counter()
    outputs = run(seed, int(count)) if count else run(seed)
    ended = time.perf_counter()
    tokens = [token for each in outputs for sample in each.outputs for token in sample.token_ids]
    decoding = work.decode_start and {"decoded_per_s": len(tokens) / (ended - work.decode_start)}
    return {
        "output_tokens_per_s": len(tokens) / (ended - begun),
        **(decoding or {}),
        "tokens": len(tokens),
        "digest": zlib.crc32(str(tokens).encode()),
        "stolen": (race.stolen_seconds() - stolen) / (ended - begun),
        **{key: value - before[key] for key, value in _counters(llm).items()},
    }


def _counters(llm: Any) -> dict[str, int]:
    metrics = llm.get_metrics() if type(llm).__module__.startswith("jaxllm") else ()
    found = {each.name: getattr(each, "value", 0) for each in metrics}
    return {
        n: found.get(f"vllm:spec_decode_num_{n}", 0) for n in ("draft_tokens", "accepted_tokens")
    }


def _reading_apart() -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which an engine gets attention that never reads pages together."""
    from jaxllm.runner.kernels import backends

    apart = functools.partial(backends.NativeAttention, apart=True)  # type: ignore[attr-defined]
    return mock.patch.object(backends, "NativeAttention", apart)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=["jaxllm", "vllm"])
    parser.add_argument("options", type=json.loads, help="LLM() keywords")
    args, _ = parser.parse_known_args()
    api = importlib.import_module(args.engine)
    options = {"model": race.MODEL, "dtype": race.DTYPE, "max_model_len": 4608} | args.options
    options["disable_log_stats"] = args.engine == "vllm"
    with _reading_apart() if options.pop("apart", False) else contextlib.nullcontext():
        llm = api.LLM(**options)
    if args.engine == "jaxllm":
        llm.warmup(use_tqdm=False)
    print(json.dumps({"engine": args.engine}), flush=True)
    for name, seed in map(str.split, sys.stdin):
        print(json.dumps({"engine": args.engine, **timed(api, llm, name, int(seed))}), flush=True)


if __name__ == "__main__":
    main()
