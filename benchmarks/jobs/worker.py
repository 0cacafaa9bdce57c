"""Runs jobs on one engine, in that engine's own environment.

It reads a line of JSON for each pass, [job, corpus, seed, scale], and prints a line of figures.
"""

import argparse
import functools
import importlib
import json
import math
import sys
import tempfile
import time
from typing import Any

from benchmarks.jobs import pictures
from benchmarks.jobs.texts import Texts
from benchmarks.jobs.workloads import JOBS
from benchmarks.race import MAX_LEN, stolen_seconds
from benchmarks.shapes import SHAPES, write_config


def start(api: Any, model: str, dtype: str, options: dict[str, Any], folder: str) -> Any:
    if api.__name__ == "sentence_transformers":
        kind = api.CrossEncoder if "cross-encoder" in model else api.SentenceTransformer
        return kind(model, device="cpu", model_kwargs={"dtype": dtype})
    if api.__name__ == "transformers":
        return pictures.Transformers(model, dtype)
    if model in SHAPES:
        options |= {"load_format": "dummy", "skip_tokenizer_init": True}
        write_config(model, model := folder)
    pools = any(name in model for name in ("MiniLM", "mpnet", "embedding", "BERT"))
    return api.LLM(model, dtype=dtype, **({} if pools else {"max_model_len": MAX_LEN}) | options)


def _scaled(scale: float, count: int) -> int:
    return math.ceil(scale * count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "engine", "model", "dtype", "options":
        parser.add_argument(name)
    args, _ = parser.parse_known_args()
    api = importlib.import_module(args.engine)
    with tempfile.TemporaryDirectory() as folder:
        llm = start(api, args.model, args.dtype, json.loads(args.options), folder)
        print(json.dumps({"engine": args.engine}), flush=True)
        for line in sys.stdin:
            job, corpus, seed, scale = json.loads(line)
            its = (JOBS | pictures.JOBS)[job]
            work = its(api, llm, Texts(corpus, seed), functools.partial(_scaled, scale))
            if hasattr(llm, "reset_prefix_cache"):
                llm.reset_prefix_cache()
                llm.reset_mm_cache()
            stolen, begun = stolen_seconds(), time.perf_counter()
            count = work()
            seconds = time.perf_counter() - begun
            figures = {"output_tokens_per_s": count / seconds, "pass_s": seconds}
            figures["stolen"] = (stolen_seconds() - stolen) / seconds
            print(json.dumps({"engine": args.engine, **figures}), flush=True)


if __name__ == "__main__":
    main()
