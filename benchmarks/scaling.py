"""Measures time per token and host memory as the queue grows, on a model of almost no cost.

python -m benchmarks.scaling 1000 10000 100000
"""

import argparse
import dataclasses
import gc
import resource
import tempfile
import time
from pathlib import Path

from benchmarks import race
from benchmarks.shapes import write_config
from jaxllm import LLM, SamplingParams


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[1000, 10000, 100000])
    with tempfile.TemporaryDirectory() as folder:
        llm = LLM(write_config("tiny", folder), load_format="dummy", skip_tokenizer_init=True)
    sizes = sorted(parser.parse_args().sizes)
    for seed, size in enumerate([sizes[0], *sizes]):  # The first pass compiles.
        job = dataclasses.replace(race.WORKLOADS["host"], requests=size).job(seed)
        params = [
            SamplingParams(temperature=race.TEMPERATURE, max_tokens=n, ignore_eos=True)
            for _, n in job
        ]
        gc.collect()
        before, begun = resident_bytes(), time.perf_counter()
        outputs = llm.generate([ids for ids, _ in job], params, use_tqdm=False)
        seconds, grown = time.perf_counter() - begun, resident_bytes() - before
        tokens = sum(len(output.outputs[0].token_ids) for output in outputs)
        del outputs
        if seed:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
            print(
                f"{size} prompts: {seconds / tokens * 1e6:.1f} us a token; memory grew by "
                f"{grown / 2**20:.0f} MiB, and peaked at {peak / 2**20:.0f} MiB",
                flush=True,
            )


if __name__ == "__main__":
    main()
